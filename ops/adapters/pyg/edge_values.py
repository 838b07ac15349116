"""What the layers compute for each edge, as PyG does but with no sync.

A graph with self-loops has the given edges, whose own loops are padding, and then one loop for each node.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric import utils

from autotune.gpus import on_host

from ..._core.dtypes import wide
from ..._torch_private.dispatcher import has_plain_keys
from ...graphs.edges import Edges
from ...segments.reduce import segment_expand, segment_reduce


def is_readable(tensor: Tensor) -> bool:
    """Whether its values can be read with no sync, and with no tracer or transform in the way."""
    return not torch.compiler.is_compiling() and on_host(tensor) and has_plain_keys((tensor,))


def unit_norm(edges: Edges, dtype: torch.dtype) -> Tensor:
    """`gcn_norm` of edges without weights."""
    degrees = edges.by_target.offsets.diff().to(wide(dtype))
    factors = degrees.rsqrt().masked_fill(degrees == 0, 0)
    return (segment_expand(factors, route=edges.by_source) * segment_expand(factors, route=edges.by_target)).to(dtype)


def weighted_norm(edges: Edges, weights: Tensor) -> Tensor:
    """`gcn_norm` of edges with weights."""
    exact = weights.to(wide(weights.dtype))
    factors = segment_reduce(exact, "sum", route=edges.by_target).pow(-0.5)
    factors = factors.masked_fill(factors == math.inf, 0)
    norm = segment_expand(factors, route=edges.by_source) * exact * segment_expand(factors, route=edges.by_target)
    return norm.to(weights.dtype)


def with_loop_weights(weights: Tensor, edge_index: Tensor, loops: int, fill_value: float) -> Tensor:
    """As in `add_remaining_self_loops`, a node's loop takes the weight of the one that it had."""
    slots = edge_index[0].long().where(edge_index[0] == edge_index[1], loops)  # All other edges go to a spare one.
    return torch.cat([weights, weights.new_full((loops + 1,), fill_value).scatter(0, slots, weights)[:loops]])


def with_loop_attributes(attributes: Tensor, edge_index: Tensor, edges: Edges, loops: int, fill_value: Any) -> Tensor:
    """As `remove_self_loops` and then `add_self_loops`. Padding gets zeros, so that its NaN reaches no gradient."""
    if attributes.size(0) != edge_index.size(1):
        count = edge_index.size(1)
        raise RuntimeError(f"accelerate: edge_attr must have a row for each of {count} edges, got {attributes.size(0)}")
    is_loop = edge_index[0] == edge_index[1]
    attributes = attributes.masked_fill(is_loop.view(-1, *[1] * (attributes.ndim - 1)), 0)
    if isinstance(fill_value, str):
        spare = edges.by_target.offsets.size(0) - 1
        slots = edge_index[1].long().masked_fill(is_loop, spare)
        of_loops = utils.scatter(attributes, slots, 0, spare + 1, fill_value)[:loops]
    else:
        of_loops = utils.add_self_loops(edge_index[:, :0], attributes[:0], fill_value, loops)[1]
    return torch.cat([attributes, of_loops])


def dropout(weights: Tensor, edges: Edges, probability: float) -> Tensor:
    """Of `[edges, heads]`. Where it costs no sync, padding draws no numbers, so that a seed gives PyG's result."""
    count = int(edges.by_target.offsets[-1]) if probability and is_readable(weights) else None
    if count is not None and count < len(weights):
        factors = functional.dropout(weights.new_ones(count, weights.size(1)), probability)
        return weights * torch.zeros_like(weights).masked_scatter_(edges.by_target.inverse[:, None] < count, factors)
    return functional.dropout(weights, probability)
