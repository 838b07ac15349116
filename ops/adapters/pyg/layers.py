"""The mixins. Each takes the calls that it can reproduce, and leaves the others to the layer's own class.

A layer's `forward` does nothing with an `edge_index` that is no tensor but hand it on. So where it would add self-loops
or normalise at each step, a mixin's `forward` gives it a `_Prepared` graph.
"""

# mypy: disable-error-code="misc"

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric import nn

from ..._core import checks
from ..._core.dtypes import FLOATS, INDICES, autocast_dtype
from ..._torch_private.dispatcher import in_forward_mode, is_jit_tracing
from ...graphs.edges import Edges
from ...graphs.gat import gat_weights
from ...graphs.gather import edge_dot, gather_reduce
from ...segments.reduce import segment_reduce
from ...segments.softmax import segment_softmax
from . import edge_values
from .graphs import edges_of, for_edges, plain, route_of
from .node_scores import node_scores

STEPS = ("message", "aggregate", "message_and_aggregate", "update", "edge_update")

_HOOKED = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
_HOOKS = tuple(f"_{step}_forward_{hooks}" for step in _HOOKED for hooks in ("pre_hooks", "hooks"))
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_REDUCTIONS = {nn.SumAggregation: "sum", nn.MeanAggregation: "mean", nn.MaxAggregation: "max", nn.MinAggregation: "min"}


class _Prepared(NamedTuple):
    """A graph that has the layer's self-loops and direction. A user's own `Edges` would have neither."""

    edges: Edges


def _keeps_pygs_path() -> bool:
    """That tracer would keep the number of nodes for all graphs, and our ops have no forward-mode derivatives."""
    return bool(is_jit_tracing()) or in_forward_mode()


def _is_dense(value: Any, dtypes: tuple[torch.dtype, ...], ndim: int | None = None) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.dtype not in dtypes:
        return False
    return ndim is None or value.ndim == ndim


def _pair(x: Any) -> Any:
    return x if isinstance(x, tuple | list) else (x, x)


def _multiplies_exactly(x: Any) -> bool:
    """Whether a matmul is as precise as a product and a sum, unless the user has allowed TensorFloat-32."""
    return _is_dense(x, (torch.float32, torch.float64)) and autocast_dtype(x) is None


def _is_hooked(module: Any) -> bool:
    return any(getattr(module, name) for name in _MODULE_HOOKS) or "forward" in vars(module)


class Aggregation:
    def reduce(
        self, x: Tensor, index: Any = None, ptr: Any = None, dim_size: Any = None, dim: int = -2, reduce: str = "sum"
    ) -> Tensor:
        fits = type(index) is Tensor and _is_dense(index, INDICES, 1) and _is_dense(x, FLOATS) and dim_size is not None
        fits = fits and reduce in ("sum", "mean", "max", "min", "mul") and not _keeps_pygs_path()
        if not (fits and index.size(0) == x.size(dim)):
            return super().reduce(x, index, ptr, dim_size, dim, reduce)
        of_empty: Any = {"mean": {"initial": 0}, "max": {"empty": 0}, "min": {"empty": 0}}.get(reduce, {})
        reduce = "prod" if reduce == "mul" else reduce
        return segment_reduce(x, reduce, route=route_of(index, dim_size), axis=dim, **of_empty)


