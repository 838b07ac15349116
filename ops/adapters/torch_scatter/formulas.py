"""What each function of `ops.compat` computes once its rows are grouped, and the derivative of that."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from ..._core.autograd import Gradients
from ..._core.op import Arguments
from ..._core.sharding import replicated_like
from ...segments.extremum import extremum_op, to_rows_op
from ...segments.layout import Segments
from ...segments.reduce import backward_op, expand_op, reduce_op, summed
from ...segments.softmax import logsumexp_backward_op, softmax_backward_op, softmax_op
from .call import COMPOSITES, EXTREMA, GATHERS, REDUCTIONS, Call, Results
from .evaluators import Evaluator

EPS = 1e-12  # torch_scatter's default. It is added to sums of at least 1, so it is left out.


def evaluate(evaluator: Evaluator, call: Call, segments: Segments, eps: Any = 0) -> tuple[Any, ...]:
    """The op's `Results`."""
    apply = evaluator.apply
    data = call.args.src.contiguous()
    if call.is_flattened:
        data = apply(torch.flatten, data, call.first, call.end - 1)
    if evaluator.layout.dtype != call.args.src.dtype:
        data = apply(Tensor.to, data, evaluator.layout.dtype)

    integers = None
    saved = None
    match call.formula:
        case "sum" | "mean" | "prod":
            output = evaluator.reduce(data, segments, call.formula)
        case "total":
            output = evaluator.reduce(data, segments, "sum")
            integers = counts_of(evaluator, call, segments)
        case "squares":
            saved = apply(torch.sub, data, evaluator.expand(evaluator.reduce(data, segments, "mean"), segments))
            output = evaluator.reduce(apply(torch.mul, saved, saved), segments, "sum")
            integers = counts_of(evaluator, call, segments)
        case "min" | "max":
            output, integers = evaluator.extremum(data, segments, call.formula)
            if call.is_flattened:
                saved = integers
                inner = math.prod(call.args.src.shape[call.dim + 1 : call.end])
                integers = apply(_args_of, saved, call.output_shape, inner, call.rows, evaluator.layout.rows)
        case "gather":
            output = evaluator.expand(data, segments)
        case "logsumexp":
            output = evaluator.logsumexp(data, segments)
            if not 0 <= eps <= EPS:
                term = _term_of_eps(evaluator, data, segments, eps)
                output = apply(torch.add, output, apply(torch.masked_fill, term, apply(torch.isinf, output), 0))
        case _:
            output = evaluator.softmax(data, segments, log=call.formula == "log_softmax")
            if not 0 <= eps <= EPS:
                term = _term_of_eps(evaluator, data, segments, eps)
                output = apply(torch.sub, output, evaluator.expand(term, segments))

    _, offsets, order = segments
    if call.is_flattened:
        output = evaluator.reshape(output, call.output_shape)
        order = apply(torch.reshape, order, call.flattened_shape(call.rows))
    if call.batch and not call.is_sorted:
        offsets = apply(torch.reshape, offsets, (*call.batch, -1))
    return tuple(Results(output, offsets, order, integers, saved))


def counts_of(evaluator: Evaluator, call: Call, segments: Segments) -> Tensor:
    apply = evaluator.apply
    counts = apply(torch.clamp_min, apply(torch.diff, segments.offsets), 1)
    if call.is_flattened:
        counts = apply(torch.reshape, counts, call.flattened_shape(call.segments))
    return apply(operator.getitem, counts, (..., *[None] * len(evaluator.layout.trailing)))


