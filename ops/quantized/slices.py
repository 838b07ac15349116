"""Slices of quantized tensors. Each is a view throughout or a copy throughout, so that a write never reaches codes
without their scales. It is read-only unless a write to it would change its own elements of the source and no others."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks as _checks
from .._core.sharding import replicated_like
from .._torch_private.symbolic import holds
from . import blocks, checks, coding, copy
from .formats import FORMATS, WHOLE, block_count
from .parts import Parts, Scales


class Slice(NamedTuple):
    parts: Parts
    read_only: bool = False  # In a trace it stays symbolic, so that only a write ties the trace to it.


def narrow(source: Slice, dim: int, start: int, length: int) -> Slice:
    """Of a range that lies inside the dimension."""
    parts, read_only = source
    data, padding, format, scales = parts
    packing, block = FORMATS[format].packing, scales.block_shape[dim]
    unit = packing if dim == data.ndim - 1 else 1
    if unit > 1:
        padding = -length % unit
    if holds(start % unit == 0) and (block == WHOLE or holds(start % block == 0)):
        if block != 1:
            size = parts.shape[dim]
            is_cut = length != size if block == WHOLE else (length % block != 0) & (start + length != size)
            read_only = read_only | is_cut
        if block != WHOLE:
            scales = scales.map(lambda part: part.narrow(dim, start // block, block_count(length, block)))
        data = data.narrow(dim, start // unit, block_count(length, unit))
        return Slice(Parts(data, padding, format, scales), read_only)
    index = torch.arange(start, start + length, device=data.device)
    data = copy.index_select(data, packing, parts.padding, dim, index)
    if block == WHOLE:
        return Slice(Parts(data, padding, format, scales.map(torch.clone)), read_only=True)
    finer = blocks.common_divisor(block, start)
    owners = replicated_like(index[::finer] // block, scales.scale)
    scales = scales.map(lambda part: copy.index_select(part, 1, 0, dim, owners))
    return Slice(Parts(data, padding, format, scales.with_block(dim, finer)), read_only=True)


def _drop(op: str, source: Slice, dim: int) -> Slice:
    """Without a dimension of size 1. If that was the packed one, the next is packed in its place."""
    data, padding, format, scales = source.parts
    known, block_shape = FORMATS[format], scales.block_shape[:dim] + scales.block_shape[dim + 1 :]
    scales = scales.map(lambda part: part.select(dim, 0))
    if known.packing == 1 or dim < data.ndim - 1:
        scales = Scales(*scales[:2], block_shape)
        return Slice(Parts(data.select(dim, 0), padding, format, scales), source.read_only)
    checks.packable(op, dim, known.packing)
    codes = coding.unpack(data, known.packing, padding, known.dtype).select(dim, 0)
    scales = Scales(*scales.map(torch.clone)[:2], block_shape)
    data = coding.pack(codes, known.packing, format)
    return Slice(Parts(data, -codes.size(-1) % known.packing, format, scales), read_only=True)


def start_of(op: str, dim: int, size: int, start: Any, length: int) -> int:
    """`start` as `Tensor.narrow` counts it."""
    if holds(start < -size) or holds(start > size):
        raise IndexError(f"{op}: start is {start}, expected {-size} to {size} for dimension {dim}")
    start = start + size if holds(start < 0) else start
    if holds(length < 0) or holds(start + length > size):
        raise RuntimeError(f"{op}: {length} elements from {start} do not fit dimension {dim}, which has {size}")
    return start


def _bound(op: str, bound: Any, size: int, default: int) -> int:
    if bound is None:
        return default
    bound = _checks.integer(op, "each bound of a slice", bound)
    return max(bound + size, 0) if bound < 0 else min(bound, size)


def subscript(op: str, source: Slice, key: Any) -> Slice:
    keys: Sequence[Any] = key if isinstance(key, tuple) else (key,)
    # Under Dynamo, `each is ...` would tie the trace to the bounds of a slice.
    gaps = [place for place, each in enumerate(keys) if isinstance(each, EllipsisType)]
    ndim = source.parts.data.ndim
    if len(gaps) > 1 or len(keys) - len(gaps) > ndim:
        raise IndexError(f"{op}: got {len(keys)} indices, expected at most {ndim} and one `...`")
    if gaps:
        keys = (*keys[: gaps[0]], *[slice(None)] * (ndim + 1 - len(keys)), *keys[gaps[0] + 1 :])
    dim = 0
    for given, (size, each) in enumerate(zip(source.parts.shape, keys, strict=False)):
        if isinstance(each, slice):
            if each.step is not None and each.step != 1:
                raise RuntimeError(f"{op}: a slice has step {each.step}, expected 1; see quantized_index_select")
            if each.start is not None or each.stop is not None:
                start, stop = _bound(op, each.start, size, 0), _bound(op, each.stop, size, size)
                source = narrow(source, dim, start, max(stop - start, 0))
            dim += 1
        elif isinstance(each, Tensor):
            raise TypeError(
                f"{op}: each index must be an int, a slice or `...`, got Tensor; see quantized_index_select"
            )
        elif -size <= (index := _checks.integer(op, "each index that is no slice or `...`", each)) < size:
            source = _drop(op, narrow(source, dim, index + size if index < 0 else index, 1), dim)
        else:
            raise IndexError(f"{op}: index {index} is out of range for dimension {given}, which has size {size}")
    return source
