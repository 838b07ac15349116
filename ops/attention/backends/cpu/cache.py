"""The source of tiles for `cache_attention`: a KV cache's ring of blocks, and then its ring of floats."""

import functools
from typing import Any

from ...._cpu import simd
from ...._cpu.generic import Strategy
from ...._cpu.jit import inline
from ...._cpu.simd import LANES
from ....quantized.backends.cpu.bytes import bytes_at
from ....quantized.formats import FORMATS
from .. import MAX_DECODE_QUERIES
from ..cache import BLOCK, RECENT, CacheLayout
from .online_softmax import attend_tile
from .readers import code_reader, float_reader
from .tile_products import TILE, Tile, score, score_blocks


@inline
def coded(length: int) -> int:
    return max(length - MAX_DECODE_QUERIES, 0) // BLOCK * BLOCK


@inline
def _live_tokens(fields: Any, sequence: int) -> Any:
    _, _, _, length, span = fields
    return max(length - span, 0), length


@inline
def _stage_value_scales(factors: Any, source: Any, scales: Any, count: int) -> None:
    """Joins those of a tile's blocks."""
    groups = source.values.groups
    biases = factors + groups * TILE
    for first in range(0, count, BLOCK):
        for index in range(0, groups * BLOCK, LANES):
            stored = scales + (first * source.value_arrays * groups + index)
            target = index // BLOCK * TILE + first + index % BLOCK
            simd.prefetch(stored + TILE * source.value_arrays * groups)
            simd.store(factors + target, simd.load(stored, LANES), LANES)
            if source.value_arrays == 2:
                simd.store(biases + target, simd.load(stored + groups * BLOCK, LANES), LANES)


@inline
def _attend_blocks(source: Any, buffers: Any, split: Any, block: int, token: int, live: Any) -> None:
    """`block` counts through the rings of all KV heads."""
    key_codes, key_scales, value_codes, value_scales, _ = buffers
    keys = source.keys
    values = source.values
    stored = value_scales + block * (source.value_arrays * values.groups * BLOCK)
    _stage_value_scales(split.value_scales, source, stored, live[1])
    scales = key_scales + block * (2 * keys.features)
    key_tile = Tile(keys, key_codes + block * (BLOCK * keys.row_bytes), None, scales)
    value_tile = Tile(values, value_codes + block * (BLOCK * values.row_bytes), None, split.value_scales)
    attend_tile(split, score_blocks, key_tile, value_tile, token, live)


@inline
def _attend_floats(source: Any, recent: Any, split: Any, slot: int, token: int, live: Any) -> None:
    stride = source.key_floats.row_bytes + source.value_floats.row_bytes
    floats = bytes_at(recent) + slot * stride
    key_tile = Tile(source.key_floats, floats, stride, split.key_scales)
    value_tile = Tile(source.value_floats, floats + source.key_floats.row_bytes, stride, split.value_scales)
    attend_tile(split, score, key_tile, value_tile, token, live)


@inline
def _attend(source: Any, fields: Any, split: Any, first: int, last: int) -> None:
    """A tile starts with a block, and ends early where the codes do or where a ring wraps."""
    buffers, blocks, slots, length, _ = fields
    head = split.sequence * split.sizes.kv_heads + split.kv_head
    boundary = min(coded(length), last)
    token = first // BLOCK * BLOCK
    while token < boundary:
        block = token // BLOCK % blocks
        count = min(TILE, boundary - token, (blocks - block) * BLOCK)
        _attend_blocks(source, buffers, split, head * blocks + block, token, (max(first - token, 0), count))
        token += count
    while token < last:
        slot = token % RECENT
        count = min(last - token, RECENT - slot)
        _attend_floats(source, buffers[4], split, head * slots + slot, token, (max(first - token, 0), count))
        token += count


@functools.cache
def source_for(layout: CacheLayout) -> Any:
    """Its fields are the buffers, the numbers of their blocks and slots, the length and the span."""
    centre = FORMATS[layout.encoding].centre if layout.symmetric else 0
    key_floats = float_reader(layout.dtype, layout.key_features)
    return Strategy.make(
        __name__,
        "_".join(map(str, layout)),
        keys=code_reader(layout.encoding, layout.key_features, layout.key_features, True, 0),
        values=code_reader(layout.encoding, layout.value_features, layout.group, not layout.symmetric, centre),
        key_floats=key_floats,
        value_floats=float_reader(layout.dtype, layout.value_features),
        value_arrays=1 if layout.symmetric else 2,
        query_order=key_floats,
        queries_first=True,
        live_tokens=_live_tokens,
        attend=_attend,
    )
