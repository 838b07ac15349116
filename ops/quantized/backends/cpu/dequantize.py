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
from .copy import make_shuffle, shuffle_row
from .loop_nest import LINE, assembled, divide, locate_plane, rows_that_fit, source_row

_STAGED = 512  # How many elements are decoded at a time before each is repeated.


@inline
def _decode_vectors(target: Any, codes: Any, start: int, scales: Any, block: int, done: int, stop: int) -> None:
    """Writes elements `done` to `stop` of a run of adjacent codes by whole vectors, each of which starts on a byte."""
    format, source, _ = codes
    scale, zero_point, has_zero_point = scales
    centre = simd.cast(0, scale)
    number = divide(done, block)[0]
    while done < stop:
        edge = stop if block == 1 else min((number + 1) * block, stop)
        factor = simd.cast(scale[number], scale)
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
            done += LANES
            vector = vector + LANES * format.bits // 8
        done = edge
        number += 1


@inline
def _decode_lanes(
    target: Any, room: int, codes: Any, start: int, stride: int, scales: Any, block: int, done: int, stop: int
) -> None:
    """As `_decode_vectors` for any run. It fills each vector lane by lane, and stores nothing beyond `room`."""
    format, source, _ = codes
    scale, zero_point, has_zero_point = scales
    fields = on_stack(LANES, np.int32(0))
    factors = on_stack(LANES, scale[0])
    centres = on_stack(LANES, scale[0])
    number, within = divide(done, block)
    while done < stop:
        for lane in range(min(stop - done, LANES)):
            bit = (start + (done + lane) * stride) * format.bits
            fields[lane] = read(source + (bit >> 3), format.bits) >> (bit & 7)
            factors[lane] = scale[number]
            centres[lane] = zero_point[number] if has_zero_point else 0
            within += 1
            if within == block:
                number += 1
                within = 0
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
def _broadcast_elements(
    target: Any, room: int, itemsize: int, codes: Any, start: int, scales: Any, nest: Any, row: int, pattern: Any
) -> int:
    """For rows that are the copies of one element. Gives the number of rows that it has written.

    It decodes a stretch of them further on in the thread's slice, and shuffles them into position from there.
    """
    count = rows_that_fit(min(nest.rows.size - row, _STAGED), nest.copies + 1, room - 3 * LANES)
    origin = count * nest.copies + LANES - row
    _decode(target + origin, room - origin, codes, start, scales, nest.rows, row, row + count)
    for number in range(0, count, pattern.rows):
        element = target + (origin + row + number)
        shuffle_row(bytes_at(target + number * nest.copies), bytes_at(element), nest.copies * itemsize, pattern)
    return count


@inline
def _from_block(scales: Any, block: int) -> Any:
    scale, zero_point, has_zero_point = scales
    return scale + block, zero_point + block, has_zero_point


@parallel
@outline
def _dequantize_lines(
    first: int, last: int, total: int, target: Any, codes: Any, scales: Any, stores: Any, nest: Any
) -> None:
    itemsize, reuse_bytes, streams = stores
    rows = nest.rows
    run = nest.run
    row_size = nest.copies * run.size
    plane_size = rows.size * row_size
    pattern = make_shuffle(itemsize, nest.copies, True)
    position = first * LINE
    end = min(last * LINE, total)
    previous = (-1, -1)  # The source of the last plane that was decoded from its start, and `original` its result.
    original = position
    row, within = divide(position, row_size)
    plane, row = divide(row, rows.size)
    while position < end:
        offsets = locate_plane(nest, plane)
        base, scale_base = offsets
        if offsets == previous and plane_size * itemsize <= reuse_bytes:
            count = min(plane_size, end - position)
            copy_bytes(bytes_at(target + position), bytes_at(target + original), count * itemsize, streams)
            position += count
            row = rows.size
        elif not (row or within):
            previous = offsets
            original = position
        while row < rows.size and position < end:
            room = end - position
            if run.size == 1 and not (rows.is_indexed or within):
                own = _from_block(scales, scale_base)
                count = _broadcast_elements(target + position, room, itemsize, codes, base, own, nest, row, pattern)
                if count:
                    position += count * row_size
                    row += count
                    continue
            iteration = source_row(nest, row)
            done = divide(within, run.size)[1]
            own = _from_block(scales, scale_base + divide(iteration, rows.block)[0] * rows.scale_stride)
            count = min(run.size - done, room)
            start = base + iteration * rows.stride
            _decode(target + (position - done), room + done, codes, start, own, run, done, done + count)
            if nest.copies > 1 and not done and run.size * itemsize <= reuse_bytes:
                count = min(row_size - within, room)
                replicate(bytes_at(target + position), run.size * itemsize, count * itemsize, streams)
            position += count
            within += count
            if within == row_size:
                row += 1
                within = 0
        plane += 1
        row = 0
    simd.end_streaming()


@kernel
def dequantize(
    team: Team, total: int, result: Any, codes: Any, scales: Any, stores: Any, planes: int, index: int, inner: Any
) -> None:
    """Fills `total` elements. A thread owns a contiguous slice of them. The codes' bytes are given by their address.

    `stores` is the result's item size, the most bytes to reuse, and whether copies use non-temporal stores. A run or a
    plane is decoded once and then copied, unless it is longer than those bytes and has left the cache.
    """
    format, data, span = codes
    operands = (total, result, (format, bytes_at(data), span), scales, stores, assembled(planes, index, inner))
    _dequantize_lines(team, (total + LINE - 1) // LINE, operands)
