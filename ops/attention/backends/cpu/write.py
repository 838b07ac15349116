"""Appends tokens to a KV cache, with the bits that plain torch gives.

First the threads divide the blocks that the tokens complete. A block is staged as float32, and stays in L1 between its
ranges and its codes. Only then are the tokens copied into the ring of floats, which those blocks may have read. The
format and the features are run-time arguments, so one compilation serves them all.
"""

from typing import Any, NamedTuple

import numpy as np

from ...._cpu import simd
from ...._cpu.jit import inline, kernel, outline
from ...._cpu.pointer import allocate, release
from ...._cpu.simd import LANES
from ...._cpu.threads import ALONE, Team, parallel
from ....quantized.backends.cpu.bytes import bytes_at, write_lanes
from ....quantized.backends.cpu.quantize import ROUNDER, clamp, float8_bits
from ....quantized.formats import FORMATS
from ..cache import BLOCK, RECENT, CacheLayout
from .cache import coded
from .staging import Strided, offset, stage

_LEAST_SHARED = 1 << 15  # Floats. One thread copies fewer before another has started.


class _Layout(NamedTuple):
    key_features: int
    value_features: int
    group: int
    groups: int
    symmetric: int
    bits: int
    mantissa: int  # Its bits in a float8 code, and 0 for integers.
    lowest: int
    centre: int
    highest: int


class _Write(NamedTuple):
    buffers: Any
    keys: Any  # These two are `Strided`.
    values: Any
    live: Any  # An address, the strides of sequences and positions, and the number of positions.
    kv_heads: int
    blocks: int
    slots: int
    start: int
    end: int


def constants_of(layout: CacheLayout) -> tuple[int, ...]:
    format = FORMATS[layout.encoding]
    sizes = (layout.key_features, layout.value_features, layout.group, layout.groups, int(layout.symmetric))
    return *sizes, format.bits, format.mantissa, format.lowest, format.centre, format.highest


@outline
def _stage_token(target: Any, write: Any, layout: Any, head: int, position: int) -> None:
    """A new token's keys and values, rounded to the dtype of the cache's floats."""
    sequence, kv_head = divmod(head, write.kv_heads)
    sides = ((write.keys, 0, layout.key_features), (write.values, layout.key_features, layout.value_features))
    for source, first, count in sides:
        start = offset(source, sequence, kv_head, position - write.start, 0)
        stage(target + first, source.address, source.dtype, start, source.strides[3], count)
    for index in range(0, layout.key_features + layout.value_features, LANES):
        simd.store(target + index, simd.rounded(simd.load(target + index, LANES), write.buffers[4]), LANES)


@inline
def _widen(low: Any, high: Any, lower: Any, higher: Any) -> Any:
    """A range that also holds another. It keeps a NaN."""
    is_nan = lower != lower
    return simd.where(is_nan, lower, simd.minimum(lower, low)), simd.where(is_nan, lower, simd.maximum(higher, high))


@inline
def _scale_and_offset(low: Any, high: Any, layout: Any) -> Any:
    return (high - low) / (layout.highest - layout.lowest), (high + low) / 2 if layout.mantissa else low


@inline
def _quotient(distance: Any, scale: Any) -> Any:
    return distance / simd.where(scale == 0, 1, scale)


@outline
def _write_codes(target: Any, quotients: Any, count: int, centre: int, layout: Any) -> None:
    for index in range(0, count, LANES):
        steps = simd.load(quotients + index, LANES)
        if not layout.mantissa:
            steps = clamp(steps, -1024.0, 1024.0) + ROUNDER - ROUNDER + centre
        steps = simd.where(steps == steps, clamp(steps, layout.lowest, layout.highest), 0)
        fields = float8_bits(steps, layout.mantissa) if layout.mantissa else simd.cast(steps, np.int32(0))
        if layout.bits == 4:
            fields = simd.where(simd.lane_numbers(LANES) & 7 == 7, fields ^ 8, fields)
        write_lanes(target + (index * layout.bits >> 3), fields, layout.bits, LANES)


@inline
def _live_bits(live: Any, sequence: int, first: int) -> int:
    """One for each token of a block."""
    address, sequence_stride, stride, positions = live
    bits = (1 << BLOCK) - 1
    for token in range(min(BLOCK, positions - first)):
        if not bytes_at(address)[sequence * sequence_stride + (first + token) * stride]:
            bits -= 1 << token
    return bits


