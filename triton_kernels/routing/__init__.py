"""The kernels of `route`."""

from . import radix, route

__all__ = ["radix", "route"]
