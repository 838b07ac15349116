"""Kernels of the segment ops."""

from . import fold, spread, tiling, vetting

__all__ = ["fold", "spread", "tiling", "vetting"]
