"""Joins rows of sub-byte codes that do not end with their bytes."""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ..launch import Launcher, ceil_div
from . import tiling
from .division import divisor, split


@triton.jit
def _load_codes(source: tl.tensor, code: tl.tensor, mask: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """The codes with these numbers, and 0 where masked."""
    BITS: tl.constexpr = 8 // PACKING
    byte = tl.load(source + (code >> (PACKING // 2)), mask, other=0).to(tl.int32)
    return (byte >> ((code & (PACKING - 1)).to(tl.int32) * BITS)) & ((1 << BITS) - 1)


@triton.jit
def _join_codes(
    result: tl.tensor,
    total: tl.tensor,
    width: tl.tensor,
    first_byte: tl.tensor,
    own_width: tl.tuple,
    parts: tl.tuple,
    strides: tl.tuple,
    starts: tl.tuple,
    PACKING: tl.constexpr,
    BLOCK: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """Writes the `own_width` bytes of each row whose first code comes from `parts[0]`; a program owns `BLOCK` of them.

    The last of these bytes is filled up from the parts that follow. Part `i` begins at column `starts[i]`.
    """
    number = tl.program_id(0).to(tl.int64 if HUGE else tl.int32) * BLOCK + tl.arange(0, BLOCK)
    row, place = split(number, *own_width)
    place += first_byte
    byte = tl.zeros((BLOCK,), tl.int32)
    for slot in range(PACKING):
        column = place * PACKING + slot
        for part in tl.static_range(len(parts)):
            mask = (number < total) & (column >= starts[part]) & (column < starts[part + 1])
            code = row * strides[part] * PACKING + column - starts[part]
            byte |= _load_codes(parts[part], code, mask, PACKING) << (slot * (8 // PACKING))
    tl.store(result + (row * width + place), byte.to(tl.uint8), number < total)


_start = Launcher(_join_codes)


def cat(
    config: tiling.PackedConfig, parts: Sequence[torch.Tensor], lengths: Sequence[int], packing: int
) -> torch.Tensor:
    """Joins the rows of packed matrices, which hold `lengths` codes, and at least one. One launch for each part."""
    starts = (0, *itertools.accumulate(lengths))
    rows, width = len(parts[0]), ceil_div(starts[-1], packing)
    result = parts[0].new_empty((rows, width))
    strides = tuple([part.stride(0) for part in parts])
    is_huge = rows * max(width, *strides) * packing >= tiling.INT32_REACH
    for number in range(len(parts)):
        first_byte, end_byte = ceil_div(starts[number], packing), ceil_div(starts[number + 1], packing)
        last = number + sum(start < end_byte * packing for start in starts[number:-1][:packing])
        total = rows * (end_byte - first_byte)
        _start(
            ceil_div(total, config.block),
            *(result, total, width, first_byte, divisor(end_byte - first_byte)),
            *(tuple(parts[number:last]), strides[number:last], starts[number : last + 1]),
            PACKING=packing,
            BLOCK=config.block,
            HUGE=is_huge,
            num_warps=config.num_warps,
        )
    return result
