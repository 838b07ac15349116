"""The code formats, and the sizes that follow from packing and from blocks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._core.dtypes import wide

WHOLE = -1
"""The entry of a block shape for a dimension whose elements all share a scale."""


class Format(NamedTuple):
    name: str
    bits: int
    dtype: torch.dtype  # Of unpacked codes.

    @property
    def packing(self) -> int:
        """How many codes an element of `data` holds."""
        return max(8 // self.bits, 1)

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.uint8 if self.bits < 8 else self.dtype

    @property
    def zero_point_dtype(self) -> torch.dtype:
        """Of those that `quantize` makes."""
        return torch.int8 if self.dtype.is_floating_point else self.dtype

    @property
    def mantissa(self) -> int:
        """Its bits in a float8 code, and 0 for integers."""
        return {"float8_e4m3fn": 3, "float8_e5m2": 2}.get(self.name, 0)

    @property
    def centre(self) -> int:
        """The zero point of symmetric codes."""
        return 0 if self.dtype.is_signed else 1 << (self.bits - 1)

    @property
    def lowest(self) -> int:
        if self.dtype.is_floating_point:
            return -self.highest
        return -(1 << (self.bits - 1)) if self.dtype.is_signed else 0

    @property
    def highest(self) -> int:
        if self.dtype.is_floating_point:
            return int(torch.finfo(self.dtype).max)
        return self.lowest + (1 << self.bits) - 1


FORMATS = {
    format.name: format
    for format in (
        Format("int8", 8, torch.int8),
        Format("uint8", 8, torch.uint8),
        Format("int32", 32, torch.int32),
        Format("int4", 4, torch.int8),
        Format("uint4", 4, torch.uint8),
        Format("uint2", 2, torch.uint8),
        Format("float8_e4m3fn", 8, torch.float8_e4m3fn),
        Format("float8_e5m2", 8, torch.float8_e5m2),
    )
}


def largest(dtype: torch.dtype, scale_dtype: torch.dtype) -> float:
    """Just under the largest float, so that it stays finite when it is divided into a scale and multiplied back."""
    return torch.finfo(dtype).max * (1 - max(torch.finfo(wide(dtype)).eps, torch.finfo(scale_dtype).eps))


class Scheme(NamedTuple):
    """How floats become codes."""

    format: Format
    block_shape: tuple[int, ...]
    symmetric: bool
    scale_dtype: torch.dtype

    def run(self, length: int) -> int:
        """How many elements of a row of `length` share a scale."""
        return length if self.block_shape[-1] == WHOLE else min(self.block_shape[-1], length)


def padding_of(shape: Sequence[int], packing: int) -> int:
    """How many places for a code stay empty at the end of each row."""
    return -shape[-1] % packing if packing > 1 else 0


def stored_shape(shape: Sequence[int], packing: int) -> tuple[int, ...]:
    return (*shape[:-1], (shape[-1] + packing - 1) // packing) if packing > 1 else tuple(shape)


def code_shape(data: torch.Tensor, packing: int, padding: int) -> tuple[int, ...]:
    shape = tuple(data.shape)
    return (*shape[:-1], shape[-1] * packing - padding) if packing > 1 else shape


def block_count(size: int, block: int) -> int:
    return 1 if block == WHOLE else (size + block - 1) // block


def scale_shape(shape: Sequence[int], block_shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([1 if block == WHOLE else (shape[dim] + block - 1) // block for dim, block in enumerate(block_shape)])


def empty_parts(x: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, ...]:
    """The data, scales and zero points that quantizing `x` fills."""
    format, blocks = scheme.format, scale_shape(x.shape, scheme.block_shape)
    data = x.new_empty(stored_shape(x.shape, format.packing), dtype=format.stored_dtype)
    return data, x.new_empty(blocks, dtype=scheme.scale_dtype), x.new_empty(blocks, dtype=format.zero_point_dtype)
