"""The inner loops of the CPU kernels: both passes over a run of one segment's rows, in two vector layouts."""

import functools
import math
from typing import Any

from ...._cpu import simd
from ...._cpu.generic import Strategy, mapped
from ...._cpu.jit import inline
from ...._cpu.pointer import on_stack, per_line
from ...._cpu.simd import cast
from .tiles import PANEL, PANEL_ALIGNMENT

_load_each = mapped(
    inline(lambda pointer, place, count, packing: simd.load_lanes(pointer + place, count, packing.lanes))
)
_repeat_each = mapped(
    inline(lambda pointer, place, packing: simd.load_repeated(pointer + place, packing.period, packing.lanes))
)
_store_each = mapped(inline(lambda pointer, place, value, count: simd.store(pointer + place, value, count)))
_stream_each = mapped(inline(lambda pointer, place, value: simd.stream(pointer + place, value)))
_store_row_each = mapped(
    inline(lambda pointer, place, value, packing: simd.store_first(pointer + place, value, packing.period))
)
_where_each = mapped(simd.where)

_SEGMENTS_AHEAD = 8
_CHAIN = 128  # Sums start afresh after so many steps, to keep their rounding errors short.


@inline
def _prefetch(pointer: Any, place: int, packing: Any) -> None:
    for lane in range(0, packing.lanes, per_line(pointer)):
        simd.prefetch(pointer + (place + lane))


_prefetch_each = mapped(_prefetch)
_prefetch_one_each = mapped(inline(lambda pointer, place: simd.prefetch(pointer + place)))


@inline
def _located(grid: Any, tile: Any, inputs: Any, base: int, row: int) -> tuple[int, int, int, int]:
    """A row that does not start on a cache line may end in one in which none of its vectors starts."""
    found = grid.reader.locate(grid, base, row)
    if not grid.reader.is_direct:
        _prefetch_one_each(inputs, found[2] + tile.right - 1)
    return found


@inline
def _filled(packing: Any, number: Any, like: Any) -> Any:
    return cast(number, cast(simd.lane_numbers(packing.lanes), like))


@inline
def identity(packing: Any, grid: Any, reduction: Any) -> Any:
    return reduction.formula.identity(
        _filled(packing, 0, reduction.per_row[0]), _filled(packing, grid.rows, grid.index_type)
    )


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
def _readable(packing: Any, grid: Any, rows: int, place: int) -> int:
    """How many lanes to load. Past a narrow row's end lie the next rows, so only a tensor's last ones need a mask."""
    return packing.lanes if packing.is_full else grid.batches * rows * grid.features - place


@inline
def _prepared(packing: Any, grid: Any, broadcast: Any, place: int, length: int) -> Any:
    shared = _load_each(broadcast.per_segment, place, _readable(packing, grid, grid.segments, place), packing)
    return broadcast.formula.prepare(shared, length, broadcast.result)


class _Wide(Strategy):
    """A vector holds features of one row. Rows are walked in memory order, or in that of an index.

    A short row has a constant number of vectors, whose states LLVM keeps in registers. A long row's are in the cache.
    `piece` is `(segment, its batch's first row, its length, low, high)`, for the rows `[low, high)`.
    """

    is_full, is_long = 1, 0

    @inline
    def reduce(packing: Any, grid: Any, reduction: Any, tile: Any, piece: Any, states: Any) -> None:
        segment, base, _, low, high = piece
        features, nothing, vectors = grid.features, identity(packing, grid, reduction), vectors_in(packing, tile)
        chains = on_stack(packing.most_vectors, nothing)
        for start in range(low, max(high, low + 1), _CHAIN):  # An empty piece still sets its states.
            for vector in range(vectors):
                chains[vector] = nothing
            for row in range(start, min(start + _CHAIN, high)):
                number, first, later, weights = _located(grid, tile, reduction.per_row, base, row)
                index = _filled(packing, number, grid.index_type)
                for vector in range(vectors):
                    column = _column(packing, tile, vector)
                    place, of_segment = first + column, segment * features + column
                    _prefetch_each(reduction.per_row, later + column, packing)
                    values = _load_each(
                        reduction.per_row, place, _readable(packing, grid, grid.table_rows, place), packing
                    )
                    count = _readable(packing, grid, grid.segments, of_segment)
                    shared = _load_each(reduction.per_segment, of_segment, count, packing)
                    values, shared = grid.reader.weigh(grid, reduction, weights, column, values, shared)
                    chains[vector] = reduction.formula.combine(
                        chains[vector], reduction.formula.lift(values, shared, index)
                    )
            if start == low:
                for vector in range(vectors):
                    states[vector] = chains[vector]
            else:
                for vector in range(vectors):
                    states[vector] = reduction.formula.combine(states[vector], chains[vector])

    @inline
    def finish(packing: Any, grid: Any, reduction: Any, tile: Any, segment: int, length: int, states: Any) -> None:
        initial = _filled(packing, reduction.initial if length else reduction.empty, reduction.per_row[0])
        for vector in range(vectors_in(packing, tile)):
            results = reduction.formula.finish(states[vector], length, initial)
            place = segment * grid.features + _column(packing, tile, vector)
            if not grid.reader.is_direct and packing.is_full and reduction.streams:
                _stream_each(reduction.results, place, results)
                continue
            if not grid.reader.is_direct:
                _prefetch_each(reduction.results, place + _SEGMENTS_AHEAD * grid.features, packing)
            _store_each(reduction.results, place, results, packing.lanes if packing.is_full else grid.features)

    @inline
    def broadcast(packing: Any, grid: Any, broadcast: Any, tile: Any, piece: Any, room: int) -> None:
        segment, base, length, low, high = piece
        features, vectors = grid.features, vectors_in(packing, tile)
        prepared = on_stack(packing.most_vectors, _prepared(packing, grid, broadcast, 0, 1))
        for vector in range(vectors):
            place = segment * features + _column(packing, tile, vector)
            prepared[vector] = _prepared(packing, grid, broadcast, place, length)
        for row in range(low, high):
            number, first, later, _ = _located(grid, tile, broadcast.per_row, base, row)
            index, end = _filled(packing, number, grid.index_type), room * features
            for vector in range(vectors):
                column = _column(packing, tile, vector)
                place = first + column
                _prefetch_each(broadcast.per_row, later + column, packing)
                values = _load_each(broadcast.per_row, place, _readable(packing, grid, grid.rows, place), packing)
                result = broadcast.formula.apply(values, prepared[vector], index)
                if packing.is_full and broadcast.streams:
                    simd.stream(broadcast.result + place, result)
                else:
                    _prefetch(broadcast.result, later + column, packing)
                    count = packing.lanes if packing.is_full else end - place if grid.reader.is_direct else features
                    simd.store(broadcast.result + place, result, count)


