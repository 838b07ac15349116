"""Repeats and gathers words: whole bytes as they are, or codes as their values."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import VECTOR_BYTES, Launcher, any_size
from . import tiling
from .dequantize import load_values
from .division import split
from .tiling import Axis, Steps, locate

_LANE_TYPES = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32, 8: tl.uint64, 16: tl.uint32}

Sizes = tuple[int, int, tuple[int, int, int], Steps]
"""The kernel's `limit`, `positions`, `fan_out` and `steps`."""


@triton.jit
def _copy_words(
    result: tl.tensor,
    source: tl.tensor,
    scales: tl.tuple,
    index: tl.tensor,
    limit: tl.tensor,
    positions: tl.tensor,
    fan_out: tl.tuple,
    steps: tl.tuple,
    LANES: tl.constexpr,
    INDEXED: tl.constexpr,
    BLOCK: tl.constexpr,
    COPIES: tl.constexpr,
    HUGE: tl.constexpr,
    GROUP: tl.constexpr = 1,
    LANE: tl.constexpr = None,
    FORMAT: tl.constexpr = None,
    BITS: tl.constexpr = None,
    SCALE_LANES: tl.constexpr = None,
) -> None:
    """A program owns `BLOCK` words in up to `COPIES` copies of the fan-out, or in the result if `COPIES` is 0.

    It reads each word once, from `source` and any `scales`, and writes it to all its copies. The programs of a tile are
    neighbours, so that all but the first find it in L2. A word is as wide as the runs allow, so that finding its source
    costs once for up to 16 bytes of the result. Where runs are narrow, loads hit L1, and a thread joins `GROUP` words
    to 32 bits, or each byte would pass through shared memory.
    """
    inner, reciprocal, copies = fan_out
    program = tl.program_id(0).to(tl.int64 if HUGE else tl.int32)
    programs_a_tile = tl.cdiv(copies, COPIES) if COPIES else 1
    top = program // programs_a_tile * BLOCK
    copy = program % programs_a_tile * COPIES
    lane = tl.arange(0, LANES)[None, :]
    if LANE is not None:
        source = source.to(tl.pointer_type(LANE))
        result = result.to(tl.pointer_type(LANE))
    if GROUP > 1 and top + BLOCK <= positions:
        group = top // GROUP + tl.arange(0, BLOCK // GROUP)
        bits = tl.zeros(group.shape, tl.uint32)
        for part in tl.static_range(GROUP):
            narrow = tl.load(source + locate(group * GROUP + part, index, limit, steps, INDEXED)[0])
            bits += narrow.to(tl.uint32) << part * 32 // GROUP
        tl.store(result.to(tl.pointer_type(tl.uint32)) + group, bits)
    else:
        position = top + tl.arange(0, BLOCK)
        offsets = locate(tl.minimum(position, positions - 1), index, limit, steps, INDEXED)
        mask = position < positions
        if LANE is None:
            words = load_values(source, scales, offsets, result.dtype.element_ty, FORMAT, BITS, LANES, SCALE_LANES)
        else:
            words = tl.load(source + (offsets[0][:, None] * LANES + lane))
        if COPIES:
            position += (split(position, inner, reciprocal)[0] * (copies - 1) + copy) * inner
            count = tl.minimum(copies - copy, COPIES)
            while count > 0:
                tl.store(result + (position[:, None] * LANES + lane), words, mask[:, None])
                position += inner
                count -= 1
        else:
            tl.store(result + (position[:, None] * LANES + lane), words, mask[:, None])


class Variant(NamedTuple):
    """What the kernel is compiled for, besides a config. A copy of bytes has no `format`."""

    dtype: torch.dtype  # Of the result.
    word: int  # In bytes, or in codes.
    indexed: int
    fans_out: bool
    is_huge: bool
    format: str | None = None
    bits: int = 8
    has_scale_per_lane: bool = False


def _tile(axes: Sequence[Axis], limit: int, dtype: torch.dtype, word: int, word_bytes: int) -> tuple[Variant, Sizes]:
    positions, fan_out, steps, indexed = tiling.tile(axes, word, word_bytes)
    variant = Variant(dtype, word, indexed, fan_out[2] > 1, tiling.needs_64_bits(axes, limit))
    return variant, (limit, positions, fan_out, steps)


def tile_bytes(axes: Sequence[Axis], limit: int, address: int, dtype: torch.dtype) -> tuple[Variant, Sizes]:
    """For a copy of the bytes that `axes` visit from `address` on. Indices must be below `limit`."""
    word = tiling.widest_word(axes, address, VECTOR_BYTES)
    return _tile(axes, limit, dtype, word, word)


def tile_values(
    axes: Sequence[Axis], limit: int, address: int, dtype: torch.dtype, format: str, bits: int
) -> tuple[Variant, Sizes]:
    """For the values of the codes that `axes` visit from `address` on."""
    packing = max(8 // bits, 1)
    word = tiling.widest_word(axes, address * 8 // bits, max(VECTOR_BYTES // dtype.itemsize, packing))
    if word < packing:
        word = 1
    variant, sizes = _tile(axes, limit, dtype, word, word * dtype.itemsize)
    *_, block, scale_stride = axes[0]
    return variant._replace(format=format, bits=bits, has_scale_per_lane=bool(scale_stride) and block == 1), sizes


def _any_sizes(sizes: Any) -> Any:
    if isinstance(sizes, tuple):
        return tuple(map(_any_sizes, sizes))
    return sizes if sizes % 16 else any_size(sizes)


@functools.cache
def prepare(config: tiling.Config, variant: Variant) -> tuple[Launcher, int]:
    """The launcher, and the positions of one program. `source` is of integers: uint8 for any codes but `int32`'s."""
    dtype = variant.dtype
    word = variant.word
    word_bytes = word if variant.format is None else word * dtype.itemsize
    # A thread has `vectors` words, or as many narrow ones as make one vector.
    block = 32 * config.num_warps * max(config.vectors, VECTOR_BYTES // word_bytes)
    copies = config.copies if variant.fans_out else 0
    constants: dict[str, Any] = {"INDEXED": variant.indexed, "BLOCK": block, "COPIES": copies, "HUGE": variant.is_huge}
    drifting = None
    if variant.format is None:
        group = 1 if copies else max(4 // word, 1)
        constants.update(LANES=4 if word == 16 else 1, LANE=_LANE_TYPES[word], GROUP=group)
    else:
        scale_lanes = word if variant.has_scale_per_lane else 1
        constants.update(LANES=word, FORMAT=variant.format, BITS=variant.bits, SCALE_LANES=scale_lanes)
        if word_bytes >= VECTOR_BYTES:  # A cache has another length at each token, and then nothing hangs on that.
            drifting = {"positions": _any_sizes, "steps": _any_sizes}
    if variant.indexed >= 0:
        constants.update(tiling.ASSERTING)
    return Launcher(_copy_words, drifting, num_warps=config.num_warps, **constants), block
