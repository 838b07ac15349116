"""What the ops on a sorted graph have in common: the declaration of their sizes, and the plans of an SpMM and an SDDMM.

Each op takes its floats, then a graph, then its options. A graph is six tensors: the edges sorted by target, as
offsets, order and sources, and then the same sorted by source. So swapping its halves reverses every edge.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import batching, checks
from .._core.dtypes import FLOATS
from .._core.op import Arguments, Result
from .._core.steps import step
from .._core.symbols import pinned
from .._torch_private.symbolic import holds
from ..segments.backends import backend as segment_backend
from ..segments.layout import Layout, Segments, vector
from ..segments.passes import Message, Reduction, Tensors
from .backends import Formula, Operands, backend

GRAPH = ("offsets", "order", "sources", "back_offsets", "back_order", "targets")
PART = "each part of edges"  # What errors call them.
LABELS = dict.fromkeys(GRAPH, PART)

graph_in = operator.attrgetter(*GRAPH)
reversed_graph = operator.itemgetter(3, 4, 5, 0, 1, 2)


class Call(NamedTuple):
    """`rows` edges lead from `[sources, *feature_shape]` to `[segments, *feature_shape]`."""

    device: torch.device
    dtype: torch.dtype  # Of the arithmetic and the results.
    rows: int
    sources: int
    segments: int
    feature_shape: tuple[int, ...]
    heads: int = 0  # How many weights or dot products an edge has.
    results: Any = None
    workload: str = "gather_reduce"
    reduce: str = "sum"
    ties: bool = False
    addend: bool = False
    relu: bool = False
    backward: str = "no"  # Or the arguments whose gradients are wanted, joined by `+`.

    @property
    def features(self) -> int:
        return math.prod(self.feature_shape)

    @property
    def target_shape(self) -> tuple[int, ...]:
        return self.segments, *self.feature_shape

    @property
    def edge_shape(self) -> tuple[int, ...]:
        return self.rows, *self.feature_shape

    @property
    def has_work(self) -> bool:
        return all((self.rows, self.segments, self.sources, self.features))

    def reversed(self) -> "Call":
        return self._replace(sources=self.segments, segments=self.sources)

    def layout(self) -> Layout:
        """Of the largest call that has the same plan."""
        sizes = (self.rows, self.segments, pinned(self.feature_shape), True, self.sources, int(self.heads))
        return Layout(self.device, self.dtype, (), *sizes).in_buckets()


def declare(op: str, name: str, data: Tensor, args: Arguments) -> Call:
    """Checks the sources' data and the graph."""
    checks.dtype(op, name, data, FLOATS)
    edges = args.order.numel()
    for part, tensor in zip(GRAPH, graph_in(args), strict=True):
        vector(op, PART, tensor, data, None if part in ("offsets", "back_offsets") else edges)
    sources = args.back_offsets.size(0) - 1
    if data.ndim == 0 or holds(data.size(0) != sources):
        raise RuntimeError(f"{op}: {name} must have a row for each of the {sources} sources, got {list(data.shape)}")
    return Call(data.device, data.dtype, edges, data.size(0), args.offsets.size(0) - 1, tuple(data.shape[1:]))


