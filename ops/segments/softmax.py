"""The softmax family and its derivatives."""

from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.autograd import Gradients, saved_arguments
from .._core.dtypes import FLOATS
from .._core.jit_trace import traced_whole
from .._core.op import Arguments, Op, define
from ..routing.route import Route
from . import bounds, passes
from .bounds import LABELS, NO_ROUTE, route_arguments
from .call import Call, plan, segments_of, vmap
from .layout import Segments, companion
from .reduce import expanded, summed


@traced_whole
def segment_softmax(
    data: Tensor,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    num_segments: int | None = None,
    route: Route | None = None,
) -> Tensor:
    """`torch.softmax` over each segment's rows, in the shape of `data`. Rows in no segment get 0.

    The arguments and the errors are those of `segment_reduce`, for floating-point data.

    Example:
        >>> ops.segment_softmax(torch.tensor([1.0, 1.0, 9.0]), indices=torch.tensor([0, 0, 1]))
        tensor([0.5000, 0.5000, 1.0000])
    """
    trusted, order, inverse = NO_ROUTE if route is None else route_arguments("segment_softmax", route)
    return softmax_op(data, axis, trusted, order, inverse, lengths, offsets, indices, unsafe, num_segments)[0]


@traced_whole
def segment_log_softmax(
    data: Tensor,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    num_segments: int | None = None,
    route: Route | None = None,
) -> Tensor:
    """`torch.log_softmax` over each segment's rows. Rows in no segment get −inf.

    It takes and raises what `segment_softmax` does.

    Example:
        >>> ops.segment_log_softmax(torch.tensor([1.0, 1.0, 9.0]), offsets=torch.tensor([0, 2]))
        tensor([-0.6931, -0.6931,    -inf])
    """
    trusted, order, inverse = NO_ROUTE if route is None else route_arguments("segment_log_softmax", route)
    return log_softmax_op(data, axis, trusted, order, inverse, lengths, offsets, indices, unsafe, num_segments)[0]


@traced_whole
def segment_logsumexp(
    data: Tensor,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    num_segments: int | None = None,
    route: Route | None = None,
) -> Tensor:
    """`torch.logsumexp` over each segment's rows: `[*batch, segments, *features]`. An empty segment gives −inf.

    The arguments and the errors are those of `segment_reduce`, for floating-point data.

    Example:
        >>> ops.segment_logsumexp(torch.tensor([0.0, 0.0, 9.0]), lengths=torch.tensor([2, 1, 0]))
        tensor([0.6931, 9.0000,   -inf])
    """
    trusted, order, inverse = NO_ROUTE if route is None else route_arguments("segment_logsumexp", route)
    return logsumexp_op(data, axis, trusted, order, inverse, lengths, offsets, indices, unsafe, num_segments)[0]


def _declare(op: str, args: Arguments, reduction: passes.Reduction, broadcast: passes.Broadcast | None) -> Call:
    work = bounds.declare_over_rows(op, "data", args.data, args)
    checks.dtype(op, "data", args.data, FLOATS)
    return Call(work._replace(reduction=reduction, broadcast=broadcast, per_row=(args.data,)), op, 1, args.for_backward)


def _save_output(ctx: Any, args: Arguments, results: Any) -> None:
    ctx.axis = args.axis % args.data.ndim
    ctx.save_for_backward(results[0], *segments_of(args, results))


def _softmax_backward(ctx: Any, grad: Tensor, log: bool) -> Gradients:
    output, offsets, order = ctx.saved_tensors
    return {"data": softmax_backward_op(grad, output, offsets, ctx.axis, log, order)}


def _save_data(ctx: Any, args: Arguments, results: Any) -> None:
    ctx.axis = args.axis % args.data.ndim
    ctx.save_for_backward(args.data, *segments_of(args, results))


def _logsumexp_backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    data, offsets, order = ctx.saved_tensors
    return {"data": logsumexp_backward_op(grad, data, offsets, ctx.axis, order)}


