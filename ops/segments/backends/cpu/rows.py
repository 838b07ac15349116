"""The inner loops of the CPU kernels: a fold and a spread over a run of one segment's rows, in two vector layouts."""

from typing import Any

from ...._cpu import simd
from ...._cpu.generic import Strategy, mapped
from ...._cpu.jit import inline, processor_has
from ...._cpu.simd import cast
from .tiles import PANEL, PANEL_ALIGNMENT

_load_each = mapped(
    inline(lambda pointer, place, count, packing: simd.load_lanes(pointer + place, count, packing.lanes))
)
_repeat_each = mapped(
    inline(lambda pointer, place, packing: simd.load_repeated(pointer + place, packing.period, packing.lanes))
)
_store_each = mapped(inline(lambda pointer, place, value, count: simd.store(pointer + place, value, count)))
_store_row_each = mapped(
    inline(lambda pointer, place, value, packing: simd.store_first(pointer + place, value, packing.period))
)
_where_each = mapped(simd.where)

_CHAIN = 2048  # Packed sums start afresh after so many elements, to keep their rounding errors short.


@mapped
@inline
def _prefetch_each(pointer: Any, place: int, packing: Any) -> None:
    for lane in range(0, packing.lanes, 16):
        simd.prefetch(pointer + (place + lane))


@inline
def _filled(packing: Any, number: Any, like: Any) -> Any:
    return cast(number, cast(simd.lane_numbers(packing.lanes), like))


@inline
def identity(packing: Any, grid: Any, fold: Any) -> Any:
    return fold.formula.identity(_filled(packing, 0, fold.per_row[0]), _filled(packing, grid.rows, grid.index_type))


@inline
def vectors_in(packing: Any, tile: Any) -> int:
    return (tile.right - tile.left + packing.lanes - 1) // packing.lanes


@inline
def _column(packing: Any, tile: Any, vector: int) -> int:
    """Where a vector starts. A row's last one overlaps its neighbour rather than take a mask."""
    return min(tile.left + vector * packing.lanes, tile.right - packing.lanes) if packing.is_full else 0


class _Wide(Strategy):
    """A vector holds features of one row. It stays in registers over a group of rows, then the next one has its turn.

    `piece` is `(segment, its batch's first row, its length, low, high)`, for the rows `[low, high)`.
    """

    is_full = 1

    @inline
    def fold(packing: Any, grid: Any, fold: Any, tile: Any, piece: Any, states: Any) -> None:
        segment, base, _, low, high = piece
        features, nothing = grid.features, identity(packing, grid, fold)
        count = packing.lanes if packing.is_full else features
        # An empty piece still makes one trip, to set its states.
        for group in range(low, max(high, low + 1), grid.group_rows):
            for vector in range(vectors_in(packing, tile)):
                column = _column(packing, tile, vector)
                shared = _load_each(fold.per_segment, segment * features + column, count, packing)
                state = nothing
                for row in range(group, min(group + grid.group_rows, high)):
                    _prefetch_each(fold.per_row, row * features + column + grid.lookahead, packing)
                    values = _load_each(fold.per_row, row * features + column, count, packing)
                    item = fold.formula.lift(values, shared, _filled(packing, row - base, grid.index_type))
                    state = fold.formula.combine(state, item)
                states[vector] = state if group == low else fold.formula.combine(states[vector], state)

    @inline
    def finish(packing: Any, grid: Any, fold: Any, tile: Any, segment: int, length: int, states: Any) -> None:
        for vector in range(vectors_in(packing, tile)):
            results = fold.formula.finish(states[vector], length, _filled(packing, fold.initial, fold.per_row[0]))
            place = segment * grid.features + _column(packing, tile, vector)
            _store_each(fold.results, place, results, packing.lanes if packing.is_full else grid.features)

    @inline
    def spread(packing: Any, grid: Any, spread: Any, tile: Any, piece: Any, room: int) -> None:
        segment, base, length, low, high = piece
        features = grid.features
        count = packing.lanes if packing.is_full else features
        for group in range(low, high, grid.group_rows):
            for vector in range(vectors_in(packing, tile)):
                column = _column(packing, tile, vector)
                shared = _load_each(spread.per_segment, segment * features + column, count, packing)
                prepared = spread.formula.prepare(shared, length)
                for row in range(group, min(group + grid.group_rows, high)):
                    place = row * features + column
                    _prefetch_each(spread.per_row, place + grid.lookahead, packing)
                    values = _load_each(spread.per_row, place, count, packing)
                    result = spread.formula.apply(values, prepared, _filled(packing, row - base, grid.index_type))
                    simd.store(spread.result + place, result, count if packing.is_full else room * features - place)


