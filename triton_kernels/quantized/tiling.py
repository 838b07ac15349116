"""How programs divide a result, and find the source of each of its words.

A copy is given as axes `(size, stride, is_indexed, block, scale_stride)`, from the inside out, that visit the result in
order. Iteration `i` of an axis, or `index[i]` if it is indexed, adds `i * stride` to the offset of the code and
`i // block * scale_stride` to that of the scale.

One axis that only repeats is taken out as the fan-out: a program loads its tile once, and stores it to several of the
copies. The other axes number the positions, each of which is a word of one or more lanes.

The functions for the host run when a plan is made, so their sizes may be symbolic: they only compute and compare.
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

_LEAST_FAN_OUT_BYTES = 512  # A warp's stores to one copy must fill whole sectors.
INT32_REACH = 2**31 - 2**20  # With room for the positions of a last tile that are masked off.

ASSERTING = {"debug": True, "sanitize_overflow": False}
"""The launch options under which `tl.device_assert` is compiled in."""


class Config(NamedTuple):
    vectors: int  # That a thread loads.
    copies: int  # The most that a program stores.
    num_warps: int


class PackedConfig(NamedTuple):
    block: int  # The bytes that a program writes.
    num_warps: int


class Tiling(NamedTuple):
    """Counted in words."""

    positions: int
    fan_out: tuple[int, int, int]  # The positions inside that axis as a `divisor`, and the number of copies.
    steps: Steps
    indexed: int  # The number of that axis, or -1.


def widest_word(axes: Sequence[Axis], start: int, most: int) -> int:
    """How many adjacent elements, a power of two up to `most`, are aligned everywhere and never span two blocks."""
    (size, stride, is_indexed, block, _), *outer = axes
    if is_indexed or stride != 1:
        return 1
    multiples = [start, size, block if block > 1 else 0, *(axis[1] for axis in outer)]
    word = most
    while word > 1 and sum([multiple % word for multiple in multiples]) != 0:
        word //= 2
    return word


def needs_64_bits(axes: Sequence[Axis], limit: int) -> bool:
    codes = 0
    scales = 0
    for size, stride, is_indexed, _, scale_stride in axes:
        codes += (limit if is_indexed else size) * stride
        scales += (limit if is_indexed else size) * scale_stride
    return any(reach >= INT32_REACH for reach in (codes, scales, math.prod(axis[0] for axis in axes)))


def steps(inward: Sequence[Axis]) -> tuple[Steps, int]:
    """The steps of these axes, and the number of the indexed one or -1."""
    kept = [axis for axis in inward if axis[2] or axis[0] > 1] or [(1, 1, False, 1, 0)]
    all_steps = []
    indexed = -1
    for number, (size, stride, is_indexed, block, scale_stride) in enumerate(kept):
        sizes = divisor(size) if number + 1 < len(kept) else ()
        scales = (*divisor(block), scale_stride) if scale_stride else ()
        all_steps.append((sizes, (stride,) if stride else (), scales))
        if is_indexed:
            indexed = number
    return tuple(all_steps), indexed


def tile(axes: Sequence[Axis], word: int, word_bytes: int) -> Tiling:
    """The axes in words of `word` elements, with a fan-out if the `word_bytes` of a word in the result allow one."""
    (size, stride, is_indexed, block, scale_stride), *outer = axes
    scales_in_word = word if scale_stride and block == 1 else 1
    inward = [(size // word, stride, is_indexed, max(block // word, 1), scale_stride)]
    for size, stride, is_indexed, block, scale_stride in outer:
        inward.append((size, stride // word, is_indexed, block, scale_stride // scales_in_word))

    fanned = -1
    inside_fanned = 1
    copies = 1
    inside = 1
    for number, (size, stride, is_indexed, _, scale_stride) in enumerate(inward):
        only_repeats = not (is_indexed or stride or scale_stride)
        if only_repeats and size > copies and inside * word_bytes >= _LEAST_FAN_OUT_BYTES:
            fanned = number
            inside_fanned = inside
            copies = size
        inside *= size
    others = [axis for number, axis in enumerate(inward) if number != fanned]
    return Tiling(inside // copies, (*divisor(inside_fanned), copies), *steps(others))


def assertions(index: torch.Tensor | None) -> dict[str, Any]:
    """The launch options under which a kernel asserts that an index, if it has one, is in range."""
    return {} if index is None else ASSERTING


@triton.jit
def locate(
    position: tl.tensor, index: tl.tensor, limit: tl.tensor, steps: tl.tuple, INDEXED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of each position's word and of its scale. An index out of range is asserted, and never followed."""
    word = tl.zeros_like(position)
    scale = tl.zeros_like(position)
    for axis in tl.static_range(len(steps)):
        iteration = position
        if len(steps[axis][0]):
            position, iteration = split(position, *steps[axis][0])
        if axis == INDEXED:
            chosen = tl.load(index + iteration)
            is_valid = (chosen >= 0) & (chosen < limit)
            tl.device_assert(is_valid, "fanout-ops: index out of range")
            iteration = tl.where(is_valid, chosen, 0).to(iteration.dtype)
        if len(steps[axis][1]):
            word += iteration * steps[axis][1][0]
        if len(steps[axis][2]):
            scale += split(iteration, steps[axis][2][0], steps[axis][2][1])[0] * steps[axis][2][2]
    return word, scale
