"""What the GEMMs have in common: the microkernel, its software prefetch, and how threads divide the work."""

from typing import Any

from ...._cpu import simd
from ...._cpu.generic import mapped
from ...._cpu.jit import inline, processor_has
from ...._cpu.pointer import address_of, per_line, retyped
from ...._cpu.simd import LANES
from .words import add_products, narrowed

# The microkernel's tile. Its accumulators fill 24 of the 32 registers of AVX-512, or 12 of the 16 of AVX2.
TILE_M = 6
TILE_N = 64 if processor_has("avx512f") else 16
BLOCK_K = 256  # The most words that are summed one after another, as the error of a sum grows with its length.
_ROWS = tuple(range(TILE_M))

# A tile prefetches for those after it, a cache line at each step, so that memory and arithmetic work at the same time.
# It is given a queue of addresses, each of so many cache lines.
_CACHE_LINE_BITS = 3
_CACHE_LINES = 1 << _CACHE_LINE_BITS
QUEUE_LENGTH = BLOCK_K // _CACHE_LINES


@mapped
@inline
def repeated(position: int, value: Any) -> Any:
    """`value`, for each of a tuple of positions."""
    return value


@mapped
@inline
def added(total: Any, other: Any) -> Any:
    return total + other


@mapped
@inline
def _accumulate(total: Any, row: int, vector: Any, column: Any, row_stride: int, like: Any) -> Any:
    return add_products(total, vector, column[row * row_stride], like)


@mapped
@inline
def _store_sum(part: Any, row: int, totals: Any, initial: Any, stride: int) -> None:
    simd.store(totals + row * TILE_N, part + simd.load_lanes(initial + row * stride, TILE_N, TILE_N), TILE_N)


@inline
def zeros(like: Any) -> Any:
    """A row of a tile."""
    return simd.cast(simd.lane_numbers(TILE_N) * 0, like)


@inline
def queue_prefetch(queue: Any, queued: int, pointer: Any, elements: int) -> int:
    """Adds so many elements to a queue of `queued` addresses, as far as there is room. Gives its new length."""
    offset = 0
    while offset < elements and queued < QUEUE_LENGTH:
        queue[queued] = address_of(pointer + offset)
        queued += 1
        offset += _CACHE_LINES * per_line(pointer)
    return queued


@inline
def multiply_tile(totals: Any, initial: Any, left: Any, panel: Any, words: int, prefetches: Any, like: Any) -> None:
    """The microkernel: `totals = initial + left @ panel`, for `TILE_M` rows of `words` words. All the time goes here.

    `initial` comes with the stride of its rows, `left` with those of its rows and its words, and the queue of
    `prefetches` with its length.
    """
    rows, row_stride, word_stride = left
    queue, queued = prefetches
    sums = repeated(_ROWS, zeros(panel))
    word = 0
    while word < min(queued * _CACHE_LINES, words):
        simd.prefetch(retyped(queue[word >> _CACHE_LINE_BITS] + 64 * (word & _CACHE_LINES - 1), panel))
        vector = simd.load_lanes(panel + word * TILE_N, TILE_N, TILE_N)
        sums = _accumulate(sums, _ROWS, vector, rows + word * word_stride, row_stride, like)
        word += 1
    while word < words:
        vector = simd.load_lanes(panel + word * TILE_N, TILE_N, TILE_N)
        sums = _accumulate(sums, _ROWS, vector, rows + word * word_stride, row_stride, like)
        word += 1
    _store_sum(sums, _ROWS, totals, initial[0], initial[1])


@inline
def write_row(target: Any, totals: Any, count: int) -> None:
    simd.store(target, narrowed(simd.load_lanes(totals, TILE_N, TILE_N), target), count)


@inline
def load(pointer: Any, count: int) -> Any:
    """With zeros beyond `count`: stray subnormals there would slow the arithmetic."""
    vector = simd.load(pointer, count)
    return vector if count >= LANES else simd.where(simd.lane_numbers(LANES) < count, vector, 0)


@inline
def ceil_div(size: int, block: int) -> int:
    return (size + block - 1) // block


@inline
def jobs_in_range(first: int, last: int, before: int, cost: int, count: int) -> tuple[int, int]:
    """Of `count` jobs of equal `cost` that follow `before` units of work, those that begin in `range(first, last)`."""
    return min(ceil_div(max(first - before, 0), cost), count), min(ceil_div(max(last - before, 0), cost), count)
