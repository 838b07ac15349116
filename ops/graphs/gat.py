"""A graph attention layer's weights as one op, since on a GPU small graphs wait for the host and not for kernels."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._core.autograd import Gradients
from .._core.op import Arguments, Result, define
from .._core.steps import step
from ..segments import launches, passes
from ..segments.layout import TRUSTED, Layout, Segments
from ..segments.reduce import summed
from ..segments.softmax import softmax_backward_op
from . import calls
from .calls import Call, graph_in, plan_floats

_OP = "gat_weights"
SCORES = ("source_scores", "target_scores", "edge_scores")


def _declare(args: Arguments) -> Call:
    call = calls.declare(_OP, "source_scores", args.source_scores, args)
    shape = (call.rows, *call.feature_shape)
    dtype = calls.promoted(_OP, "target_scores", args.target_scores, args.source_scores)
    calls.check_shape(_OP, "target_scores", args.target_scores.shape, call.target_shape, dtype)
    if args.edge_scores is not None:
        dtype = torch.promote_types(dtype, calls.promoted(_OP, "edge_scores", args.edge_scores, args.source_scores))
        calls.check_shape(_OP, "edge_scores", args.edge_scores.shape, shape, dtype)
    results = (Result(shape, dtype), Result(shape, dtype) if args.for_backward else None)
    return call._replace(dtype=dtype, heads=math.prod(call.feature_shape), results=results, workload=_OP)


def _plan(args: Arguments, call: Call) -> tuple[Tensor, Tensor | None]:
    of_nodes = (plan_floats(call, args.source_scores), plan_floats(call, args.target_scores))
    scores = calls.plan_sddmm(call, "add", graph_in(args), of_nodes, call.feature_shape)
    if args.edge_scores is not None:
        scores = step(Tensor.add_, scores, args.edge_scores)
    logits = step(functional.leaky_relu, scores, args.negative_slope)
    layout = Layout(call.device, call.dtype, (), call.rows, call.segments, call.feature_shape, True, call.rows)
    softmax = passes.Work(layout, TRUSTED, args.offsets, (args.order,), passes.EXP_SUM, passes.SOFTMAX, (logits,))
    return launches.plan(softmax)[0][0], scores if args.for_backward else None


def _save(ctx: Any, args: Arguments, results: tuple[Tensor, Tensor]) -> None:
    ctx.negative_slope = args.negative_slope
    ctx.save_for_backward(*results, args.offsets, args.order, args.back_offsets, args.back_order)


def _backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    weights, scores, offsets, order, back_offsets, back_order = ctx.saved_tensors
    of_logits = softmax_backward_op(grad, weights, offsets, 0, False, order)
    of_scores = torch.ops.aten.leaky_relu_backward.default(of_logits, scores, ctx.negative_slope, False)
    return {
        "source_scores": summed(of_scores, Segments(0, back_offsets, back_order)) if needs.source_scores else None,
        "target_scores": summed(of_scores, Segments(0, offsets, order)) if needs.target_scores else None,
        "edge_scores": of_scores if needs.edge_scores else None,
    }


def _vmap(info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    return calls.vmap_as_heads(gat_weights, SCORES, info, dims, args)


gat_weights = define(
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
"""`softmax(leaky_relu(source_scores[source] + target_scores[target] + edge_scores))` over each target's edges.

The scores are `[sources, *heads]`, `[targets, *heads]` and `[edges, *heads]`. Its second result is their sum.
"""
