"""The kernels of `route`."""

from . import route

__all__ = ["route"]
