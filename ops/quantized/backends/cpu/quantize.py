"""Rounds floats to codes of up to 8 bits, with the bits that plain torch gives.

Rows are cut into runs that start on a byte. A run is read from memory once: for its range, and again from the cache for
its codes. The format is an argument at run time, so one compilation serves them all.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._cpu import simd, threads
from ...._cpu.jit import inline, kernel
from ...._cpu.simd import LANES
from ...._cpu.threads import Team, parallel
from ...formats import Scheme, empty_parts, largest
from ..portable import quantize as portable
from ..portable.codes import by_element
from .bytes import bytes_at, write_lanes

_LONGEST_RUN = 1 << 14
_LEAST_RUN = 4  # Below this, plain torch is quicker than a vector for each run.
_WHOLE_NUMBERS = 1.5 * 2**23  # A float32 sum with this has no fraction, and is rounded to even.


@inline
def _clamp(values: Any, lowest: float, highest: float) -> Any:
    values = simd.where(values < lowest, lowest, values)
    return simd.where(values > highest, highest, values)


@inline
def _steps(distance: Any, divisor: Any, most: float) -> Any:
    steps = distance / divisor
    return _clamp(simd.where(steps == steps, steps, 0), -most, most)


@inline
def _whole_steps(distance: Any, divisor: Any) -> Any:
    return _steps(distance, divisor, 1024.0) + _WHOLE_NUMBERS - _WHOLE_NUMBERS


@inline
def _range(values: Any, count: int) -> Any:
    """The least and the greatest of the values and 0, in every lane. A NaN counts as infinity."""
    low = high = simd.cast(0, values)
    for done in range(0, count, LANES):
        some = simd.load(values + done, count - done)
        if count - done < LANES:
            some = simd.where(simd.lane_numbers(LANES) < count - done, some, 0)
        some = simd.where(some < np.inf, some, np.inf)
        low, high = simd.minimum(low, some), simd.maximum(high, some)
    return 0 - simd.greatest(0 - low), simd.greatest(high)


@inline
def _quantizer(low: Any, high: Any, x: Any, scales: Any, codes: Any, limits: Any) -> Any:
    """The scale and the zero point for a range. The pointers give the dtypes that must hold the results."""
    (lowest, highest, centre, symmetric, _, _), (largest, largest_scale, spacing, least_scale) = codes, limits
    steps, zero_point = simd.cast(highest - (centre if symmetric else lowest), high), simd.cast(centre, high)
    width = simd.maximum(0 - low, high) if symmetric else high - low
    exact = width / steps
    if not simd.lane(width, 0) < np.inf:
        exact = width if symmetric else high / steps - low / steps
    scale = simd.rounded(simd.where(exact > largest_scale, np.nan, exact), scales)
    if simd.lane(scale, 0) < simd.lane(exact, 0):  # Most of a step, which rounds to a whole one.
        scale = simd.rounded(scale + simd.maximum(scale * (0.75 * spacing), simd.cast(least_scale, scale)), scales)
    if not symmetric:
        zero_point = _clamp(lowest - _whole_steps(low, simd.where(scale == 0, 1, scale)), lowest, highest)
        steps = simd.maximum(zero_point - lowest, highest - zero_point)
    if simd.lane(simd.rounded(simd.cast(steps * scale, high), x), 0) == np.inf:
        scale = simd.rounded(largest / steps, scales)
    return simd.cast(scale, high), zero_point


@inline
def _float8(values: Any, mantissa: int) -> Any:
    """The bits of the nearest float8 to values in its range."""
    bias, dropped, bits = (1 << 6 - mantissa) - 1, 23 - mantissa, simd.to_bits(values) & 0x7FFFFFFF
    normal = ((bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped) - (127 - bias << mantissa)
    subnormal = simd.to_bits(simd.from_bits(bits) + (1 << 24 - bias - mantissa))
    return simd.where(bits < 128 - bias << 23, subnormal, normal) & 0x7F | simd.to_bits(values) >> 24 & 0x80


@inline
def _encode(target: Any, values: Any, count: int, scale: Any, zero_point: Any, codes: Any) -> None:
    (lowest, highest, _, _, mantissa, bits), divisor = codes, simd.where(scale == 0, 1, scale)
    for done in range(0, count, LANES):
        some = simd.load(values + done, count - done)
        if mantissa:
            fields = _float8(_steps(some, divisor, highest), mantissa)
        else:
            fields = simd.cast(_clamp(_whole_steps(some, divisor) + zero_point, lowest, highest), np.int32(0))
        write_lanes(target + (done * bits >> 3), fields, bits, count - done)


@inline
def _offset(place: Any, strides: Any) -> int:
    return place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2]


@parallel
@inline
def _quantize_share(first: int, last: int, memory: Any, sizes: Any, ranges: Any, codes: Any, limits: Any) -> None:
    (x, x_strides), (data, data_strides), (scales, scale_strides), (zero_points, zero_point_strides) = memory
    (_, middle, inner, length, run, block), (has_ranges, lows, highs, owners) = sizes, ranges
    runs = (length + run - 1) // run
    for row in range(first // runs, (last + runs - 1) // runs):
        place = (row // inner // middle, row // inner % middle, row % inner)
        for number in range(max(first - row * runs, 0), min(last - row * runs, runs)):
            values, count = x + (_offset(place, x_strides) + number * run), min(run, length - number * run)
            if has_ranges:
                own = own_zero_point = owners[row] + number * run // block
                low, high = simd.cast(lows[own], lows), simd.cast(highs[own], highs)
            else:
                own, own_zero_point = (
                    _offset(place, scale_strides) + number,
                    _offset(place, zero_point_strides) + number,
                )
                low, high = _range(values, count)
            scale, zero_point = _quantizer(low, high, x, scales, codes, limits)
            scales[own] = simd.lane(scale, 0)
            if zero_points:
                bytes_at(zero_points)[own_zero_point] = np.int32(simd.lane(zero_point, 0))
            target = bytes_at(data + _offset(place, data_strides) + (number * run * codes[5] >> 3))
            _encode(target, values, count, scale, zero_point, codes)


@kernel
def _quantize(team: Team, memory: Any, start: int, sizes: Any, ranges: Any, codes: Any, limits: Any) -> None:
    """`memory` has the floats, codes, scales and zero points, each with three strides that lead to its rows.

    Codes and zero points are addresses, the latter 0 if there are none, and the scales begin at `start`.
    """
    outer, middle, inner, length, run, _ = sizes
    moved = (memory[0], memory[1], (memory[2][0] + start, memory[2][1]), memory[3])
    _quantize_share(team, outer * middle * inner * ((length + run - 1) // run), (moved, sizes, ranges, codes, limits))


_NO_RANGES = (
    False,
    *[torch.empty(0, dtype=dtype, device="cpu") for dtype in (torch.float32, torch.float32, torch.int64)],
)


@functools.cache
def _constants(dtype: torch.dtype, format: Any, symmetric: bool, scale_dtype: torch.dtype) -> tuple[Any, Any]:
    floats = torch.finfo(scale_dtype if scale_dtype.itemsize < 4 else torch.float32)
    codes = (format.lowest, format.highest, format.centre, int(symmetric), format.mantissa, format.bits)
    return codes, (largest(dtype, scale_dtype), floats.max, floats.eps, floats.smallest_normal * floats.eps)


def _launch(
    parts: Sequence[Tensor], x: Tensor, scheme: Scheme, dim: int, start: int, run: int, ranges: Any = _NO_RANGES
) -> None:
    """For tensors of two to four dimensions, whose rows are adjacent elements."""
    fill, block = (0,) * (4 - x.ndim), scheme.run(x.size(-1))
    strides = [fill + part.stride()[:-1] for part in (x, *parts)]
    data, first, zero_points = (start * each[dim + len(fill)] for each in (strides[1], strides[2], strides[-1]))
    zero_points = zero_points + parts[2].data_ptr() if len(parts) > 2 else 0
    memory = tuple(
        zip((x, parts[0].data_ptr() + data, parts[1], zero_points), (*strides[:3], strides[-1]), strict=True)
    )
    sizes = (*(1,) * len(fill), *x.shape, run, block)
    constants = _constants(x.dtype, scheme.format, scheme.symmetric, scheme.scale_dtype)
    _quantize[x.dtype, scheme.scale_dtype](threads.team(16 * x.numel()), memory, first, sizes, ranges, *constants)


def rounds_rows(x: Tensor, scheme: Scheme) -> bool:
    """Whether the kernel takes this dtype and format, and such blocks along a row."""
    run = scheme.run(x.size(-1))
    is_on_bytes = run == x.size(-1) or (run >= _LEAST_RUN and run % scheme.format.packing == 0)
    return is_on_bytes and scheme.format.bits <= 8 and torch.float64 not in (x.dtype, scheme.scale_dtype)


def write(parts: Sequence[Tensor], x: Tensor, scheme: Scheme, dim: int, start: int) -> None:
    _launch(parts, x if x.stride(-1) == 1 else x.contiguous(), scheme, dim, start, scheme.run(x.size(-1)))


def quantize(x: Tensor, scheme: Scheme) -> tuple[Tensor, ...]:
    """One pass where the blocks are runs within rows. For other blocks, torch finds their ranges first."""
    if not (x.ndim and x.numel() and rounds_rows(x, scheme)):
        return portable.quantize(x, scheme)
    results, length, run, ranges = empty_parts(x, scheme), x.size(-1), scheme.run(x.size(-1)), _NO_RANGES
    counts = results[1].shape
    if length % scheme.format.packing:
        results[0][..., -1] = 0  # The kernel keeps what lies beyond a row's last code.
    if counts[:-1] != x.shape[:-1] or run == length > _LONGEST_RUN:
        low, high = (part.float().contiguous() for part in portable.ranges(portable.by_block(x, scheme.block_shape)))
        firsts = torch.arange(0, math.prod(counts), counts[-1], device="cpu").view(counts[:-1])
        owners = by_element(firsts, x.shape[:-1], scheme.block_shape[:-1]).expand(x.shape[:-1]).contiguous()
        ranges = (True, low.clamp_(max=0), high.clamp_(min=0), owners)
        run = min(run, _LONGEST_RUN) if run == length else run
    _launch(
        [part.view(-1, part.size(-1)) for part in results], x.contiguous().view(-1, length), scheme, 0, 0, run, ranges
    )
    return results