class _Fused:
    """`_fused` gives the result of `propagate`, or `None` if it cannot."""

    def propagate(self: Any, edge_index: Any, size: Any = None, **kwargs: Any) -> Tensor:
        result = self._fused(edge_index, size, **kwargs) if self._takes(edge_index) else None
        return super().propagate(edge_index, size=size, **kwargs) if result is None else result

    def _reduction(self: Any) -> str | None:
        return _REDUCTIONS.get(getattr(self.aggr_module, "_original", type(self.aggr_module)))

    def _takes(self: Any, edge_index: Any) -> bool:
        """Whether nobody would miss the messages."""
        if isinstance(edge_index, Edges):
            raise checks.wrong_type("accelerate", "edge_index", edge_index, "a Tensor, which the layer sorts once")
        if self.explain or self.decomposed_layers != 1 or self._reduction() is None:
            return False
        if any(getattr(self, name) for name in _HOOKS) or any(name in self.__dict__ for name in STEPS):
            return False
        if _is_hooked(self.aggr_module):
            return False
        if "propagate" in self.__dict__ and getattr(self.propagate, "__func__", None) is not type(self).propagate:
            return False
        return isinstance(edge_index, _Prepared) or (_is_dense(edge_index, INDICES, 2) and not _keeps_pygs_path())

    def _edges(self: Any, edge_index: Any, size: Any, sides: Any, loops: int | None = None) -> Edges:
        """`sides` is what a layer has for PyG's two sides of the graph. PyG itself checks the sizes."""
        if isinstance(edge_index, _Prepared):
            return edge_index.edges
        # Self-loops may reach past the sizes that an `EdgeIndex` holds.
        sizes = self._check_input(edge_index if loops is None else plain(edge_index), size)
        flips = self.flow == "target_to_source"
        for side, values in enumerate(sides):
            if isinstance(values, Tensor):
                self._set_size(sizes, side, values)
        sources = sizes[int(flips)]
        targets = sizes[1 - flips]
        return edges_of(edge_index, sources, sources if targets is None else targets, flips, loops)

    def _of_sources(self: Any, x: Any, ndim: int) -> Any:
        """Against the flow, PyG's generated `propagate` and its plain one take different sides of a pair."""
        values, others = _pair(x)
        is_clear = self.flow == "source_to_target" or (ndim == 2 and values is others)
        return values if is_clear and _is_dense(values, FLOATS, ndim) and self.node_dim % ndim == 0 else None


def _fits(weights: Any, edge_index: Any) -> bool:
    if weights is None or isinstance(edge_index, _Prepared):
        return True
    return _is_dense(weights, FLOATS) and weights.numel() == edge_index.size(1)


class Neighbours(_Fused):
    """A message is the source's row, times any weight."""

    def _fused(self: Any, edge_index: Any, size: Any, x: Any, edge_weight: Any = None, **_: Any) -> Tensor | None:
        edge_weight = edge_weight if "edge_weight" in self._user_args else None  # What `message` takes.
        data = self._of_sources(x, 2)
        if data is None or not _fits(edge_weight, edge_index):
            return None
        edges = self._edges(edge_index, size, _pair(x))
        weights = None if edge_weight is None else edge_weight.view(-1)
        reduction = str(self._reduction())
        trains_weights = weights is not None and weights.requires_grad
        saves_data = trains_weights or (reduction in ("max", "min") and data.requires_grad)
        if saves_data and torch.is_grad_enabled() and self._may_be_edited(x):
            data = data.clone()
        if weights is not None and trains_weights and not data.requires_grad:
            weights = weights.clone()  # PyG would not save them, so the caller may edit them.
        return gather_reduce(data, edges, reduction, weights=weights)

    def _may_be_edited(self, x: Any) -> bool:
        """Whether the sources are the caller's and PyG does not save them, which allows `x += layer(x, graph)`."""
        if isinstance(self, nn.GCNConv) or getattr(self, "project", False):
            return False
        root: Any = getattr(self, "lin_r", None) or getattr(self, "lin_root", None)
        sources, targets = _pair(x)
        return not (sources is targets and type(root) is nn.Linear and root.weight.requires_grad)


