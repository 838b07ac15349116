"""The code formats, and the sizes that follow from packing and from blocks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._core import symbols
from .._core.dtypes import E8M0, wide
from .._torch_private.symbolic import holds

WHOLE = -1
"""The entry of a block shape for a dimension whose elements all share a scale."""

AnyQTensor = Any
"""A `QTensor`, in the modules that its methods are built on."""


class Format(NamedTuple):
    name: str
    bits: int
    dtype: torch.dtype  # Of unpacked codes. Those of float4 are bit patterns, as torch has no dtype for one alone.
    packing: int  # How many codes an element of `data` holds.
    stored_dtype: torch.dtype  # Of `data`.
    zero_point_dtype: torch.dtype  # Of those that `quantize` makes.
    mantissa: int  # Its bits in a float code, and 0 for integers.
    centre: int  # The zero point of symmetric codes.
    lowest: int
    highest: int


def _integers(name: str, bits: int, dtype: torch.dtype) -> Format:
    half = 1 << (bits - 1)
    centre = 0 if dtype.is_signed else half
    stored_dtype = torch.uint8 if bits < 8 else dtype
    return Format(
        name, bits, dtype, max(8 // bits, 1), stored_dtype, dtype, 0, centre, centre - half, centre + half - 1
    )


def _float8(name: str, dtype: torch.dtype, mantissa: int) -> Format:
    highest = int(torch.finfo(dtype).max)
    return Format(name, 8, dtype, 1, dtype, torch.int8, mantissa, 0, -highest, highest)


FORMATS = {
    format.name: format
    for format in (
        _integers("int8", 8, torch.int8),
        _integers("uint8", 8, torch.uint8),
        _integers("int32", 32, torch.int32),
        _integers("int4", 4, torch.int8),
        _integers("uint4", 4, torch.uint8),
        _integers("uint2", 2, torch.uint8),
        _float8("float8_e4m3fn", torch.float8_e4m3fn, 3),
        _float8("float8_e5m2", torch.float8_e5m2, 2),
        Format("float4_e2m1fn", 4, torch.uint8, 2, torch.uint8, torch.int8, 1, 0, -6, 6),
    )
}


class Scheme(NamedTuple):
    """How floats become codes."""

    format: Format
    block_shape: tuple[int, ...]
    symmetric: bool
    scale_dtype: torch.dtype

    def run(self, length: int) -> int:
        """How many elements of a row of `length` share a scale."""
        return length if self.block_shape[-1] == WHOLE else min(self.block_shape[-1], length)

    def largest(self, dtype: torch.dtype) -> float:
        """The most that a code may stand for, so that it stays finite in `dtype`.

        Where the furthest code would overflow, the scale shrinks, and this has room for its rounding. A power of two
        could only be halved, so there the codes are clamped instead.
        """
        most = torch.finfo(dtype).max
        if self.scale_dtype != E8M0:
            return most * (1 - max(torch.finfo(wide(dtype)).eps, torch.finfo(self.scale_dtype).eps))
        if not self.format.mantissa:
            return most
        return math.ldexp(1 - 0.5 ** (self.format.mantissa + 1), math.frexp(most)[1])


def padding_of(shape: Sequence[int], packing: int) -> int:
    """How many slots for a code stay empty at the end of each row."""
    return -shape[-1] % packing if packing > 1 else 0


def stored_shape(shape: Sequence[int], packing: int) -> tuple[int, ...]:
    return (*shape[:-1], (shape[-1] + (packing - 1)) // packing) if packing > 1 else tuple(shape)


def code_shape(stored: Sequence[int], packing: int, padding: int) -> tuple[int, ...]:
    return (*stored[:-1], stored[-1] * packing - padding) if packing > 1 else tuple(stored)


def block_count(size: int, block: int) -> int:
    return 1 if block == WHOLE else (size + (block - 1)) // block


def scale_shape(shape: Sequence[int], block_shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(
        [1 if block == WHOLE else (shape[dim] + (block - 1)) // block for dim, block in enumerate(block_shape)]
    )


def common_divisor(block: int, size: int) -> int:
    """`math.gcd`. Of a traced `size` it asks only what divides it, so that other sizes reuse the trace."""
    if not (torch.compiler.is_compiling() or isinstance(size, torch.SymInt)):
        return math.gcd(block, size) if type(block) is type(size) is int else symbols.gcd(block, size)
    common = 1
    factor = 2
    while block > 1:
        if factor * factor > block:
            factor = block
        if block % factor:
            factor += 1
            continue
        block //= factor
        if holds(size % (common * factor) == 0):
            common *= factor
    return common
