"""`RGCNConv` without its loop over the relations.

One `gather_reduce` gives a row for each pair of a target and a relation that has edges, and one `switch_linear`
multiplies each row by its relation's weight.
"""

# mypy: disable-error-code="misc"

from typing import Any, NamedTuple

import torch
import torch_geometric
from torch import Tensor
from torch_geometric import nn

from ..._core.dtypes import FLOATS, INDICES
from ...experts.switch_linear import switch_linear
from ...graphs.edges import Edges
from ...routing.ids import ids_in_range
from ...routing.route import Route, route
from ...segments.reduce import segment_reduce
from . import aggregations, sizes
from .aggregations import is_dense
from .edge_values import is_readable
from .graphs import Graph
from .memory import plain, remembered
from .passing import Known
from .reports import FUSED, note

_OP = "accelerate"


class _Pairs(NamedTuple):
    """The pairs of a target and a relation, sorted by relation."""

    edges: Edges  # From the sources to the pairs.
    relations: Tensor
    by_relation: Route
    by_target: Route


def _pairs(graph: Graph, edge_type: Tensor, relations: int, has_features: bool, checks_types: bool) -> _Pairs:
    """Where their number cannot be read there is room for the most that there can be, and the rest is padding.

    Without features, each relation has a row of its own for each source.
    """
    nodes = graph.num_targets
    sources = ids_in_range(graph.sources(), 0, graph.num_sources, _OP, "edge_index").long()
    targets = ids_in_range(plain(graph.edge_index)[1 - graph.flips], 0, nodes, _OP, "edge_index")
    types = (ids_in_range(edge_type, 0, relations, _OP, "edge_type") if checks_types else edge_type).long()
    is_padding = (types < 0) | (types >= relations)
    keys, order = (types * nodes + targets).masked_fill(is_padding, relations * nodes).sort()
    numbers = (keys.diff(prepend=keys[:1]) != 0).cumsum(0)
    count = torch.sym_min(keys.size(0), relations * nodes + 1)
    if is_readable(numbers) and count:
        count = int(numbers[-1]) + 1
    pair_keys = keys.new_full((count,), relations * nodes).scatter(0, numbers, keys)
    pair_relations = pair_keys // max(nodes, 1)
    pair_targets = (pair_keys - pair_relations * nodes).masked_fill(pair_relations >= relations, -1)
    rows = sources if has_features else types * graph.num_sources + sources
    num_rows = graph.num_sources * (1 if has_features else relations)
    edges = Edges(rows.masked_fill(is_padding, -1), numbers.scatter(0, order, numbers), num_rows, count)
    return _Pairs(edges, pair_relations, route(pair_relations, relations), route(pair_targets, nodes))


class Relational(Known):
    def forward(self: Any, x: Any, edge_index: Any, edge_type: Any = None) -> Tensor:
        sources, targets = x if isinstance(x, tuple) else (x, x)
        if not self._relates(sources, targets, edge_index, edge_type):
            return super().forward(x, edge_index, edge_type)
        has_features = is_dense(sources, FLOATS)
        num_sources = self.in_channels_l if sources is None else sources.size(0)
        num_targets = num_sources if targets is None else targets.size(0)
        graph = Graph(edge_index, num_sources, num_targets, self.flow != "source_to_target")
        # Where PyG does not raise for a type that is out of range, it leaves that edge out.
        checks_types = self.num_blocks is None and torch_geometric.backend.use_segment_matmul is None
        options = (self.num_relations, has_features, checks_types or isinstance(self, nn.FastRGCNConv))
        pairs = remembered([edge_index, edge_type], (*graph[1:], *options), lambda: _pairs(graph, edge_type, *options))
        weight = self.weight
        if self.num_bases is not None:
            weight = (self.comp @ weight.flatten(1)).view(self.num_relations, self.in_channels_l, self.out_channels)
        if has_features:
            note(self, FUSED, "a `gather_reduce` by target and relation, and a `switch_linear`")
            rows = _transformed(self._weighted(sources, None, pairs.edges, is_private=False), weight, pairs)
        else:
            note(self, FUSED, "a `gather_reduce` of its weight, by target and relation")
            table = weight if sources is None else weight[:, sources]
            rows = self._weighted(table.flatten(0, 1), None, pairs.edges, is_private=True)
        result = segment_reduce(rows, "sum", route=pairs.by_target)
        if not isinstance(self, nn.FastRGCNConv):  # PyG adds the relations to zeros of the default dtype.
            result = result.to(torch.promote_types(result.dtype, torch.get_default_dtype()))
        if self.root is not None and has_features:
            result = result + targets @ self.root
        elif self.root is not None:
            result = result + (self.root[:num_targets] if targets is None else self.root[targets])
        return result if self.bias is None else result + self.bias

    def _relates(self: Any, sources: Any, targets: Any, edge_index: Any, edge_type: Any) -> bool:
        is_fast = isinstance(self, nn.FastRGCNConv)
        features = self.in_channels_l if is_dense(sources, FLOATS) else self.out_channels
        if is_fast:  # It copies a weight for each edge.
            spared = edge_type.numel() * self.weight[0].numel() if is_dense(edge_type, INDICES, 1) else 0
        else:
            spared = self.num_relations * sizes.RELATION
        if not self._pays(edge_index, features, spared - sizes.PAIRS, syncs=not is_fast):
            return False
        if aggregations.name_of(self.aggr_module) not in (("sum", "mean") if is_fast else aggregations.OF_THE_OP):
            return False
        if is_fast and self.aggr not in ("add", "sum", "mean"):
            return False
        if not (is_dense(edge_type, INDICES, 1) and edge_index.shape == (2, edge_type.size(0))):
            return False
        if self.flow != "source_to_target" and sources is not targets:
            return False
        if self._is_matrix(sources):
            return self._is_matrix(targets)
        are_ids = sources is None or (is_dense(sources, INDICES, 1) and not is_fast)
        return are_ids and self.num_blocks is None and sources is targets


def _transformed(rows: Tensor, weight: Tensor, pairs: _Pairs) -> Tensor:
    """The weight is `[relations, in, out]`, or `[relations, blocks, in, out]` for a block-diagonal one."""
    if weight.ndim == 3:
        return switch_linear(pairs.relations, rows, weight.mT, route=pairs.by_relation)
    blocks = weight.size(1)
    index = pairs.relations[:, None] * blocks + torch.arange(blocks, device=rows.device)
    return switch_linear(index, rows.unflatten(1, (blocks, -1)), weight.flatten(0, 1).mT).flatten(1)
