"""The Triton back end: the launchers of `triton_kernels/experts`, each with its candidate configs."""

import functools
from collections.abc import Sequence

from torch import Tensor

from ..._core import gpu as _triton
from ..._core.tuning import tuned
from . import portable, tuning

_route, _rows, _matmul, _linear, _parameters = (
    _triton.load(name)
    for name in ("routing.route", "experts.rows", "experts.matmul", "experts.linear", "experts.parameter_grads")
)


_tuned = functools.partial(tuned, "triton", [_route, _rows, _matmul, _linear, _parameters])

_sort = _tuned(
    "route",
    _route.route,
    tuning.route,
    "block one_launch_work num_warps",
    *((128, 1 << 20, 8), (128, 0, 4), (64, 0, 4), (128, 1 << 22, 8)),
)

_ROW_TILES = ("tile_bytes num_warps", (8192, 4), (4096, 4), (16384, 8), (2048, 2))
gather = _tuned("gather_rows", _rows.gather, tuning.gather, *_ROW_TILES)
combine = _tuned("combine_rows", _rows.combine, tuning.combine, *_ROW_TILES)
dot = _tuned("dot_rows", _rows.dot, tuning.dot, *_ROW_TILES)

_PRODUCT_TILES = (
    "block_rows block_width block_depth num_warps num_stages",
    *((128, 128, 64, 8, 3), (64, 128, 64, 4, 4), (128, 64, 64, 4, 4), (64, 64, 64, 4, 4), (32, 64, 128, 4, 3)),
)
_multiply = _tuned("switch_linear", _linear.multiply, tuning.multiply, *_PRODUCT_TILES)
_multiply_back = _tuned("switch_linear_x_grad", _linear.multiply, tuning.multiply, *_PRODUCT_TILES)
_weight_grad = _tuned(
    "switch_linear_weight_grad",
    _parameters.weight_grad,
    tuning.weight_grad,
    "block_rows block_out block_in programs num_warps num_stages",
    *((32, 128, 128, 256, 8, 5), (64, 128, 128, 128, 8, 3), (64, 64, 128, 256, 4, 3), (64, 64, 64, 1024, 4, 3)),
)
_bias_grad = _tuned(
    "switch_linear_bias_grad",
    _parameters.bias_grad,
    tuning.bias_grad,
    "block_rows block_features programs num_warps",
    *((64, 64, 512, 4), (32, 128, 1024, 4), (128, 64, 128, 8)),
)


def route(index: Tensor, branches: int) -> tuple[Tensor, Tensor, Tensor]:
    """With more branches than a program has counters for, torch's radix sort serves, also without a sync."""
    return _sort(index, branches) if branches <= _route.MOST_BRANCHES else portable.route(index, branches)


def _sum_choices(by_entry: Tensor, rows: int) -> Tensor:
    return by_entry if len(by_entry) == rows else by_entry.unflatten(0, (rows, -1)).sum(1, dtype=by_entry.dtype)


def linear(index: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gates: Tensor | None) -> Tensor:
    order, _, offsets = route(index, len(weight))
    by_entry, _ = _multiply(x, weight, bias, gates, None, order, offsets)
    return by_entry if gates is None else _sum_choices(by_entry, len(index))


def linear_backward(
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
    grad_x = grad_gates = None
    order, _, offsets = route(index, len(weight))
    if wants_x or wants_gates:
        by_entry, grad_gates = _multiply_back(grad, weight.mT, None, gates, x if wants_gates else None, order, offsets)
        grad_x = _sum_choices(by_entry, len(x)) if wants_x else None
        if wants_gates and bias is not None:
            grad_gates += dot(grad, bias, index).flatten()
    grad_weight = _weight_grad(grad, x, gates, order, offsets) if wants_weight else None
    grad_bias = _bias_grad(grad, gates, order, offsets) if wants_bias else None
    return grad_x, grad_weight, grad_bias, grad_gates
