"""The other ways to reduce segments, each given its bounds in the form that it likes best, made before the timing."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .case import Implementation

Forward = Callable[[Tensor], Tensor]


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def torch_scatter() -> Any:
    return importlib.import_module("torch_scatter") if is_installed("torch_scatter") else None


class Bounds:
    def __init__(self, lengths: Tensor) -> None:
        self.lengths = lengths
        self.offsets = F.pad(lengths.cumsum(0), (1, 0))
        self.indices = torch.repeat_interleave(lengths)

    def divisors(self, like: Tensor) -> Tensor:
        return self.lengths.to(like.dtype).view(-1, *[1] * (like.ndim - 1))

    def sum(self, data: Tensor) -> Tensor:
        return data.new_zeros(len(self.lengths), *data.shape[1:]).index_add_(0, self.indices, data)

    def max(self, data: Tensor) -> Tensor:
        index = self.indices.view(-1, *[1] * (data.ndim - 1)).expand_as(data)
        return data.new_full((len(self.lengths), *data.shape[1:]), -torch.inf).scatter_reduce_(0, index, data, "amax")

    def expand(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.indices)

    def softmax(self, data: Tensor) -> Tensor:
        exps = (data - self.expand(self.max(data.detach()))).exp()
        return exps / self.expand(self.sum(exps))


def forwards(bounds: Bounds, reduce: str, like: Tensor) -> dict[str, Forward]:
    rows, divisors = torch.arange(len(like), device=like.device), bounds.divisors(like)

    def embedding_bag(data: Tensor) -> Tensor:
        bags = F.embedding_bag(rows, data.view(len(data), -1), bounds.offsets, mode=reduce, include_last_offset=True)
        return bags.view(-1, *data.shape[1:])

    peers: dict[str, Forward] = {
        "ATen": lambda data: torch.segment_reduce(data, reduce, lengths=bounds.lengths),
        "embedding_bag": embedding_bag,
    }
    if reduce == "max":
        peers["scatter_reduce"] = bounds.max
    else:
        peers["index_add"] = bounds.sum if reduce == "sum" else lambda data: bounds.sum(data) / divisors
    if scatter := torch_scatter():
        peers["torch_scatter"] = lambda data: scatter.segment_csr(data, bounds.offsets, reduce=reduce)
    return peers


def backwards(bounds: Bounds, reduce: str, grad: Tensor, output: Tensor, data: Tensor) -> dict[str, Implementation]:
    divisors = bounds.divisors(data)

    def index_select() -> Tensor:
        if reduce != "max":
            return bounds.expand(grad if reduce == "sum" else grad / divisors)
        wins = (data == bounds.expand(output)).to(data.dtype)
        return wins.mul_(bounds.expand(grad / bounds.sum(wins)))

    peers: dict[str, Implementation] = {
        "ATen": lambda: torch.ops.aten._segment_reduce_backward(grad, output, data, reduce, lengths=bounds.lengths),
        "index_select": index_select,
    }
    if scatter := torch_scatter():  # Its backward is reached only through autograd, and uses the rows that it saved.
        leaf = data.detach().requires_grad_()
        result = scatter.segment_csr(leaf, bounds.offsets, reduce=reduce)
        peers["torch_scatter"] = lambda: torch.autograd.grad(result, leaf, grad, retain_graph=True)[0]
    return peers
