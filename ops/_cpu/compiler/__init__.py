"""Compiles the subset of Python in which the CPU kernels are written. It serves them, and is no general compiler."""
