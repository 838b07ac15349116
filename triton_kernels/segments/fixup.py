"""The fix-up: joins the pieces of the segments that cross the borders of a reduction's lanes and tiles.

A run of items leaves a *head*, its part of the first segment that closes in it, and a *tail*, its part of the segment
that is open at its end.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from ..launch import SECTOR_BYTES, Launcher, all_registers
from .bounds import span
from .chunks import lane_numbers
from .formulas import combine, finish, identity
from .tiling import UNSPECIALISED, Sizes, own_block, tiling
from .tuples import load_each, store_each, take_each, where_each

_STATE_PARTS = tl.constexpr(2)
_LOADS_IN_FLIGHT = tl.constexpr(16)
_NUM_WARPS = 4


def scratch_per_tile(features: int) -> int:
    """In int64 elements."""
    return _STATE_PARTS.value * 2 * features + 1


@triton.jit
def partials_in(scratch: tl.tensor, state: tl.tuple, tiles: tl.tensor, features: tl.tensor) -> tl.tuple:
    """Pointers to each part of the tiles' tails and heads, `[2, tiles, features]`; and to their first segments."""
    pointers = ()  # type: tuple
    for i in tl.static_range(len(state)):
        pointers += ((scratch + i * 2 * tiles * features).to(tl.pointer_type(state[i].dtype)),)
    return pointers, scratch + _STATE_PARTS * 2 * tiles * features


@triton.jit
def scan_lanes(tails: tl.tuple, reach: tl.tensor, run: tl.tensor, REDUCTION: tl.constexpr) -> tl.tuple:
    """Joins each lane's tail to those above it of the same segment, which opened `reach` items before its run's end."""
    LANES: tl.constexpr = tails[0].shape[0]
    lane = tl.arange(0, LANES)[:, None]
    above = tl.broadcast_to(tl.minimum((reach - 1) // run, lane), tails[0].shape)
    for level in tl.static_range(10):
        if 1 << level < LANES:
            joined = combine(REDUCTION, take_each(tails, tl.maximum(lane - (1 << level), 0)), tails)
            tails = where_each(above >= 1 << level, joined, tails)
    return tails


@triton.jit
def _first_segment(first_segments: tl.tensor, tile: tl.tensor, tiles: tl.tensor, all_segments: tl.tensor) -> tl.tensor:
    """Past the last tile, and for any number that is no segment's, the one past the last segment."""
    segment = tl.load(first_segments + tile, mask=tile < tiles, other=-1).to(all_segments.dtype)
    return tl.where((segment >= 0) & (segment < all_segments), segment, all_segments)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _fix_up_tiles(
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    batches: tl.tensor,
    rows: tl.tensor,
    segments: tl.tensor,
    row_vectors: tl.tensor,
    scratch: tl.tensor,
    tiles: tl.tensor,
    rounds: tl.tensor,
    initial: tl.float64,
    results: tl.tuple,
    per_segment: tl.tuple,
    REDUCTION: tl.constexpr,
    SIGN: tl.constexpr,
    NEUTRAL: tl.constexpr,
    WIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE_LANES: tl.constexpr,
    LANES: tl.constexpr,
    FEATURES: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    INDEX: tl.constexpr,
    BATCHED: tl.constexpr,
) -> None:
    """A program owns the first segments of `LANES` tiles, one a lane, and finishes those that close in their tile.

    It reads their partial states from `scratch`, and writes their results. A lane joins its tile's head to the tails
    before it, which one scan gathers. The segment of the first lane may have begun any number of tiles earlier, and all
    lanes read those tails together. A block of features is one sector, so that even a single giant segment is split
    among many programs, each with many lanes.
    """
    features, group, column = own_block(row_vectors, FEATURES, VECTOR, BLOCK_FEATURES, INDEX)
    rows = tl.cast(rows, INDEX)
    segments = tl.cast(segments, INDEX)
    run = tl.cast(rounds, INDEX) * TILE_LANES
    all_segments = batches * segments
    bounds = (offsets, offsets_stride, rows, segments, all_segments, 0)
    in_row = column < features
    zeros = tl.zeros((LANES, BLOCK_FEATURES), WIDE)
    earlier = identity(REDUCTION, zeros, tl.full(zeros.shape, rows, INDEX))
    partials, first_segments = partials_in(scratch, earlier, tiles, features)

    top = group * LANES + 1
    lane = lane_numbers(partials[0], features, column, LANES)
    tile = top + lane
    first = _first_segment(first_segments, top, tiles, all_segments)
    segment = _first_segment(first_segments, tile, tiles, all_segments)
    closes = (_first_segment(first_segments, tile + 1, tiles, all_segments) > segment) & in_row
    tails = load_each(partials, (tile - 1) * features + column, (tile < tiles) & in_row)
    head = load_each(partials, (tiles + tile) * features + column, closes)
    of_segment = load_each(per_segment, segment * features + column, closes)
    start, end, _ = span(bounds, segment, BATCHED)
    first_start, first_end, _ = span(bounds, first, BATCHED)

    source = (first_start // CHUNK + first) // run
    if (source < top - 1) & (first_end // CHUNK + first < (top + LANES) * run) & (first < all_segments):
        UNROLL: tl.constexpr = _LOADS_IN_FLIGHT // len(earlier) // (2 if tl.float64 == WIDE else 1)
        while source < top - 1:
            for step in tl.static_range(UNROLL):
                crossed = source + step * LANES + lane
                tail = load_each(partials, crossed * features + column, (crossed < top - 1) & in_row)
                earlier = where_each(crossed < top - 1, combine(REDUCTION, earlier, tail), earlier)
            source += UNROLL * LANES
        earlier = take_each(scan_lanes(earlier, LANES, 1, REDUCTION), tl.full((1, 1), LANES - 1, tl.int32))
    tails = where_each(lane == 0, combine(REDUCTION, earlier, tails), tails)
    state = combine(REDUCTION, scan_lanes(tails, tile * run - (start // CHUNK + segment), run, REDUCTION), head)
    finished = finish(REDUCTION, SIGN, NEUTRAL, state, of_segment, end - start, tl.full(zeros.shape, initial, WIDE))
    store_each(results, segment * features + column, finished, closes)


def prepare(sizes: Sizes, **constants: Any) -> Callable[..., None]:
    """The launcher that finishes the segments which a reduction has left in its scratch memory."""
    shape = tiling(sizes, constants["WIDE"].itemsize, _NUM_WARPS, SECTOR_BYTES)
    start = Launcher(_fix_up_tiles, LANES=shape.lanes, **constants, **shape.constants, **all_registers())

    def fix_up(tiles: int, bounds: Any, operands: Any) -> None:
        groups = -(-(tiles - 1) // shape.lanes)
        start(groups * shape.feature_blocks, *bounds, shape.row_vectors, *operands)

    return fix_up
