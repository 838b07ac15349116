"""What releases stored of `quantize` and of attention."""

from typing import Any

import torch
from torch import Tensor

from ._migrations import register

_fanout = torch.ops.fanout


def _attention_backward(
    grad: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Any,
    lengths: Any,
    causal: int,
    of_mask: bool,
    scale: Any,
) -> tuple[Tensor, ...]:
    """It took dequantized keys and values. They become the scales of codes that are all 1."""
    caches = [part for floats in (keys, values) for part in (torch.ones_like(floats, dtype=torch.int8), floats, None)]
    layouts = (0, "int8", [1, 1, 1, 1]) * 2
    needed = [True, True, False, True, False, of_mask]
    grads = _fanout.quantized_attention_backward.v3(
        grad, query, *caches, mask, lengths, causal, scale, *layouts, needed
    )
    return grads[0], grads[1], grads[3], grads[5] if of_mask else query.new_empty(*query.shape[:2], 0)


register(
    {
        "quantize_with_scale_dtype(Tensor x, int symmetric, str format, int[] block_shape, ScalarType scale_dtype) "
        "-> (Tensor, Tensor, Tensor)": lambda *args: _fanout.quantize.default(*args),
        "quantized_attention_backward(Tensor grad, Tensor query, Tensor keys, Tensor values, Tensor? mask, "
        "Tensor? lengths, int causal, bool of_mask, float? scale) "
        "-> (Tensor, Tensor, Tensor, Tensor)": _attention_backward,
    }
)
