"""The two ways of `matmul.multiply` with runs too short to repay packing, as in decoding.

They read the weight once, where it lies, in four streams that are far apart: a processor prefetches one to a page.
"""

from typing import Any

from ...._cpu import simd
from ...._cpu.generic import Strategy, mapped
from ...._cpu.jit import inline
from ...._cpu.pointer import per_line
from ...._cpu.simd import LANES
from ....quantized.backends.cpu.loop_nest import divide
from .matmul import Sizes, result_row, source_row
from .readers import line_of, scales_of_line
from .rows import LANE_CHAIN
from .tiles import DEEP, ceil_div, each, load

_STREAMS = 4
_NUMBERS = tuple(range(_STREAMS))
_AHEAD = 8  # Cache lines between a prefetch and its use.


@mapped
@inline
def _in_stream(stream: int, first: int, apart: int, end: int) -> int:
    """A stream that has ended repeats the last line."""
    return min(first + stream * apart, end - 1)


@mapped
@inline
def _advanced(line: int, data: Any, stride: int) -> Any:
    return data + line * stride


@mapped
@inline
def _prefetch(line: Any, at: int) -> None:
    simd.prefetch(line + (at + _AHEAD * per_line(line)))


# Lines along the depth: dot products


@mapped
@inline
def _of_block(first: int, values: Any, place: int, otherwise: int, like: Any) -> Any:
    return simd.cast(otherwise, like) if values is None else simd.cast(values[first + place], like)


@mapped
@inline
def _add_products(total: Any, line: Any, centre: Any, reader: Any, row: Any, at: int, count: int, like: Any) -> Any:
    for part in range(reader.packing):
        vector = simd.load(row + (at * reader.packing + part * LANES), LANES)
        total = simd.multiply_add(reader.value(line, at, part, count, centre, like), vector, total)
    return total


_scaled = mapped(simd.multiply_add)
_total = mapped(simd.total)


@inline
def _dots(row: Any, weight: Any, lines: Any, scales: Any, depth: int, like: Any) -> Any:
    """The products of a packed row with a line of each stream. A block's scale multiplies its sum."""
    reader, _, scale, zero_point, layout = weight
    length, block, place = depth // reader.packing, layout[5] // reader.packing, 0
    totals = zeros = each(_NUMBERS, simd.cast(0, like))
    first = 0
    while first < length:
        last = min(first + block, length)
        centres, factors = _of_block(scales, zero_point, place, 0, like), _of_block(scales, scale, place, 1, like)
        while first < last:
            sums, end = zeros, min(first + LANE_CHAIN, last)
            while first + LANES <= end:
                _prefetch(lines, first)
                sums = _add_products(sums, lines, centres, reader, row, first, LANES, like)
                first += LANES
            if first < end:
                sums = _add_products(sums, lines, centres, reader, row, first, end - first, like)
            totals, first = _scaled(sums, factors, totals), end
        place += layout[8]
    return _total(totals)


@inline
def _stride(depth: int) -> int:
    return (ceil_div(depth, LANES) | 1) * LANES  # Odd, so that rows use other sets of the cache.


@inline
def _by_dots(scratch: Any, rows: Any, weight: Any, branch: int, span: Any, sizes: Sizes) -> None:
    """Codes must fill whole vectors of bytes in each block. The rows are dealt out in the order of their parts."""
    (source, bias, _, _), (start, end, left, right), reader, layout = rows, span, weight[0], weight[4]
    stride, depth = _stride(sizes.depth), sizes.depth
    for place in range(start, end):
        row, packed = source_row(rows, place, sizes), scratch + (place - start) * stride
        for at in range(0, depth, LANES * reader.packing):
            if reader.packing == 1:
                simd.store(packed + at, load(row + at, depth - at), LANES)
                continue
            for part in range(reader.packing):
                for lane in range(LANES):
                    packed[at + part * LANES + lane] = row[at + lane * reader.packing + part]
    apart = ceil_div(right - left, _STREAMS)
    for first in range(left, left + apart):
        columns = _in_stream(_NUMBERS, first, apart, right)
        lines = _advanced(columns, line_of(weight, branch, 0), layout[1])
        scales = _first_scales(columns, scales_of_line(layout, branch, 0), layout[4], layout[7])
        for place in range(start, end):
            dots = _dots(scratch + (place - start) * stride, weight, lines, scales, depth, source)
            out = result_row(rows, place, sizes)
            for stream in range(_STREAMS):
                column = columns[stream]
                out[column] = dots[stream] + bias[branch * sizes.width + column] if sizes.has_bias else dots[stream]