class _Projecting(Neighbours):
    """A sum or mean commutes with the `Linear` after it. With that first, nothing more is kept for the backward."""

    def _projects_first(self: Any, linear: Any, x: Any, edge_index: Any) -> bool:
        """Whether it may, and would gather no more features so, forward and backward."""
        is_plain = type(linear) is nn.Linear and not _is_hooked(linear) and _multiplies_exactly(x)
        if not (is_plain and self._takes(edge_index) and self._reduction() in ("sum", "mean")):
            return False
        after, before = linear.weight.shape
        if torch.is_grad_enabled() and linear.weight.requires_grad and not x.requires_grad:
            after *= 2
        return after <= before and self._of_sources(x, 2) is not None

    def _projected(self: Any, linear: Any, root: Any, x: Tensor, edge_index: Any, size: Any, **arguments: Any) -> Any:
        """The result, or `None` if the map has to come last after all.

        The weight's gradient multiplies every row of `x`, if only by 0, so a NaN in a node that is no source would
        spoil it. Such a NaN shows in any one column of the projection. Where that cannot be read, or where `x` may
        be edited before the backward, a copy with zeros in those rows is projected.
        """
        edges = self._edges(edge_index, size, (x, x))
        is_trained = torch.is_grad_enabled() and linear.weight.requires_grad
        is_masked = is_trained and (self._may_be_edited(x) or not edge_values.is_readable(x))
        sources = x.masked_fill(edges.by_source.offsets.diff()[:, None] == 0, 0) if is_masked else x
        projected = functional.linear(sources, linear.weight)
        if is_trained and not is_masked and not math.isfinite(projected.detach()[:, :1].sum()):
            return None
        result = self.propagate(_Prepared(edges), x=(projected, projected), size=size, **arguments)
        result = result if linear.bias is None else result.add_(linear.bias)
        return result if root is None else result.add_(root(x))


