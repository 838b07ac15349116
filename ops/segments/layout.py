"""The sizes of a call, and the checks that the real and the fake ops share. They make a direct call of an op safe."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune import size_bucket

from .._core.checks import differ, same_device
from .._torch_private.symbolic import holds


class Layout(NamedTuple):
    """Contiguous `[*leading, rows, *trailing]` on one side of an op, and the same with `segments` on the other.

    The offsets are contiguous int64, with `segments + 1` entries for each batch or once for all. Their values are not
    trusted: every kernel clamps them, so that bad ones give bad numbers but never a stray access.

    With `table_rows`, the offsets count the `rows` entries of an index. Those name rows of tensors that have
    `table_rows` of them, and are not trusted either. With `heads`, each entry has so many weights.
    """

    device: torch.device
    dtype: torch.dtype
    leading: tuple[int, ...]
    rows: int
    segments: int
    trailing: tuple[int, ...]
    shares_offsets: bool
    table_rows: int | None = None
    heads: int = 0

    @property
    def batches(self) -> int:
        return math.prod(self.leading)

    @property
    def features(self) -> int:
        return math.prod(self.trailing)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return *self.leading, self.rows, *self.trailing

    @property
    def segment_shape(self) -> tuple[int, ...]:
        return *self.leading, self.segments, *self.trailing

    def in_buckets(self) -> "Layout":
        """The largest call that shares a plan with this one."""
        table_rows = self.table_rows and size_bucket(self.table_rows)
        return self._replace(rows=size_bucket(self.rows), segments=size_bucket(self.segments), table_rows=table_rows)


class Routed(NamedTuple):
    """Stands for the offsets of a call whose rows are in any order: they count the entries of `order`."""

    offsets: Tensor
    order: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.offsets.shape

    def contiguous(self) -> "Routed":
        return Routed(self.offsets.contiguous(), self.order.contiguous())


def offsets_of(bounds: Tensor | Routed) -> Tensor:
    return bounds.offsets if isinstance(bounds, Routed) else bounds


def kind(tensor: Tensor, bounds: Tensor, axis: int, spare: int = 1) -> tuple[Hashable, ...]:
    """A `Layout` with only the buckets of its rows and segments. `bounds` has `spare` more entries than segments."""
    shape, counts = [*tensor.shape], [*bounds.shape]
    rows, segments = shape[axis], counts[-1] - spare
    # As `plans.buckets`, without the time of its call.
    shape[axis], counts[-1] = rows and (2 * rows - 1).bit_length(), segments > 0 and (2 * segments - 1).bit_length()
    return axis, segments < 0, *shape, *counts


def check(op: str, name: str, tensor: Tensor, offsets: Tensor | Routed, axis: int, rows: int | None = None) -> Layout:
    """The layout of a call in which `tensor` has rows along `axis` or, if `rows` is given, segments."""
    if isinstance(offsets, Routed):
        vector(op, "the route's offsets", offsets.offsets, tensor)
        sizes = check(op, name, tensor, offsets.offsets, axis, rows)
        if holds((ids := offsets.order.numel()) != sizes.rows):
            raise RuntimeError(f"{op}: route must have one id for each of the {sizes.rows} rows, got {ids}")
        vector(op, "the route's order", offsets.order, tensor, sizes.rows)
        return sizes._replace(table_rows=sizes.rows)
    shape = tuple(tensor.shape)
    if not 0 <= axis < len(shape):
        raise IndexError(f"{op}: axis must lie in [0, {len(shape) - 1}] in a call of the op itself, got {axis}")
    same_device(op, "offsets", offsets, name, tensor)
    *batch, entries = offsets.shape or (0,)
    if offsets.dtype != torch.int64 or holds(entries == 0) or (batch and differ(batch, shape[:axis])):
        raise RuntimeError(
            f"{op}: offsets must be as segment_offsets gives them, got {offsets.dtype} of shape {list(offsets.shape)}"
        )
    segments = entries - 1
    if rows is None:
        rows = shape[axis]
    elif holds(shape[axis] != segments):
        raise RuntimeError(f"{op}: {name} must have one entry for each of the {segments} segments, got {shape[axis]}")
    return Layout(tensor.device, tensor.dtype, shape[:axis], rows, segments, shape[axis + 1 :], not batch)


def companion(op: str, name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, first: Tensor) -> None:
    """Checks a further tensor of a call against the first."""
    same_device(op, name, tensor, "the data", first)
    if tensor.dtype != dtype or differ(tensor.shape, shape):
        raise RuntimeError(
            f"{op}: {name} must have shape {list(shape)} and dtype {dtype}, got {list(tensor.shape)} and {tensor.dtype}"
        )


def vector(op: str, name: str, index: Tensor, first: Tensor, entries: int | None = None) -> None:
    """Checks a part of a `Route` or of `Edges`. Without a number of `entries`, it holds offsets."""
    same_device(op, name, index, "the data", first)
    is_vector = index.dtype == torch.int64 and index.ndim == 1
    if not is_vector or holds(index.shape[0] == 0 if entries is None else index.shape[0] != entries):
        raise RuntimeError(
            f"{op}: {name} must be an int64 vector of {'1 or more' if entries is None else entries} entries, "
            f"got {index.dtype} of shape {list(index.shape)}"
        )


def size_from_values(op: str, name: str, tensor: Tensor, least: int = 0) -> Any:
    """In a fake op, a size that only the values tell. `name` is the argument that would have given it."""
    if tensor.is_meta:
        raise RuntimeError(f"{op}: meta tensors have no values to take the result's size from; give {name}")
    return torch.library.get_ctx().new_dynamic_size(min=least)


def along_axis(vector: Tensor, like: Tensor, axis: int) -> Tensor:
    """`vector`, whose last dimension is the axis, with dimensions of size 1 for the features of `like`."""
    return vector[(..., *[None] * (like.ndim - axis - 1))]


def counts_of(bounds: Tensor | Routed, like: Tensor, axis: int) -> Tensor:
    """Each segment's number of rows, and at least 1, to divide `like` by."""
    offsets = offsets_of(bounds)
    return along_axis((offsets[..., 1:] - offsets[..., :-1]).clamp(min=1), like, axis)
