"""Moves sub-byte codes to other positions in their bytes.

The innermost axis cuts the result into *runs*: adjacent codes of the source, or one code several times. A thread puts a
word of 32 bits together from the runs that reach into it, so it looks for a source once a run and not once a code.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..launch import Launcher, ceil_div
from . import tiling
from .division import divisor, split
from .tiling import Axis, locate


@triton.jit
def _load_run(
    source: tl.tensor,
    code: tl.tensor,
    last_code: tl.tensor,
    PACKING: tl.constexpr,
    REPEATS: tl.constexpr,
    BYTES: tl.constexpr,
) -> tl.tensor:
    """A word with the run from `code` on in its low bits, and anything above them.

    Near the end of the source the `BYTES` are read from further back, which is cheaper than a mask for each.
    """
    BITS: tl.constexpr = 8 // PACKING
    first = code >> PACKING // 2
    if BYTES > 1:
        first = tl.minimum(first, (last_code >> PACKING // 2) - (BYTES - 1))
    bits = tl.zeros(code.shape, tl.uint64 if BYTES > 4 else tl.uint32)
    for byte in tl.static_range(BYTES):
        bits += tl.load(source + first + byte).to(bits.dtype) << 8 * byte
    bits = (bits >> ((code - first * PACKING) * BITS).to(bits.dtype)).to(tl.uint32).to(tl.int32)
    if REPEATS:
        bits = (bits & (1 << BITS) - 1) * (0xFFFFFFFF // ((1 << BITS) - 1))
    return bits


@triton.jit
def _copy_codes(
    result: tl.tensor,
    source: tl.tensor,
    index: tl.tensor,
    total: tl.tensor,
    limit: tl.tensor,
    last_code: tl.tensor,
    runs: tl.tensor,
    length: tl.tensor,
    row_bytes: tl.tuple,
    run_length: tl.tuple,
    steps: tl.tuple,
    PACKING: tl.constexpr,
    PADDING: tl.constexpr,
    SKIPPED: tl.constexpr,
    REPEATS: tl.constexpr,
    BYTES: tl.constexpr,
    RUNS: tl.constexpr,
    INDEXED: tl.constexpr,
    HUGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program owns `BLOCK` adjacent words of the result's `total` bytes, whose rows are `length` codes.

    It reads up to `BYTES` for each of the at most `RUNS` runs that reach into a word, and writes each word once, so no
    two threads meet in a byte. A run overwrites what the one before left above its own codes, and the first run of a
    row brings the zeros that pad the row before it.
    """
    BITS: tl.constexpr = 8 // PACKING
    top = tl.program_id(0).to(tl.int64 if HUGE else tl.int32) * BLOCK
    position = top + tl.arange(0, BLOCK)
    byte = position * 4
    row, column = split(byte, *row_bytes)
    run, within = split(byte * PACKING - row * PADDING, *run_length)
    left_in_row = length - column * PACKING
    word = tl.zeros((BLOCK,), tl.int32)
    filled = tl.zeros((BLOCK,), tl.int32)
    gap = tl.zeros((BLOCK,), tl.int32)
    for _ in tl.range(RUNS, loop_unroll_factor=min(RUNS, 4)):
        code = SKIPPED + locate(tl.minimum(run, runs - 1), index, limit, steps, INDEXED)[0]
        bits = _load_run(source, code if REPEATS else code + within, last_code, PACKING, REPEATS, BYTES)
        word = tl.where(filled < 32, word & ~(-1 << filled) | bits << gap << filled, word)
        count = run_length[0] - within
        filled += gap + tl.minimum(count, 32).to(tl.int32) * BITS
        if PADDING:
            gap = tl.where(left_in_row == count, PADDING * BITS, 0)
            left_in_row = tl.where(left_in_row == count, length, left_in_row - count)
        run += 1
        within = tl.zeros_like(within)
    if (top + BLOCK) * 4 <= total:
        tl.store(result.to(tl.pointer_type(tl.int32)) + position, word)
    else:
        for part in tl.static_range(4):
            tl.store(result + (byte + part), (word >> 8 * part).to(tl.uint8), byte + part < total)


class Variant(NamedTuple):
    """The kernel's constants that no config decides."""

    PACKING: int
    PADDING: int
    SKIPPED: int
    REPEATS: bool
    BYTES: int
    RUNS: int
    INDEXED: int
    HUGE: bool


def _run_length(size: int, length: int) -> int:
    """The longest runs that divide the innermost axis and end with the rows. `math.gcd` takes no symbolic size."""
    while length:
        size, length = length, size % length
    return size


def tile(
    axes: Sequence[Axis], limit: int, shape: Sequence[int], packing: int, skipped: int
) -> tuple[Variant, tuple[Any, ...]]:
    """For the codes of `shape` that `axes` visit after the first `skipped`. Indices must be below `limit`.

    Gives the kernel's constants, and its arguments from `total` on.
    """
    length = shape[-1]
    row_bytes = ceil_div(length, packing)
    total = math.prod(shape[:-1]) * row_bytes
    padding = int(-length % packing)
    last_code = skipped + sum(((limit if is_indexed else size) - 1) * stride for size, stride, is_indexed, *_ in axes)
    (size, stride, is_indexed, *_), *outer = axes
    run = 1 if is_indexed or stride > 1 else _run_length(size, length)
    repeats = stride == 0 or run == 1
    steps, indexed = tiling.steps([(size // run, stride * run, is_indexed, 1, 0), *outer])
    word = 4 * packing
    run_bytes = 1 if repeats else int(min(ceil_div(min(run, word) - 1, packing), last_code // packing)) + 1
    least_in_word = math.gcd(word, padding)
    while run % least_in_word:
        least_in_word //= 2
    runs_in_word = 1 + int(ceil_div(word - least_in_word, run))
    is_huge = tiling.needs_64_bits(axes, limit) or total * packing >= tiling.INT32_REACH
    variant = Variant(packing, padding, skipped, repeats, run_bytes, runs_in_word, indexed, is_huge)
    return variant, (total, limit, last_code, math.prod(shape) // run, length, divisor(row_bytes), divisor(run), steps)


@functools.cache
def prepare(config: tiling.PackedConfig, variant: Variant) -> Launcher:
    options = tiling.ASSERTING if variant.INDEXED >= 0 else {}
    return Launcher(_copy_codes, **variant._asdict(), BLOCK=config.block // 4, num_warps=config.num_warps, **options)
