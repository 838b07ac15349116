"""The inner loops in which a vector holds several narrow rows."""

from typing import Any

import numpy as np

from ...._cpu import simd
from ...._cpu.generic import Strategy, mapped
from ...._cpu.jit import inline, outline
from ...._cpu.pointer import on_stack
from ...._cpu.simd import cast
from .readers import prefetch_vector
from .rows import CHAIN, filled, identity, load_each, of_segments, prefetch_each
from .tiles import batch_of

_repeat_each = mapped(
    inline(lambda pointer, offset, packing: simd.load_repeated(pointer + offset, packing.period, packing.lanes))
)
_store_row_each = mapped(
    inline(lambda pointer, offset, value, packing: simd.store_first(pointer + offset, value, packing.period))
)
_where_each = mapped(simd.where)
_opaque_each = mapped(simd.opaque)


@inline
def _row_of_lanes(packing: Any) -> Any:
    return simd.lane_numbers(packing.lanes, packing.period)


@inline
def _indices(packing: Any, grid: Any, row: int) -> Any:
    return cast(_row_of_lanes(packing), grid.index_type) + row


@inline
def _lifted(packing: Any, grid: Any, reduction: Any, of_segment: Any, base: int, row: int, count: int) -> Any:
    offset = row * packing.period
    prefetch_each(reduction.per_row, offset + grid.lookahead, packing)
    values = load_each(reduction.per_row, offset, count, packing)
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
    initials = on_stack(2, filled(packing, 0, like))
    initials[0] = filled(packing, reduction.empty, like)
    initials[1] = filled(packing, reduction.initial, like)
    return initials


@inline
def _finish_packed(packing: Any, reduction: Any, segment: int, length: int, state: Any, initials: Any) -> None:
    state = reduction.formula.across(reduction.formula, state, packing)
    results = reduction.formula.finish(state, length, initials[min(length, 1)])
    _store_row_each(reduction.results, segment * packing.period, results, packing)


@inline
def _prepare_packed(packing: Any, broadcast: Any, segment: int, length: int) -> Any:
    of_segment = _repeat_each(of_segments(broadcast), segment * packing.period, packing)
    return broadcast.formula.prepare(of_segment, length, broadcast.result)


@inline
def _write_packed(packing: Any, grid: Any, broadcast: Any, prepared: Any, base: int, row: int, count: int) -> None:
    offset = row * packing.period
    values = load_each(broadcast.per_row, offset, count, packing)
    result = broadcast.formula.apply(values, prepared, _indices(packing, grid, row - base))
    prefetch_each(broadcast.per_row, offset + grid.lookahead, packing)
    prefetch_vector(broadcast.result, offset + grid.lookahead, packing)
    simd.store(broadcast.result + offset, result, count)


class _Packed(Strategy):
    """A vector holds so many `rows`, a power of two, of `period` features.

    Masked stores are slow on many processors. So a broadcast writes full vectors up to the row `room`, past its own
    rows, and the later rows overwrite the excess. `wide.py` does so for narrow rows, except through an index.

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
        for row in range(low, high, CHAIN * packing.rows):
            length = min(high - row, CHAIN * packing.rows)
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
            if end > limit or np.uint64(length) > np.uint64(CHAIN * packing.rows):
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


def packed(period: int) -> Any:
    """With up to 32 lanes, most short segments take one step, so their branches are predicted."""
    rows = 1 << (32 // period).bit_length() - 1
    return _Packed.make(__name__, f"Packed{period}", period=period, rows=rows, lanes=rows * period)
