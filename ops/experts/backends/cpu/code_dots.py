"""The GEMV strategy of `matmul.multiply` for K-major codes, which a few rows would not repay a panel for.

It reads four lines at a time where they lie, and unpacks them in registers: a 4-bit integer takes a mask, a conversion
and a multiply-add. The rows are permuted and scaled by powers of two to match, which rounds nothing. A zero point
multiplies the sum of the few numbers that share a lane in a step, and a scale the sum of their products.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...._cpu import simd
from ...._cpu.compiler.access import load_as, read
from ...._cpu.compiler.control import choose
from ...._cpu.compiler.types import U32
from ...._cpu.compiler.values import Value, constant, convert, shuffled
from ...._cpu.generic import Strategy, mapped
from ...._cpu.jit import inline, primitive
from ...._cpu.pointer import on_stack, pointer_to
from ...._cpu.simd import LANES
from ....quantized.backends.cpu.bytes import bytes_at, copy_bytes
from ....quantized.backends.cpu.loop_nest import divide
from .matmul import Job, Rows, Sizes, note_overflow, result_row, source_row
from .parts import QUARTER, STEP_BYTES, WIDTH
from .readers import Weight, line_of, scales_of_line
from .short_runs import NUMBERS, STREAMS, advanced, in_stream
from .tiles import ceil_div, load

_PREFETCH_DISTANCE = 1024  # Bytes.
_TILES = ((0, 1), (0,))  # The rows that share the unpacking.
_MOST_CODES = 4 * STEP_BYTES  # In a step.

# The lines' scales and zero points are widened first, and staged as `[block // LANES, 2, STREAMS, LANES]`.
_ZERO_POINTS = STREAMS * LANES
_STAGED = 2 * _ZERO_POINTS


class _Scales(NamedTuple):
    """`offsets` has, for each of the `pieces` of each step, the offset in `staged` of the first line's scale."""

    staged: Any
    offsets: Any
    pieces: int


@primitive
def _packed_step(reader: Any) -> int:
    """A packed row has for each step a vector for each part, and one that offsets and zero points multiply."""
    return (len(reader.order) + 1) * WIDTH


@primitive
def _gain(reader: Any) -> float:
    """So much too large are the sums. Rows are only scaled up, and by no more than float32 holds."""
    return 2.0 ** min(max(*reader.shifts, 0), min(reader.shifts) + 126)


@inline
def _unit(row: Any, K: int, reader: Any) -> Any:
    """What a row is divided by: for tiny parts the power of two below its largest number, and otherwise 1."""
    if _gain(reader) >= 1:
        return 1
    largest = simd.cast(2.0**-126, row)
    for first in range(0, K, LANES):
        numbers = load(row + first, K - first)
        largest = simd.maximum(simd.maximum(numbers, 0 - numbers), largest)
    bits = simd.to_bits(simd.cast(simd.greatest(largest), np.float32(0)))
    return simd.lane(simd.from_bits(bits & 0x7F800000), 0)


@primitive
def _pack_step(target: Value, source: Value, weight: Weight) -> None:
    reader = weight.reader
    numbers = load_as(source, source.type.value.of(len(reader.order) * WIDTH))
    parts = [shuffled(numbers, numbers, codes) for codes in reader.order]
    for number, (part, shift) in enumerate(zip(parts, reader.shifts, strict=True)):
        simd.store(target + number * WIDTH, part * (_gain(reader) * 2.0**-shift), WIDTH)
    factor = reader.offset if weight.zero_point is None else 1
    simd.store(target + len(parts) * WIDTH, sum(parts[1:], parts[0]) * (-factor * _gain(reader)), WIDTH)


@inline
def _pack_row(packed: Any, row: Any, K: int, weight: Weight) -> None:
    """With zeros beyond K. Its unit stands before it."""
    unit = _unit(row, K, weight.reader)
    packed[-1] = unit
    codes = len(weight.reader.order) * WIDTH
    widened = on_stack(_MOST_CODES, packed[0])
    for first in range(0, K, codes):
        for offset in range(0, codes, LANES):
            count = K - first - offset
            numbers = load(row + (first + offset), count) if count > 0 else simd.cast(0, row)
            simd.store(widened + offset, numbers / unit, LANES)
        _pack_step(packed, widened, weight)
        packed = packed + _packed_step(weight.reader)


