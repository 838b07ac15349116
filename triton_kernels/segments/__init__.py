"""Kernels of the segment ops."""

from . import broadcast, reduce, tiling, validation

__all__ = ["broadcast", "reduce", "tiling", "validation"]
