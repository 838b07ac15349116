"""`switch_linear` for the back ends that may read the offsets on the host: multiply in branch order, then combine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def routed(order: Tensor, offsets: Tensor) -> Tensor:
    """The entries that have a branch."""
    return order[: int(offsets[-1])]


def multiply_runs(rows: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, out: Tensor) -> Tensor:
    """One of torch's matmuls for each run of `rows`. Writing through `out` also keeps autocast away from them."""
    lengths, matrices = offsets.diff().tolist(), weight.mT
    for branch, (run, product) in enumerate(zip(rows.split(lengths), out.split(lengths), strict=True)):
        if bias is None:
            torch.mm(run, matrices[branch], out=product)
        else:
            torch.addmm(bias[branch], run, matrices[branch], out=product)
    return out


def outer_runs(left: Tensor, right: Tensor, offsets: Tensor, out: Tensor) -> Tensor:
    lengths = offsets.diff().tolist()
    for columns, rows, total in zip(left.T.split(lengths, 1), right.split(lengths), out, strict=True):
        torch.mm(columns, rows, out=total)
    return out


@dataclass(frozen=True)
class Layer:
    """The forward and the backward, from a back end's parts.

    Attributes:
        multiply, multiply_back: `(source, weight, bias, k, order, offsets)` gives, for each routed place,
            `weight[branch] @ source[order[place] // k] + bias[branch]`. The two are tuned apart.
        outer: `(left, right, gates, ks, order, offsets)` gives, for each branch, the sum over its entries of
            `gates[entry] * outer(left[entry // ks[0]], right[entry // ks[1]])`.
    """

    route: Callable[..., tuple[Tensor, Tensor, Tensor]]
    combine: Callable[..., Tensor]
    dot: Callable[..., Tensor]
    multiply: Callable[..., Tensor]
    multiply_back: Callable[..., Tensor]
    outer: Callable[..., Tensor]

    def forward(self, index: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gates: Tensor | None) -> Tensor:
        order, inverse, offsets = self.route(index, weight.shape[0])
        products = self.multiply(x, weight, bias, index.numel() // x.shape[0], order, offsets)
        return self.combine(products, gates, inverse.view(-1, 1 if gates is None else index.shape[1]))

    def backward(
        self,
        grad: Tensor,
        index: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gates: Tensor | None,
        wanted: Sequence[bool],
    ) -> tuple[Tensor | None, ...]:
        """A gate's gradient, `grad @ (weight @ x + bias)`, is taken as `(grad @ weight) @ x`: no product is redone."""
        wants_x, wants_weight, wants_bias, wants_gates = wanted
        grad_x = grad_weight = grad_bias = grad_gates = None
        order, inverse, offsets = self.route(index, weight.shape[0])
        grad_k, x_k = index.numel() // grad.shape[0], index.numel() // x.shape[0]
        if wants_x or wants_gates:
            ungated = self.multiply_back(grad, weight.mT, None, grad_k, order, offsets)
            if wants_x:
                grad_x = self.combine(ungated, gates, inverse.view(-1, x_k))
            if wants_gates:
                grad_gates = self.dot(x, ungated, inverse.view(-1, x_k)).view(index.shape)
                if bias is not None:
                    grad_gates += self.dot(grad, bias, index)
            del ungated
        if wants_weight:
            grad_weight = self.outer(grad, x, gates, (grad_k, x_k), order, offsets)
        if wants_bias:
            grad_bias = self.outer(grad.new_ones((grad.shape[0], 1)), grad, gates, (grad_k, grad_k), order, offsets)
        return grad_x, grad_weight, grad_bias, grad_gates
