"""Reduces each segment's rows to one, with the same work for every program whatever the lengths.

Rows are cut into chunks at the multiples of `CHUNK`. The work is a line of items, as in a merge-path SpMV: item
`chunk + segment` is what that chunk holds of that segment. From one item to the next, either the segment closes or
the chunk does, so a search finds the position of any item. States are combined in a fixed order and without atomics,
and the same config gives the same bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import SECTOR_BYTES, VECTOR_BYTES, Launcher, all_registers, power_of_two
from ..numerics import count_bits
from . import fixup
from .bounds import bisect, bracket, span
from .chunks import lane_numbers, load_entries, load_packed_rows, load_remainder, load_rows, load_rows_at
from .fixup import partials_in, scan_lanes
from .formulas import REDUCTIONS, along_edge, combine, finish, identity, lift
from .tiling import UNSPECIALISED, Sizes, own_block, tiling
from .tuples import advance_each, load_each, store_each, take_each, where_each
from .validation import validate

_LINE_BYTES = 128
_LEAST_ROUNDS = 4  # A lane's search and scan cost about as much.
_MOST_NARROW_ROUNDS = 8  # Lanes of narrow rows share cache lines, so their runs stay short.
_LONGEST_CHUNK = 16


@triton.jit
def _closes_before(segment: tl.tensor, target: tl.tuple) -> tl.tensor:
    item, bounds, CHUNK, BATCHED = target
    return span(bounds, segment, BATCHED)[1] // CHUNK + segment < item


@triton.jit(do_not_specialize=UNSPECIALISED)
def _reduce_tiles(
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
    per_row: tl.tuple,
    links: tl.tuple,
    table_rows: tl.tensor,
    marks: tl.tensor,
    error_flag: tl.tensor,
    least_end: tl.tensor,
    unwritten: tl.tensor,
    REDUCTION: tl.constexpr,
    SIGN: tl.constexpr,
    NEUTRAL: tl.constexpr,
    WIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    PACKED: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_FEATURES: tl.constexpr,
    ADDEND: tl.constexpr,
    RELU: tl.constexpr,
    HAS_VECTOR: tl.constexpr,
    LANES: tl.constexpr,
    FEATURES: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    INDEX: tl.constexpr,
    BATCHED: tl.constexpr,
) -> None:
    """A program owns one tile of `LANES * rounds` items and one block of features. It reads each row once.

    It writes the results of the segments that lie inside its tile. Tiles are equal whatever the lengths are.

    Each lane walks its own run of items, one a round: it adds the item's rows to its state, and stores the result if
    they were the segment's last. A round waits for memory once, as it reads the next segment's bounds beside the rows.
    Lanes never talk while they walk. Only the first segment that a lane closes may have begun in other lanes; it waits
    for one scan across them at the end. What crosses the tile's borders goes to `scratch`, for the fix-up, so a
    call of one tile needs neither.

    `links` is empty, or `(index,)` for rows that are found through it, or on a graph `(index, order, weights,
    addend, vector)`, without those of the last three that it lacks. `ADDEND` is that one's position, or 0.
    `marks`, if given, is `[items, features]` and gets a bit for each row whose lifted state is 1 and not 0.
    """
    features, tile, column = own_block(row_vectors, FEATURES, VECTOR, BLOCK_FEATURES, INDEX)
    rows = tl.cast(rows, INDEX)
    segments = tl.cast(segments, INDEX)
    run = tl.cast(rounds, INDEX)
    all_rows = batches * rows
    all_segments = batches * segments
    bounds = (offsets, offsets_stride, rows, segments, all_segments, unwritten)
    validate(bounds, error_flag, least_end, BATCHED)
    in_row = column < features
    lane = lane_numbers(per_row[0], features, column, LANES)
    if PACKED:
        remainder = load_remainder(per_row, all_rows * FEATURES, CHUNK * FEATURES, PACKED)
    vector = load_each((links[len(links) - 1],), column, in_row)[0] if HAS_VECTOR else None

    top = tile * LANES * run
    item = top + lane * run
    bottom = top + (LANES - 1) * run
    first, last = bracket(_closes_before, (top, bounds, CHUNK, BATCHED), (bottom, bounds, CHUNK, BATCHED), all_segments)
    head_segment = bisect(_closes_before, (item, bounds, CHUNK, BATCHED), first + tl.zeros_like(item), last - first)
    segment = head_segment
    start, end, base = span(bounds, segment, BATCHED)
    head_length = end - start

    zeros = tl.zeros((LANES, BLOCK_FEATURES), WIDE)
    initial = tl.full(zeros.shape, initial, WIDE)
    nothing = identity(REDUCTION, zeros, tl.full(zeros.shape, rows, INDEX))
    state = nothing
    head = nothing
    while rounds > 0:
        following = span(bounds, segment + 1, BATCHED)
        chunk = item - segment
        low = _within(start - chunk * CHUNK, CHUNK)
        high = _within(end - chunk * CHUNK, CHUNK)
        live = (-1 << low) & ~(-1 << high)
        if len(links) > 0:
            numbers = load_entries(links[0], chunk * CHUNK - base, live, tl.cast(table_rows, INDEX), CHUNK)
            if len(links) > 2:
                edges = load_entries(links[1], chunk * CHUNK, live, rows, CHUNK)
            if HEADS == 1:
                weights = load_rows_at(links[2:3], edges, live, 1, 0, True)
            elif HEAD_FEATURES == 1:
                weights = load_rows_at(links[2:3], edges, live, features, column, in_row)
            elif HEADS:
                weights = load_rows_at(links[2:3], edges, live, HEADS, column // HEAD_FEATURES, in_row)
            if ADDEND:
                addends = load_rows_at((links[ADDEND],), edges, live, features, column, in_row)
            tables = advance_each(per_row, base * features) if BATCHED else per_row
            loaded = load_rows_at(tables, numbers, live, features, column, in_row)
        elif PACKED:
            is_full = (live != 0) & (chunk < all_rows // CHUNK)
            loaded = load_packed_rows(per_row, chunk, is_full, remainder, FEATURES, CHUNK)
        else:
            loaded = load_rows(per_row, chunk, live, features, column, CHUNK)
        exists = (segment < all_segments) & in_row
        of_segment = load_each(per_segment, segment * features + column, exists)
        bits = tl.zeros(zeros.shape, tl.int32)
        for step in tl.static_range(CHUNK):
            row = loaded[step]
            if len(links) > 1:
                weight = weights[step][0] if HEADS else None
                addend = addends[step][0] if ADDEND else None
                row = along_edge(
                    REDUCTION, RELU, per_row[0].dtype.element_ty, row, of_segment, weight, addend, vector, initial
                )
            number = numbers[step] if len(links) > 0 else chunk * CHUNK + step - base
            lifted = lift(REDUCTION, SIGN, row, of_segment, tl.broadcast_to(number, zeros.shape))
            if marks is None:
                state = where_each(live & 1 << step != 0, combine(REDUCTION, state, lifted), state)
            else:
                bits += lifted[0].to(tl.int32) << step
        if marks is not None:
            state = combine(REDUCTION, state, (count_bits(bits & live).to(INDEX),))
            tl.store(marks + item * features + column, bits, mask=exists & (live != 0))

        closes = (high < CHUNK) & (segment < all_segments)
        is_head = segment == head_segment
        finished = finish(REDUCTION, SIGN, NEUTRAL, state, of_segment, end - start, initial)
        store_each(results, segment * features + column, finished, closes & ~is_head & in_row)
        head = where_each(closes & is_head, state, head)
        state = where_each(closes, nothing, state)
        start, end, base = where_each(closes, following, (start, end, base))
        segment += closes.to(INDEX)
        item += 1
        rounds -= 1

    tails = scan_lanes(state, item - (start // CHUNK + segment), run, REDUCTION)
    head = where_each(lane > 0, combine(REDUCTION, take_each(tails, tl.maximum(lane - 1, 0)), head), head)
    has_head = (segment > head_segment) & in_row
    needs_fix_up = head_segment == tl.where(tile > 0, first, -1)
    offset = head_segment * features + column
    is_final = has_head & ~needs_fix_up
    finished = finish(REDUCTION, SIGN, NEUTRAL, head, load_each(per_segment, offset, is_final), head_length, initial)
    store_each(results, offset, finished, is_final)

    partials, first_segments = partials_in(scratch, state, tiles, features)
    offset = tl.broadcast_to(tile * features + column, zeros.shape)
    store_each(partials, offset, tails, (lane == tl.where(tile + 1 < tiles, LANES - 1, -1)) & in_row)
    store_each(partials, offset + tiles * features, head, has_head & needs_fix_up)
    tl.store(first_segments + tile, first, mask=(tl.min(column) == 0) & (tile > 0))


@triton.jit
def _within(row: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(row, 0), CHUNK).to(tl.int32)


class Config(NamedTuple):
    programs: int  # About so many divide the work.
    unroll: int  # The least rows that a lane has in flight.
    num_warps: int


def chunk_rows(sizes: Sizes, unroll: int) -> int:
    """`unroll` rows; more if they would not fill a sector, or if a thread's part of each is a single register."""
    if sizes.features > 1 and sizes.features % 2 and sizes.dtype.itemsize <= 4:
        unroll *= 2
    return min(max(unroll, SECTOR_BYTES // power_of_two(sizes.features * sizes.dtype.itemsize)), _LONGEST_CHUNK)


def prepare(config: Config, sizes: Sizes, formula: str, neutral: float | None, widens: bool) -> Callable[..., None]:
    """The launcher that fills `results`. With `neutral`, `initial` is for empty segments alone.

    `widens` says that a result has another dtype than the rows.
    `reading` is `(links, table_rows)`, and `validation` is `(error_flag, least_end, unwritten)`.
    """
    size = sizes.dtype.itemsize
    features = sizes.features
    traits = REDUCTIONS[formula]
    is_heavy = traits.is_product and size == 2  # Eight wide states a thread leave few registers.
    has_addend, relu, has_vector = sizes.message or (False, False, False)
    edge_rows = has_addend + (1 < sizes.heads == features)  # They take registers too.
    is_wide_score = has_vector and size == 2  # So do the vector and the target's row, in eight floats each.
    unroll = max(config.unroll >> max(edge_rows, is_wide_score), 1)
    chunk = chunk_rows(sizes, min(unroll, 2) if is_heavy else unroll)
    lanes, block_features, blocks, row_vectors, tiling_constants = tiling(sizes, size, config.num_warps)
    wide = tl.float64 if sizes.dtype == torch.float64 else tl.float32
    constants = {
        "REDUCTION": traits.negates or formula,
        "SIGN": -1 if traits.negates else 1,
        "NEUTRAL": neutral,
        "WIDE": wide,
        "CHUNK": chunk,
    }
    is_direct = sizes.most_table_rows is None
    packed = is_direct and features * size < VECTOR_BYTES and features == block_features and VECTOR_BYTES // size
    reads = {"PACKED": packed, "HEADS": sizes.heads, "HEAD_FEATURES": sizes.heads > 1 and features // sizes.heads}
    reads |= {"ADDEND": has_addend and 2 + (sizes.heads > 0), "RELU": relu, "HAS_VECTOR": has_vector}
    registers = {} if traits.is_plain_sum and is_direct and not widens else all_registers()
    start = Launcher(_reduce_tiles, **reads, LANES=lanes, **constants, **tiling_constants, **registers)
    fix_up = fixup.prepare(sizes, TILE_LANES=lanes, **constants)
    per_tile = fixup.scratch_per_tile(features)
    most_rounds = _MOST_NARROW_ROUNDS if features * size < _LINE_BYTES else 2**62
    all_lanes = config.programs * lanes

    def reduce(
        bounds: Any,
        per_row: Any,
        per_segment: Any,
        results: Any,
        initial: float,
        reading: Any,
        marks: Any,
        validation: Any,
    ) -> None:
        offsets, _, batches, rows, segments = bounds
        items = batches * rows // chunk + batches * segments
        rounds = min(max(-(-items * blocks // all_lanes), _LEAST_ROUNDS), -(-items // lanes), most_rounds)
        tiles = -(-items // (rounds * lanes))
        scratch = offsets.new_empty(tiles * per_tile) if tiles > 1 else offsets
        operands = (scratch, tiles, rounds, initial, results, per_segment)
        start(tiles * blocks, *bounds, row_vectors, *operands, per_row, *reading, marks, *validation)
        if tiles > 1:
            fix_up(tiles, bounds, operands)

    return reduce
