"""The plans of the Triton kernel that quantizes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune import size_bucket

from ...._core.gpu import quantized as kernels
from ...._core.steps import in_order, step
from ... import index_map
from ...formats import Scheme, scale_shape, stored_shape
from ..portable import quantize as portable
from ..source import plan_bytes

_RUN_WITH_RANGES = 1024


class _Ranges(NamedTuple):
    """Of blocks that span rows."""

    extremes: tuple[Tensor, ...]  # Each block's minimum and maximum.
    axes: Any  # They lead from an element to its block.
    blocks: int


def _supports(x: Tensor, scheme: Scheme) -> bool:
    return scheme.format.bits <= 8 and torch.float64 not in (x.dtype, scheme.scale_dtype)


def _finds_ranges(x: Tensor, scheme: Scheme) -> bool:
    """Whether the kernel itself finds the ranges of such blocks along a row."""
    run = scheme.run(x.size(-1))
    starts_on_bytes = run == x.size(-1) or run % scheme.format.packing == 0
    return starts_on_bytes and run <= kernels.quantize.MAX_RUN


def _plan_launch(
    write: portable.Write,
    rows: Tensor,
    shape: tuple[int, ...],
    strides: Sequence[Sequence[int]],
    run: int,
    *,
    reach: int,
    keeps_padding: bool = False,
    ranges: _Ranges | None = None,
) -> Any:
    """`rows` has `shape`, and `strides` are its own and those of the parts, whose offsets stay below `reach`."""
    parts, target_shape, x, scheme, dim, start, is_start_on_device = write
    format = scheme.format
    length = shape[-1]
    runs = math.prod(shape[:-1]) * ((length + run - 1) // run)
    padded_run = max(size_bucket(run), 4)
    launch, runs_per_program = kernels.quantize.prepare(
        padded_run,
        asserts_start=is_start_on_device,
        LOWEST=format.lowest,
        HIGHEST=format.highest,
        CENTRE=format.centre if scheme.symmetric else None,
        LARGEST=scheme.largest(x.dtype),
        MANTISSA=format.mantissa,
        PACKING=format.packing,
        KEEPS_PADDING=keeps_padding,
        HUGE=reach >= kernels.tiling.INT32_REACH or runs * padded_run >= kernels.tiling.INT32_REACH,
    )
    dtypes = (format.stored_dtype, scheme.scale_dtype, format.zero_point_dtype)
    return step(
        launch,
        (runs + runs_per_program - 1) // runs_per_program,
        rows,
        tuple(map(plan_bytes, parts, dtypes)),
        tuple(step(kernels.division.divisor, size) for size in shape[-2:0:-1]),
        tuple((*each[-2::-1], each[dim]) for each in strides),
        () if ranges is None else ranges.extremes,
        () if ranges is None else step(kernels.tiling.steps, ranges.axes)[0],
        runs,
        runs if ranges is None else ranges.blocks,
        length,
        run,
        start,
        target_shape[dim],
        shape[dim],
    )


def plan_write(write: portable.Write) -> None:
    x = write.x
    scheme = write.scheme
    if not (write.is_rowwise and _supports(x, scheme) and _finds_ranges(x, scheme)):
        return portable.plan_copy(write, plan_quantize(x, scheme))
    rows, x_strides = portable.plan_dense_rows(x)
    strides = [x_strides, *(part.stride() for part in write.parts)]
    reach = 0
    for tensor, own_strides in zip((x, *write.parts), strides, strict=True):
        reach += sum(size * stride for size, stride in zip(tensor.shape, own_strides, strict=True))
    keeps_padding = x.size(-1) % scheme.format.packing > 0
    return _plan_launch(write, rows, x.shape, strides, scheme.run(x.size(-1)), reach=reach, keeps_padding=keeps_padding)


def plan_quantize(x: Tensor, scheme: Scheme) -> tuple[Tensor, ...]:
    """One launch where the blocks are runs within rows. For other blocks, torch finds their ranges first."""
    if not (_supports(x, scheme) and x.ndim and x.numel()):
        return portable.plan_quantize(x, scheme)
    rows = x.contiguous()
    length = x.size(-1)
    shape = (math.prod(x.shape[:-1]), length)
    counts = scale_shape(x.shape, scheme.block_shape)
    parts = portable.plan_empty_parts(x, scheme)
    write = portable.Write(parts, shape, x, scheme, dim=0, start=0, is_start_on_device=False)
    strides = [(size, 1) for size in (length, stored_shape(shape, scheme.format.packing)[-1], counts[-1], counts[-1])]
    if _finds_ranges(x, scheme) and counts[:-1] == x.shape[:-1]:
        return in_order(_plan_launch(write, rows, shape, strides, scheme.run(length), reach=x.numel()), parts)
    extremes = tuple(step(Tensor.contiguous, each) for each in portable.plan_ranges(rows, x.shape, scheme.block_shape))
    x_strides = index_map.dense_strides(x.shape)
    axes = index_map.to_axes(index_map.identity(x.shape), x_strides, 1, scheme.block_shape)
    ranges = _Ranges(extremes, axes, math.prod(counts))
    run = min(length, _RUN_WITH_RANGES)
    return in_order(_plan_launch(write, rows, shape, strides, run, reach=x.numel(), ranges=ranges), parts)
