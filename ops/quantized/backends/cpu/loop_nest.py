"""The loop nest that every CPU kernel runs: planes, rows, copies of a row, and the run of elements in it.

A thread writes one contiguous slice of the result from front to back, so it may store a whole vector where only the
front of it is wanted: the rest is overwritten next.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...._cpu.jit import inline
from ...._cpu.pointer import pointer_to
from ...index_map import Axis

LINE = 64
"""Threads' slices are cut at multiples of so many elements, so that no two write to one cache line."""

_FIELDS = len(Axis._fields)


class LoopNest(NamedTuple):
    planes: Any  # Points to the outer axes, from the inside out.
    index: Any
    plane_axes: int
    rows: Axis
    copies: int
    run: Axis


class Levels(NamedTuple):
    """A `LoopNest` on the host. Any of the inner three may be of size 1."""

    planes: tuple[int, ...]  # The fields of the outer axes, one after the other.
    rows: Axis
    copies: int
    run: Axis

    @property
    def inner(self) -> tuple[Any, ...]:
        """What `assembled` takes."""
        return len(self.planes) // _FIELDS, tuple(self.rows), self.copies, tuple(self.run)


def levels(inward: Sequence[Axis], strided_runs: bool) -> Levels:
    def repeats(axis: Axis) -> bool:
        return not (axis.is_indexed or axis.stride or axis.scale_stride)

    axes = list(inward)
    has_run = not axes[0].is_indexed and (not repeats(axes[0]) if strided_runs else axes[0].stride == 1)
    run = axes.pop(0) if has_run else Axis(1, 1)
    copies = axes.pop(0).size if axes and repeats(axes[0]) else 1
    rows = axes.pop(0) if axes else Axis(1, 0)
    return Levels(tuple(itertools.chain(*axes)), rows, copies, run)


@inline
def assembled(planes: int, index: int, inner: Any) -> LoopNest:
    """From the addresses of two arrays of int64."""
    plane_axes, rows, copies, run = inner
    return LoopNest(
        pointer_to(planes, "int64"), pointer_to(index, "int64"), plane_axes, Axis(*rows), copies, Axis(*run)
    )


@inline
def locate_plane(nest: Any, plane: int) -> tuple[int, int]:
    """Where a plane starts among the codes and among the scales."""
    code = 0
    scale = 0
    for number in range(nest.plane_axes):
        fields = nest.planes + number * _FIELDS
        axis = Axis(fields[0], fields[1], fields[2], fields[3], fields[4])
        iteration = plane
        if number + 1 < nest.plane_axes:
            plane, iteration = divide(plane, axis.size)
        if axis.is_indexed:
            iteration = nest.index[iteration]
        code += iteration * axis.stride
        if axis.scale_stride:
            scale += divide(iteration, axis.block)[0] * axis.scale_stride
    return code, scale


@inline
def source_row(nest: Any, row: int) -> int:
    return nest.index[row] if nest.rows.is_indexed else row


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
