"""Kernels of the quantized ops."""

from . import cat, copy, packed, quantize, tiling

__all__ = ["cat", "copy", "packed", "quantize", "tiling"]
