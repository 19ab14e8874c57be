"""Block masks that are built inside compiled code."""
