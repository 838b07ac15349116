"""`edge_score`, GATv2's score of each edge, and its backward: an SDDMM, and an SpMM along the edges and one back."""

import math
from typing import Any

import torch
from torch import Tensor

from .._core import batching
from .._core.autograd import Gradients, saved_arguments
from .._core.dtypes import wide
from .._core.jit_trace import traced_whole
from .._core.op import Arguments, Op, Result, define
from .._core.steps import step
from ..segments import passes
from ..segments.layout import companion
from ..segments.reduce import expanded, summed
from . import calls
from .backends import Formula, Operands
from .calls import Call, graph_in, plan_floats
from .edges import Edges, graph_of

_OP = "edge_score"
DIFFERENTIATED = ("source_data", "target_data", "vector", "addend")


@traced_whole
def edge_score(
    source_data: Tensor,
    target_data: Tensor,
    vector: Tensor,
    edges: Edges,
    *,
    negative_slope: float = 0.2,
    addend: Tensor | None = None,
) -> Tensor:
    """`(leaky_relu(source_data[source] + target_data[target] + addend) * vector).sum(-1)`, as in GATv2.

    It makes no tensor of edges × features.

    Args:
        source_data: Floats, `[num_sources, *heads, features]`.
        target_data: Floats, `[num_targets, *heads, features]`.
        vector: Floats, `[*heads, features]`.
        edges: The graph.
        negative_slope: That of the leaky ReLU.
        addend: Floats in the edges' own order, `[edges, *heads, features]`.

    Returns:
        `[edges, *heads]` in the edges' own order, with 0 for padding. The dtypes promote.

    Raises:
        RuntimeError: The shapes, dtypes or devices do not fit.
        TypeError: An argument has the wrong Python type.

    Example:
        >>> edges = ops.Edges(torch.tensor([0, 1]), torch.tensor([0, 0]), 2, 1)
        >>> sources = torch.tensor([[[1.0, 2.0]], [[-5.0, 0.0]]])
        >>> ops.edge_score(sources, torch.ones(1, 1, 2), torch.tensor([[1.0, 10.0]]), edges, negative_slope=0.5)
        tensor([[32.],
                [ 8.]])
    """
    return forward_op(source_data, target_data, vector, addend, *graph_of(_OP, edges), negative_slope)


def _declare(args: Arguments) -> Call:
    data = args.source_data
    call = calls.declare(_OP, "source_data", data, args)
    if data.ndim < 2:
        raise RuntimeError(f"{_OP}: source_data must be [sources, *heads, features], got {list(data.shape)}")
    call = calls.with_operand(_OP, "target_data", call, args.target_data, call.target_shape, data)
    call = calls.with_operand(_OP, "vector", call, args.vector, call.feature_shape, data)
    call = calls.with_addend(_OP, call, args.addend, data)
    result = Result(call.edge_shape[:-1], call.dtype)
    return call._replace(heads=math.prod(call.feature_shape[:-1]), results=result, workload=_OP)


def _plan_operands(args: Arguments, call: Call, grad: Tensor | None) -> tuple[calls.EdgeOperands, Operands]:
    """For an SpMM and for an SDDMM. The scores' gradient takes the place of the edges' weights."""
    of_edges = calls.plan_edge_operands(call, grad, args.addend, args.vector)
    of_nodes = (plan_floats(call, args.source_data), plan_floats(call, args.target_data))
    return of_edges, Operands(*of_nodes, None, of_edges.weights, of_edges.addend, of_edges.vector, args.negative_slope)


def _plan(args: Arguments, call: Call) -> Tensor:
    of_edges, operands = _plan_operands(args, call, None)
    return calls.plan_sddmm(call, Formula("score", of_edges.message), graph_in(args), operands, call.feature_shape[:-1])


def _backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    found = backward_op(grad, *saved_arguments(ctx), list(needs[: len(DIFFERENTIATED)]))
    return dict(zip(DIFFERENTIATED, found, strict=True))


