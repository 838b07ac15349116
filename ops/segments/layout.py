"""The sizes of a segment op's call, and the form of its bounds."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune import size_bucket

from .._core.checks import differ, same_device
from .._core.symbols import pinned
from .._torch_private.symbolic import holds

MOST_ROWS = 2**62
MOST_SEGMENTS = 2**40  # Their offsets alone would take 8 TiB.


class Layout(NamedTuple):
    """Contiguous `[*leading, rows, *trailing]` on one side of an op, and the same with `segments` on the other.

    Either count is `None` while only the values of the bounds can tell it.

    The offsets are contiguous int64, with `segments + 1` entries for each batch or once for all. Every kernel clamps
    them, so that bad ones give bad numbers but never a stray access.

    With `table_rows`, the offsets count the `rows` entries of an index. Those name rows of tensors that have
    `table_rows` of them, and are clamped too. With `heads`, each entry has so many weights.
    """

    device: torch.device
    dtype: torch.dtype
    leading: tuple[int, ...]
    rows: Any
    segments: Any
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
    def has_feature_heads(self) -> bool:
        """Whether each feature is a head, so that kernels take several heads as one vector."""
        return 1 < self.heads == self.features

    @property
    def row_shape(self) -> tuple[int, ...]:
        return *self.leading, self.rows, *self.trailing

    @property
    def segment_shape(self) -> tuple[int, ...]:
        return *self.leading, self.segments, *self.trailing

    def in_buckets(self) -> "Layout":
        """The largest call that shares a launcher with this one, in plain ints."""
        rows, segments, table_rows = (
            None if size is None else size_bucket(size) for size in (self.rows, self.segments, self.table_rows)
        )
        sizes = (pinned(self.leading), rows, segments, pinned(self.trailing))
        return Layout(self.device, self.dtype, *sizes, self.shares_offsets, table_rows, int(self.heads))


class Bounds(NamedTuple):
    """How a call gives its segments. Errors start with `op`, and call the tensor `name`."""

    form: str  # `lengths`, `offsets`, `indices`, or `trusted`: int64 offsets whose values nothing checks.
    dtype: torch.dtype = torch.int64
    unsafe: bool = True
    op: str = ""
    name: str = ""


TRUSTED = Bounds("trusted")


class Segments(NamedTuple):
    """Trusted offsets, as derivatives pass them on. With an `order`, they count its entries, which name rows."""

    axis: int
    offsets: Tensor
    order: Tensor | None = None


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


def check_count(op: str, name: str, value: int | None, most: int) -> None:
    if value is not None and not isinstance(value, torch.SymInt) and not 0 <= value <= most:
        raise RuntimeError(f"{op}: {name} must lie in [0, {most}], got {value}")


def size_from_values(op: str, name: str, tensor: Tensor, least: int = 0) -> Any:
    """In a fake op, a size that only the values tell. `name` is the argument that would have given it.

    It must be a size of a result, as a tracer cannot find it in a sum.
    """
    if tensor.is_meta:
        raise RuntimeError(f"{op}: meta tensors have no values to take the result's size from; give {name}")
    return torch.library.get_ctx().new_dynamic_size(min=least)


def along_axis(vector: Tensor, like: Tensor, axis: int) -> Tensor:
    """`vector`, whose last dimension is the axis, with dimensions of size 1 for the features of `like`."""
    features = like.ndim - axis - 1
    return vector[(..., *[None] * features)] if features else vector  # A vectorized Hessian cannot batch an alias.


def counts_of(offsets: Tensor, like: Tensor, axis: int) -> Tensor:
    """Each segment's number of rows, and at least 1, to divide `like` by."""
    return along_axis((offsets[..., 1:] - offsets[..., :-1]).clamp(min=1), like, axis)


def is_empty(offsets: Tensor, like: Tensor, axis: int) -> Tensor:
    """A mask of the empty segments of `like`."""
    return along_axis(offsets[..., 1:] <= offsets[..., :-1], like, axis)
