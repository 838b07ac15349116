"""The kernels of `route`."""