def _vmap_as_heads(op: Op, info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    """The vector has no rows, so its heads come first."""
    has_features = args.source_data.ndim - (dims.source_data is not None) > 1  # Else the mapped ones would pass.
    if calls.has_mapped_graph(dims) or not has_features:
        return batching.by_loop(op, info, dims, args)
    floats = [name for name in ("grad", "source_data", "target_data", "addend") if name in args._fields]
    return calls.vmap_as_heads(op, floats, info, dims, args, vector=batching.in_front(info, dims.vector, args.vector))


forward_op: Op = define(
    "edge_score(Tensor source_data, Tensor target_data, Tensor vector, Tensor? addend, Tensor offsets, Tensor order, "
    "Tensor sources, Tensor back_offsets, Tensor back_order, Tensor targets, float negative_slope) -> Tensor",
    declare=_declare,
    plan=_plan,
    backward=_backward,
    vmap=lambda *call: _vmap_as_heads(forward_op, *call),
    sharding="SCORE",
    labels=calls.LABELS,
)


def _declare_backward(args: Arguments) -> Call:
    call = _declare(args)
    companion(_OP, "grad", args.grad, call.results.shape, call.dtype, args.source_data)
    backward = calls.wanted(_OP, DIFFERENTIATED, args.output_mask)
    shapes = (args.source_data.shape, call.target_shape, call.feature_shape, call.edge_shape)
    return call._replace(results=calls.masked_results(call, shapes, args.output_mask), backward=backward)


def _plan_backward(args: Arguments, call: Call) -> tuple[Tensor | None, ...]:
    of_source_data, of_target_data, of_vector, of_addend = args.output_mask
    of_edges, operands = _plan_operands(args, call, args.grad)
    source = (operands.source,)
    target = (operands.target,)
    slope = args.negative_slope
    graph = graph_in(args)
    gradients: list[Tensor | None] = [None, None, None, None]
    if of_source_data:
        against = calls.reversed_graph(graph)
        gradients[0] = calls.plan_spmm(call.reversed(), passes.SCORE_GRAD, against, of_edges, target, source, slope)[0]
    if of_target_data or of_vector:
        reduction = passes.SCORE_GRADS if of_vector else passes.SCORE_GRAD
        sums = calls.plan_spmm(call, reduction, graph, of_edges, source, target, slope)
        gradients[1] = sums[0] if of_target_data else None
        gradients[2] = step(Tensor.to, step(torch.sum, sums[1], 0), call.dtype) if of_vector else None
    if of_addend:
        formula = Formula("score_grad", of_edges.message)
        gradients[3] = calls.plan_sddmm(call, formula, graph, operands, call.feature_shape)
    return tuple(gradients)


def _second_derivative(
    ctx: Any,
    needs: Arguments,
    of_source_data: Tensor | None,
    of_target_data: Tensor | None,
    of_vector: Tensor | None,
    of_addend: Tensor | None,
) -> Gradients:
    """With a row for each edge. The side of the leaky ReLU that a sum lies on is a constant."""
    args = saved_arguments(ctx)
    by_target, by_source = calls.sides(args)
    edges = args.order.size(0)
    dtype = wide(args.grad.dtype)
    is_edge = expanded(torch.ones_like(args.target_data[..., :1]), by_target, edges) != 0

    def edge_sums(of_sources: Tensor | None, of_targets: Tensor | None, own: Tensor | None) -> Tensor:
        ends = ((of_sources, by_source), (of_targets, by_target))
        terms = [expanded(nodes.to(dtype), side, edges) for nodes, side in ends if nodes is not None]
        terms += [] if own is None else [torch.where(is_edge, own, 0)]
        return sum(terms[1:], terms[0]) if terms else torch.zeros_like(is_edge, dtype=dtype)

    def sloped(values: Tensor) -> Tensor:
        return torch.where(sums > 0, values, values * args.negative_slope)

    sums = edge_sums(args.source_data, args.target_data, args.addend)
    outer = edge_sums(of_source_data, of_target_data, of_addend)
    slopes = sloped(torch.where(is_edge, args.grad[..., None], 0))
    of_grad = outer * args.vector
    gradients = {"vector": (slopes * outer).sum(0)}
    if of_vector is not None:
        of_grad = of_grad + sums * of_vector
        of_sums = slopes * of_vector
        gradients["source_data"] = summed(of_sums, by_source)
        gradients["target_data"] = summed(of_sums, by_target)
        gradients["addend"] = of_sums
    return gradients | {"grad": sloped(of_grad).sum(-1)}


def _vmap_backward(info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    gradients, mapped = _vmap_as_heads(backward_op, info, dims, args)
    return gradients, (*mapped[:2], None if gradients[2] is None else 0, mapped[3])


backward_op: Op = define(
    "edge_score_backward(Tensor grad, Tensor source_data, Tensor target_data, Tensor vector, Tensor? addend, "
    "Tensor offsets, Tensor order, Tensor sources, Tensor back_offsets, Tensor back_order, Tensor targets, "
    "float negative_slope, bool[] output_mask) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    declare=_declare_backward,
    plan=_plan_backward,
    backward=_second_derivative,
    vmap=_vmap_backward,
    sharding="SCORE_BACKWARD",
    function=_OP,
    labels=calls.LABELS,
)
"""The gradients of `DIFFERENTIATED`, in the dtype of `grad`."""
