"""Side effects, and the state of the process outside the compiled function."""
