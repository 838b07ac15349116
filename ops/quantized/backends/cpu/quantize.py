"""Rounds floats to codes of up to 8 bits, with the bits that plain torch gives.

Rows are cut into runs that start on a byte, and a thread owns a range of runs. A run is read from memory once: for its
minimum and maximum, and again from L1 or L2 for its codes. The format is a run-time argument, so one compilation serves
them all.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._core.dtypes import E8M0
from ...._core.steps import in_order, step
from ...._cpu import simd, threads
from ...._cpu.jit import inline, kernel
from ...._cpu.simd import LANES
from ...._cpu.threads import Team, parallel
from ...formats import Scheme, scale_shape, stored_shape
from ..portable import quantize as portable
from ..portable.codes import by_element
from .bytes import bytes_at, write_lanes

_MAX_RUN = 1 << 14
_MIN_RUN = 4  # Below this, plain torch is quicker than a SIMD vector for each run.
ROUNDER = 1.5 * 2**23  # A float32 sum with this has no fraction, and is rounded to even.
_MOST_STEPS = 1024.0  # More than any code has, and few enough for `ROUNDER`.
_COST = 16  # Of an element, in the bytes of a plain copy.


class _Codes(NamedTuple):
    lowest: int
    highest: int
    centre: int
    symmetric: int
    mantissa: int  # Its bits in a float code, and 0 for integers.
    bits: int


class _Limits(NamedTuple):
    largest_value: float
    largest_scale: float
    scale_epsilon: float
    smallest_scale: float
    clamps_codes: int  # Instead of shrinking the scale: see `Scheme.largest`.


@inline
def clamp(values: Any, lowest: Any, highest: Any) -> Any:
    values = simd.where(values < lowest, lowest, values)
    return simd.where(values > highest, highest, values)


@inline
def _steps(distance: Any, divisor: Any, limit: Any) -> Any:
    steps = distance / divisor
    return clamp(simd.where(steps == steps, steps, 0), 0 - limit, limit)


@inline
def _round_steps(distance: Any, divisor: Any, limit: Any) -> Any:
    return _steps(distance, divisor, limit) + ROUNDER - ROUNDER


@inline
def _range(values: Any, count: int) -> Any:
    """The minimum and the maximum of the values and 0, in every lane. A NaN counts as infinity."""
    low = simd.cast(0, values)
    high = low
    for index in range(0, count, LANES):
        vector = simd.load(values + index, count - index)
        if count - index < LANES:
            vector = simd.where(simd.lane_numbers(LANES) < count - index, vector, 0)
        vector = simd.where(vector < np.inf, vector, np.inf)
        low = simd.minimum(low, vector)
        high = simd.maximum(high, vector)
    return 0 - simd.greatest(0 - low), simd.greatest(high)


@inline
def _scale_and_zero_point(low: Any, high: Any, x: Any, scales: Any, codes: Any, limits: Any) -> Any:
    """For a block's range. The pointers `x` and `scales` give the dtypes that must hold the results."""
    steps = simd.cast(codes.highest - (codes.centre if codes.symmetric else codes.lowest), high)
    zero_point = simd.cast(codes.centre, high)
    span = simd.maximum(0 - low, high) if codes.symmetric else high - low
    exact = span / steps
    if not simd.lane(span, 0) < np.inf:
        exact = span if codes.symmetric else high / steps - low / steps
    scale = simd.rounded(simd.where(exact > limits.largest_scale, np.nan, exact), scales)
    if simd.lane(scale, 0) < simd.lane(exact, 0):  # Adds most of an ulp, which rounds to one.
        increment = simd.maximum(scale * (0.75 * limits.scale_epsilon), simd.cast(limits.smallest_scale, scale))
        scale = simd.rounded(scale + increment, scales)
    if not codes.symmetric:
        below_zero = _round_steps(low, simd.where(scale == 0, 1, scale), _MOST_STEPS)
        zero_point = clamp(codes.lowest - below_zero, codes.lowest, codes.highest)
        steps = simd.maximum(zero_point - codes.lowest, codes.highest - zero_point)
    if not limits.clamps_codes and simd.lane(simd.rounded(simd.cast(steps * scale, high), x), 0) == np.inf:
        scale = simd.rounded(limits.largest_value / steps, scales)
    return simd.cast(scale, high), zero_point


