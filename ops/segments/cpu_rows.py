"""The inner loops of the CPU kernels: a fold and a spread over a run of one segment's rows, in two vector layouts."""

from typing import Any

from .._cpu import simd
from .._cpu.generic import Strategy, mapped
from .._cpu.jit import inline
from .._cpu.simd import LANES, cast
from .cpu_tiles import span

_load_each = mapped(inline(lambda pointer, place, count: simd.load(pointer + place, count)))
_store_each = mapped(inline(lambda pointer, place, value, count: simd.store(pointer + place, value, count)))
_prefetch_each = mapped(inline(lambda pointer, place: simd.prefetch(pointer + place)))
_advance_each = mapped(inline(lambda pointer, count: pointer + count))
_load_repeated_each = mapped(simd.load_repeated)
_store_first_each = mapped(simd.store_first)
_where_each = mapped(simd.where)

_CHAIN = 64 * LANES  # Packed sums start afresh after so many elements, to keep their rounding errors short.


@inline
def identity(grid: Any, fold: Any) -> Any:
    return fold.formula.identity(cast(0, fold.per_row[0]), cast(grid.rows, grid.index_type))


@inline
def vectors_in(tile: Any) -> int:
    return (tile.right - tile.left + LANES - 1) // LANES


@inline
def _column(grid: Any, tile: Any, vector: int) -> int:
    """Where a vector starts. A row's last one overlaps its neighbour rather than take a mask."""
    return max(min(tile.left + vector * LANES, tile.right - LANES), tile.left)


class Wide(Strategy):
    """A vector holds features of one row. It stays in registers over a group of rows, then the next one has its turn."""

    @inline
    def fold(packing: Any, grid: Any, fold: Any, tile: Any, segment: int, low: int, high: int, states: Any) -> None:
        features, nothing, base = grid.features, identity(grid, fold), span(grid, segment)[2]
        count = min(tile.right - tile.left, LANES)
        for vector in range(vectors_in(tile)):
            states[vector] = nothing
        for group in range(low, high, grid.group_rows):
            for vector in range(vectors_in(tile)):
                column = _column(grid, tile, vector)
                shared = _load_each(fold.per_segment, segment * features + column, count)
                state = nothing
                for row in range(group, min(group + grid.group_rows, high)):
                    _prefetch_each(fold.per_row, (row + grid.group_rows) * features + column)
                    values = _load_each(fold.per_row, row * features + column, count)
                    item = fold.formula.lift(values, shared, cast(row - base, grid.index_type))
                    state = fold.formula.combine(state, item)
                states[vector] = fold.formula.combine(states[vector], state)

    @inline
    def finish(packing: Any, grid: Any, fold: Any, tile: Any, segment: int, length: int, states: Any) -> None:
        for vector in range(vectors_in(tile)):
            results = fold.formula.finish(states[vector], length, cast(fold.initial, fold.per_row[0]))
            place = segment * grid.features + _column(grid, tile, vector)
            _store_each(fold.results, place, results, tile.right - tile.left)

    @inline
    def spread(packing: Any, grid: Any, spread: Any, tile: Any, segment: int, low: int, high: int, room: int) -> None:
        features, (start, end, base) = grid.features, span(grid, segment)
        count = min(tile.right - tile.left, LANES)
        for group in range(low, high, grid.group_rows):
            for vector in range(vectors_in(tile)):
                column = _column(grid, tile, vector)
                shared = _load_each(spread.per_segment, segment * features + column, count)
                prepared = spread.formula.prepare(shared, end - start)
                for row in range(group, min(group + grid.group_rows, high)):
                    place = row * features + column
                    _prefetch_each(spread.per_row, place + grid.group_rows * features)
                    values = _load_each(spread.per_row, place, count)
                    result = spread.formula.apply(values, prepared, cast(row - base, grid.index_type))
                    simd.store(spread.result + place, result, room * features - place if features < LANES else count)


@inline
def _indices(packing: Any, grid: Any, row: int) -> Any:
    return cast(simd.lane_numbers() >> packing.shift, grid.index_type) + row


class _Packed(Strategy):
    """A vector holds several whole rows of `period` features.

    Masked stores are slow on many processors. So a spread writes whole vectors up to the row `room`, past its own rows,
    and the later rows overwrite the excess. `Wide` does the same for rows narrower than a vector.
    """

    @inline
    def fold(packing: Any, grid: Any, fold: Any, tile: Any, segment: int, low: int, high: int, states: Any) -> None:
        nothing, base = identity(grid, fold), span(grid, segment)[2]
        shared = _load_repeated_each(_advance_each(fold.per_segment, segment << packing.shift), packing.period)
        place, stop, size = low << packing.shift, high << packing.shift, grid.batches * grid.rows << packing.shift
        state, total, restart = nothing, nothing, place + _CHAIN
        while place < stop:
            values = _load_each(fold.per_row, place, size - place)
            item = fold.formula.lift(values, shared, _indices(packing, grid, (place >> packing.shift) - base))
            state = fold.formula.combine(state, _where_each(simd.first_lanes(stop - place), item, nothing))
            place += LANES
            if place == restart:
                state, total, restart = nothing, fold.formula.combine(total, state), restart + _CHAIN
        if restart > (low << packing.shift) + _CHAIN:
            state = fold.formula.combine(total, state)
        states[0] = fold.formula.across(fold.formula, state, packing.period)

    @inline
    def finish(packing: Any, grid: Any, fold: Any, tile: Any, segment: int, length: int, states: Any) -> None:
        results = fold.formula.finish(states[0], length, cast(fold.initial, fold.per_row[0]))
        _store_first_each(_advance_each(fold.results, segment << packing.shift), results, packing.period)

    @inline
    def spread(packing: Any, grid: Any, spread: Any, tile: Any, segment: int, low: int, high: int, room: int) -> None:
        start, end, base = span(grid, segment)
        shared = _load_repeated_each(_advance_each(spread.per_segment, segment << packing.shift), packing.period)
        prepared = spread.formula.prepare(shared, end - start)
        for place in range(low << packing.shift, high << packing.shift, LANES):
            count = (room << packing.shift) - place
            index = _indices(packing, grid, (place >> packing.shift) - base)
            result = spread.formula.apply(_load_each(spread.per_row, place, count), prepared, index)
            simd.store(spread.result + place, result, count)


class Packed1(_Packed):
    period, shift = 1, 0


class Packed2(_Packed):
    period, shift = 2, 1


class Packed4(_Packed):
    period, shift = 4, 2


class Packed8(_Packed):
    period, shift = 8, 3


WIDE = Wide()
PACKED = {1: Packed1(), 2: Packed2(), 4: Packed4(), 8: Packed8()}
