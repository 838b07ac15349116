"""Sorts an `edge_index` or an aggregation's index, once where it can be remembered."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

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
from .memory import derived, remembered

_Made = TypeVar("_Made")
_Options = tuple[int, int, bool, int | None]
_OP = "accelerate"


def route_of(index: Tensor, segments: int) -> Route:
    return remembered(index, segments, lambda: route(ids_in_range(index, 0, segments, _OP, "index"), segments))


def _remembered_edges(index: Tensor, options: _Options, wrapper: Tensor | None = None) -> Edges:
    return remembered(index, options, lambda: from_tensors(sort.from_edge_index(index, *options)), wrapper)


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


def plain(edge_index: Any) -> Tensor:
    """Without PyG's `EdgeIndex` around it."""
    return edge_index.as_tensor() if type(edge_index) is not Tensor and hasattr(edge_index, "as_tensor") else edge_index


def edges_of(edge_index: Any, sources: int, targets: int, flips: bool, loops: int | None = None) -> Edges:
    """The options are those of `sort.from_edge_index`."""
    index = plain(edge_index)
    options = (sources, targets, flips, loops)
    if not torch.compiler.is_compiling():
        return _remembered_edges(index, options, None if index is edge_index else edge_index)
    # Compiled code reuses its buffers and counts no edit, so only a comparison on the host can tell a known graph.
    can_recall = gpus.on_host(index) and not dispatcher.is_exporting()
    return from_tensors((_recall if can_recall else sort.from_edge_index)(index, *options))


def for_edges(edges: Edges, key: Hashable, make: Callable[[], _Made]) -> _Made:
    """`make()`, once for edges that `edges_of` has remembered."""
    return derived(edges.by_target.order, key, make)
