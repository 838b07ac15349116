"""`route` on Triton, on numba and in plain torch."""
