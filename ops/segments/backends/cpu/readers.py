"""How a CPU kernel finds a row: directly, or through an index and perhaps with weights.

`locate` gives a row's number in its batch, where it starts, where a row starts that is read some time later, and where
its weights are. `grid.links` is `(index, order, weights, heads, each feature's head)`, as far as a reader needs them.
"""

from typing import Any

import numpy as np

from ...._cpu import simd
from ...._cpu.generic import Strategy
from ...._cpu.jit import inline

ENTRIES_AHEAD = 256  # Of an index. Among so many random accesses, the hardware prefetcher loses its stream.


@inline
def in_range(number: int, count: int) -> int:
    """One unsigned comparison clamps a number that is negative or too large."""
    return np.int64(min(np.uint64(number), np.uint64(count - 1)))  # type: ignore[return-value]


class Direct(Strategy):
    is_direct = 1
    locate = inline(lambda grid, base, row: (row - base, row * grid.features, row * grid.features + grid.lookahead, 0))
    weigh = inline(lambda grid, reduction, weights, column, row, segment: (row, segment))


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


@inline
def _with_weights(grid: Any, base: int, row: int, heads: int) -> tuple[int, int, int, int]:
    _, order, weights, _, _ = grid.links
    number, start, later, _ = _indexed(grid, base, row)
    simd.prefetch(order + (row + ENTRIES_AHEAD))
    simd.prefetch(weights + in_range(order[_later(grid, row + grid.rows_ahead)], grid.rows) * heads)
    return number, start, later, in_range(order[row], grid.rows) * heads


class Weighted(Indexed):
    """Only a graph has weights, and it has no batches."""

    locate = inline(lambda grid, base, row: _with_weights(grid, 0, row, 1))

    @inline
    def weigh(grid: Any, reduction: Any, weights: int, column: int, row: Any, segment: Any) -> Any:
        return reduction.formula.weigh(row, segment, grid.links[2][weights], grid.links[2])


class Headed(Weighted):
    """No vector may cross from one head into the next."""

    locate = inline(lambda grid, base, row: _with_weights(grid, 0, row, grid.links[3]))

    @inline
    def weigh(grid: Any, reduction: Any, weights: int, column: int, row: Any, segment: Any) -> Any:
        return reduction.formula.weigh(row, segment, grid.links[2][weights + grid.links[4][column]], grid.links[2])
