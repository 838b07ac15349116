"""The attention implementation `"fanout"`: from the codes of a `QuantizedCache`, and otherwise as `"sdpa"`."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ...quantized.api import dequantize, quantized_attention
from ...quantized.qtensor import QTensor
from .layers import notice_reader
from .options import NAME

_REFUSED = {
    "softcap": "soft caps",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


def attend(
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    for name, feature in _REFUSED.items():
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f'attn_implementation="{NAME}" has no {feature}, but {type(module).__name__} passes `{name}`; '
                'load this model with attn_implementation="eager", which works with a QuantizedCache too'
            )
    if not isinstance(key, QTensor):
        notice_reader(module, key, value)
    elif dropout or kwargs.get("position_bias") is not None:
        key, value = dequantize(key, query.dtype), dequantize(value, query.dtype)
    else:  # Without a mask, a model expects what `is_causal` says.
        causal = attention_mask is None and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
        result = quantized_attention(query, key, value, attention_mask, causal=causal, scale=scaling)
        return result.transpose(1, 2).contiguous(), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, is_causal, **kwargs)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
