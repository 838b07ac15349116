"""`segment_reduce` and its adjoints. Their derivatives are written with these ops, and so have derivatives too."""

from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.autograd import Gradients
from .._core.dtypes import FLOATS, INEXACT, INTEGERS, wide
from .._core.jit_trace import traced_whole
from .._core.op import Arguments, Op, define
from .._core.sharding import is_sharded
from .._core.steps import step
from ..routing.route import Route
from . import bounds, launches, passes
from .bounds import LABELS, NO_ROUTE, route_arguments
from .call import Call, check_initial, plan, segments_of, vmap
from .layout import MOST_ROWS, TRUSTED, Segments, check_count, companion, is_empty
from .products import product_of_others

REDUCTIONS = {"sum": "sum", "mean": "mean", "prod": "prod", "max": "max", "amax": "max", "min": "min", "amin": "min"}
NUMBERS = (*INEXACT, *INTEGERS)
ORDERED = (*FLOATS, *INTEGERS)
WITH_TIES = {"max": passes.MAX_AND_TIES, "min": passes.MIN_AND_TIES}

_DTYPES = {"sum": NUMBERS, "mean": INEXACT, "prod": NUMBERS, "max": ORDERED, "min": ORDERED}
_FORMULAS = {"sum": passes.SUM, "mean": passes.MEAN, "prod": passes.PROD, "max": passes.MAX, "min": passes.MIN}
_LINEAR = ("sum", "mean")


@traced_whole
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: complex | None = None,
    num_segments: int | None = None,
    route: Route | None = None,
    empty: complex | None = None,
) -> Tensor:
    """Reduces each segment's rows along `axis`. A drop-in for `torch.segment_reduce`.

    Args:
        data: `[*batch, rows, *features]`.
        reduce: `sum`, `mean`, `prod`, `max` (or `amax`), `min` (or `amin`).
        lengths: `[segments]` or `[*batch, segments]`. They sum to `rows`.
        indices: `[rows]` or `[*batch, rows]`: each row's segment, sorted.
        offsets: `[segments + 1]` or `[*batch, segments + 1]`. They win over `lengths`, and need not cover every row.
        axis: The dimension of the rows.
        unsafe: Lets `lengths` sum to fewer rows. On a GPU it also skips the check of the bounds' values, and its sync.
        initial: It is included in every reduction, and is the result of an empty segment.
        num_segments: With `indices`, the number of segments. The default is the last index plus one.
        route: What `ops.route` makes of the rows' ids, in any order. It is given alone, and never costs a sync.
        empty: The result of an empty segment. It touches no other, and wins over `initial`.

    Returns:
        `[*batch, segments, *features]`, in the dtype of `data`.

    Raises:
        RuntimeError: The bounds, shapes, dtypes or devices do not fit.
        IndexError: `axis` or an index is out of range.
        TypeError: An argument has the wrong Python type.

    Example:
        >>> ops.segment_reduce(torch.tensor([1.0, 2.0, 3.0, 4.0]), "mean", lengths=torch.tensor([3, 1]))
        tensor([2., 4.])
        >>> route = ops.route(torch.tensor([2, 0, 2, -1]), 3)
        >>> ops.segment_reduce(torch.tensor([1.0, 2.0, 3.0, 4.0]), "max", route=route, empty=0)
        tensor([2., 0., 3.])
    """
    trusted, order, inverse = NO_ROUTE if route is None else route_arguments("segment_reduce", route)
    return reduce_op(
        data, reduce, initial, empty, axis, trusted, order, inverse, lengths, offsets, indices, unsafe, num_segments
    )[0]


def _check_reduction(op: str, args: Arguments) -> str:
    """Gives the reduction's usual name."""
    checks.one_of(op, "reduce", args.reduce, REDUCTIONS)
    reduce = REDUCTIONS[args.reduce]
    checks.dtype(op, "data", args.data, _DTYPES[reduce], reduce)
    if args.initial is not None:
        check_initial(op, args.initial, args.data.dtype)
    return reduce


