"""The CPU back end: the kernels' launchers, with their candidate configs."""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune import Bucket, size_bucket

from ...._core.backends import tuned_by
from ...._core.dtypes import wide
from ...._core.steps import in_order, step
from ...._cpu import memory, threads
from ...._torch_private.tensors import contiguous_strides
from ....routing.backends.cpu import are_in_range
from ... import checks
from ...formats import Format, stored_shape
from ...index_map import IndexMap, dense_strides, elements, to_axes
from ..source import Scales, Source
from . import copy, dequantize, packed, quantize  # noqa: F401
from .formats import DECODERS
from .loop_nest import levels

_NEVER = 1 << 62
_NO_PLANES = array("q")

Shape = tuple[int, ...]


class Config(NamedTuple):
    byte_cost: int = 4  # In quarters of a plain copy's. The higher, the sooner another thread joins.
    stream_bytes: int = memory.STREAM_BYTES  # Results from this size on are written with non-temporal stores.
    reuse_bytes: int = 1 << 22  # Values are copied, and not decoded again, while they are no further back than this.


def plan_empty(like: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    new = memory.allocation_for(size_bucket(elements(shape)) * dtype.itemsize)
    return step(new, shape, contiguous_strides(shape), dtype)


def _check_index(op: str, index: Tensor, team: int, count: int, dim: int, size: int) -> None:
    if not are_in_range[torch.int64](team, index, count, 0, size):
        checks.index_values(op, index, dim, size)  # It finds the entry to name in the error.


def plan_index(op: str, index: Tensor, dim: int, size: int) -> Tensor:
    plain = index.contiguous() if index.dtype == torch.int64 else step(Tensor.long, index.contiguous())
    team = threads.team(4 * size_bucket(index.numel()))
    return in_order(step(_check_index, op, plain, team, index.numel(), dim, size), plain)


# Copies of whole elements


def _prepare_copy(config: Config, dtype: torch.dtype, most_bytes: int) -> Callable[..., Tensor]:
    new = memory.allocation_for(most_bytes)
    team = threads.team_for(most_bytes * config.byte_cost // 4)
    byte_cost, stream_bytes, _ = config

    def launch(
        data: Tensor,
        index: Tensor | None,
        shape: Shape,
        strides: Shape,
        total: int,
        span: int,
        planes: Shape,
        inner: Any,
    ) -> Tensor:
        result = new(shape, strides, dtype)
        table = array("q", planes) if planes else _NO_PLANES
        copy.copy[None](
            team(total * byte_cost // 4),
            total,
            result.data_ptr(),
            data.data_ptr(),
            span,
            total >= stream_bytes and memory.is_paged_in(result),
            table.buffer_info()[0],
            0 if index is None else index.data_ptr(),
            inner,
        )
        return result

    return launch


def plan_copy(source: Source, index_map: IndexMap, index: Tensor | None, bucket: Bucket | None) -> Tensor:
    count = elements(index_map.result)
    total = count * source.dtype.itemsize
    facts = (source.dtype, size_bucket(count) * source.dtype.itemsize)
    launch = _COPY.bind(bucket, *facts) if bucket else _prepare_copy(_COPIES[0], *facts)
    nest = levels(to_axes(index_map, source.strides, source.dtype.itemsize), strided_runs=False)
    shape = index_map.result
    return step(launch, source.tensor, index, shape, dense_strides(shape), total, source.span, nest.planes, nest.inner)


# Copies of sub-byte codes


@functools.cache
def _repeat_table(bits: int, copies: int) -> Tensor:
    """For each byte, the word that holds each of its codes `copies` times."""
    positions = torch.arange(8 // bits * copies, device="cpu")
    codes = torch.arange(256, device="cpu")[:, None] >> (positions // copies * bits) & ((1 << bits) - 1)
    return (codes << (positions * bits)).sum(1)


def _prepare_packed_copy(config: Config, repeat_table: Tensor, most_bytes: int) -> Callable[..., Tensor]:
    new = memory.allocation_for(most_bytes)
    team = threads.team_for(most_bytes * config.byte_cost // 4)

    def launch(
        data: Tensor, index: Tensor | None, shape: Shape, strides: Shape, sizes: Shape, planes: Shape, inner: Any
    ) -> Tensor:
        result = new(shape, strides, torch.uint8)
        total = result.numel()
        table = array("q", planes)
        addresses = (table.buffer_info()[0], 0 if index is None else index.data_ptr())
        packed.copy[None](
            team(total * config.byte_cost // 4), total, result, data, repeat_table, sizes, *addresses, inner
        )
        return result

    return launch


def plan_packed_copy(
    source: Source, index_map: IndexMap, index: Tensor | None, packing: int, bucket: Bucket | None
) -> Tensor:
    source, strides = source.in_codes(packing)
    nest = levels(to_axes(index_map, strides), strided_runs=False)
    shape = stored_shape(index_map.result, packing)
    bits = 8 // packing
    facts = (_repeat_table(bits, int(min(nest.copies, packed.MOST_TABLE_COPIES))), size_bucket(elements(shape)))
    launch = _PACKED_COPY.bind(bucket, *facts) if bucket else _prepare_packed_copy(_PACKINGS[0], *facts)
    sizes = (index_map.result[-1], bits, source.span, index_map.skipped)
    return step(launch, source.tensor, index, shape, dense_strides(shape), sizes, nest.planes, nest.inner)


def _prepare_packed_cat(config: Config, most_bytes: int) -> Callable[..., Tensor]:
    new = memory.allocation_for(most_bytes)
    team = threads.team_for(most_bytes * config.byte_cost // 4)

    def launch(first: Tensor, parts: Sequence[Tensor], sizes: Shape, shape: Shape, strides: Shape, rows: int) -> Tensor:
        result = new(shape, strides, torch.uint8)
        table = array("q", (*map(Tensor.data_ptr, parts), *sizes))
        cost = result.numel() * config.byte_cost // 4
        packed.cat[None](team(cost), result, rows, shape[-1], table.buffer_info()[0], len(parts))
        return result

    return launch


def plan_packed_cat(parts: Sequence[Source], lengths: Sequence[int], packing: int, bucket: Bucket) -> Tensor:
    tensors = []
    sizes: list[int] = []
    for part, length in zip(parts, lengths, strict=True):
        rows, stride = part.as_rows()
        tensors.append(rows.tensor)
        sizes += [rows.span, stride, length * (8 // packing)]
    shape = stored_shape((*parts[0].shape[:-1], sum(lengths)), packing)
    launch = _PACKED_CAT.bind(bucket, bucket.sizes["bytes"])
    return step(launch, tensors[0], tensors, tuple(sizes), shape, dense_strides(shape), parts[0].rows)


# Dequantization


def _prepare_dequantize(
    config: Config, format: Format, scale_dtype: torch.dtype, dtype: torch.dtype, most_bytes: int
) -> Callable[..., Tensor]:
    new = memory.allocation_for(most_bytes)
    team = threads.team_for(most_bytes * config.byte_cost // 4)
    decoder = DECODERS[format.name]
    variant = (dtype, scale_dtype, format.name)
    itemsize = dtype.itemsize
    byte_cost, stream_bytes, reuse_bytes = config

    def launch(
        data: Tensor,
        index: Tensor | None,
        scales: Any,
        shape: Shape,
        strides: Shape,
        span: int,
        planes: Shape,
        inner: Any,
    ) -> Tensor:
        result = new(shape, strides, dtype)
        total = result.numel()
        table = array("q", planes) if planes else _NO_PLANES
        dequantize.dequantize[variant](
            team(total * itemsize * byte_cost // 4),
            total,
            result,
            (decoder, data.data_ptr(), span),
            scales,
            (itemsize, reuse_bytes, total * itemsize >= stream_bytes and memory.is_paged_in(result)),
            table.buffer_info()[0],
            0 if index is None else index.data_ptr(),
            inner,
        )
        return result

    return launch


def plan_dequantize(
    codes: Source,
    scales: Scales,
    format: Format,
    index_map: IndexMap,
    index: Tensor | None,
    dtype: torch.dtype,
    bucket: Bucket,
) -> Tensor:
    scale_dtype = wide(scales.scale.dtype)

    def converted(part: Tensor) -> Tensor:
        """Converting these few numbers here leaves two dtypes of them to compile for, in place of forty pairs."""
        conversion = Tensor.float if scale_dtype == torch.float32 else Tensor.double
        return part.contiguous() if part.dtype == scale_dtype else step(conversion, part.contiguous())

    scale = converted(scales.scale)
    operands = (scale, scale, False) if scales.zero_point is None else (scale, converted(scales.zero_point), True)
    codes, strides = codes.in_codes(format.packing)
    nest = levels(to_axes(index_map, strides, block_shape=scales.block_shape), strided_runs=True)
    launch = _DEQUANTIZE.bind(bucket, format, scale_dtype, dtype, bucket.sizes["bytes"])
    shape = index_map.result
    return step(launch, codes.tensor, index, operands, shape, dense_strides(shape), codes.span, nest.planes, nest.inner)


_COPIES = (Config(), Config(byte_cost=1), Config(byte_cost=16), Config(stream_bytes=0), Config(stream_bytes=_NEVER))
_PACKINGS = (Config(byte_cost=16), Config(), Config(byte_cost=64))

_tuned = tuned_by("llvmlite", copy)
_COPY = _tuned("quantized_copy", _prepare_copy, _COPIES)
_PACKED_COPY = _tuned("quantized_copy_packed", _prepare_packed_copy, _PACKINGS)
_PACKED_CAT = _tuned("quantized_cat_packed", _prepare_packed_cat, _PACKINGS)
_DEQUANTIZE = _tuned("dequantize", _prepare_dequantize, _COPIES)
