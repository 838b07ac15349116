"""`switch_linear` for the back ends that may read the offsets on the host: multiply run by run, then combine."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from autotune import Bucket, size_bucket

from ..checks import read_offsets
from . import Combine, Dot, Linear, LinearBackward, Needs, RouteParts
from .problems import Layer, Rows
from .weight import Weight, WeightTensors

Runs = tuple[Tensor, Tensor, list[int]]
"""A route's `order` and `offsets`, which lead nowhere out of bounds, and the offsets again as Python's ints."""


class Gemm(NamedTuple):
    """`weight[expert] @ source[entry // top_k] + bias[expert]`.

    Attributes:
        by_entry: Whether the result has a row for each entry, with zeros for no expert. Otherwise it has one for each
            position that has an expert.
        entries: A bucket, so an upper bound.
    """

    dtype: torch.dtype
    weight: Weight
    top_k: int
    by_entry: bool
    entries: int


class Outer(NamedTuple):
    """For each expert, the `[M, N]` sum over its entries of `gate * outer(left, right)`."""

    dtype: torch.dtype
    experts: int
    M: int
    N: int
    left_top_k: int
    right_top_k: int
    entries: int


class Multiply(Protocol):
    def __call__(self, source: Tensor, weight: WeightTensors, bias: Tensor | None, runs: Runs, /) -> Tensor: ...


class SumOuter(Protocol):
    def __call__(self, left: Tensor, right: Tensor, gates: Tensor | None, runs: Runs, /) -> Tensor: ...


class SumRuns(Protocol):
    def __call__(self, source: Tensor, gates: Tensor | None, runs: Runs, /) -> Tensor:
        """For each expert, the sum over its entries of `gates[entry] * source[entry // top_k]`."""


def multiply_with_torch(
    gemm: Gemm,
    source: Tensor,
    tensors: WeightTensors,
    bias: Tensor | None,
    order: Tensor | None,
    bounds: list[int],
    shortest: int,
    out: Tensor,
) -> None:
    """Writes the products of the runs of at least `shortest` rows. Without `order`, all rows are in expert order."""
    weight = gemm.weight
    for expert, (start, end) in enumerate(itertools.pairwise(bounds)):
        if end - start < shortest:
            continue
        rows = source[start:end] if order is None else source.index_select(0, order[start:end] // gemm.top_k)
        product = out.new_empty(end - start, out.shape[1]) if gemm.by_entry and order is not None else out[start:end]
        slabs: Iterable[tuple[slice, Tensor]]
        if weight.format is None:
            matrix = tensors.data[expert].to(gemm.dtype)
            slabs = [(slice(None), matrix.T if weight.k_major else matrix)]
        else:
            slabs = weight.slabs(tensors, expert, gemm.dtype)
        for columns, slab in slabs:
            if bias is None:
                torch.mm(rows, slab, out=product[:, columns])
            else:
                torch.addmm(bias[expert, columns], rows, slab, out=product[:, columns])
        if gemm.by_entry and order is not None:
            out.index_copy_(0, order[start:end], product)


class Launchers(NamedTuple):
    """What binds each of a back end's launchers, from which the forward and the backward are made."""

    combine: Callable[[Rows], Combine]
    dot: Callable[[Rows], Dot]
    forward: Callable[[Bucket, Gemm], Multiply]
    x_grad: Callable[[Bucket, Gemm], Multiply]
    weight_grad: Callable[[Bucket, Outer], SumOuter]
    bias_grad: Callable[[Rows], SumRuns]

    def bind_linear(self, layer: Layer) -> Linear:
        gemm = Gemm(layer.dtype, layer.weight, layer.x_top_k, not layer.has_gates, size_bucket(layer.entries))
        multiply = self.forward(layer.gemm_bucket(layer.weight), gemm)
        combine = self.combine(layer.rows(layer.weight.N, layer.out_top_k))
        is_route_given = layer.is_route_given

        def forward(
            x: Tensor, weight: WeightTensors, bias: Tensor | None, gates: Tensor | None, route: RouteParts
        ) -> Tensor:
            order, inverse, offsets = route
            entries = order.numel()
            if is_route_given:  # The kernels that read `inverse` look at its range themselves.
                order = order.clamp(0, entries - 1)
            products = multiply(x, weight, bias, (order, offsets, read_offsets("switch_linear", offsets, entries)))
            return products if gates is None else combine(products, gates, inverse)

        return forward

    def bind_linear_backward(self, layer: Layer, needs: Needs) -> LinearBackward:
        """A gate's gradient, `grad @ (weight @ x + bias)`, is taken as `(grad @ weight) @ x`: no product is redone."""
        most_entries = size_bucket(layer.entries)
        transposed = layer.weight.transposed()
        gemm = Gemm(layer.dtype, transposed, layer.out_top_k, not layer.has_gates and layer.x_top_k == 1, most_entries)
        multiply = self.x_grad(layer.gemm_bucket(transposed), gemm)
        x_rows = layer.rows(layer.weight.K, layer.x_top_k)
        grad_rows = layer.rows(layer.weight.N, layer.out_top_k)
        combine = self.combine(x_rows)
        dot_x = self.dot(x_rows)
        dot_bias = self.dot(grad_rows)
        k_major = layer.weight.k_major
        _, M, N = layer.weight.shape
        left_top_k, right_top_k = (layer.out_top_k, layer.x_top_k) if k_major else (layer.x_top_k, layer.out_top_k)
        outer = Outer(layer.dtype, layer.experts, M, N, left_top_k, right_top_k, most_entries)
        sum_outer = self.weight_grad(layer.bucket(M, N), outer)
        sum_runs = self.bias_grad(grad_rows)
        is_route_given = layer.is_route_given

        def backward(
            grad: Tensor,
            index: Tensor,
            x: Tensor,
            weight: WeightTensors,
            bias: Tensor | None,
            gates: Tensor | None,
            route: RouteParts,
        ) -> tuple[Tensor | None, ...]:
            order, inverse, offsets = route
            entries = order.numel()
            if is_route_given:
                order = order.clamp(0, entries - 1)
            runs = (order, offsets, read_offsets("switch_linear", offsets, entries))
            grad_x = None
            grad_weight = None
            grad_gates = None
            if needs.x or needs.gates:
                ungated = multiply(grad, weight, None, runs)
                if needs.x:
                    grad_x = ungated if gemm.by_entry else combine(ungated, gates, inverse)
                if needs.gates:
                    grad_gates = dot_x(x, ungated, inverse)
                    if bias is not None:
                        grad_gates += dot_bias(grad, bias, index).view(-1)
                del ungated
            if needs.weight:
                grad_weight = sum_outer(grad, x, gates, runs) if k_major else sum_outer(x, grad, gates, runs)
            return grad_x, grad_weight, sum_runs(grad, gates, runs) if needs.bias else None, grad_gates

        return backward