def _declare(args: Arguments) -> Call:
    op = "segment_reduce"
    reduce = _check_reduction(op, args)
    work = bounds.declare_over_rows(op, "data", args.data, args)
    if args.empty is not None:
        check_initial(op, args.empty, args.data.dtype, "empty")
    has_initial = args.initial is not None
    kernel_fills = args.empty is not None and not has_initial and args.data.dtype in FLOATS
    # Counting them spares the backward a pass.
    counts_ties = args.for_backward and reduce in WITH_TIES and args.data.dtype in FLOATS
    reduction = WITH_TIES[reduce] if counts_ties else _FORMULAS[reduce]
    if reduce == "mean" and (has_initial or kernel_fills):
        reduction = passes.MEAN_FROM_INITIAL
    if kernel_fills:
        reduction = reduction._replace(only_if_empty=True)
    work = work._replace(
        reduction=reduction, per_row=(args.data,), initial=args.empty if kernel_fills else args.initial
    )
    return Call(work, op, 2, args.for_backward, reduce, has_initial, kernel_fills, counts_ties)


def _plan(args: Arguments, call: Call) -> Any:
    if args.empty is None or call.empty:
        return plan(args, call)
    outputs, offsets = launches.plan(call.work, keeps_offsets=True)
    output = step(_fill_empty, outputs[0], offsets, len(call.work.layout.leading), args.empty)
    return call.arranged((output, outputs[1]), offsets)


def _fill_empty(output: Tensor, offsets: Tensor, axis: int, empty: Any) -> Tensor:
    return output.masked_fill_(is_empty(offsets, output, axis), empty)


def _save(ctx: Any, args: Arguments, results: Any) -> None:
    data, reduce, initial, empty, axis, trusted_offsets, order, *_ = args
    output, offsets, ties = results
    shape = data.shape
    ctx.options = (reduce, initial, axis % len(shape), shape[axis])
    if offsets is None:
        offsets = trusted_offsets
    if ties is not None:  # With `empty`, the output may be edited in place.
        ctx.save_for_backward(offsets, order, output if empty is None else output.clone(), data, ties)
    elif reduce == "prod":
        ctx.save_for_backward(offsets, order, None, data, None)
    elif type(data) is not Tensor and is_sharded(data) and order is None:
        from .._torch_private.dtensor import hollow

        # Its placements tell the backward which rows a rank needs.
        ctx.save_for_backward(offsets, order, None, hollow(data), None)
    else:
        ctx.save_for_backward(offsets, order)


def _backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    reduce, initial, axis, rows = ctx.options
    saved = ctx.saved_tensors
    if len(saved) == 2:
        return {"data": expand_op(grad, rows, reduce == "mean", axis, saved[0], saved[1])[0]}
    offsets, order, output, data, ties = saved
    return {"data": backward_op(grad, output, data, ties, reduce, initial, axis, offsets, order)[0]}


reduce_op: Op = define(
    "segment_reduce.v3(Tensor data, str reduce, Scalar? initial, Scalar? empty, int axis, Tensor? trusted_offsets, "
    "Tensor? order, Tensor? inverse=None, Tensor? lengths=None, Tensor? offsets=None, Tensor? indices=None, "
    "bool unsafe=False, SymInt? num_segments=None, bool for_backward=False) -> (Tensor, Tensor?, Tensor?)",
    declare=_declare,
    plan=_plan,
    save=_save,
    backward=_backward,
    vmap=lambda *call: vmap(reduce_op, "segment_reduce", *call),
    sharding="REDUCE",
    labels=LABELS,
)
"""For its backward, it also gives the offsets and the number of ties of a maximum or minimum."""


def summed(data: Tensor, segments: Segments, mean: bool = False) -> Tensor:
    """The adjoint of `expanded`. The initial 0 gives an empty segment the gradient 0, and not NaN."""
    return reduce_op(data, "mean" if mean else "sum", 0 if mean else None, None, *segments)[0]


