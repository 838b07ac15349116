"""The CPU kernel that dequantizes while it repeats or gathers.

`codes` is the format's decoder, the bytes and their span. `scales` is the scales, the zero points, and whether those
count; both have the dtype to compute in.
"""

from typing import Any

import numpy as np

from ...._cpu import simd
from ...._cpu.jit import inline, kernel, outline
from ...._cpu.pointer import on_stack
from ...._cpu.simd import LANES
from ...._cpu.threads import Team, parallel
from .bytes import LOOKAHEAD, bytes_at, copy_bytes, read, read_lanes, replicate
from .copy import plan_shuffle, shuffle_row
from .loop_nest import LINE, divide, locate_plane, named, rows_that_fit

_STAGED = 512  # How many elements are decoded at a time before each is repeated.


@inline
def _decode_vectors(target: Any, codes: Any, start: int, scales: Any, block: int, done: int, stop: int) -> None:
    """Writes elements `done` to `stop` of a run of adjacent codes by whole vectors, each of which starts on a byte."""
    (format, source, _), (scale, zero_point, has_zero_point) = codes, scales
    centre = simd.cast(0, scale)
    number = divide(done, block)[0]
    while done < stop:
        edge, factor = stop if block == 1 else min((number + 1) * block, stop), simd.cast(scale[number], scale)
        if has_zero_point:
            centre = simd.cast(zero_point[number], scale)
        vector = source + ((start + done) * format.bits >> 3)
        while done < edge:
            if block == 1:
                factor = simd.load(scale + done, LANES)
                if has_zero_point:
                    centre = simd.load(zero_point + done, LANES)
            values = simd.cast(format.decode(read_lanes(vector, format.bits), format.bits), scale)
            simd.prefetch(bytes_at(target + done) + LOOKAHEAD)
            simd.store(target + done, (values - centre) * factor, LANES)
            done, vector = done + LANES, vector + LANES * format.bits // 8
        done, number = edge, number + 1


@inline
def _decode_lanes(
    target: Any, room: int, codes: Any, start: int, stride: int, scales: Any, block: int, done: int, stop: int
) -> None:
    """As `_decode_vectors` for any run. It fills each vector lane by lane, and stores nothing beyond `room`."""
    (format, source, _), (scale, zero_point, has_zero_point) = codes, scales
    fields, factors, centres = on_stack(LANES, np.int32(0)), on_stack(LANES, scale[0]), on_stack(LANES, scale[0])
    number, within = divide(done, block)
    while done < stop:
        for lane in range(min(stop - done, LANES)):
            bit = (start + (done + lane) * stride) * format.bits
            fields[lane] = read(source + (bit >> 3), format.bits) >> (bit & 7)
            factors[lane], centres[lane] = scale[number], zero_point[number] if has_zero_point else 0
            number, within = (number + 1, 0) if within + 1 == block else (number, within + 1)
        values = simd.cast(format.decode(simd.load(fields, LANES), format.bits), scale)
        simd.store(target + done, (values - simd.load(centres, LANES)) * simd.load(factors, LANES), room - done)
        done += LANES


@outline
def _decode(target: Any, room: int, codes: Any, start: int, scales: Any, run: Any, done: int, stop: int) -> None:
    """Writes elements `done` to `stop` of the axis `run`, and perhaps more up to `room`. `target` is its element 0."""
    format, _, span = codes
    block = run.block if run.scale_stride else run.size + 1
    if run.stride == 1 and not (start + done) * format.bits & 7:
        edge = min(min(span * 8 // format.bits - start, room) - LANES + 1, stop)
        if block == 1:  # Vectors of scales must end inside the run.
            edge = done + ((edge - done) & -LANES)
        elif block * format.bits & 7 or start * format.bits & 7:  # Only the block that `done` is in starts on a byte.
            edge = min(edge, (divide(done, block)[0] + 1) * block)
        if edge > done:
            _decode_vectors(target, codes, start, scales, block, done, edge)
            done = edge
    if done < stop:
        _decode_lanes(target, room, codes, start, run.stride, scales, block, done, stop)


@inline
def _spread_elements(
    target: Any, room: int, itemsize: int, codes: Any, start: int, scales: Any, loops: Any, row: int, plan: Any
) -> int:
    """Where a row is the copies of one element: decodes a stretch of rows further on in the share, shuffles them into
    place, and gives their number."""
    count = rows_that_fit(min(loops.rows.size - row, _STAGED), loops.copies + 1, room - 3 * LANES)
    origin = count * loops.copies + LANES - row
    _decode(target + origin, room - origin, codes, start, scales, loops.rows, row, row + count)
    for number in range(0, count, plan[1]):
        copies, element = target + number * loops.copies, target + (origin + row + number)
        shuffle_row(bytes_at(copies), bytes_at(element), loops.copies * itemsize, plan)
    return count


@parallel
@outline
def _dequantize_share(first: int, last: int, total: int, operands: Any, planes: Any, loops: Any) -> None:
    """Decodes a run or a plane once and then copies it, unless it is beyond `reuse_bytes` and has left the cache."""
    target, itemsize, format, data, span, scale, zero_point, has_zero_point, index, reuse_bytes, streams = operands
    codes, rows, run = (format, bytes_at(data), span), loops.rows, loops.run
    row_size, plane_size = loops.copies * run.size, rows.size * loops.copies * run.size
    plan = plan_shuffle(itemsize, loops.copies, True)
    position, end, previous = first * LINE, min(last * LINE, total), (-1, -1)
    original, (row, within) = position, divide(position, row_size)
    plane, row = divide(row, rows.size)
    while position < end:
        base, scale_base = place = locate_plane(loops, planes, index, plane)
        if place == previous and plane_size * itemsize <= reuse_bytes:
            count = min(plane_size, end - position)
            copy_bytes(bytes_at(target + position), bytes_at(target + original), count * itemsize, streams)
            position, row = position + count, rows.size
        elif not (row or within):
            previous, original = place, position
        while row < rows.size and position < end:
            room = end - position
            if run.size == 1 and not (rows.indexed or within):
                scales = (scale + scale_base, zero_point + scale_base, has_zero_point)
                count = _spread_elements(target + position, room, itemsize, codes, base, scales, loops, row, plan)
                if count:
                    position, row = position + count * row_size, row + count
                    continue
            turn, done = index[row] if rows.indexed else row, divide(within, run.size)[1]
            block = scale_base + divide(turn, rows.block)[0] * rows.scale_stride
            scales, count = (scale + block, zero_point + block, has_zero_point), min(run.size - done, room)
            start = base + turn * rows.stride
            _decode(target + (position - done), room + done, codes, start, scales, run, done, done + count)
            if loops.copies > 1 and not done and run.size * itemsize <= reuse_bytes:
                count = min(row_size - within, room)
                replicate(bytes_at(target + position), run.size * itemsize, count * itemsize, streams)
            position, within = position + count, within + count
            if within == row_size:
                row, within = row + 1, 0
        plane, row = plane + 1, 0
    simd.end_streaming()


@kernel
def dequantize(team: Team, total: int, operands: Any, planes: Any, loops: Any) -> None:
    """Fills `total` elements. The bytes are given by their address."""
    _dequantize_share(team, (total + LINE - 1) // LINE, (total, operands, planes, named(loops)))
