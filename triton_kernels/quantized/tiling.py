"""How programs share out a result, and find the source of each of its words.

A copy is given as axes `(size, stride, indexed, block, scale_stride)`, from the inside out, that visit the result in
order. Turn `i` of an axis, or `index[i]` if it is indexed, adds `i * stride` to the place of the code and
`i // block * scale_stride` to that of the scale.

One axis that only repeats is taken out as the fan: a program loads its tile once, and stores it to up to `SHARE` of the
copies. The other axes number the positions, each of which is a word of one or more lanes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .division import divisor, split

Axis = tuple[int, int, bool, int, int]
Steps = tuple[tuple[tuple[int, ...], ...], ...]
"""Axes as `locate` takes them, from the inside out: the size as a `divisor`; the stride; and the block as a `divisor`
with the scale stride. A part that adds nothing is empty, as Triton 3.6 cannot pass on a `None` in a tuple."""

_LEAST_FAN_BYTES = 512  # A warp's stores to one copy must fill whole sectors.
INT32_REACH = 2**31 - 2**20  # With room for the positions of a last tile that are masked off.


class Config(NamedTuple):
    vectors: int  # That a thread loads.
    share: int  # The most copies that a program stores.
    num_warps: int


class PackedConfig(NamedTuple):
    block: int  # The bytes that a program writes.
    num_warps: int


class Tiling(NamedTuple):
    """Counted in words."""

    positions: int
    fan: tuple[int, int, int]  # The positions inside it, their reciprocal, and the number of copies.
    steps: Steps
    indexed: int  # The number of that axis, or -1.
    is_huge: bool  # Whether offsets need 64 bits.


def widest_word(axes: Sequence[Axis], most: int) -> int:
    """How many adjacent elements, a divisor of `most`, are aligned everywhere and never span two blocks."""
    size, stride, indexed, block, _ = axes[0]
    if stride != 1 or indexed:
        return 1
    return math.gcd(most, size, block if block > 1 else 0, *(axis[1] for axis in axes[1:]))


def needs_64_bits(axes: Sequence[Axis], limit: int) -> bool:
    reach = sum((limit if indexed else size) * max(stride, scales) for size, stride, indexed, _, scales in axes)
    return max(reach, math.prod(axis[0] for axis in axes)) >= INT32_REACH


def steps(inward: Sequence[Axis]) -> tuple[Steps, int]:
    """The steps of these axes, and the number of the indexed one or -1."""
    kept = [axis for axis in inward if axis[0] > 1 or axis[2]] or [(1, 1, False, 1, 0)]
    all_steps: Steps = ()
    indexed = -1
    for number, (size, stride, is_indexed, block, scale_stride) in enumerate(kept):
        sizes, scales = (
            divisor(size) if number + 1 < len(kept) else (),
            scale_stride and (*divisor(block), scale_stride),
        )
        all_steps += ((sizes, (stride,) if stride else (), scales or ()),)
        indexed = number if is_indexed else indexed
    return all_steps, indexed


def tile(axes: Sequence[Axis], limit: int, word: int = 1, word_bytes: int = 0) -> Tiling:
    """The axes in words of `word` elements, with a fan if the `word_bytes` of a word in the result allow one."""
    is_huge = needs_64_bits(axes, limit)
    (size, stride, indexed, block, scale_stride), *outer = axes
    per_word = word if scale_stride and block == 1 else 1  # Scales that come in words too.
    inward = [(size // word, stride, indexed, max(block // word, 1), scale_stride)]
    inward += [(axis[0], axis[1] // word, axis[2], axis[3], axis[4] // per_word) for axis in outer]

    fan, inner, copies, inside = -1, 1, 1, 1
    for number, (size, stride, indexed, _, scale_stride) in enumerate(inward):
        if not (stride or indexed or scale_stride) and size > copies and inside * word_bytes >= _LEAST_FAN_BYTES:
            fan, inner, copies = number, inside, size
        inside *= size
    others = [axis for number, axis in enumerate(inward) if number != fan]
    return Tiling(inside // copies, (*divisor(inner), copies), *steps(others), is_huge)


def assertions(index: torch.Tensor | None) -> dict[str, Any]:
    """The launch options under which `locate` asserts that indices are in range."""
    return {} if index is None else {"debug": True, "sanitize_overflow": False}


@triton.jit
def locate(
    position: tl.tensor, index: tl.tensor, limit: tl.tensor, steps: tl.tuple, INDEXED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The places of each position's word and of its scale. An index out of range is asserted, and never followed."""
    word, scale = tl.zeros_like(position), tl.zeros_like(position)
    for axis in tl.static_range(len(steps)):
        turn = position
        if len(steps[axis][0]):
            position, turn = split(position, *steps[axis][0])
        if axis == INDEXED:
            chosen = tl.load(index + turn)
            is_valid = (chosen >= 0) & (chosen < limit)
            tl.device_assert(is_valid, "fanout-ops: index out of range")
            turn = tl.where(is_valid, chosen, 0).to(turn.dtype)
        if len(steps[axis][1]):
            word += turn * steps[axis][1][0]
        if len(steps[axis][2]):
            scale += split(turn, steps[axis][2][0], steps[axis][2][1])[0] * steps[axis][2][2]
    return word, scale
