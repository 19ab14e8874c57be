"""Tracing with the real value of a tensor, where no graph can serve every value."""
