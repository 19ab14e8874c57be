"""Function modes and dispatch modes that are entered inside a compiled region."""
