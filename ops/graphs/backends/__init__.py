"""The SDDMM and the sort of a graph on Triton, on the CPU and in plain torch. The SpMM is a segment reduction."""

from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from autotune import Bucket

from ..._core import backends
from ...segments.backends import tuning
from ...segments.layout import Layout
from ...segments.passes import Message, Reduction, Tensors


class Formula(NamedTuple):
    """An SDDMM's term for each feature of an edge, from the rows `source` and `target` of its two ends.

    | `name`         | Term                                                              | Summed over a head |
    |----------------|-------------------------------------------------------------------|--------------------|
    | `dot`          | `source * target`                                                 | Yes                |
    | `add`          | `source + target`                                                 | No                 |
    | `weights_grad` | `source * target`, where the gradient `target` reaches the message | Yes                |
    | `addend_grad`  | `target`, likewise                                                | No                 |
    | `score`        | `leaky_relu(source + target + addend) * vector`                   | Yes                |
    | `score_grad`   | Its derivative by the addend, times the weights                   | No                 |
    """

    name: Literal["dot", "add", "weights_grad", "addend_grad", "score", "score_grad"]
    message: Message = Message()
    has_output: bool = False  # That of a maximum or minimum, whose gradient reaches only the messages that attain it.

    def sums(self, layout: Layout) -> bool:
        """A head of one feature has nothing to sum."""
        return self.name in ("dot", "weights_grad", "score") and not layout.has_feature_heads


class Operands(NamedTuple):
    """Contiguous and not empty. Those that the formula lacks are `None`."""

    source: Tensor
    target: Tensor
    output: Tensor | None = None
    weights: Tensor | None = None
    addend: Tensor | None = None
    vector: Tensor | None = None
    negative_slope: float = 0.0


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
        self, offsets: Tensor, sources: Tensor, order: Tensor, operands: Operands, shape: tuple[int, ...], /
    ) -> Tensor:
        """One number for each edge and head, or for each edge and feature. Padding gets 0."""


class Backend(Protocol):
    def bind_sddmm(self, layout: Layout, formula: Formula) -> Sddmm: ...

    def plan_sort(self, device: torch.device, ids: Ids, edges: int) -> Tensors:
        """The steps that check the ids' range, and give the tensors of an `Edges`. `edges` includes any self-loops."""


def backend(device: torch.device) -> Backend:
    return backends.backend("ops.graphs", device)


def sddmm_bucket(layout: Layout, formula: Formula) -> Bucket:
    name = f"chosen_{formula.name}" if formula.has_output else formula.name
    return tuning.bucket(layout, Reduction(name, message=formula.message), None)


if TYPE_CHECKING:
    from . import cpu, gpu, portable

    _IMPLEMENTATIONS: tuple[Backend, ...] = (cpu, gpu, portable)