@inline
def _indices(packing: Any, grid: Any, row: int) -> Any:
    return cast(simd.lane_numbers(packing.lanes) >> packing.shift, grid.index_type) + row


class _Packed(Strategy):
    """A vector holds several whole rows of `period` features.

    Masked stores are slow on many processors. So a spread writes whole vectors up to the row `room`, past its own rows,
    and the later rows overwrite the excess. `Narrow` does the same.
    """

    lanes, most_vectors = 16 if processor_has("avx512f") else 32, 1  # The quicker of the two, as measured on each.

    @inline
    def fold(packing: Any, grid: Any, fold: Any, tile: Any, piece: Any, states: Any) -> None:
        segment, base, _, low, high = piece
        nothing = identity(packing, grid, fold)
        shared = _repeat_each(fold.per_segment, segment << packing.shift, packing)
        place, stop, size = low << packing.shift, high << packing.shift, grid.batches * grid.rows << packing.shift
        state = nothing
        while stop - place > packing.lanes:
            chain = nothing
            for _ in range(min((stop - place - 1) // packing.lanes, _CHAIN // packing.lanes)):
                _prefetch_each(fold.per_row, place + grid.lookahead, packing)
                values = _load_each(fold.per_row, place, packing.lanes, packing)
                item = fold.formula.lift(values, shared, _indices(packing, grid, (place >> packing.shift) - base))
                chain = fold.formula.combine(chain, item)
                place += packing.lanes
            state = fold.formula.combine(state, chain)
        if place < stop:
            values = _load_each(fold.per_row, place, size - place, packing)
            item = fold.formula.lift(values, shared, _indices(packing, grid, (place >> packing.shift) - base))
            item = _where_each(simd.lane_numbers(packing.lanes) < stop - place, item, nothing)
            state = item if place == low << packing.shift else fold.formula.combine(state, item)
        states[0] = fold.formula.across(fold.formula, state, packing)

    @inline
    def finish(packing: Any, grid: Any, fold: Any, tile: Any, segment: int, length: int, states: Any) -> None:
        results = fold.formula.finish(states[0], length, _filled(packing, fold.initial, fold.per_row[0]))
        _store_row_each(fold.results, segment << packing.shift, results, packing)

    @inline
    def spread(packing: Any, grid: Any, spread: Any, tile: Any, piece: Any, room: int) -> None:
        segment, base, length, low, high = piece
        prepared = spread.formula.prepare(_repeat_each(spread.per_segment, segment << packing.shift, packing), length)
        place = low << packing.shift
        while place < high << packing.shift:
            count = (room << packing.shift) - place
            index = _indices(packing, grid, (place >> packing.shift) - base)
            result = spread.formula.apply(_load_each(spread.per_row, place, count, packing), prepared, index)
            simd.store(spread.result + place, result, count)
            place += packing.lanes


_PACKED = {1 << shift: _Packed.make(__name__, f"Packed{shift}", period=1 << shift, shift=shift) for shift in range(4)}
_NARROW = _Wide.make(__name__, "Narrow", lanes=16, most_vectors=1, is_full=0)
_WIDE16, _WIDE64 = (
    _Wide.make(__name__, f"Wide{lanes}", lanes=lanes, most_vectors=(PANEL + PANEL_ALIGNMENT) // lanes)
    for lanes in (16, 64)
)


def packing_for(features: int) -> Any:
    """Longer vectors spend less on the loops around them, unless much of a row's last one overlaps."""
    if features < 16:
        return _PACKED.get(features, _NARROW)
    return _WIDE64 if -features % 64 <= features // 8 else _WIDE16
