"""Repeats and gathers whole bytes."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ..launch import VECTOR_BYTES, Launcher
from . import tiling
from .tiling import Axis, locate, own_tile, store_copies

_LANE_TYPES = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32, 8: tl.uint64, 16: tl.uint32}


@triton.jit
def _copy_words(
    result: tl.tensor,
    source: tl.tensor,
    index: tl.tensor,
    limit: tl.tensor,
    positions: tl.tensor,
    fan: tl.tuple,
    steps: tl.tuple,
    LANE: tl.constexpr,
    LANES: tl.constexpr,
    GROUP: tl.constexpr,
    INDEXED: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARE: tl.constexpr,
    FANS: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """A program loads `BLOCK` words and stores each to its share of the copies.

    A word is as wide as the runs of adjacent bytes allow, so that finding its source costs once for up to 16 bytes.
    Where runs are narrow, positions follow the result and loads hit the L1 cache. A thread then joins `GROUP` words to
    32 bits, or the compiler would pass each byte through shared memory on its way to a vector.
    """
    top, copy = own_tile(fan[2], BLOCK, SHARE, FANS, HUGE)
    source = source.to(tl.pointer_type(LANE))
    if GROUP > 1 and top + BLOCK <= positions:
        group = top // GROUP + tl.arange(0, BLOCK // GROUP)
        bits = tl.zeros(group.shape, tl.uint32)
        for part in tl.static_range(GROUP):
            narrow = tl.load(source + locate(group * GROUP + part, index, limit, steps, INDEXED)[0])
            bits += narrow.to(tl.uint32) << part * 32 // GROUP
        tl.store(result.to(tl.pointer_type(tl.uint32)) + group, bits)
    else:
        position = top + tl.arange(0, BLOCK)
        word, _ = locate(tl.minimum(position, positions - 1), index, limit, steps, INDEXED)
        words = tl.load(source + (word[:, None] * LANES + tl.arange(0, LANES)[None, :]))
        store_copies(result.to(tl.pointer_type(LANE)), words, position, positions, copy, fan, SHARE, FANS)


_start = Launcher(_copy_words)


def copy(
    config: tiling.Config,
    source: torch.Tensor,
    index: torch.Tensor | None,
    limit: int,
    axes: Sequence[Axis],
    shape: Sequence[int],
) -> torch.Tensor:
    """The tensor of `shape` that `axes`, which count bytes, visit in `source`. Indices must be below `limit`."""
    result, (vectors, share, num_warps) = source.new_empty(shape), config
    word = tiling.widest_word(axes, math.gcd(source.data_ptr(), VECTOR_BYTES))
    tiles, block = tiling.tile(axes, limit, word, word), tiling.positions_per_program(word, vectors, num_warps)
    _start(
        tiles.programs(block, share),
        *(result, source, index, limit, *tiles[:3]),
        LANE=_LANE_TYPES[word],
        LANES=4 if word == VECTOR_BYTES else 1,
        GROUP=max(4 // word, 1) if tiles.fan[2] == 1 else 1,
        INDEXED=tiles.indexed,
        BLOCK=block,
        SHARE=share,
        FANS=tiles.fan[2] > 1,
        HUGE=tiles.is_huge,
        num_warps=num_warps,
        **tiling.assertions(index),
    )
    return result
