"""A KV cache in plain torch, for any device and format: rounding, writing, reading back and attention.

Where a position is a tensor, no shape depends on it, so nothing waits for the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autotune import Bucket

from ..._core.dtypes import wide
from ..._core.steps import step
from ..._torch_private.tensors import assert_on_device
from ...quantized.backends.portable.codes import codes_of, numbers_of
from ...quantized.formats import FORMATS
from . import portable
from .cache import BLOCK, RECENT, Buffers, CacheLayout, CacheOperands, CacheProblem, CacheWrite, coded

_EXACT_BITS = 24  # Of an integer in float32. int32 codes use no more.
_MIN_CHUNK = 256
_MAX_CHUNKS = 16


def supports_cache(layout: CacheLayout) -> bool:
    return True


def plan_cache_write(layout: CacheLayout, write: CacheWrite) -> Any:
    return step(_write, layout, write)


def plan_cache_attention(bucket: Bucket, problem: CacheProblem, operands: CacheOperands) -> Tensor:
    return step(_attend, problem, torch.promote_types(wide(problem.dtype), wide(problem.layout.dtype)), operands)


def _centre(layout: CacheLayout) -> int:
    """The code of a symmetric zero, which for integers is half the number of codes."""
    return 0 if FORMATS[layout.encoding].mantissa else 1 << (min(layout.bits, _EXACT_BITS) - 1)


def _encode(layout: CacheLayout, x: Tensor, live: Tensor | None, has_offset: bool) -> tuple[Tensor, list[Tensor]]:
    """Rounds each run along the last dimension. Gives the unpacked codes, and the runs' scales and any offsets."""
    format = FORMATS[layout.encoding]
    centre = _centre(layout)
    lowest, highest = (0, 2 * centre - 1) if centre else (format.lowest, format.highest)
    if live is None:
        low = x.amin(-1)
        high = x.amax(-1)
    else:
        is_unused = ~live.any(-1)
        low = x.where(live, torch.inf).amin(-1).masked_fill(is_unused, 0)
        high = x.where(live, -torch.inf).amax(-1).masked_fill(is_unused, 0)
    if has_offset:
        scales = [(high - low) / (highest - lowest), low if centre else (high + low) / 2]
        x = x - scales[1][..., None]
    elif centre:  # The extreme, with its sign, gets the lowest code. So all codes are used, and zero is exact.
        scales = [high.where(high > -low, low) / -centre]
    else:
        scales = [torch.maximum(high, -low) / highest]
    codes = x / scales[0].masked_fill(scales[0] == 0, 1)[..., None]
    if centre:
        codes = codes.round_() if has_offset else codes.round_().add_(centre)
    codes = codes_of(codes.clamp_(lowest, highest).nan_to_num_(0), format)
    return codes if centre else codes.view(torch.uint8), scales


def _flip_signs(layout: CacheLayout, packed: Tensor) -> Tensor:
    """Of the words of 4-bit codes. It is its own inverse."""
    if layout.bits != 4:
        return packed
    is_last = torch.arange(packed.size(-1), device=packed.device) % 4 == 3
    return packed ^ is_last.to(torch.uint8) << 7


def _pack(layout: CacheLayout, codes: Tensor) -> Tensor:
    packing = layout.packing
    codes = F.pad(codes, (0, -codes.size(-1) % packing))
    packed = codes[..., ::packing]
    for field in range(1, packing):
        packed = packed | codes[..., field::packing] << field * layout.bits
    return _flip_signs(layout, packed)


