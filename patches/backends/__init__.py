"""Flags and capability checks."""
