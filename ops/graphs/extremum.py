"""The gradient of `gather_reduce`'s maximum or minimum, for its data or for its weights."""

import math
from typing import Any

import torch
from torch import Tensor

from .._core.autograd import Gradients, saved_arguments
from .._core.dtypes import wide
from .._core.op import Arguments, Result, define
from .._core.steps import step
from ..routing.route import Route
from ..segments import passes
from ..segments.layout import along_axis, companion
from ..segments.reduce import segment_expand, segment_reduce
from . import calls
from .calls import Call, graph_in, plan_floats

_OP = "gather_reduce"


def _declare(args: Arguments) -> Call:
    data = args.data
    call = calls.declare(_OP, "data", data, args)._replace(reduce="max")
    companion(_OP, "grad", args.grad, call.target_shape, data.dtype, data)
    companion(_OP, "output", args.output, call.target_shape, data.dtype, data)
    companion(_OP, "ties", args.ties, call.target_shape, wide(data.dtype), data)
    if args.weights is not None:
        head_shape = call.feature_shape[: max(args.weights.ndim - 1, 0)]
        companion(_OP, "weights", args.weights, (call.rows, *head_shape), data.dtype, data)
        call = call._replace(heads=math.prod(head_shape))
    if not args.of_weights:
        return call._replace(results=Result(data.shape, data.dtype), backward="data")
    if args.weights is None:
        raise RuntimeError(f"{_OP}: the gradient of the weights needs weights, got None")
    return call._replace(results=Result(args.weights.shape, data.dtype), backward="weights")


def _per_tie(grad: Tensor, ties: Tensor) -> Tensor:
    """No edge reads the NaN of a target that has none."""
    return (grad / ties).to(grad.dtype).contiguous()


def _plan(args: Arguments, call: Call) -> Tensor:
    grad = step(_per_tie, args.grad, args.ties)
    data = plan_floats(call, args.data)
    output = plan_floats(call, args.output)
    if args.of_weights:
        inputs = (data, grad, output, plan_floats(call, args.weights))
        return calls.plan_sddmm(call, "chosen", graph_in(args), inputs, args.weights.shape[1:])
    against = call._replace(sources=call.segments, segments=call.sources)
    graph = calls.reversed_graph(graph_in(args))
    return calls.plan_spmm(against, passes.CHOSEN, graph, args.weights, (output, grad), (data,), 0.0)[0]


def _backward(ctx: Any, needs: Arguments, outer: Tensor) -> Gradients:
    """With a row for each edge. Which edges win is a constant."""
    args = saved_arguments(ctx)
    by_target = Route(args.order, args.order.argsort(), args.offsets)
    by_source = Route(args.back_order, args.back_order.argsort(), args.back_offsets)
    ties = args.ties.clamp(min=1)

    def weighted(values: Tensor, weights: Tensor | None) -> Tensor:
        return values if weights is None else values * along_axis(weights, values, weights.ndim - 1)

    def of_grad(terms: Tensor) -> Tensor:
        return (segment_reduce(torch.where(wins, terms, 0), "sum", route=by_target) / ties).to(args.grad.dtype)

    values = segment_expand(args.data, route=by_source)
    products = weighted(values, args.weights)
    wins = (products == segment_expand(args.output, route=by_target)) | products.isnan()
    of_edges = torch.where(wins, segment_expand(_per_tie(args.grad, ties), route=by_target), 0)
    if args.of_weights:
        of_data = segment_reduce(weighted(of_edges, outer), "sum", route=by_source)
        return {"grad": of_grad(weighted(values, outer)), "data": of_data}
    outer = segment_expand(outer, route=by_source)
    gradients = {"grad": of_grad(weighted(outer, args.weights))}
    if args.weights is not None:
        gradients["weights"] = (of_edges * outer)[..., None].sum([*range(args.weights.ndim, outer.ndim + 1)])
    return gradients


def _vmap(info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    return calls.vmap_as_heads(extremum_backward, ("grad", "data", "weights", "output", "ties"), info, dims, args)


extremum_backward = define(
    "gather_extremum_backward(Tensor grad, Tensor data, Tensor? weights, Tensor output, Tensor ties, Tensor offsets, "
    "Tensor order, Tensor sources, Tensor back_offsets, Tensor back_order, Tensor targets, bool of_weights) -> Tensor",
    declare=_declare,
    plan=_plan,
    backward=_backward,
    vmap=_vmap,
    sharding="EXTREMUM_BACKWARD",
    function=_OP,
    labels=calls.LABELS,
)
