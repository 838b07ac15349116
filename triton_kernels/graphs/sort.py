"""The launches before and after the two sorts of a graph's edges.

The `given` edges come first. Any others are self-loops, one for each node from 0 on.
"""

import torch
import triton
import triton.language as tl

from ..launch import Launcher, ceil_div

_BLOCK = tl.constexpr(512)
_SIZES = ["given", "edges", "num_sources", "num_targets"]
_IDS = ["source", "target"]  # The second row of an `edge_index` starts wherever the first ends.


@triton.jit
def _node_of(ids: tl.tensor, stride: tl.tensor, edge: tl.tensor, given: tl.tensor) -> tl.tensor:
    node = tl.load(ids + edge * stride, mask=edge < given, other=0)
    return tl.where(edge < given, node.to(tl.int64), edge - given)


@triton.jit(do_not_specialize=[*_SIZES, *_IDS, "source_stride", "target_stride", "lowest", "replaced"])
def _write_keys(
    source: tl.tensor,
    target: tl.tensor,
    source_stride: tl.int64,
    target_stride: tl.int64,
    given: tl.int64,
    edges: tl.int64,
    num_sources: tl.int64,
    num_targets: tl.int64,
    source_keys: tl.tensor,
    target_keys: tl.tensor,
    lowest: tl.int64,
    replaced: tl.int64,
) -> None:
    """A program reads a block of edges, asserts that their ids are in range, and writes them as sort keys.

    Padding gets −1 at both ends. So does a self-loop among the first `replaced` edges.
    """
    edge = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    tail = _node_of(source, source_stride, edge, given)
    head = _node_of(target, target_stride, edge, given)
    is_replaced = (edge < replaced) & (tail == head)
    is_inside = (tail < num_sources) & (head < num_targets)
    is_inside |= is_replaced & (tail < tl.maximum(num_sources, num_targets))
    is_valid = is_inside & (tail >= lowest) & (head >= lowest)
    tl.device_assert(is_valid | (edge >= edges), "Edges: an id is out of range")
    is_padding = is_replaced | (tail < 0) | (head < 0)
    tl.store(source_keys + edge, tl.where(is_padding, -1, tail), mask=edge < edges)
    tl.store(target_keys + edge, tl.where(is_padding, -1, head), mask=edge < edges)


@triton.jit(do_not_specialize=[*_SIZES, *_IDS, "source_stride", "target_stride"])
def _write_neighbours(
    source: tl.tensor,
    target: tl.tensor,
    source_stride: tl.int64,
    target_stride: tl.int64,
    given: tl.int64,
    edges: tl.int64,
    num_sources: tl.int64,
    num_targets: tl.int64,
    sources: tl.tensor,
    targets: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    back_order: tl.tensor,
) -> None:
    """A program owns a block of positions in both orders, and gathers the far end of the edge at each.

    It reads the ids again rather than the keys, so that its results can take the keys' memory. Padding, which both
    orders have last, gets −1.
    """
    position = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    is_edge = position < tl.minimum(tl.load(offsets + num_targets), edges)
    tail = _node_of(source, source_stride, tl.load(order + position, mask=is_edge, other=given), given)
    head = _node_of(target, target_stride, tl.load(back_order + position, mask=is_edge, other=given), given)
    tl.store(sources + position, tl.where(is_edge, tail, -1), mask=position < edges)
    tl.store(targets + position, tl.where(is_edge, head, -1), mask=position < edges)


_keys = Launcher(_write_keys, debug=True, sanitize_overflow=False)
_neighbours = Launcher(_write_neighbours)


def write_keys(
    source: torch.Tensor,
    target: torch.Tensor,
    sizes: tuple[int, int, int, int],
    keys: tuple[torch.Tensor, torch.Tensor],
    lowest: int,
    replaces_loops: bool,
) -> None:
    """`sizes` is `(given, edges, num_sources, num_targets)`. The ids may have any stride."""
    ids = (source, target, source.stride(0), target.stride(0))
    _keys(ceil_div(sizes[1], _BLOCK.value), *ids, *sizes, *keys, lowest, sizes[0] * replaces_loops)


def write_neighbours(
    source: torch.Tensor,
    target: torch.Tensor,
    sizes: tuple[int, int, int, int],
    neighbours: tuple[torch.Tensor, torch.Tensor],
    offsets: torch.Tensor,
    order: torch.Tensor,
    back_order: torch.Tensor,
) -> None:
    """Writes the sources in the `order` by target, whose `offsets` these are, and the targets in the `back_order`."""
    ids = (source, target, source.stride(0), target.stride(0))
    _neighbours(ceil_div(sizes[1], _BLOCK.value), *ids, *sizes, *neighbours, offsets, order, back_order)
