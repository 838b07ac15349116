"""The inner loops in which a vector holds features of one row."""

import functools
from typing import Any

from ...._cpu import simd
from ...._cpu.generic import Strategy, mapped
from ...._cpu.jit import inline
from ...._cpu.pointer import on_stack
from .readers import prefetch_vector
from .rows import CHAIN, filled, identity, load_each, of_segments, prefetch_each, vectors_in
from .tiles import PANEL, PANEL_ALIGNMENT

_SEGMENTS_AHEAD = 8
_STREAMS = 4

_store_each = mapped(inline(lambda pointer, offset, value, count: simd.store(pointer + offset, value, count)))
_stream_each = mapped(inline(lambda pointer, offset, value: simd.stream(pointer + offset, value)))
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
def _prepared(packing: Any, grid: Any, broadcast: Any, offset: int, length: int) -> Any:
    of_segment = load_each(of_segments(broadcast), offset, _readable(packing, grid, grid.segments, offset), packing)
    return broadcast.formula.prepare(of_segment, length, broadcast.result)


@inline
def _joined(packing: Any, grid: Any, reduction: Any, state: Any, segment: int, found: Any, column: int) -> Any:
    """`state` with one vector of the row that was `found`."""
    number, first, later, edges = found
    formula = reduction.formula
    index = filled(packing, number, grid.index_type)
    offset = first + column
    segment_offset = segment * grid.features + column
    prefetch_each(reduction.per_row, later + column, packing)
    values = load_each(reduction.per_row, offset, _readable(packing, grid, grid.table_rows, offset), packing)
    count = _readable(packing, grid, grid.segments, segment_offset)
    of_segment = load_each(reduction.per_segment, segment_offset, count, packing)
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


@inline
def _start_chains(packing: Any, grid: Any, reduction: Any, tile: Any, chains: Any) -> None:
    nothing = identity(packing, grid, reduction)
    for vector in range(vectors_in(packing, tile)):
        chains[vector] = nothing


@inline
def _end_chains(packing: Any, reduction: Any, tile: Any, chains: Any, states: Any, is_first: bool) -> None:
    if is_first:
        for vector in range(vectors_in(packing, tile)):
            states[vector] = chains[vector]
    else:
        for vector in range(vectors_in(packing, tile)):
            states[vector] = reduction.formula.combine(states[vector], chains[vector])


@inline
def _reduce_by_row(packing: Any, grid: Any, reduction: Any, tile: Any, piece: Any, chains: Any, states: Any) -> None:
    """Any streams take turns after each row."""
    low, high = piece[3:]
    may_interleave = packing.is_full and grid.reader.is_direct
    stride = -(-(high - low) // _STREAMS) if may_interleave and high - low >= grid.least_interleaved else 1
    lead = low  # The first stream's row.
    row = low
    for start in range(low, max(high, low + 1), CHAIN):  # An empty piece still sets its states.
        _start_chains(packing, grid, reduction, tile, chains)
        for step in range(start, min(start + CHAIN, high)):
            _join_row(packing, grid, reduction, tile, piece, chains, row if may_interleave else step)
            row += stride
            if row >= high:
                lead += 1
                row = lead
        _end_chains(packing, reduction, tile, chains, states, start == low)


@inline
def _reduce_by_vector(packing: Any, grid: Any, reduction: Any, tile: Any, piece: Any, chains: Any, states: Any) -> None:
    """Any streams take turns after each vector."""
    low, high = piece[3:]
    stream_rows = -(-(high - low) // _STREAMS) if high - low >= grid.least_interleaved else high - low
    stop = low + stream_rows
    for start in range(low, max(stop, low + 1), CHAIN // _STREAMS):
        _start_chains(packing, grid, reduction, tile, chains)
        for row in range(start, min(start + CHAIN // _STREAMS, stop)):
            _join_rows(packing, grid, reduction, tile, piece, chains, row, stream_rows)
        _end_chains(packing, reduction, tile, chains, states, start == low)


class _Wide(Strategy):
    """Rows are walked in memory order, or in that of an index.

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
        chains = on_stack(packing.most_vectors, identity(packing, grid, reduction))
        if packing.is_long and grid.reader.is_direct:
            _reduce_by_vector(packing, grid, reduction, tile, piece, chains, states)
        else:
            _reduce_by_row(packing, grid, reduction, tile, piece, chains, states)

    @inline
    def finish(packing: Any, grid: Any, reduction: Any, tile: Any, segment: int, length: int, states: Any) -> None:
        initial = filled(packing, reduction.initial if length else reduction.empty, reduction.per_row[0])
        if not grid.reader.is_direct and packing.is_full and reduction.streams:
            for vector in range(vectors_in(packing, tile)):
                results = reduction.formula.finish(states[vector], length, initial)
                _stream_each(reduction.results, segment * grid.features + _column(packing, tile, vector), results)
            return
        for vector in range(vectors_in(packing, tile)):
            results = reduction.formula.finish(states[vector], length, initial)
            offset = segment * grid.features + _column(packing, tile, vector)
            if not grid.reader.is_direct:
                prefetch_each(reduction.results, offset + _SEGMENTS_AHEAD * grid.features, packing)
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
            index = filled(packing, number, grid.index_type)
            end = room * features
            for vector in range(vectors):
                column = _column(packing, tile, vector)
                offset = first + column
                prefetch_each(broadcast.per_row, later + column, packing)
                values = load_each(broadcast.per_row, offset, _readable(packing, grid, grid.rows, offset), packing)
                result = broadcast.formula.apply(values, prepared[vector], index)
                if packing.is_full and broadcast.streams:
                    simd.stream(broadcast.result + offset, result)
                else:
                    prefetch_vector(broadcast.result, later + column, packing)
                    count = packing.lanes if packing.is_full else end - offset if grid.reader.is_direct else features
                    simd.store(broadcast.result + offset, result, count)


@functools.cache
def wide(lanes: int, vectors: int = 0, is_full: int = 1) -> Any:
    """For rows of so many `vectors`, or by default of any length. Unless `is_full`, a row is shorter than a vector."""
    counts = {"most_vectors": vectors or (PANEL + PANEL_ALIGNMENT) // lanes, "is_long": int(not vectors)}
    return _Wide.make(__name__, f"Wide{lanes}x{vectors}x{is_full}", lanes=lanes, is_full=is_full, **counts)
