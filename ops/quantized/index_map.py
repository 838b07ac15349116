"""Repeats, gathers and windows in one form, so that one kernel serves them all.

A `Move` lists the loops that visit a result in order, and says which dimension of the source each of them steps along.
It holds no strides, so it also gives the shape of a fake result. `walk` binds it to memory.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from autotune import Bucket, is_worth_tuning, size_bucket

from .formats import scale_shape, stored_shape

# Loops and axes are made at each call, and so are plain tuples.
Loop = tuple[int, int, int, bool]
"""`(size, dim, step, indexed)`. A step of 0 repeats, and turn `i` of an indexed loop is at `index[i]`."""
Axis = tuple[int, int, bool, int, int]
"""A loop in memory, `(size, stride, indexed, block, scale_stride)`: turn `i` reads the code at `i * stride` and the
scale at `i // block * scale_stride`."""


class Move(NamedTuple):
    source: tuple[int, ...]
    result: tuple[int, ...]
    loops: list[Loop]


def reshape(shape: tuple[int, ...], result: tuple[int, ...]) -> Move:
    return Move(shape, result, [(size, dim, 1, False) for dim, size in enumerate(shape)])


def _along(shape: tuple[int, ...], dim: int, size: int, *loops: Loop) -> Move:
    """The move that runs `loops` in place of one dimension, which gets `size`."""
    move = reshape(shape, (*shape[:dim], size, *shape[dim + 1 :]))
    move.loops[dim : dim + 1] = loops
    return move


def repeat(shape: tuple[int, ...], repeats: Sequence[int]) -> Move:
    loops, result, dim = [], [], len(shape) - len(repeats)
    for count in repeats:
        size = shape[dim] if dim >= 0 else 1
        if type(count) is not int or count != 1:  # Comparing a symbolic size would tie a trace to the outcome.
            loops.append((count, 0, 0, False))
        if dim >= 0 and (type(size) is not int or size != 1 or dim + 1 == len(shape)):
            loops.append((size, dim, 1, False))
        result.append(size * count)
        dim += 1
    return tuple.__new__(Move, (shape, tuple(result), loops))  # Spares small calls the frame of `Move.__new__`.


def interleave(shape: tuple[int, ...], dim: int, count: int) -> Move:
    dim %= len(shape)
    return _along(shape, dim, shape[dim] * count, (shape[dim], dim, 1, False), (count, dim, 0, False))


def select(shape: tuple[int, ...], dim: int, index: torch.Tensor) -> Move:
    dim %= len(shape)
    return _along(shape, dim, index.numel(), (index.numel(), dim, 1, True))


def unfold(shape: tuple[int, ...], dim: int, size: int, step: int) -> Move:
    dim %= len(shape)
    windows = (shape[dim] - size) // step + 1
    _, starts, loops = _along(shape, dim, windows, (windows, dim, step, False))
    return Move(shape, (*starts, size), [*loops, (size, dim, 1, False)])


def of_whole_bytes(move: Move, packing: int) -> Move | None:
    """The same move of packed codes as one of their bytes, if it leaves every code at its place in its byte."""
    length, last, (*outer, inner) = move.source[-1], len(move.source) - 1, move.loops
    if inner != (length, last, 1, False) or (length % packing and length != move.result[-1]):
        return None
    if any(dim == last and step for _, dim, step, _ in outer):
        return None
    source, result = stored_shape(move.source, packing), stored_shape(move.result, packing)
    return Move(source, result, [*outer, (source[-1], last, 1, False)])


def bucket(move: Move, bits: int, device: torch.device, **kind: Any) -> Bucket:
    """What the best config depends on. Strides are left out, so that a workload line can state all of it."""
    total, run, copies, is_run = 1, 1, 1, True
    for size, _, step, indexed in reversed(move.loops):
        size = size_bucket(size or 1)
        is_run = is_run and not indexed and (step == 1 or size == 1)
        total, run, copies = total * size, run * size if is_run else run, copies if step else copies * size
    sizes = {"bytes": total * bits // 8, "run_bytes": min(run * bits // 8, 4096), "copies": min(copies, 16)}
    kind |= {"narrow": sizes["run_bytes"] < 16, "indexed": any(loop[3] for loop in move.loops)}
    return Bucket(device, kind, sizes, is_worth_tuning(sizes["bytes"]))


def walk(move: Move, strides: Sequence[int], unit: int = 1, block_shape: Sequence[int] = ()) -> list[Axis]:
    """The fewest axes that make `move`, from the inside out, counting `unit` to an element. Scales are contiguous."""
    counts = block_shape and scale_shape(move.source, block_shape)
    axes: list[Axis] = [(unit, 1, False, 1, 0)] if unit > 1 else []
    for size, dim, step, indexed in reversed(move.loops):
        if size == 1 and not indexed:
            continue
        stride, block, scale_stride = step and strides[dim] * step * unit, 1, 0
        if counts and step and counts[dim] > 1:
            block, scale_stride = block_shape[dim], math.prod(counts[dim + 1 :])
        while axes and not indexed:
            inner_size, inner_stride, inner_indexed, inner_block, inner_scale_stride = axes[-1]
            if inner_indexed or stride != inner_size * inner_stride:
                break
            if not inner_scale_stride:
                block = block * inner_size if scale_stride else 1
            elif block == 1 and divmod(inner_size, inner_block) == (scale_stride / inner_scale_stride, 0):
                block, scale_stride = inner_block, inner_scale_stride
            else:
                break
            size, stride = size * inner_size, inner_stride
            axes.pop()
        axes.append((size, stride, indexed, block, scale_stride))
    return axes or [(1, 1, False, 1, 0)]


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
