"""The Triton back end: the launchers with their candidate configs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autotune import Launcher, config_first

from ..._core.backends import tuned_by
from ..._core.gpu import experts as kernels
from .tuning import Layer

_Rows, _Product = kernels.rows.Config, kernels.linear.Config
_Weight, _Bias = kernels.parameter_grads.WeightConfig, kernels.parameter_grads.BiasConfig

_ROWS = [_Rows(tile_bytes=2048 * warps, num_warps=warps) for warps in (4, 8)]
_ROWS += [_Rows(tile_bytes=1024 * warps, num_warps=warps) for warps in (4, 2)]
_PRODUCTS = (
    _Product(block_rows=128, block_width=128, block_depth=64, num_warps=8, num_stages=3),
    _Product(block_rows=64, block_width=128, block_depth=64, num_warps=4, num_stages=4),
    _Product(block_rows=128, block_width=64, block_depth=64, num_warps=4, num_stages=4),
    _Product(block_rows=64, block_width=64, block_depth=64, num_warps=4, num_stages=4),
    _Product(block_rows=32, block_width=64, block_depth=128, num_warps=4, num_stages=3),
)
_WEIGHTS = (
    _Weight(block_rows=32, block_out=128, block_in=128, programs=256, num_warps=8, num_stages=5),
    _Weight(block_rows=64, block_out=128, block_in=128, programs=128, num_warps=8, num_stages=3),
    _Weight(block_rows=64, block_out=64, block_in=128, programs=256, num_warps=4, num_stages=3),
    _Weight(block_rows=64, block_out=64, block_in=64, programs=1024, num_warps=4, num_stages=3),
)
_BIASES = (
    _Bias(block_rows=64, block_features=64, programs=512, num_warps=4),
    _Bias(block_rows=32, block_features=128, programs=1024, num_warps=4),
    _Bias(block_rows=128, block_features=64, programs=128, num_warps=8),
)

_tuned = tuned_by("triton", kernels)
bind_gather = _tuned("gather_rows", config_first(kernels.rows.gather), _ROWS).bind
bind_combine = _tuned("combine_rows", config_first(kernels.rows.combine), _ROWS).bind
bind_dot = _tuned("dot_rows", config_first(kernels.rows.dot), _ROWS).bind
_multiply = _tuned("switch_linear", config_first(kernels.linear.multiply), _PRODUCTS)
_multiply_back = _tuned("switch_linear_x_grad", config_first(kernels.linear.multiply), _PRODUCTS)
_weight_grad = _tuned("switch_linear_weight_grad", config_first(kernels.parameter_grads.weight_grad), _WEIGHTS)
_bias_grad = _tuned("switch_linear_bias_grad", config_first(kernels.parameter_grads.bias_grad), _BIASES)


def _sum_choices(by_entry: Tensor, rows: int) -> Tensor:
    return by_entry if len(by_entry) == rows else by_entry.unflatten(0, (rows, -1)).sum(1, dtype=by_entry.dtype)


def bind_linear(layer: Layer) -> Launcher:
    multiply = _multiply.bind(layer.of_runs(*layer[-2:]))

    def forward(route: Any, index: Tensor, x: Tensor, weight: Tensor, bias: Any, gates: Any) -> Tensor:
        by_entry, _ = multiply(x, weight, bias, gates, None, route[0], route[2])
        return by_entry if gates is None else _sum_choices(by_entry, len(index))

    return forward


def bind_linear_backward(layer: Layer) -> Launcher:
    """A gate's gradient, `grad @ (weight @ x + bias)`, is taken as `(grad @ weight) @ x`: no product is redone."""
    *_, outs, ins = layer
    multiply, dot = _multiply_back.bind(layer.of_runs(ins, outs)), bind_dot(layer.of_rows(outs))
    weight_grad, bias_grad = _weight_grad.bind(layer.of_runs(outs, ins)), _bias_grad.bind(layer.of_runs(outs))

    def backward(grad: Tensor, wanted: Sequence[bool], route: Any, *operands: Any) -> tuple[Tensor | None, ...]:
        (order, _, offsets), (index, x, weight, bias, gates) = route, operands
        wants_x, wants_weight, wants_bias, wants_gates = wanted
        grad_x = grad_gates = None
        if wants_x or wants_gates:
            by_entry, grad_gates = multiply(grad, weight.mT, None, gates, x if wants_gates else None, order, offsets)
            grad_x = _sum_choices(by_entry, len(x)) if wants_x else None
            if wants_gates and bias is not None:
                grad_gates += dot(grad, bias, index).flatten()
        grad_weight = weight_grad(grad, x, gates, order, offsets) if wants_weight else None
        return grad_x, grad_weight, bias_grad(grad, gates, order, offsets) if wants_bias else None, grad_gates

    return backward
