"""Quantization in plain torch, for any device. The kernels give the same bits."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...._core.dtypes import as_integers, wide
from ...._torch_private.tensors import assert_on_device
from ...formats import WHOLE, Scheme, block_count, largest, padding_of
from .codes import pack, unpack


def _rounded_up(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The next value that `dtype` holds, or NaN if there is none. A smaller scale would clip the extremes."""
    if dtype.itemsize >= scale.itemsize:
        return scale
    near = torch.where(scale > torch.finfo(dtype).max, torch.nan, scale).to(dtype)
    return torch.where(near < scale, near.nextafter(near.new_full((), torch.finfo(dtype).max)), near).to(scale.dtype)


def quantize(x: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, ...]:
    """The data, scales and zero points. Those of a symmetric signed format are zeros."""
    format, block_shape, symmetric, scale_dtype = scheme
    values = by_block(x.to(wide(x.dtype)), block_shape)
    (low, high), centre, is_float = ranges(values), format.centre, format.dtype.is_floating_point
    low, high = low.clamp(max=0), high.clamp(min=0)
    # A tensor, because a GPU divides by a number through its reciprocal, which rounds twice.
    steps = torch.full_like(high, format.highest - (centre if symmetric else format.lowest))
    if symmetric:
        scale = torch.maximum(low.abs(), high.abs()) / steps
    else:
        scale = torch.where((high - low).isinf(), high / steps - low / steps, (high - low).abs() / steps)
    if format.bits == 32:  # So many steps take the scale of normal floats to where it has few bits, or none.
        is_subnormal = (scale < torch.finfo(scale.dtype).smallest_normal) & (high > low)
        scale = torch.where(is_subnormal, scale.nextafter(steps), scale)
    scale = _rounded_up(torch.where(scale.isfinite(), scale, torch.nan), scale_dtype)

    def divisor() -> torch.Tensor:
        return torch.where(scale == 0, 1, scale)

    def whole_steps(distance: torch.Tensor) -> torch.Tensor:
        rounded = (distance / divisor()).nan_to_num_(0).round_()
        return rounded.long() if format.bits == 32 else rounded  # float32 cannot count to the ends of int32.

    if symmetric:
        zero_point = torch.full_like(scale, centre, dtype=format.zero_point_dtype)
    else:
        zero_point = (format.lowest - whole_steps(low)).clamp_(format.lowest, format.highest).to(format.dtype)
        middle = zero_point.to(scale.dtype)
        steps = torch.maximum(middle - format.lowest, format.highest - middle)
    # The code furthest from the zero point may stand for a little more than any value, but must not overflow.
    shrunk = (steps.new_full((), largest(x.dtype, scale_dtype)) / steps).to(scale_dtype).to(scale.dtype)
    scale = torch.where((steps * scale).to(x.dtype).isinf(), shrunk, scale)
    codes = (values / divisor()).nan_to_num_(0) if is_float else whole_steps(values).add_(zero_point)
    codes = codes.clamp_(format.lowest, format.highest).to(format.dtype)
    counts, blocks = values.shape[::2], values.shape[1::2]
    codes = codes.reshape([count * block for count, block in zip(counts, blocks, strict=True)])
    codes = codes[tuple(map(slice, x.shape))]
    data = pack(codes, format.packing) if format.packing > 1 else codes.contiguous()
    return data, scale.reshape(counts).to(scale_dtype).contiguous(), zero_point.reshape(counts).contiguous()


def put(
    parts: Sequence[torch.Tensor],
    shape: Sequence[int],
    new: Sequence[torch.Tensor],
    length: int,
    scheme: Scheme,
    dim: int,
    start: int | torch.Tensor,
) -> None:
    """Copies the parts of `length` slices over those from `start` on. A tensor `start` is yet to be checked."""
    size, packing = shape[dim], scheme.format.packing if dim == len(shape) - 1 else 1
    block = size if scheme.block_shape[dim] == WHOLE else scheme.block_shape[dim]
    if isinstance(start, torch.Tensor):
        start = torch.where(start < 0, start.long() + size, start)
        is_whole = (start % block == 0) & ((start + length == size) | (length % block == 0))
        fits = (start >= 0) & (start <= size - length) & is_whole
        assert_on_device(fits, "quantize_into: the range must fit q, and cut no block")

    def overwrite(part: torch.Tensor, values: torch.Tensor, first: Any) -> torch.Tensor:
        if isinstance(first, int):
            part.narrow(dim, first, values.size(dim)).copy_(values)
            return part
        return part.index_copy_(dim, first + torch.arange(values.size(dim), device=part.device), values.to(part.dtype))

    if packing == 1:
        if padding := padding_of(shape, scheme.format.packing):  # A view shares its rows' last bytes with other codes.
            ends = parts[0][..., -1].index_select(dim, start + torch.arange(length, device=parts[0].device))
            used_bits = 8 - padding * scheme.format.bits
            new[0][..., -1] |= ends >> used_bits << used_bits
        overwrite(as_integers(parts[0]), as_integers(new[0]), start)
    else:  # The range may share its first and its last byte with other codes.
        codes = unpack(parts[0], packing, parts[0].size(-1) * packing)
        parts[0].copy_(pack(overwrite(codes, unpack(new[0], packing, length), start), packing))
    for part, values in zip(parts[1:], new[1:], strict=False):
        overwrite(part, values, start // block)


def by_block(x: torch.Tensor, block_shape: Sequence[int]) -> torch.Tensor:
    """`x` as `[blocks, block, blocks, block, ...]`, filled up with zeros, which every block's range holds anyway."""
    shape: list[int] = []
    padding: list[int] = []
    for size, block in zip(x.shape, block_shape, strict=True):
        count, length = block_count(size, block), max(size if block == WHOLE else min(block, size), 1)
        shape += count, length
        padding = [0, count * length - size, *padding]
    return (F.pad(x, padding) if any(padding) else x).reshape(shape)


def ranges(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    within = tuple(range(1, blocks.ndim, 2))
    return blocks.amin(within, keepdim=True), blocks.amax(within, keepdim=True)
