"""Rounds floats to codes of up to 8 bits, with the bits that plain torch gives."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ..launch import Launcher, any_size, ceil_div, power_of_two
from ..numerics import divide, narrow, widen
from . import tiling
from .division import divisor, split
from .tiling import Axis, locate

LONGEST_RUN = 4096
_TILE = 2048
_WHOLE_NUMBERS = tl.constexpr(1.5 * 2**23)  # A float32 sum with this has no fraction, and is rounded to even.


@triton.jit
def _steps(distance: tl.tensor, divisor: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    steps = divide(distance, divisor)
    return tl.where(steps != steps, 0, tl.where(steps < -MOST, -MOST, tl.where(steps > MOST, MOST, steps)))


@triton.jit
def _whole_steps(distance: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return (_steps(distance, divisor, 1024.0) + _WHOLE_NUMBERS - _WHOLE_NUMBERS).to(tl.int32)


@triton.jit
def _rounded_up(scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The next value that `dtype` holds, or NaN if there is none."""
    if dtype != tl.float32:
        near = narrow(scale, dtype)
        bits = near.to(tl.int16, bitcast=True) + (widen(near) < scale).to(tl.int16)
        above = widen(bits.to(dtype, bitcast=True))
        scale = tl.where(above < float("inf"), above, float("nan"))
    return scale


@triton.jit
def _quantizer(
    low: tl.tensor,
    high: tl.tensor,
    dtype: tl.constexpr,
    scale_dtype: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    CENTRE: tl.constexpr,
    LARGEST: tl.constexpr,
) -> tl.tuple:
    """The scale, what to divide by, and the zero point, for a block's range. `CENTRE` is `None` unless symmetric.

    Where the furthest code would overflow `dtype`, the scale shrinks so that it stands for `LARGEST`.
    """
    low, high = tl.minimum(widen(low), 0), tl.where(high != high, float("inf"), tl.maximum(widen(high), 0))
    steps = tl.full(high.shape, HIGHEST - (LOWEST if CENTRE is None else CENTRE), tl.float32)
    if CENTRE is None:
        overflows = high - low == float("inf")
        scale = tl.where(overflows, divide(high, steps) - divide(low, steps), divide(tl.abs(high - low), steps))
    else:
        scale = divide(tl.maximum(tl.abs(low), tl.abs(high)), steps)
    scale = _rounded_up(tl.where(scale < float("inf"), scale, float("nan")), scale_dtype)
    if CENTRE is None:
        zero_point = tl.minimum(LOWEST - _whole_steps(low, tl.where(scale == 0, 1, scale)), HIGHEST)
        steps = tl.maximum(zero_point - LOWEST, HIGHEST - zero_point).to(tl.float32)
    else:
        zero_point = tl.full(high.shape, CENTRE, tl.int32)
    overflows = widen(narrow(steps * scale, dtype)) == float("inf")
    shrunk = narrow(divide(tl.full(high.shape, LARGEST, tl.float32), steps), scale_dtype)
    scale = tl.where(overflows, widen(shrunk), scale)
    return scale, tl.where(scale == 0, 1, scale), zero_point


