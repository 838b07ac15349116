"""The Triton back end: the kernels' launches, with their candidate configs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotune import Bucket, Launcher

from ...._core.backends import tuned_by
from ...._core.dtypes import INTEGER_OF_SIZE
from ...._core.gpu import quantized as kernels
from ...._core.steps import Run, after, inlined, step
from ...formats import Format, stored_shape
from ...index_map import Axis, IndexMap, to_axes
from ..portable import plan_empty, plan_index  # noqa: F401
from ..source import Scales, Source, plan_bytes
from . import quantize  # noqa: F401


def _limit(index_map: IndexMap) -> int:
    """The size of the dimension that an index points into."""
    return 0 if index_map.indexed_dim is None else index_map.source[index_map.indexed_dim]


def _as_integers(source: Source) -> Tensor:
    """Not every GPU has the float8 types, and a kernel that only moves bits is compiled once for each width."""
    dtype = INTEGER_OF_SIZE[source.dtype.itemsize]
    return source.tensor if source.dtype == dtype else step(Tensor.view, source.tensor, dtype)  # type: ignore[arg-type]


def _prepare_copy(config: Any, variant: Any) -> Launcher:
    start, block = kernels.copy.prepare(config, variant)
    dtype = variant.dtype
    stored = INTEGER_OF_SIZE[dtype.itemsize] if variant.format is None else dtype

    def launch(run: Run, source: Tensor, scales: Any, index: Tensor | None, shape: Any, sizes: Any) -> Tensor:
        _, positions, fan_out, _ = sizes
        programs = -(-positions // block) * -(-fan_out[2] // config.copies)
        result = run(Tensor.new_empty, source, shape, dtype=dtype)
        target = result if stored == dtype else run(Tensor.view, result, stored)
        return after(run, run(start, programs, target, source, scales, index, *sizes), result)

    return inlined(launch)


def _prepare_packed_copy(config: Any, variant: Any) -> Launcher:
    start = kernels.packed.prepare(config, variant)

    def launch(run: Run, source: Tensor, index: Tensor | None, shape: Any, sizes: Any) -> Tensor:
        result = run(Tensor.new_empty, source, shape)
        return after(run, run(start, -(-sizes[0] // config.block), result, source, index, *sizes), result)

    return inlined(launch)


def _prepare_packed_cat(config: Any, packing: int, is_huge: bool) -> Launcher:
    start = kernels.cat.prepare(config, packing, is_huge)

    def launch(run: Run, first: Tensor, shape: Any, launches: Sequence[tuple[Any, ...]]) -> Tensor:
        result = run(Tensor.new_empty, first, shape)
        writes = tuple(run(start, -(-sizes[0] // config.block), result, *sizes) for sizes in launches)
        return after(run, writes, result)

    return inlined(launch)


def plan_copy(source: Source, index_map: IndexMap, index: Tensor | None, bucket: Bucket | None) -> Tensor:
    axes = to_axes(index_map, source.strides, source.dtype.itemsize)
    variant, sizes = kernels.copy.tile_bytes(axes, _limit(index_map), source.address, source.dtype)
    launch = _COPY.bind(bucket, variant) if bucket else _prepare_copy(_COPIES[0], variant)
    return step(launch, _as_integers(source), (), index, index_map.result, sizes)


def plan_packed_copy(
    source: Source, index_map: IndexMap, index: Tensor | None, packing: int, bucket: Bucket | None
) -> Tensor:
    source, strides = source.in_codes(packing)
    axes = to_axes(index_map, strides)
    variant, sizes = kernels.packed.tile(axes, _limit(index_map), index_map.result, packing, index_map.skipped)
    launch = _PACKED_COPY.bind(bucket, variant) if bucket else _prepare_packed_copy(_PACKINGS[0], variant)
    return step(launch, source.tensor, index, stored_shape(index_map.result, packing), sizes)


def plan_packed_cat(parts: Sequence[Source], lengths: Sequence[int], packing: int, bucket: Bucket) -> Tensor:
    sources, strides = zip(*(part.as_rows() for part in parts), strict=True)
    tensors = [source.tensor for source in sources]
    is_huge, launches = kernels.cat.tile(tensors, strides, lengths, parts[0].rows, packing)
    shape = stored_shape((*parts[0].shape[:-1], sum(lengths)), packing)
    return step(_PACKED_CAT.bind(bucket, packing, is_huge), tensors[0], shape, launches)


def _by_matrices(axes: list[Axis], matrix: int) -> list[Axis]:
    """A cache that is just full is one contiguous run. Cut into its heads, it takes the kernel of all other lengths."""
    run, *outer = axes
    if outer or run.is_indexed or not run.scale_stride or run.size <= matrix or matrix % run.block:
        return axes
    heads = Axis(run.size // matrix, matrix * run.stride, scale_stride=matrix // run.block * run.scale_stride)
    return [run._replace(size=matrix), heads]


def plan_dequantize(
    codes: Source,
    scales: Scales,
    format: Format,
    index_map: IndexMap,
    index: Tensor | None,
    dtype: torch.dtype,
    bucket: Bucket,
) -> Tensor:
    codes, strides = codes.in_codes(format.packing)
    axes = to_axes(index_map, strides, block_shape=scales.block_shape)
    axes = _by_matrices(axes, math.prod(index_map.result[-2:]))
    variant, sizes = kernels.copy.tile_values(axes, _limit(index_map), codes.address, dtype, format.name, format.bits)
    parts = [part for part in (scales.scale, scales.zero_point) if part is not None]
    operands = tuple(plan_bytes(part.contiguous(), part.dtype) for part in parts)
    return step(_DEQUANTIZE.bind(bucket, variant), _as_integers(codes), operands, index, index_map.result, sizes)


_COPIES = (
    kernels.tiling.Config(vectors=2, copies=8, num_warps=4),
    kernels.tiling.Config(vectors=4, copies=8, num_warps=4),
    kernels.tiling.Config(vectors=1, copies=8, num_warps=4),
    kernels.tiling.Config(vectors=2, copies=8, num_warps=8),
    kernels.tiling.Config(vectors=4, copies=2, num_warps=8),
    kernels.tiling.Config(vectors=1, copies=32, num_warps=2),
)
_PACKINGS = (
    kernels.tiling.PackedConfig(block=4096, num_warps=4),  # Too many bytes a thread for the cat.
    kernels.tiling.PackedConfig(block=2048, num_warps=4),
    kernels.tiling.PackedConfig(block=512, num_warps=4),
    kernels.tiling.PackedConfig(block=1024, num_warps=8),
    kernels.tiling.PackedConfig(block=256, num_warps=2),
)

_tuned = tuned_by("triton", kernels)
_COPY = _tuned("quantized_copy", _prepare_copy, _COPIES)
_PACKED_COPY = _tuned("quantized_copy_packed", _prepare_packed_copy, _PACKINGS)
_PACKED_CAT = _tuned("quantized_cat_packed", _prepare_packed_cat, _PACKINGS[1:])
_DEQUANTIZE = _tuned("dequantize", _prepare_copy, _COPIES)
