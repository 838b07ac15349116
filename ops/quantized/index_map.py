"""Repeats, gathers, windows and slices in one form, so that one kernel serves them all.

An `IndexMap` lists the loops that visit a result in order, and says which dimension of the source each steps along. It
holds no strides and asks nothing of its sizes, so it also gives the shape of a fake result. `to_axes` binds it to
memory. All of this runs when a plan is made, on symbolic sizes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from autotune import Bucket, is_worth_tuning, size_bucket

from .formats import scale_shape, stored_shape


class Loop(NamedTuple):
    """Iteration `i` is at `i * step` along `dim`, so a step of 0 repeats. An indexed loop is at `index[i]`."""

    size: int
    dim: int
    step: int
    is_indexed: bool = False


class IndexMap(NamedTuple):
    source: tuple[int, ...]
    result: tuple[int, ...]
    loops: tuple[Loop, ...]  # From the outside in.
    skipped: int = 0  # The codes of a byte that lie before each row of a packed source.

    @property
    def indexed_dim(self) -> int | None:
        return next((loop.dim for loop in self.loops if loop.is_indexed), None)


class Axis(NamedTuple):
    """A loop in memory: iteration `i` reads the code at `i * stride`, and the scale at `i // block * scale_stride`."""

    size: int
    stride: int
    is_indexed: bool = False
    block: int = 1
    scale_stride: int = 0


def identity(shape: Sequence[int]) -> IndexMap:
    return IndexMap(tuple(shape), tuple(shape), tuple(Loop(size, dim, 1) for dim, size in enumerate(shape)))


def repeat(shape: Sequence[int], repeats: Sequence[int]) -> IndexMap:
    new_dims = len(repeats) - len(shape)
    loops = [Loop(count, 0, 0) for count in repeats[:new_dims]]
    result = list(repeats[:new_dims])
    for dim, (size, count) in enumerate(zip(shape, repeats[new_dims:], strict=True)):
        loops += [Loop(count, dim, 0), Loop(size, dim, 1)]
        result.append(size * count)
    return IndexMap(tuple(shape), tuple(result), tuple(loops))


def interleave(shape: Sequence[int], counts: dict[int, int]) -> IndexMap:
    """Puts `counts[dim]` copies of each slice along `dim` next to each other."""
    loops = []
    for dim, size in enumerate(shape):
        loops.append(Loop(size, dim, 1))
        if dim in counts:
            loops.append(Loop(counts[dim], dim, 0))
    result = tuple(size * counts.get(dim, 1) for dim, size in enumerate(shape))
    return IndexMap(tuple(shape), result, tuple(loops))


def select(shape: Sequence[int], dim: int, indices: int) -> IndexMap:
    return _with_loop(shape, Loop(indices, dim, 1, is_indexed=True))


def unfold(shape: Sequence[int], dim: int, size: int, step: int) -> IndexMap:
    starts = _with_loop(shape, Loop((shape[dim] - size) // step + 1, dim, step))
    return IndexMap(starts.source, (*starts.result, size), (*starts.loops, Loop(size, dim, 1)))


def _with_loop(shape: Sequence[int], loop: Loop) -> IndexMap:
    loops = list(identity(shape).loops)
    loops[loop.dim] = loop
    return IndexMap(tuple(shape), tuple(each.size for each in loops), tuple(loops))


def of_bytes(index_map: IndexMap, packing: int) -> IndexMap | None:
    """A map of packed codes as one of their bytes, if it leaves every code at its position in its byte."""
    source, result, (*outer, inner), skipped = index_map
    last = len(source) - 1
    if skipped or (inner.dim, inner.step, inner.is_indexed) != (last, 1, False):
        return None
    if any(loop.dim == last and loop.step for loop in outer) or (source[-1] != result[-1] and source[-1] % packing):
        return None
    source = stored_shape(source, packing)
    return IndexMap(source, stored_shape(result, packing), (*outer, Loop(source[-1], last, 1)))


def bucket(index_map: IndexMap, bits: int, device: torch.device, **exact: Any) -> Bucket:
    """What the best config depends on. Strides are left out, so that a workload line can state all of it."""
    run = 1
    for loop in reversed(index_map.loops):
        if loop.is_indexed or (loop.step != 1 and loop.size != 1):
            break
        run = loop.size * run
    sizes = {
        "bytes": size_bucket(elements(index_map.result)) * bits // 8,
        "run_bytes": min(size_bucket(run) * bits // 8, 4096),
        "copies": min(size_bucket(math.prod(loop.size for loop in index_map.loops if not loop.step)), 16),
    }
    exact |= {"narrow": sizes["run_bytes"] < 16, "indexed": index_map.indexed_dim is not None}
    return Bucket(device, exact, sizes, is_worth_tuning(sizes["bytes"]))


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Those of a contiguous tensor that is not empty, as the very products that `to_axes` compares them with."""
    strides = [1]
    for size in reversed(shape):
        strides.append(size * strides[-1])
    return tuple(reversed(strides[:-1]))


def elements(shape: Sequence[int]) -> int:
    """`math.prod`, by way of those products, so that a plan computes each once."""
    return dense_strides((1, *shape))[0]


def to_axes(index_map: IndexMap, strides: Sequence[int], unit: int = 1, block_shape: Sequence[int] = ()) -> list[Axis]:
    """The fewest axes that make `index_map`, from the inside out, with `unit` to an element. Scales are contiguous."""
    counts = scale_shape(index_map.source, block_shape)
    scale_strides = dense_strides(counts)
    axes = []
    for size, dim, step, is_indexed in reversed(index_map.loops):
        if not step and size == 1:
            continue
        axis = Axis(size, strides[dim] * step if step else 0, is_indexed)
        if counts and step and counts[dim] > 1:
            axis = axis._replace(block=block_shape[dim], scale_stride=scale_strides[dim])
        axes.append(axis)
    axes = [axis._replace(stride=axis.stride * unit) for axis in _merged(axes)]
    # Each question about a size is a guard of the plan, so only the merged axes are asked whether they are 1.
    axes = _merged([Axis(unit, 1), *axes] if unit > 1 else axes)
    return _merged(axis for axis in axes if axis.is_indexed or axis.size != 1) or [Axis(1, 1)]


def _merged(inward: Iterable[Axis]) -> list[Axis]:
    axes: list[Axis] = []
    for axis in inward:
        while axes and (both := _as_one(axis, axes[-1])):
            axis = both
            axes.pop()
        axes.append(axis)
    return axes


def _as_one(outer: Axis, inner: Axis) -> Axis | None:
    if outer.is_indexed or inner.is_indexed or outer.stride != inner.size * inner.stride:
        return None
    size = outer.size * inner.size
    if not inner.scale_stride:
        return Axis(
            size, inner.stride, False, outer.block * inner.size if outer.scale_stride else 1, outer.scale_stride
        )
    if outer.block != 1 or inner.size % inner.block:
        return None
    return inner._replace(size=size) if outer.scale_stride == inner.size // inner.block * inner.scale_stride else None
