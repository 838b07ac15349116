"""Mixins for the attention layers, whose scores are an SDDMM and a segment softmax."""

# mypy: disable-error-code="misc"

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.dtypes import FLOATS
from ..._torch_private.symbolic import holds
from ...graphs.edges import Edges
from ...graphs.gat import gat_weights
from ...graphs.gather import edge_dot
from ...graphs.score import edge_score
from ...segments.softmax import segment_softmax
from . import edge_values, sizes
from .aggregations import is_dense
from .layers import multiplies_exactly
from .memory import plain
from .node_scores import node_scores
from .passing import Known, Prepared, pair
from .reports import FUSED, note


class _Attending(Known):
    def _attends(self: Any, edge_index: Any, has_loops: bool = False) -> bool:
        is_usual = self.flow == "source_to_target" and self.node_dim == 0
        return is_usual and self._pays(edge_index, self.heads * self.out_channels, sizes.SOFTMAX, has_loops)


class _Scoring(_Attending):
    """What `GATConv` and `GATv2Conv` share."""

    def _adds_loops(self: Any, x: Any, edge_index: Any, return_attention_weights: Any) -> bool:
        """Whether we do. A caller who gets the attention also gets the `edge_index` with its self-loops."""
        is_usual = self.add_self_loops and return_attention_weights is None and "edge_updater" not in self.__dict__
        return is_usual and self._attends(edge_index, has_loops=True) and self._is_matrix(pair(x)[0])

    def _with_loops(self: Any, x: Any, edge_index: Any, edge_attr: Any, size: Any) -> tuple[Edges, Any]:
        loops = min([side.size(0) for side in pair(x) if side is not None] if size is None else size)
        edges = self._edges(edge_index, size, x, loops)
        if edge_attr is not None:
            edge_attr = edge_values.with_loop_attributes(edge_attr, plain(edge_index), edges, loops, self.fill_value)
        return edges, edge_attr

    def _scored_edges(self: Any, edge_index: Any, size: Any, sides: Any) -> Edges | None:
        if isinstance(edge_index, Prepared):
            return edge_index.edges
        fits = self._attends(edge_index) and is_dense(pair(sides)[0], FLOATS)
        return self._edges(edge_index, size, sides) if fits else None

    def _of_edges(self: Any, edge_attr: Tensor, edges: Edges) -> Tensor:
        features = self.lin_edge(edge_attr[:, None] if edge_attr.ndim == 1 else edge_attr)
        return features.view(-1, self.heads, self.out_channels).expand(edges.by_target.order.size(0), -1, -1)

    def _dropped(self: Any, weights: Tensor, edges: Edges) -> Tensor:
        return edge_values.dropout(weights, edges, self.dropout) if self.training else weights

    def propagate(self: Any, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(edge_index, Prepared):
            return super().propagate(edge_index, *args, **kwargs)
        return self._weighted(pair(kwargs["x"])[0], kwargs["alpha"], edge_index.edges, is_private=True)


class GatScores(_Scoring):
    def edge_updater(self: Any, edge_index: Any, size: Any = None, **kwargs: Any) -> Tensor:
        edges = self._scored_edges(edge_index, size, kwargs["alpha"])
        if edges is None:
            return super().edge_updater(edge_index, size=size, **kwargs)
        return self._weights(edges, *pair(kwargs["alpha"]), kwargs.get("edge_attr"))

    def _weights(self: Any, edges: Edges, of_sources: Tensor, of_targets: Tensor | None, edge_attr: Any) -> Tensor:
        """The layer's `edge_update`, from the nodes' scores."""
        note(self, FUSED, "an SDDMM, a softmax and a `gather_reduce`")
        if of_targets is None:
            of_targets = of_sources.new_zeros(edges.by_target.offsets.size(0) - 1, of_sources.size(1))
        of_edges = None
        # Without edges PyG does not read `edge_attr`, so it may be edited before the backward.
        if edge_attr is not None and self.lin_edge is not None and not holds(edges.by_target.order.size(0) == 0):
            of_edges = (self._of_edges(edge_attr, edges) * self.att_edge).sum(-1)
        return self._dropped(gat_weights(of_sources, of_targets, of_edges, edges, self.negative_slope), edges)


class Gat(GatScores):
    def forward(
        self: Any,
        x: Any,
        edge_index: Any,
        edge_attr: Any = None,
        size: Any = None,
        return_attention_weights: Any = None,
    ) -> Any:
        if self._adds_loops(x, edge_index, return_attention_weights):
            edges, edge_attr = self._with_loops(x, edge_index, edge_attr, size)
            if self.lin is not None and multiplies_exactly(x):
                return self._attend(x, edges, edge_attr)
            edge_index = Prepared(edges)
        return super().forward(x, edge_index, edge_attr, size, return_attention_weights)

    def _attend(self: Any, x: Tensor, edges: Edges, edge_attr: Any) -> Tensor:
        """The layer's `forward`, but for `node_scores`."""
        residual = None if getattr(self, "res", None) is None else self.res(x)
        values = self.lin(x).view(-1, self.heads, self.out_channels)
        of_sources, of_targets = node_scores(values, torch.cat([self.att_src, self.att_dst]))
        weights = self._weights(edges, of_sources, of_targets, edge_attr)
        result = self._weighted(values, weights, edges, is_private=True)
        result = result.view(-1, self.heads * self.out_channels) if self.concat else result.mean(1)
        result = result if residual is None else result + residual
        return result if self.bias is None else result + self.bias


class GatV2Scores(_Scoring):
    def edge_updater(self: Any, edge_index: Any, size: Any = None, **kwargs: Any) -> Tensor:
        edge_attr = kwargs.get("edge_attr")
        edges = self._scored_edges(edge_index, size, kwargs["x"])
        if edges is None:
            return super().edge_updater(edge_index, size=size, **kwargs)
        if edge_attr is not None and self.lin_edge is None:
            raise AssertionError("accelerate: a GATv2Conv takes edge_attr only if it was made with an edge_dim")
        note(self, FUSED, "an `edge_score`, a softmax and a `gather_reduce`")
        addend = None if edge_attr is None else self._of_edges(edge_attr, edges)
        options = {"negative_slope": self.negative_slope, "addend": addend}
        scores = edge_score(*pair(kwargs["x"]), self.att[0], edges, **options)
        return self._dropped(segment_softmax(scores, route=edges.by_target), edges)


class GatV2(GatV2Scores):
    def forward(self: Any, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None) -> Any:
        if self._adds_loops(x, edge_index, return_attention_weights):
            edges, edge_attr = self._with_loops(x, edge_index, edge_attr, None)
            edge_index = Prepared(edges)
        return super().forward(x, edge_index, edge_attr, return_attention_weights)


class Transformer(_Attending):
    """With edge attributes it weighs a sum, which is no `gather_reduce`, so it then makes its messages."""

    def propagate(self: Any, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        is_usual = not args and kwargs.get("edge_attr") is None and self.lin_edge is None
        if not (is_usual and self._attends(edge_index) and is_dense(kwargs["key"], FLOATS, 3)):
            return super().propagate(edge_index, *args, **kwargs)
        note(self, FUSED, "an `edge_dot`, a softmax and a `gather_reduce`")
        edges = self._edges(edge_index, kwargs.get("size"), (kwargs["key"], kwargs["query"]))
        scores = edge_dot(kwargs["key"], kwargs["query"], edges) / math.sqrt(self.out_channels)
        alpha = segment_softmax(scores, route=edges.by_target)
        self._alpha = alpha.clone() if self.training and self.dropout else alpha  # Then PyG's may be edited in place.
        weights = functional.dropout(alpha, self.dropout, self.training)
        return self._weighted(kwargs["value"], weights, edges, is_private=True)
