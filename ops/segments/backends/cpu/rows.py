"""The inner loops of the CPU kernels: both passes over a run of one segment's rows, in two SIMD layouts."""

import functools
import math
from typing import Any

import numpy as np

from ...._cpu import simd
from ...._cpu.generic import Strategy, mapped
from ...._cpu.jit import inline, outline
from ...._cpu.pointer import as_stored, on_stack
from ...._cpu.simd import cast
from .readers import prefetch_vector
from .tiles import PANEL, PANEL_ALIGNMENT, batch_of

_load_each = mapped(
    inline(lambda pointer, offset, count, packing: simd.load_lanes(pointer + offset, count, packing.lanes))
)
_repeat_each = mapped(
    inline(lambda pointer, offset, packing: simd.load_repeated(pointer + offset, packing.period, packing.lanes))
)
_store_each = mapped(inline(lambda pointer, offset, value, count: simd.store(pointer + offset, value, count)))
_stream_each = mapped(inline(lambda pointer, offset, value: simd.stream(pointer + offset, value)))
_store_row_each = mapped(
    inline(lambda pointer, offset, value, packing: simd.store_first(pointer + offset, value, packing.period))
)
_where_each = mapped(simd.where)
_opaque_each = mapped(simd.opaque)
_as_stored_each = mapped(as_stored)

_SEGMENTS_AHEAD = 8
_STREAMS = 4
_CHAIN = 128  # Hierarchical summation: a sum starts afresh after so many steps, which keeps long ones accurate.

_prefetch_each = mapped(prefetch_vector)
_prefetch_one_each = mapped(inline(lambda pointer, offset: simd.prefetch(pointer + offset)))


@inline
def _located(grid: Any, tile: Any, inputs: Any, base: int, row: int) -> Any:
    """A row that does not start on a cache line may end in one in which none of its vectors starts."""
    found = grid.reader.locate(grid, base, row)
    if not grid.reader.is_direct:
        _prefetch_one_each(inputs, found[2] + tile.right - 1)
    if grid.reader.has_message:
        grid.reader.prefetch_end(grid, found[3], tile.right - 1)
    return found


@inline
def _filled(packing: Any, number: Any, like: Any) -> Any:
    return cast(number, cast(simd.lane_numbers(packing.lanes), like))


@inline
def identity(packing: Any, grid: Any, reduction: Any) -> Any:
    zero = _filled(packing, 0, reduction.per_row[0])
    return reduction.formula.identity(zero, _filled(packing, grid.rows, grid.index_type))


@inline
def vectors_in(packing: Any, tile: Any) -> int:
    return (tile.right - tile.left + packing.lanes - 1) // packing.lanes if packing.is_long else packing.most_vectors


@inline
def _column(packing: Any, tile: Any, vector: int) -> int:
    """Where a vector starts. A row's last one overlaps its neighbour rather than take a mask.

    A short row's others start at constants, which need no registers.
    """
    if packing.is_long:
        return min(tile.left + vector * packing.lanes, tile.right - packing.lanes)
    return tile.right - packing.lanes if 0 < vector == packing.most_vectors - 1 else vector * packing.lanes


@inline
def _readable(packing: Any, grid: Any, rows: int, offset: int) -> int:
    """How many lanes to load. Past a narrow row's end lie the next rows, so only a tensor's last ones need a mask."""
    return packing.lanes if packing.is_full else grid.batches * rows * grid.features - offset


@inline
def _of_segments(broadcast: Any) -> Any:
    return _as_stored_each(broadcast.per_segment) if broadcast.formula.reads_bits else broadcast.per_segment


@inline
def _prepared(packing: Any, grid: Any, broadcast: Any, offset: int, length: int) -> Any:
    of_segment = _load_each(_of_segments(broadcast), offset, _readable(packing, grid, grid.segments, offset), packing)
    return broadcast.formula.prepare(of_segment, length, broadcast.result)


@inline
def _joined(packing: Any, grid: Any, reduction: Any, state: Any, segment: int, found: Any, column: int) -> Any:
    """`state` with one vector of the row that was `found`."""
    number, first, later, edges = found
    formula = reduction.formula
    index = _filled(packing, number, grid.index_type)
    offset = first + column
    segment_offset = segment * grid.features + column
    _prefetch_each(reduction.per_row, later + column, packing)
    values = _load_each(reduction.per_row, offset, _readable(packing, grid, grid.table_rows, offset), packing)
    count = _readable(packing, grid, grid.segments, segment_offset)
    of_segment = _load_each(reduction.per_segment, segment_offset, count, packing)
    if grid.reader.has_message:
        edge = grid.reader.edge(packing, grid, reduction, edges, column)
        return formula.join_edge(formula, state, edge, values, of_segment, index)
    return formula.combine(state, formula.lift(values, of_segment, index))


