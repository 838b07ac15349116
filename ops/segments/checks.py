"""Checks of dtypes and shapes, shared by the real and the fake ops. They make a direct call of an op safe too."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._core.checks import differ, dtype, remembered, same_device
from .._core.dtypes import FLOATS, INDICES, INEXACT, INTEGERS
from .._torch_private.symbolic import holds
from .layout import Layout

NUMBERS = (*INEXACT, *INTEGERS)
ORDERED = (*FLOATS, *INTEGERS)
DTYPES = {"sum": NUMBERS, "mean": INEXACT, "prod": NUMBERS, "max": ORDERED, "min": ORDERED}

FORMS = ("lengths", "offsets", "indices")


def initial(op: str, value: complex, of: torch.dtype) -> None:
    if isinstance(value, complex):
        fits = of.is_complex
    elif of in INEXACT:
        fits = not math.isfinite(value) or abs(value) <= torch.finfo(of).max
    else:
        fits = torch.iinfo(of).min <= value <= torch.iinfo(of).max and value == int(value)
    if not fits:
        raise RuntimeError(f"{op}: initial must be a value that the data's {of} can hold, got {value}")


@remembered
def bounds(
    op: str, name: str, given: torch.Tensor, form: str, leading: Sequence[int], rows: int | None, segments: int | None
) -> int | None:
    """Checks the user's bounds, and gives the number of segments unless that depends on their values."""
    dtype(op, name, given, INDICES)
    shape = given.shape
    if len(shape) != 1 and (not shape or differ(shape[:-1], leading)):
        batched = f", or have the data's {list(leading)} before its last dimension" if leading else " when axis is 0"
        raise RuntimeError(f"{op}: {name} must be 1-D{batched}, got shape {list(shape)}")
    if form == "indices":
        if rows is not None and holds(shape[-1] != rows):
            raise RuntimeError(f"{op}: {name} must have one entry for each of the {rows} rows, got {shape[-1]}")
        return segments
    count = shape[-1] - 1 if form == "offsets" else shape[-1]
    if holds(count < 0):
        raise RuntimeError(f"{op}: {name} must have at least one entry, got shape {list(shape)}")
    if segments is not None and holds(count != segments):
        raise RuntimeError(f"{op}: num_segments is {segments}, but {name} describes {count} segments")
    return count


def layout(
    op: str, name: str, tensor: torch.Tensor, offsets: torch.Tensor, axis: int, rows: int | None = None
) -> Layout:
    """The layout of a call in which `tensor` has rows along `axis` or, if `rows` is given, segments."""
    shape = tuple(tensor.shape)
    if not 0 <= axis < len(shape):
        raise IndexError(f"{op}: axis must lie in [0, {len(shape) - 1}] in a call of the op itself, got {axis}")
    leading, trailing = shape[:axis], shape[axis + 1 :]
    same_device(op, "offsets", offsets, name, tensor)
    *batch, entries = offsets.shape or (0,)
    if offsets.dtype != torch.int64 or holds(entries == 0) or (batch and differ(batch, leading)):
        raise RuntimeError(
            f"{op}: offsets must be as segment_offsets gives them, got {offsets.dtype} of shape {list(offsets.shape)}"
        )
    segments = entries - 1
    if rows is None:
        rows = shape[axis]
    elif holds(shape[axis] != segments):
        raise RuntimeError(f"{op}: {name} must have one entry for each of the {segments} segments, got {shape[axis]}")
    row_shape, segment_shape = (*leading, rows, *trailing), (*leading, segments, *trailing)
    sizes = (math.prod(leading), rows, segments, math.prod(trailing))
    return Layout(entries if batch else 0, *sizes, row_shape, segment_shape)


def companion(
    op: str, name: str, tensor: torch.Tensor, shape: Sequence[int], of: torch.dtype, first: torch.Tensor
) -> None:
    """Checks a further tensor of a call against the first."""
    same_device(op, name, tensor, "the data", first)
    if tensor.dtype != of or differ(tensor.shape, shape):
        raise RuntimeError(
            f"{op}: {name} must have shape {list(shape)} and dtype {of}, got {list(tensor.shape)} and {tensor.dtype}"
        )


def size_from_values(op: str, name: str, tensor: torch.Tensor, least: int = 0) -> Any:
    """In a fake op, a size that only the values tell. `name` is the argument that would have given it."""
    if tensor.is_meta:
        raise RuntimeError(f"{op}: meta tensors have no values to take the result's size from; give {name}")
    return torch.library.get_ctx().new_dynamic_size(min=least)
