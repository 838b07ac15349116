"""What the ops on a sorted graph have in common: the declaration of their sizes, and the plans of an SpMM and an SDDMM.

Each op takes its floats, then a graph, then its options. A graph is six tensors: the edges sorted by target, as
offsets, order and sources, and then the same sorted by source. So swapping its halves reverses every edge.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import batching, checks
from .._core.dtypes import FLOATS
from .._core.op import Arguments
from .._core.steps import step
from .._core.symbols import pinned
from .._torch_private.symbolic import holds
from ..segments.backends import backend as segment_backend
from ..segments.layout import Layout, vector
from ..segments.passes import Reduction, Tensors
from .backends import Formula, backend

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
    backward: str = "no"

    @property
    def features(self) -> int:
        return math.prod(self.feature_shape)

    @property
    def target_shape(self) -> tuple[int, ...]:
        return self.segments, *self.feature_shape

    @property
    def has_work(self) -> bool:
        return all((self.rows, self.segments, self.sources, self.features))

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


def check_shape(op: str, name: str, found: Sequence[int], expected: Sequence[int], dtype: torch.dtype) -> None:
    if checks.differ(found, expected):
        raise RuntimeError(
            f"{op}: {name} must have shape {list(expected)} and dtype {dtype}, got {list(found)} and {dtype}"
        )


def promoted(op: str, name: str, other: Tensor, data: Tensor) -> torch.dtype:
    """Checks a second tensor of floats, and gives the dtype of its product with the data."""
    checks.dtype(op, name, other, FLOATS)
    checks.same_device(op, name, other, "the data", data)
    return torch.promote_types(data.dtype, other.dtype)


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


def plan_spmm(
    call: Call,
    reduction: Reduction,
    graph: Tensors,
    weights: Tensor | None,
    of_sources: Tensors,
    of_targets: Tensors,
    empty: float,
) -> Tensors:
    """The reduction's results for each target. `of_sources` and `of_targets` are its inputs, from `plan_floats`."""
    offsets, order, sources = graph[:3]
    if not call.has_work:
        dtypes = reduction.dtypes(call.dtype)
        return tuple(step(_filled, offsets, call.target_shape, empty, dtype) for dtype in dtypes)
    links: Tensors = (sources.contiguous(),)
    if weights is not None:
        links += (order.contiguous(), plan_floats(call, weights))
    launch = segment_backend(call.device).bind(call.layout(), reduction, None)
    return step(launch, offsets.contiguous(), call.rows, call.segments, of_sources, of_targets, empty, links)


def plan_sddmm(call: Call, formula: Formula, graph: Tensors, data: Tensors, head_shape: Sequence[int]) -> Tensor:
    """`[edges, *head_shape]`, from the `data` of `backends.Sddmm`."""
    offsets, order, sources = graph[:3]
    shape = (call.rows, *head_shape)
    if not call.has_work:
        return step(_filled, offsets, shape, 0.0, call.dtype)
    launch = backend(call.device).bind_sddmm(call.layout(), formula)
    return step(launch, offsets.contiguous(), sources.contiguous(), order.contiguous(), data, shape)


def _filled(like: Tensor, shape: tuple[int, ...], value: float, dtype: torch.dtype) -> Tensor:
    return like.new_full(shape, value, dtype=dtype)


def vmap_as_heads(
    op: Callable[..., Any], floats: Sequence[str], info: Any, dims: Arguments, args: Arguments, **options: Any
) -> tuple[Any, Any]:
    """The mapped dimension of the `floats` becomes their first of heads. A mapped graph takes a loop."""
    if any(getattr(dims, name, None) is not None for name in GRAPH):
        return batching.by_loop(op, info, dims, args)
    for name in floats:
        tensor = batching.in_front(info, getattr(dims, name), getattr(args, name))
        options[name] = None if tensor is None else tensor.movedim(0, 1)
    return batching.mapped_along(op(*args._replace(**options)), 1)
