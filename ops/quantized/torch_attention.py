"""Attention over quantized keys and values in plain torch, for any device, format and block layout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.dtypes import wide
from . import dequantize, slices
from .parts import Parts

_LEAST_CHUNK = 128
_MOST_CHUNKS = 32  # The floats of one are an eighth of the bytes of int8 codes.


def _floats(cache: Parts, dtype: torch.dtype, first: int, last: int, lengths: Tensor | None) -> Tensor:
    data, padding, format, scales = slices.narrow(slices.Slice(cache), 2, first, last - first).parts
    return _live(dequantize.repeat(data, *scales[:2], padding, format, scales[2], dtype, [1] * 4), first, lengths)


def _live(floats: Tensor, first: int, lengths: Tensor | None) -> Tensor:
    """Dead tokens become zeros, as a weight of 0 would not hide a NaN."""
    if lengths is None:
        return floats
    tokens = torch.arange(first, first + floats.size(2), device=floats.device)
    return floats.masked_fill(tokens[:, None] >= lengths[:, None, None, None], 0)


def _hidden(query: Tensor, tokens: int, first: int, last: int, lengths: Tensor | None, causal: bool) -> Tensor | None:
    """Which of the tokens `first` to `last` are dead or later than a query, in a form that broadcasts over scores."""
    if lengths is None and not causal:
        return None
    ends = tokens if lengths is None else lengths[:, None, None, None]
    later = torch.arange(query.size(2) - 1, -1, -1, device=query.device)[:, None] if causal else 0
    return torch.arange(first, last, device=query.device)[None] + later >= ends


def _by_shared_head(tensor: Tensor, shared: int) -> Tensor:
    """`[batch, heads, queries, n]` as `[batch, shared, rows, n]`."""
    batch, heads, queries, width = tensor.shape
    return tensor.reshape(batch, shared, heads // max(shared, 1) * queries, width)


def _scores(query: Tensor, keys: Tensor, mask: Tensor | None, hidden: Tensor | None, factor: float) -> Tensor:
    scores = (_by_shared_head(query, keys.size(1)) @ keys.mT).view(*query.shape[:3], keys.size(2)).mul_(factor)
    if mask is not None:
        scores = scores.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else scores.add_(mask)
    return scores if hidden is None else scores.masked_fill_(hidden, -torch.inf)


def _weights(scores: Tensor, greatest: Tensor) -> Tensor:
    return (scores - greatest.masked_fill(greatest == -torch.inf, 0)).exp_()


def in_chunks(
    query: Tensor, keys: Parts, values: Parts, mask: Tensor | None, lengths: Tensor | None, causal: bool, factor: float
) -> Tensor:
    """For a few queries. It dequantizes some tokens at a time, and rescales its sums as their maximum grows."""
    (_, shared, tokens, features), rows = values.shape, query.to(dtype := wide(query.dtype))
    greatest = rows.new_full((*query.shape[:3], 1), -torch.inf)
    total, result = torch.zeros_like(greatest), rows.new_zeros(*query.shape[:3], features)
    step = max(_LEAST_CHUNK, 1 << (tokens // _MOST_CHUNKS).bit_length())
    for first in range(0, tokens, step):
        last = min(first + step, tokens)
        own, hidden = (
            None if mask is None else mask[..., first:last],
            _hidden(rows, tokens, first, last, lengths, causal),
        )
        scores = _scores(rows, _floats(keys, dtype, first, last, lengths), own, hidden, factor)
        earlier, greatest = greatest, torch.maximum(greatest, scores.amax(3, keepdim=True))
        weights, decay = _weights(scores, greatest), _weights(earlier, greatest)
        part = _by_shared_head(weights, shared) @ _floats(values, dtype, first, last, lengths)
        total, result = total * decay + weights.sum(3, keepdim=True), result * decay + part.view(result.shape)
    return result.div_(total.masked_fill_(total == 0, 1)).to(query.dtype)


def at_once(
    query: Tensor, keys: Parts, values: Parts, mask: Tensor | None, lengths: Tensor | None, causal: bool, factor: float
) -> Tensor:
    """For a prompt: torch's attention on the dequantized cache."""
    (_, _, tokens, features), query = values.shape, query.contiguous()
    if not (query.numel() and tokens and features):
        return in_chunks(query, keys, values, mask, lengths, causal, factor)
    floats = [_floats(cache, query.dtype, 0, tokens, lengths) for cache in (keys, values)]
    if mask is None and lengths is None and (not causal or tokens == query.size(2)):
        return _attend(query, floats[0], floats[1], None, is_causal=causal, scale=factor)
    hidden = _hidden(query, tokens, 0, tokens, lengths, causal)
    if mask is not None:  # Without the copies that broadcasting has made.
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
        if mask.dtype not in (torch.bool, query.dtype):  # What is finite stays so, and hides no token.
            limits = torch.finfo(query.dtype)
            mask = mask.to(query.dtype).clamp(limits.min, limits.max).masked_fill_(mask == -torch.inf, -torch.inf)
    if hidden is not None:
        mask = ~hidden if mask is None else mask.masked_fill(hidden, False if mask.dtype == torch.bool else -torch.inf)
    assert mask is not None
    mask = mask.expand(*mask.shape[:-1], tokens)[(None,) * (4 - mask.ndim)]
    sees_none = (~mask if mask.dtype == torch.bool else mask == -torch.inf).all(3, keepdim=True)
    return _attend(query, floats[0], floats[1], mask, scale=factor).masked_fill_(sees_none, 0)


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """One call for each head of a group. With `enable_gqa`, most of torch's kernels would repeat the heads."""
    group, result = query.size(1) // keys.size(1), query.new_empty(*query.shape[:3], values.size(3))
    for member in range(group):
        own = mask if mask is None or mask.size(1) == 1 else mask[:, member::group]
        result[:, member::group] = F.scaled_dot_product_attention(query[:, member::group], keys, values, own, **options)
    return result


def backward(
    grad: Tensor, query: Tensor, keys: Tensor, values: Tensor, mask: Any, lengths: Any, causal: bool, factor: float
) -> tuple[Tensor, ...]:
    """The gradients of the query, the keys, the values and the scores."""
    (_, shared, tokens, _), dtype, given = keys.shape, wide(query.dtype), (query, keys, values)
    query, keys, values = query.to(dtype), _live(keys.to(dtype), 0, lengths), _live(values.to(dtype), 0, lengths)
    scores = _scores(query, keys, mask, _hidden(query, tokens, 0, tokens, lengths, causal), factor)
    weights = _by_shared_head(_weights(scores, scores.logsumexp(3, keepdim=True)), shared)
    grad = _by_shared_head(grad.to(dtype), shared)
    weight_grad = grad @ values.mT
    score_grad = weights * (weight_grad - (weights * weight_grad).sum(3, keepdim=True))
    grads = (score_grad @ keys * factor, score_grad.mT @ _by_shared_head(query, shared) * factor, weights.mT @ grad)
    grads_like = [each.view(like.shape).to(like.dtype) for each, like in zip(grads, given, strict=True)]
    return *grads_like, score_grad.view(scores.shape)
