"""Scaled dot-product attention: eligibility checks and the choice of kernel."""
