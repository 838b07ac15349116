"""The gradients of a `gather_reduce` that is not linear: one with a ReLU, a maximum or a minimum.

A target's gradient reaches only some features of its edges' messages. The kernels recompute a message to find those.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.autograd import Gradients, saved_arguments
from .._core.dtypes import wide
from .._core.op import Arguments, define
from .._core.steps import step
from ..segments import passes
from ..segments.layout import along_axis, companion
from ..segments.reduce import expanded, summed
from . import calls
from .backends import Formula, Operands
from .calls import Call, graph_in, plan_floats

_OP = "gather_reduce"
DIFFERENTIATED = ("data", "weights", "addend")


def _declare(args: Arguments) -> Call:
    call = calls.declare_message(_OP, args)
    companion(_OP, "grad", args.grad, call.target_shape, call.dtype, args.data)
    if args.output is not None:
        companion(_OP, "output", args.output, call.target_shape, call.dtype, args.data)
        call = call._replace(reduce="max")
    if args.ties is not None:
        companion(_OP, "ties", args.ties, call.target_shape, wide(call.dtype), args.data)
    backward = calls.wanted(_OP, DIFFERENTIATED, args.output_mask)
    if args.output_mask[1] and args.weights is None:
        raise RuntimeError(f"{_OP}: the gradient of the weights needs weights, got None")
    shapes = (args.data.shape, () if args.weights is None else args.weights.shape, call.edge_shape)
    return call._replace(results=calls.masked_results(call, shapes, args.output_mask), backward=backward)


def _per_tie(grad: Tensor, ties: Tensor) -> Tensor:
    """No edge reads the NaN of a target that has none."""
    return (grad / ties).to(grad.dtype).contiguous()


def _plan(args: Arguments, call: Call) -> tuple[Tensor | None, ...]:
    graph = graph_in(args)
    grad = args.grad.contiguous() if args.ties is None else step(_per_tie, args.grad, args.ties)
    data = plan_floats(call, args.data)
    output = None if args.output is None else args.output.contiguous()
    of_edges = calls.plan_edge_operands(call, args.weights, args.addend)
    operands = Operands(data, grad, output, of_edges.weights, of_edges.addend)
    gradients: list[Tensor | None] = [None, None, None]
    if args.output_mask[0]:
        reduction = passes.ACTIVE if output is None else passes.CHOSEN
        of_targets = (grad,) if output is None else (output, grad)
        against = calls.reversed_graph(graph)
        gradients[0] = calls.plan_spmm(call.reversed(), reduction, against, of_edges, of_targets, (data,), 0.0)[0]
    if args.output_mask[1]:
        formula = Formula("weights_grad", of_edges.message, output is not None)
        gradients[1] = calls.plan_sddmm(call, formula, graph, operands, args.weights.shape[1:])
    if args.output_mask[2]:
        formula = Formula("addend_grad", of_edges.message, output is not None)
        gradients[2] = calls.plan_sddmm(call, formula, graph, operands, call.feature_shape)
    return tuple(gradients)


def _second_derivative(
    ctx: Any, needs: Arguments, of_data: Tensor | None, of_weights: Tensor | None, of_addend: Tensor | None
) -> Gradients:
    """With a row for each edge. Which features a gradient reaches is a constant, and the op itself tells it."""
    args = saved_arguments(ctx)
    by_target, by_source = calls.sides(args)
    edges = args.order.size(0)
    with torch.no_grad():
        ones = torch.ones_like(args.grad)
        is_reached = backward_op(*args._replace(grad=ones, ties=None, output_mask=[False, False, True]))[2] != 0

    def weighted(values: Tensor, weights: Tensor | None) -> Tensor:
        return values if weights is None else values * along_axis(weights, values, weights.ndim - 1)

    def reached(terms: Tensor) -> Tensor:
        return torch.where(is_reached, terms, 0)

    def per_tie(values: Tensor) -> Tensor:
        return values if args.ties is None else _per_tie(values, args.ties.clamp(min=1))

    of_messages = reached(expanded(per_tie(args.grad), by_target, edges))
    outers = [] if of_addend is None else [of_addend]
    gradients = {}
    if of_data is not None:
        outer = expanded(of_data, by_source, edges)
        outers.append(weighted(outer, args.weights))
        if needs.weights:
            weights = along_axis(args.weights, outer, args.weights.ndim - 1)
            gradients["weights"] = (of_messages * outer).sum_to_size(weights.shape).view(args.weights.shape)
    if of_weights is not None:
        outers.append(weighted(expanded(args.data, by_source, edges), of_weights))
        if needs.data:
            gradients["data"] = summed(weighted(of_messages, of_weights), by_source)
    if needs.grad:
        gradients["grad"] = per_tie(summed(reached(sum(outers[1:], outers[0])), by_target))
    return gradients


def _vmap(info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    return calls.vmap_as_heads(backward_op, ("grad", *DIFFERENTIATED, "output", "ties"), info, dims, args)


backward_op = define(
    "gather_reduce_backward(Tensor grad, Tensor data, Tensor? weights, Tensor? addend, Tensor? output, Tensor? ties, "
    "Tensor offsets, Tensor order, Tensor sources, Tensor back_offsets, Tensor back_order, Tensor targets, "
    "str? activation, bool[] output_mask) -> (Tensor?, Tensor?, Tensor?)",
    declare=_declare,
    plan=_plan,
    backward=_second_derivative,
    vmap=_vmap,
    sharding="SPMM_BACKWARD",
    function=_OP,
    labels=calls.LABELS,
)
"""The gradients of `DIFFERENTIATED`, in the dtype of `grad`. `output` and `ties` are those of a maximum or minimum."""
