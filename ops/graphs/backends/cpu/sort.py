"""Both stable counting sorts of a graph in one kernel, which also checks the ids and finds each edge's far end.

A task is one chunk of the edges for one side, and has counters of its own. So two threads are busy even where the nodes
are too many to give each side several chunks. Padding has the key `nodes`, and comes last.
"""

from typing import Any, NamedTuple

import numpy as np

from ...._cpu import simd
from ...._cpu.jit import inline, kernel
from ...._cpu.pointer import allocate, on_stack, release
from ...._cpu.threads import Team, parallel

_LAG = 32  # Edges between the prefetch of a position and the writes to it. A power of two.
_COUNTERS_APART = 8  # No two tasks count in one cache line.


class _Ids(NamedTuple):
    source: Any
    target: Any
    source_stride: int
    target_stride: int
    given: int  # After so many edges come self-loops.
    edges: int
    num_sources: int
    num_targets: int
    lowest: int
    replaced: int  # A self-loop among so many first edges becomes padding.


class _Side(NamedTuple):
    order: Any
    inverse: Any
    offsets: Any
    neighbours: Any
    nodes: int
    counters: Any


@inline
def _end(ids: Any, edge: int, is_source: bool) -> int:
    if edge >= ids.given:
        return edge - ids.given
    return int(ids.source[edge * ids.source_stride]) if is_source else int(ids.target[edge * ids.target_stride])


@inline
def _checked_end(ids: Any, edge: int, is_source: bool) -> tuple[int, bool]:
    """That end of an edge, or −1 for padding; and whether both ends are in range."""
    tail = _end(ids, edge, True)
    head = _end(ids, edge, False)
    is_valid = (tail < ids.num_sources) & (head < ids.num_targets)
    padding = (tail | head) >> 63
    if edge < ids.replaced and tail == head:
        is_valid = tail < max(ids.num_sources, ids.num_targets)
        padding = -1
    return (tail if is_source else head) | padding, is_valid & (min(tail, head) >= ids.lowest)


@inline
def _task(number: int, ids: Any, sides: Any, chunks: int) -> tuple[Any, bool, Any, int, int]:
    """Its side, whether that is by source, its counters, its first edge, and the edge past its last."""
    is_by_source = number >= chunks
    side = sides[1] if is_by_source else sides[0]
    chunk = number % chunks
    counters = side.counters + chunk * (side.nodes + _COUNTERS_APART)
    return side, is_by_source, counters, chunk * ids.edges // chunks, (chunk + 1) * ids.edges // chunks


@parallel
@inline
def _count(first: int, last: int, ids: Any, sides: Any, chunks: int, error_flag: Any) -> None:
    for number in range(first, last):
        side, is_by_source, counters, start, end = _task(number, ids, sides, chunks)
        for key in range(side.nodes + 1):
            counters[key] = 0
        for edge in range(start, end):
            node, is_valid = _checked_end(ids, edge, is_by_source)
            key = int(min(np.uint64(node), np.uint64(side.nodes)))
            counters[key] += 1
            side.inverse[edge] = key  # Until the scatter replaces it with the position.
            if not is_valid:
                error_flag[0] = 1


@parallel
@inline
def _scan(first: int, last: int, sides: Any, chunks: int) -> None:
    for number in range(first, last):
        side = sides[1] if number else sides[0]
        stride = side.nodes + _COUNTERS_APART
        position = 0
        for key in range(side.nodes + 1):
            side.offsets[key] = position
            for chunk in range(chunks):
                count = side.counters[chunk * stride + key]
                side.counters[chunk * stride + key] = position
                position += count


@parallel
@inline
def _scatter(first: int, last: int, ids: Any, sides: Any, chunks: int) -> None:
    """A store that misses the cache holds up all later ones, so each waits until its line has been prefetched."""
    far_ends = on_stack(_LAG, first)
    for number in range(first, last):
        side, is_by_source, cursors, start, end = _task(number, ids, sides, chunks)
        for edge in range(start, end + _LAG):
            if edge - _LAG >= start:
                position = side.inverse[edge - _LAG]
                side.order[position] = edge - _LAG
                side.neighbours[position] = far_ends[edge & _LAG - 1]
            if edge < end:
                key = side.inverse[edge]
                position = cursors[key]
                cursors[key] = position + 1
                side.inverse[edge] = position
                far_ends[edge & _LAG - 1] = _end(ids, edge, not is_by_source) if key < side.nodes else -1
                simd.prefetch(side.order + position)
                simd.prefetch(side.neighbours + position)


@kernel
def sort(team: Team, chunks: int, given: Any, results: Any) -> bool:
    """Each thread owns a run of tasks. It reads their edges twice, and writes their entries of a side's `results`.

    Those are the tensors of an `Edges`. `False` means that an id is out of range.
    """
    ids = _Ids(*given)
    of_targets = chunks * (ids.num_targets + _COUNTERS_APART)
    counters = allocate(of_targets + chunks * (ids.num_sources + _COUNTERS_APART), chunks)
    by_target = _Side(results[0], results[1], results[2], results[6], ids.num_targets, counters)
    by_source = _Side(results[3], results[4], results[5], results[7], ids.num_sources, counters + of_targets)
    error_flag = on_stack(1, chunks)
    error_flag[0] = 0
    _count(team, 2 * chunks, (ids, (by_target, by_source), chunks, error_flag))
    _scan(min(team, 2), 2, ((by_target, by_source), chunks))
    _scatter(team, 2 * chunks, (ids, (by_target, by_source), chunks))
    release(counters)
    return error_flag[0] == 0