@inline
def float8_bits(values: Any, mantissa: int) -> Any:
    """The bits of the nearest float8 or float4 to values in its range."""
    width = 4 if mantissa == 1 else 8
    sign = 1 << width - 1
    bias = (1 << width - 2 - mantissa) - 1
    dropped = 23 - mantissa
    bits = simd.to_bits(values) & 0x7FFFFFFF
    normal = ((bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped) - (127 - bias << mantissa)
    subnormal = simd.to_bits(simd.from_bits(bits) + (1 << 24 - bias - mantissa))
    return simd.where(bits < 128 - bias << 23, subnormal, normal) & sign - 1 | simd.to_bits(values) >> 32 - width & sign


@inline
def _encode(target: Any, values: Any, count: int, scale: Any, zero_point: Any, codes: Any, limits: Any) -> None:
    divisor = simd.where(scale == 0, 1, scale)
    limit = simd.cast(float(codes.highest) if codes.mantissa else _MOST_STEPS, scale)
    if limits.clamps_codes:
        limit = simd.minimum((limits.largest_value - scale * (0.0 if codes.mantissa else 0.5)) / divisor, limit)
    for index in range(0, count, LANES):
        vector = simd.load(values + index, count - index)
        if codes.mantissa:
            fields = float8_bits(_steps(vector, divisor, limit), codes.mantissa)
        else:
            rounded = clamp(_round_steps(vector, divisor, limit) + zero_point, codes.lowest, codes.highest)
            fields = simd.cast(rounded, np.int32(0))
        write_lanes(target + (index * codes.bits >> 3), fields, codes.bits, count - index)


@inline
def _offset(index: Any, strides: Any) -> int:
    return index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2] + index[3] * strides[3]


