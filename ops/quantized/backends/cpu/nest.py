"""The loop nest that every CPU kernel runs: planes, rows, copies of a row, and the run of elements in it.

A thread writes one contiguous share of the result from front to back, so it may store a whole vector where only the
front of it is wanted: the rest is overwritten next.
"""

import functools
from typing import Any, NamedTuple

import torch

from ...._cpu.jit import inline
from ...moves import Axis

LINE = 64
"""Shares are cut at multiples of so many elements, so that two threads do not write to one cache line."""

_FIELDS = len(Axis._fields)


class Nest(NamedTuple):
    depth: int  # How many axes the planes have.
    rows: Axis
    copies: int
    run: Axis


@functools.lru_cache(maxsize=512)
def nest(axes: tuple[Axis, ...], strided_runs: bool) -> tuple[Nest, torch.Tensor]:
    """The three inner axes, any of which may be of size 1, and a table of the others from the inside out."""
    rest = list(axes)
    last = rest[-1]
    is_run = not (last.indexed or last.repeats) and (strided_runs or last.stride == 1)
    run = rest.pop() if is_run else Axis(1, 1)
    copies = rest.pop().size if rest and rest[-1].repeats else 1
    rows = rest.pop() if rest else Axis(1)
    return Nest(len(rest), rows, copies, run), torch.tensor(rest[::-1], dtype=torch.int64, device="cpu")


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
