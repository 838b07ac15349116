"""`gather_reduce` and `edge_dot`. The derivatives of each are the two, along the edges or against them.

Each op takes its floats, then a graph, then its options. A graph is the edges sorted by target, as offsets, order and
sources, and then the same sorted by source. So swapping its halves reverses every edge.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from autotune import Launcher

from .._core import checks
from .._core.backends import backend
from .._core.define import Op, save_inputs, vmap_by_loop
from .._core.dtypes import FLOATS, wide
from .._core.plans import Plan, buckets
from .._core.sharding import replicated_like
from .._torch_private.symbolic import holds
from ..segments import definition, passes
from ..segments.layout import Layout, Routed, along_axis, companion, counts_of, vector
from ..segments.passes import Reduction, Tensors
from ..segments.reduce import WITH_TIES, Gradients, segment_expand, summed

_GRAPH = "Tensor offsets, Tensor order, Tensor sources, Tensor back_offsets, Tensor back_order, Tensor targets"
_REDUCTIONS = {"sum": passes.SUM, "mean": passes.MEAN_FROM_INITIAL, "max": passes.MAX, "min": passes.MIN}

# What the ops share


def _reversed(graph: Sequence[Tensor]) -> Tensors:
    return *graph[3:], *graph[:3]


def _layout(op: str, name: str, data: Tensor, weights: Tensor | None, graph: Sequence[Tensor]) -> Layout:
    """Checks the sources' data, the weights and the graph."""
    checks.dtype(op, name, data, FLOATS)
    for place, part in enumerate(graph):
        vector(op, "each part of edges", part, data, graph[1].numel() if place % 3 else None)
    edges, targets, sources, heads = graph[1].size(0), graph[0].size(0) - 1, graph[3].size(0) - 1, 0
    if data.ndim == 0 or holds(data.size(0) != sources):
        raise RuntimeError(f"{op}: {name} must have a row for each of the {sources} sources, got {list(data.shape)}")
    if weights is not None:
        companion(op, "weights", weights, (edges, *data.shape[1 : max(weights.ndim, 1)]), data.dtype, data)
        heads = math.prod(weights.shape[1:])
    return Layout(data.device, data.dtype, (), edges, targets, tuple(data.shape[1:]), True, sources, heads)


def _kind(floats: int, *args: Any) -> Hashable:
    offsets, order, _, back_offsets = args[floats : floats + 4]
    sizes = (offsets.shape[0] - 1, order.shape[0], back_offsets.shape[0] - 1)
    shapes = [tensor.shape for tensor in args[: floats + 6] if tensor is not None]
    sides = [(*[shape[0] == size for size in sizes], *shape[1:]) for shape in shapes]
    return *buckets(sizes), min(sizes) < 0, *sides, args[floats + 6]


