"""The ops behind `switch_linear`.

Both take the index itself and route it anew, so that no argument holds positions that only one rank of a sharded call
would understand. A back end gets an `[N, k]` index, and `x` and `grad` as contiguous matrices of `N` or `N * k` rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import autotune

from .._core.define import define
from . import checks
from .rows import backends, contiguous, plain_index

Grads = list[Tensor | None]
"""Gradients of `x`, `weight`, `bias` and `gates`."""


def _for_backend(
    index: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gates: Tensor | None, wanted: int
) -> tuple[Any, ...]:
    rows, k = x.shape[0], index.shape[1] if index.ndim == 2 else 1
    index = plain_index(index if index.ndim > 0 else index.expand(rows))
    if autotune.is_recording():
        autotune.record(
            "switch_linear",
            dtype=x.dtype,
            rows=rows,
            branches=weight.shape[0],
            k=k,
            in_features=weight.shape[2],
            out_features=weight.shape[1],
            shared_x=x.ndim == 2,
            bias=bias is not None,
            gates=gates is not None,
            gates_dtype=None if gates is None else gates.dtype,
            index_dtype=index.dtype,
            backward=wanted != 0,
        )
    return index.view(rows, k), x.contiguous().flatten(0, -2), weight, contiguous(bias), contiguous(gates)


def _is_zero(index: Tensor, x: Tensor, weight: Tensor) -> bool:
    """Whether there is no entry, no branch or no output feature."""
    return 0 in (index.numel(), x.shape[0], *weight.shape[:2])


def _linear(index: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gates: Tensor | None) -> Tensor:
    shape = checks.linear(index, x, weight, bias, gates)
    if _is_zero(index, x, weight):
        return x.new_zeros(shape)
    return backends(x).linear(*_for_backend(index, x, weight, bias, gates, 0)).view(shape)


def _fake_linear(index: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gates: Tensor | None) -> Tensor:
    return x.new_empty(checks.linear(index, x, weight, bias, gates))


def _fake_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    operands = checks.linear_backward(grad, *arguments)
    return tuple(grad.new_empty(0) if operand is None else operand.new_empty(operand.shape) for operand in operands)


def _backward(grad: Tensor, index: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    if _is_zero(index, x, weight):
        return tuple(result.zero_() for result in _fake_backward(grad, index, x, weight, *rest))
    operands = checks.linear_backward(grad, index, x, weight, *rest)
    results = backends(x).linear_backward(
        grad.contiguous().flatten(0, -2),
        *_for_backend(index, x, weight, *rest),
        [operand is not None for operand in operands],
    )
    return tuple(
        grad.new_empty(0) if operand is None else result.to(operand.dtype).view(operand.shape)
        for operand, result in zip(operands, results, strict=True)
    )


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


linear = define(
    "switch_linear(Tensor index, Tensor x, Tensor weight, Tensor? bias, Tensor? gates) -> Tensor",
    _linear,
    fake=_fake_linear,
    save=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    backward=_linear_gradients,
)

# Bits 0 to 3 of `wanted` ask for the gradients of x, weight, bias and gates. The others come back with shape [0].
linear_backward = define(
    "switch_linear_backward(Tensor grad, Tensor index, Tensor x, Tensor weight, Tensor? bias, Tensor? gates, "
    "int wanted) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    fake=_fake_backward,
    save=_save_backward,
    backward=_backward_gradients,
)
