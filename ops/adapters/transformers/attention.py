"""The attention implementation `"fanout"`: from the codes of a `QuantizedCache`, and otherwise as `"sdpa"`."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..._core.dtypes import autocast_dtype, wide
from ...attention.cache_attention import cache_attention
from .forward_pass import notice_reader
from .options import NAME
from .states import LazyStates, Visible, as_floats, gradient_guard
from .support import is_served

# The options that "sdpa" takes and the codes' kernel does not: `position_bias`, and any that transformers adds.
_NEED_FLOATS = tuple(
    inspect.signature(sdpa_attention_forward).parameters.keys()
    - {"module", "query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal", "kwargs"}
)
_SCORED_QUERIES = 256  # Whose scores exist at once, where torch's attention cannot serve.


def attend(
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    sinks = kwargs.get("sinks") if s_aux is None else s_aux
    # Without a mask, a model expects what `is_causal` says.
    causal = attention_mask is None and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    float_options = [name for name in _NEED_FLOATS if kwargs.get(name) is not None]
    visible = None if dropout or float_options else _unread(key, value)
    if visible is not None:
        result = _attend_to_codes(query, visible, attention_mask, causal, scaling, softcap, sinks)
        if result is not None:
            return result, None
    key = as_floats(key)
    notice_reader(key)
    value = as_floats(value)
    if softcap is None and sinks is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, is_causal, **kwargs)
    if float_options:
        raise NotImplementedError(
            f'attn_implementation="{NAME}" has no `{float_options[0]}` beside a soft cap or sinks, but '
            f'{type(module).__name__} passes both; load this model with attn_implementation="eager"'
        )
    return _attend_to_floats(query, key, value, attention_mask, causal, dropout, scaling, softcap, sinks), None


def _unread(key: Any, value: Any) -> Visible | None:
    """What a layer has handed out, if these are its keys and values. Once floats are made, they may be written to."""
    if not (isinstance(key, LazyStates) and isinstance(value, LazyStates)):
        return None
    is_pair = key.visible is value.visible and key.side < value.side
    return key.visible if is_pair and key.visible.floats is None else None


def _attend_to_codes(
    query: Tensor,
    visible: Visible,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor | None:
    """`None` if the call has a gradient to give, which the codes' kernel cannot."""
    guard = None
    if torch.is_grad_enabled():
        tracked = [each for each in (query, mask, sinks) if each is not None and each.requires_grad]
        if visible.guard is not None:  # A backward is an error in any case.
            guard = gradient_guard(visible.guard, *tracked)
            query, mask, sinks = (each if each is None else each.detach() for each in (query, mask, sinks))  # type: ignore[assignment]
        elif tracked:
            return None
    cast = autocast_dtype(query)
    if cast is not None and query.dtype != torch.float64:
        query = query.to(cast)
    tokens = (visible.position, visible.end, visible.span, visible.first)
    options = (causal, scale, softcap, sinks, visible.format, visible.layout.group)
    result = cache_attention(query, *visible.buffers, mask, *tokens, *options)
    return result if guard is None else result + guard


def _attend_to_floats(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`"sdpa"` with a soft cap or sinks, in differentiable ops. As there, causal queries are the first tokens."""
    batch, heads, queries, features = query.shape
    _, kv_heads, tokens, _ = keys.shape
    causal = causal and queries > 1
    # A graph would have to unroll the chunks, and so hold for one length.
    chunks = [(0, queries)] if torch.compiler.is_compiling() else _chunks(queries)
    results = []
    for first, last in chunks:
        end = min(last, tokens) if causal else tokens
        grouped = (batch, kv_heads, heads // kv_heads * (last - first))
        scores = query[:, :, first:last].reshape(*grouped, features) @ keys[:, :, :end].mT
        scores = scores.view(batch, heads, last - first, end).to(wide(scores.dtype))
        scores = scores * (features**-0.5 if scale is None else scale)
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        if causal:
            is_later = torch.ones(last - first, end, dtype=torch.bool, device=query.device).triu(first + 1)
            scores = scores.masked_fill(is_later, -torch.inf)
        elif mask is not None:
            rows = mask.expand(*mask.shape[:-2], queries, tokens)[..., first:last, :]
            scores = scores.masked_fill(~rows, -torch.inf) if mask.dtype == torch.bool else scores + rows
        # Without sinks, a fully masked query gets one, and so gives zeros.
        if sinks is None:
            sink = torch.where((scores == -torch.inf).all(3, keepdim=True), 0, -torch.inf)
        else:
            sink = sinks.view(heads, 1, 1).expand(batch, heads, last - first, 1)
        weights = torch.cat([scores, sink.to(scores.dtype)], 3).softmax(3)[..., :end].to(values.dtype)
        weighted = F.dropout(weights, dropout).reshape(*grouped, end) @ values[:, :, :end]
        results.append(weighted.view(batch, heads, last - first, values.size(3)).transpose(1, 2))
    return torch.cat(results, 1).contiguous()


def _chunks(queries: int) -> list[tuple[int, int]]:
    return [(first, min(first + _SCORED_QUERIES, queries)) for first in range(0, max(queries, 1), _SCORED_QUERIES)]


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
