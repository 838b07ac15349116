"""What the matrix multiplies share: the product of one tile, and the way in which threads split the work."""

from typing import Any

from ...._cpu import simd
from ...._cpu.generic import mapped
from ...._cpu.jit import inline, processor_has
from ...._cpu.pointer import address_of, per_line, retyped
from ...._cpu.simd import LANES
from .words import add_products, narrowed

# The rows and columns of a tile. Its sums fill 24 of the 32 registers of AVX-512, or 12 of the 16 of AVX2.
TALL, WIDE = 6, 64 if processor_has("avx512f") else 16
DEEP = 256  # The most words in one chain of products, as the error of a sum grows with its length.
_ROWS = tuple(range(TALL))

# A tile prefetches for those after it, a cache line at each step, so that memory and arithmetic work at the same time.
# It is given a list of wishes, each the address of so many lines.
_LINE_BITS = 3
_LINES = 1 << _LINE_BITS
WISHES = DEEP // _LINES


@mapped
@inline
def each(position: int, value: Any) -> Any:
    """`value`, for each of a tuple of positions."""
    return value


@mapped
@inline
def _step(total: Any, row: int, vector: Any, column: Any, row_stride: int, like: Any) -> Any:
    return add_products(total, vector, column[row * row_stride], like)


@mapped
@inline
def _add_to(part: Any, row: int, totals: Any, earlier: Any, stride: int) -> None:
    simd.store(totals + row * WIDE, part + simd.load_lanes(earlier + row * stride, WIDE, WIDE), WIDE)


@inline
def zeros(like: Any) -> Any:
    """A row of a tile."""
    return simd.cast(simd.lane_numbers(WIDE) * 0, like)


@inline
def wish(wishes: Any, count: int, pointer: Any, elements: int) -> int:
    """Adds so many elements to a list of `count` wishes, as far as there is room. Gives its new length."""
    at = 0
    while at < elements and count < WISHES:
        wishes[count] = address_of(pointer + at)
        count, at = count + 1, at + _LINES * per_line(pointer)
    return count


@inline
def multiply_tile(totals: Any, earlier: Any, left: Any, panel: Any, depth: int, wishes: Any, like: Any) -> None:
    """Sets `totals` to `earlier` plus the product of `TALL` rows of words and a `panel`. All the time goes here.

    `earlier` comes with the stride of its rows, `left` with that of its rows and its words, and `wishes` with a count.
    """
    (words, row_stride, step), sums, inner = left, each(_ROWS, zeros(panel)), 0
    while inner < min(wishes[1] * _LINES, depth):
        simd.prefetch(retyped(wishes[0][inner >> _LINE_BITS] + 64 * (inner & _LINES - 1), panel))
        vector = simd.load_lanes(panel + inner * WIDE, WIDE, WIDE)
        sums, inner = _step(sums, _ROWS, vector, words + inner * step, row_stride, like), inner + 1
    while inner < depth:
        vector = simd.load_lanes(panel + inner * WIDE, WIDE, WIDE)
        sums, inner = _step(sums, _ROWS, vector, words + inner * step, row_stride, like), inner + 1
    _add_to(sums, _ROWS, totals, earlier[0], earlier[1])


@inline
def write_row(target: Any, totals: Any, count: int) -> None:
    simd.store(target, narrowed(simd.load_lanes(totals, WIDE, WIDE), target), count)


@inline
def load(pointer: Any, count: int) -> Any:
    """With zeros beyond `count`: stray subnormals there would slow the arithmetic."""
    vector = simd.load(pointer, count)
    return vector if count >= LANES else simd.where(simd.lane_numbers(LANES) < count, vector, 0)


@inline
def ceil_div(size: int, block: int) -> int:
    return (size + block - 1) // block


@inline
def my_share(first: int, last: int, before: int, cost: int, count: int) -> tuple[int, int]:
    """Of `count` jobs of equal `cost` that follow `before` units of work, those that begin in `range(first, last)`."""
    return min(ceil_div(max(first - before, 0), cost), count), min(ceil_div(max(last - before, 0), cost), count)
