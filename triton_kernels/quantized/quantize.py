"""Rounds floats to codes of up to 8 bits, with the bits that plain torch gives."""

from typing import Any

import triton
import triton.language as tl

from ..launch import Launcher, any_size
from ..numerics import divide, narrow, widen
from .dequantize import widen_scale
from .division import split
from .tiling import locate

MAX_RUN = 4096
_TILE = 2048
ROUNDER = tl.constexpr(1.5 * 2**23)  # A float32 sum with this has no fraction, and is rounded to even.


@triton.jit
def _steps(distance: tl.tensor, divisor: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    steps = divide(distance, divisor)
    return tl.where(steps != steps, 0, tl.where(steps < -LIMIT, -LIMIT, tl.where(steps > LIMIT, LIMIT, steps)))


@triton.jit
def _round_steps(distance: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return (_steps(distance, divisor, 1024.0) + ROUNDER - ROUNDER).to(tl.int32)


@triton.jit
def _exponent_above(scale: tl.tensor) -> tl.tensor:
    """The bits of the next float8_e8m0fnu, which are those of its NaN if there is none."""
    bits = scale.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.where(bits > 254 << 23, 255, tl.where(bits > 1 << 22, bits + 0x7FFFFF >> 23, 0)).to(tl.uint8)


@triton.jit
def _round_up(scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The next value that `dtype` holds, or NaN if there is none. uint8 stands for float8_e8m0fnu."""
    if dtype == tl.uint8:
        scale = widen_scale(_exponent_above(scale))
    elif dtype != tl.float32:
        nearest = narrow(scale, dtype)
        bits = nearest.to(tl.int16, bitcast=True) + (widen(nearest) < scale).to(tl.int16)
        above = widen(bits.to(dtype, bitcast=True))
        scale = tl.where(above < float("inf"), above, float("nan"))
    return scale


@triton.jit
def _scale_and_zero_point(
    low: tl.tensor,
    high: tl.tensor,
    dtype: tl.constexpr,
    scale_dtype: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    CENTRE: tl.constexpr,
    LARGEST: tl.constexpr,
) -> tl.tuple:
    """For a block's range. `CENTRE` is `None` unless the scheme is symmetric.

    Where the furthest code would overflow `dtype`, the scale shrinks so that it stands for `LARGEST`, unless it is a
    power of two. The caller then clamps the values.
    """
    low = tl.minimum(widen(low), 0)
    high = tl.where(high != high, float("inf"), tl.maximum(widen(high), 0))
    steps = tl.full(high.shape, HIGHEST - (LOWEST if CENTRE is None else CENTRE), tl.float32)
    if CENTRE is None:
        overflows = high - low == float("inf")
        scale = tl.where(overflows, divide(high, steps) - divide(low, steps), divide(tl.abs(high - low), steps))
    else:
        scale = divide(tl.maximum(tl.abs(low), tl.abs(high)), steps)
    scale = _round_up(tl.where(scale < float("inf"), scale, float("nan")), scale_dtype)
    if CENTRE is None:
        zero_point = tl.minimum(LOWEST - _round_steps(low, tl.where(scale == 0, 1, scale)), HIGHEST)
        steps = tl.maximum(zero_point - LOWEST, HIGHEST - zero_point).to(tl.float32)
    else:
        zero_point = tl.full(high.shape, CENTRE, tl.int32)
    if scale_dtype != tl.uint8:
        overflows = widen(narrow(steps * scale, dtype)) == float("inf")
        shrunk = narrow(divide(tl.full(high.shape, LARGEST, tl.float32), steps), scale_dtype)
        scale = tl.where(overflows, widen(shrunk), scale)
    return scale, zero_point


@triton.jit
def float8_bits(values: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    """The bits of the nearest float8 or float4 to values in its range. Not every GPU has these types."""
    BITS: tl.constexpr = 4 if MANTISSA == 1 else 8
    BIAS: tl.constexpr = (1 << BITS - 2 - MANTISSA) - 1
    DROPPED: tl.constexpr = 23 - MANTISSA
    bits = tl.abs(values).to(tl.int32, bitcast=True)
    normal = ((bits + (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1)) >> DROPPED) - (127 - BIAS << MANTISSA)
    subnormal = (tl.abs(values) + 2.0 ** (24 - BIAS - MANTISSA)).to(tl.int32, bitcast=True) & 0xFF
    sign = values.to(tl.int32, bitcast=True) >> 32 - BITS & 1 << BITS - 1
    return tl.where(tl.abs(values) < 2.0 ** (1 - BIAS), subnormal, normal) | sign


@triton.jit
def _row_offset(row: tl.tensor, outer: tl.tuple, strides: tl.tuple, start: tl.tensor) -> tl.tensor:
    """`strides` has one for each of the `outer` axes, one for the outermost, and one for `start`."""
    offset = start * strides[len(outer) + 1]
    for axis in tl.static_range(len(outer)):
        row, index = split(row, *outer[axis])
        offset += index * strides[axis]
    return offset + row * strides[len(outer)]


@triton.jit(do_not_specialize=["runs", "blocks", "start", "size", "count"])
def _quantize_runs(
    x: tl.tensor,
    results: tl.tuple,
    outer: tl.tuple,
    strides: tl.tuple,
    ranges: tl.tuple,
    axes: tl.tuple,
    runs: tl.tensor,
    blocks: tl.tensor,
    length: tl.tensor,
    run_length: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    CENTRE: tl.constexpr,
    LARGEST: tl.constexpr,
    MANTISSA: tl.constexpr,
    PACKING: tl.constexpr,
    KEEPS_PADDING: tl.constexpr,
    RUNS: tl.constexpr,
    PADDED_RUN: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """Rows of `length` are cut into runs that start on a byte. A program owns `RUNS` of them, and writes their codes,
    scales and zero points to `results`. A run stays in registers between its range and its codes, so it is read once.

    Without `ranges` each run is a block. Otherwise `axes` lead each element to its block's minimum and maximum there,
    and everything is contiguous. `outer` has the sizes of the inner axes of rows as divisors, from the inside out.
    The results go to `count` of `size` slices from `start` on. If that points to a bad value, nothing is written.
    """
    index_dtype: tl.constexpr = tl.int64 if HUGE else tl.int32
    dtype: tl.constexpr = x.dtype.element_ty
    scale_dtype: tl.constexpr = results[1].dtype.element_ty
    if start.dtype.is_ptr():
        given = tl.load(start).to(tl.int64)
        given += tl.where(given < 0, size, 0)
        fits = (given >= 0) & (given <= size - count)
        tl.device_assert(fits, "quantize_into: the range must fit q")
        first_slice = given.to(index_dtype)
        runs = tl.where(fits, runs, 0)
        blocks = tl.where(fits, blocks, 0)
    else:
        first_slice = start.to(index_dtype)

    run = tl.program_id(0).to(index_dtype) * RUNS + tl.arange(0, RUNS)[:, None]
    row = run // tl.cdiv(length, run_length)
    run_in_row = run % tl.cdiv(length, run_length)
    first = run_in_row * run_length
    lane = tl.arange(0, PADDED_RUN)[None, :]
    live = tl.where(run < runs, tl.minimum(run_length, length - first), 0)
    offsets = _row_offset(row, outer, strides[0], 0 * first_slice) + first + lane
    values = widen(tl.load(x + offsets, lane < live, 0))

    # The scales that divide this program's values, and those that it stores.
    if len(ranges):
        block = locate(tl.where(lane < live, offsets, 0), None, 0, axes, -1)[1]
        low = tl.load(ranges[0] + block)
        high = tl.load(ranges[1] + block)
        scale, zero_point = _scale_and_zero_point(low, high, dtype, scale_dtype, LOWEST, HIGHEST, CENTRE, LARGEST)
        stored_block = run * PADDED_RUN + lane
        low = tl.load(ranges[0] + stored_block, stored_block < blocks, 0)
        high = tl.load(ranges[1] + stored_block, stored_block < blocks, 0)
        stored = _scale_and_zero_point(low, high, dtype, scale_dtype, LOWEST, HIGHEST, CENTRE, LARGEST)
    else:
        without_nan = tl.where(values != values, float("inf"), values)
        low = tl.min(without_nan, 1, keep_dims=True)
        high = tl.max(without_nan, 1, keep_dims=True)
        scale, zero_point = _scale_and_zero_point(low, high, dtype, scale_dtype, LOWEST, HIGHEST, CENTRE, LARGEST)
        stored_block = run
        stored = (scale, zero_point)
    for part in tl.static_range(1, len(results)):
        offset = stored_block if len(ranges) else _row_offset(row, outer, strides[part + 1], first_slice) + run_in_row
        if part > 1:
            value = stored[1]
        elif scale_dtype == tl.uint8:
            value = _exponent_above(stored[0])
        else:
            value = narrow(stored[0], scale_dtype)
        tl.store(results[part] + offset, value, stored_block < blocks)

    if scale_dtype == tl.uint8:
        bound = LARGEST - scale * (0.0 if MANTISSA else 0.5)
        values = tl.where(values < -bound, -bound, tl.where(values > bound, bound, values))
    divisor = tl.where(scale == 0, 1, scale)
    if MANTISSA:
        codes = float8_bits(_steps(values, divisor, HIGHEST * 1.0), MANTISSA)
    else:
        codes = tl.minimum(tl.maximum(_round_steps(values, divisor) + zero_point, LOWEST), HIGHEST)
    fields = tl.where(lane < live, codes & (1 << 8 // PACKING) - 1, 0) << lane % PACKING * (8 // PACKING)
    byte = tl.arange(0, PADDED_RUN // PACKING)[None, :]
    byte_offsets = _row_offset(row, outer, strides[1], first_slice) + first // PACKING + byte
    target = results[0].to(tl.pointer_type(tl.uint8)) + byte_offsets
    packed = tl.sum(tl.reshape(fields, (RUNS, PADDED_RUN // PACKING, PACKING)), 2)
    remaining = live - byte * PACKING
    if KEEPS_PADDING:  # Of a row's last byte, which a view may share with other codes.
        shift = (remaining & PACKING - 1).to(tl.int32) * (8 // PACKING)
        packed |= tl.load(target, (remaining > 0) & (remaining < PACKING), 0).to(tl.int32) >> shift << shift
    tl.store(target, packed, remaining > 0)


def _any_capacity(strides: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    """A result's outer strides grow with a cache's capacity. They stay multiples of 16 if that of a row is one."""
    of_x, *of_results = strides
    return of_x, *[each if each[0] % 16 == 0 else (each[0], *map(any_size, each[1:])) for each in of_results]


def prepare(padded_run: int, *, asserts_start: bool, **constants: Any) -> tuple[Launcher, int]:
    """The launcher of `_quantize_runs` for runs of up to `padded_run`, a power of two, and the runs of one program."""
    runs = max(_TILE // padded_run, 1)
    options = {"debug": True, "sanitize_overflow": False} if asserts_start else {}
    launcher = Launcher(
        _quantize_runs, {"strides": _any_capacity}, RUNS=runs, PADDED_RUN=padded_run, **constants, **options
    )
    return launcher, runs