@inline
def _join_row(packing: Any, grid: Any, reduction: Any, tile: Any, piece: Any, states: Any, row: int) -> None:
    segment, base = piece[:2]
    found = _located(grid, tile, reduction.per_row, base, row)
    for vector in range(vectors_in(packing, tile)):
        column = _column(packing, tile, vector)
        states[vector] = _joined(packing, grid, reduction, states[vector], segment, found, column)


@inline
def _join_rows(
    packing: Any, grid: Any, reduction: Any, tile: Any, piece: Any, states: Any, first: int, stride: int
) -> None:
    """Joins every `stride`th row from the `first`, a vector of each in turn."""
    segment, base, _, _, high = piece
    for vector in range(vectors_in(packing, tile)):
        column = _column(packing, tile, vector)
        state = states[vector]
        row = first
        while row < high:
            state = _joined(packing, grid, reduction, state, segment, grid.reader.locate(grid, base, row), column)
            row += stride
        states[vector] = state


class _Wide(Strategy):
    """A vector holds features of one row. Rows are walked in memory order, or in that of an index.

    A short row has a constant number of vectors, whose states LLVM keeps in registers. A long row's are in the cache.
    `piece` is `(segment, its batch's first row, its length, low, high)`, for the rows `[low, high)`.

    A core gets more from memory in several streams than in one. So a reduction may *interleave* a long piece: it cuts
    that into `_STREAMS` parts, which take turns after each short row, or after each vector of a long one.
    """

    is_full = 1
    is_long = 0
    has_runs = 0

    @inline
    def reduce(packing: Any, grid: Any, reduction: Any, tile: Any, piece: Any, states: Any) -> None:
        low, high = piece[3:]
        formula = reduction.formula
        nothing = identity(packing, grid, reduction)
        vectors = vectors_in(packing, tile)
        chains = on_stack(packing.most_vectors, nothing)
        may_interleave = packing.is_full and grid.reader.is_direct
        is_interleaved = may_interleave and high - low >= grid.least_interleaved
        stream_rows = -(-(high - low) // _STREAMS) if is_interleaved else high - low
        steps_by_vector = may_interleave and packing.is_long
        stop = low + stream_rows if steps_by_vector else high
        chain_steps = _CHAIN // _STREAMS if steps_by_vector else _CHAIN
        stride = stream_rows if is_interleaved else 1
        lead = low  # The first stream's row.
        row = low
        for start in range(low, max(stop, low + 1), chain_steps):  # An empty piece still sets its states.
            for vector in range(vectors):
                chains[vector] = nothing
            for step in range(start, min(start + chain_steps, stop)):
                if steps_by_vector:
                    _join_rows(packing, grid, reduction, tile, piece, chains, step, stream_rows)
                else:
                    _join_row(packing, grid, reduction, tile, piece, chains, row if may_interleave else step)
                    row += stride
                    if row >= high:
                        lead += 1
                        row = lead
            if start == low:
                for vector in range(vectors):
                    states[vector] = chains[vector]
            else:
                for vector in range(vectors):
                    states[vector] = formula.combine(states[vector], chains[vector])

    @inline
    def finish(packing: Any, grid: Any, reduction: Any, tile: Any, segment: int, length: int, states: Any) -> None:
        initial = _filled(packing, reduction.initial if length else reduction.empty, reduction.per_row[0])
        if not grid.reader.is_direct and packing.is_full and reduction.streams:
            for vector in range(vectors_in(packing, tile)):
                results = reduction.formula.finish(states[vector], length, initial)
                _stream_each(reduction.results, segment * grid.features + _column(packing, tile, vector), results)
            return
        for vector in range(vectors_in(packing, tile)):
            results = reduction.formula.finish(states[vector], length, initial)
            offset = segment * grid.features + _column(packing, tile, vector)
            if not grid.reader.is_direct:
                _prefetch_each(reduction.results, offset + _SEGMENTS_AHEAD * grid.features, packing)
            _store_each(reduction.results, offset, results, packing.lanes if packing.is_full else grid.features)

    @inline
    def broadcast(packing: Any, grid: Any, broadcast: Any, tile: Any, piece: Any, room: int) -> None:
        segment, base, length, low, high = piece
        features = grid.features
        vectors = vectors_in(packing, tile)
        prepared = on_stack(packing.most_vectors, _prepared(packing, grid, broadcast, 0, 1))
        for vector in range(vectors):
            offset = segment * features + _column(packing, tile, vector)
            prepared[vector] = _prepared(packing, grid, broadcast, offset, length)
        for row in range(low, high):
            number, first, later, _ = _located(grid, tile, broadcast.per_row, base, row)
            index = _filled(packing, number, grid.index_type)
            end = room * features
            for vector in range(vectors):
                column = _column(packing, tile, vector)
                offset = first + column
                _prefetch_each(broadcast.per_row, later + column, packing)
                values = _load_each(broadcast.per_row, offset, _readable(packing, grid, grid.rows, offset), packing)
                result = broadcast.formula.apply(values, prepared[vector], index)
                if packing.is_full and broadcast.streams:
                    simd.stream(broadcast.result + offset, result)
                else:
                    prefetch_vector(broadcast.result, later + column, packing)
                    count = packing.lanes if packing.is_full else end - offset if grid.reader.is_direct else features
                    simd.store(broadcast.result + offset, result, count)


@inline
def _row_of_lanes(packing: Any) -> Any:
    return simd.lane_numbers(packing.lanes, packing.period)


@inline
def _indices(packing: Any, grid: Any, row: int) -> Any:
    return cast(_row_of_lanes(packing), grid.index_type) + row


@inline
def _lifted(packing: Any, grid: Any, reduction: Any, of_segment: Any, base: int, row: int, count: int) -> Any:
    offset = row * packing.period
    _prefetch_each(reduction.per_row, offset + grid.lookahead, packing)
    values = _load_each(reduction.per_row, offset, count, packing)
    return reduction.formula.lift(values, of_segment, _indices(packing, grid, row - base))


@inline
def _chain(packing: Any, grid: Any, reduction: Any, segment: int, base: int, row: int, length: int, count: int) -> Any:
    """The state of `length` rows. Only its first vector, of which `count` lanes can be read, is not a full one."""
    of_segment = _repeat_each(reduction.per_segment, segment * packing.period, packing)
    kept = min((length - 1 & packing.rows - 1) + 1, length)
    state = _opaque_each(_lifted(packing, grid, reduction, of_segment, base, row, count))  # Keeps two masks apart.
    state = _where_each(_row_of_lanes(packing) < kept, state, identity(packing, grid, reduction))
    while kept < length:
        item = _lifted(packing, grid, reduction, of_segment, base, row + kept, packing.lanes)
        state = reduction.formula.combine(state, item)
        kept += packing.rows
    return state


@inline
def _initials(packing: Any, reduction: Any) -> Any:
    """That of an empty segment, and that of the others. To choose between two registers would take a branch."""
    like = reduction.per_row[0]
    initials = on_stack(2, _filled(packing, 0, like))
    initials[0] = _filled(packing, reduction.empty, like)
    initials[1] = _filled(packing, reduction.initial, like)
    return initials


@inline
def _finish_packed(packing: Any, reduction: Any, segment: int, length: int, state: Any, initials: Any) -> None:
    state = reduction.formula.across(reduction.formula, state, packing)
    results = reduction.formula.finish(state, length, initials[min(length, 1)])
    _store_row_each(reduction.results, segment * packing.period, results, packing)


@inline
def _prepare_packed(packing: Any, broadcast: Any, segment: int, length: int) -> Any:
    of_segment = _repeat_each(_of_segments(broadcast), segment * packing.period, packing)
    return broadcast.formula.prepare(of_segment, length, broadcast.result)


@inline
def _write_packed(packing: Any, grid: Any, broadcast: Any, prepared: Any, base: int, row: int, count: int) -> None:
    offset = row * packing.period
    values = _load_each(broadcast.per_row, offset, count, packing)
    result = broadcast.formula.apply(values, prepared, _indices(packing, grid, row - base))
    _prefetch_each(broadcast.per_row, offset + grid.lookahead, packing)
    prefetch_vector(broadcast.result, offset + grid.lookahead, packing)
    simd.store(broadcast.result + offset, result, count)


class _Packed(Strategy):
    """A vector holds so many `rows`, a power of two, of `period` features.

    Masked stores are slow on many processors. So a broadcast writes full vectors up to the row `room`, past its own
    rows, and the later rows overwrite the excess. Narrow rows of `_Wide` do the same, unless they go through an index.

    Finding and clamping a short segment takes longer than its rows. So a *run* takes complete segments of one batch in
    a tight loop, for as long as they need no clamp and no masked access. It gives the segment at which it stopped.
    """

    most_vectors = 1
    is_long = 0
    has_runs = 1

    @inline
    def reduce(packing: Any, grid: Any, reduction: Any, tile: Any, piece: Any, states: Any) -> None:
        segment, base, _, low, high = piece
        state = identity(packing, grid, reduction)
        for row in range(low, high, _CHAIN * packing.rows):
            length = min(high - row, _CHAIN * packing.rows)
            count = (grid.batches * grid.rows - row) * packing.period
            chain = _chain(packing, grid, reduction, segment, base, row, length, count)
            state = reduction.formula.combine(state, chain)
        states[0] = state

    @inline
    def finish(packing: Any, grid: Any, reduction: Any, tile: Any, segment: int, length: int, states: Any) -> None:
        _finish_packed(packing, reduction, segment, length, states[0], _initials(packing, reduction))

    @outline
    def reduce_run(packing: Any, grid: Any, reduction: Any, segment: int, last: int) -> int:
        offsets, base, batch_end = batch_of(grid, segment)
        last = min(last, batch_end)
        limit = min(grid.rows, grid.batches * grid.rows - base - packing.rows)
        initials = _initials(packing, reduction)
        start = offsets[segment]
        if not 0 <= start <= limit:
            return segment
        while segment < last:
            end = offsets[segment + 1]
            length = end - start
            if end > limit or np.uint64(length) > np.uint64(_CHAIN * packing.rows):
                break
            state = _chain(packing, grid, reduction, segment, base, base + start, length, packing.lanes)
            _finish_packed(packing, reduction, segment, length, state, initials)
            start = end
            segment += 1
        return segment

    @inline
    def broadcast(packing: Any, grid: Any, broadcast: Any, tile: Any, piece: Any, room: int) -> None:
        segment, base, length, low, high = piece
        prepared = _prepare_packed(packing, broadcast, segment, length)
        for row in range(low, high, packing.rows):
            _write_packed(packing, grid, broadcast, prepared, base, row, (room - row) * packing.period)

    @outline
    def broadcast_run(packing: Any, grid: Any, broadcast: Any, segment: int, last: int, row: int, room: int) -> Any:
        """It also gives the row up to which it has written."""
        offsets, base, batch_end = batch_of(grid, segment)
        last = min(last, batch_end)
        limit = min(grid.rows, room - base - packing.rows)
        start = row - base
        if start < 0 or start != offsets[segment]:
            return segment, row
        while segment < last:
            end = offsets[segment + 1]
            if end > limit or end < start:
                break
            prepared = _prepare_packed(packing, broadcast, segment, end - start)
            row = base + start
            while True:  # An empty segment writes one vector too, which spares a branch.
                _write_packed(packing, grid, broadcast, prepared, base, row, packing.lanes)
                row += packing.rows
                if row >= base + end:
                    break
            start = end
            segment += 1
        return segment, base + start


def _packed(period: int) -> Any:
    """With up to 32 lanes, most short segments take one step, so their branches are predicted."""
    rows = 1 << (32 // period).bit_length() - 1
    return _Packed.make(__name__, f"Packed{period}", period=period, rows=rows, lanes=rows * period)


@functools.cache
def _wide(lanes: int, vectors: int = 0, is_full: int = 1) -> Any:
    """For rows of so many `vectors`, or by default of any length. Unless `is_full`, a row is shorter than a vector."""
    counts = {"most_vectors": vectors or (PANEL + PANEL_ALIGNMENT) // lanes, "is_long": int(not vectors)}
    return _Wide.make(__name__, f"Wide{lanes}x{vectors}x{is_full}", lanes=lanes, is_full=is_full, **counts)


_PACKED = {period: _packed(period) for period in (1, 2, 3, 4, 8)}  # Rows of 5 to 7 are no quicker so.
_NARROW = [_wide(lanes, 1, is_full=0) for lanes in (8, 16)]
_SHORT = {**{vectors: _wide(16, vectors) for vectors in range(1, 8)}, 8: _wide(64, 2)}
_LONG = [_wide(lanes) for lanes in (32, 64)]


def packing_for(features: int) -> Any:
    """Longer vectors spend less on the loops around them, unless much of a row's last one overlaps."""
    if features < 16:
        return _PACKED.get(features, _NARROW[features > 8])
    overlap = features // 8 if features % 32 else 0  # Only rows without any can have non-temporal stores.
    return _SHORT.get(-(-features // 16), _LONG[-features % 64 <= overlap])


def indexed_packing_for(features: int, heads: int) -> Any:
    """Rows that are found through an index are not neighbours, and a vector lies in one of the `heads`."""
    if heads > 1 or features in (1, 2, 4, 8):
        lanes = math.gcd(features // heads, 16)
        return _wide(lanes, features // lanes if features <= 8 * lanes else 0)
    return _NARROW[features > 8] if features < 16 else packing_for(features)