def check_shape(op: str, name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if checks.differ(found, expected):
        raise RuntimeError(f"{op}: {name} must have shape {list(expected)}, got {list(found)}")


def promoted(op: str, name: str, other: Tensor, data: Tensor) -> torch.dtype:
    """Checks a second tensor of floats, and gives the dtype of its product with the data."""
    checks.dtype(op, name, other, FLOATS)
    checks.same_device(op, name, other, "the data", data)
    return torch.promote_types(data.dtype, other.dtype)


def with_operand(op: str, name: str, call: Call, operand: Tensor, shape: Sequence[int], data: Tensor) -> Call:
    """Checks a further tensor of floats, whose dtype takes part in the call's."""
    dtype = torch.promote_types(call.dtype, promoted(op, name, operand, data))
    check_shape(op, name, operand.shape, shape)
    return call._replace(dtype=dtype)


def with_addend(op: str, call: Call, addend: Tensor | None, data: Tensor) -> Call:
    if addend is None:
        return call
    return with_operand(op, "addend", call, addend, call.edge_shape, data)._replace(addend=True)


def declare_message(op: str, args: Arguments) -> Call:
    """Checks the graph, and the `data`, `weights`, `addend` and `activation` of its messages."""
    call = declare(op, "data", args.data, args)
    if args.weights is not None:
        dtype = promoted(op, "weights", args.weights, args.data)
        dims = head_dims(args.weights, args.data.ndim)
        head_shape = call.feature_shape[: max(dims, 0)]
        check_shape(op, "weights", args.weights.shape[: dims + 1], (call.rows, *head_shape))
        call = call._replace(dtype=dtype, heads=math.prod(head_shape))
    if args.activation is not None:
        checks.one_of(op, "activation", args.activation, ("relu",))
    return with_addend(op, call, args.addend, args.data)._replace(relu=args.activation is not None)


def wanted(op: str, names: Sequence[str], output_mask: Sequence[bool]) -> str:
    """A backward's `output_mask` as `Call.backward`."""
    if len(output_mask) != len(names) or not any(output_mask):
        raise RuntimeError(f"{op}: output_mask must choose among {', '.join(names)}, got {list(output_mask)}")
    return "+".join(itertools.compress(names, output_mask))


def masked_results(call: Call, shapes: Sequence[Sequence[int]], output_mask: Sequence[bool]) -> tuple[Any, ...]:
    pairs = zip(shapes, output_mask, strict=True)
    return tuple(Result(shape, call.dtype) if is_wanted else None for shape, is_wanted in pairs)


def head_dims(weights: Tensor, ndim: int) -> int:
    """How many dimensions of weights are heads, for data of `ndim`. Those of size 1 at the end broadcast."""
    dims = weights.ndim - 1
    while 0 < dims < ndim and holds(weights.shape[dims] == 1):
        dims -= 1
    return dims


def plan_floats(call: Call, tensor: Tensor) -> Tensor:
    """The tensor as the kernels take it: contiguous, and in the call's dtype."""
    if tensor.dtype == call.dtype:
        return tensor.contiguous()
    return step(Tensor.to, tensor, call.dtype, memory_format=torch.contiguous_format)  # type: ignore[call-overload]


class EdgeOperands(NamedTuple):
    """A `Message`, and its tensors as the kernels take them."""

    message: Message
    weights: Tensor | None
    addend: Tensor | None
    vector: Tensor | None


def plan_edge_operands(
    call: Call, weights: Tensor | None, addend: Tensor | None, vector: Tensor | None = None
) -> EdgeOperands:
    """A tensor of edges × features keeps its dtype, which spares a copy of that size: the kernels widen it."""
    message = Message(None, None if addend is None else addend.dtype, call.relu, vector is not None)
    if weights is not None:
        is_wide = call.layout().has_feature_heads
        message = message._replace(weights=weights.dtype if is_wide else call.dtype)
        weights = weights.contiguous() if is_wide else plan_floats(call, weights)
    addend = None if addend is None else addend.contiguous()
    return EdgeOperands(message, weights, addend, None if vector is None else plan_floats(call, vector))


def plan_spmm(
    call: Call,
    reduction: Reduction,
    graph: Tensors,
    of_edges: EdgeOperands,
    of_sources: Tensors,
    of_targets: Tensors,
    initial: float,
) -> Tensors:
    """The reduction's results for each target. `of_sources` and `of_targets` are its inputs, from `plan_floats`."""
    offsets, order, sources = graph[:3]
    if not call.has_work:
        empty = initial if reduction.only_if_empty else 0.0
        return tuple(step(_filled, offsets, call.target_shape, empty, dtype) for dtype in reduction.dtypes(call.dtype))
    links: Tensors = (sources.contiguous(),)
    if of_targets or of_edges.message != Message():
        reduction = reduction._replace(message=of_edges.message)
        links += (order.contiguous(), *(operand for operand in of_edges[1:] if operand is not None))
    launch = segment_backend(call.device).bind(call.layout(), reduction, None)
    return step(launch, offsets.contiguous(), call.rows, call.segments, of_sources, of_targets, initial, links)


def plan_sddmm(call: Call, formula: Formula, graph: Tensors, operands: Operands, trailing: Sequence[int]) -> Tensor:
    """`[edges, *trailing]`: a number for each head, or for each feature."""
    offsets, order, sources = graph[:3]
    shape = (call.rows, *trailing)
    if not call.has_work:
        return step(_filled, offsets, shape, 0.0, call.dtype)
    launch = backend(call.device).bind_sddmm(call.layout(), formula)
    return step(launch, offsets.contiguous(), sources.contiguous(), order.contiguous(), operands, shape)


def _filled(like: Tensor, shape: tuple[int, ...], value: float, dtype: torch.dtype) -> Tensor:
    return like.new_full(shape, value, dtype=dtype)


def has_mapped_graph(dims: Arguments) -> bool:
    return any(getattr(dims, name, None) is not None for name in GRAPH)


def sides(args: Arguments) -> tuple[Segments, Segments]:
    """The edges by target and by source, for the segment ops on tensors with a row for each edge."""
    return Segments(0, args.offsets, args.order), Segments(0, args.back_offsets, args.back_order)


def vmap_as_heads(
    op: Callable[..., Any], floats: Sequence[str], info: Any, dims: Arguments, args: Arguments, **options: Any
) -> tuple[Any, Any]:
    """The mapped dimension of the `floats` becomes their first of heads. A mapped graph takes a loop."""
    if has_mapped_graph(dims):
        return batching.by_loop(op, info, dims, args)
    for name in floats:
        tensor = batching.in_front(info, getattr(dims, name), getattr(args, name))
        options[name] = None if tensor is None else tensor.movedim(0, 1)
    return batching.mapped_along(op(*args._replace(**options)), 1)
