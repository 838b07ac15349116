"""Joins rows of sub-byte codes that do not end with their bytes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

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
    row_bytes: tl.tensor,
    first_byte: tl.tensor,
    own_bytes: tl.tuple,
    parts: tl.tuple,
    strides: tl.tuple,
    starts: tl.tuple,
    PACKING: tl.constexpr,
    BLOCK: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """Writes the `own_bytes` of each row whose first code comes from `parts[0]`. A program owns `BLOCK` of them.

    The last of these bytes is filled up from the parts that follow, so each byte is written once, and no launch waits
    for another. Part `i` begins at column `starts[i]`.
    """
    number = tl.program_id(0).to(tl.int64 if HUGE else tl.int32) * BLOCK + tl.arange(0, BLOCK)
    row, position = split(number, *own_bytes)
    position += first_byte
    byte = tl.zeros((BLOCK,), tl.int32)
    for slot in range(PACKING):
        column = position * PACKING + slot
        for part in tl.static_range(len(parts)):
            mask = (number < total) & (column >= starts[part]) & (column < starts[part + 1])
            code = row * strides[part] * PACKING + column - starts[part]
            byte |= _load_codes(parts[part], code, mask, PACKING) << (slot * (8 // PACKING))
    tl.store(result + (row * row_bytes + position), byte.to(tl.uint8), number < total)


def tile(
    parts: Sequence[torch.Tensor], strides: Sequence[int], lengths: Sequence[int], rows: int, packing: int
) -> tuple[bool, list[tuple[Any, ...]]]:
    """For packed matrices whose rows are `strides` bytes apart and hold `lengths` codes, at least one.

    Gives whether offsets need 64 bits, and for each part the arguments of its launch from `total` on.
    """
    starts = (0, *itertools.accumulate(lengths))
    row_bytes = ceil_div(starts[-1], packing)
    launches = []
    for number in range(len(parts)):
        first_byte = ceil_div(starts[number], packing)
        end_byte = ceil_div(starts[number + 1], packing)
        last = number + 1 + sum(start < end_byte * packing for start in starts[number + 1 : -1][: packing - 1])
        sizes = (rows * (end_byte - first_byte), row_bytes, first_byte, divisor(end_byte - first_byte))
        launches.append((*sizes, tuple(parts[number:last]), tuple(strides[number:last]), starts[number : last + 1]))
    return any(rows * stride * packing >= tiling.INT32_REACH for stride in (row_bytes, *strides)), launches


@functools.cache
def prepare(config: tiling.PackedConfig, packing: int, is_huge: bool) -> Launcher:
    return Launcher(_join_codes, PACKING=packing, BLOCK=config.block, HUGE=is_huge, num_warps=config.num_warps)
