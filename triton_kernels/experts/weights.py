"""Loads tiles of a weight, which holds floats or codes in contiguous lines."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import VECTOR_BYTES
from ..quantized.dequantize import decode
from .rows import alignment, convert

_LEAST_GRAIN = 8  # Codes. With fewer, the scales' addresses take as many registers as those of narrow accesses.


class Coding(NamedTuple):
    """What a kernel is compiled for. A *grain* is a patch of a tile that lies in one block, or outside the weight.

    Attributes:
        branch_block: How many branches share a scale, or 0 for all. The next two are the same for lines and along them.
    """

    format: str
    bits: int
    branch_block: int
    line_block: int
    length_block: int
    grain_lines: int
    grain_length: int


@triton.jit
def _unpack(fields: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Each code in the low bits of an int32. It stays in the thread that loaded its byte."""
    if BITS == 4:
        fields = tl.interleave(fields, fields >> 4)
    elif BITS == 2:
        fields = tl.interleave(tl.interleave(fields, fields >> 4), tl.interleave(fields >> 2, fields >> 6))
    return fields


@triton.jit
def _to_block(position: tl.tensor, stride: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return (position // BLOCK).to(tl.int64) * stride if BLOCK else position * 0


@triton.jit
def _load_grains(
    values_ptr: tl.tensor, places: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr, CODING: tl.constexpr
) -> tl.tensor:
    """A scale or a zero point for each code, from one load for each grain."""
    values = convert(tl.load(values_ptr + places, mask=mask, other=0), DTYPE)[:, None, :, None]
    DOWN: tl.constexpr = places.shape[0]
    ALONG: tl.constexpr = places.shape[1]
    values = tl.broadcast_to(values, [DOWN, CODING.grain_lines, ALONG, CODING.grain_length])
    return tl.reshape(values, [DOWN * CODING.grain_lines, ALONG * CODING.grain_length])


@triton.jit
def load_lines(
    weight: tl.tuple,
    corner: tl.tuple,
    sizes: tl.tuple,
    LINES: tl.constexpr,
    SPAN: tl.constexpr,
    DTYPE: tl.constexpr,
    CODING: tl.constexpr,
) -> tl.tensor:
    """`[LINES, SPAN]` values as `DTYPE`, with zeros beyond the weight's edges. They are those of `dequantize`.

    `corner` is a branch, and the tile's number down the lines and along them. `sizes` counts lines and values.
    """
    data_ptr, scales, line_stride, stored_length, scale_strides = weight
    branch, down, along = corner
    lines, length = sizes
    STORED: tl.constexpr = SPAN if CODING is None else SPAN * min(CODING.bits, 8) // 8
    line, stored = down * LINES + tl.arange(0, LINES), along * STORED + tl.arange(0, STORED)
    pointers = data_ptr + line[:, None] * line_stride + stored[None, :]
    tile = tl.load(pointers, mask=(line < lines)[:, None] & (stored < stored_length)[None, :], other=0)
    if CODING is not None:
        WIDE: tl.constexpr = tl.float64 if scales[0].dtype.element_ty == tl.float64 else tl.float32
        FORMAT: tl.constexpr = CODING.format  # Triton 3.6 cannot pass a field that is a string.
        tile = decode(_unpack(tile.to(tl.int32), CODING.bits), FORMAT, CODING.bits).to(WIDE)
        top = down * LINES + tl.arange(0, LINES // CODING.grain_lines) * CODING.grain_lines
        left = along * SPAN + tl.arange(0, SPAN // CODING.grain_length) * CODING.grain_length
        places = _to_block(branch, scale_strides[0], CODING.branch_block)
        places += _to_block(top, scale_strides[1], CODING.line_block)[:, None]
        places += _to_block(left, scale_strides[2], CODING.length_block)[None, :]
        mask = (top < lines)[:, None] & (left < length)[None, :]
        if len(scales) > 1:
            tile -= _load_grains(scales[1], places, mask, WIDE, CODING)
        tile *= _load_grains(scales[0], places, mask, WIDE, CODING)
    if tl.float64 == DTYPE and data_ptr.dtype.element_ty != DTYPE:
        # Triton lays out the operands of `dot` for their narrowest load, and cannot compile that for float64. It does
        # not look behind a sum.
        tile = tl.sum(tl.join(tile, tl.zeros_like(tile)), 2)
    return convert(tile, DTYPE)


class Layout(NamedTuple):
    """All of a weight that a kernel is compiled for. See `Lines`.

    Attributes:
        vector: How many elements of the data one access can take.
        scale_bytes: Of a block's scale and zero point.
    """

    shape: tuple[int, ...]
    are_deep: bool
    dtype: torch.dtype
    vector: int
    scale_bytes: int
    format: str | None
    bits: int
    blocks: tuple[int, ...]

    def has_wide_accesses(self) -> bool:
        return self.vector * self.dtype.itemsize == VECTOR_BYTES and (not self.format or self._grain() >= _LEAST_GRAIN)

    def loaded_bytes(self) -> int:
        """For an element, with its share of the scales."""
        return self.dtype.itemsize + self.scale_bytes // self._grain()

    def _grain(self) -> int:
        coding = self.coding(_LEAST_GRAIN, _LEAST_GRAIN)
        return 1 if coding is None else coding.grain_lines * coding.grain_length

    def coding(self, lines: int, span: int) -> Coding | None:
        """For tiles of `[lines, span]`."""
        if self.format is None:
            return None
        blocks = [0 if block >= size else block for block, size in zip(self.blocks, self.shape, strict=True)]
        grains = math.gcd(blocks[1], self.shape[1], lines), math.gcd(blocks[2], self.shape[2], span)
        return Coding(self.format, self.bits, blocks[0], blocks[1], blocks[2], *grains)


class Lines(NamedTuple):
    """`[branches, lines, length]` floats, or codes with their scales.

    Attributes:
        data: Codes are integers, packed along the lines.
        are_deep: Whether the lines run along the depth of the product, or else along its width.
        scales: The scales and any zero points, with the same strides.
        blocks: How many elements share a scale along each dimension, at most all.
    """

    data: torch.Tensor
    shape: Sequence[int]
    are_deep: bool
    scales: tuple[torch.Tensor, ...] = ()
    format: str | None = None
    bits: int = 8
    blocks: tuple[int, ...] = ()

    def laid_out(self) -> tuple[torch.Tensor, Layout]:
        """The data with contiguous lines. Of a pointer, Triton only learns whether it is a multiple of 16 bytes."""
        data, shape, are_deep, scales, format, bits, blocks = self
        if data.stride(2) != 1:
            data = data.clone(memory_format=torch.contiguous_format)
        vector = 1 if data.data_ptr() % VECTOR_BYTES else alignment(data.dtype, *data.stride()[:2], data.shape[2])
        scale_bytes = sum(part.itemsize for part in scales)
        return data, Layout(tuple(shape), are_deep, data.dtype, vector, scale_bytes, format, bits, blocks)
