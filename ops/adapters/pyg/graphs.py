"""Sorts an `edge_index` or an aggregation's index, once where it can be remembered."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from autotune import gpus

from ..._core.define import Op
from ..._torch_private import dispatcher
from ..._torch_private.tensors import pytree
from ...graphs.edges import Edges, from_parts
from ...routing.ids import ids_in_range
from ...routing.route import Route, route
from .memory import derived, remembered

_Made = TypeVar("_Made")
_OP = "accelerate"


def route_of(index: Tensor, segments: int) -> Route:
    return remembered(index, segments, lambda: route(ids_in_range(index, 0, segments, _OP, "index"), segments))


def _sorted(edge_index: Tensor, sources: int, targets: int, flips: bool, loops: int | None) -> Edges:
    ends = ids_in_range(edge_index, 0, max(sources, targets), _OP, "edge_index")
    if loops is not None:
        nodes = torch.arange(loops, device=ends.device)
        ends = torch.cat([ends.where(ends[0] != ends[1], -1), nodes.expand(2, -1)], 1)
    return Edges(ends[int(flips)], ends[1 - flips], sources, targets)


def _copies(index: Tensor, sources: int, targets: int, flips: bool, loops: int | None) -> list[Tensor]:
    """Compiled code may write into an op's results."""
    options = (sources, targets, flips, loops)
    if not gpus.on_host(index):
        return pytree.tree_leaves(_sorted(index, *options))
    return [part.clone() for part in pytree.tree_leaves(remembered(index, options, lambda: _sorted(index, *options)))]


def _fake(edge_index: Tensor, sources: int, targets: int, flips: bool, loops: int | None) -> list[Tensor]:
    edges = edge_index.size(1) + (0 if loops is None else loops)
    sizes = (edges, edges, targets + 1, edges, edges, sources + 1, edges, edges)
    return [edge_index.new_empty(size, dtype=torch.int64) for size in sizes]


_recall = Op(
    "recalled_edges(Tensor index, SymInt sources, SymInt targets, bool flips, SymInt? loops) -> Tensor[]",
    plan=lambda *args: _copies,
    fake=_fake,
    sharding="GATHERED",
    syncs=True,  # A CUDA graph would replay one look-up for all graphs.
)


def plain(edge_index: Any) -> Tensor:
    """Without PyG's `EdgeIndex` around it."""
    return edge_index.as_tensor() if type(edge_index) is not Tensor and hasattr(edge_index, "as_tensor") else edge_index


def edges_of(edge_index: Any, sources: int, targets: int, flips: bool, loops: int | None = None) -> Edges:
    """With `loops`, one self-loop for each of so many nodes replaces those that are there.

    Those become padding, as dropping them would make a size depend on values, which costs a GPU a sync.
    """
    index = plain(edge_index)
    options = (sources, targets, flips, loops)
    wrapper = None if index is edge_index else edge_index
    if not torch.compiler.is_compiling():
        return remembered(index, options, lambda: _sorted(index, *options), wrapper)
    # Compiled code reuses its buffers and counts no edit, so only a comparison on the host can tell a known graph.
    if dispatcher.is_exporting() or not gpus.on_host(index):
        return _sorted(index, *options)
    parts = _recall(index, *options)
    return from_parts([Route(*parts[:3]), Route(*parts[3:6]), *parts[6:]])


def for_edges(edges: Edges, key: Hashable, make: Callable[[], _Made]) -> _Made:
    """`make()`, once for edges that `edges_of` has remembered."""
    return derived(edges.by_target.order, key, make)
