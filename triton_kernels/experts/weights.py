"""Loads tiles of a weight, which holds floats or codes in contiguous lines."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import VECTOR_BYTES
from ..numerics import narrow, widen
from ..quantized.dequantize import decode
from .rows import alignment


@triton.jit
def _of_grains(values_ptr: tl.tensor, places: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    values = tl.load(values_ptr + places, mask=mask, other=0)
    return (widen(values) if values.dtype.is_floating() else values).to(DTYPE)[:, :, None]


@triton.jit
def load_lines(
    weight: tl.tuple,
    branch: tl.tensor,
    line: tl.tensor,
    lines: tl.tensor,
    step: tl.tensor,
    length: tl.tensor,
    SPAN: tl.constexpr,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
    BITS: tl.constexpr,
    BLOCKS: tl.constexpr,
    GRAIN: tl.constexpr,
) -> tl.tensor:
    """Stretch number `step` of `SPAN` values of each line, as `DTYPE`, with zeros beyond the weight's edges.

    Each `GRAIN` neighbouring codes lie in one block, so that a scale is loaded once for them.
    """
    data_ptr, scales, line_stride, stored_length, scale_strides = weight
    PACKING: tl.constexpr = 8 // BITS if BITS < 8 else 1
    stored, is_line = step * (SPAN // PACKING) + tl.arange(0, SPAN // PACKING), (line < lines)[:, None]
    pointers = data_ptr + line[:, None] * line_stride + stored[None, :]
    tile = tl.load(pointers, mask=is_line & (stored < stored_length)[None, :], other=0)
    if FORMAT is not None:
        fields = tile.to(tl.int32)
        if PACKING > 1:
            fields = fields[:, :, None] >> (tl.arange(0, PACKING) * BITS)[None, None, :]
        first = step * SPAN + tl.arange(0, SPAN // GRAIN) * GRAIN
        places = (branch // BLOCKS[0] * scale_strides[0] + (line // BLOCKS[1]).to(tl.int64) * scale_strides[1])[:, None]
        places += (first // BLOCKS[2]).to(tl.int64)[None, :] * scale_strides[2]
        mask = is_line & (first < length)[None, :]
        WIDE: tl.constexpr = tl.float64 if scales[0].dtype.element_ty == tl.float64 else tl.float32
        values = decode(tl.reshape(fields, [line.shape[0], SPAN // GRAIN, GRAIN]), FORMAT, BITS).to(WIDE)
        if len(scales) > 1:
            values -= _of_grains(scales[1], places, mask, WIDE)
        tile = tl.reshape(values * _of_grains(scales[0], places, mask, WIDE), [line.shape[0], SPAN])
        if len(scales) > 1:  # The code 0 may stand for more than `DTYPE` holds.
            tile = tl.where((step * SPAN + tl.arange(0, SPAN) < length)[None, :], tile, 0.0)
    if tile.dtype != DTYPE:
        tile = narrow(widen(tile) if tl.float64 == DTYPE else widen(tile).to(tl.float32), DTYPE)
    return tile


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

    def contiguous(self) -> "Lines":
        """With contiguous lines."""
        is_fit = self.data.stride(2) == 1
        return self if is_fit else self._replace(data=self.data.clone(memory_format=torch.contiguous_format))

    def vector(self) -> int:
        """How many elements of `data` one access can take. Of a pointer, Triton only learns whether it is aligned."""
        data = self.data
        return 1 if data.data_ptr() % VECTOR_BYTES else alignment(data.dtype, *data.stride()[:2], data.shape[2])

    def constants(self, span: int) -> dict[str, Any]:
        """For `load_lines`."""
        grain = span if not self.blocks or self.blocks[2] >= self.shape[2] else math.gcd(self.blocks[2], span)
        return {"FORMAT": self.format, "BITS": self.bits, "BLOCKS": self.blocks, "GRAIN": grain}
