"""Attention over quantized keys and values in plain torch, for any device, format and block layout.

It also serves a prefill on the other back ends, and the backward.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autotune import Bucket

from ..._core.dtypes import wide
from ..._core.steps import step
from ...quantized import dequantize
from ...quantized.formats import WHOLE
from . import MAX_DECODE_QUERIES, Cache, Layout, Operands, Problem

_MIN_CHUNK = 128
_MAX_CHUNKS = 32  # The floats of one are an eighth of the bytes of int8 codes.
_PREFILL_QUERIES = 1024  # For one call of torch's attention, where it needs a mask or holds all scores.
_SCORED_QUERIES = 128  # Whose scores exist at once, in the backward and where torch's attention cannot serve.

_Reader = Callable[[Cache, int, int, Tensor | None], Tensor]


def supports(layout: Layout) -> bool:
    return True


def plan(bucket: Bucket, problem: Problem, operands: Operands) -> Tensor:
    if operands.mask is not None:
        operands = operands._replace(mask=step(Tensor.expand, operands.mask, operands.scores_shape))
    is_decoding = problem.queries <= MAX_DECODE_QUERIES or not problem.keys.features  # SDPA needs features.
    # Rounding a mask to 16 bits would move the scores by whole units, or make a finite entry infinite.
    is_plain = operands.softcap is None and operands.sinks is None
    is_narrow = is_plain and not is_decoding and problem.mask_dtype in (None, torch.bool, problem.dtype)
    dtype = problem.dtype if is_narrow else wide(problem.dtype)
    readers = (_prepare_reader(problem.keys, dtype), _prepare_reader(problem.values, dtype))
    return step(decode if is_decoding else prefill, problem, dtype, *readers, operands)


def default_scale(features: int) -> float:
    return max(features, 1) ** -0.5


def _live_tokens(lengths: Tensor, tokens: int) -> tuple[int, Tensor | None]:
    """How many tokens are live in any sequence, and the lengths unless they say no more. It reads them on the host."""
    values = lengths.tolist()
    if not values:
        return tokens, lengths
    longest = max(values)
    return longest, None if min(values) == longest else lengths


def _prepare_reader(layout: Layout, dtype: torch.dtype) -> _Reader:
    """A function that dequantizes the tokens `first` to `last`, with zeros where they are `dead`."""
    padding = layout.padding
    format = layout.format.name
    block = layout.block_shape[2]
    per_token = (*layout.block_shape[:2], 1, layout.block_shape[3])

    def read(cache: Cache, first: int, last: int, dead: Tensor | None) -> Tensor:
        codes, scale, zero_point = cache
        block_shape = layout.block_shape
        if block != WHOLE:
            blocks: slice | Tensor = slice(first // block, -(-last // block))
            if first % block:
                blocks = torch.arange(first, last, device=codes.device) // block
                block_shape = per_token
            scale = scale[:, :, blocks]
            zero_point = None if zero_point is None else zero_point[:, :, blocks]
        floats = dequantize.dequantize_op(
            codes[:, :, first:last], scale, zero_point, padding, format, block_shape, dtype
        )
        return floats if dead is None else floats.masked_fill_(dead, 0)  # A weight of 0 would not hide a NaN.

    return read


def _masks(
    query: Tensor, tokens: int, first: int, last: int, lengths: Tensor | None, causal: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Which of the tokens `first` to `last` are dead, and which are dead or later than a query.

    The first broadcasts over keys and values, and the second over scores.
    """
    if lengths is None and not causal:
        return None, None
    positions = torch.arange(first, last, device=query.device)
    ends = tokens if lengths is None else lengths[:, None, None, None]
    later = torch.arange(query.size(2) - 1, -1, -1, device=query.device)[:, None] if causal else 0
    return None if lengths is None else positions[:, None] >= ends, positions[None] >= ends - later


def _query_chunks(
    queries: int, size: int, tokens: int, lengths: Tensor | None, causal: bool
) -> list[tuple[slice, int, Tensor | None]]:
    """Ranges of queries that see a token, each with the number of tokens and the lengths that make it a call."""
    chunks = []
    for first in range(0, queries, size):
        later = max(queries - first - size, 0) if causal else 0
        if tokens > later:
            chunks.append((slice(first, first + size), tokens - later, None if lengths is None else lengths - later))
    return chunks


