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


class _Wide(Strategy):
    """A vector holds features of one row. Rows are walked in memory order, or in that of an index.

    A short row has a constant number of vectors, whose states LLVM keeps in registers. A long row's are in the cache.
    `piece` is `(segment, its batch's first row, its length, low, high)`, for the rows `[low, high)`.
    """

    is_full = 1
    is_long = 0
    has_runs = 0

    @inline
    def reduce(packing: Any, grid: Any, reduction: Any, tile: Any, piece: Any, states: Any) -> None:
        segment, base, _, low, high = piece
        features = grid.features
        formula = reduction.formula
        nothing = identity(packing, grid, reduction)
        vectors = vectors_in(packing, tile)
        chains = on_stack(packing.most_vectors, nothing)
        for start in range(low, max(high, low + 1), _CHAIN):  # An empty piece still sets its states.
            for vector in range(vectors):
                chains[vector] = nothing
            for row in range(start, min(start + _CHAIN, high)):
                number, first, later, edges = _located(grid, tile, reduction.per_row, base, row)
                index = _filled(packing, number, grid.index_type)
                for vector in range(vectors):
                    column = _column(packing, tile, vector)
                    offset = first + column
                    segment_offset = segment * features + column
                    _prefetch_each(reduction.per_row, later + column, packing)
                    count = _readable(packing, grid, grid.table_rows, offset)
                    values = _load_each(reduction.per_row, offset, count, packing)
                    count = _readable(packing, grid, grid.segments, segment_offset)
                    of_segment = _load_each(reduction.per_segment, segment_offset, count, packing)
                    if grid.reader.has_message:
                        edge = grid.reader.edge(packing, grid, reduction, edges, column)
                        chains[vector] = formula.join_edge(formula, chains[vector], edge, values, of_segment, index)
                    else:
                        chains[vector] = formula.combine(chains[vector], formula.lift(values, of_segment, index))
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
def _indices(packing: Any, grid: Any, row: int) -> Any:
    return cast(simd.lane_numbers(packing.lanes) >> packing.shift, grid.index_type) + row


@inline
def _lifted(packing: Any, grid: Any, reduction: Any, of_segment: Any, base: int, offset: int, count: int) -> Any:
    _prefetch_each(reduction.per_row, offset + grid.lookahead, packing)
    values = _load_each(reduction.per_row, offset, count, packing)
    return reduction.formula.lift(values, of_segment, _indices(packing, grid, (offset >> packing.shift) - base))


@inline
def _chain(packing: Any, grid: Any, reduction: Any, segment: int, base: int, offset: int, size: int, count: int) -> Any:
    """The state of `size` elements. Only its first vector, of which `count` lanes can be read, is not a full one."""
    of_segment = _repeat_each(reduction.per_segment, segment << packing.shift, packing)
    kept = min((size - 1 & packing.lanes - 1) + 1, size)
    state = _opaque_each(_lifted(packing, grid, reduction, of_segment, base, offset, count))  # Keeps two masks apart.
    state = _where_each(simd.lane_numbers(packing.lanes) < kept, state, identity(packing, grid, reduction))
    while kept < size:
        item = _lifted(packing, grid, reduction, of_segment, base, offset + kept, packing.lanes)
        state = reduction.formula.combine(state, item)
        kept += packing.lanes
    return state


@inline
def _initials(packing: Any, reduction: Any) -> Any:
    like = reduction.per_row[0]
    return _filled(packing, reduction.initial, like), _filled(packing, reduction.empty, like)


@inline
def _finish_packed(packing: Any, reduction: Any, segment: int, length: int, state: Any, initials: Any) -> None:
    state = reduction.formula.across(reduction.formula, state, packing)
    has_rows = simd.lane_numbers(packing.lanes) < min(length << packing.shift, packing.lanes)  # A scalar would branch.
    results = reduction.formula.finish(state, length, simd.where(has_rows, *initials))
    _store_row_each(reduction.results, segment << packing.shift, results, packing)


@inline
def _prepare_packed(packing: Any, broadcast: Any, segment: int, length: int) -> Any:
    of_segment = _repeat_each(_of_segments(broadcast), segment << packing.shift, packing)
    return broadcast.formula.prepare(of_segment, length, broadcast.result)


@inline
def _write_packed(packing: Any, grid: Any, broadcast: Any, prepared: Any, base: int, offset: int, count: int) -> None:
    index = _indices(packing, grid, (offset >> packing.shift) - base)
    result = broadcast.formula.apply(_load_each(broadcast.per_row, offset, count, packing), prepared, index)
    _prefetch_each(broadcast.per_row, offset + grid.lookahead, packing)
    prefetch_vector(broadcast.result, offset + grid.lookahead, packing)
    simd.store(broadcast.result + offset, result, count)


