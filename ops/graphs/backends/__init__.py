"""The SDDMM and the sort of a graph on Triton, on the CPU and in plain torch. The SpMM is a segment reduction."""

from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from autotune import Bucket

from ..._core import backends
from ...segments.backends import tuning
from ...segments.layout import Layout
from ...segments.passes import Reduction, Tensors

Formula = Literal["dot", "chosen", "add"]
"""What an SDDMM gives for a head: the dot product of a source's and a target's features, the same over only the
features that won a maximum or minimum, or the sum of the one feature that each has."""

Pair = tuple[Tensor, Tensor]
"""Of the sources, and of the targets."""


class Ids(NamedTuple):
    """A graph before its sort."""

    source: Tensor  # int32 or int64 `[given]`, with any stride. Its values are not yet checked.
    target: Tensor
    given: int
    num_sources: int
    num_targets: int
    edge_index: Tensor | None = None  # If the two are its rows. It may hold no padding.
    loops: int | None = None  # Self-loops for so many nodes follow the given edges, whose own become padding.


class Sddmm(Protocol):
    def __call__(
        self, offsets: Tensor, sources: Tensor, order: Tensor, data: Tensors, shape: tuple[int, ...], /
    ) -> Tensor:
        """One number for each edge and head, and 0 for padding. No tensor is empty, and all are contiguous.

        `data` is the rows of the sources and of the targets. For `chosen`, the output of the maximum or minimum and its
        weights follow.
        """


class Backend(Protocol):
    def bind_sddmm(self, layout: Layout, formula: Formula) -> Sddmm: ...

    def sort_keys(self, ids: Ids) -> Pair:
        """Both ends of each edge as new int64 vectors, with −1 in both for padding. It checks the ids' range."""

    def neighbours(self, ids: Ids, keys: Pair, offsets: Tensor, order: Tensor, back_order: Tensor) -> Pair:
        """The sources' keys in the `order` by target, and the targets' in the `back_order`. It may overwrite `keys`."""


def backend(device: torch.device) -> Backend:
    return backends.backend("ops.graphs", device)


def sddmm_bucket(layout: Layout, formula: Formula) -> Bucket:
    return tuning.bucket(layout, Reduction(formula), None)


if TYPE_CHECKING:
    from . import cpu, gpu, portable

    _IMPLEMENTATIONS: tuple[Backend, ...] = (cpu, gpu, portable)