def scores_of(rows: Tensor, keys: Tensor, shape: torch.Size, scale: float, softcap: float | None) -> Tensor:
    """`rows` is a query of `shape` as `[batch, kv_heads, rows, features]`."""
    scores = (rows @ keys.mT).view(*shape[:3], keys.size(2)).mul_(scale)
    return scores if softcap is None else scores.div_(softcap).tanh_().mul_(softcap)


def masked(scores: Tensor, mask: Tensor | None, hidden: Tensor | None) -> Tensor:
    if mask is not None:
        scores = scores.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else scores.add_(mask)
    return scores if hidden is None else scores.masked_fill_(hidden, -torch.inf)


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The weights of the tokens, which replace the scores, and those of the sinks. A fully masked query gets zeros.

    Beside a mask of -1e9, `logsumexp` would lose the sum.
    """
    maximum = scores.amax(3, keepdim=True)
    if sinks is not None:
        sinks = sinks.to(scores.dtype)[:, None, None]
        maximum = torch.maximum(maximum, sinks)
    shift = maximum.masked_fill_(maximum == -torch.inf, 0)
    weights = scores.sub_(shift).exp_()
    total = weights.sum(3, keepdim=True)
    sink_weights = None if sinks is None else (sinks - shift).exp_()
    if sink_weights is not None:
        total += sink_weights
    total.masked_fill_(total == 0, 1)
    return weights.div_(total), None if sink_weights is None else sink_weights.div_(total)


class OnlineSoftmax:
    """The weighted values of `shape`, from one chunk of tokens at a time. `rows` is as for `scores_of`."""

    def __init__(self, rows: Tensor, shape: tuple[int, ...], sinks: Tensor | None) -> None:
        self.grouped = rows.shape[:3]
        self.maximum = rows.new_full((*shape[:3], 1), -torch.inf)
        self.total = torch.zeros_like(self.maximum)
        self.weighted = rows.new_zeros(shape)
        if sinks is not None:
            self.maximum.copy_(sinks[:, None, None])
            self.total += 1

    def add(self, scores: Tensor, values: Tensor) -> None:
        maximum = torch.maximum(self.maximum, scores.amax(3, keepdim=True))
        shift = maximum.masked_fill(maximum == -torch.inf, 0)
        weights = (scores - shift).exp_()
        correction = (self.maximum - shift).exp_()
        weighted = weights.reshape(*self.grouped, values.size(2)) @ values
        self.maximum = maximum
        self.total = self.total * correction + weights.sum(3, keepdim=True)
        self.weighted = self.weighted * correction + weighted.view(self.weighted.shape)

    def result(self) -> Tensor:
        return self.weighted.div_(self.total.masked_fill_(self.total == 0, 1))


def decode(
    problem: Problem, dtype: torch.dtype, read_keys: _Reader, read_values: _Reader, operands: Operands
) -> Tensor:
    """For a few queries: an online softmax, over chunks of tokens that are dequantized one at a time."""
    query, keys, values, mask, lengths, scale, softcap, sinks = operands
    batch, heads, queries, features = query.shape
    _, kv_heads, tokens, _ = keys[0].shape
    if lengths is not None and problem.on_host:
        tokens, lengths = _live_tokens(lengths, tokens)
    grouped = (batch, kv_heads, problem.group * queries)
    rows = query.to(dtype).reshape(*grouped, features)
    softmax = OnlineSoftmax(rows, (batch, heads, queries, problem.values.features), sinks)
    chunk = max(_MIN_CHUNK, 1 << (tokens // _MAX_CHUNKS).bit_length())
    for first in range(0, tokens, chunk):
        last = min(first + chunk, tokens)
        dead, hidden = _masks(query, tokens, first, last, lengths, problem.causal)
        chunk_mask = None if mask is None else mask[..., first:last]
        scores = scores_of(rows, read_keys(keys, first, last, dead), query.shape, scale, softcap)
        softmax.add(masked(scores, chunk_mask, hidden), read_values(values, first, last, dead))
    return softmax.result().to(query.dtype)


def prefill(
    problem: Problem, dtype: torch.dtype, read_keys: _Reader, read_values: _Reader, operands: Operands
) -> Tensor:
    """For a prompt: attention on the dequantized cache, by torch's own unless there is a soft cap or sinks."""
    query, keys, values, mask, lengths, scale, softcap, sinks = operands
    queries = query.size(2)
    tokens = keys[0].size(2)
    if lengths is not None and problem.on_host:
        tokens, lengths = _live_tokens(lengths, tokens)
    shape = (*query.shape[:3], problem.values.features)
    if not (query.numel() and tokens and problem.values.features):
        return query.new_zeros(shape)
    query = query.contiguous()
    dead = (
        None if lengths is None else torch.arange(tokens, device=query.device)[:, None] >= lengths[:, None, None, None]
    )
    key_floats = read_keys(keys, 0, tokens, dead)
    value_floats = read_values(values, 0, tokens, dead)
    if softcap is not None or sinks is not None:
        return attend_floats(query, key_floats, value_floats, mask, lengths, problem.causal, scale, softcap, sinks)
    is_tiled = shape[3] == query.size(3) or not problem.on_host  # Or else torch's attention holds all scores at once.
    if is_tiled and mask is None and lengths is None and (not problem.causal or tokens == queries):
        return _grouped_sdpa(query, key_floats, value_floats, None, problem.causal, scale)
    result = query.new_zeros(shape)
    for rows, visible, chunk_lengths in _query_chunks(queries, _PREFILL_QUERIES, tokens, lengths, problem.causal):
        chunk = query[:, :, rows].to(dtype)
        _, hidden = _masks(chunk, visible, 0, visible, chunk_lengths, problem.causal)
        chunk_mask = _sdpa_mask(None if mask is None else mask[:, :, rows, :visible], hidden, visible, dtype)
        floats = (key_floats[:, :, :visible], value_floats[:, :, :visible])
        result[:, :, rows] = _grouped_sdpa(chunk, *floats, chunk_mask, False, scale)
    return result


