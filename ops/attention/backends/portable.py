"""Attention over quantized keys and values in plain torch, for any device, format and block layout."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autotune.gpus import on_host

from ..._core.dtypes import wide
from ...quantized import dequantize, slices
from ...quantized.parts import Parts

_LEAST_CHUNK = 128
_MOST_CHUNKS = 32  # The floats of one are an eighth of the bytes of int8 codes.
_PROMPT_QUERIES = 1024  # For one call of torch's attention, where it needs a mask or holds all scores.
_BACKWARD_QUERIES = 128  # Whose scores exist at once.


def trimmed(lengths: Tensor, tokens: int) -> tuple[int, Tensor | None]:
    """How many tokens are live in any sequence, and the lengths unless they say no more. Only the host can tell."""
    if not (on_host(lengths) and lengths.numel()):
        return tokens, lengths
    shortest, longest = map(int, torch.aminmax(lengths))
    return min(max(longest, 0), tokens), None if shortest == longest else lengths


def first_tokens(cache: Parts, count: int) -> Parts:
    return slices.narrow(slices.Slice(cache), 2, 0, count).parts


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
    return torch.arange(first, last, device=query.device)[None] >= ends - later


def _query_chunks(
    queries: int, step: int, tokens: int, lengths: Tensor | None, causal: bool
) -> Iterator[tuple[slice, int, Tensor | None]]:
    """Ranges of queries, each with the number of tokens and the lengths that make it a call of its own."""
    for first in range(0, queries, step):
        later = max(queries - first - step, 0) if causal else 0
        yield slice(first, first + step), max(tokens - later, 0), None if lengths is None else lengths - later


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
    # Rounding a mask to 16 bits would move the scores by whole units, or make a finite entry infinite.
    dtype = query.dtype if mask is None or mask.dtype in (torch.bool, query.dtype) else wide(query.dtype)
    key_floats, value_floats = (_floats(cache, dtype, 0, tokens, lengths) for cache in (keys, values))
    is_tiled = features == query.size(3) or not on_host(query)  # Or else torch's attention holds all scores at once.
    if is_tiled and mask is None and lengths is None and (not causal or tokens == query.size(2)):
        return _attend(query, key_floats, value_floats, None, is_causal=causal, scale=factor)
    result = query.new_zeros(*query.shape[:3], features)
    for rows, seen, live in _query_chunks(query.size(2), _PROMPT_QUERIES, tokens, lengths, causal):
        if seen:
            floats = (query[:, :, rows].to(dtype), key_floats[:, :, :seen], value_floats[:, :, :seen])
            own = None if mask is None else mask[:, :, rows, :seen]
            result[:, :, rows] = _attend_masked(*floats, own, live, causal, factor)
    return result


def _attend_masked(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, lengths: Any, causal: bool, factor: float
) -> Tensor:
    tokens = keys.size(2)
    hidden = _hidden(query, tokens, 0, tokens, lengths, causal)
    if mask is not None:  # Without the copies that broadcasting has made.
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
        if mask.dtype not in (torch.bool, query.dtype):  # What is finite stays so, and hides no token.
            limits = torch.finfo(query.dtype)
            mask = mask.to(query.dtype).clamp(limits.min, limits.max).masked_fill_(mask == -torch.inf, -torch.inf)
    if hidden is not None:
        mask = ~hidden if mask is None else mask.masked_fill(hidden, False if mask.dtype == torch.bool else -torch.inf)
    if mask is None:
        return _attend(query, keys, values, None, scale=factor)
    mask = mask.expand(*mask.shape[:-1], tokens)[(None,) * (4 - mask.ndim)]
    sees_none = (~mask if mask.dtype == torch.bool else mask == -torch.inf).all(3, keepdim=True)
    return _attend(query, keys, values, mask, scale=factor).masked_fill_(sees_none, 0)


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """One call for each head of a group. With `enable_gqa`, most of torch's kernels would repeat the heads."""
    group, result = query.size(1) // keys.size(1), query.new_empty(*query.shape[:3], values.size(3))
    for member in range(group):
        own = mask if mask is None or mask.size(1) == 1 else mask[:, member::group]
        result[:, member::group] = F.scaled_dot_product_attention(query[:, member::group], keys, values, own, **options)
    return result


def backward(
    grad: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Any,
    lengths: Tensor | None,
    causal: bool,
    factor: float,
    of_mask: bool,
) -> tuple[Any, ...]:
    """The gradients of the query, the keys, the values and, if asked for, the mask. Some queries go at a time."""
    (_, shared, tokens, _), dtype = keys.shape, wide(query.dtype)
    if lengths is not None:  # A traced backward has the floats of the whole room.
        tokens, lengths = trimmed(lengths, tokens)
    key_floats, value_floats = (_live(each[:, :, :tokens].to(dtype), 0, lengths) for each in (keys, values))
    key_grad, value_grad = (each.new_zeros(each.shape, dtype=dtype) for each in (keys, values))
    query_grad = query.new_zeros(query.shape)
    mask_grad: Any = mask.new_zeros(mask.shape) if of_mask else None
    for rows, seen, live in _query_chunks(query.size(2), _BACKWARD_QUERIES, tokens, lengths, causal):
        if not seen:
            continue
        own_query = query[:, :, rows].to(dtype)
        own_grad = _by_shared_head(grad[:, :, rows].to(dtype), shared)
        own_mask = None if mask is None else mask[:, :, rows, :seen]
        hidden = _hidden(own_query, seen, 0, seen, live, causal)
        scores = _scores(own_query, key_floats[:, :, :seen], own_mask, hidden, factor)
        weights = _by_shared_head(_softmax(scores), shared)
        score_grad = (own_grad @ value_floats[:, :, :seen].mT).mul_(weights)
        score_grad.addcmul_(weights, score_grad.sum(3, keepdim=True), value=-1)
        query_grad[:, :, rows] = (score_grad @ key_floats[:, :, :seen]).mul_(factor).view(own_query.shape)
        key_grad[:, :, :seen] += score_grad.mT @ _by_shared_head(own_query, shared)
        value_grad[:, :, :seen] += weights.mT @ own_grad
        if of_mask:
            mask_grad[:, :, rows, :seen] = score_grad.view(scores.shape)
    key_grad, value_grad = (_live(each, 0, lengths) for each in (key_grad.mul_(factor), value_grad))
    return query_grad, key_grad.to(keys.dtype), value_grad.to(values.dtype), mask_grad


def _softmax(scores: Tensor) -> Tensor:
    """With zeros for a query that sees no token. Beside a mask of -1e9, `logsumexp` would lose the sum."""
    weights = _weights(scores, scores.amax(3, keepdim=True))
    total = weights.sum(3, keepdim=True)
    return weights.div_(total.masked_fill_(total == 0, 1))
