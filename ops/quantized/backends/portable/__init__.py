"""The quantized ops in plain torch, for any device."""

from collections.abc import Sequence
from typing import Any

import torch

from ...._core.dtypes import as_integers, wide
from ...._core.plans import unplanned
from ...formats import Format
from ...index_map import Move
from ...parts import Scales
from . import quantize  # noqa: F401
from .codes import by_element, pack, unpack


def copy(data: torch.Tensor, move: Move, index: torch.Tensor | None) -> torch.Tensor:
    source = as_integers(data)
    for _, dim, _, indexed in move.loops:
        if indexed and index is not None:
            return source.index_select(dim, index).contiguous().view(data.dtype)
    loops, result = [loop for loop in move.loops if loop[0] != 1], source.new_empty(move.result)
    sizes, strides = [loop[0] for loop in loops], [step and step * source.stride(dim) for _, dim, step, _ in loops]
    result.view(sizes).copy_(source.as_strided(sizes, strides))
    return result.view(data.dtype)


def copy_packed(data: torch.Tensor, move: Move, index: torch.Tensor | None, packing: int) -> torch.Tensor:
    return pack(copy(unpack(data, packing, move.source[-1]), move, index), packing)


def cat(parts: Sequence[torch.Tensor], dim: int, shape: tuple[int, ...], empty: Any = None) -> torch.Tensor:
    result = empty(shape, parts[0].dtype) if empty else parts[0].new_empty(shape)
    torch.cat([as_integers(part) for part in parts], dim, out=as_integers(result))
    return result


def cat_packed(
    first: torch.Tensor, parts: Sequence[torch.Tensor], lengths: Sequence[int], packing: int
) -> torch.Tensor:
    rows = [unpack(part, packing, length) for part, length in zip(parts, lengths, strict=True)]
    return pack(torch.cat(rows, -1), packing)


def dequantize(
    data: torch.Tensor, scales: Scales, format: Format, move: Move, index: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    return copy(values_of(data, scales, format, move.source).to(dtype), move, index)


def values_of(data: torch.Tensor, scales: Scales, format: Format, shape: Sequence[int]) -> torch.Tensor:
    """In the dtype that they are computed in."""
    (scale, zero_point, block_shape), dtype = scales, wide(scales[0].dtype)
    centred = (unpack(data, format.packing, shape[-1], format.dtype) if format.packing > 1 else data).to(dtype)
    if zero_point is not None:
        centred = centred - by_element(zero_point, shape, block_shape).to(dtype)
    return centred * by_element(scale, shape, block_shape).to(dtype)


bind_copy, bind_copy_packed = unplanned(copy), unplanned(copy_packed)
bind_cat_packed, bind_dequantize = unplanned(cat_packed), unplanned(dequantize)