@inline
def _encode_keys(codes: Any, scales: Any, tokens: Any, transposed: Any, live_bits: int, layout: Any) -> None:
    """A vector of channels at a time. Their quotients replace them, and are transposed."""
    width = layout.key_features + layout.value_features
    for channel in range(0, layout.key_features, LANES):
        low = simd.cast(np.inf if live_bits else 0.0, tokens)
        high = 0 - low
        for token in range(BLOCK):
            if live_bits >> token & 1:
                vector = simd.load(tokens + (token * width + channel), LANES)
                low, high = _widen(low, high, vector, vector)
        scale, bias = _scale_and_offset(low, high, layout)
        simd.store(scales + channel, scale, LANES)
        simd.store(scales + (layout.key_features + channel), bias, LANES)
        for index in range(channel, BLOCK * width, width):
            simd.store(tokens + index, _quotient(simd.load(tokens + index, LANES) - bias, scale), LANES)
        for token in range(0, BLOCK, LANES):
            _transpose(transposed + token, tokens + (token * width + channel), width)
        _write_codes(codes + (channel * BLOCK * layout.bits >> 3), transposed, LANES * BLOCK, 0, layout)


@outline
def _transpose(target: Any, source: Any, stride: int) -> None:
    simd.transpose(target, BLOCK, source, stride)


@inline
def _encode_value(codes: Any, scales: Any, value: Any, layout: Any) -> None:
    """One token. Its quotients replace it."""
    for group in range(layout.groups):
        first = group * layout.group
        last = min(first + layout.group, layout.value_features)
        low = simd.load(value + first, LANES)
        high = low
        for index in range(first + LANES, last, LANES):
            vector = simd.load(value + index, LANES)
            low, high = _widen(low, high, vector, vector)
        for distance in (8, 4, 2, 1):
            low, high = _widen(low, high, simd.swap_lanes(low, distance), simd.swap_lanes(high, distance))
        bias = simd.cast(0, value)
        if not layout.symmetric:
            scale, bias = _scale_and_offset(low, high, layout)
            scales[(layout.groups + group) * BLOCK] = simd.lane(bias, 0)
        elif layout.mantissa:
            scale = simd.maximum(high, 0 - low) / layout.highest
        else:
            scale = simd.where(high > 0 - low, high, low) / -layout.centre
        scales[group * BLOCK] = simd.lane(scale, 0)
        for index in range(first, last, LANES):
            simd.store(value + index, _quotient(simd.load(value + index, LANES) - bias, scale), LANES)
    _write_codes(codes, value, layout.value_features, layout.centre * layout.symmetric, layout)


@parallel
@inline
def _encode_blocks(first: int, last: int, filled: int, write: Any, layout: Any) -> None:
    """The last `filled` blocks of each KV head."""
    key_codes, key_scales, value_codes, value_scales, recent = write.buffers
    width = layout.key_features + layout.value_features
    tokens = allocate(BLOCK * (width + LANES), np.float32(0))
    for number in range(first, last):
        head, index = divmod(number, filled)
        start = coded(write.end) - (filled - index) * BLOCK
        for position in range(start, start + BLOCK):
            target = tokens + (position - start) * width
            if position >= write.start:
                _stage_token(target, write, layout, head, position)
                continue
            source = recent + (head * write.slots + position % RECENT) * width
            for feature in range(0, width, LANES):
                simd.store(target + feature, simd.load(source + feature, LANES), LANES)
        block = head * write.blocks + start // BLOCK % write.blocks
        codes = key_codes + (block * layout.key_features * BLOCK * layout.bits >> 3)
        scales = key_scales + block * 2 * layout.key_features
        live_bits = _live_bits(write.live, head // write.kv_heads, start)
        _encode_keys(codes, scales, tokens, tokens + BLOCK * width, live_bits, layout)
        for token in range(BLOCK):
            codes = value_codes + ((block * BLOCK + token) * layout.value_features * layout.bits >> 3)
            scales = value_scales + (block * (2 - layout.symmetric) * layout.groups * BLOCK + token)
            _encode_value(codes, scales, tokens + (token * width + layout.key_features), layout)
    release(tokens)


@parallel
@inline
def _copy_floats(first: int, last: int, write: Any, layout: Any) -> None:
    width = layout.key_features + layout.value_features
    token = allocate(width, np.float32(0))
    for head in range(first, last):
        for position in range(max(write.start, write.end - RECENT), write.end):
            _stage_token(token, write, layout, head, position)
            target = write.buffers[4] + (head * write.slots + position % RECENT) * width
            for feature in range(0, width, LANES):
                simd.store(target + feature, simd.load(token + feature, LANES), LANES)
    release(token)


@kernel
def write_tokens(team: Team, buffers: Any, keys: Any, values: Any, live: Any, sizes: Any, constants: Any) -> None:
    """`sizes` has the batch, and then the last fields of `_Write`."""
    layout = _Layout(*constants)
    write = _Write(buffers, Strided(*keys), Strided(*values), live, *sizes[1:])
    heads = sizes[0] * write.kv_heads
    filled = min((coded(write.end) - coded(write.start)) // BLOCK, write.blocks)
    if filled:
        _encode_blocks(team, heads * filled, (filled, write, layout))
    copied = heads * min(write.end - write.start, RECENT) * (layout.key_features + layout.value_features)
    _copy_floats(ALONE if copied < _LEAST_SHARED else team, heads, (write, layout))