@traced_whole
def segment_reduce_backward(
    grad: Tensor,
    output: Tensor,
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: complex | None = None,
) -> Tensor:
    """The gradient of `segment_reduce` for `data`. A drop-in for `torch.ops.aten._segment_reduce_backward`.

    `output` is the forward's result, and `grad` has its shape and dtype. The other arguments and the errors are those
    of `segment_reduce` with `unsafe=True`. Ties of a maximum or minimum share the gradient equally.

    Example:
        >>> data, lengths = torch.tensor([5.0, 1.0, 5.0, 2.0]), torch.tensor([3, 1])
        >>> output = ops.segment_reduce(data, "max", lengths=lengths)
        >>> ops.segment_reduce_backward(torch.ones(2), output, data, "max", lengths=lengths)
        tensor([0.5000, 0.0000, 0.5000, 1.0000])
    """
    if output is None:  # The op's own derivatives may leave it out.
        checks.tensor("segment_reduce_backward", "output", output)
    return backward_op(grad, output, data, None, reduce, initial, axis, None, None, None, lengths, offsets)[0]


def _declare_backward(args: Arguments) -> Call:
    op = "segment_reduce_backward"
    grad, output, data, ties, *_ = args
    checks.dtype(op, "data", data, INEXACT)
    reduce = _check_reduction(op, args)
    work = bounds.declare_over_rows(op, "data", data, args)
    if work.layout.segments is None:
        raise RuntimeError(f"{op}: expected lengths or offsets, got indices")
    shape = work.layout.segment_shape
    companion(op, "grad", grad, shape, data.dtype, data)
    if output is not None:
        companion(op, "output", output, shape, data.dtype, data)
    elif reduce in WITH_TIES:
        raise RuntimeError(f"{op}: {reduce} needs output, got None")
    if ties is not None:
        companion(op, "ties", ties, shape, wide(data.dtype), data)
    if reduce in _LINEAR:
        work = work._replace(broadcast=passes.MEAN_GRAD if reduce == "mean" else passes.COPY, per_segment=(grad,))
    elif reduce == "prod":
        work = work._replace(reduction=passes.FACTORS, broadcast=passes.PROD_GRAD, initial=args.initial)
        work = work._replace(per_row=(data,), per_segment=(grad,))
    else:
        work = work._replace(reduction=passes.TIES if ties is None else None, broadcast=passes.EXTREMUM_GRAD)
        work = work._replace(per_row=(data,), per_segment=(output, grad) if ties is None else (output, grad, ties))
    return Call(work, op, 1, args.for_backward, reduce, ties=ties is not None)


def _plan_backward(args: Arguments, call: Call) -> Any:
    if not (call.reduce == "prod" and args.data.dtype.is_complex):
        return plan(args, call)
    layout, form, given, *_ = call.work
    offsets = given if form is TRUSTED else launches.plan_offsets(given, form, layout.rows, layout.segments)
    segments = Segments(len(layout.leading), offsets, args.order)
    return call.arranged((step(_complex_product_grad, args.grad, args.data, segments, args.initial),), offsets)


def _complex_product_grad(grad: Tensor, data: Tensor, segments: Segments, initial: Any) -> Tensor:
    others = product_of_others(data, torch.zeros_like(data), segments, initial)[0]
    return (expanded(grad, segments, data.size(segments.axis)) * others.conj()).contiguous()


def _save_backward(ctx: Any, args: Arguments, results: Any) -> None:
    ctx.axis = args.axis % args.data.ndim
    ctx.reduce = REDUCTIONS[args.reduce]
    ctx.initial = args.initial
    operands = () if ctx.reduce in _LINEAR else (args.grad, args.output, args.data, args.ties)
    ctx.save_for_backward(*segments_of(args, results), *operands)


