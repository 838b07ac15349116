"""Sorts an index once, and remembers the result for as long as the index lives and stays the same."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from autotune import gpus

from ..._core.define import Op
from ..._torch_private import dispatcher
from ..._torch_private.tensors import base_of, pytree, version_of
from ...routing.api import Route, route
from ...routing.ids import ids_in_range
from ...segments.edges import Edges, from_parts

_Made = TypeVar("_Made")
_MOST_ENTRIES = 8  # For one tensor. Mini-batches may be views of a single large one.
_OP = "accelerate"

_known = WeakIdKeyDictionary()


class _Entry(NamedTuple):
    witness: Tensor | int
    made: Any  # It must not refer to the index.


def _is_eager(*tensors: Tensor) -> bool:
    """Whether what is made now are plain tensors, and no trace needs to see how."""
    return not (torch.compiler.is_compiling() or dispatcher.is_jit_tracing()) and dispatcher.has_plain_keys(tensors)


def _remembered(index: Tensor, key: Hashable, make: Callable[[], _Made], is_wrapped: bool = False) -> _Made:
    """`make()`, or its result from an earlier call with this `index`, or with the same view of the same tensor.

    On the CPU the index is compared with a copy, which also shows edits through numpy. A GPU would have to sync for
    that, so there torch's count of edits decides, wherever the index has one.
    """
    if not _is_eager(index) or gpus.is_capturing(index):
        return make()
    key = (key, index.data_ptr(), index.shape, index.stride(), index.dtype, torch.is_inference_mode_enabled())
    entries, by_value = _known.setdefault(base_of(index), {}), gpus.on_host(index) or index.is_inference() or is_wrapped
    entry = entries.pop((key, by_value), None)
    if entry is None or not (torch.equal(entry.witness, index) if by_value else entry.witness == version_of(index)):
        del entry  # Its memory is free before the new one's is taken.
        entry = _Entry(index.clone() if by_value else version_of(index), make())
    entries[key, by_value] = entry
    for oldest in list(entries)[:-_MOST_ENTRIES]:
        entries.pop(oldest, None)
    return entry.made


def route_of(index: Tensor, segments: int) -> Route:
    return _remembered(index, segments, lambda: route(ids_in_range(index, 0, segments, _OP, "index"), segments))


def _sorted(edge_index: Tensor, sources: int, targets: int, flips: bool, loops: int | None, pads: bool) -> Edges:
    ends = ids_in_range(edge_index, 0, max(sources, targets), _OP, "edge_index")
    if loops is not None:
        is_kept, nodes = ends[0] != ends[1], torch.arange(loops, device=ends.device)
        ends = ends.where(is_kept, -1) if pads else ends if is_kept.all() else ends[:, is_kept]
        ends = torch.cat([ends, nodes.expand(2, -1)], 1)
    return Edges(ends[int(flips)], ends[1 - flips], sources, targets)


def _copies(index: Tensor, sources: int, targets: int, flips: bool, loops: int | None) -> list[Tensor]:
    """Compiled code may write into an op's results."""
    options = (sources, targets, flips, loops, True)
    return [part.clone() for part in pytree.tree_leaves(_remembered(index, options, lambda: _sorted(index, *options)))]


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

    In a trace those become padding, so that no size depends on values. Otherwise the edges are PyG's, in its order.
    """
    index, options = plain(edge_index), (sources, targets, flips)
    is_wrapped = index is not edge_index
    if not torch.compiler.is_compiling():
        return _remembered(index, (*options, loops), lambda: _sorted(index, *options, loops, False), is_wrapped)
    if dispatcher.is_exporting():
        return _sorted(index, *options, loops, True)
    parts = _recall(index, *options, loops)
    return from_parts([Route(*parts[:3]), Route(*parts[3:6]), *parts[6:]])


def for_edges(edges: Edges, key: Hashable, make: Callable[[], _Made]) -> _Made:
    """`make()`, once for edges that `edges_of` has remembered."""
    if not _is_eager() or gpus.is_capturing(edges.by_target.offsets):
        return make()
    entries = _known.setdefault(edges, {})
    return entries[key] if key in entries else entries.setdefault(key, make())
