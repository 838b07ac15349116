"""The two passes on the CPU, over the tiles of `tiles.py`.

A reduction finishes a tile's complete segments at once, and leaves the states of its head and tail in scratch memory.
The fix-up then joins those in order, on one thread. When a broadcast follows, the two take turns on strips of a tile's
complete segments, whose rows are then still in the cache; only split segments are read twice from memory.
"""

from typing import Any, NamedTuple

from ...._cpu import simd, threads
from ...._cpu.jit import inline, kernel, outline
from ...._cpu.pointer import allocate, on_stack, release
from .rows import identity, vectors_in
from .tiles import first_strip, make_grid, span, tile_at, tile_count, tiles_in_panel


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
    streams: bool  # Whether to use non-temporal stores. Each vector must then be aligned.


class _Partials(NamedTuple):
    states: Any
    is_used: Any  # A flag that any thread may set. While no segment is split, nothing has to find the tiles again.


@inline
def _partial_offset(packing: Any, grid: Any, number: int, is_tail: bool) -> int:
    """Where the states of a tile's head or tail lie in the scratch memory."""
    return (2 * number + is_tail) * min(-(-grid.features // packing.lanes), packing.most_vectors)


@inline
def _new_partials(packing: Any, grid: Any, reduction: Any) -> _Partials:
    is_used = on_stack(1, grid.rows)
    is_used[0] = 0
    count = _partial_offset(packing, grid, tile_count(grid), False)
    return _Partials(allocate(count, identity(packing, grid, reduction)), is_used)


@outline
def _reduce_tile(packing: Any, grid: Any, reduction: Any, partials: Any, number: int, tile: Any) -> None:
    states = on_stack(packing.most_vectors, identity(packing, grid, reduction))
    segment = tile.first - tile.closes
    while segment < tile.last + (tile.tail < tile.end):
        start, end, base = span(grid, segment)
        piece = (segment, base, end - start, max(start, tile.head), min(end, tile.end))
        packing.reduce(packing, grid, reduction, tile, piece, states)
        if tile.first <= segment < tile.last:
            packing.finish(packing, grid, reduction, tile, segment, end - start, states)
        else:
            partials.is_used[0] = 1
            for vector in range(vectors_in(packing, tile)):
                partials.states[_partial_offset(packing, grid, number, segment == tile.last) + vector] = states[vector]
        segment += 1
        if packing.has_runs and segment < tile.last:
            segment = packing.reduce_run(packing, grid, reduction, segment, tile.last)


@outline
def _fix_up(packing: Any, grid: Any, reduction: Any, partials: Any) -> None:
    """Finishes the split segments from the tiles' tails and heads, and frees `partials`."""
    carried = on_stack(packing.most_vectors, identity(packing, grid, reduction))
    is_open = False
    for number in range(tile_count(grid) if partials.is_used[0] else 0):
        tile = tile_at(grid, number, 1)
        for is_tail in (False, True):
            if tile.tail < tile.end if is_tail else tile.closes:
                for vector in range(vectors_in(packing, tile)):
                    state = partials.states[_partial_offset(packing, grid, number, is_tail) + vector]
                    carried[vector] = reduction.formula.combine(carried[vector], state) if is_open else state
                is_open = is_tail
                if not is_tail:
                    start, end, _ = span(grid, tile.first - 1)
                    packing.finish(packing, grid, reduction, tile, tile.first - 1, end - start, carried)
    simd.end_streaming()
    release(partials.states)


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
    segment = first
    while segment < last:
        start, end, base = span(grid, segment)
        if start > row:
            _fill(grid, broadcast, tile, row, min(start, stop))
            row = min(start, stop)
        if row < min(end, stop):
            packing.broadcast(packing, grid, broadcast, tile, (segment, base, end - start, row, min(end, stop)), stop)
            row = min(end, stop)
        segment += 1
        if packing.has_runs and segment < last:
            segment, row = packing.broadcast_run(packing, grid, broadcast, segment, last, row, stop)
    _fill(grid, broadcast, tile, row, stop)


@threads.parallel
@inline
def _reduce_tiles(begin: int, end: int, packing: Any, grid: Any, reduction: Any, partials: Any) -> None:
    for number in range(begin, end):
        _reduce_tile(packing, grid, reduction, partials, number, tile_at(grid, number, 1))
    simd.end_streaming()


@threads.parallel
@inline
def _broadcast_tiles(begin: int, end: int, packing: Any, grid: Any, broadcast: Any) -> None:
    while begin < end:  # No result depends on the cuts, and each costs a search.
        count = min(end - begin, tiles_in_panel(grid) - begin % tiles_in_panel(grid))
        tile = tile_at(grid, begin, count)
        begin += count
        first = tile.first - tile.closes
        last = tile.last + (tile.tail < tile.end)
        _broadcast_rows(packing, grid, broadcast, tile, first, last, tile.head, tile.end)
    simd.end_streaming()


@threads.parallel
@inline
def _reduce_and_broadcast_bodies(
    begin: int, end: int, packing: Any, grid: Any, reduction: Any, partials: Any, broadcast: Any
) -> None:
    for number in range(begin, end):
        rest = tile_at(grid, number, 1)
        is_last = False
        while not is_last:
            strip, rest, is_last = first_strip(grid, rest)
            _reduce_tile(packing, grid, reduction, partials, number, strip)
            _broadcast_rows(packing, grid, broadcast, strip, strip.first, strip.last, strip.body, strip.tail)
    simd.end_streaming()


@threads.parallel
@inline
def _broadcast_heads_and_tails(begin: int, end: int, packing: Any, grid: Any, broadcast: Any) -> None:
    for number in range(begin, end):
        tile = tile_at(grid, number, 1)
        if tile.closes:
            _broadcast_rows(packing, grid, broadcast, tile, tile.first - 1, tile.first, tile.head, tile.body)
        if tile.tail < tile.end:
            _broadcast_rows(packing, grid, broadcast, tile, tile.last, tile.last + 1, tile.tail, tile.end)
    simd.end_streaming()


@kernel
def reduce(call: Any, operands: Any) -> bool:
    """Each thread owns a run of tiles, reads their rows once and writes their segments. `False` means bad bounds."""
    team, packing, grid, scratch = make_grid(call)
    reduction = _Reduction(*operands)
    partials = _new_partials(packing, grid, reduction)
    _reduce_tiles(team, tile_count(grid), (packing, grid, reduction, partials))
    _fix_up(packing, grid, reduction, partials)
    if grid.reader.sorts_weights:
        release(grid.links[2])
    release(scratch)
    return grid.batches > 0


@kernel
def broadcast(call: Any, operands: Any) -> bool:
    """Each thread owns a run of tiles, and writes their rows. `False` means bad bounds."""
    team, packing, grid, scratch = make_grid(call)
    _broadcast_tiles(team, tile_count(grid), (packing, grid, _Broadcast(*operands)))
    release(scratch)
    return grid.batches > 0


@kernel
def reduce_and_broadcast(call: Any, reduction_operands: Any, broadcast_operands: Any) -> bool:
    """Both passes, strip by strip. The rows of split segments wait for the fix-up. `False` means bad bounds."""
    team, packing, grid, scratch = make_grid(call)
    reduction = _Reduction(*reduction_operands)
    broadcast = _Broadcast(*broadcast_operands)
    partials = _new_partials(packing, grid, reduction)
    _reduce_and_broadcast_bodies(team, tile_count(grid), (packing, grid, reduction, partials, broadcast))
    _fix_up(packing, grid, reduction, partials)
    if partials.is_used[0]:
        _broadcast_heads_and_tails(team, tile_count(grid), (packing, grid, broadcast))
    release(scratch)
    return grid.batches > 0
