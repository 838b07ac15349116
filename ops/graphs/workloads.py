"""The workload lines of the ops on graphs. Each makes just the one call that is recorded as that line."""

from dataclasses import dataclass
from typing import Literal

import torch

import autotune

from .._core.dtypes import INDICES, wide
from ..segments.workloads import Sizes
from . import gat, sort
from .extremum import extremum_backward
from .gather import sddmm, spmm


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


@autotune.workload("gather_reduce")
class GatherReduce(_Graph):
    reduce: Literal["sum", "mean", "max", "amax", "min", "amin"]
    ties: bool = False
    backward: Literal["no", "data", "weights"] = "no"  # That of a sum is a sum and an `edge_dot`.

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.ties or self.backward != "no") and self.reduce in ("sum", "mean"):
            raise ValueError(f"{'ties' if self.ties else 'backward'}: only max and min have it, got {self.reduce}")
        if self.backward == "weights" and not self.heads:
            raise ValueError("heads: expected at least 1 for the backward of the weights, got 0")

    def run(self, device: torch.device) -> None:
        data = self.nodes(self.sources, device)
        graph = self.graph(device)
        weights = self.normal((self.rows, self.heads), device) if self.heads else None
        if self.backward == "no":
            spmm(data, weights, *graph, self.reduce, 0, self.ties)
        else:
            grad = self.nodes(self.segments, device)
            ties = torch.ones_like(grad, dtype=wide(self.dtype))
            extremum_backward(grad, data, weights, grad, ties, *graph, self.backward == "weights")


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
