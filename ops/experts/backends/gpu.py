"""The Triton back end: the launchers with their candidate configs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autotune import Launcher, config_first

from ..._core.backends import tuned_by
from ..._core.dtypes import as_integers
from ..._core.gpu import experts as kernels
from ..._core.gpu import launch
from ...quantized.formats import FORMATS
from .tuning import Layer
from .weight import Weight, scales_of

_CAST_FROM = 64  # Entries for each branch. From here on a weight is read so often that it is cast first, as a whole.
_SHORT_RUN = 8  # Entries for each branch, on average. Few runs then need a second tile of 16.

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
    _Product(block_rows=128, block_width=256, block_depth=64, num_warps=8, num_stages=3, resident=1),
    _Product(block_rows=16, block_width=64, block_depth=128, num_warps=4, num_stages=3, programs=1024),
)
_WEIGHTS = (  # Rows are found through the route, which takes about half of the stages.
    _Weight(block_rows=32, block_out=128, block_in=128, programs=256, num_warps=8, num_stages=5),
    _Weight(block_rows=64, block_out=128, block_in=128, programs=128, num_warps=8, num_stages=5),
    _Weight(block_rows=64, block_out=64, block_in=128, programs=256, num_warps=4, num_stages=5),
    _Weight(block_rows=64, block_out=64, block_in=64, programs=1024, num_warps=4, num_stages=5),
    _Weight(block_rows=32, block_out=128, block_in=256, programs=128, num_warps=8, num_stages=7),
)
_BIASES = (
    _Bias(block_rows=64, block_features=64, programs=512, num_warps=4),
    _Bias(block_rows=32, block_features=128, programs=1024, num_warps=4),
    _Bias(block_rows=128, block_features=64, programs=128, num_warps=8),
)


def _default_product(call: Mapping[str, Any]) -> Any:
    """Short runs, as in decoding, give too few large tiles to fill a GPU. They get low ones, and split-K."""
    return _PRODUCTS[-1 if call["entries"] <= _SHORT_RUN * call["branches"] else 0]


_tuned = tuned_by("triton", kernels)
bind_gather = _tuned("gather_rows", config_first(kernels.rows.gather), _ROWS).bind
bind_combine = _tuned("combine_rows", config_first(kernels.rows.combine), _ROWS).bind
bind_dot = _tuned("dot_rows", config_first(kernels.rows.dot), _ROWS).bind
_multiply = _tuned("switch_linear", config_first(kernels.linear.multiply), _PRODUCTS, default=_default_product)
_multiply_back = _tuned(
    "switch_linear_x_grad", config_first(kernels.linear.multiply), _PRODUCTS, default=_default_product
)
_weight_grad = _tuned("switch_linear_weight_grad", config_first(kernels.parameter_grads.weight_grad), _WEIGHTS)
_bias_grad = _tuned("switch_linear_bias_grad", config_first(kernels.parameter_grads.bias_grad), _BIASES)


def _sum_choices(by_entry: Tensor, rows: int) -> Tensor:
    return by_entry if len(by_entry) == rows else by_entry.unflatten(0, (rows, -1)).sum(1, dtype=by_entry.dtype)


def _aligned(rows: Tensor) -> Tensor:
    """A copy of rows costs far less than a product without wide accesses."""
    return rows.clone() if rows.data_ptr() % launch.VECTOR_BYTES else rows


def _lines(weight: Weight, dtype: torch.dtype, entries: int) -> Any:
    lines, Lines = weight.lines, kernels.weights.Lines
    if isinstance(lines, Tensor):
        return Lines(lines.to(dtype) if entries >= _CAST_FROM * len(lines) else lines, lines.shape, weight.is_deep)
    scale, zero_point, blocks = scales_of(lines)
    scales = (scale,) if zero_point is None else (scale, zero_point)
    data = as_integers(lines.data)
    return Lines(data, lines.shape, weight.is_deep, scales, lines.format, FORMATS[lines.format].bits, tuple(blocks))


def bind_linear(layer: Layer) -> Launcher:
    precision = kernels.tiles.precision(layer.device, layer.allows_tf32)
    multiply = _multiply.bind(layer.of_product(False, aligned=layer.is_aligned, precision=precision))

    def forward(route: Any, index: Tensor, x: Tensor, weight: Weight, bias: Any, gates: Any) -> Tensor:
        lines = _lines(weight, x.dtype, index.numel())
        by_entry, _ = multiply(_aligned(x), lines, bias, gates, None, route[0], route[2], precision)
        return by_entry if gates is None else _sum_choices(by_entry, len(index))

    return forward


def _bind_weight_grad(layer: Layer, precision: str) -> Launcher:
    """Gates are applied first, to the narrower operand."""
    outer = _weight_grad.bind(layer.of_outer(precision=precision))
    gather = bind_gather(layer.of_rows(min(layer.out_features, layer.in_features)))
    narrower, step = int(layer.in_features < layer.out_features), 1 if layer.is_deep else -1

    def weight_grad(grad: Tensor, x: Tensor, gates: Any, order: Tensor, offsets: Tensor) -> Tensor:
        operands, ks = [grad, x], [len(order) // len(grad), len(order) // len(x)]
        if gates is not None and layer.in_features:
            operands[narrower], ks[narrower] = gather(operands[narrower], gates, order, ks[narrower]), 0
        return outer(*operands[::step], tuple(ks[::step]), order, offsets, precision)

    return weight_grad


def bind_linear_backward(layer: Layer) -> Launcher:
    """A gate's gradient, `grad @ (weight @ x + bias)`, is taken as `(grad @ weight) @ x`: no product is redone."""
    precision = kernels.tiles.precision(layer.device, layer.allows_tf32)
    multiply = _multiply_back.bind(layer.of_product(True, aligned=layer.is_aligned, precision=precision))
    weight_grad, bias_grad = _bind_weight_grad(layer, precision), _bias_grad.bind(layer.of_runs(layer.out_features))
    dot = bind_dot(layer.of_rows(layer.out_features))

    def backward(grad: Tensor, wanted: Sequence[bool], route: Any, *operands: Any) -> tuple[Tensor | None, ...]:
        (order, _, offsets), (index, x, weight, bias, gates) = route, operands
        wants_x, wants_weight, wants_bias, wants_gates = wanted
        grad, x, grad_x, grad_gates = _aligned(grad), _aligned(x), None, None
        if wants_x or wants_gates:
            lines, partner = _lines(weight.mT, x.dtype, index.numel()), x if wants_gates else None
            by_entry, grad_gates = multiply(grad, lines, None, gates, partner, order, offsets, precision)
            grad_x = _sum_choices(by_entry, len(x)) if wants_x else None
            if wants_gates and bias is not None:
                grad_gates += dot(grad, bias, index).flatten()
        grad_lines = weight_grad(grad, x, gates, order, offsets) if wants_weight else None
        return grad_x, grad_lines, bias_grad(grad, gates, order, offsets) if wants_bias else None, grad_gates

    return backward
