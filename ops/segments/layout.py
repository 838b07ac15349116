"""The form in which every back end sees a call."""

from typing import NamedTuple

import torch


class Layout(NamedTuple):
    """Contiguous `[batches, rows, features]` on one side, and `[batches, segments, features]` on the other.

    The offsets are contiguous int64, with `segments + 1` entries for each batch or once for all. Their values are not
    trusted: every kernel clamps them, so that bad ones give bad numbers but never a stray access.
    """

    offsets_stride: int  # From one batch's offsets to the next one's.
    batches: int
    rows: int
    segments: int
    features: int
    row_shape: tuple[int, ...]
    segment_shape: tuple[int, ...]


def along_axis(vector: torch.Tensor, like: torch.Tensor, axis: int) -> torch.Tensor:
    """`vector`, whose last dimension is the axis, with dimensions of size 1 for the features of `like`."""
    return vector[(..., *[None] * (like.ndim - axis - 1))]