_first_scales = mapped(inline(lambda line, first, block, stride: first + divide(line, block)[0] * stride))

# Lines along the width: sums of scaled lines


@mapped
@inline
def _values(line: Any, stream: int, live: int, reader: Any, at: int, count: int, like: Any) -> Any:
    return reader.value(line, at, 0, count, 0, like) if stream < live else simd.cast(0, like)


@inline
def _add_lines(sums: Any, factors: Any, count: int, vectors: Any) -> None:
    for row in range(count):
        total = simd.load(sums + row * LANES, LANES)
        for stream in range(_STREAMS):
            total = simd.multiply_add(vectors[stream], factors[row * _STREAMS + stream], total)
        simd.store(sums + row * LANES, total, LANES)


@inline
def _by_lines(scratch: Any, rows: Any, weight: Any, branch: int, span: Any, sizes: Sizes) -> None:
    """For floats. The sums, `[vector, row, LANES]`, stay in the cache, and are set aside after each chain of lines."""
    (source, bias, _, _), (start, end, left, right), reader = rows, span, weight[0]
    count, wide = end - start, right - left
    size, corner = count * ceil_div(wide, LANES) * LANES, line_of(weight, branch, 0) + left
    sums, totals, factors = scratch, scratch + size, scratch + 2 * size
    for at in range(0, 2 * size, LANES):
        simd.store(sums + at, 0, LANES)
    for done in range(0, sizes.depth, DEEP):
        stop = min(done + DEEP, sizes.depth)
        apart = ceil_div(stop - done, _STREAMS)
        for first in range(done, done + apart):
            inners = _in_stream(_NUMBERS, first, apart, stop)
            live = _STREAMS if first + (_STREAMS - 1) * apart < stop else ceil_div(stop - first, apart)
            lines = _advanced(inners, corner, weight[4][1])
            for place in range(count):
                row = source_row(rows, start + place, sizes)
                for stream in range(_STREAMS):
                    factors[place * _STREAMS + stream] = row[inners[stream]] if stream < live else 0
            plain = wide & -LANES if count == 1 and live == _STREAMS else 0  # One token gets a loop with no branch.
            for at in range(0, plain, LANES):
                _prefetch(lines, at)
                _add_lines(sums + at, factors, 1, _values(lines, _NUMBERS, _STREAMS, reader, at, LANES, source))
            for at in range(plain, wide, LANES):
                _prefetch(lines, at)
                _add_lines(
                    sums + at * count, factors, count, _values(lines, _NUMBERS, live, reader, at, wide - at, source)
                )
        for at in range(0, size, LANES):
            simd.store(totals + at, simd.load(totals + at, LANES) + simd.load(sums + at, LANES), LANES)
            simd.store(sums + at, 0, LANES)
    for place in range(count):
        for at in range(0, wide, LANES):
            total = simd.load(totals + (at * count + place * LANES), LANES)
            if sizes.has_bias:
                total += simd.load(bias + (branch * sizes.width + left + at), wide - at)
            simd.store(result_row(rows, start + place, sizes) + (left + at), total, wide - at)


DOTS = Strategy.make(__name__, "Dots", room=inline(lambda sizes: sizes.longest * _stride(sizes.depth)), run=_by_dots)
LINES = Strategy.make(
    __name__, "Lines", room=inline(lambda sizes: sizes.longest * (2 * (sizes.width + LANES) + _STREAMS)), run=_by_lines
)
