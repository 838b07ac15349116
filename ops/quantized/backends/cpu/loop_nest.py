"""The loop nest that every CPU kernel runs: planes, rows, copies of a row, and the run of elements in it.

A thread writes one contiguous share of the result from front to back, so it may store a whole vector where only the
front of it is wanted: the rest is overwritten next.
"""

import array
import itertools
from typing import Any, NamedTuple

import torch

from ...._cpu.jit import inline
from ... import index_map as moves

LINE = 64
"""Shares are cut at multiples of so many elements, so that two threads do not write to one cache line."""

NOTHING = torch.empty(0, dtype=torch.int64, device="cpu")


class Axis(NamedTuple):
    size: int
    stride: int
    indexed: bool
    block: int
    scale_stride: int


class Nest(NamedTuple):
    depth: int  # How many axes the planes have.
    rows: Axis
    copies: int
    run: Axis


_FIELDS = len(Axis._fields)


def nest(axes: list[moves.Axis], strided_runs: bool) -> tuple[torch.Tensor, tuple[Any, ...]]:
    """A table of the outer axes, and the three inner ones, any of which may be of size 1, as a plain `Nest`."""
    _, stride, indexed, _, scale_stride = axes[0]
    is_run = not indexed and (stride or scale_stride if strided_runs else stride == 1)
    run = axes.pop(0) if is_run else (1, 1, False, 1, 0)
    copies = axes.pop(0)[0] if axes and not (axes[0][1] or axes[0][2] or axes[0][4]) else 1
    rows = axes.pop(0) if axes else (1, 0, False, 1, 0)
    planes = torch.frombuffer(array.array("q", itertools.chain(*axes)), dtype=torch.int64) if axes else NOTHING
    return planes, (len(axes), rows, copies, run)


@inline
def named(loops: Any) -> Nest:
    return Nest(loops[0], Axis(*loops[1]), loops[2], Axis(*loops[3]))


def span(data: torch.Tensor) -> int:
    """The bytes from the first element of `data` to the end of its last. A kernel may read any of them."""
    if data.is_contiguous():
        return data.nbytes
    steps = sum([(size - 1) * stride for size, stride in zip(data.shape, data.stride(), strict=True)])
    return (steps + 1) * data.element_size()


@inline
def locate_plane(loops: Any, planes: Any, index: Any, plane: int) -> tuple[int, int]:
    """Where a plane starts among the codes and among the scales."""
    code, scale = 0, 0
    for number in range(loops.depth):
        axis = planes + number * _FIELDS
        size, stride, indexed, block, scale_stride = axis[0], axis[1], axis[2], axis[3], axis[4]
        turn = plane
        if number + 1 < loops.depth:
            plane, turn = divide(plane, size)
        if indexed:
            turn = index[turn]
        code += turn * stride
        if scale_stride:
            scale += divide(turn, block)[0] * scale_stride
    return code, scale


@inline
def divide(dividend: int, divisor: int) -> tuple[int, int]:
    """`divmod` of numbers that are not negative, without a division where the answer is plain."""
    if divisor == 1:
        return dividend, 0
    if dividend < divisor:
        return 0, dividend
    quotient = dividend // divisor
    return quotient, dividend - quotient * divisor


@inline
def rows_that_fit(rows: int, row_size: int, room: int) -> int:
    return rows if rows * row_size <= room else max(room, 0) // row_size
