"""Exact copies of quantized tensors."""

from .api import (
    dequantize,
    dequantize_repeat,
    dequantize_repeat_interleave,
    empty_quantized,
    quantize,
    quantized_cat,
    quantized_index_select,
    quantized_repeat,
    quantized_repeat_interleave,
    quantized_unfold,
)
from .qtensor import QTensor

__all__ = [
    "QTensor",
    "dequantize",
    "dequantize_repeat",
    "dequantize_repeat_interleave",
    "empty_quantized",
    "quantize",
    "quantized_cat",
    "quantized_index_select",
    "quantized_repeat",
    "quantized_repeat_interleave",
    "quantized_unfold",
]
