"""The attention implementation `"fanout"`: from the codes of a `QuantizedCache`, and otherwise as `"sdpa"`."""

import inspect
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ...attention.attention import quantized_attention
from .layers import notice_reader
from .options import NAME
from .states import LazyStates, as_floats
from .support import is_served

_REFUSED = {"softcap": "soft caps", "s_aux": "attention sinks", "sinks": "attention sinks"}
# The options that "sdpa" takes and the codes' kernel does not: `position_bias`, and any that transformers adds.
_NEED_FLOATS = frozenset(
    inspect.signature(sdpa_attention_forward).parameters.keys()
    - {"module", "query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal", "kwargs"}
)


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
    options = {name for name, option in kwargs.items() if option is not None}
    for name, feature in _REFUSED.items():
        if name in options:
            raise NotImplementedError(
                f'attn_implementation="{NAME}" has no {feature}, but {type(module).__name__} passes `{name}`; '
                'load this model with attn_implementation="eager", which works with a QuantizedCache too'
            )
    if not (isinstance(key, LazyStates) and isinstance(value, LazyStates)):
        notice_reader(module, key, value)
    elif key.is_unread and value.is_unread and not dropout and options.isdisjoint(_NEED_FLOATS):
        # Without a mask, a model expects what `is_causal` says.
        causal = attention_mask is None and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
        result = quantized_attention(query, key.codes, value.codes, attention_mask, causal=causal, scale=scaling)
        if key.guard is not None:
            result = result + key.guard
        return result.transpose(1, 2).contiguous(), None
    key = as_floats(key)
    value = as_floats(value)
    return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, is_causal, **kwargs)


def make_mask(*args: Any, **kwargs: Any) -> Tensor | None:
    """The mask of `"sdpa"`, which is `None` where `is_causal` says it all."""
    config = kwargs.get("config")
    if config is not None and not is_served(type(config)):
        raise NotImplementedError(
            f'attn_implementation="{NAME}" does not serve {config.model_type}; pass it to from_pretrained or '
            "set_attn_implementation, which choose what the model supports, and do not write it into the config"
        )
    # Layers that share keys drop all but the last queries, where `is_causal` means the first ones.
    if getattr(config, "num_kv_shared_layers", 0) and kwargs["q_length"] > 1:
        kwargs["allow_is_causal_skip"] = False
    return sdpa_mask(*args, **kwargs)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
