"""Kernels of the quantized ops."""

from . import cat, copy, dequantize, packed, quantize, tiling

__all__ = ["cat", "copy", "dequantize", "packed", "quantize", "tiling"]
