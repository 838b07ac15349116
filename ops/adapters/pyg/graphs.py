"""Sorts an `edge_index` or an aggregation's index, once where it can be remembered."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from autotune import gpus

from ..._core.op import define
from ..._core.steps import step
from ..._torch_private import dispatcher
from ..._torch_private.tensors import pytree
from ...graphs import sort
from ...graphs.edges import Edges, from_tensors
from ...routing.ids import ids_in_range
from ...routing.route import Route, route
from .memory import derived, plain, remembered

_Made = TypeVar("_Made")
_Options = tuple[int, int, bool, int | None]
_OP = "accelerate"


def route_of(index: Tensor, segments: int) -> Route:
    return remembered([index], segments, lambda: route(ids_in_range(plain(index), 0, segments, _OP, "index"), segments))


def _remembered_edges(given: Tensor, options: _Options) -> Edges:
    return remembered([given], options, lambda: from_tensors(sort.from_edge_index(plain(given), *options)))


def _copies(index: Tensor, options: _Options) -> list[Tensor]:
    """Compiled code may write into an op's results."""
    if not gpus.on_host(index):
        return sort.from_edge_index(index, *options)
    return [part.clone() for part in pytree.tree_leaves(_remembered_edges(index, options))]


_recall = define(
    "recalled_edges(Tensor index, SymInt sources, SymInt targets, bool flips, SymInt? loops) -> Tensor[]",
    declare=sort.declare_edge_index,
    plan=lambda args, _: step(_copies, args.index, (args.sources, args.targets, args.flips, args.loops)),
    sharding="GATHERED",
    syncs=True,  # A CUDA graph would replay one look-up for all graphs.
    function=_OP,
    labels={"index": "edge_index"},
)


def edges_of(edge_index: Any, sources: int, targets: int, flips: bool, loops: int | None = None) -> Edges:
    """The options are those of `sort.from_edge_index`."""
    options = (sources, targets, flips, loops)
    if not torch.compiler.is_compiling():
        return _remembered_edges(edge_index, options)
    index = plain(edge_index)
    # Compiled code reuses its buffers and counts no edit, so only a comparison on the host can tell a known graph.
    can_recall = gpus.on_host(index) and not dispatcher.is_exporting()
    return from_tensors((_recall if can_recall else sort.from_edge_index)(index, *options))


def for_edges(edges: Edges, key: Hashable, make: Callable[[], _Made]) -> _Made:
    """`make()`, once for edges that `edges_of` has remembered."""
    return derived(edges.by_target.order, key, make)


class Graph(NamedTuple):
    """An `edge_index` as one call of a layer reads it. It is sorted only if something asks for that."""

    edge_index: Tensor
    num_sources: int
    num_targets: int
    flips: bool

    def sources(self) -> Tensor:
        return plain(self.edge_index)[int(self.flips)]

    def is_targets(self, index: Tensor, axis: int) -> bool:
        """Whether `index` is the very row of the targets, which runs along `axis` and is expanded along the others."""
        targets = plain(self.edge_index)[1 - self.flips]
        strides = [stride for dim, stride in enumerate(index.stride()) if dim != axis and index.size(dim) != 1]
        is_same_row = index.data_ptr() == targets.data_ptr() and index.stride(axis) == targets.stride(0)
        return is_same_row and index.dtype == targets.dtype and not any(strides)

    def sorted(self, loops: int | None = None) -> Edges:
        return edges_of(self.edge_index, self.num_sources, self.num_targets, self.flips, loops)