@triton.jit
def _float8(values: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    """The bits of the nearest float8 to values in its range. Not every GPU has these two types."""
    BIAS: tl.constexpr = (1 << 6 - MANTISSA) - 1
    bits, dropped = tl.abs(values).to(tl.int32, bitcast=True), 23 - MANTISSA
    normal = ((bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped) - (127 - BIAS << MANTISSA)
    subnormal = (tl.abs(values) + 2.0 ** (24 - BIAS - MANTISSA)).to(tl.int32, bitcast=True) & 0xFF
    return (
        tl.where(tl.abs(values) < 2.0 ** (1 - BIAS), subnormal, normal) | values.to(tl.int32, bitcast=True) >> 24 & 0x80
    )


@triton.jit
def _offset(row: tl.tensor, outer: tl.tuple, strides: tl.tuple, start: tl.tensor) -> tl.tensor:
    """Where a row begins. `strides` has one for each of the `outer` axes, for the outermost, and for `start`."""
    offset = start * strides[len(outer) + 1]
    for axis in tl.static_range(len(outer)):
        row, turn = split(row, *outer[axis])
        offset += turn * strides[axis]
    return offset + row * strides[len(outer)]


@triton.jit(do_not_specialize=["runs", "blocks", "start", "size", "count"])
def _quantize_runs(
    x: tl.tensor,
    results: tl.tuple,
    outer: tl.tuple,
    strides: tl.tuple,
    ranges: tl.tuple,
    steps: tl.tuple,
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
    KEEPS_REST: tl.constexpr,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """Rows of `length` are cut into runs that start on a byte, and a program owns `RUNS` of them.

    Without `ranges` each run is a block, and is read once. Otherwise `steps` lead each element to its block's range.
    The results go to `count` of `size` slices from `start` on. If that is a pointer to a bad place, nothing is written.
    """
    index: tl.constexpr = tl.int64 if HUGE else tl.int32
    if start.dtype.is_ptr():
        given = tl.load(start).to(tl.int64)
        given += tl.where(given < 0, size, 0)
        fits = (given >= 0) & (given <= size - count)
        tl.device_assert(fits, "quantize_into: the range must fit q")
        moved, runs, blocks = given.to(index), tl.where(fits, runs, 0), tl.where(fits, blocks, 0)
    else:
        moved = start.to(index)
    dtype: tl.constexpr = x.dtype.element_ty
    scale_dtype: tl.constexpr = results[1].dtype.element_ty
    run = tl.program_id(0).to(index) * RUNS + tl.arange(0, RUNS)[:, None]
    row, number = run // tl.cdiv(length, run_length), run % tl.cdiv(length, run_length)
    first, lane = number * run_length, tl.arange(0, WIDTH)[None, :]
    live = tl.where(run < runs, tl.minimum(run_length, length - first), 0)
    place = _offset(row, outer, strides[0], 0 * moved) + first + lane
    values = widen(tl.load(x + place, lane < live, 0))
    if len(ranges):
        block, own = locate(tl.where(lane < live, place, 0), None, 0, steps, -1)[1], run * WIDTH + lane
        low, high = tl.load(ranges[0] + block), tl.load(ranges[1] + block)
        _, by, centre = _quantizer(low, high, dtype, scale_dtype, LOWEST, HIGHEST, CENTRE, LARGEST)
        low, high = tl.load(ranges[0] + own, own < blocks, 0), tl.load(ranges[1] + own, own < blocks, 0)
        scale, _by, zero_point = _quantizer(low, high, dtype, scale_dtype, LOWEST, HIGHEST, CENTRE, LARGEST)
    else:
        finite = tl.where(values != values, float("inf"), values)
        own, low, high = run, tl.min(finite, 1, keep_dims=True), tl.max(finite, 1, keep_dims=True)
        scale, by, zero_point = _quantizer(low, high, dtype, scale_dtype, LOWEST, HIGHEST, CENTRE, LARGEST)
        centre = zero_point
    for part in tl.static_range(1, len(results)):
        where = own if len(ranges) else _offset(row, outer, strides[part + 1], moved) + number
        tl.store(results[part] + where, narrow(scale, scale_dtype) if part == 1 else zero_point, own < blocks)
    if MANTISSA:
        codes = _float8(_steps(values, by, HIGHEST * 1.0), MANTISSA)
    else:
        codes = tl.minimum(tl.maximum(_whole_steps(values, by) + centre, LOWEST), HIGHEST)
    fields = tl.where(lane < live, codes & (1 << 8 // PACKING) - 1, 0) << lane % PACKING * (8 // PACKING)
    byte = tl.arange(0, WIDTH // PACKING)[None, :]
    target = results[0].to(tl.pointer_type(tl.uint8)) + (
        _offset(row, outer, strides[1], moved) + first // PACKING + byte
    )
    packed, left = tl.sum(tl.reshape(fields, (RUNS, WIDTH // PACKING, PACKING)), 2), live - byte * PACKING
    if KEEPS_REST:  # Of a row's last byte, which a view may share with other codes.
        shift = (left & PACKING - 1).to(tl.int32) * (8 // PACKING)
        packed |= tl.load(target, (left > 0) & (left < PACKING), 0).to(tl.int32) >> shift << shift
    tl.store(target, packed, left > 0)


def _any_room(strides: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    """A result's outer strides grow with a cache's room. They stay multiples of 16 if that of a row is one."""
    of_x, *of_results = strides
    return of_x, *[each if each[0] % 16 == 0 else (each[0], *map(any_size, each[1:])) for each in of_results]


_start = Launcher(_quantize_runs, {"strides": _any_room})


def quantize(
    x: torch.Tensor,
    results: Sequence[torch.Tensor],
    run_length: int,
    dim: int = 0,
    start: int | torch.Tensor = 0,
    ranges: Any = (),
    axes: Sequence[Axis] = (),
    **format: Any,
) -> None:
    """Writes the data, scales and any zero points, from `start` on along `dim`. All rows are adjacent elements.

    `ranges` is empty, or each block's minimum and maximum, by `axes`. With them, everything is contiguous.
    """
    length, width = x.shape[-1], max(power_of_two(run_length), 4)
    runs, at_once = x.numel() // length * ceil_div(length, run_length), max(_TILE // width, 1)
    outer = tuple([divisor(size) for size in x.shape[-2:0:-1]])
    strides = tuple([(*part.stride()[-2::-1], part.stride(dim)) for part in (x, *results)])
    sizes = (runs, results[1].numel() if ranges else runs, length, run_length, start, results[0].size(dim), x.size(dim))
    reach = max(runs * width, *[part.untyped_storage().nbytes() for part in (x, *results)])
    options = tiling.assertions(start if isinstance(start, torch.Tensor) else None)
    operands = (x, tuple(results), outer, strides, ranges, tiling.steps(axes)[0], *sizes)
    _start(
        ceil_div(runs, at_once),
        *operands,
        RUNS=at_once,
        WIDTH=width,
        HUGE=reach >= tiling.INT32_REACH,
        **format,
        **options,
    )
