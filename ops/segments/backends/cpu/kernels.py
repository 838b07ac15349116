"""The two passes on the CPU, over the tiles of `tiles.py`.

A reduction finishes a tile's whole segments at once, and leaves the states of its head and tail in scratch memory. One
thread then joins those in order. When a broadcast follows, the two take turns on strips of a tile's whole segments,
whose rows are then still in the cache; only split segments are read twice from memory.
"""

from typing import Any, NamedTuple

from ...._cpu import simd, threads
from ...._cpu.jit import inline, kernel, outline
from ...._cpu.pointer import allocate, on_stack, release
from .rows import identity, vectors_in
from .tiles import first_strip, make_grid, span, tile_at, tile_count


class _Reduction(NamedTuple):
    formula: Any
    per_row: Any
    per_segment: Any
    results: Any
    initial: float
    empty: float  # The `initial` of an empty segment.
    streams: bool  # As a broadcast's. Only through an index, where the caches are better spent on the rows.


class _Broadcast(NamedTuple):
    formula: Any
    per_row: Any
    per_segment: Any
    result: Any
    outside: float
    streams: bool  # Whether to write past the caches. Each vector must then be aligned.


@inline
def _edge(packing: Any, grid: Any, number: int, is_tail: bool) -> int:
    """Where the states of a tile's head or tail lie in the scratch memory."""
    return (2 * number + is_tail) * min(-(-grid.features // packing.lanes), packing.most_vectors)


@outline
def _reduce_tile(packing: Any, grid: Any, reduction: Any, edges: Any, number: int, tile: Any) -> None:
    states = on_stack(packing.most_vectors, identity(packing, grid, reduction))
    for segment in range(tile.first - tile.closes, tile.last + (tile.tail < tile.end)):
        start, end, base = span(grid, segment)
        piece = (segment, base, end - start, max(start, tile.head), min(end, tile.end))
        packing.reduce(packing, grid, reduction, tile, piece, states)
        if tile.first <= segment < tile.last:
            packing.finish(packing, grid, reduction, tile, segment, end - start, states)
        else:
            for vector in range(vectors_in(packing, tile)):
                edges[_edge(packing, grid, number, segment == tile.last) + vector] = states[vector]


@outline
def _fix_up(packing: Any, grid: Any, reduction: Any, edges: Any) -> None:
    carried, is_open = on_stack(packing.most_vectors, identity(packing, grid, reduction)), False
    for number in range(tile_count(grid)):
        tile = tile_at(grid, number)
        for is_tail in (False, True):
            if tile.tail < tile.end if is_tail else tile.closes:
                for vector in range(vectors_in(packing, tile)):
                    state = edges[_edge(packing, grid, number, is_tail) + vector]
                    carried[vector] = reduction.formula.combine(carried[vector], state) if is_open else state
                is_open = is_tail
                if not is_tail:
                    start, end, _ = span(grid, tile.first - 1)
                    packing.finish(packing, grid, reduction, tile, tile.first - 1, end - start, carried)
    simd.end_streaming()
    release(edges)


@outline
def _fill(grid: Any, broadcast: Any, tile: Any, low: int, high: int) -> None:
    for row in range(low, high):
        start = grid.reader.locate(grid, 0 if grid.reader.is_direct else row - row % grid.rows, row)[1]
        for feature in range(tile.left, tile.right):
            broadcast.result[start + feature] = broadcast.outside


@outline
def _broadcast_rows(
    packing: Any, grid: Any, broadcast: Any, tile: Any, first: int, last: int, row: int, stop: int
) -> None:
    """Writes the rows `[row, stop)`, which lie in the segments `[first, last)` or in none."""
    for segment in range(first, last):
        start, end, base = span(grid, segment)
        if start > row:
            _fill(grid, broadcast, tile, row, min(start, stop))
            row = min(start, stop)
        if row < min(end, stop):
            packing.broadcast(packing, grid, broadcast, tile, (segment, base, end - start, row, min(end, stop)), stop)
            row = min(end, stop)
    _fill(grid, broadcast, tile, row, stop)


@threads.parallel
@inline
def _reduce_tiles(begin: int, end: int, packing: Any, grid: Any, reduction: Any, edges: Any) -> None:
    for number in range(begin, end):
        _reduce_tile(packing, grid, reduction, edges, number, tile_at(grid, number))
    simd.end_streaming()


@threads.parallel
@inline
def _broadcast_tiles(begin: int, end: int, packing: Any, grid: Any, broadcast: Any) -> None:
    for number in range(begin, end):
        tile = tile_at(grid, number)
        first, last = tile.first - tile.closes, tile.last + (tile.tail < tile.end)
        _broadcast_rows(packing, grid, broadcast, tile, first, last, tile.head, tile.end)
    simd.end_streaming()


@threads.parallel
@inline
def _reduce_and_broadcast_bodies(
    begin: int, end: int, packing: Any, grid: Any, reduction: Any, edges: Any, broadcast: Any
) -> None:
    for number in range(begin, end):
        rest, is_last = tile_at(grid, number), False
        while not is_last:
            strip, rest, is_last = first_strip(grid, rest)
            _reduce_tile(packing, grid, reduction, edges, number, strip)
            _broadcast_rows(packing, grid, broadcast, strip, strip.first, strip.last, strip.body, strip.tail)
    simd.end_streaming()


@threads.parallel
@inline
def _broadcast_edges(begin: int, end: int, packing: Any, grid: Any, broadcast: Any) -> None:
    for number in range(begin, end):
        tile = tile_at(grid, number)
        if tile.closes:
            _broadcast_rows(packing, grid, broadcast, tile, tile.first - 1, tile.first, tile.head, tile.body)
        if tile.tail < tile.end:
            _broadcast_rows(packing, grid, broadcast, tile, tile.last, tile.last + 1, tile.tail, tile.end)
    simd.end_streaming()


@kernel
def reduce(call: Any, operands: Any) -> bool:
    (team, packing, grid, scratch), reduction = make_grid(call), _Reduction(*operands)
    edges = allocate(_edge(packing, grid, tile_count(grid), False), identity(packing, grid, reduction))
    _reduce_tiles(team, tile_count(grid), (packing, grid, reduction, edges))
    _fix_up(packing, grid, reduction, edges)
    release(scratch)
    return grid.batches > 0


@kernel
def broadcast(call: Any, operands: Any) -> bool:
    team, packing, grid, scratch = make_grid(call)
    _broadcast_tiles(team, tile_count(grid), (packing, grid, _Broadcast(*operands)))
    release(scratch)
    return grid.batches > 0


@kernel
def reduce_and_broadcast(call: Any, reduction_operands: Any, broadcast_operands: Any) -> bool:
    (team, packing, grid, scratch), reduction, broadcast = (
        make_grid(call),
        _Reduction(*reduction_operands),
        _Broadcast(*broadcast_operands),
    )
    edges = allocate(_edge(packing, grid, tile_count(grid), False), identity(packing, grid, reduction))
    _reduce_and_broadcast_bodies(team, tile_count(grid), (packing, grid, reduction, edges, broadcast))
    _fix_up(packing, grid, reduction, edges)
    _broadcast_edges(team, tile_count(grid), (packing, grid, broadcast))
    release(scratch)
    return grid.batches > 0
