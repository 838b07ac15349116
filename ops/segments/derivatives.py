"""The autograd formulas of the segment ops. They are written with the ops themselves, so they have derivatives too."""

from typing import Any

import torch
from torch import Tensor

from .._core.define import defined
from .._core.dtypes import wide
from .._core.sharding import is_sharded
from .layout import along_axis

Gradients = tuple[Tensor | None, ...]


def _sum(data: Tensor, offsets: Tensor, axis: int) -> Tensor:
    return defined.segment_reduce(data, offsets, axis, "sum", None)


def _expand(values: Tensor, offsets: Tensor, axis: int, rows: int, mean: bool = False) -> Tensor:
    return defined.segment_expand(values, offsets, axis, rows, mean)


def _total(data: Tensor, offsets: Tensor, axis: int) -> Tensor:
    """For each row, the sum over its segment."""
    return _expand(_sum(data, offsets, axis), offsets, axis, data.size(axis))


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """For an op whose tensors come first."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    ctx.save_for_backward(*tensors)
    ctx.options = inputs[len(tensors) :]


def save_reduce(ctx: Any, inputs: tuple[Any, ...], result: Any) -> None:
    data, offsets, axis, kind, initial = inputs
    output, ties = (result, None) if isinstance(result, Tensor) else result
    if ties is not None:
        ctx.mark_non_differentiable(ties)
    ctx.set_materialize_grads(False)
    ctx.options = (axis, kind, initial, data.size(axis))
    if kind not in ("sum", "mean"):
        ctx.save_for_backward(offsets, None if kind == "prod" else output, data, ties)
    elif is_sharded(data):  # Its placements tell the backward which rows a rank needs.
        from .._torch_private.dtensor import hollow

        ctx.save_for_backward(offsets, None, hollow(data), None)
    else:
        ctx.save_for_backward(offsets)


def reduce(ctx: Any, grad: Tensor | None, *_: Any) -> Gradients:
    if grad is None:
        return ()
    (offsets, *saved), (axis, kind, initial, rows) = ctx.saved_tensors, ctx.options
    if not saved:
        return (_expand(grad, offsets, axis, rows, kind == "mean"),)
    return (defined.segment_reduce_backward(grad, *saved, offsets, axis, kind, initial),)


def save_backward(ctx: Any, inputs: tuple[Any, ...], result: Tensor) -> None:
    *tensors, axis, kind, initial = inputs
    ctx.save_for_backward(*(tensors[-1:] if kind in ("sum", "mean") else tensors))
    ctx.options = (axis, kind, initial)


def backward(ctx: Any, outer: Tensor) -> Gradients:
    (*saved, offsets), (axis, kind, initial) = ctx.saved_tensors, ctx.options
    if not saved:
        return (_adjoint_of_expand(outer, offsets, axis, kind == "mean"),)
    grad, output, data, ties = saved
    if kind != "prod":
        shares = defined.segment_reduce_backward(torch.ones_like(grad), output, data, ties, offsets, axis, kind, None)
        return (_sum(torch.where(shares == 0, 0, outer * shares.detach()), offsets, axis),)
    others, slope = _product_of_others(data, outer, offsets, axis, initial)
    return _sum(outer * others, offsets, axis), None, slope.conj() * _expand(grad, offsets, axis, data.size(axis))


def complex_prod(grad: Tensor, data: Tensor, offsets: Tensor, axis: int, initial: Any) -> Tensor:
    others, _ = _product_of_others(data, torch.zeros_like(data), offsets, axis, initial)
    return (_expand(grad, offsets, axis, data.size(axis)) * others.conj()).contiguous()


def _product_of_others(
    data: Tensor, direction: Tensor, offsets: Tensor, axis: int, initial: Any
) -> tuple[Tensor, Tensor]:
    """For each row the product of its segment's other rows, and that product's derivative along `direction`.

    It multiplies the rows before by those after, in doubling steps. Nothing is divided, so zeros are no special case.
    """
    rows, dtype = data.size(axis), data.dtype
    numbers = torch.arange(1, offsets.size(-1), device=data.device).expand(*data.shape[:axis], -1)
    segment = along_axis(_expand(numbers, offsets, axis, rows), data, axis)  # 0 for a row in none.
    place = along_axis(torch.arange(rows, device=data.device), data, axis)

    def neighbour(pair: tuple[Tensor, Tensor], shift: int) -> tuple[Tensor, Tensor]:
        same = (segment.roll(shift, axis) == segment) & (place >= shift) & (place < rows + shift) & (segment > 0)
        return torch.where(same, pair[0].roll(shift, axis), 1), torch.where(same, pair[1].roll(shift, axis), 0)

    def multiply(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return a[0] * b[0], a[0] * b[1] + a[1] * b[0]

    before, after = (neighbour((data.to(wide(dtype)), direction.to(wide(dtype))), shift) for shift in (1, -1))
    distance = 1
    while distance < rows:
        before, after = multiply(before, neighbour(before, distance)), multiply(after, neighbour(after, -distance))
        distance *= 2
    others, slope = (
        torch.where(segment > 0, part if initial is None else part * initial, 0) for part in multiply(before, after)
    )
    return others.to(dtype), slope.to(dtype)


def save_expand(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, offsets, ctx.axis, _, ctx.mean = inputs
    ctx.save_for_backward(offsets)


def expand(ctx: Any, grad: Tensor) -> Gradients:
    return (_adjoint_of_expand(grad, ctx.saved_tensors[0], ctx.axis, ctx.mean),)


def _adjoint_of_expand(grad: Tensor, offsets: Tensor, axis: int, mean: bool) -> Tensor:
    # The initial 0 gives an empty segment, whose value reaches no row, the gradient 0 rather than NaN.
    return defined.segment_reduce(grad, offsets, axis, *(("mean", 0) if mean else ("sum", None)))


def save_extremum(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    data, offsets, axis, _ = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], offsets)
    ctx.options = (axis, data.size(axis))


def extremum(ctx: Any, grad: Tensor | None, _: None) -> Gradients:
    return () if grad is None else (defined.segment_place(grad, *ctx.saved_tensors, *ctx.options),)


def save_place(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, chosen, _, ctx.axis, _ = inputs
    ctx.save_for_backward(chosen)


def place(ctx: Any, grad: Tensor) -> Gradients:
    # An empty segment chooses the row past the last.
    padding = (0, 0) * (grad.ndim - ctx.axis - 1) + (0, 1)
    return (torch.nn.functional.pad(grad, padding).gather(ctx.axis, *ctx.saved_tensors),)


def save_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    save_inputs(ctx, (output, *inputs[1:]), output)


def softmax(ctx: Any, grad: Tensor) -> Gradients:
    return (defined.segment_softmax_backward(grad, *ctx.saved_tensors, *ctx.options),)


def softmax_backward(ctx: Any, outer: Tensor) -> Gradients:
    (grad, output, offsets), (axis, log) = ctx.saved_tensors, ctx.options
    if log:
        weighted = outer * output.exp()
        is_inside = _total(torch.ones_like(grad), offsets, axis) > 0
        of_grad = torch.where(is_inside, outer, 0) - _total(weighted, offsets, axis)
        return of_grad, -weighted * _total(grad, offsets, axis)
    of_output = outer * (grad - _total(grad * output, offsets, axis)) - grad * _total(outer * output, offsets, axis)
    return defined.segment_softmax_backward(outer, output, offsets, axis, False), of_output


def logsumexp(ctx: Any, grad: Tensor) -> Gradients:
    return (defined.segment_logsumexp_backward(grad, *ctx.saved_tensors, *ctx.options),)


def logsumexp_backward(ctx: Any, outer: Tensor) -> Gradients:
    (grad, data, offsets), (axis,) = ctx.saved_tensors, ctx.options
    weights = defined.segment_softmax(data, offsets, axis, False)
    scaled = outer * _expand(grad, offsets, axis, data.size(axis))
    return _sum(outer * weights, offsets, axis), defined.segment_softmax_backward(scaled, weights, offsets, axis, False)
