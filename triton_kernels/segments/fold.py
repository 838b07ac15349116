"""Reduces each segment's rows to one, with the same work for every program whatever the lengths.

The work is a line of items, as in a merge-path SpMV: one for each row, and after a segment's last row `UNROLL` for its
close. Segment `s` thus opens at item `start + s * UNROLL` and closes at `end + s * UNROLL`, and a binary search finds
the place of any item. States are combined in a fixed order and without atomics, so the same config gives the same bits.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ..launch import ceil_div, launch
from .bounds import search, span
from .fold_formulas import FORMULAS
from .tiling import UNSPECIALISED, Sizes, tiling
from .tuples import lane_numbers, load_each, shift_each, store_each, where_each

_LEAST_ROUNDS = 8  # A lane's search and scan cost about as much as a few rounds.
_STATE_PARTS = tl.constexpr(2)
_STITCH_UNROLL = tl.constexpr(4)


@triton.jit
def _edges(scratch: tl.tensor, state: tl.tuple, part_size: tl.tensor) -> tl.tuple:
    """Typed pointers to the parts of the scratch memory, each `[tiles, 2, features]` for the tiles' heads and tails."""
    pointers = ()  # type: tuple
    for i in tl.static_range(len(state)):
        pointers += ((scratch + i * part_size).to(tl.pointer_type(state[i].dtype)),)
    return pointers


