"""Quantization in plain torch, for any device, and what the kernels' plans share. The kernels give the same bits."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._core.dtypes import E8M0, as_integers, wide
from ...._core.steps import step, untracked
from ...._torch_private.tensors import assert_on_device
from ...formats import WHOLE, Scheme, block_count, padding_of, scale_shape, stored_shape
from .codes import codes_of, pack, unpack


class Write(NamedTuple):
    """A checked call of `quantize_into` that is not empty."""

    parts: tuple[Tensor, ...]  # The data, the scales and any zero points.
    shape: tuple[int, ...]  # Of the codes.
    x: Tensor
    scheme: Scheme
    dim: int
    start: Any  # An int that is not negative, or else a tensor that is yet to be checked.
    is_start_on_device: bool

    @property
    def is_rowwise(self) -> bool:
        """Whether it writes entire rows, each with its own scales and adjacent elements, as the kernels need."""
        has_own_zero_points = len(self.parts) < 3 or self.parts[2].dtype == self.scheme.format.zero_point_dtype
        if not (self.dim < self.x.ndim - 1 < 4 and set(self.scheme.block_shape[:-1]) == {1} and has_own_zero_points):
            return False
        return all(part.is_contiguous() or part.stride(-1) == 1 for part in self.parts)


def plan_dense_rows(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """`x` with rows of adjacent elements, and its strides."""
    if x.stride(-1) == 1:
        return x, x.stride()
    return x.contiguous(), tuple(math.prod(x.shape[dim + 1 :]) for dim in range(x.ndim))


def plan_empty_parts(x: Tensor, scheme: Scheme) -> tuple[Tensor, ...]:
    """The data, scales and zero points that quantizing `x` fills."""
    blocks = scale_shape(x.shape, scheme.block_shape)
    return (
        step(Tensor.new_empty, x, stored_shape(x.shape, scheme.format.packing), dtype=scheme.format.stored_dtype),
        step(Tensor.new_empty, x, blocks, dtype=scheme.scale_dtype),
        step(Tensor.new_empty, x, blocks, dtype=scheme.format.zero_point_dtype),
    )


def _plan_blocks(x: Tensor, shape: Sequence[int], block_shape: Sequence[int]) -> Tensor:
    """`x` as `[blocks, block, blocks, block, ...]`, padded with zeros, which every block's range holds anyway."""
    blocked: list[int] = []
    padding: list[int] = []
    for size, block in zip(shape, block_shape, strict=True):
        count = block_count(size, block)
        length = max(size if block == WHOLE else min(block, size), 1)
        blocked += count, length
        padding = [0, count * length - size, *padding]
    return step(Tensor.reshape, step(F.pad, x, padding) if any(padding) else x, blocked)


def _plan_extremes(blocks: Tensor, ndim: int) -> tuple[Tensor, Tensor]:
    within = tuple(range(1, 2 * ndim, 2))
    return step(Tensor.amin, blocks, within, keepdim=True), step(Tensor.amax, blocks, within, keepdim=True)