def _second_derivative(ctx: Any, needs: Arguments, outer: Tensor) -> Gradients:
    offsets, order, *saved = ctx.saved_tensors
    segments = Segments(ctx.axis, offsets, order)
    if not saved:
        return {"grad": summed(outer, segments, ctx.reduce == "mean")}
    grad, output, data, ties = saved
    if ctx.reduce in WITH_TIES:
        fractions = backward_op(torch.ones_like(grad), output, data, ties, ctx.reduce, None, *segments)[0]
        return {"grad": summed(torch.where(fractions == 0, 0, outer * fractions.detach()), segments)}
    others, slope = product_of_others(data, outer, segments, ctx.initial)
    of_data = slope.conj() * expanded(grad, segments, data.size(ctx.axis))
    return {"grad": summed(outer * others, segments), "data": of_data}


backward_op: Op = define(
    "segment_reduce_backward.v3(Tensor grad, Tensor? output, Tensor data, Tensor? ties, str reduce, Scalar? initial, "
    "int axis, Tensor? trusted_offsets, Tensor? order, Tensor? inverse=None, Tensor? lengths=None, "
    "Tensor? offsets=None, Tensor? indices=None, bool unsafe=True, bool for_backward=False) -> (Tensor, Tensor?)",
    declare=_declare_backward,
    plan=_plan_backward,
    save=_save_backward,
    backward=_second_derivative,
    vmap=lambda *call: vmap(backward_op, "segment_reduce_backward", *call),
    sharding="BACKWARD",
    labels=LABELS,
)


@traced_whole
def segment_expand(
    values: Tensor,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    size: int | None = None,
    route: Route | None = None,
) -> Tensor:
    """Gives each row its segment's value, and 0 to rows in no segment: the adjoint of the sum.

    `values` is `[*batch, segments, *features]` and the result is `[*batch, size, *features]`. By default `size` is the
    number of ids or else the last segment's end, which costs a sync on a GPU. The bounds must fit a given `size` as
    they fit the rows of `segment_reduce`, whose other arguments and errors it has too.

    Example:
        >>> ops.segment_expand(torch.tensor([7.0, 8.0]), offsets=torch.tensor([0, 2, 3]), size=4)
        tensor([7., 7., 8., 0.])
    """
    trusted, order, inverse = NO_ROUTE if route is None else route_arguments("segment_expand", route)
    return expand_op(values, size, False, axis, trusted, order, inverse, lengths, offsets, indices, unsafe)[0]


def _declare_expand(args: Arguments) -> Call:
    op = "segment_expand"
    check_count(op, "size", args.size, MOST_ROWS)
    work = bounds.declare_over_segments(op, "values", args.values, args, args.size)
    checks.dtype(op, "values", args.values, INEXACT if args.mean else (*NUMBERS, torch.bool))
    work = work._replace(broadcast=passes.MEAN_GRAD if args.mean else passes.COPY, per_segment=(args.values,))
    return Call(work, "segment_reduce_backward" if args.mean else op, 1, args.for_backward, "mean")


def _save_expand(ctx: Any, args: Arguments, results: Any) -> None:
    ctx.axis = args.axis % args.values.ndim
    ctx.mean = args.mean
    ctx.save_for_backward(*segments_of(args, results))


expand_op: Op = define(
    "segment_expand.v3(Tensor values, SymInt? size, bool mean, int axis, Tensor? trusted_offsets, Tensor? order, "
    "Tensor? inverse=None, Tensor? lengths=None, Tensor? offsets=None, Tensor? indices=None, bool unsafe=False, "
    "bool for_backward=False) -> (Tensor, Tensor?)",
    declare=_declare_expand,
    plan=plan,
    save=_save_expand,
    backward=lambda ctx, needs, grad: {"values": summed(grad, Segments(ctx.axis, *ctx.saved_tensors), ctx.mean)},
    vmap=lambda *call: vmap(expand_op, "segment_expand", *call),
    sharding="EXPAND",
    labels=LABELS,
)
"""The adjoint of the sum or, with `mean`, of the mean."""


def expanded(values: Tensor, segments: Segments, rows: int | None) -> Tensor:
    return expand_op(values, rows, False, *segments)[0]