def _args_of(rows: Tensor, shape: tuple[int, ...], inner: int, size: int, no_row: int) -> Tensor:
    """Flattened rows as positions along a dimension of `size`, whose entries lie `inner` rows apart."""
    rows = rows.reshape(shape)
    return torch.where(rows < no_row, rows // max(inner, 1) % max(size, 1), size)


def _term_of_eps(evaluator: Evaluator, data: Tensor, segments: Segments, eps: Any) -> Tensor:
    """What `eps` adds to the logarithm of each segment's sum of `exp(row - peak)`."""
    peak = evaluator.extremum(evaluator.softmax(data, segments, log=False), segments, "max")[0]
    return evaluator.apply(torch.log1p, evaluator.apply(torch.mul, peak, eps))


def with_replicated_integers(results: tuple[Any, ...]) -> tuple[Any, ...]:
    """`Results` whose `integers` torch can combine with the output, also if that is a DTensor."""
    output, offsets, order, integers, saved = results
    return output, offsets, order, None if integers is None else replicated_like(integers, output), saved


def into_out(out: Tensor, output: Tensor, arg: Any, reduce: str, no_row: int) -> tuple[Tensor, Any]:
    """Includes what `out` holds in a sum, product or extremum, and writes the result there."""
    if reduce == "mul":
        return out.mul_(output), None
    if arg is None:
        return out.copy_(output + out), None
    wins = (output > out if reduce == "max" else output < out) & (arg < no_row)
    return out.copy_(torch.where(wins, output, out)), torch.where(wins, arg, no_row)


def mean_of(total: Tensor, counts: Tensor, start: Tensor | None, dtype: torch.dtype, rounding: str) -> Tensor:
    """`rounding` is that of a mean of integers."""
    if start is not None:
        total = total + start
    return total.div(counts, rounding_mode=rounding if total.dtype == torch.int64 else None).to(dtype)


def with_own_arg(pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """An extremum and an arg that the caller may edit, as the backward keeps another."""
    result, arg = pair
    return result, arg.clone() if result.requires_grad else arg


def save(ctx: Any, args: Arguments, results: tuple[Any, ...]) -> None:
    output, offsets, order, integers, saved = results
    formula = "gather" if args.op in GATHERS else COMPOSITES.get(args.op) or REDUCTIONS[args.reduce]
    ctx.set_materialize_grads(False)
    ctx.formula = "total" if formula == "mean" and integers is not None else formula
    ctx.shape = args.src.shape
    ctx.dtype = args.src.dtype
    ctx.eps = getattr(args, "eps", 0)
    bounds = args.indptr if "indptr" in args._fields else args.index
    ctx.axis = (bounds if order is None else offsets).ndim - 1
    if formula in ("prod", "logsumexp"):
        saved = args.src
    elif formula in ("softmax", "log_softmax"):
        saved = output
    elif formula in EXTREMA and saved is None:
        saved = integers
    ctx.save_for_backward(offsets, order, saved)


def backward(ctx: Any, needs: Arguments, grad: Tensor | None, *grads: Any) -> Gradients:
    """Written with the segment ops, so it has a derivative too. Only that one gives the deviations a gradient."""
    of_deviations = grads[-1]
    if not needs.src or (grad is None and of_deviations is None):
        return {}
    offsets, order, saved = ctx.saved_tensors
    axis = ctx.axis
    end = axis + (1 if order is None else order.ndim)
    segments = Segments(axis, offsets) if order is None else Segments(axis, offsets.flatten(), order.flatten())
    rows = math.prod(ctx.shape[axis:end])
    if grad is None:
        return {"src": _centred(of_deviations, segments, rows).reshape(ctx.shape).to(ctx.dtype)}
    is_flattened = end - axis > 1
    if is_flattened:  # `jacobian(vectorize=True)` has no batching rule for `flatten`.
        grad = grad.reshape(*grad.shape[:axis], math.prod(grad.shape[axis:end]), *grad.shape[end:])
    match ctx.formula:
        case "sum" | "mean" | "total":
            result = expand_op(grad, rows, ctx.formula == "mean", *segments)[0]
        case "prod":
            result = backward_op(grad, None, saved.flatten(axis, end - 1), None, "prod", None, *segments)[0]
        case "min" | "max":
            result = to_rows_op(grad, saved, segments.offsets, axis, rows, segments.order)
        case "squares":
            result = 2 * (expand_op(grad, rows, False, *segments)[0] * saved)
            result = _centred(result if of_deviations is None else result + of_deviations, segments, rows)
        case "gather":
            result = summed(grad, segments)
        case "logsumexp":
            result = _logsumexp_grad(grad, saved.flatten(axis, end - 1), segments, ctx.eps)
        case _:
            result = _softmax_grad(grad, saved.flatten(axis, end - 1), segments, ctx.formula == "log_softmax", ctx.eps)
    return {"src": (result.reshape(ctx.shape) if is_flattened else result).to(ctx.dtype)}


def _centred(data: Tensor, segments: Segments, rows: int) -> Tensor:
    """Less each segment's mean, which is its own adjoint."""
    return data - expand_op(reduce_op(data, "sum", None, None, *segments)[0], rows, True, *segments)[0]


def _logsumexp_grad(grad: Tensor, data: Tensor, segments: Segments, eps: Any) -> Tensor:
    """A segment of only −inf gives the constant 0, so its gradient is 0 and not NaN.

    `eps` counts as one more row that follows the peak, so its fraction of the gradient goes to the peak's row.
    """
    axis, offsets, order = segments
    is_masked = data == -math.inf
    if torch.is_grad_enabled():
        data = data.masked_fill(is_masked, -math.inf)
    if 0 <= eps <= EPS:
        return logsumexp_backward_op(grad, data, offsets, axis, order).masked_fill(is_masked, 0)
    peak, peak_rows = extremum_op(softmax_op(data, *segments)[0], offsets, axis, "max", order)
    of_rows = grad / (1 + eps * peak)
    of_peak = to_rows_op(of_rows * eps * peak, peak_rows, offsets, axis, data.size(axis), order)
    return (logsumexp_backward_op(of_rows, data, offsets, axis, order) + of_peak).masked_fill(is_masked, 0)


def _softmax_grad(grad: Tensor, output: Tensor, segments: Segments, log: bool, eps: Any) -> Tensor:
    """`eps` is as in `_logsumexp_grad`."""
    axis, offsets, order = segments
    result = softmax_backward_op(grad, output, offsets, axis, log, order)
    if 0 <= eps <= EPS:
        return result
    peak, peak_rows = extremum_op(output, offsets, axis, "max", order)
    of_peak = reduce_op(grad, "sum", None, None, *segments)[0] * eps * peak.exp().to(grad.dtype)
    return result - to_rows_op(of_peak, peak_rows, offsets, axis, output.size(axis), order)
