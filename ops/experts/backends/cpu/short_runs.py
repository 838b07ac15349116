"""The two GEMV strategies of `matmul.multiply` on floats, for runs too short to repay packing, as in decoding.

They read the weight once, where it lies, in four streams that are far apart: a processor prefetches one to a page.
"""

from typing import Any

from ...._cpu import simd
from ...._cpu.generic import Strategy, mapped
from ...._cpu.jit import inline
from ...._cpu.pointer import per_line
from ...._cpu.simd import LANES
from .matmul import COST_OF_RUN, Job, Rows, Sizes, result_row, source_row
from .readers import Weight, line_of
from .rows import DOT_BLOCK
from .tiles import BLOCK_K, added, ceil_div, load, repeated

STREAMS = 4
NUMBERS = tuple(range(STREAMS))
_PREFETCH_DISTANCE = 8  # In cache lines.


@mapped
@inline
def in_stream(stream: int, first: int, apart: int, end: int) -> int:
    """A stream that has ended repeats the last line."""
    return min(first + stream * apart, end - 1)


@mapped
@inline
def advanced(line: int, data: Any, stride: int) -> Any:
    return data + line * stride


@mapped
@inline
def _prefetch(line: Any, offset: int) -> None:
    simd.prefetch(line + (offset + _PREFETCH_DISTANCE * per_line(line)))


# K-major weights: dot products


@mapped
@inline
def _add_products(total: Any, line: Any, reader: Any, row: Any, offset: int, count: int, like: Any) -> Any:
    return simd.multiply_add(reader.value(line + offset, count, like), simd.load(row + offset, LANES), total)


_total = mapped(simd.total)


@inline
def _dots(row: Any, reader: Any, lines: Any, K: int, like: Any) -> Any:
    """The products of a packed row with a line of each stream."""
    zeros = repeated(NUMBERS, simd.cast(0, like))
    totals = zeros
    offset = 0
    while offset < K:
        sums = zeros
        end = min(offset + DOT_BLOCK, K)
        while offset + LANES <= end:
            _prefetch(lines, offset)
            sums = _add_products(sums, lines, reader, row, offset, LANES, like)
            offset += LANES
        if offset < end:
            sums = _add_products(sums, lines, reader, row, offset, end - offset, like)
        totals = added(totals, sums)
        offset = end
    return _total(totals)


@inline
def _stride(K: int) -> int:
    return (ceil_div(K, LANES) | 1) * LANES  # Odd, so that rows use other sets of the cache.


@inline
def _scratch_for_dots(sizes: Sizes) -> int:
    return sizes.longest * _stride(sizes.K)


@inline
def _by_dots(scratch: Any, rows: Rows, weight: Weight, job: Job, sizes: Sizes) -> None:
    expert, start, end, left, right = job
    stride = _stride(sizes.K)
    for position in range(start, end):
        row = source_row(rows, position, sizes)
        packed = scratch + (position - start) * stride
        for offset in range(0, sizes.K, LANES):
            simd.store(packed + offset, load(row + offset, sizes.K - offset), LANES)
    apart = ceil_div(right - left, STREAMS)
    for first in range(left, left + apart):
        columns = in_stream(NUMBERS, first, apart, right)
        lines = advanced(columns, line_of(weight, expert, 0), weight.layout.line_stride)
        for position in range(start, end):
            dots = _dots(scratch + (position - start) * stride, weight.reader, lines, sizes.K, rows.source)
            out = result_row(rows, position, sizes)
            for stream in range(STREAMS):
                column = columns[stream]
                out[column] = dots[stream] + rows.bias[expert * sizes.N + column] if sizes.has_bias else dots[stream]


DOTS = Strategy.make(__name__, "Dots", scratch=_scratch_for_dots, run=_by_dots, cost_of_run=COST_OF_RUN)

# N-major weights: sums of scaled lines, as by AXPY


@mapped
@inline
def _values(line: Any, stream: int, live: int, reader: Any, offset: int, count: int, like: Any) -> Any:
    return reader.value(line + offset, count, like) if stream < live else simd.cast(0, like)


@inline
def _add_lines(sums: Any, factors: Any, count: int, vectors: Any) -> None:
    for row in range(count):
        total = simd.load(sums + row * LANES, LANES)
        for stream in range(STREAMS):
            total = simd.multiply_add(vectors[stream], factors[row * STREAMS + stream], total)
        simd.store(sums + row * LANES, total, LANES)


@inline
def _scratch_for_axpy(sizes: Sizes) -> int:
    return sizes.longest * (2 * (sizes.N + LANES) + STREAMS)


@inline
def _by_axpy(scratch: Any, rows: Rows, weight: Weight, job: Job, sizes: Sizes) -> None:
    """The sums, `[vector, row, LANES]`, stay in the cache, and go into the totals after each block of K."""
    expert, start, end, left, right = job
    reader = weight.reader
    count = end - start
    columns = right - left
    size = count * ceil_div(columns, LANES) * LANES
    corner = line_of(weight, expert, 0) + left
    sums = scratch
    totals = sums + size
    factors = totals + size
    for offset in range(0, 2 * size, LANES):
        simd.store(sums + offset, 0, LANES)
    for k_start in range(0, sizes.K, BLOCK_K):
        k_end = min(k_start + BLOCK_K, sizes.K)
        apart = ceil_div(k_end - k_start, STREAMS)
        for first in range(k_start, k_start + apart):
            ks = in_stream(NUMBERS, first, apart, k_end)
            live = STREAMS if first + (STREAMS - 1) * apart < k_end else ceil_div(k_end - first, apart)
            lines = advanced(ks, corner, weight.layout.line_stride)
            for row in range(count):
                source = source_row(rows, start + row, sizes)
                for stream in range(STREAMS):
                    factors[row * STREAMS + stream] = source[ks[stream]] if stream < live else 0
            unmasked = columns & -LANES if count == 1 and live == STREAMS else 0  # One token's loop has no branch.
            for column in range(0, unmasked, LANES):
                _prefetch(lines, column)
                vectors = _values(lines, NUMBERS, STREAMS, reader, column, LANES, rows.source)
                _add_lines(sums + column, factors, 1, vectors)
            for column in range(unmasked, columns, LANES):
                _prefetch(lines, column)
                vectors = _values(lines, NUMBERS, live, reader, column, columns - column, rows.source)
                _add_lines(sums + column * count, factors, count, vectors)
        for offset in range(0, size, LANES):
            simd.store(totals + offset, simd.load(totals + offset, LANES) + simd.load(sums + offset, LANES), LANES)
            simd.store(sums + offset, 0, LANES)
    for row in range(count):
        for column in range(0, columns, LANES):
            total = simd.load(totals + (column * count + row * LANES), LANES)
            if sizes.has_bias:
                total += simd.load(rows.bias + (expert * sizes.N + left + column), columns - column)
            simd.store(result_row(rows, start + row, sizes) + (left + column), total, columns - column)


AXPY = Strategy.make(__name__, "Axpy", scratch=_scratch_for_axpy, run=_by_axpy, cost_of_run=COST_OF_RUN)
