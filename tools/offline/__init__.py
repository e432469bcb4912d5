"""Compiles the kernels that a call would launch, and counts what they would do, with no GPU."""
