"""Kernels of the ops on graphs. The SpMM is the reduction of `segments`, through an index."""

from . import sddmm, sort

__all__ = ["sddmm", "sort"]