@triton.jit
def _scan_lanes(states: tl.tuple, segment: tl.tensor, COMBINE: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Gives each lane the combined states of itself and the lanes above it that are in the same segment."""
    lane = tl.arange(0, LANES)[:, None]
    for level in tl.static_range(10):
        if 1 << level < LANES:
            joins = (lane >= 1 << level) & (shift_each((segment,), 1 << level)[0] == segment)
            states = where_each(joins, COMBINE(shift_each(states, 1 << level), states), states)
    return states


@triton.jit(do_not_specialize=UNSPECIALISED)
def _fold_tiles(
    scratch: tl.tensor,
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    batches: tl.tensor,
    rows: tl.tensor,
    segments: tl.tensor,
    packs: tl.tensor,
    tiles: tl.tensor,
    rounds: tl.tensor,
    initial: tl.float64,
    results: tl.tuple,
    per_row: tl.tuple,
    per_segment: tl.tuple,
    IDENTITY: tl.constexpr,
    LIFT: tl.constexpr,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
    WIDE: tl.constexpr,
    UNROLL: tl.constexpr,
    PACK: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    INDEX: tl.constexpr,
    BATCHED: tl.constexpr,
) -> None:
    """A program owns one tile of items and one block of features. It reads each row once.

    The tile is cut into `LANES` equal runs, and each lane walks its own. In a round it adds up to `UNROLL` rows of one
    segment to its state, and stores the result if they were the last. As a close is charged a whole round, no lane
    needs more than `rounds`. Lanes never talk while they walk. Only the first segment that a lane closes may have begun
    in other lanes; it waits for one scan across them at the end. What crosses the tile's own edges goes to `scratch`.
    """
    features = tl.cast(packs, INDEX) * PACK
    rows, segments, run = tl.cast(rows, INDEX), tl.cast(segments, INDEX), tl.cast(rounds, INDEX) * UNROLL
    all_segments = batches * segments
    bounds = (offsets, offsets_stride, rows, segments, all_segments)
    feature_blocks = (features + BLOCK_FEATURES - 1) // BLOCK_FEATURES
    tile = (tl.program_id(0) // feature_blocks).to(INDEX)
    column = tl.program_id(0) % feature_blocks * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)[None, :]
    in_row = column < features
    lane = lane_numbers(per_row[0], features, column, LANES)

    item = (tile * LANES + lane) * run
    first_segment = search(bounds, item, tl.zeros_like(rows), all_segments, UNROLL, BATCHED)
    segment, row = first_segment, item - first_segment * UNROLL

    zeros = tl.zeros((LANES, BLOCK_FEATURES), WIDE)
    initial = tl.full(zeros.shape, initial, WIDE)
    nothing = IDENTITY(zeros, tl.full(zeros.shape, rows, INDEX))
    state, head = nothing, nothing
    while rounds > 0:
        start, end, base = span(bounds, segment, BATCHED)
        limit = item + run - segment * UNROLL  # The row at which this lane's run would end.
        row, stop = tl.maximum(row, start), tl.minimum(end, limit)
        shared = load_each(per_segment, segment * features + column, (row < stop) & in_row)
        loaded = ()  # type: tuple
        for step in tl.static_range(UNROLL):  # All loads first, so that they are in flight together.
            loaded += (load_each(per_row, (row + step) * features + column, (row + step < stop) & in_row),)
        for step in tl.static_range(UNROLL):
            lifted = LIFT(loaded[step], shared, tl.broadcast_to(row + step - base, zeros.shape))
            state = where_each(row + step < stop, COMBINE(state, lifted), state)
        row = tl.minimum(row + UNROLL, stop)

        closes = (row == end) & (end < limit) & (segment < all_segments)
        is_head = segment == first_segment
        finished = FINISH(state, end - start, initial)
        store_each(results, segment * features + column, finished, closes & ~is_head & in_row)
        head = where_each(closes & is_head, state, head)
        state = where_each(closes, nothing, state)
        segment += closes.to(INDEX)
        rounds -= 1

    tails = _scan_lanes(state, segment, COMBINE, LANES)
    head = where_each(lane > 0, COMBINE(shift_each(tails, 1), head), head)
    first_start, first_end, _ = span(bounds, first_segment, BATCHED)
    has_head = (segment > first_segment) & in_row
    began_earlier = first_start + first_segment * UNROLL < tile * LANES * run
    finished = FINISH(head, first_end - first_start, initial)
    store_each(results, first_segment * features + column, finished, has_head & ~began_earlier)

    edges = _edges(scratch, state, tiles * 2 * features)
    place = tl.broadcast_to(tile * 2 * features + column, zeros.shape)
    store_each(edges, place, head, has_head & began_earlier)
    store_each(edges, place + features, tails, (lane == LANES - 1) & in_row)
    first_segments = scratch + _STATE_PARTS * tiles * 2 * features
    tl.store(first_segments + tile + lane, first_segment, mask=lane + tl.program_id(0) % feature_blocks == 0)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _stitch_tiles(
    scratch: tl.tensor,
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    batches: tl.tensor,
    rows: tl.tensor,
    segments: tl.tensor,
    packs: tl.tensor,
    tiles: tl.tensor,
    rounds: tl.tensor,
    initial: tl.float64,
    results: tl.tuple,
    IDENTITY: tl.constexpr,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
    WIDE: tl.constexpr,
    UNROLL: tl.constexpr,
    PACK: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    INDEX: tl.constexpr,
    BATCHED: tl.constexpr,
) -> None:
    """A program owns the segment that began before its tile and closes in it, if there is one, and a block of features.

    It reads the tails of the tiles that the segment crossed and its own tile's head, and stores the result.
    """
    features = tl.cast(packs, INDEX) * PACK
    rows, segments = tl.cast(rows, INDEX), tl.cast(segments, INDEX)
    tile_items = tl.cast(rounds, INDEX) * UNROLL * LANES
    feature_blocks = (features + BLOCK_FEATURES - 1) // BLOCK_FEATURES
    tile = (tl.program_id(0) // feature_blocks).to(INDEX)
    segment = tl.load(scratch + _STATE_PARTS * tiles * 2 * features + tile).to(INDEX)
    start, end, _ = span((offsets, offsets_stride, rows, segments, batches * segments), segment, BATCHED)
    source = (start + segment * UNROLL) // tile_items
    if (source < tile) & ((end + segment * UNROLL) // tile_items == tile) & (segment < batches * segments):
        column = tl.program_id(0) % feature_blocks * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)[None, :]
        lane = tl.arange(0, LANES)[:, None]
        zeros = tl.zeros((LANES, BLOCK_FEATURES), WIDE)
        state = IDENTITY(zeros, tl.full(zeros.shape, rows, INDEX))
        edges = _edges(scratch, state, tiles * 2 * features)
        while source <= tile:
            for step in tl.static_range(_STITCH_UNROLL):
                crossed = source + step * LANES + lane
                place = (crossed * 2 + (crossed < tile).to(INDEX)) * features + column
                edge = load_each(edges, place, (crossed <= tile) & (column < features))
                state = where_each(crossed <= tile, COMBINE(state, edge), state)
            source += _STITCH_UNROLL * LANES
        state = _scan_lanes(state, tl.zeros_like(lane), COMBINE, LANES)
        finished = FINISH(state, end - start, tl.full(zeros.shape, initial, WIDE))
        place = tl.broadcast_to(segment * features + column, zeros.shape)
        store_each(results, place, finished, (lane == LANES - 1) & (column < features))


def fold(
    sizes: Sizes,
    formula: str,
    per_row: Sequence[torch.Tensor],
    per_segment: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    initial: float,
    *,
    programs: int,
    unroll: int,
    num_warps: int,
) -> None:
    """Fills `results`, with about `programs` programs whose threads have `unroll` loads in flight."""
    data = per_row[0]
    if formula in ("prod", "factors") and data.element_size() == 2:  # Eight wide states a thread leave few registers.
        unroll = min(unroll, 2)
    shape = tiling(sizes, data.element_size(), 1, num_warps)
    items = sizes.batches * (sizes.rows + sizes.segments * unroll)
    rounds = ceil_div(items, shape.lanes * unroll)
    # Lanes of narrow rows share cache lines, so their runs stay short. The others grow, which leaves less to stitch.
    share = 0 if shape.is_narrow else ceil_div(rounds * shape.feature_blocks, programs)
    rounds = min(rounds, max(share, _LEAST_ROUNDS))
    tiles = ceil_div(items, rounds * unroll * shape.lanes)
    scratch = data.new_empty(tiles * (_STATE_PARTS.value * 2 * sizes.features + 1), dtype=torch.int64)

    identity, lift, combine, finish = FORMULAS[formula]
    arguments = (*shape.arguments, tiles, rounds, initial, tuple(results))
    wide = tl.float64 if data.dtype == torch.float64 else tl.float32
    constants = dict(shape.constants, IDENTITY=identity, COMBINE=combine, FINISH=finish, WIDE=wide, UNROLL=unroll)
    count = tiles * shape.feature_blocks
    launch(_fold_tiles, count, scratch, *arguments, tuple(per_row), tuple(per_segment), LIFT=lift, **constants)
    if tiles > 1:
        launch(_stitch_tiles, count, scratch, *arguments, **constants)
