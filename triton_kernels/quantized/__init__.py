"""Kernels of the quantized ops."""

from . import attention, cat, copy, packed, quantize, tiling

__all__ = ["attention", "cat", "copy", "packed", "quantize", "tiling"]
