"""The CPU kernel that dequantizes while it repeats or gathers."""

from typing import Any

import numpy as np

from .._cpu import simd
from .._cpu.generic import Strategy
from .._cpu.jit import inline, kernel, outline
from .._cpu.pointer import on_stack
from .._cpu.simd import LANES
from .._cpu.threads import Team, parallel
from .cpu_bytes import bytes_at, read, read_lanes, replicate
from .cpu_nest import LINE, divide, locate_plane

_MEMCPY_BYTES = 1 << 62  # Copies of a run come from the cache, where the C library is no faster.


# Each decoder turns fields, as `read_lanes` gives them, into numbers.


@inline
def _signed(fields: Any, bits: int) -> Any:
    return fields << (32 - bits) >> (32 - bits)


@inline
def _unsigned(fields: Any, bits: int) -> Any:
    return fields & ((1 << bits) - 1)


@inline
def _float8(fields: Any, mantissa: int, bias: int, first_special: int, infinity: int) -> Any:
    """Subnormals are converted as integers, so that the processor never sees one."""
    magnitude = fields & 0x7F
    normal = (magnitude << (23 - mantissa)) + ((127 - bias) << 23)
    subnormal = simd.to_bits(simd.cast(magnitude, np.float32(0)) * (1.0 / (1 << (bias + mantissa - 1))))
    finite = simd.where(magnitude < (1 << mantissa), subnormal, normal)
    special = simd.where(magnitude == infinity, simd.cast(0x7F800000, magnitude), 0x7FC00000)
    return simd.from_bits(simd.where(magnitude >= first_special, special, finite) | (fields & 0x80) << 24)


@inline
def _float8_e4m3fn(fields: Any, bits: int) -> Any:
    return _float8(fields, 3, 7, 0x7F, -1)


@inline
def _float8_e5m2(fields: Any, bits: int) -> Any:
    return _float8(fields, 2, 15, 0x7C, 0x7C)


class _Int8(Strategy):
    bits, decode = 8, _signed


class _Uint8(Strategy):
    bits, decode = 8, _unsigned


class _Int32(Strategy):
    bits, decode = 32, _signed


class _Int4(Strategy):
    bits, decode = 4, _signed


class _Uint4(Strategy):
    bits, decode = 4, _unsigned


class _Uint2(Strategy):
    bits, decode = 2, _unsigned


class _Float8_e4m3fn(Strategy):
    bits, decode = 8, _float8_e4m3fn


class _Float8_e5m2(Strategy):
    bits, decode = 8, _float8_e5m2


DECODERS = {
    decoder.__name__[1:].lower(): decoder()
    for decoder in (_Int8, _Uint8, _Int32, _Int4, _Uint4, _Uint2, _Float8_e4m3fn, _Float8_e5m2)
}


@inline
def _codes(format: Any, source: Any, span: int, start: int, stride: int, count: int, scratch: Any) -> Any:
    """A vector that begins with the `min(count, LANES)` codes from code `start` on."""
    bit = start * format.bits
    if stride == 1 and not bit & 7 and (bit >> 3) + LANES * format.bits // 8 <= span:
        fields = read_lanes(source + (bit >> 3), format.bits)
    else:
        for lane in range(min(count, LANES)):
            scratch[lane] = read(source + (bit >> 3), format.bits) >> (bit & 7)
            bit += stride * format.bits
        fields = simd.load(scratch, LANES)
    return format.decode(fields, format.bits)


@inline
def _decode_run(
    target: Any, room: int, codes: Any, start: int, scale: Any, zero_point: Any, run: Any, done: int, stop: int
) -> None:
    """Writes elements `done` to `stop` of a run. `target` is where element 0 would go, and ends at element `room`."""
    format, source, span, has_zero_point, scratch = codes
    zeros = simd.cast(0, scale)
    if run.scale_stride and run.block == 1:
        for place in range(done, stop, LANES):
            left = stop - place
            values = simd.cast(
                _codes(format, source, span, start + place * run.stride, run.stride, left, scratch), scale
            )
            centred = values - (simd.load(zero_point + place, left) if has_zero_point else zeros)
            simd.store(target + place, centred * simd.load(scale + place, left), room - place)
        return
    block = run.block if run.scale_stride else run.size
    number = divide(done, block)[0]
    while done < stop:
        edge = min((number + 1) * block, stop)
        factor, centre = (
            simd.cast(scale[number], scale),
            simd.cast(zero_point[number], scale) if has_zero_point else zeros,
        )
        while done < edge:
            values = _codes(format, source, span, start + done * run.stride, run.stride, edge - done, scratch)
            simd.store(target + done, (simd.cast(values, scale) - centre) * factor, room - done)
            done += LANES
        done, number = edge, number + 1


@outline
def _dequantize_share(
    first: int,
    last: int,
    target: Any,
    total: int,
    itemsize: int,
    operands: Any,
    index: Any,
    planes: Any,
    loops: Any,
    reuse_bytes: int,
) -> None:
    """A run of up to `reuse_bytes` is decoded once and then copied. A longer one has left the cache by then."""
    format, data, span, scale, zero_point, has_zero_point = operands
    codes = (format, bytes_at(data), span, has_zero_point, on_stack(LANES, np.int32(0)))
    rows, run = loops.rows, loops.run
    row_size, reuses = loops.copies * run.size, loops.copies > 1 and run.size * itemsize <= reuse_bytes
    position, end = first * LINE, min(last * LINE, total)
    row, within = divide(position, row_size)
    plane, row = divide(row, rows.size)
    while position < end:
        base, scale_base = locate_plane(loops, planes, index, plane)
        while row < rows.size and position < end:
            turn = index[row] if rows.indexed else row
            start, at = base + turn * rows.stride, scale_base + divide(turn, rows.block)[0] * rows.scale_stride
            stop, skipped = min(position - within + row_size, end), divide(within, run.size)[1]
            while position < stop:
                origin, count = position - skipped, min(run.size - skipped, stop - position)
                _decode_run(
                    target + origin,
                    end - origin,
                    codes,
                    start,
                    scale + at,
                    zero_point + at,
                    run,
                    skipped,
                    skipped + count,
                )
                if reuses and not skipped:
                    count = stop - position
                    replicate(bytes_at(target + position), run.size * itemsize, count * itemsize, _MEMCPY_BYTES)
                position, skipped = position + count, 0
            row, within = row + 1, 0
        plane, row = plane + 1, 0


_run = parallel(_dequantize_share)


@kernel
def dequantize(
    team: Team,
    result: Any,
    total: int,
    itemsize: int,
    operands: Any,
    index: Any,
    planes: Any,
    loops: Any,
    reuse_bytes: int,
) -> None:
    """Fills `total` elements. `operands` are the decoder, the address and span of the codes, the scales, the zero
    points, and whether those count. Scales and zero points have the dtype to compute in."""
    _run(team, (total + LINE - 1) // LINE, (result, total, itemsize, operands, index, planes, loops, reuse_bytes))
