"""`gather_reduce`, an SpMM, and `edge_dot`, an SDDMM. The derivatives of each are the two, along the edges or back."""

import math
from typing import Any

from torch import Tensor

from .._core import batching, checks
from .._core.autograd import Gradients
from .._core.dtypes import wide
from .._core.jit_trace import traced_whole
from .._core.op import Arguments, Result, define
from .._core.sharding import replicated_like
from .._core.steps import step
from ..segments import passes
from ..segments.call import check_initial
from ..segments.layout import Segments, along_axis
from ..segments.reduce import expanded
from . import calls
from .backends import Formula, Operands
from .calls import Call, graph_in, plan_floats, reversed_graph
from .edges import Edges, graph_of
from .gather_backward import DIFFERENTIATED, backward_op

_NAMES = {"sum": "sum", "mean": "mean", "max": "max", "amax": "max", "min": "min", "amin": "min"}
_REDUCTIONS = {"sum": passes.SUM, "mean": passes.MEAN_FROM_INITIAL, "max": passes.MAX, "min": passes.MIN}
_WITH_TIES = {"max": passes.MAX_AND_TIES, "min": passes.MIN_AND_TIES}  # Counting them spares the backward a pass.
_ALL_BUT_THE_LAST = -1  # As `heads`, which is how many dimensions after the first an SDDMM does not sum.