@inline
def _indices(packing: Any, grid: Any, row: int) -> Any:
    return cast(simd.lane_numbers(packing.lanes) >> packing.shift, grid.index_type) + row


@inline
def _some_rows(packing: Any, grid: Any, reduction: Any, shared: Any, base: int, place: int, stop: int) -> Any:
    """The state of the vector at `place`, without its lanes from `stop` on."""
    _prefetch_each(reduction.per_row, place + grid.lookahead, packing)
    values = _load_each(reduction.per_row, place, (grid.batches * grid.rows << packing.shift) - place, packing)
    item = reduction.formula.lift(values, shared, _indices(packing, grid, (place >> packing.shift) - base))
    is_inside = simd.lane_numbers(packing.lanes) < min(stop - place, packing.lanes)
    return _where_each(is_inside, item, identity(packing, grid, reduction))


class _Packed(Strategy):
    """A vector holds several whole rows of `period` features.

    Masked stores are slow on many processors. So a broadcast writes whole vectors up to the row `room`, past its own
    rows, and the later rows overwrite the excess. Narrow rows of `_Wide` do the same, unless they go through an index.
    """

    lanes, most_vectors, is_long = 32, 1, 0  # Most short segments take one step, so their branches are foreseen.

    @inline
    def reduce(packing: Any, grid: Any, reduction: Any, tile: Any, piece: Any, states: Any) -> None:
        segment, base, _, low, high = piece
        nothing = identity(packing, grid, reduction)
        shared = _repeat_each(reduction.per_segment, segment << packing.shift, packing)
        place, stop = low << packing.shift, high << packing.shift
        state = _some_rows(packing, grid, reduction, shared, base, place, stop) if place < stop else nothing
        for start in range(place + packing.lanes, stop, _CHAIN * packing.lanes):
            chain, end = nothing, min(start + _CHAIN * packing.lanes, stop)
            while start < end:
                chain = reduction.formula.combine(
                    chain, _some_rows(packing, grid, reduction, shared, base, start, stop)
                )
                start += packing.lanes
            state = reduction.formula.combine(state, chain)
        states[0] = reduction.formula.across(reduction.formula, state, packing)

    @inline
    def finish(packing: Any, grid: Any, reduction: Any, tile: Any, segment: int, length: int, states: Any) -> None:
        results = reduction.formula.finish(states[0], length, _filled(packing, reduction.initial, reduction.per_row[0]))
        _store_row_each(reduction.results, segment << packing.shift, results, packing)

    @inline
    def broadcast(packing: Any, grid: Any, broadcast: Any, tile: Any, piece: Any, room: int) -> None:
        segment, base, length, low, high = piece
        shared = _repeat_each(broadcast.per_segment, segment << packing.shift, packing)
        prepared, place = broadcast.formula.prepare(shared, length, broadcast.result), low << packing.shift
        while place < high << packing.shift:
            count = (room << packing.shift) - place
            index = _indices(packing, grid, (place >> packing.shift) - base)
            result = broadcast.formula.apply(_load_each(broadcast.per_row, place, count, packing), prepared, index)
            _prefetch_each(broadcast.per_row, place + grid.lookahead, packing)
            _prefetch(broadcast.result, place + grid.lookahead, packing)
            simd.store(broadcast.result + place, result, count)
            place += packing.lanes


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
    overlap = features // 8 if features % 32 else 0  # Only rows without any can be streamed.
    return _SHORT.get(-(-features // 16), _LONG[-features % 64 <= overlap])


def indexed_packing_for(features: int, heads: int) -> Any:
    """Rows that are found through an index are not neighbours, and a vector has one weight."""
    if heads > 1 or features in _PACKED:
        lanes = math.gcd(features // max(heads, 1), 16)
        return _wide(lanes, features // lanes if features <= 8 * lanes else 0)
    return packing_for(features)
