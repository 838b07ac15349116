"""How a CPU kernel finds a row: directly, through an index, or as the message of a graph's edge.

`locate` gives a row's number in its batch, where it starts, where a row starts that is read some time later, and the
numbers of the two rows' edges. `grid.links` are those of `passes.Work`, and after a message's come the number of heads
and each feature's head.
"""

import functools
from typing import Any

import numpy as np

from ...._cpu import simd
from ...._cpu.generic import Strategy
from ...._cpu.jit import inline
from ...._cpu.pointer import allocate, per_line
from ...._cpu.threads import Team, parallel
from ...layout import Layout
from ...passes import Message
from .messages import Edge

ENTRIES_AHEAD = 256  # Of an index. Among so many random accesses, the hardware prefetcher loses its stream.
_WEIGHTS_AHEAD = 64


@inline
def in_range(number: int, count: int) -> int:
    """One unsigned comparison clamps a number that is negative or too large."""
    return np.int64(min(np.uint64(number), np.uint64(count - 1)))  # type: ignore[return-value]


@inline
def prefetch_vector(pointer: Any, offset: int, packing: Any) -> None:
    for lane in range(0, packing.lanes, per_line(pointer)):
        simd.prefetch(pointer + (offset + lane))


class Direct(Strategy):
    is_direct = 1
    has_message = 0
    sorts_weights = 0
    locate = inline(lambda grid, base, row: (row - base, row * grid.features, row * grid.features + grid.lookahead, 0))


@inline
def _later(grid: Any, entry: int) -> int:
    return min(entry + grid.rows_ahead, grid.rows - 1)


@inline
def _indexed(grid: Any, base: int, row: int) -> tuple[int, int, int, int]:
    index = grid.links[0]
    count = grid.table_rows
    simd.prefetch(index + (row - base + ENTRIES_AHEAD))
    number = in_range(index[row - base], count)
    later = in_range(index[_later(grid, row - base)], count)
    return number, (base + number) * grid.features, (base + later) * grid.features, 0


class Indexed(Direct):
    is_direct = 0
    locate = _indexed


@parallel
@inline
def _sort_weights(first: int, last: int, order: Any, weights: Any, edges: int, result: Any) -> None:
    for position in range(first, last):
        simd.prefetch(weights + order[min(position + _WEIGHTS_AHEAD, edges - 1)])
        result[position] = weights[in_range(order[position], edges)]


@inline
def with_sorted_weights(team: Team, links: Any, edges: int) -> Any:
    """The links, with each edge's one weight copied to scratch memory in the order of the index.

    In a pass of their own the weights stay in the cache. Among the rows, each would cost a miss and most of a line.
    """
    result = allocate(edges, links[2][0])
    _sort_weights(team, edges, (links[1], links[2], edges, result))
    return (*links[:2], result, *links[3:])


@inline
def _load_own(packing: Any, grid: Any, operand: Any, edges: Any, column: int, like: Any) -> Any:
    """A vector of an operand of `[edges, features]`. It also prefetches that of the later edge."""
    offset = edges[0] * grid.features + column
    prefetch_vector(operand, edges[1] * grid.features + column, packing)
    count = packing.lanes if packing.is_full else grid.rows * grid.features - offset
    return simd.cast(simd.load_lanes(operand + offset, count, packing.lanes), like)


class _OnEdges(Indexed):
    """A graph has no batches. Unless each feature has a weight, no vector may cross from one head into the next."""

    has_message = 1

    @inline
    def locate(grid: Any, base: int, row: int) -> Any:
        reader = grid.reader
        order = grid.links[1]
        number, start, later, _ = _indexed(grid, 0, row)
        edges = (in_range(order[row], grid.rows), in_range(order[_later(grid, row)], grid.rows))
        if reader.has_heads or reader.has_wide_weights or reader.has_addend:
            simd.prefetch(order + (row + ENTRIES_AHEAD))
        if reader.has_heads:
            simd.prefetch(grid.links[2] + edges[1] * grid.links[-2])
        return number, start, later, (*edges, grid.links[2][row] if reader.sorts_weights else None)

    @inline
    def prefetch_end(grid: Any, edges: Any, column: int) -> None:
        if grid.reader.has_wide_weights:
            simd.prefetch(grid.links[2] + (edges[1] * grid.features + column))
        if grid.reader.has_addend:
            simd.prefetch(grid.links[2 + grid.reader.has_weights] + (edges[1] * grid.features + column))

    @inline
    def edge(packing: Any, grid: Any, reduction: Any, edges: Any, column: int) -> Edge:
        reader = grid.reader
        links = grid.links
        like = reduction.per_row[0]
        weight = edges[2]
        addend = None
        vector = None
        if reader.has_wide_weights:
            weight = _load_own(packing, grid, links[2], edges, column, like)
        elif reader.has_heads:
            weight = links[2][edges[0] * links[-2] + links[-1][column]]
        if reader.has_addend:
            addend = _load_own(packing, grid, links[2 + reader.has_weights], edges, column, like)
        if reader.has_vector:
            count = packing.lanes if packing.is_full else grid.features
            vector = simd.load_lanes(links[-3] + column, count, packing.lanes)
        return Edge(weight, addend, vector, reader.relu, reduction.initial, like)


@functools.cache
def _on_edges(**traits: int) -> Any:
    return _OnEdges.make(__name__, "OnEdges" + "".join(map(str, traits.values())), **traits)


def reader_for(layout: Layout, message: Message | None) -> Any:
    if message is None:
        return Direct() if layout.table_rows is None else Indexed()
    return _on_edges(
        has_weights=int(layout.heads > 0),
        sorts_weights=int(layout.heads == 1),
        has_heads=int(layout.heads > 1 and not layout.has_feature_heads),
        has_wide_weights=int(layout.has_feature_heads),
        has_addend=int(message.addend is not None),
        has_vector=int(message.has_vector),
        relu=int(message.relu),
    )
