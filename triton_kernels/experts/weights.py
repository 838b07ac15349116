"""Loads tiles of a weight. It holds floats or codes as `[experts, lines, length]`, and each line is contiguous."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import VECTOR_BYTES
from ..quantized.dequantize import decode, widen_scale
from .rows import alignment, convert

_LEAST_PATCH = 8  # Codes. With fewer, the scales' addresses take as many registers as those of narrow accesses.


class Coding(NamedTuple):
    """What a kernel is compiled for. A *patch* is a part of a tile that lies in one block, or outside the weight.

    Attributes:
        expert_block: How many experts share a scale, or 0 for all. The next two are the same for lines and along them.
    """

    format: str
    bits: int
    expert_block: int
    line_block: int
    length_block: int
    patch_lines: int
    patch_length: int


@triton.jit
def _unpack(fields: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Each code in the low bits of an int32. It stays in the thread that loaded its byte."""
    if BITS == 4:
        fields = tl.interleave(fields, fields >> 4)
    elif BITS == 2:
        fields = tl.interleave(tl.interleave(fields, fields >> 4), tl.interleave(fields >> 2, fields >> 6))
    return fields


@triton.jit
def scale_offset(index: tl.tensor, stride: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return (index // BLOCK).to(tl.int64) * stride if BLOCK else index * 0


@triton.jit
def _by_patch(values: tl.tensor, DTYPE: tl.constexpr, CODING: tl.constexpr) -> tl.tensor:
    """A scale or a zero point for each code, from one for each patch."""
    DOWN: tl.constexpr = values.shape[0]
    ALONG: tl.constexpr = values.shape[1]
    values = tl.broadcast_to(
        convert(values, DTYPE)[:, None, :, None], [DOWN, CODING.patch_lines, ALONG, CODING.patch_length]
    )
    return tl.reshape(values, [DOWN * CODING.patch_lines, ALONG * CODING.patch_length])


@triton.jit
def load_tile(
    weight: tl.tuple,
    coordinates: tl.tuple,
    sizes: tl.tuple,
    LINES: tl.constexpr,
    SPAN: tl.constexpr,
    DTYPE: tl.constexpr,
    CODING: tl.constexpr,
) -> tl.tensor:
    """`[LINES, SPAN]` values as `DTYPE`, with zeros beyond the weight's edges. They are those of `dequantize`.

    `coordinates` are an expert, and the tile's number down the lines and along them. `sizes` counts lines and values.
    """
    data_ptr, scales, line_stride, stored_length, scale_strides = weight
    expert, down, along = coordinates
    lines, length = sizes
    STORED: tl.constexpr = SPAN if CODING is None else SPAN * min(CODING.bits, 8) // 8
    line = down * LINES + tl.arange(0, LINES)
    stored = along * STORED + tl.arange(0, STORED)
    pointers = data_ptr + line[:, None] * line_stride + stored[None, :]
    tile = tl.load(pointers, mask=(line < lines)[:, None] & (stored < stored_length)[None, :], other=0)
    if CODING is not None:
        WIDE: tl.constexpr = tl.float64 if scales[0].dtype.element_ty == tl.float64 else tl.float32
        FORMAT: tl.constexpr = CODING.format  # Triton 3.6 cannot pass a field that is a string.
        tile = decode(_unpack(tile.to(tl.int32), CODING.bits), FORMAT, CODING.bits).to(WIDE)
        top = down * LINES + tl.arange(0, LINES // CODING.patch_lines) * CODING.patch_lines
        left = along * SPAN + tl.arange(0, SPAN // CODING.patch_length) * CODING.patch_length
        offsets = scale_offset(expert, scale_strides[0], CODING.expert_block)
        offsets += scale_offset(top, scale_strides[1], CODING.line_block)[:, None]
        offsets += scale_offset(left, scale_strides[2], CODING.length_block)[None, :]
        mask = (top < lines)[:, None] & (left < length)[None, :]
        if len(scales) > 1:
            tile -= _by_patch(tl.load(scales[1] + offsets, mask=mask, other=0), WIDE, CODING)
        tile *= _by_patch(widen_scale(tl.load(scales[0] + offsets, mask=mask, other=0)), WIDE, CODING)
    if tl.float64 == DTYPE and data_ptr.dtype.element_ty != DTYPE:
        # Triton lays out the operands of `dot` for their narrowest load, and cannot compile that for float64. It does
        # not look behind a sum.
        tile = tl.sum(tl.join(tile, tl.zeros_like(tile)), 2)
    return convert(tile, DTYPE)


class Layout(NamedTuple):
    """All that a launcher knows of a weight before it is given its tensors.

    Attributes:
        shape: The experts, the lines, and the values in a line.
        k_major: Whether the lines run along K, or else along N.
        dtype: Of the data. Codes are integers, packed along the lines.
        strides: Of the data, between experts and between lines.
        starts_aligned: Whether the data starts on 16 bytes, which is all that Triton learns of a pointer.
        blocks: How many elements share a scale along each dimension, at most all.
        scale_strides: Of the scales, and of any zero points.
        scale_bytes: Of a block's scale and zero point.
    """

    shape: tuple[int, ...]
    k_major: bool
    dtype: torch.dtype
    strides: tuple[int, ...]
    starts_aligned: bool
    format: str | None = None
    bits: int = 8
    blocks: tuple[int, ...] = ()
    scale_strides: tuple[int, ...] = ()
    scale_bytes: int = 0

    @property
    def stored_length(self) -> int:
        """Of a line, in elements of the data."""
        return -(-self.shape[2] * min(self.bits, 8) // 8)

    @property
    def vector(self) -> int:
        """How many elements of the data one access can take."""
        return alignment(self.dtype, *self.strides, self.stored_length) if self.starts_aligned else 1

    @property
    def is_vectorized(self) -> bool:
        return self.vector * self.dtype.itemsize == VECTOR_BYTES and (not self.format or self._patch >= _LEAST_PATCH)

    @property
    def loaded_bytes(self) -> int:
        """For an element, with its fraction of the scales."""
        return self.dtype.itemsize + self.scale_bytes // self._patch

    @property
    def _patch(self) -> int:
        coding = self.coding(_LEAST_PATCH, _LEAST_PATCH)
        return 1 if coding is None else coding.patch_lines * coding.patch_length

    def coding(self, lines: int, span: int) -> Coding | None:
        """For tiles of `[lines, span]`."""
        if self.format is None:
            return None
        blocks = [0 if block >= size else block for block, size in zip(self.blocks, self.shape, strict=True)]
        patch_lines = math.gcd(blocks[1], self.shape[1], lines)
        patch_length = math.gcd(blocks[2], self.shape[2], span)
        return Coding(self.format, self.bits, blocks[0], blocks[1], blocks[2], patch_lines, patch_length)