class _Packed(Strategy):
    """A vector holds several rows of `period` features.

    Masked stores are slow on many processors. So a broadcast writes full vectors up to the row `room`, past its own
    rows, and the later rows overwrite the excess. Narrow rows of `_Wide` do the same, unless they go through an index.

    Finding and clamping a short segment takes longer than its rows. So a *run* takes complete segments of one batch in
    a tight loop, for as long as they need no clamp and no masked access. It gives the segment at which it stopped.
    """

    lanes = 32  # Most short segments take one step, so their branches are predicted.
    most_vectors = 1
    is_long = 0
    has_runs = 1

    @inline
    def reduce(packing: Any, grid: Any, reduction: Any, tile: Any, piece: Any, states: Any) -> None:
        segment, base, _, low, high = piece
        stop = high << packing.shift
        state = identity(packing, grid, reduction)
        for offset in range(low << packing.shift, stop, _CHAIN * packing.lanes):
            size = min(stop - offset, _CHAIN * packing.lanes)
            count = (grid.batches * grid.rows << packing.shift) - offset
            chain = _chain(packing, grid, reduction, segment, base, offset, size, count)
            state = reduction.formula.combine(state, chain)
        states[0] = state

    @inline
    def finish(packing: Any, grid: Any, reduction: Any, tile: Any, segment: int, length: int, states: Any) -> None:
        _finish_packed(packing, reduction, segment, length, states[0], _initials(packing, reduction))

    @outline
    def reduce_run(packing: Any, grid: Any, reduction: Any, segment: int, last: int) -> int:
        offsets, base, batch_end = batch_of(grid, segment)
        last = min(last, batch_end)
        limit = min(grid.rows, grid.batches * grid.rows - base - (packing.lanes >> packing.shift))
        initials = _initials(packing, reduction)
        start = offsets[segment]
        if not 0 <= start <= limit:
            return segment
        while segment < last:
            end = offsets[segment + 1]
            length = end - start
            if end > limit or np.uint64(length) > np.uint64(_CHAIN * packing.lanes >> packing.shift):
                break
            offset = base + start << packing.shift
            state = _chain(packing, grid, reduction, segment, base, offset, length << packing.shift, packing.lanes)
            _finish_packed(packing, reduction, segment, length, state, initials)
            start = end
            segment += 1
        return segment

    @inline
    def broadcast(packing: Any, grid: Any, broadcast: Any, tile: Any, piece: Any, room: int) -> None:
        segment, base, length, low, high = piece
        prepared = _prepare_packed(packing, broadcast, segment, length)
        for offset in range(low << packing.shift, high << packing.shift, packing.lanes):
            _write_packed(packing, grid, broadcast, prepared, base, offset, (room << packing.shift) - offset)

    @outline
    def broadcast_run(packing: Any, grid: Any, broadcast: Any, segment: int, last: int, row: int, room: int) -> Any:
        """It also gives the row up to which it has written."""
        offsets, base, batch_end = batch_of(grid, segment)
        last = min(last, batch_end)
        limit = min(grid.rows, room - base - (packing.lanes >> packing.shift))
        start = row - base
        if start < 0 or start != offsets[segment]:
            return segment, row
        while segment < last:
            end = offsets[segment + 1]
            if end > limit or end < start:
                break
            prepared = _prepare_packed(packing, broadcast, segment, end - start)
            offset = base + start << packing.shift
            while True:  # An empty segment writes one vector too, which spares a branch.
                _write_packed(packing, grid, broadcast, prepared, base, offset, packing.lanes)
                offset += packing.lanes
                if offset >= base + end << packing.shift:
                    break
            start = end
            segment += 1
        return segment, base + start


@functools.cache
def _wide(lanes: int, vectors: int = 0, is_full: int = 1) -> Any:
    """For rows of so many `vectors`, or by default of any length. Unless `is_full`, a row is shorter than a vector."""
    counts = {"most_vectors": vectors or (PANEL + PANEL_ALIGNMENT) // lanes, "is_long": int(not vectors)}
    return _Wide.make(__name__, f"Wide{lanes}x{vectors}x{is_full}", lanes=lanes, is_full=is_full, **counts)


_PACKED = {1 << shift: _Packed.make(__name__, f"Packed{shift}", period=1 << shift, shift=shift) for shift in range(4)}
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
    if heads > 1 or features in _PACKED:
        lanes = math.gcd(features // heads, 16)
        return _wide(lanes, features // lanes if features <= 8 * lanes else 0)
    return packing_for(features)