def encode_keys(layout: CacheLayout, keys: Tensor, live: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes and scales of blocks of `[..., BLOCK, key features]`."""
    codes, scales = _encode(layout, keys.mT, live, has_offset=True)
    return _pack(layout, codes), torch.stack(scales, -2)


def _encode_blocks(layout: CacheLayout, tokens: Tensor, live: Tensor | None) -> tuple[Tensor, ...]:
    """The first four buffers, for `tokens` of `[batch, kv_heads, blocks, BLOCK, key features + value features]`."""
    keys, values = tokens.to(wide(tokens.dtype)).split([layout.key_features, layout.value_features], -1)
    missing = layout.groups * layout.group - layout.value_features
    if missing:  # Repeating the last feature leaves the range of a short group as it is.
        values = torch.cat([values, values[..., -1:].expand(*values.shape[:-1], missing)], -1)
    value_codes, value_scales = _encode(layout, values.unflatten(-1, (-1, layout.group)), None, not layout.symmetric)
    value_codes = value_codes.flatten(-2)[..., : layout.value_features]
    return *encode_keys(layout, keys, live), _pack(layout, value_codes), torch.stack(value_scales, 3).mT


def _store(buffer: Tensor, index: Tensor, new: Tensor, is_wanted: Tensor | None) -> None:
    """Writes along the third dimension, at all of `index` or where `is_wanted`."""
    if is_wanted is not None:
        new = new.where(is_wanted.view(-1, *[1] * (buffer.ndim - 3)), buffer.index_select(2, index))
    buffer.index_copy_(2, index, new)


def _write(layout: CacheLayout, write: CacheWrite) -> None:
    buffers, keys, values, live, position, _, limit = write
    recent = buffers.recent
    device = recent.device
    count = keys.size(2)
    slots = recent.size(2)
    blocks = buffers.key_codes.size(2)
    start: Any = write.start if position is None else position
    end = start + count
    new = torch.cat([keys.to(recent.dtype), values.to(recent.dtype)], 3)
    fits = None if position is None else (start >= 0) & (end <= limit)
    filled = min(blocks, (coded(end) - coded(start)) // BLOCK if position is None else -(-count // BLOCK))
    if filled:
        positions = torch.arange(-filled * BLOCK, 0, device=device) + coded(end)
        sources = torch.where(positions < start, positions % RECENT, positions - start + slots)
        tokens = torch.cat([recent, new], 2).index_select(2, sources.clamp_(0, slots + count - 1))
        if live is not None:
            live = F.pad(live, (0, 1), value=True).index_select(1, positions.clamp(0, live.size(1)))
            live = live.view(-1, 1, filled, 1, BLOCK)
        firsts = positions[::BLOCK]
        is_new = None if fits is None else fits & (firsts >= coded(start))
        encoded = _encode_blocks(layout, tokens.unflatten(2, (filled, BLOCK)), live)
        for buffer, part in zip(buffers[:4], encoded, strict=True):
            _store(buffer, firsts // BLOCK % blocks, part, is_new)
    kept = min(count, slots)
    _store(recent, (torch.arange(-kept, 0, device=device) + end) % slots, new[:, :, count - kept :], fits)
    if fits is not None:
        assert_on_device(fits, "cache_write: the cache is full")


def _ring_range(buffers: Sequence[Tensor], first: int, last: int) -> list[Tensor]:
    """The entries `first` to `last` of rings along the third dimension. They are views unless they wrap."""
    size = buffers[0].size(2)
    start = first % size
    if start + last - first <= size:
        return [buffer[:, :, start : start + last - first] for buffer in buffers]
    index = torch.arange(first, last, device=buffers[0].device) % size
    return [buffer.index_select(2, index) for buffer in buffers]


def _unpack(layout: CacheLayout, packed: Tensor, dtype: torch.dtype) -> Tensor:
    """The numbers that the codes are."""
    format = FORMATS[layout.encoding]
    if format.packing == 1:
        return packed.view(format.dtype).to(dtype)
    packed = _flip_signs(layout, packed)
    fields = [packed >> shift & (1 << format.bits) - 1 for shift in range(0, 8, format.bits)]
    return numbers_of(torch.stack(fields, -1).flatten(-2), format, dtype)


def _decode(layout: CacheLayout, buffers: Buffers, first: int, last: int) -> tuple[Tensor, Tensor]:
    """The keys and values at the positions `first` to `last`, from their codes."""
    parts = _ring_range(buffers[:4], first // BLOCK, (last + BLOCK - 1) // BLOCK)
    key_codes, key_scales, value_codes, value_scales = parts
    keys = _unpack(layout, key_codes, key_scales.dtype).mT
    keys = keys.mul_(key_scales[:, :, :, :1]).add_(key_scales[:, :, :, 1:])
    values = _unpack(layout, value_codes, value_scales.dtype)
    missing = value_scales.size(4) * layout.group - values.size(4)
    values = (F.pad(values, (0, missing)) if missing else values).unflatten(4, (value_scales.size(4), layout.group))
    scale, *offset = value_scales.mT[..., None].unbind(3)
    values = values.mul_(scale).add_(offset[0]) if offset else values.sub_(_centre(layout)).mul_(scale)
    wanted = slice(first % BLOCK, first % BLOCK + last - first)
    return keys.flatten(2, 3)[:, :, wanted], values.flatten(4).flatten(2, 3)[:, :, wanted, : layout.value_features]


def read(
    layout: CacheLayout, buffers: Buffers, first: int, last: int, length: int | Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Copies of the keys and values at the positions `first` to `last`, in a cache of `length` tokens.

    Positions from `length` on are zeros.
    """
    recent = buffers.recent
    features = [layout.key_features, layout.value_features]
    boundary = coded(length)
    if isinstance(length, Tensor):
        positions = torch.arange(first, last, device=recent.device)[:, None]
        keys, values = _ring_range([recent], first, last)[0].to(dtype).split(features, 3)
        if buffers.key_codes.size(2):
            old_keys, old_values = _decode(layout, buffers, first, last)
            keys = torch.where(positions < boundary, old_keys.to(dtype), keys)
            values = torch.where(positions < boundary, old_values.to(dtype), values)
        return keys.masked_fill(positions >= length, 0), values.masked_fill(positions >= length, 0)
    end = max(min(last, length), first)
    boundary = min(max(boundary, first), end)
    keys = recent.new_empty(*recent.shape[:2], last - first, features[0], dtype=dtype)
    values = recent.new_empty(*recent.shape[:2], last - first, features[1], dtype=dtype)
    if first < boundary:
        part = slice(0, boundary - first)
        keys[:, :, part], values[:, :, part] = _decode(layout, buffers, first, boundary)
    if boundary < end:
        part = slice(boundary - first, end - first)
        keys[:, :, part], values[:, :, part] = _ring_range([recent], boundary, end)[0].split(features, 3)
    if end < last:
        keys[:, :, end - first :] = 0
        values[:, :, end - first :] = 0
    return keys, values


def _attend(problem: CacheProblem, dtype: torch.dtype, operands: CacheOperands) -> Tensor:
    """An online softmax, over chunks of tokens that are dequantized one at a time."""
    query, buffers, mask, length, end, span, mask_start, scale, softcap, sinks = operands
    batch, heads, queries, features = query.shape
    grouped = (batch, buffers.recent.size(1), problem.group * queries)
    rows = query.to(dtype).reshape(*grouped, features)
    softmax = portable.OnlineSoftmax(rows, (batch, heads, queries, problem.layout.value_features), sinks)
    tokens: Any = end if length is None else length
    later = torch.arange(queries - 1, -1, -1, device=query.device)[:, None] if problem.causal else 0
    start = max(end - span, 0) if length is None else 0
    chunk = max(_MIN_CHUNK, 1 << ((end - start) // _MAX_CHUNKS).bit_length())
    for first in range(start, end, chunk):
        last = min(first + chunk, end)
        keys, values = read(problem.layout, buffers, first, last, tokens, dtype)
        positions = torch.arange(first, last, device=query.device)
        is_old = positions < tokens - span
        if length is not None:  # A weight of 0 would not hide a NaN.
            values.masked_fill_(is_old[:, None], 0)
        chunk_mask = mask
        if mask is not None and mask.ndim and mask.size(-1) != 1:
            chunk_mask = mask[..., first - mask_start : last - mask_start]
        scores = portable.scores_of(rows, keys, query.shape, scale, softcap)
        softmax.add(portable.masked(scores, chunk_mask, is_old | (positions >= tokens - later)), values)
    return softmax.result().transpose(1, 2).to(query.dtype).contiguous()
