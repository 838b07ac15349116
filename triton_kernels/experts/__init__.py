"""Kernels of `switch_rows` and `switch_linear`."""