class Sage(_Projecting):
    def forward(self: Any, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        if not self.project and self._projects_first(self.lin_l, x, edge_index):
            result = self._projected(self.lin_l, self.lin_r if self.root_weight else None, x, edge_index, size)
            if result is not None:
                return functional.normalize(result, dim=-1) if self.normalize else result
        return super().forward(x, edge_index, size)


class Graph(_Projecting):
    def forward(self: Any, x: Any, edge_index: Any, edge_weight: Any = None, size: Any = None) -> Tensor:
        if self._projects_first(self.lin_rel, x, edge_index) and _fits(edge_weight, edge_index):
            if edge_weight is not None and torch.is_grad_enabled() and not x.requires_grad:
                edge_weight = edge_weight.clone()  # PyG would not save them, so the caller may edit them.
            result = self._projected(self.lin_rel, self.lin_root, x, edge_index, size, edge_weight=edge_weight)
            if result is not None:
                return result
        return super().forward(x, edge_index, edge_weight, size)


class Normalising(Neighbours):
    """`GCNConv`, and `LGConv`, which lacks three of its options."""

    def forward(self: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Tensor:
        is_plain = isinstance(x, Tensor) and self._of_sources(x, 2) is not None and not getattr(self, "cached", False)
        if not (self.normalize and is_plain and self._takes(edge_index) and _fits(edge_weight, edge_index)):
            return super().forward(x, edge_index, edge_weight)
        loops = x.size(0) if getattr(self, "add_self_loops", False) else None
        edges = self._edges(edge_index, None, (x, x), loops)
        if edge_weight is None:
            norm = for_edges(edges, x.dtype, lambda: edge_values.unit_norm(edges, x.dtype))
        else:
            weights = edge_weight.reshape(-1)
            if loops is not None:
                weights = edge_values.with_loop_weights(weights, plain(edge_index), loops, 2 if self.improved else 1)
            norm = edge_values.weighted_norm(edges, weights)
        return super().forward(x, _Prepared(edges), norm)


class Attention(_Fused):
    """That of `GATConv`."""

    def edge_updater(self: Any, edge_index: Any, size: Any = None, **kwargs: Any) -> Tensor:
        alpha = kwargs["alpha"]
        if not self._takes(edge_index) or self._of_sources(alpha, 2) is None:
            return super().edge_updater(edge_index, size=size, **kwargs)
        return self._weights(self._edges(edge_index, size, alpha), *_pair(alpha), kwargs.get("edge_attr"))

    def _weights(self: Any, edges: Edges, of_sources: Tensor, of_targets: Tensor | None, edge_attr: Any) -> Tensor:
        """The layer's `edge_update`, from the nodes' scores."""
        if of_targets is None:
            of_targets = of_sources.new_zeros(edges.by_target.offsets.size(0) - 1, of_sources.size(1))
        of_edges = None
        if edge_attr is not None and self.lin_edge is not None:
            features = self.lin_edge(edge_attr[:, None] if edge_attr.ndim == 1 else edge_attr)
            of_edges = (features.view(-1, self.heads, self.out_channels) * self.att_edge).sum(-1)
            of_edges = of_edges.expand(edges.by_target.order.size(0), -1)
        weights = gat_weights(of_sources, of_targets, of_edges, edges, self.negative_slope)
        return edge_values.dropout(weights, edges, self.dropout) if self.training else weights

    def _fused(self, edge_index: Any, size: Any, x: Any, alpha: Tensor, **_: Any) -> Tensor | None:
        data = self._of_sources(x, 3)
        if data is None:
            return None
        return gather_reduce(data, self._edges(edge_index, size, x), str(self._reduction()), weights=alpha)


class Gat(Attention):
    def forward(
        self: Any,
        x: Any,
        edge_index: Any,
        edge_attr: Any = None,
        size: Any = None,
        return_attention_weights: Any = None,
    ) -> Any:
        is_plain = return_attention_weights is None and self.flow == "source_to_target"
        if self.add_self_loops and is_plain and self._of_sources(x, 2) is not None and self._takes(edge_index):
            loops = min([side.size(0) for side in _pair(x) if side is not None] if size is None else size)
            edges = self._edges(edge_index, size, _pair(x), loops)
            if edge_attr is not None:
                edge_attr = edge_values.with_loop_attributes(
                    edge_attr, plain(edge_index), edges, loops, self.fill_value
                )
            if self.lin is not None and _multiplies_exactly(x) and "edge_updater" not in self.__dict__:
                return self._attend(x, edges, edge_attr)
            edge_index = _Prepared(edges)
        return super().forward(x, edge_index, edge_attr, size, return_attention_weights)

    def _attend(self: Any, x: Tensor, edges: Edges, edge_attr: Any) -> Tensor:
        """The layer's `forward`, but for `node_scores`."""
        residual = None if getattr(self, "res", None) is None else self.res(x)
        values = self.lin(x).view(-1, self.heads, self.out_channels)
        of_sources, of_targets = node_scores(values, torch.cat([self.att_src, self.att_dst]))
        weights = self._weights(edges, of_sources, of_targets, edge_attr)
        result = gather_reduce(values, edges, self._reduction(), weights=weights)
        result = result.flatten(1) if self.concat else result.mean(1)
        result = result if residual is None else result + residual
        return result if self.bias is None else result + self.bias


class Transformer(_Fused):
    """Edge attributes are as large as the messages, so with them it only aggregates through a route."""

    def _fused(
        self: Any, edge_index: Any, size: Any, query: Any, key: Any, value: Any, edge_attr: Any, **_: Any
    ) -> Any:
        if edge_attr is not None or self.lin_edge is not None or self._of_sources(key, 3) is None:
            return None
        edges = self._edges(edge_index, size, (key, query))
        scores = edge_dot(key, query, edges) / math.sqrt(self.out_channels)
        alpha = segment_softmax(scores, route=edges.by_target)
        self._alpha = alpha.clone() if self.training and self.dropout else alpha  # Then PyG's may be edited in place.
        weights = functional.dropout(alpha, self.dropout, self.training)
        return gather_reduce(value, edges, self._reduction(), weights=weights)
