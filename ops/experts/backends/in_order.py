"""`switch_linear` for the back ends that may read the offsets on the host: multiply in branch order, then combine."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune import Bucket, Launcher

from .tuning import Layer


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


class Parts(NamedTuple):
    """What binds each of a back end's launchers, from which the forward and the backward are made.

    Attributes:
        multiply, multiply_back: `(source, weight, bias, k, order, offsets)` gives, for each routed place,
            `weight[branch] @ source[order[place] // k] + bias[branch]`. The two are tuned apart.
        outer: `(left, right, gates, ks, order, offsets)` gives, for each branch, the sum over its entries of
            `gates[entry] * outer(left[entry // ks[0]], right[entry // ks[1]])`.
    """

    combine: Callable[[Bucket], Launcher]
    dot: Callable[[Bucket], Launcher]
    multiply: Callable[[Bucket], Launcher]
    multiply_back: Callable[[Bucket], Launcher]
    outer: Callable[[Bucket], Launcher]

    def bind_forward(self, layer: Layer) -> Launcher:
        multiply, combine = self.multiply(layer.of_runs(*layer[-2:])), self.combine(layer.of_rows(layer.out_features))

        def forward(route: Any, index: Tensor, x: Tensor, weight: Tensor, bias: Any, gates: Any) -> Tensor:
            order, inverse, offsets = route
            products = multiply(x, weight, bias, index.numel() // x.shape[0], order, offsets)
            return combine(products, gates, inverse.view(-1, 1 if gates is None else index.shape[1]))

        return forward

    def bind_backward(self, layer: Layer) -> Launcher:
        """A gate's gradient, `grad @ (weight @ x + bias)`, is taken as `(grad @ weight) @ x`: no product is redone."""
        *_, outs, ins = layer
        multiply, combine = self.multiply_back(layer.of_runs(ins, outs)), self.combine(layer.of_rows(ins))
        dot_x, dot_bias = self.dot(layer.of_rows(ins)), self.dot(layer.of_rows(outs))
        outer_x, outer_ones = self.outer(layer.of_runs(outs, ins)), self.outer(layer.of_runs(1, outs))

        def backward(grad: Tensor, wanted: Sequence[bool], route: Any, *operands: Any) -> tuple[Tensor | None, ...]:
            (order, inverse, offsets), (index, x, weight, bias, gates) = route, operands
            wants_x, wants_weight, wants_bias, wants_gates = wanted
            grad_x = grad_weight = grad_bias = grad_gates = None
            grad_k, x_k = index.numel() // grad.shape[0], index.numel() // x.shape[0]
            if wants_x or wants_gates:
                ungated = multiply(grad, weight.mT, None, grad_k, order, offsets)
                if wants_x:
                    grad_x = combine(ungated, gates, inverse.view(-1, x_k))
                if wants_gates:
                    grad_gates = dot_x(x, ungated, inverse.view(-1, x_k)).view(index.shape)
                    if bias is not None:
                        grad_gates += dot_bias(grad, bias, index)
                del ungated
            if wants_weight:
                grad_weight = outer_x(grad, x, gates, (grad_k, x_k), order, offsets)
            if wants_bias:
                grad_bias = outer_ones(grad.new_ones((grad.shape[0], 1)), grad, gates, (grad_k, grad_k), order, offsets)
            return grad_x, grad_weight, grad_bias, grad_gates

        return backward
