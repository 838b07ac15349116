"""What the numba matrix multiplies share: the product of one tile, and the way in which threads split the work."""

import os
from typing import Any

from ...._cpu import simd
from ...._cpu.generic import mapped
from ...._cpu.jit import inline, processor_has
from ...._cpu.pointer import per_line, retyped
from ....quantized.backends.cpu.bytes import _address as address
from ...._cpu.vector import LANES

# The rows and columns of a tile. Its sums fill 24 of the 32 registers of AVX-512, or 12 of the 16 of AVX2.
TALL, WIDE = (int(os.environ.get("TALL", 6)), int(os.environ.get("WIDE", 64))) if processor_has("avx512f") else (6, 16)
DEEP = int(os.environ.get("DEEP", 256))  # The most products in one chain, as the error of a sum grows with its length.
_LINES, WISHES = 16, int(os.environ.get("WISHES", 10))
_ROWS = tuple(range(TALL))


@mapped
@inline
def each(position: int, value: Any) -> Any:
    """`value`, for each of a tuple of positions."""
    return value


@mapped
@inline
def _step(total: Any, row: int, vector: Any, column: Any, row_stride: int) -> Any:
    return simd.multiply_add(vector, column[row * row_stride], total)


@mapped
@inline
def _add_to(part: Any, row: int, totals: Any, earlier: Any, stride: int) -> int:
    simd.store(totals + row * WIDE, part + simd.load_lanes(earlier + row * stride, WIDE, WIDE), WIDE)
    return row


@inline
def zeros(like: Any) -> Any:
    """A row of a tile."""
    return simd.cast(simd.lane_numbers(WIDE) * 0, like)


@inline
def wish(wishes: Any, count: int, pointer: Any, elements: int) -> int:
    """Adds stretches that hold so many elements to a list of `count`, as far as there is room. Gives its new length."""
    for at in range(0, elements, _LINES * per_line(pointer)):
        if count < WISHES:
            wishes[count], count = address(pointer + at), count + 1
    return count


@inline
def multiply_tile(totals: Any, start: Any, is_first: bool, left: Any, strides: Any, panel: Any, depth: int, wishes: Any, count: int) -> None:
    """Adds the product of `TALL` rows of `left` and a `panel` of `depth` vectors to `totals`. All the time goes here.

    The first product of a tile is added to the one row `start` instead.
    """
    sums, done = each(_ROWS, zeros(panel)), 0
    for line in range(_LINES):
        for number in range(count):
            simd.prefetch(retyped(wishes[number] + 64 * line, panel))
        stop = depth * (line + 1) // _LINES
        for inner in range(done, stop):
            vector = simd.load_lanes(panel + inner * WIDE, WIDE, WIDE)
            sums = _step(sums, _ROWS, vector, left + inner * strides[1], strides[0])
        done = stop
    _add_to(sums, _ROWS, totals, start if is_first else totals, 0 if is_first else WIDE)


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
