"""The kernels' launchers on Triton, on numba and in plain torch."""
