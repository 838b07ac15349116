"""The workload lines of the ops on graphs. Each makes just the one call that is recorded as that line."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch

import autotune

from .._core.dtypes import INDICES, wide
from ..segments.workloads import Sizes
from . import gat, gather_backward, score, sort
from .gather import sddmm, spmm

_SUMS = ("sum", "mean")


@dataclass(frozen=True, kw_only=True)
class _Graph(Sizes):
    """`rows` edges in no order, from `sources` to `segments` targets. `features` counts those of all `heads`."""

    sources: int
    heads: int = 0  # Of the weights, if there are any.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads < 0 or self.features % max(self.heads, 1):
            raise ValueError(f"heads: expected 0 or a divisor of the {self.features} features, got {self.heads}")

    def nbytes(self) -> int:
        return 24 * (self.sources + self.segments) * (self.features + 1) + self.rows * (32 + 16 * self.heads)

    def graph(self, device: torch.device) -> list[torch.Tensor]:
        """Its two halves do not agree, which no kernel can tell. Sorting would reach one that no line names."""
        parts = []
        for own, other in ((self.segments, self.sources), (self.sources, self.segments)):
            ends = torch.randint(other, (self.rows,), device=device)
            parts += [self.skewed_offsets(own, device), torch.randperm(self.rows, device=device), ends]
        return parts

    def nodes(self, count: int, device: torch.device) -> torch.Tensor:
        heads = max(self.heads, 1)
        return self.normal((count, heads, self.features // heads), device)


@dataclass(frozen=True, kw_only=True)
class _WithAddend(_Graph):
    differentiated: ClassVar[tuple[str, ...]]

    addend: bool = False
    backward: str = "no"  # Or the arguments whose gradients it gives, joined by `+`.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backward != "no" and not set(self.backward.split("+")) <= set(self.differentiated):
            names = ", ".join(self.differentiated)
            raise ValueError(f"backward: expected no, or some of {names} joined by +, got {self.backward}")

    def nbytes(self) -> int:
        return super().nbytes() + 16 * self.rows * self.features * (self.addend or self.output_mask()[-1])

    def output_mask(self) -> list[bool]:
        return [name in self.backward.split("+") for name in self.differentiated]


@autotune.workload("gather_reduce")
class GatherReduce(_WithAddend):
    """The backward of a sum or mean without `relu` is a sum and an `edge_dot`, which have their own lines."""

    differentiated = gather_backward.DIFFERENTIATED

    reduce: Literal["sum", "mean", "max", "amax", "min", "amin"]
    ties: bool = False
    relu: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ties and self.reduce in _SUMS:
            raise ValueError(f"ties: only max and min have it, got {self.reduce}")
        if self.backward != "no" and self.reduce in _SUMS and not self.relu:
            raise ValueError(f"backward: without relu only max and min have it, got {self.reduce}")
        if self.output_mask()[1] and not self.heads:
            raise ValueError("heads: expected at least 1 for the backward of the weights, got 0")

    def run(self, device: torch.device) -> None:
        data = self.nodes(self.sources, device)
        graph = self.graph(device)
        weights = self.normal((self.rows, self.heads), device) if self.heads else None
        addend = self.nodes(self.rows, device) if self.addend else None
        activation = "relu" if self.relu else None
        if self.backward == "no":
            spmm(data, weights, *graph, self.reduce, 0, self.ties, addend, activation)
        else:
            grad = self.nodes(self.segments, device)
            extremum = (None, None) if self.reduce in _SUMS else (grad, torch.ones_like(grad, dtype=wide(self.dtype)))
            gather_backward.backward_op(grad, data, weights, addend, *extremum, *graph, activation, self.output_mask())


@autotune.workload("edge_score")
class EdgeScore(_WithAddend):
    differentiated = score.DIFFERENTIATED

    def run(self, device: torch.device) -> None:
        nodes = (self.nodes(self.sources, device), self.nodes(self.segments, device))
        addend = self.nodes(self.rows, device) if self.addend else None
        arguments = (*nodes, self.nodes(1, device)[0], addend, *self.graph(device), 0.2)
        if self.backward == "no":
            score.forward_op(*arguments)
        else:
            score.backward_op(self.normal((self.rows, max(self.heads, 1)), device), *arguments, self.output_mask())


@autotune.workload("edge_dot")
class EdgeDot(_Graph):
    def run(self, device: torch.device) -> None:
        sddmm(self.nodes(self.sources, device), self.nodes(self.segments, device), *self.graph(device), 1)


@autotune.workload("gat_weights")
class GatWeights(_Graph):
    """Each of the `features` is a head."""

    backward: Literal["no", "data"] = "no"

    def nbytes(self) -> int:
        return super().nbytes() + 32 * self.rows * self.features

    def run(self, device: torch.device) -> None:
        graph = self.graph(device)
        if self.backward == "no":
            gat.forward_op(self.nodes(self.sources, device), self.nodes(self.segments, device), None, *graph, 0.2)
        else:
            grad = self.nodes(self.rows, device)
            gat.backward_op(grad, grad.sigmoid(), grad, *graph[:2], *graph[3:5], 0.2)


@autotune.workload("sort_edges")
class SortEdges:
    """`rows` edges from `sources` to `segments` targets."""

    rows: int
    sources: int
    segments: int
    source_dtype: torch.dtype = torch.int64
    target_dtype: torch.dtype = torch.int64

    def __post_init__(self) -> None:
        for name in ("rows", "sources", "segments"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name}: expected at least 1, got {getattr(self, name)}")
        for name in ("source_dtype", "target_dtype"):
            if getattr(self, name) not in INDICES:
                raise ValueError(f"{name}: expected int32 or int64, got {getattr(self, name)}")

    def nbytes(self) -> int:
        return 128 * self.rows + 32 * (self.sources + self.segments)

    def run(self, device: torch.device) -> None:
        source = torch.randint(self.sources, (self.rows,), device=device).to(self.source_dtype)
        target = torch.randint(self.segments, (self.rows,), device=device).to(self.target_dtype)
        sort.from_ids(source, target, self.sources, self.segments)
