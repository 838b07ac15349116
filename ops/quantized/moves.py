"""Repeats, gathers and windows in one form, so that one kernel serves them all.

A `Move` lists the loops that visit a result in order, and says which dimension of the source each of them steps along.
It holds no strides, so it also gives the shape of a fake result. `walk` binds it to memory.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .formats import WHOLE, scale_shape, stored_shape


class Loop(NamedTuple):
    size: int
    dim: int
    step: int = 1  # 0 repeats.
    indexed: bool = False  # Turn `i` is at `index[i]`.


@dataclass(frozen=True, eq=False)  # Moves are cached, and so is what follows from them: by identity, which is quick.
class Move:
    source: tuple[int, ...]
    result: tuple[int, ...]
    loops: tuple[Loop, ...]


def _along(shape: tuple[int, ...], dim: int, size: int, *loops: Loop) -> Move:
    """The move that runs `loops` in place of one dimension, which gets `size`."""
    plain = [Loop(length, number) for number, length in enumerate(shape)]
    return Move(shape, (*shape[:dim], size, *shape[dim + 1 :]), (*plain[:dim], *loops, *plain[dim + 1 :]))


def repeat(shape: tuple[int, ...], repeats: Sequence[int]) -> Move:
    new = len(repeats) - len(shape)
    result, loops = list(repeats[:new]), [Loop(count, 0, 0) for count in repeats[:new]]
    for dim, (size, count) in enumerate(zip(shape, repeats[new:], strict=True)):
        result.append(size * count)
        loops += Loop(count, dim, 0), Loop(size, dim)
    return Move(shape, tuple(result), tuple(loops))


def interleave(shape: tuple[int, ...], dim: int, count: int) -> Move:
    return _along(shape, dim, shape[dim] * count, Loop(shape[dim], dim), Loop(count, dim, 0))


def select(shape: tuple[int, ...], dim: int, count: int) -> Move:
    return _along(shape, dim, count, Loop(count, dim, indexed=True))


def unfold(shape: tuple[int, ...], dim: int, size: int, step: int) -> Move:
    windows = (shape[dim] - size) // step + 1
    starts = _along(shape, dim, windows, Loop(windows, dim, step))
    return Move(shape, (*starts.result, size), (*starts.loops, Loop(size, dim)))


def reshape(shape: tuple[int, ...], result: tuple[int, ...]) -> Move:
    return Move(shape, result, tuple(Loop(size, dim) for dim, size in enumerate(shape)))


@functools.lru_cache(maxsize=512)
def of_whole_bytes(move: Move, packing: int) -> Move | None:
    """The same move of packed codes as one of their bytes, if it leaves every code at its place in its byte."""
    length = move.source[-1]
    if move.loops[-1] != Loop(length, len(move.source) - 1) or (length % packing and length != move.result[-1]):
        return None
    if any(loop.dim == len(move.source) - 1 and loop.step for loop in move.loops[:-1]):
        return None
    source, result = stored_shape(move.source, packing), stored_shape(move.result, packing)
    return Move(source, result, (*move.loops[:-1], move.loops[-1]._replace(size=source[-1])))


class Axis(NamedTuple):
    """A loop in memory: turn `i` reads the code at `i * stride` and the scale at `i // block * scale_stride`."""

    size: int
    stride: int = 0
    indexed: bool = False
    block: int = 1
    scale_stride: int = 0

    @property
    def repeats(self) -> bool:
        return not (self.stride or self.scale_stride or self.indexed)


@functools.lru_cache(maxsize=512)
def walk(
    move: Move, strides: tuple[int, ...], unit: int = 1, block_shape: tuple[int, ...] | None = None
) -> tuple[Axis, ...]:
    """The fewest axes that make `move`, outermost first, counting `unit` to an element. Scales are contiguous."""
    blocks = block_shape or (WHOLE,) * len(strides)
    counts = scale_shape(move.source, blocks)
    axes = []
    for size, dim, step, indexed in move.loops:
        axis = Axis(size, strides[dim] * step * unit if step else 0, indexed)
        if step and counts[dim] > 1:
            axis = axis._replace(block=blocks[dim], scale_stride=math.prod(counts[dim + 1 :]))
        axes.append(axis)
    merged: list[Axis] = []
    for axis in (*axes, Axis(unit, 1)):
        if axis.size == 1 and not axis.indexed:
            continue
        while merged and (both := _merge(merged[-1], axis)):
            merged.pop()
            axis = both
        merged.append(axis)
    return tuple(merged) or (Axis(1, 1),)


def _merge(outer: Axis, inner: Axis) -> Axis | None:
    if outer.indexed or inner.indexed or outer.stride != inner.size * inner.stride:
        return None
    both = inner._replace(size=outer.size * inner.size)
    if not inner.scale_stride:
        return (
            both._replace(block=outer.block * inner.size, scale_stride=outer.scale_stride)
            if outer.scale_stride
            else both
        )
    scales_follow_on = outer.scale_stride * inner.block == inner.size * inner.scale_stride
    return both if outer.block == 1 and inner.size % inner.block == 0 and scales_follow_on else None


def in_codes(data: torch.Tensor, packing: int) -> tuple[torch.Tensor, tuple[int, ...]]:
    """`data`, and its strides counted in codes. Packed rows have such strides only if their bytes are adjacent."""
    if packing == 1:
        return data, data.stride()
    if data.stride(-1) != 1 and data.size(-1) > 1:
        data = data.contiguous()
    return data, (*[stride * packing for stride in data.stride()[:-1]], 1)


def as_rows(parts: Sequence[torch.Tensor], lengths: Sequence[int]) -> tuple[list[torch.Tensor], list[int]]:
    """The packed parts that are not empty, as matrices whose rows are adjacent bytes, and the codes in their rows."""
    matrices = [part.reshape(-1, part.size(-1)) for part, length in zip(parts, lengths, strict=True) if length]
    return [rows if rows.stride(1) == 1 else rows.contiguous() for rows in matrices], list(filter(None, lengths))
