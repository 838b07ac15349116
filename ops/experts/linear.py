"""The ops behind `switch_linear`.

Both take the index itself and route it anew, so that no argument holds positions that only one rank of a sharded call
would understand. A back end gets an `[N, k]` index, and `x` and `grad` as contiguous matrices of `N` or `N * k` rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotune import size_bucket

from .._core.backends import backend
from .._core.define import Op, save_inputs
from .._core.plans import Plan, untracked
from ..routing import route
from . import checks
from .backends.tuning import Layer
from .rows import contiguous

Grads = list[Tensor | None]
"""Gradients of `x`, `weight`, `bias` and `gates`."""


def _kind(index: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gates: Tensor | None) -> Any:
    (rows, *features), choices = x.shape, index.shape
    sizes = (size_bucket(rows), size_bucket(index.numel()), *features, *weight.shape, choices[1:])
    return sizes, choices[:1] == (rows,), bias is None or bias.shape, gates is None or gates.shape == choices


def _layer(index: Tensor, x: Tensor, weight: Tensor) -> Layer:
    return Layer(x.device, x.dtype, x.shape[0], index.shape[1] if index.ndim == 2 else 1, *weight.shape)


def _bind_operands(layer: Layer) -> Plan:
    """Gives the route and the operands as a back end takes them."""
    sort = route.bind(layer.device, layer.rows * layer.k, layer.branches)

    def operands(index: Tensor, x: Tensor, weight: Tensor, bias: Any, gates: Any) -> tuple[Any, ...]:
        index = route.plain_index(index if index.ndim > 0 else index.expand(x.shape[0])).view(-1, layer.k)
        matrix = x.contiguous().flatten(0, -2)
        return sort(index, layer.branches), index, matrix, weight, contiguous(bias), contiguous(gates)

    return operands


def _is_zero(layer: Layer) -> bool:
    return 0 in (layer.rows, layer.k, layer.branches, layer.out_features)


def _line(index: Tensor, x: Tensor, weight: Tensor, bias: Any, gates: Any, wanted: int = 0) -> dict[str, Any] | None:
    layer = _layer(index, x, weight)
    fields = {"op": "switch_linear", "dtype": x.dtype, "rows": layer.rows, "branches": layer.branches, "k": layer.k}
    fields |= {"in_features": layer.in_features, "out_features": layer.out_features, "shared_x": x.ndim == 2}
    fields |= {"bias": bias is not None, "gates": gates is not None, "gates_dtype": getattr(gates, "dtype", None)}
    fields |= {"index_dtype": route.plain_index(index).dtype, "backward": wanted != 0}
    return None if _is_zero(layer) else fields


def _fake(index: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(checks.linear(index, x, *rest))


def _plan(*args: Any) -> Plan:
    (_, *features), layer = checks.linear(*args), _layer(*args[:3])
    if _is_zero(layer):
        return lambda *args: _fake(*args).zero_()
    operands, launch = _bind_operands(layer), backend(__package__, layer.device).bind_linear(layer)
    return untracked(lambda *args: launch(*operands(*args)).view(-1, *features))


def _fake_backward(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    operands = checks.linear_backward(grad, *args)
    return tuple(grad.new_empty(0) if operand is None else operand.new_empty(operand.shape) for operand in operands)


def _kind_backward(grad: Tensor, *args: Any) -> Any:
    return grad.shape[1:], grad.shape[0] == args[1].shape[0], args[5], _kind(*args[:5])


def _plan_backward(grad: Tensor, *args: Any) -> Plan:
    wanted, layer = [operand is not None for operand in checks.linear_backward(grad, *args)], _layer(*args[:3])
    if _is_zero(layer):
        return lambda *args: tuple(result.zero_() for result in _fake_backward(*args))
    operands, launch = _bind_operands(layer), backend(__package__, layer.device).bind_linear_backward(layer)

    def run(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
        results = launch(grad.contiguous().flatten(0, -2), wanted, *operands(*args[:5]))
        return tuple(
            result.to(operand.dtype).view(operand.shape) if is_wanted else grad.new_empty(0)
            for is_wanted, operand, result in zip(wanted, args[1:5], results, strict=True)
        )

    return untracked(run)


def _gradients(grad: Tensor, index: Tensor, operands: Sequence[Tensor | None], needs: Sequence[bool]) -> Grads:
    needs = [need and operand is not None for need, operand in zip(needs, operands, strict=True)]
    if not any(needs):
        return [None] * 4
    results = linear_backward(grad, index, *operands, sum(need << bit for bit, need in enumerate(needs)))
    return [result if need else None for need, result in zip(needs, results, strict=True)]


def _linear_gradients(ctx: Any, grad: Tensor) -> Grads:
    index, *operands = ctx.saved_tensors
    return [None, *_gradients(grad, index, operands, ctx.needs_input_grad[1:5])]


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.wanted = inputs[-1]
    ctx.set_materialize_grads(False)


def _backward_gradients(ctx: Any, *incoming: Tensor | None) -> Grads:
    """The layer is linear in `x`, in `weight` and `bias` together, and in `gates`.

    So the product of the gradient of one of the three with a tensor is `grad` times the layer with that tensor in its
    place, and that is differentiated like any other call.
    """
    grad, index, x, weight, bias, gates = ctx.saved_tensors
    for_x, for_weight, for_bias, for_gates = (
        tensor if ctx.wanted >> bit & 1 else None for bit, tensor in enumerate(incoming)
    )
    calls: list[tuple[Sequence[Tensor | None], tuple[int, ...]]] = []  # Operands, and which of them were replaced.
    if for_x is not None:
        calls.append(((for_x, weight, None, gates), (0,)))
    if for_weight is not None or for_bias is not None:
        calls.append(((x, torch.zeros_like(weight) if for_weight is None else for_weight, for_bias, gates), (1, 2)))
    if for_gates is not None and gates is not None:
        calls.append(((x, weight, bias, for_gates), (3,)))

    totals: Grads = [None] * 6
    for operands, replaced in calls:
        needs = [need and bit not in replaced for bit, need in enumerate(ctx.needs_input_grad[2:6])]
        for_grad = linear(index, *operands) if ctx.needs_input_grad[0] else None
        terms = [for_grad, None, *_gradients(grad, index, operands, needs)]
        totals = [b if a is None else a if b is None else a + b for a, b in zip(totals, terms, strict=True)]
    return totals


linear = Op(
    "switch_linear(Tensor index, Tensor x, Tensor weight, Tensor? bias, Tensor? gates) -> Tensor",
    kind=_kind,
    plan=_plan,
    fake=_fake,
    save=save_inputs,
    backward=_linear_gradients,
    sharding="LINEAR",
    line=_line,
)

# Bits 0 to 3 of `wanted` ask for the gradients of x, weight, bias and gates. The others come back with shape [0].
linear_backward = Op(
    "switch_linear_backward(Tensor grad, Tensor index, Tensor x, Tensor weight, Tensor? bias, Tensor? gates, "
    "int wanted) -> (Tensor, Tensor, Tensor, Tensor)",
    kind=_kind_backward,
    plan=_plan_backward,
    fake=_fake_backward,
    save=_save_backward,
    backward=_backward_gradients,
    sharding="LINEAR_BACKWARD",
    line=lambda grad, *args: _line(*args),
)