@traced_whole
def gather_reduce(
    data: Tensor,
    edges: Edges,
    reduce: str,
    *,
    weights: Tensor | None = None,
    empty: float = 0,
    addend: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`segment_reduce(activation(weights * data[source] + addend))` by target, without a tensor of edges × features.

    Args:
        data: Floats, `[num_sources, *features]`.
        edges: The graph.
        reduce: `sum`, `mean`, `max` (or `amax`), `min` (or `amin`).
        weights: Floats in the edges' own order: `[edges]`, `[edges, *features]`, or `[edges, heads]` for
            `[num_sources, heads, features]`. Last dimensions of size 1 broadcast.
        empty: The result of a target without edges.
        addend: Floats in the edges' own order, `[edges, *features]`.
        activation: `None` or `"relu"`.

    Returns:
        `[num_targets, *features]`, in the dtype of `weights * data + addend`.

    Raises:
        RuntimeError: The shapes, dtypes or devices do not fit, or `reduce` or `activation` is unknown.
        TypeError: An argument has the wrong Python type.

    Example:
        >>> edges = ops.Edges(torch.tensor([0, 2, 1]), torch.tensor([1, 0, 1]), 3, 3)
        >>> data = torch.tensor([1.0, 2.0, 4.0])
        >>> ops.gather_reduce(data, edges, "sum", weights=torch.tensor([10.0, 1.0, 1.0]))
        tensor([ 4., 12.,  0.])
        >>> ops.gather_reduce(data, edges, "sum", addend=torch.tensor([-5.0, 1.0, 1.0]), activation="relu")
        tensor([5., 3., 0.])
    """
    return spmm(data, weights, *graph_of("gather_reduce", edges), reduce, empty, False, addend, activation)[0]


def _declare_spmm(args: Arguments) -> Call:
    op = "gather_reduce"
    checks.one_of(op, "reduce", args.reduce, _NAMES)
    call = calls.declare_message(op, args)._replace(reduce=_NAMES[args.reduce])
    check_initial(op, args.empty, call.dtype, "empty")
    has_ties = args.for_backward and call.reduce in _WITH_TIES
    ties = Result(call.target_shape, wide(call.dtype)) if has_ties else None
    return call._replace(results=(Result(call.target_shape, call.dtype), ties), ties=has_ties)


def _plan_spmm(args: Arguments, call: Call) -> tuple[Tensor, Tensor | None]:
    reduction = (_WITH_TIES if call.ties else _REDUCTIONS)[call.reduce]._replace(only_if_empty=True)
    data = plan_floats(call, args.data)
    of_edges = calls.plan_edge_operands(call, args.weights, args.addend)
    results = calls.plan_spmm(call, reduction, graph_in(args), of_edges, (data,), (), step(float, args.empty))
    return results[0], results[1] if call.ties else None


def _save_spmm(ctx: Any, args: Arguments, results: tuple[Tensor, Tensor | None]) -> None:
    output, ties = results
    ctx.is_mean = args.reduce == "mean"
    ctx.activation = args.activation
    if ties is not None:
        ctx.save_for_backward(args.data, args.weights, args.addend, output, ties, *graph_in(args))
    elif args.activation is not None:
        ctx.save_for_backward(args.data, args.weights, args.addend, None, None, *graph_in(args))
    else:
        trains_weights = args.weights is not None and args.weights.requires_grad
        ctx.save_for_backward(args.data if trains_weights else None, args.weights, None, None, None, *graph_in(args))


def _spmm_backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    """Autograd casts each gradient to the dtype of its input."""
    data, weights, addend, output, ties, *graph = ctx.saved_tensors
    if ctx.is_mean:
        degrees = along_axis(graph[0].diff().clamp(min=1), grad, 0).to(wide(grad.dtype))
        grad = (grad / replicated_like(degrees, grad)).to(grad.dtype)
    if ties is not None or ctx.activation is not None:
        output = None if output is None else output.detach()
        output_mask = [needs.data, needs.weights, needs.addend]
        found = backward_op(grad, data, weights, addend, output, ties, *graph, ctx.activation, output_mask)
        return dict(zip(DIFFERENTIATED, found, strict=True))
    gradients = {}
    if needs.data:
        gradients["data"] = spmm(grad, weights, *reversed_graph(graph), "sum", 0)[0]
    if weights is not None and needs.weights:
        dots = sddmm(data, grad, *graph, calls.head_dims(weights, grad.ndim))
        gradients["weights"] = dots if dots.ndim == weights.ndim else dots.view(weights.shape)
    if needs.addend:
        gradients["addend"] = expanded(grad, Segments(0, *graph[:2]), graph[1].size(0))
    return gradients


def _vmap_spmm(info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    return calls.vmap_as_heads(spmm, DIFFERENTIATED, info, dims, args)


spmm = define(
    "gather_reduce.v3(Tensor data, Tensor? weights, Tensor offsets, Tensor order, Tensor sources, Tensor back_offsets, "
    "Tensor back_order, Tensor targets, str reduce, Scalar empty, bool for_backward=False, "
    "Tensor? addend=None, str? activation=None) -> (Tensor, Tensor?)",
    declare=_declare_spmm,
    plan=_plan_spmm,
    save=_save_spmm,
    backward=_spmm_backward,
    vmap=_vmap_spmm,
    sharding="SPMM",
    labels=calls.LABELS,
)
"""Its second result is the number of edges that attain a maximum or minimum."""


@traced_whole
def edge_dot(source_data: Tensor, target_data: Tensor, edges: Edges) -> Tensor:
    """`(source_data[source] * target_data[target]).sum(-1)`, without a tensor of edges × features.

    The data are `[num_sources, *heads, features]` and `[num_targets, *heads, features]`. The result is
    `[edges, *heads]` in the edges' own order, with 0 for padding. The errors are those of `gather_reduce`.

    Example:
        >>> edges = ops.Edges(torch.tensor([0, 1, -1]), torch.tensor([0, 0, 0]), 2, 1)
        >>> ops.edge_dot(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([[1.0, 10.0]]), edges)
        tensor([21., 43.,  0.])
    """
    return sddmm(source_data, target_data, *graph_of("edge_dot", edges), _ALL_BUT_THE_LAST)


def sddmm_heads(heads: int, ndim: int) -> int:
    return ndim - 2 if heads == _ALL_BUT_THE_LAST else heads


def _declare_sddmm(args: Arguments) -> Call:
    op = "edge_dot"
    data = args.source_data
    call = calls.declare(op, "source_data", data, args)
    call = calls.with_operand(op, "target_data", call, args.target_data, call.target_shape, data)
    dims = sddmm_heads(args.heads, data.ndim)
    if not 0 <= dims < data.ndim:
        raise RuntimeError(f"{op}: source_data must be [sources, *heads, features], got {list(data.shape)}")
    head_shape = call.feature_shape[:dims]
    result = Result((call.rows, *head_shape), call.dtype)
    return call._replace(heads=math.prod(head_shape), results=result, workload=op)


def _plan_sddmm(args: Arguments, call: Call) -> Tensor:
    data = Operands(plan_floats(call, args.source_data), plan_floats(call, args.target_data))
    return calls.plan_sddmm(call, Formula("dot"), graph_in(args), data, call.results.shape[1:])


def _save_sddmm(ctx: Any, args: Arguments, result: Tensor) -> None:
    ctx.save_for_backward(args.source_data, args.target_data, *graph_in(args))


def _sddmm_backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    source_data, target_data, *graph = ctx.saved_tensors
    gradients = {}
    if needs.source_data:
        gradients["source_data"] = spmm(target_data, grad, *reversed_graph(graph), "sum", 0)[0]
    if needs.target_data:
        gradients["target_data"] = spmm(source_data, grad, *graph, "sum", 0)[0]
    return gradients


def _vmap_sddmm(info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    heads = sddmm_heads(args.heads, args.source_data.ndim - (dims.source_data is not None))
    if heads < 0:  # For its error. The mapped dimension would pass for the features.
        return batching.by_loop(sddmm, info, dims, args)
    return calls.vmap_as_heads(sddmm, ("source_data", "target_data"), info, dims, args, heads=heads + 1)


sddmm = define(
    "edge_dot(Tensor source_data, Tensor target_data, Tensor offsets, Tensor order, Tensor sources, "
    "Tensor back_offsets, Tensor back_order, Tensor targets, int heads) -> Tensor",
    declare=_declare_sddmm,
    plan=_plan_sddmm,
    save=_save_sddmm,
    backward=_sddmm_backward,
    vmap=_vmap_sddmm,
    sharding="SDDMM",
    labels=calls.LABELS,
)
