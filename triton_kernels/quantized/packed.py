"""Moves sub-byte codes to other places in their bytes.

The innermost axis cuts the result into *runs*: adjacent codes of the source, or one code several times. A thread puts a
word of 32 bits together from the runs that reach into it, so it looks for a source once a run and not once a code.
"""

import math
from collections.abc import Sequence

import torch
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
    limit: tl.tensor,
    last_code: tl.tensor,
    total: tl.tensor,
    runs: tl.tensor,
    length: tl.tensor,
    width: tl.tuple,
    run_length: tl.tuple,
    steps: tl.tuple,
    PACKING: tl.constexpr,
    PADDING: tl.constexpr,
    REPEATS: tl.constexpr,
    BYTES: tl.constexpr,
    RUNS: tl.constexpr,
    INDEXED: tl.constexpr,
    BLOCK: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """A program owns `BLOCK` adjacent words of the `total` bytes, whose rows are `length` codes in `width` bytes.

    At most `RUNS` runs reach into a word. Each overwrites what the one before left above its own codes, and the first
    run of a row brings the zeros that pad the row before it.
    """
    BITS: tl.constexpr = 8 // PACKING
    top = tl.program_id(0).to(tl.int64 if HUGE else tl.int32) * BLOCK
    place = top + tl.arange(0, BLOCK)
    byte = place * 4
    row, column = split(byte, *width)
    run, turn = split(byte * PACKING - row * PADDING, *run_length)
    left_in_row = length - column * PACKING
    word, filled, gap = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for _ in tl.range(RUNS, loop_unroll_factor=min(RUNS, 4)):
        code = locate(tl.minimum(run, runs - 1), index, limit, steps, INDEXED)[0]
        bits = _load_run(source, code if REPEATS else code + turn, last_code, PACKING, REPEATS, BYTES)
        word = tl.where(filled < 32, word & ~(-1 << filled) | bits << gap << filled, word)
        count = run_length[0] - turn
        filled += gap + tl.minimum(count, 32).to(tl.int32) * BITS
        if PADDING:
            gap = tl.where(left_in_row == count, PADDING * BITS, 0)
            left_in_row = tl.where(left_in_row == count, length, left_in_row - count)
        run, turn = run + 1, tl.zeros_like(turn)
    if (top + BLOCK) * 4 <= total:
        tl.store(result.to(tl.pointer_type(tl.int32)) + place, word)
    else:
        for part in tl.static_range(4):
            tl.store(result + (byte + part), (word >> 8 * part).to(tl.uint8), byte + part < total)


def _into_runs(axes: Sequence[Axis], length: int) -> tuple[int, bool, list[Axis]]:
    """The length of runs that end with the rows, whether they repeat, and the axes that visit them from the inside."""
    (size, stride, indexed, _, _), *outer = axes
    run = 1 if indexed or stride > 1 else math.gcd(size, length)
    return run, stride == 0 or run == 1, [(size // run, stride * run, indexed, 1, 0), *outer]


_start = Launcher(_copy_codes)


def copy(
    config: tiling.PackedConfig,
    source: torch.Tensor,
    index: torch.Tensor | None,
    limit: int,
    axes: Sequence[Axis],
    shape: Sequence[int],
    packing: int,
) -> torch.Tensor:
    """The packed codes of `shape` that `axes`, which count codes, visit in `source`. Indices must be below `limit`."""
    length, width, word = shape[-1], ceil_div(shape[-1], packing), 4 * packing
    result, padding = source.new_empty((*shape[:-1], width)), -length % packing
    is_huge = tiling.needs_64_bits(axes, limit) or result.numel() * packing >= tiling.INT32_REACH
    run, repeats, inward = _into_runs(axes, length)
    steps, indexed = tiling.steps(inward)
    last_code = sum(((limit if is_indexed else size) - 1) * stride for size, stride, is_indexed, _, _ in axes)
    _start(
        ceil_div(result.numel(), config.block),
        *(result, source, index, limit, last_code, result.numel(), math.prod(shape) // run, length),
        *(divisor(width), divisor(run), steps),
        PACKING=packing,
        PADDING=padding,
        REPEATS=repeats,
        BYTES=1 if repeats else min(ceil_div(min(run, word) - 1, packing), last_code // packing) + 1,
        RUNS=1 + ceil_div(word - math.gcd(run, word, padding), run),
        INDEXED=indexed,
        BLOCK=config.block // 4,
        HUGE=is_huge,
        num_warps=config.num_warps,
        **tiling.assertions(index),
    )
    return result
