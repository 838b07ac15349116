"""The back end in plain torch, for any device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autotune import Bucket
from autotune.gpus import on_host

from ...._core.dtypes import as_integers
from ...._core.steps import in_order, step, untracked
from ... import checks
from ...formats import Format
from ...index_map import IndexMap, to_axes
from ..source import Scales, Source
from . import quantize  # noqa: F401
from .codes import pack, unpack, values_of


def plan_empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return step(Tensor.new_empty, like, shape, dtype=dtype)


def plan_index(op: str, index: Tensor, dim: int, size: int) -> Tensor:
    """Off the host, reading the index would wait for the device. There the kernel that follows it asserts its range."""
    if not on_host(index):
        return index.contiguous()
    return in_order(step(checks.index_values, op, index, dim, size), index.contiguous())


def _select(data: Tensor, dim: int, index: Tensor, shape: tuple[int, ...]) -> Tensor:
    result = data.new_empty(shape)
    torch.index_select(as_integers(data), dim, index, out=as_integers(result))
    return result


def _copy(data: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
    result = data.new_empty(shape)
    as_integers(result).view(sizes).copy_(as_integers(data).as_strided(sizes, strides))
    return result


def plan_copy(source: Source, index_map: IndexMap, index: Tensor | None, bucket: Bucket | None) -> Tensor:
    if index is not None and index_map.indexed_dim is not None:
        return step(_select, source.view(), index_map.indexed_dim, index, index_map.result)
    sizes, strides, *_ = zip(*reversed(to_axes(index_map, source.strides)), strict=True)
    return step(_copy, source.tensor, sizes, strides, index_map.result)


def plan_packed_copy(
    source: Source, index_map: IndexMap, index: Tensor | None, packing: int, bucket: Bucket | None
) -> Tensor:
    *leading, length = index_map.source
    stop = index_map.skipped + length
    codes = Source.fresh(step(unpack, source.view(), packing, stop), torch.uint8, source.device, (*leading, stop))
    moved = plan_copy(codes.narrow(len(leading), index_map.skipped, length), index_map, index, None)
    return step(untracked(pack), moved, packing)


def plan_packed_cat(parts: Sequence[Source], lengths: Sequence[int], packing: int, bucket: Bucket) -> Tensor:
    rows = [step(unpack, part.tensor, packing, length) for part, length in zip(parts, lengths, strict=True)]
    return step(untracked(pack), step(torch.cat, rows, -1), packing)


def _values(data: Tensor, scales: Scales, format: Format, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return values_of(data, *scales, format, shape).to(dtype).contiguous()


def plan_dequantize(
    codes: Source,
    scales: Scales,
    format: Format,
    index_map: IndexMap,
    index: Tensor | None,
    dtype: torch.dtype,
    bucket: Bucket,
) -> Tensor:
    values = step(_values, codes.tensor, scales, format, index_map.source, dtype)
    return plan_copy(Source.fresh(values, dtype, codes.device, index_map.source), index_map, index, None)
