"""`switch_linear` for the back ends that may read the offsets on the host: multiply run by run, then combine."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune import Bucket, Launcher

from ..checks import run_lengths
from .tuning import Layer
from .weight import Weight


class Runs(NamedTuple):
    """A route that leads nowhere out of bounds, the length of each branch's run, and the first one's place."""

    order: Tensor
    inverse: Tensor
    offsets: Tensor
    lengths: list[int]
    first: int

    @staticmethod
    def of(order: Tensor, inverse: Tensor, offsets: Tensor) -> "Runs":
        """The kernels that read `inverse` look at its range themselves."""
        entries = order.shape[0]
        lengths = run_lengths("switch_linear", offsets, entries)
        return Runs(order.clamp(0, entries - 1), inverse, offsets, lengths, int(offsets[0]))

    def routed(self) -> Tensor:
        """The entries that have a branch."""
        return self.order.narrow(0, self.first, sum(self.lengths))


def multiply_run(rows: Tensor, weight: Weight, bias: Tensor | None, branch: int, out: Tensor) -> None:
    """By torch's matmul."""
    for columns, slab in weight.slabs(branch, rows.dtype):
        if bias is None:
            torch.mm(rows, slab, out=out[:, columns])
        else:
            torch.addmm(bias[branch, columns], rows, slab, out=out[:, columns])


class Parts(NamedTuple):
    """What binds each of a back end's launchers, from which the forward and the backward are made.

    Attributes:
        multiply, multiply_back: `(source, weight, bias, k, runs, by_entry)` gives `weight[branch] @ source[entry // k]
            + bias[branch]`: for each entry, with zeros for no branch, or else for each place that has a branch. The
            two are tuned apart.
        outer: `(left, right, gates, ks, runs)` gives, for each branch, the sum over its entries of
            `gates[entry] * outer(left[entry // ks[0]], right[entry // ks[1]])`.
        sum_runs: `(source, gates, k, runs)` gives the same sum of `gates[entry] * source[entry // k]`.
    """

    combine: Callable[[Bucket], Launcher]
    dot: Callable[[Bucket], Launcher]
    multiply: Callable[[Bucket], Launcher]
    multiply_back: Callable[[Bucket], Launcher]
    outer: Callable[[Bucket], Launcher]
    sum_runs: Callable[[], Launcher]

    def bind_forward(self, layer: Layer) -> Launcher:
        multiply, combine = self.multiply(layer.of_product(False)), self.combine(layer.of_rows(layer.out_features))

        def forward(route: Any, index: Tensor, x: Tensor, weight: Weight, bias: Any, gates: Any) -> Tensor:
            products = multiply(x, weight, bias, index.numel() // x.shape[0], Runs.of(*route), gates is None)
            return products if gates is None else combine(products, gates, route[1].view(index.shape))

        return forward

    def bind_backward(self, layer: Layer) -> Launcher:
        """A gate's gradient, `grad @ (weight @ x + bias)`, is taken as `(grad @ weight) @ x`: no product is redone."""
        of_x, of_grad = layer.of_rows(layer.in_features), layer.of_rows(layer.out_features)
        multiply, combine = self.multiply_back(layer.of_product(True)), self.combine(of_x)
        dot_x, dot_bias, outer, sum_runs = (
            self.dot(of_x),
            self.dot(of_grad),
            self.outer(layer.of_outer()),
            self.sum_runs(),
        )

        def backward(grad: Tensor, wanted: Sequence[bool], route: Any, *operands: Any) -> tuple[Tensor | None, ...]:
            runs, (index, x, weight, bias, gates) = Runs.of(*route), operands
            wants_x, wants_weight, wants_bias, wants_gates = wanted
            grad_x = grad_lines = grad_gates = None
            grad_k, x_k = index.numel() // grad.shape[0], index.numel() // x.shape[0]
            if wants_x and gates is None and x_k == 1:
                grad_x = multiply(grad, weight.mT, None, grad_k, runs, True)
            elif wants_x or wants_gates:
                ungated, places = multiply(grad, weight.mT, None, grad_k, runs, False), runs.inverse.view(-1, x_k)
                if wants_x:
                    grad_x = combine(ungated, gates, places)
                if wants_gates:
                    grad_gates = dot_x(x, ungated, places).view(index.shape)
                    if bias is not None:
                        grad_gates += dot_bias(grad, bias, index)
                del ungated
            if wants_weight and weight.is_deep:
                grad_lines = outer(grad, x, gates, (grad_k, x_k), runs)
            elif wants_weight:
                grad_lines = outer(x, grad, gates, (x_k, grad_k), runs)
            return grad_x, grad_lines, sum_runs(grad, gates, grad_k, runs) if wants_bias else None, grad_gates

        return backward
