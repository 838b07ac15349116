"""Rounds floats to codes of up to 8 bits, with the bits that plain torch gives."""

from typing import Any

import torch
import triton
import triton.language as tl

from ..launch import Launcher, ceil_div, power_of_two
from ..numerics import divide, narrow, widen
from . import tiling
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
def _quantizer(
    low: tl.tensor,
    high: tl.tensor,
    dtype: tl.constexpr,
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
    scale = tl.where(scale < float("inf"), scale, float("nan"))
    if CENTRE is None:
        zero_point = tl.minimum(LOWEST - _whole_steps(low, tl.where(scale == 0, 1, scale)), HIGHEST)
        steps = tl.maximum(zero_point - LOWEST, HIGHEST - zero_point).to(tl.float32)
    else:
        zero_point = tl.full(high.shape, CENTRE, tl.int32)
    overflows = widen(narrow(steps * scale, dtype)) == float("inf")
    scale = tl.where(overflows, divide(tl.full(high.shape, LARGEST, tl.float32), steps), scale)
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


@triton.jit(do_not_specialize=["runs", "blocks"])
def _quantize_runs(
    x: tl.tensor,
    results: tl.tuple,
    ranges: tl.tuple,
    steps: tl.tuple,
    runs: tl.tensor,
    blocks: tl.tensor,
    length: tl.tensor,
    run_length: tl.tensor,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    CENTRE: tl.constexpr,
    LARGEST: tl.constexpr,
    MANTISSA: tl.constexpr,
    PACKING: tl.constexpr,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """Rows of `length` are cut into runs that start on a byte, and a program owns `RUNS` of them.

    Without `ranges` each run is a block, and is read once. Otherwise `steps` lead each element to its block's range.
    """
    data, scales, zero_points = results
    run = tl.program_id(0).to(tl.int64 if HUGE else tl.int32) * RUNS + tl.arange(0, RUNS)[:, None]
    row, first = run // tl.cdiv(length, run_length), run % tl.cdiv(length, run_length) * run_length
    lane, live = tl.arange(0, WIDTH)[None, :], tl.where(run < runs, tl.minimum(run_length, length - first), 0)
    place = row * length + first + lane
    values = widen(tl.load(x + place, lane < live, 0))
    if len(ranges):
        block, own = locate(tl.where(lane < live, place, 0), None, 0, steps, -1)[1], run * WIDTH + lane
        low, high = tl.load(ranges[0] + block), tl.load(ranges[1] + block)
        _, divisor, centre = _quantizer(low, high, x.dtype.element_ty, LOWEST, HIGHEST, CENTRE, LARGEST)
        low, high = tl.load(ranges[0] + own, own < blocks, 0), tl.load(ranges[1] + own, own < blocks, 0)
        scale, _divisor, zero_point = _quantizer(low, high, x.dtype.element_ty, LOWEST, HIGHEST, CENTRE, LARGEST)
    else:
        finite = tl.where(values != values, float("inf"), values)
        own, low, high = run, tl.min(finite, 1, keep_dims=True), tl.max(finite, 1, keep_dims=True)
        scale, divisor, zero_point = _quantizer(low, high, x.dtype.element_ty, LOWEST, HIGHEST, CENTRE, LARGEST)
        centre = zero_point
    tl.store(scales + own, scale, own < blocks)
    tl.store(zero_points + own, zero_point, own < blocks)
    if MANTISSA:
        codes = _float8(_steps(values, divisor, HIGHEST * 1.0), MANTISSA)
    else:
        codes = tl.minimum(tl.maximum(_whole_steps(values, divisor) + centre, LOWEST), HIGHEST)
    fields = tl.where(lane < live, codes & (1 << 8 // PACKING) - 1, 0) << lane % PACKING * (8 // PACKING)
    byte = tl.arange(0, WIDTH // PACKING)[None, :]
    target = data.to(tl.pointer_type(tl.uint8)) + (row * tl.cdiv(length, PACKING) + first // PACKING + byte)
    tl.store(target, tl.sum(tl.reshape(fields, (RUNS, WIDTH // PACKING, PACKING)), 2), byte * PACKING < live)


_start = Launcher(_quantize_runs)


def quantize(
    x: torch.Tensor, results: tuple[torch.Tensor, ...], run_length: int, ranges: Any, axes: list[Axis], **format: Any
) -> None:
    """Fills the data, scales and zero points. `ranges` is empty, or each block's minimum and maximum, by `axes`."""
    length, width = x.shape[-1], max(power_of_two(run_length), 4)
    runs, at_once = x.numel() // length * ceil_div(length, run_length), max(_TILE // width, 1)
    operands = (x, results, ranges, tiling.steps(axes)[0], runs, results[1].numel(), length, run_length)
    _start(
        ceil_div(runs, at_once), *operands, RUNS=at_once, WIDTH=width, HUGE=runs * width >= tiling.INT32_REACH, **format
    )
