"""A graph attention layer's weights as one op, and their gradient as another.

The plans chain an SDDMM and segment passes. That spares host time, which bounds a GPU's step on a small graph.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._core import checks
from .._core.autograd import Gradients, saved_arguments
from .._core.dtypes import FLOATS
from .._core.jit_trace import traced_whole
from .._core.op import Arguments, Result, define
from .._core.steps import step
from ..segments import launches, passes
from ..segments.layout import TRUSTED, Layout, Segments, companion, vector
from ..segments.passes import Broadcast, Reduction, Tensors, Work
from ..segments.reduce import expanded
from ..segments.softmax import softmax_backward_grads
from . import calls
from .backends import Formula, Operands
from .calls import Call, graph_in, plan_floats
from .edges import Edges, graph_of

_OP = "gat_weights"
SCORES = ("source_scores", "target_scores", "edge_scores")
OF_EDGES = ("grad", "weights", "scores")

_leaky_relu_backward = torch.ops.aten.leaky_relu_backward.default


@traced_whole
def gat_weights(
    source_scores: Tensor, target_scores: Tensor, edge_scores: Tensor | None, edges: Edges, negative_slope: float
) -> Tensor:
    """`softmax(leaky_relu(source_scores[source] + target_scores[target] + edge_scores))` over each target's edges.

    The scores are `[sources, *heads]`, `[targets, *heads]` and `[edges, *heads]`. Padding gets 0.
    """
    return forward_op(source_scores, target_scores, edge_scores, *graph_of(_OP, edges), negative_slope)[0]


def _declare(args: Arguments) -> Call:
    call = calls.declare(_OP, "source_scores", args.source_scores, args)
    call = calls.with_operand(_OP, "target_scores", call, args.target_scores, call.target_shape, args.source_scores)
    if args.edge_scores is not None:
        call = calls.with_operand(_OP, "edge_scores", call, args.edge_scores, call.edge_shape, args.source_scores)
    result = Result(call.edge_shape, call.dtype)
    results = (result, result if args.for_backward else None)
    return call._replace(heads=call.features, results=results, workload=_OP)


def _plan(args: Arguments, call: Call) -> tuple[Tensor, Tensor | None]:
    of_nodes = Operands(plan_floats(call, args.source_scores), plan_floats(call, args.target_scores))
    scores = calls.plan_sddmm(call, Formula("add"), graph_in(args), of_nodes, call.feature_shape)
    if args.edge_scores is not None:
        scores = step(Tensor.add_, scores, args.edge_scores)
    logits = step(functional.leaky_relu, scores, args.negative_slope)
    softmax = _work(call, args.offsets, args.order, (logits,), passes.EXP_SUM, passes.SOFTMAX)
    return launches.plan(softmax)[0][0], scores if args.for_backward else None


def _work(
    call: Call, offsets: Tensor, order: Tensor, per_edge: Tensors, reduction: Reduction, broadcast: Broadcast | None
) -> Work:
    """Segment passes over one side's route."""
    layout = Layout(call.device, call.dtype, (), call.rows, offsets.size(0) - 1, call.feature_shape, True, call.rows)
    return Work(layout, TRUSTED, offsets, (order,), reduction, broadcast, per_edge)


def _save(ctx: Any, args: Arguments, results: tuple[Tensor, Tensor]) -> None:
    ctx.negative_slope = args.negative_slope
    ctx.save_for_backward(*results, args.offsets, args.order, args.back_offsets, args.back_order)


def _backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    of_sources, of_targets, of_edges = backward_op(grad, *ctx.saved_tensors, ctx.negative_slope)
    return dict(zip(SCORES, (of_sources, of_targets, of_edges if needs.edge_scores else None), strict=True))


def _vmap(info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    return calls.vmap_as_heads(forward_op, SCORES, info, dims, args)


forward_op = define(
    "gat_weights(Tensor source_scores, Tensor target_scores, Tensor? edge_scores, Tensor offsets, Tensor order, "
    "Tensor sources, Tensor back_offsets, Tensor back_order, Tensor targets, float negative_slope, "
    "bool for_backward=False) -> (Tensor, Tensor?)",
    declare=_declare,
    plan=_plan,
    save=_save,
    backward=_backward,
    vmap=_vmap,
    sharding="GAT_WEIGHTS",
    labels=calls.LABELS,
)
"""Its second result is the sum of the scores."""


def _declare_backward(args: Arguments) -> Call:
    weights = args.weights
    checks.dtype(_OP, "weights", weights, FLOATS)
    edges = args.order.numel()
    companion(_OP, "weights", weights, (edges, *weights.shape[1:]), weights.dtype, weights)
    companion(_OP, "grad", args.grad, weights.shape, weights.dtype, weights)
    companion(_OP, "scores", args.scores, weights.shape, weights.dtype, weights)
    for offsets, order in ((args.offsets, args.order), (args.back_offsets, args.back_order)):
        vector(_OP, calls.PART, offsets, weights)
        vector(_OP, calls.PART, order, weights, edges)
    sources = args.back_offsets.size(0) - 1
    call = Call(weights.device, weights.dtype, edges, sources, args.offsets.size(0) - 1, tuple(weights.shape[1:]))
    results = tuple(Result((size, *call.feature_shape), call.dtype) for size in (sources, call.segments, edges))
    return call._replace(heads=call.features, results=results, workload=_OP, backward="data")


def _plan_backward(args: Arguments, call: Call) -> Tensors:
    softmax = _work(call, args.offsets, args.order, (args.grad, args.weights), passes.DOT, passes.SOFTMAX_GRAD)
    of_logits = launches.plan(softmax)[0][0]
    of_edges = step(_leaky_relu_backward, of_logits, plan_floats(call, args.scores), args.negative_slope, False)
    of_sources = launches.plan(_work(call, args.back_offsets, args.back_order, (of_edges,), passes.SUM, None))[0][0]
    of_targets = launches.plan(_work(call, args.offsets, args.order, (of_edges,), passes.SUM, None))[0][0]
    return of_sources, of_targets, of_edges


def _second_derivative(
    ctx: Any, needs: Arguments, of_sources: Tensor, of_targets: Tensor, of_edges: Tensor
) -> Gradients:
    grad, weights, scores, offsets, order, back_offsets, back_order, negative_slope = saved_arguments(ctx)
    edges = order.size(0)
    by_target = Segments(0, offsets, order)
    outer = expanded(of_sources, Segments(0, back_offsets, back_order), edges) + expanded(of_targets, by_target, edges)
    outer = _leaky_relu_backward(outer + of_edges, scores, negative_slope, False)
    gradients = softmax_backward_grads(outer, grad, weights, by_target, log=False)
    return {"grad": gradients["grad"], "weights": gradients["output"]}


def _vmap_backward(info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    return calls.vmap_as_heads(backward_op, OF_EDGES, info, dims, args)


backward_op = define(
    "gat_weights_backward(Tensor grad, Tensor weights, Tensor scores, Tensor offsets, Tensor order, "
    "Tensor back_offsets, Tensor back_order, float negative_slope) -> (Tensor, Tensor, Tensor)",
    declare=_declare_backward,
    plan=_plan_backward,
    backward=_second_derivative,
    vmap=_vmap_backward,
    sharding="GAT_WEIGHTS_BACKWARD",
    function=_OP,
    labels=calls.LABELS,
)
"""The gradients of the three scores."""