@parallel
@inline
def _quantize_runs(
    first: int, last: int, tensors: Any, start: int, strides: Any, sizes: Any, ranges: Any, codes: Any, limits: Any
) -> None:
    x, data, scales, zero_points = tensors
    x_strides, data_strides, scale_strides, zero_point_strides = strides
    _, middle, inner, length, run, block = sizes
    has_ranges, lows, highs, first_blocks = ranges
    runs = (length + run - 1) // run
    for row in range(first // runs, (last + runs - 1) // runs):
        index = (row // inner // middle, row // inner % middle, row % inner, start)
        for number in range(max(first - row * runs, 0), min(last - row * runs, runs)):
            values = x + (_offset(index, x_strides) + number * run)
            count = min(run, length - number * run)
            if has_ranges:
                scale_offset = first_blocks[row] + number * run // block
                zero_point_offset = scale_offset
                low = simd.cast(lows[scale_offset], lows)
                high = simd.cast(highs[scale_offset], highs)
            else:
                scale_offset = _offset(index, scale_strides) + number
                zero_point_offset = _offset(index, zero_point_strides) + number
                low, high = _range(values, count)
            scale, zero_point = _scale_and_zero_point(low, high, x, scales, codes, limits)
            scales[scale_offset] = simd.lane(scale, 0)
            if zero_points:
                bytes_at(zero_points)[zero_point_offset] = np.int32(simd.lane(zero_point, 0))
            target = bytes_at(data + _offset(index, data_strides) + (number * run * codes.bits >> 3))
            _encode(target, values, count, scale, zero_point, codes, limits)


@kernel
def _quantize(team: Team, tensors: Any, start: int, strides: Any, sizes: Any, ranges: Any, constants: Any) -> None:
    """`tensors` has the floats, codes, scales and zero points. Codes and zero points are addresses, or 0 for none.

    Each has four `strides`: three that lead to its rows, and one for `start`. With `ranges`, blocks span rows.
    """
    outer, middle, inner, length, run, _ = sizes
    codes, limits = constants
    runs = outer * middle * inner * ((length + run - 1) // run)
    _quantize_runs(team, runs, (tensors, start, strides, sizes, ranges, _Codes(*codes), _Limits(*limits)))


_NO_RANGES = (
    False,
    *[torch.empty(0, dtype=dtype, device="cpu") for dtype in (torch.float32, torch.float32, torch.int64)],
)


def _prepare(dtype: torch.dtype, scheme: Scheme) -> Callable[..., None]:
    format = scheme.format
    scales = torch.finfo(scheme.scale_dtype)
    codes = _Codes(format.lowest, format.highest, format.centre, int(scheme.symmetric), format.mantissa, format.bits)
    smallest = scales.smallest_normal * scales.eps
    limits = _Limits(scheme.largest(dtype), scales.max, scales.eps, smallest, int(scheme.scale_dtype == E8M0))
    constants = (tuple(codes), tuple(limits))
    variant = (dtype, scheme.scale_dtype)

    def launch(
        x: Tensor, parts: tuple[Tensor, ...], start: int, strides: Any, sizes: Any, ranges: Any, cost: int
    ) -> None:
        tensors = (x, parts[0].data_ptr(), parts[1], parts[2].data_ptr() if len(parts) > 2 else 0)
        _quantize[variant](threads.team(cost), tensors, start, strides, sizes, ranges, constants)

    return launch


def _has_kernel(x: Tensor, scheme: Scheme) -> bool:
    """For this dtype and format, and such blocks along a row."""
    if scheme.format.bits > 8 or torch.float64 in (x.dtype, scheme.scale_dtype):
        return False
    run = scheme.run(x.size(-1))
    return run == x.size(-1) or (run >= _MIN_RUN and run % scheme.format.packing == 0)


def plan_write(write: portable.Write) -> None:
    parts, _, x, scheme, dim, start, _ = write
    if not (write.is_rowwise and _has_kernel(x, scheme)):
        return portable.plan_copy(write, plan_quantize(x, scheme))
    rows, x_strides = portable.plan_dense_rows(x)
    missing = 4 - x.ndim
    strides = [(*(0,) * missing, *part.stride()[:-1], part.stride(dim)) for part in parts]
    all_strides = ((*(0,) * missing, *x_strides[:-1], 0), strides[0], strides[1], strides[-1])
    run = scheme.run(x.size(-1))
    sizes = (*(1,) * missing, *x.shape, run, run)
    return step(_prepare(x.dtype, scheme), rows, parts, start, all_strides, sizes, _NO_RANGES, _COST * x.numel())


def plan_quantize(x: Tensor, scheme: Scheme) -> tuple[Tensor, ...]:
    """One pass where the blocks are runs within rows. For other blocks, torch finds their ranges first."""
    if not (x.ndim and x.numel() and _has_kernel(x, scheme)):
        return portable.plan_quantize(x, scheme)
    length = x.size(-1)
    block = scheme.run(length)
    counts = scale_shape(x.shape, scheme.block_shape)
    parts = portable.plan_empty_parts(x, scheme)
    cleared = None
    if length % scheme.format.packing:  # The kernel keeps what lies beyond a row's last code.
        cleared = step(Tensor.zero_, step(Tensor.select, parts[0], -1, -1))
    run = block
    ranges: Any = _NO_RANGES
    if counts[:-1] != x.shape[:-1] or block == length > _MAX_RUN:
        extremes = portable.plan_ranges(x, x.shape, scheme.block_shape)
        ranges = step(_ranges, *extremes, x.shape, counts, scheme.block_shape)
        run = min(block, _MAX_RUN) if block == length else block
    row_strides = (length, stored_shape(x.shape, scheme.format.packing)[-1], counts[-1], counts[-1])
    strides = tuple((0, 0, stride, 0) for stride in row_strides)
    sizes = (1, 1, math.prod(x.shape[:-1]), length, run, block)
    launch = step(_prepare(x.dtype, scheme), x.contiguous(), parts, 0, strides, sizes, ranges, _COST * x.numel())
    return in_order(cleared, launch, parts)


def _ranges(
    low: Tensor, high: Tensor, shape: tuple[int, ...], counts: tuple[int, ...], block_shape: tuple[int, ...]
) -> tuple[Any, ...]:
    """As the kernel takes them, with the number of each row's first block."""
    firsts = torch.arange(0, math.prod(counts), counts[-1], device="cpu").view(counts[:-1])
    first_blocks = by_element(firsts, shape[:-1], block_shape[:-1]).expand(shape[:-1]).contiguous()
    return True, low.float().contiguous().clamp_(max=0), high.float().contiguous().clamp_(min=0), first_blocks