def attend_floats(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    lengths: Tensor | None,
    causal: bool,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """From the scores of one chunk of queries at a time, in the dtype of `keys`. `mask` has a row for each query."""
    batch, heads, queries, _ = query.shape
    _, kv_heads, tokens, _ = keys.shape
    result = query.new_zeros(batch, heads, queries, values.size(3))
    for rows, visible, chunk_lengths in _query_chunks(queries, _SCORED_QUERIES, tokens, lengths, causal):
        chunk = query[:, :, rows].to(keys.dtype)
        grouped = (batch, kv_heads, heads // kv_heads * chunk.size(2))
        _, hidden = _masks(chunk, visible, 0, visible, chunk_lengths, causal)
        scores = scores_of(chunk.reshape(*grouped, chunk.size(3)), keys[:, :, :visible], chunk.shape, scale, softcap)
        weights, _ = _softmax(masked(scores, None if mask is None else mask[:, :, rows, :visible], hidden), sinks)
        result[:, :, rows] = (weights.view(*grouped, visible) @ values[:, :, :visible]).view(*chunk.shape[:3], -1)
    return result


def _sdpa_mask(mask: Tensor | None, hidden: Tensor | None, tokens: int, dtype: torch.dtype) -> Tensor | None:
    """Both masks as one of four dimensions, of bools or of `dtype`."""
    if mask is not None:
        for dim, stride in enumerate(mask.stride()):
            if stride == 0:  # Without the copies that broadcasting has made.
                mask = mask.narrow(dim, 0, 1)
        if mask.dtype not in (torch.bool, dtype):  # What is finite stays so, and hides no token.
            limits = torch.finfo(dtype)
            mask = mask.to(dtype).clamp(limits.min, limits.max).masked_fill_(mask == -torch.inf, -torch.inf)
    if hidden is not None:
        mask = ~hidden if mask is None else mask.masked_fill(hidden, False if mask.dtype == torch.bool else -torch.inf)
    return None if mask is None else mask.expand(*mask.shape[:-1], tokens)[(None,) * (4 - mask.ndim)]


def _grouped_sdpa(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """One call for each head of a group. With `enable_gqa`, most of torch's kernels would repeat the KV heads."""
    group = query.size(1) // keys.size(1)
    result = query.new_empty(*query.shape[:3], values.size(3))
    for member in range(group):
        member_mask = mask if mask is None or mask.size(1) == 1 else mask[:, member::group]
        result[:, member::group] = F.scaled_dot_product_attention(
            query[:, member::group], keys, values, member_mask, is_causal=causal, scale=scale
        )
    if mask is None:
        return result
    is_fully_masked = (~mask if mask.dtype == torch.bool else mask == -torch.inf).all(3, keepdim=True)
    return result.masked_fill_(is_fully_masked, 0)


def backward(
    grad: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    *,
    dtype: torch.dtype,
    causal: bool,
    of_mask: bool,
) -> tuple[Any, ...]:
    """The gradients of the query, the keys, the values, perhaps the mask, and any sinks, by chunks of queries.

    `keys` and `values` are dequantized for this call, which may overwrite them. It computes in `dtype`.
    """
    batch, heads, queries, _ = query.shape
    _, kv_heads, tokens, _ = keys.shape
    key_grad = keys.new_zeros(keys.shape, dtype=dtype)
    value_grad = values.new_zeros(values.shape, dtype=dtype)
    query_grad = query.new_zeros(query.shape)
    mask_grad = mask.new_zeros(mask.shape) if of_mask and mask is not None else None
    sink_grad = query.new_zeros(heads, dtype=dtype)
    key_floats = keys.to(dtype)
    value_floats = values.to(dtype)
    dead = (
        None if lengths is None else torch.arange(tokens, device=keys.device)[:, None] >= lengths[:, None, None, None]
    )
    if dead is not None:
        key_floats.masked_fill_(dead, 0)
        value_floats.masked_fill_(dead, 0)
    for rows, visible, chunk_lengths in _query_chunks(queries, _SCORED_QUERIES, tokens, lengths, causal):
        chunk = query[:, :, rows].to(dtype)
        grouped = (batch, kv_heads, heads // max(kv_heads, 1) * chunk.size(2))
        query_rows = chunk.reshape(*grouped, chunk.size(3))
        grad_rows = grad[:, :, rows].to(dtype).reshape(*grouped, grad.size(3))
        chunk_mask = None if mask is None else mask[:, :, rows, :visible]
        _, hidden = _masks(chunk, visible, 0, visible, chunk_lengths, causal)
        scores = scores_of(query_rows, key_floats[:, :, :visible], chunk.shape, scale, softcap)
        slopes = None if softcap is None else (scores / softcap).square_().neg_().add_(1)
        weights, sink_weights = _softmax(masked(scores, chunk_mask, hidden), sinks)
        weights = weights.view(*grouped, visible)
        score_grad = (grad_rows @ value_floats[:, :, :visible].mT).mul_(weights)
        mean_grad = score_grad.sum(3, keepdim=True)
        score_grad.addcmul_(weights, mean_grad, value=-1)
        if sink_weights is not None:
            sink_grad -= sink_weights.mul_(mean_grad.view(sink_weights.shape)).sum((0, 2, 3))
        if mask_grad is not None:
            mask_grad[:, :, rows, :visible] = score_grad.view(scores.shape)
        if slopes is not None:
            score_grad.mul_(slopes.view(score_grad.shape))
        query_grad[:, :, rows] = (score_grad @ key_floats[:, :, :visible]).mul_(scale).view(chunk.shape)
        key_grad[:, :, :visible] += score_grad.mT @ query_rows
        value_grad[:, :, :visible] += weights.mT @ grad_rows
    key_grad.mul_(scale)
    if dead is not None:
        key_grad.masked_fill_(dead, 0)
        value_grad.masked_fill_(dead, 0)
    grads = (query_grad, key_grad.to(keys.dtype), value_grad.to(values.dtype), mask_grad)
    return *grads, None if sinks is None else sink_grad.to(sinks.dtype)
