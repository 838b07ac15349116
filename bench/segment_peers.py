"""The other ways to reduce segments, each given its bounds in the form that it likes best, made before the timing."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .case import Implementation, compiled, is_installed

Forward = Callable[[Tensor], Tensor]

_MOST_PADDING = 4  # A jagged tensor's reductions pad every segment to the longest, which for a graph takes terabytes.


def torch_scatter() -> Any:
    return importlib.import_module("torch_scatter") if is_installed("torch_scatter") else None


class Bounds:
    def __init__(self, lengths: Tensor) -> None:
        self.lengths = lengths
        self.offsets = F.pad(lengths.cumsum(0), (1, 0))
        self.indices = torch.repeat_interleave(lengths)
        # Where a recipe takes int32, that is less to read.
        self.short_offsets = self.offsets.int()
        self.short_indices = self.indices.int()

    def divisors(self, like: Tensor) -> Tensor:
        return self.lengths.to(like.dtype).view(-1, *[1] * (like.ndim - 1))

    def sum(self, data: Tensor) -> Tensor:
        return data.new_zeros(len(self.lengths), *data.shape[1:]).index_add_(0, self.indices, data)

    def max(self, data: Tensor) -> Tensor:
        index = self.indices.view(-1, *[1] * (data.ndim - 1)).expand_as(data)
        return data.new_full((len(self.lengths), *data.shape[1:]), -torch.inf).scatter_reduce_(0, index, data, "amax")

    def expand(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.short_indices)

    def softmax(self, data: Tensor) -> Tensor:
        exps = (data - self.expand(self.max(data.detach()))).exp()
        return exps / self.expand(self.sum(exps))


def _matrix(starts: Tensor, columns: Tensor, values: Tensor, width: int) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # CSR tensors are in beta.
        return torch.sparse_csr_tensor(starts, columns, values, (len(starts) - 1, width))


def _on_matrices(function: Forward) -> Forward:
    return lambda data: function(data.view(len(data), -1)).view(-1, *data.shape[1:])


def _has_csr(like: Tensor) -> bool:
    return like.element_size() > 2 or not like.is_cpu  # MKL's has no 16-bit floats.


def forwards(bounds: Bounds, reduce: str, like: Tensor, compiles: bool = False) -> dict[str, Forward]:
    rows = torch.arange(len(like), device=like.device, dtype=torch.int32)
    divisors = bounds.divisors(like)
    formulas = {"sum": bounds.sum, "mean": lambda data: bounds.sum(data) / divisors, "max": bounds.max}
    peers: dict[str, Forward] = {
        "ATen": lambda data: torch.segment_reduce(data, reduce, lengths=bounds.lengths),
        "scatter_reduce" if reduce == "max" else "index_add": formulas[reduce],
        "embedding_bag": _on_matrices(
            lambda data: F.embedding_bag(rows, data, bounds.short_offsets, mode=reduce, include_last_offset=True)
        ),
    }
    weights = bounds.expand(1 / divisors).flatten() if reduce == "mean" else like.new_ones(len(like))
    matrix = _matrix(bounds.short_offsets, rows, weights, len(like))
    if reduce != "max" and _has_csr(like):
        peers["sparse.mm"] = _on_matrices(lambda data: torch.sparse.mm(matrix, data))
    elif reduce == "max" and like.is_cpu:
        peers["sparse.mm"] = _on_matrices(lambda data: torch.sparse.mm(matrix, data, "amax"))
    if (longest := int(bounds.lengths.max())) * len(bounds.lengths) <= _MOST_PADDING * len(like):
        function = getattr(torch, "amax" if reduce == "max" else reduce)
        peers["nested jagged"] = lambda data: function(
            torch.nested.nested_tensor_from_jagged(data, bounds.offsets, max_seqlen=longest), 1
        )
    if compiles:
        peers |= compiled(formulas[reduce], like.device)
    if scatter := torch_scatter():
        peers["torch_scatter"] = lambda data: scatter.segment_csr(data, bounds.offsets, reduce=reduce)
    return peers


def backwards(
    bounds: Bounds, reduce: str, grad: Tensor, output: Tensor, data: Tensor, compiles: bool = False
) -> dict[str, Implementation]:
    """torch_scatter's backward of a maximum reads rows that its forward saved, so it competes through autograd only."""
    divisors = bounds.divisors(data)
    rows = torch.arange(len(data) + 1, device=data.device, dtype=torch.int32)

    def share() -> Tensor:
        return grad if reduce == "sum" else grad / divisors

    def formula() -> Tensor:
        if reduce != "max":
            return bounds.expand(share())
        wins = (data == bounds.expand(output)).to(data.dtype)
        return wins.mul_(bounds.expand(grad / bounds.sum(wins)))

    peers: dict[str, Implementation] = {
        "ATen": lambda: torch.ops.aten._segment_reduce_backward(grad, output, data, reduce, lengths=bounds.lengths),
        "index_select": formula,
    }
    if compiles:
        peers |= compiled(formula, data.device)
    if reduce == "max":
        return peers
    bags = _on_matrices(
        lambda values: F.embedding_bag(bounds.short_indices, values, rows, mode="sum", include_last_offset=True)
    )
    peers["embedding_bag"] = lambda: bags(share())
    peers["repeat_interleave"] = lambda: share().repeat_interleave(bounds.lengths, 0, output_size=len(data))
    if _has_csr(data):
        matrix = _matrix(rows, bounds.short_indices, data.new_ones(len(data)), len(grad))
        peers["sparse.mm"] = lambda: _on_matrices(lambda values: torch.sparse.mm(matrix, values))(share())
    if scatter := torch_scatter():
        peers["torch_scatter"] = lambda: scatter.gather_csr(share(), bounds.offsets)
    return peers