def plan_ranges(x: Tensor, shape: Sequence[int], block_shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The minimum and the maximum of each block, for a kernel whose blocks span rows."""
    return _plan_extremes(_plan_blocks(x, shape, block_shape), len(shape))


def plan_quantize(x: Tensor, scheme: Scheme) -> tuple[Tensor, ...]:
    """The data, scales and zero points. Those of a symmetric signed format are zeros."""
    widened = x if wide(x.dtype) == x.dtype else step(Tensor.to, x, wide(x.dtype))
    blocks = _plan_blocks(widened, x.shape, scheme.block_shape)
    quantize = untracked(functools.partial(_quantize, scheme, x.dtype, scheme.largest(x.dtype)))
    return step(quantize, blocks, *_plan_extremes(blocks, x.ndim), x.shape)


def _quantize(
    scheme: Scheme, dtype: torch.dtype, limit: float, blocks: Tensor, low: Tensor, high: Tensor, shape: Sequence[int]
) -> tuple[Tensor, ...]:
    """`limit` is the largest value that a code may stand for, so that it stays finite in `dtype`."""
    format, _, symmetric, scale_dtype = scheme
    lowest = format.lowest
    highest = format.highest
    low = low.clamp(max=0)
    high = high.clamp(min=0)
    # A tensor, because a GPU divides by a number through its reciprocal, which rounds twice.
    steps = torch.full_like(high, highest - (format.centre if symmetric else lowest))
    if symmetric:
        scale = torch.maximum(low.abs(), high.abs()) / steps
    else:
        scale = torch.where((high - low).isinf(), high / steps - low / steps, (high - low).abs() / steps)
    if format.bits == 32:  # So many steps take the scale of normal floats to where it has few bits, or none.
        is_subnormal = (scale < torch.finfo(scale.dtype).smallest_normal) & (high > low)
        scale = torch.where(is_subnormal, scale.nextafter(steps), scale)
    scale = torch.where(scale.isfinite(), scale, torch.nan)
    if scale_dtype.itemsize < scale.itemsize:
        scale = _round_up(scale, scale_dtype)

    if symmetric:
        zero_point = torch.full_like(scale, format.centre, dtype=format.zero_point_dtype)
    else:
        zero_point = (lowest - _round_steps(low, scale, format.bits)).clamp_(lowest, highest).to(format.dtype)
        middle = zero_point.to(scale.dtype)
        steps = torch.maximum(middle - lowest, highest - middle)
    # The code furthest from the zero point may stand for more than any value, but none in use must overflow.
    if scale_dtype == E8M0:
        bound = limit - scale * (0 if format.mantissa else 0.5)
        blocks = blocks.clamp(-bound, bound)
    else:
        shrunk = (steps.new_full((), limit) / steps).to(scale_dtype).to(scale.dtype)
        scale = torch.where((steps * scale).to(dtype).isinf(), shrunk, scale)

    if format.mantissa:
        codes = (blocks / torch.where(scale == 0, 1, scale)).nan_to_num_(0)
    else:
        codes = _round_steps(blocks, scale, format.bits).add_(zero_point)
    counts = blocks.shape[::2]
    padded_shape = tuple(map(int.__mul__, counts, blocks.shape[1::2]))
    codes = codes_of(codes.clamp_(lowest, highest), format).reshape(padded_shape)[tuple(map(slice, shape))]
    data = pack(codes, format.packing) if format.bits < 8 else codes.contiguous()
    return data, scale.reshape(counts).to(scale_dtype).contiguous(), zero_point.reshape(counts).contiguous()


def _round_steps(distance: Tensor, scale: Tensor, bits: int) -> Tensor:
    rounded = (distance / torch.where(scale == 0, 1, scale)).nan_to_num_(0).round_()
    return rounded.long() if bits == 32 else rounded  # float32 cannot count to the ends of int32.


def _round_up(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The next value that `dtype` holds, or NaN if there is none. A smaller scale would clip the extremes."""
    most = torch.finfo(dtype).max
    if dtype == E8M0:
        scale = torch.where(scale > most, torch.nan, scale.clamp(min=torch.finfo(dtype).smallest_normal))
        mantissa = scale.frexp().mantissa
        return torch.where(mantissa == 0.5, scale, scale / mantissa)
    nearest = torch.where(scale > most, torch.nan, scale).to(dtype)
    return torch.where(nearest < scale, nearest.nextafter(nearest.new_full((), most)), nearest).to(scale.dtype)


def plan_write(write: Write) -> None:
    return plan_copy(write, plan_quantize(write.x, write.scheme))


def plan_copy(write: Write, new: tuple[Tensor, ...]) -> None:
    """Copies the `new` parts, which are those of `write.x`, over their range."""
    parts, shape, x, scheme, dim, start, is_start_on_device = write
    size = shape[dim]
    length = x.size(dim)
    packing = scheme.format.packing
    block = size if scheme.block_shape[dim] == WHOLE else scheme.block_shape[dim]
    if is_start_on_device:
        start = step(_asserted_start, start, size, block, length)
    if packing > 1 and dim == len(shape) - 1:
        codes = step(_merge_packed, parts[0], new[0], packing, start, length)
        return step(untracked(_overwrite), parts, (codes, new[1], new[2]), dim, 0, start, block)
    codes = new[0]
    padding = padding_of(shape, packing)
    if padding:
        codes = step(_keep_padding, parts[0], codes, dim, start, 8 - padding * scheme.format.bits)
    return step(untracked(_overwrite), parts, (codes, new[1], new[2]), dim, start, start, block)


def _asserted_start(start: Tensor, size: int, block: int, length: int) -> Tensor:
    start = torch.where(start < 0, start.long() + size, start)
    is_aligned = (start % block == 0) & ((start + length == size) | (length % block == 0))
    fits = (start >= 0) & (start <= size - length) & is_aligned
    assert_on_device(fits, "quantize_into: the range must fit q, and cut no block")
    return start


def _merge_packed(data: Tensor, new: Tensor, packing: int, start: int | Tensor, length: int) -> Tensor:
    """All of `data`, with new codes in a range of each row. That may share its first and last byte with other codes."""
    codes = unpack(data, packing, data.size(-1) * packing)
    positions = start + torch.arange(length, device=data.device)
    return pack(codes.index_copy_(-1, positions, unpack(new, packing, length)), packing)


def _keep_padding(data: Tensor, new: Tensor, dim: int, start: int | Tensor, used_bits: int) -> Tensor:
    """`new`, with the old bits beyond each row's last code. In a view they hold other codes."""
    last_bytes = data[..., -1].index_select(dim, start + torch.arange(new.size(dim), device=data.device))
    new[..., -1] |= last_bytes >> used_bits << used_bits
    return new


def _overwrite(
    parts: Sequence[Tensor], new: Sequence[Tensor], dim: int, data_start: Any, start: Any, block: int
) -> None:
    targets = (*map(as_integers, parts[:2]), *parts[2:])
    sources = (*map(as_integers, new[:2]), *new[2:])
    firsts = (data_start, start // block, start // block)
    for target, source, first in zip(targets, sources, firsts, strict=False):
        if isinstance(first, int):
            target.narrow(dim, first, source.size(dim)).copy_(source)
        else:
            positions = first + torch.arange(source.size(dim), device=target.device)
            target.index_copy_(dim, positions, source.to(target.dtype))