def _vmap(name: str, floats: int, info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    """The mapped dimension becomes one more of heads."""
    op = getattr(torch.ops.fanout, name)
    if any(dim is not None for dim in dims[floats:]):
        return vmap_by_loop(op, info, dims, *args)
    tensors = [each if each is None else each.movedim(0, 1) for each in definition.in_front(info, dims, args[:floats])]
    result = op(*tensors, *args[floats:-1], args[-1] + 1 if name == "edge_dot" else args[-1])
    return result, (1, 1) if isinstance(result, tuple) else 1


def _define(name: str, floats: str, options: str, results: str = "Tensor", **parts: Any) -> Op:
    count = floats.count("Tensor")
    shared: Any = {"kind": functools.partial(_kind, count), "vmap": functools.partial(_vmap, name, count)}
    return Op(f"{name}({floats}, {_GRAPH}, {options}) -> {results}", sharding="EDGES", **shared, **parts)


def _line(op: str, sizes: Layout, **fields: Any) -> dict[str, Any] | None:
    counts = {"rows": sizes.rows, "segments": sizes.segments, "sources": sizes.table_rows, "features": sizes.features}
    return {"op": op, "dtype": sizes.dtype, **counts, "heads": sizes.heads, **fields} if _has_work(sizes) else None


def _has_work(sizes: Layout) -> bool:
    return all((sizes.rows, sizes.segments, sizes.table_rows, sizes.features))


def _bind_reduction(sizes: Layout, reduction: Reduction) -> Callable[..., Tensors]:
    """Gives `run(graph, weights, of the sources, of the targets, empty)`."""
    launch = definition.bind_kernel(sizes, reduction, None) if _has_work(sizes) else None

    def run(graph: Tensors, weights: Tensor | None, per_row: Tensors, per_segment: Tensors, empty: float) -> Tensors:
        offsets, order, sources = map(Tensor.contiguous, graph[:3])
        if launch is None:
            shape, dtypes = (len(offsets) - 1, *sizes.trailing), passes.result_dtypes(reduction, sizes.dtype)
            return tuple(offsets.new_full(shape, empty, dtype=dtype) for dtype in dtypes)
        links = (sources,) if weights is None else (sources, order, weights.contiguous())
        inputs = (tuple(map(Tensor.contiguous, tensors)) for tensors in (per_row, per_segment))
        return launch(offsets, order.shape[0], *inputs, empty, links)

    return run


def _bind_dots(sizes: Layout, heads: Sequence[int], is_chosen: bool) -> Launcher:
    """Gives `run(graph, *data)`."""
    if not _has_work(sizes):
        return lambda graph, *data: data[0].new_zeros((graph[1].shape[0], *heads))
    launch = backend(__package__, sizes.device).bind_dots(sizes.in_buckets(), is_chosen)

    def run(graph: Tensors, *data: Tensor) -> Tensor:
        offsets, order, sources = map(Tensor.contiguous, graph[:3])
        return launch(offsets, sources, order, tuple(map(Tensor.contiguous, data)), (order.shape[0], *heads))

    return run


def _against(grad: Tensor, weights: Tensor | None, graph: Sequence[Tensor]) -> Tensor:
    return gather_reduce(grad, weights, *_reversed(graph), "sum", 0)


# gather_reduce, and for autograd's sake the same with the number of ties of a maximum or minimum


def _check(reductions: Any, data: Tensor, weights: Tensor | None, *args: Any) -> Layout:
    *graph, reduce, empty = args
    checks.one_of("gather_reduce", "reduce", reduce, reductions)
    sizes = _layout("gather_reduce", "data", data, weights, graph)
    definition.check_initial("gather_reduce", empty, data.dtype, "empty")
    return sizes


def _plan(reductions: Any, *args: Any) -> Plan:
    reduction = _bind_reduction(_check(reductions, *args), reductions[args[-2]]._replace(only_if_empty=True))

    def run(data: Tensor, weights: Tensor | None, *args: Any) -> Any:
        definition.check_initial("gather_reduce", args[-1], data.dtype, "empty")
        results = reduction(args, weights, (data,), (), float(args[-1]))
        return results if reductions is WITH_TIES else results[0]

    return run


def _fake(reductions: Any, data: Tensor, *args: Any) -> Any:
    output = data.new_empty(_check(reductions, data, *args).segment_shape)
    return (output, torch.empty_like(output, dtype=wide(data.dtype))) if reductions is WITH_TIES else output


def _save(ctx: Any, inputs: tuple[Any, ...], result: Any) -> None:
    data, weights, *graph, ctx.reduce, _ = inputs
    output, ties = result if type(result) is tuple else (None, None)
    if ties is not None:
        ctx.mark_non_differentiable(ties)
    ctx.set_materialize_grads(False)
    needs_data = ctx.reduce in WITH_TIES or (weights is not None and ctx.needs_input_grad[1])
    ctx.save_for_backward(data if needs_data else None, weights, output, ties, *graph)


def _derivative(ctx: Any, grad: Tensor | None, *_: Any) -> Gradients:
    if grad is None:
        return ()
    data, weights, output, ties, *graph = ctx.saved_tensors
    for_data, for_weights = ctx.needs_input_grad[0], weights is not None and ctx.needs_input_grad[1]
    if ctx.reduce in WITH_TIES:
        if ties is None:
            output, ties = gather_reduce_and_ties(data, weights, *graph, ctx.reduce, 0)
        of = functools.partial(gather_extremum_backward, grad, data, weights, output.detach(), ties, *graph)
        return of(False) if for_data else None, of(True) if for_weights else None
    if ctx.reduce == "mean":
        degrees = counts_of(graph[0], grad, 0).to(wide(grad.dtype))
        grad = (grad / replicated_like(degrees, grad)).to(grad.dtype)
    of_weights = edge_dot(data, grad, *graph, weights.ndim - 1) if for_weights else None
    return _against(grad, weights, graph) if for_data else None, of_weights


def _define_reduce(name: str, reductions: Any, results: str) -> Op:
    return _define(
        name,
        "Tensor data, Tensor? weights",
        "str reduce, Scalar empty",
        results,
        plan=functools.partial(_plan, reductions),
        fake=lambda *args: _fake(reductions, *args),
        line=lambda *args: _line(
            "gather_reduce", _check(reductions, *args), reduce=args[-2], ties=reductions is WITH_TIES
        ),
        save=_save,
        backward=_derivative,
    )


gather_reduce = _define_reduce("gather_reduce", _REDUCTIONS, "Tensor")
gather_reduce_and_ties = _define_reduce("gather_reduce_and_ties", WITH_TIES, "(Tensor, Tensor)")

# gather_extremum_backward, the gradient of a maximum or minimum for its data or for its weights


def _check_backward(grad: Tensor, data: Tensor, weights: Any, output: Tensor, ties: Tensor, *args: Any) -> Layout:
    sizes = _layout(op := "gather_reduce", "data", data, weights, args[:-1])
    companion(op, "grad", grad, sizes.segment_shape, data.dtype, data)
    companion(op, "output", output, sizes.segment_shape, data.dtype, data)
    companion(op, "ties", ties, sizes.segment_shape, wide(data.dtype), data)
    if args[-1] and weights is None:
        raise RuntimeError(f"{op}: the gradient of the weights needs weights, got None")
    return sizes


def _plan_backward(*args: Any) -> Plan:
    sizes: Any = _check_backward(*args)
    dots = _bind_dots(sizes, args[2].shape[1:], True) if args[-1] else None
    against = sizes._replace(segments=sizes.table_rows, table_rows=sizes.segments)
    reduction: Any = None if dots else _bind_reduction(against, passes.CHOSEN)

    def run(grad: Tensor, data: Tensor, weights: Any, output: Tensor, ties: Tensor, *args: Any) -> Tensor:
        share = (grad / ties).to(grad.dtype)  # No edge reads that of a target without any.
        if dots:
            return dots(args, data, share, output, weights)
        return reduction(_reversed(args[:-1]), weights, (output, share), (data,), 0.0)[0]

    return run


def _fake_backward(*args: Any) -> Tensor:
    _check_backward(*args)
    return args[0].new_empty(args[2 if args[-1] else 1].shape)


def _second_derivative(ctx: Any, outer: Tensor) -> Gradients:
    """With a row for each edge. Which edges win is a constant."""
    grad, data, weights, output, ties, *graph = ctx.saved_tensors
    by_target, by_source, ties = Routed(*graph[:2]), Routed(*graph[3:5]), ties.clamp(min=1)

    def on_edges(values: Tensor, route: Routed) -> Tensor:
        return segment_expand(values, route, 0, graph[1].size(0), False)

    def weighed(values: Tensor, by: Tensor | None) -> Tensor:
        return values if by is None else values * along_axis(by, values, by.ndim - 1)

    def of_grad(terms: Tensor) -> Tensor:
        return (summed(torch.where(wins, terms, 0), by_target, 0) / ties).to(grad.dtype)

    values = on_edges(data, by_source)
    products = weighed(values, weights)
    wins = (products == on_edges(output, by_target)) | products.isnan()
    shares = torch.where(wins, on_edges((grad / ties).to(grad.dtype), by_target), 0)
    if ctx.options[0]:
        return of_grad(weighed(values, outer)), summed(weighed(shares, outer), by_source, 0)
    outer = on_edges(outer, by_source)
    of_weights = None if weights is None else (shares * outer)[..., None].sum([*range(weights.ndim, data.ndim + 1)])
    return of_grad(weighed(outer, weights)), None, of_weights


def _line_backward(*args: Any) -> dict[str, Any] | None:
    return _line("gather_reduce", _check_backward(*args), reduce="max", backward="weights" if args[-1] else "data")


gather_extremum_backward = _define(
    "gather_extremum_backward",
    "Tensor grad, Tensor data, Tensor? weights, Tensor output, Tensor ties",
    "bool of_weights",
    plan=_plan_backward,
    fake=_fake_backward,
    line=_line_backward,
    save=save_inputs,
    backward=_second_derivative,
)

# edge_dot, which keeps the `heads` dimensions after the first and sums the rest


def _check_dot(source_data: Tensor, target_data: Tensor, *args: Any) -> Layout:
    sizes = _layout("edge_dot", "source_data", source_data, None, args[:-1])
    companion("edge_dot", "target_data", target_data, sizes.segment_shape, source_data.dtype, source_data)
    if not 0 <= args[-1] < source_data.ndim:
        raise RuntimeError(f"edge_dot: source_data must be [sources, *heads, features], got {list(source_data.shape)}")
    return sizes._replace(heads=math.prod(sizes.trailing[: args[-1]]))


def _plan_dot(*args: Any) -> Plan:
    sizes = _check_dot(*args)
    dots = _bind_dots(sizes, sizes.trailing[: args[-1]], False)
    return lambda source_data, target_data, *graph: dots(graph, source_data, target_data)


def _fake_dot(*args: Any) -> Tensor:
    sizes = _check_dot(*args)
    return args[0].new_empty((sizes.rows, *sizes.trailing[: args[-1]]))


def _dot_derivative(ctx: Any, grad: Tensor) -> Gradients:
    (source_data, target_data, *graph), (for_source, for_target, *_) = ctx.saved_tensors, ctx.needs_input_grad
    of_source = _against(target_data, grad, graph) if for_source else None
    return of_source, gather_reduce(source_data, grad, *graph, "sum", 0) if for_target else None


edge_dot = _define(
    "edge_dot",
    "Tensor source_data, Tensor target_data",
    "int heads",
    plan=_plan_dot,
    fake=_fake_dot,
    line=lambda *args: _line("edge_dot", _check_dot(*args)),
    save=save_inputs,
    backward=_dot_derivative,
)