softmax_op: Op = define(
    "segment_softmax.v3(Tensor data, int axis, Tensor? trusted_offsets, Tensor? order, "
    "Tensor? inverse=None, Tensor? lengths=None, Tensor? offsets=None, Tensor? indices=None, bool unsafe=False, "
    "SymInt? num_segments=None, bool for_backward=False) -> (Tensor, Tensor?)",
    declare=lambda args: _declare("segment_softmax", args, passes.EXP_SUM, passes.SOFTMAX),
    plan=plan,
    save=_save_output,
    backward=lambda ctx, needs, grad: _softmax_backward(ctx, grad, log=False),
    vmap=lambda *call: vmap(softmax_op, "segment_softmax", *call),
    sharding="PUBLIC",
    labels=LABELS,
)
log_softmax_op: Op = define(
    "segment_log_softmax(Tensor data, int axis, Tensor? trusted_offsets, Tensor? order, "
    "Tensor? inverse=None, Tensor? lengths=None, Tensor? offsets=None, Tensor? indices=None, bool unsafe=False, "
    "SymInt? num_segments=None, bool for_backward=False) -> (Tensor, Tensor?)",
    declare=lambda args: _declare("segment_log_softmax", args, passes.EXP_SUM, passes.LOG_SOFTMAX),
    plan=plan,
    save=_save_output,
    backward=lambda ctx, needs, grad: _softmax_backward(ctx, grad, log=True),
    vmap=lambda *call: vmap(log_softmax_op, "segment_log_softmax", *call),
    sharding="PUBLIC",
    labels=LABELS,
)
logsumexp_op: Op = define(
    "segment_logsumexp.v3(Tensor data, int axis, Tensor? trusted_offsets, Tensor? order, "
    "Tensor? inverse=None, Tensor? lengths=None, Tensor? offsets=None, Tensor? indices=None, bool unsafe=False, "
    "SymInt? num_segments=None, bool for_backward=False) -> (Tensor, Tensor?)",
    declare=lambda args: _declare("segment_logsumexp", args, passes.LOGSUMEXP, None),
    plan=plan,
    save=_save_data,
    backward=_logsumexp_backward,
    vmap=lambda *call: vmap(logsumexp_op, "segment_logsumexp", *call),
    sharding="PUBLIC",
    labels=LABELS,
)


def _declare_backward_over(op: str, data: Tensor, args: Arguments) -> passes.Work:
    checks.dtype(op, "data", data, FLOATS)
    return bounds.declare_trusted(
        op, data, Segments(args.axis, args.offsets, args.order), bounds.rows_of(data, args.axis)
    )


def _declare_softmax_backward(args: Arguments) -> Call:
    op = "segment_log_softmax" if args.log else "segment_softmax"
    work = _declare_backward_over(op, args.output, args)
    companion(op, "grad", args.grad, work.layout.row_shape, args.output.dtype, args.output)
    reduction = passes.WIDE_SUM if args.log else passes.DOT
    broadcast = passes.LOG_SOFTMAX_GRAD if args.log else passes.SOFTMAX_GRAD
    work = work._replace(reduction=reduction, broadcast=broadcast, per_row=(args.grad, args.output))
    return Call(work, op, backward=True)


def _softmax_second_derivative(ctx: Any, needs: Arguments, outer: Tensor) -> Gradients:
    grad, output, offsets, axis, log, order = saved_arguments(ctx)
    return softmax_backward_grads(outer, grad, output, Segments(axis, offsets, order), log)


def softmax_backward_grads(outer: Tensor, grad: Tensor, output: Tensor, segments: Segments, log: bool) -> Gradients:
    """The gradients of the `grad` and the `output` of a softmax's backward, whose result has the gradient `outer`."""
    axis, offsets, order = segments

    def total(data: Tensor) -> Tensor:
        return expanded(summed(data, segments), segments, data.size(axis))

    if log:
        weighted = outer * output.exp()
        of_grad = torch.where(total(torch.ones_like(grad)) > 0, outer, 0) - total(weighted)
        return {"grad": of_grad, "output": -weighted * total(grad)}
    of_output = outer * (grad - total(grad * output)) - grad * total(outer * output)
    return {"grad": softmax_backward_op(outer, output, offsets, axis, False, order), "output": of_output}


softmax_backward_op: Op = define(
    "segment_softmax_backward(Tensor grad, Tensor output, Tensor offsets, int axis, bool log, Tensor? order=None) "
    "-> Tensor",
    declare=_declare_softmax_backward,
    plan=plan,
    backward=_softmax_second_derivative,
    vmap=lambda *call: vmap(softmax_backward_op, "segment_softmax", *call),
    sharding="INDEPENDENT",
)


def _declare_logsumexp_backward(args: Arguments) -> Call:
    """It sums the exponentials again, as `exp(data - output)` would magnify the rounding of a large or 16-bit one."""
    op = "segment_logsumexp"
    work = _declare_backward_over(op, args.data, args)
    companion(op, "grad", args.grad, work.layout.segment_shape, args.data.dtype, args.data)
    work = work._replace(reduction=passes.EXP_SUM, broadcast=passes.LOGSUMEXP_GRAD)
    return Call(work._replace(per_row=(args.data,), per_segment=(args.grad,)), op, backward=True)


def _logsumexp_second_derivative(ctx: Any, needs: Arguments, outer: Tensor) -> Gradients:
    grad, data, offsets, axis, order = saved_arguments(ctx)
    segments = Segments(axis, offsets, order)
    weights = softmax_op(data, *segments)[0]
    scaled = outer * expanded(grad, segments, data.size(axis))
    of_data = softmax_backward_op(scaled, weights, offsets, axis, False, order)
    return {"grad": summed(outer * weights, segments), "data": of_data}


logsumexp_backward_op: Op = define(
    "segment_logsumexp_backward(Tensor grad, Tensor data, Tensor offsets, int axis, Tensor? order=None) -> Tensor",
    declare=_declare_logsumexp_backward,
    plan=plan,
    backward=_logsumexp_second_derivative,
    vmap=lambda *call: vmap(logsumexp_backward_op, "segment_logsumexp", *call),
    sharding="INDEPENDENT",
)
