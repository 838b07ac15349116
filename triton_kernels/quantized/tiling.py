"""How programs share out a result, and find the source of each of its words.

A copy is given as axes `(size, stride, indexed, block, scale_stride)`, outermost first, that visit the result in
order. Turn `i` of an axis, or `index[i]` if it is indexed, adds `i * stride` to the place of the code and
`i // block * scale_stride` to that of the scale.

One axis that only repeats is taken out as the fan: a program loads its tile once, and stores it to up to `SHARE` of the
copies. The other axes number the positions, each of which is a word of one or more lanes.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import ceil_div

Axis = tuple[int, int, bool, int, int]

VECTOR_BYTES = 16
_LEAST_FAN_BYTES = 512  # A warp's stores to one copy must fill whole sectors.
INT32_REACH = 2**31 - 2**20  # With room for the positions of a last tile that are masked off.


class Tiling(NamedTuple):
    """Axes from the inside out, counted in words."""

    positions: int
    inner: int  # The positions inside the fan.
    copies: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    blocks: tuple[int, ...]
    scale_strides: tuple[int, ...]
    indexed: int  # The number of that axis, or -1.
    is_huge: bool  # Whether offsets need 64 bits.

    def programs(self, block: int, share: int) -> int:
        return ceil_div(self.positions, block) * ceil_div(self.copies, share)


@functools.lru_cache(maxsize=512)
def widest_word(axes: tuple[Axis, ...], most: int) -> int:
    """How many adjacent elements, a divisor of `most`, are aligned everywhere and never span two blocks."""
    size, stride, indexed, block, _ = axes[-1]
    if stride != 1 or indexed:
        return 1
    return math.gcd(most, size, block if block > 1 else 0, *(axis[1] for axis in axes[:-1]))


@functools.lru_cache(maxsize=512)
def tile(axes: tuple[Axis, ...], limit: int, word: int = 1, word_bytes: int = 0) -> Tiling:
    """The axes in words of `word` elements, with a fan if the `word_bytes` of a word in the result allow one."""
    reach = sum((limit if indexed else size) * max(stride, scales) for size, stride, indexed, _, scales in axes)
    is_huge = max(reach, math.prod(axis[0] for axis in axes)) >= INT32_REACH
    *outer, (size, stride, indexed, block, scale_stride) = axes
    per_word = word if scale_stride and block == 1 else 1  # Scales that come in words too.
    inward = [(size // word, stride, indexed, max(block // word, 1), scale_stride)]
    inward += [(axis[0], axis[1] // word, axis[2], axis[3], axis[4] // per_word) for axis in reversed(outer)]

    fan, inner, copies, inside = -1, 1, 1, 1
    for number, (size, stride, indexed, _, scale_stride) in enumerate(inward):
        if not (stride or indexed or scale_stride) and size > copies and inside * word_bytes >= _LEAST_FAN_BYTES:
            fan, inner, copies = number, inside, size
        inside *= size
    kept = [axis for number, axis in enumerate(inward) if number != fan and (axis[0] > 1 or axis[2])]
    sizes, strides, flags, blocks, scale_strides = zip(*kept or inward[:1], strict=True)
    indexed_axis = flags.index(True) if any(flags) else -1
    return Tiling(inside // copies, inner, copies, sizes, strides, blocks, scale_strides, indexed_axis, is_huge)


def positions_per_program(word_bytes: int, vectors: int, num_warps: int) -> int:
    """`vectors` words for each thread, or as many narrow ones as make one vector."""
    return 32 * num_warps * max(vectors, VECTOR_BYTES // word_bytes)


def assertions(index: torch.Tensor | None) -> dict[str, Any]:
    """The launch options under which `locate` asserts that indices are in range."""
    return {} if index is None else {"debug": True, "sanitize_overflow": False}


@triton.jit
def own_tile(
    inner: tl.tensor,
    copies: tl.tensor,
    BLOCK: tl.constexpr,
    SHARE: tl.constexpr,
    FANS: tl.constexpr,
    HUGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's positions, the place of their first copy in the result, and how many copies it is to store.

    The programs of a tile are neighbours, so that all but the first find it in the L2 cache.
    """
    program = tl.program_id(0).to(tl.int64 if HUGE else tl.int32)
    if FANS:
        groups = (copies + SHARE - 1) // SHARE
        position, first = program // groups * BLOCK + tl.arange(0, BLOCK), program % groups * SHARE
        place, count = (
            (position // inner * copies + first) * inner + position % inner,
            tl.minimum(copies - first, SHARE),
        )
    else:
        position = program * BLOCK + tl.arange(0, BLOCK)
        place, count = position, 1
    return position, place, count


@triton.jit
def locate(
    position: tl.tensor,
    mask: tl.tensor,
    index: tl.tensor,
    limit: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    blocks: tl.tuple,
    scale_strides: tl.tuple,
    INDEXED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The places of each position's word and of its scale. An index out of range is asserted, and never followed."""
    word, scale = tl.zeros_like(position), tl.zeros_like(position)
    for axis in tl.static_range(len(sizes)):
        turn = position
        if axis + 1 < len(sizes):
            position = turn // sizes[axis]
            turn -= position * sizes[axis]
        if axis == INDEXED:
            chosen = tl.load(index + turn, mask, other=0)
            is_valid = (chosen >= 0) & (chosen < limit)
            tl.device_assert(is_valid, "fanout-ops: index out of range")
            turn = tl.where(is_valid, chosen, 0).to(turn.dtype)
        word += turn * strides[axis]
        if blocks is not None:
            scale += turn // blocks[axis] * scale_strides[axis]
    return word, scale


@triton.jit
def store_copies(
    result: tl.tensor,
    place: tl.tensor,
    words: tl.tensor,
    mask: tl.tensor,
    inner: tl.tensor,
    count: tl.tensor,
    FANS: tl.constexpr,
) -> None:
    """Stores `words`, which are `[positions, lanes]`, `count` times."""
    lanes: tl.constexpr = words.shape[1]
    if FANS:
        while count > 0:
            tl.store(result + (place[:, None] * lanes + tl.arange(0, lanes)[None, :]), words, mask[:, None])
            place += inner
            count -= 1
    else:
        tl.store(result + (place[:, None] * lanes + tl.arange(0, lanes)[None, :]), words, mask[:, None])
