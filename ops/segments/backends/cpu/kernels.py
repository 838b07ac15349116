"""The two passes on the CPU, over the tiles of `tiles.py`.

A fold finishes a tile's whole segments at once, and leaves the states of its head and tail in scratch memory. One
thread then stitches those in order. When a spread follows, the two take turns on strips of a tile's whole segments,
whose rows are then still in the cache; only split segments are read twice from memory.
"""

from typing import Any, NamedTuple

from ...._cpu import simd, threads
from ...._cpu.jit import inline, kernel, outline
from ...._cpu.pointer import allocate, on_stack, release
from .rows import identity, vectors_in
from .tiles import first_strip, make_grid, span, tile_at, tile_count


class _Fold(NamedTuple):
    formula: Any
    per_row: Any
    per_segment: Any
    results: Any
    initial: float
    empty: float  # The `initial` of an empty segment.
    streams: bool  # As a spread's. Only through an index, where the caches are better spent on the rows.


class _Spread(NamedTuple):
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
def _fold_tile(packing: Any, grid: Any, fold: Any, edges: Any, number: int, tile: Any) -> None:
    states = on_stack(packing.most_vectors, identity(packing, grid, fold))
    for segment in range(tile.first - tile.closes, tile.last + (tile.tail < tile.end)):
        start, end, base = span(grid, segment)
        piece = (segment, base, end - start, max(start, tile.head), min(end, tile.end))
        packing.fold(packing, grid, fold, tile, piece, states)
        if tile.first <= segment < tile.last:
            packing.finish(packing, grid, fold, tile, segment, end - start, states)
        else:
            for vector in range(vectors_in(packing, tile)):
                edges[_edge(packing, grid, number, segment == tile.last) + vector] = states[vector]


@outline
def _stitch(packing: Any, grid: Any, fold: Any, edges: Any) -> None:
    carried, is_open = on_stack(packing.most_vectors, identity(packing, grid, fold)), False
    for number in range(tile_count(grid)):
        tile = tile_at(grid, number)
        for is_tail in (False, True):
            if tile.tail < tile.end if is_tail else tile.closes:
                for vector in range(vectors_in(packing, tile)):
                    state = edges[_edge(packing, grid, number, is_tail) + vector]
                    carried[vector] = fold.formula.combine(carried[vector], state) if is_open else state
                is_open = is_tail
                if not is_tail:
                    start, end, _ = span(grid, tile.first - 1)
                    packing.finish(packing, grid, fold, tile, tile.first - 1, end - start, carried)
    simd.end_streaming()
    release(edges)


@outline
def _fill(grid: Any, spread: Any, tile: Any, low: int, high: int) -> None:
    for row in range(low, high):
        start = grid.reader.locate(grid, 0 if grid.reader.is_direct else row - row % grid.rows, row)[1]
        for feature in range(tile.left, tile.right):
            spread.result[start + feature] = spread.outside


@outline
def _spread_rows(packing: Any, grid: Any, spread: Any, tile: Any, first: int, last: int, row: int, stop: int) -> None:
    """Writes the rows `[row, stop)`, which lie in the segments `[first, last)` or in none."""
    for segment in range(first, last):
        start, end, base = span(grid, segment)
        if start > row:
            _fill(grid, spread, tile, row, min(start, stop))
            row = min(start, stop)
        if row < min(end, stop):
            packing.spread(packing, grid, spread, tile, (segment, base, end - start, row, min(end, stop)), stop)
            row = min(end, stop)
    _fill(grid, spread, tile, row, stop)


@threads.parallel
@inline
def _fold_tiles(begin: int, end: int, packing: Any, grid: Any, fold: Any, edges: Any) -> None:
    for number in range(begin, end):
        _fold_tile(packing, grid, fold, edges, number, tile_at(grid, number))
    simd.end_streaming()


@threads.parallel
@inline
def _spread_tiles(begin: int, end: int, packing: Any, grid: Any, spread: Any) -> None:
    for number in range(begin, end):
        tile = tile_at(grid, number)
        first, last = tile.first - tile.closes, tile.last + (tile.tail < tile.end)
        _spread_rows(packing, grid, spread, tile, first, last, tile.head, tile.end)
    simd.end_streaming()


@threads.parallel
@inline
def _fold_and_spread_bodies(begin: int, end: int, packing: Any, grid: Any, fold: Any, edges: Any, spread: Any) -> None:
    for number in range(begin, end):
        rest, is_last = tile_at(grid, number), False
        while not is_last:
            strip, rest, is_last = first_strip(grid, rest)
            _fold_tile(packing, grid, fold, edges, number, strip)
            _spread_rows(packing, grid, spread, strip, strip.first, strip.last, strip.body, strip.tail)
    simd.end_streaming()


@threads.parallel
@inline
def _spread_edges(begin: int, end: int, packing: Any, grid: Any, spread: Any) -> None:
    for number in range(begin, end):
        tile = tile_at(grid, number)
        if tile.closes:
            _spread_rows(packing, grid, spread, tile, tile.first - 1, tile.first, tile.head, tile.body)
        if tile.tail < tile.end:
            _spread_rows(packing, grid, spread, tile, tile.last, tile.last + 1, tile.tail, tile.end)
    simd.end_streaming()


@kernel
def fold(call: Any, operands: Any) -> bool:
    (team, packing, grid, scratch), fold = make_grid(call), _Fold(*operands)
    edges = allocate(_edge(packing, grid, tile_count(grid), False), identity(packing, grid, fold))
    _fold_tiles(team, tile_count(grid), (packing, grid, fold, edges))
    _stitch(packing, grid, fold, edges)
    release(scratch)
    return grid.batches > 0


@kernel
def spread(call: Any, operands: Any) -> bool:
    team, packing, grid, scratch = make_grid(call)
    _spread_tiles(team, tile_count(grid), (packing, grid, _Spread(*operands)))
    release(scratch)
    return grid.batches > 0


@kernel
def fold_and_spread(call: Any, fold_operands: Any, spread_operands: Any) -> bool:
    (team, packing, grid, scratch), fold, spread = make_grid(call), _Fold(*fold_operands), _Spread(*spread_operands)
    edges = allocate(_edge(packing, grid, tile_count(grid), False), identity(packing, grid, fold))
    _fold_and_spread_bodies(team, tile_count(grid), (packing, grid, fold, edges, spread))
    _stitch(packing, grid, fold, edges)
    _spread_edges(team, tile_count(grid), (packing, grid, spread))
    release(scratch)
    return grid.batches > 0