@inline
def _stage(target: Any, values: Any, stride: int, blocks: int, added: int) -> None:
    """One line's scales or zero points."""
    for first in range(0, blocks, LANES):
        source = values + first * stride
        simd.prefetch(source + 4 * blocks * stride)
        if stride == 1 and blocks - first >= LANES:
            vector = simd.cast(simd.load(source, LANES), target)
            simd.store(target, vector + added if added else vector, LANES)
        else:
            for block in range(min(blocks - first, LANES)):
                target[block] = source[block * stride] + added
        target = target + _STAGED


@primitive
def _broadcast(staged: Value, offsets: list[Value]) -> Value:
    """For each piece of a step, its number in its lanes."""
    first, *others = (convert(read(staged + offset), staged.type.value.of(WIDTH)) for offset in offsets)
    for piece, other in enumerate(others, 1):
        first = shuffled(first, other, [lane + WIDTH * (lane // 4 == piece) for lane in range(WIDTH)])
    return first


def _add_products(initial: Any, unpacked: list[Iterator[Value]], rows: Any, reader: Any) -> Any:
    """The lines take turns, so that their sums hide each other's latency."""
    sums = list(initial)
    vector = sums[0][0].type
    for first in range(0, len(reader.order), reader.together):
        for line, parts in enumerate(unpacked):
            for part in range(first, first + reader.together):
                codes = convert(next(parts), vector)
                pairs = zip([load_as(row + part * WIDTH, vector) for row in rows], sums[line], strict=True)
                sums[line] = tuple(simd.multiply_add(codes, *pair) for pair in pairs)
    return tuple(sums)


@primitive
def _add_step(totals: Any, lines: Any, rows: Any, scales: _Scales, weight: Weight) -> Any:
    """Adds to `totals[line][row]`."""
    reader = weight.reader
    vector = totals[0][0].type
    offsets = [read(scales.offsets + piece) for piece in range(scales.pieces)]
    staged = [scales.staged + line * LANES for line in NUMBERS]
    words = [load_as(line, U32.of(WIDTH)) for line in lines]
    initial = [[constant(-0.0, vector)] * len(rows)] * STREAMS
    if reader.offset or weight.zero_point is not None:
        initial = [[load_as(row + len(reader.order) * WIDTH, vector) for row in rows]] * STREAMS
    if weight.zero_point is not None:
        centres = [_broadcast(each + _ZERO_POINTS, offsets) for each in staged]
        initial = [[total * centre for total in initial[0]] for centre in centres]

    def by(way: Any) -> Callable[[], Any]:
        return lambda: _add_products(initial, [*map(way.parts, words)], rows, reader)

    shortcut = reader.shortcut
    sums = choose(shortcut.applies(words), by(shortcut), by(reader), likely=True) if shortcut else by(reader)()
    factors = [_broadcast(each, offsets) for each in staged]
    return tuple(
        tuple(simd.multiply_add(factors[line], *pair) for pair in zip(sums[line], totals[line], strict=True))
        for line in NUMBERS
    )


@primitive
def _line_totals(totals: Any, row: int) -> Value:
    """A lane for each line, with the horizontal sum of its vector. Each round adds neighbours."""

    def halved(first: Value, second: Value) -> Value:
        lanes = range(0, 2 * WIDTH, 2)
        even = [lane // 8 * 4 + lane % 4 + lane // 4 % 2 * WIDTH for lane in lanes]
        return shuffled(first, second, even) + shuffled(first, second, [lane + 1 for lane in even])

    first, second, third, fourth = (each[row] for each in totals)
    merged = halved(halved(first, second), halved(third, fourth))
    quarters = [shuffled(merged, merged, range(lane, lane + STREAMS)) for lane in range(0, WIDTH, STREAMS)]
    return sum(quarters[1:], quarters[0])


@primitive
def _zeros(rows: Any) -> Any:
    return ((constant(0, rows[0].type.value.of(WIDTH)),) * len(rows),) * STREAMS


@mapped
@inline
def _moved(pointer: Any, offset: int) -> Any:
    return pointer + offset


@inline
def _dots(lines: Any, length: int, rows: Any, scales: _Scales, weight: Weight) -> Any:
    """For each line of `length` bytes, the vectors whose lanes add up to its dot product with each packed row.

    A last step that is not full is copied, and then goes through the same loop.
    """
    staged, offsets, pieces = scales
    totals = _zeros(rows)
    padded = on_stack(STREAMS * STEP_BYTES, np.uint8(0))
    while length > 0:
        if length < STEP_BYTES:
            for stream in range(STREAMS):
                simd.store(padded + stream * STEP_BYTES, simd.lane_numbers(STEP_BYTES) * 0, STEP_BYTES)
                copy_bytes(padded + stream * STEP_BYTES, lines[stream], length, False)
            lines = advanced(NUMBERS, padded, STEP_BYTES)
        whole = max(length & -STEP_BYTES, STEP_BYTES)
        for offset in range(0, whole, STEP_BYTES):
            for line in lines:
                simd.prefetch(line + (offset + _PREFETCH_DISTANCE))
            totals = _add_step(totals, _moved(lines, offset), rows, _Scales(staged, offsets, pieces), weight)
            rows = _moved(rows, _packed_step(weight.reader))
            offsets = offsets + pieces
        lines = _moved(lines, whole)
        length -= whole
    return totals


@inline
def _write(dots: Any, rows: Rows, position: int, expert: int, columns: Any, sizes: Sizes) -> None:
    note_overflow(dots, rows)
    out = result_row(rows, position, sizes)
    for stream in NUMBERS:
        column = columns[stream]
        dot = simd.lane(dots, stream)
        out[column] = dot + rows.bias[expert * sizes.N + column] if sizes.has_bias else dot


@inline
def _stride(K: int) -> int:
    """Enough for any reader. It is odd in vectors, so that rows use other sets of the cache."""
    return (2 * ceil_div(K + _MOST_CODES, LANES) | 1) * LANES


@inline
def _room_for_scales(K: int) -> int:
    return ceil_div(K + 1, 4 * LANES) * _STAGED  # No block is shorter than a quarter of four codes.


@inline
def _scratch_for_code_dots(sizes: Sizes) -> int:
    return _room_for_scales(sizes.K) + (1 + sizes.longest) * _stride(sizes.K)


@inline
def _by_code_dots(scratch: Any, rows: Rows, weight: Weight, job: Job, sizes: Sizes, pieces: int) -> None:
    """The lines are those of four streams that are far apart, as for floats."""
    expert, start, end, left, right = job
    reader, _, scale, zero_point, layout = weight
    length = ceil_div(sizes.K * reader.bits, 8)
    blocks = ceil_div(sizes.K, layout.length_block)
    stride = _stride(sizes.K)
    scales = _Scales(scratch, pointer_to(scratch + _room_for_scales(sizes.K), "int32"), pieces)
    packed = scratch + (_room_for_scales(sizes.K) + stride)
    for piece in range(ceil_div(length, STEP_BYTES) * pieces):
        block = min(divide(piece * (len(reader.order) * WIDTH // pieces), layout.length_block)[0], blocks - 1)
        scales.offsets[piece] = block // LANES * _STAGED + block % LANES
    for position in range(start, end):
        _pack_row(packed + (position - start) * stride, source_row(rows, position, sizes), sizes.K, weight)
    apart = ceil_div(right - left, STREAMS)
    for first in range(left, left + apart):
        stream = 0
        while stream < STREAMS:
            offset = scales_of_line(layout, expert, min(first + stream * apart, right - 1))
            _stage(scratch + stream * LANES, scale + offset, layout.scale_stride, blocks, 0)
            if zero_point is not None:
                target = scratch + (_ZERO_POINTS + stream * LANES)
                _stage(target, zero_point + offset, layout.scale_stride, blocks, reader.offset)
            stream += 1
        columns = in_stream(NUMBERS, first, apart, right)
        lines = advanced(columns, bytes_at(line_of(weight, expert, 0)), layout.line_stride * max(reader.bits // 8, 1))
        position = start
        for tile in _TILES:
            while position + len(tile) <= end:
                totals = _dots(
                    lines, length, advanced(tile, packed + (position - start) * stride, stride), scales, weight
                )
                for row in tile:
                    dots = _line_totals(totals, row) * (1 / _gain(reader)) * packed[(position - start) * stride - 1]
                    _write(dots, rows, position, expert, columns, sizes)
                    position += 1


def _strategy(name: str, pieces: int) -> Any:
    run = inline(lambda scratch, rows, weight, job, sizes: _by_code_dots(scratch, rows, weight, job, sizes, pieces))
    return Strategy.make(__name__, name, scratch=_scratch_for_code_dots, run=run, cost_of_run=1)


BY_STEPS = _strategy("BySteps", 1)  # For blocks of whole steps, or of the whole line.
BY_QUARTERS = _strategy("ByQuarters", STEP_BYTES // QUARTER)
