"""The passes on Triton, on numba and in plain torch."""
