"""Repeats and gathers words: whole bytes as they are, or codes as their values."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ..launch import VECTOR_BYTES, Launcher, any_size, ceil_div
from . import tiling
from .dequantize import load_values
from .division import split
from .tiling import Axis, locate

_LANE_TYPES = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32, 8: tl.uint64, 16: tl.uint32}


@triton.jit
def _move_words(
    result: tl.tensor,
    source: tl.tensor,
    scales: tl.tuple,
    index: tl.tensor,
    limit: tl.tensor,
    positions: tl.tensor,
    fan: tl.tuple,
    steps: tl.tuple,
    LANES: tl.constexpr,
    INDEXED: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARE: tl.constexpr,
    HUGE: tl.constexpr,
    GROUP: tl.constexpr = 1,
    LANE: tl.constexpr = None,
    FORMAT: tl.constexpr = None,
    BITS: tl.constexpr = None,
    SCALE_LANES: tl.constexpr = None,
) -> None:
    """A program loads `BLOCK` words and stores each to its `SHARE` of the copies, if there is a fan.

    The programs of a tile are neighbours, so that all but the first find it in the L2 cache. A word is as wide as the
    runs allow, so that finding its source costs once for up to 16 bytes of the result. Where runs are narrow, loads hit
    the L1 cache, and a thread joins `GROUP` words to 32 bits, or each byte would pass through shared memory.
    """
    inner, reciprocal, copies = fan
    program, groups = tl.program_id(0).to(tl.int64 if HUGE else tl.int32), tl.cdiv(copies, SHARE) if SHARE else 1
    top, copy, lane = program // groups * BLOCK, program % groups * SHARE, tl.arange(0, LANES)[None, :]
    if LANE is not None:
        source, result = source.to(tl.pointer_type(LANE)), result.to(tl.pointer_type(LANE))
    if GROUP > 1 and top + BLOCK <= positions:
        group = top // GROUP + tl.arange(0, BLOCK // GROUP)
        bits = tl.zeros(group.shape, tl.uint32)
        for part in tl.static_range(GROUP):
            narrow = tl.load(source + locate(group * GROUP + part, index, limit, steps, INDEXED)[0])
            bits += narrow.to(tl.uint32) << part * 32 // GROUP
        tl.store(result.to(tl.pointer_type(tl.uint32)) + group, bits)
    else:
        position = top + tl.arange(0, BLOCK)
        places, mask = locate(tl.minimum(position, positions - 1), index, limit, steps, INDEXED), position < positions
        if LANE is None:
            words = load_values(source, scales, places, result.dtype.element_ty, FORMAT, BITS, LANES, SCALE_LANES)
        else:
            words = tl.load(source + (places[0][:, None] * LANES + lane))
        if SHARE:
            position += (split(position, inner, reciprocal)[0] * (copies - 1) + copy) * inner
            count = tl.minimum(copies - copy, SHARE)
            while count > 0:
                tl.store(result + (position[:, None] * LANES + lane), words, mask[:, None])
                position += inner
                count -= 1
        else:
            tl.store(result + (position[:, None] * LANES + lane), words, mask[:, None])


def _any_sizes(sizes: Any) -> Any:
    if isinstance(sizes, tuple):
        return tuple(map(_any_sizes, sizes))
    return sizes if sizes % 16 else any_size(sizes)


_start = Launcher(_move_words)
# A cache is dequantized with another length at each token. Where a word is a whole vector, nothing hangs on that.
_start_vectors = Launcher(_move_words, {"positions": _any_sizes, "steps": _any_sizes})


def move(
    config: tiling.Config,
    result: torch.Tensor,
    source: torch.Tensor,
    index: torch.Tensor | None,
    limit: int,
    axes: Sequence[Axis],
    scales: tuple[torch.Tensor, ...] = (),
    format: str | None = None,
    bits: int = 8,
) -> None:
    """Fills `result` with the bytes that `axes` visit in `source`, or with `scales` with the values of those codes.

    Indices must be below `limit`. Codes are given as uint8, or as int32 for that format.
    """
    size, packing = result.itemsize if scales else 1, max(8 // bits, 1)
    lanes = tiling.widest_word(axes, math.gcd(source.data_ptr() * 8 // bits, max(VECTOR_BYTES // size, packing)))
    lanes = 1 if lanes < packing else lanes
    positions, fan, steps, indexed, is_huge = tiling.tile(axes, limit, lanes, lanes * size)
    # A thread has `vectors` words, or as many narrow ones as make one vector.
    block = 32 * config.num_warps * max(config.vectors, VECTOR_BYTES // (lanes * size))
    share, programs = config.share * (fan[2] > 1), ceil_div(positions, block) * ceil_div(fan[2], config.share)
    constants: dict[str, Any] = {"INDEXED": indexed, "BLOCK": block, "SHARE": share, "HUGE": is_huge}
    if scales:
        by_lane = axes[0][4] and axes[0][3] == 1
        constants.update(LANES=lanes, FORMAT=format, BITS=bits, SCALE_LANES=lanes if by_lane else 1)
    else:
        constants.update(
            LANES=4 if lanes == 16 else 1, LANE=_LANE_TYPES[lanes], GROUP=1 if share else max(4 // lanes, 1)
        )
    operands = (result, source, scales, index, limit, positions, fan, steps)
    start = _start_vectors if scales and lanes * size >= VECTOR_BYTES else _start
    start(programs, *operands, num_warps=config.num_warps, **constants, **tiling.assertions(index))
