"""The mixins. Each takes the calls that it can reproduce, and leaves the others to the layer's own class.

A layer's `forward` does nothing with an `edge_index` that is no tensor but hand it on. So where it would add self-loops
or normalise at each step, a mixin's `forward` gives it `Edges` that are ready.
"""

# mypy: disable-error-code="misc"

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric import nn, utils
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from ..._core.dtypes import FLOATS, INDICES, autocast_dtype, wide
from ..._torch_private.dispatcher import is_jit_tracing
from ...segments.api import edge_dot, gather_reduce, segment_expand, segment_reduce, segment_softmax
from ...segments.edges import Edges
from .graphs import edges_of, for_edges, plain, route_of

STEPS = ("message", "aggregate", "update", "edge_update")

_HOOKED = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
_HOOKS = tuple(f"_{step}_forward_{kind}" for step in _HOOKED for kind in ("pre_hooks", "hooks"))
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_REDUCTIONS = {nn.SumAggregation: "sum", nn.MeanAggregation: "mean", nn.MaxAggregation: "max", nn.MinAggregation: "min"}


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
        fits = fits and reduce in ("sum", "mean", "max", "min", "mul") and not is_jit_tracing()
        if not (fits and index.size(0) == x.size(dim)):
            return super().reduce(x, index, ptr, dim_size, dim, reduce)
        of_empty: Any = {"mean": {"initial": 0}, "max": {"empty": 0}, "min": {"empty": 0}}.get(reduce, {})
        return segment_reduce(x, reduce.replace("mul", "prod"), route=route_of(index, dim_size), axis=dim, **of_empty)


class _Fused:
    """`_fused` gives the result of `propagate`, or `None` if it cannot."""

    def propagate(self: Any, edge_index: Any, size: Any = None, **kwargs: Any) -> Tensor:
        result = self._fused(edge_index, size, **kwargs) if self._takes(edge_index) else None
        return super().propagate(edge_index, size=size, **kwargs) if result is None else result

    _jinja_propagate = propagate  # What PyG goes back to when an explainer has finished.

    def _reduction(self: Any) -> str | None:
        return _REDUCTIONS.get(getattr(self.aggr_module, "_original", type(self.aggr_module)))

    def _takes(self: Any, edge_index: Any) -> bool:
        """Whether nobody would miss the messages."""
        if self.explain or self.decomposed_layers != 1 or self._reduction() is None:
            return False
        if any(getattr(self, name) for name in _HOOKS) or any(name in self.__dict__ for name in STEPS):
            return False
        if _is_hooked(self.aggr_module):
            return False
        if "propagate" in self.__dict__ and getattr(self.propagate, "__func__", None) is not _Fused.propagate:
            return False
        # That tracer would keep the number of nodes for all graphs.
        return isinstance(edge_index, Edges) or (_is_dense(edge_index, INDICES, 2) and not is_jit_tracing())

    def _edges(self: Any, edge_index: Any, size: Any, sides: Any, loops: int | None = None) -> Edges:
        """`sides` is what a layer has for PyG's two sides of the graph. PyG itself checks the sizes."""
        if isinstance(edge_index, Edges):
            return edge_index
        # Self-loops may reach past the sizes that an `EdgeIndex` holds.
        sizes = self._check_input(edge_index if loops is None else plain(edge_index), size)
        flips = self.flow == "target_to_source"
        for side, values in enumerate(sides):
            if isinstance(values, Tensor):
                self._set_size(sizes, side, values)
        sources, targets = sizes[int(flips)], sizes[1 - flips]
        return edges_of(edge_index, sources, sources if targets is None else targets, flips, loops)

    def _of_sources(self: Any, x: Any, ndim: int) -> Any:
        """Against the flow, PyG's generated `propagate` and its plain one take different sides of a pair."""
        values, others = _pair(x)
        is_clear = self.flow == "source_to_target" or (ndim == 2 and values is others)
        return values if is_clear and _is_dense(values, FLOATS, ndim) and self.node_dim % ndim == 0 else None


def _fits(weights: Any, edge_index: Any) -> bool:
    if weights is None or isinstance(edge_index, Edges):
        return True
    return _is_dense(weights, FLOATS) and weights.numel() == edge_index.size(1)


class Neighbours(_Fused):
    """A message is the source's row, times any weight."""

    def _fused(self: Any, edge_index: Any, size: Any, x: Any, edge_weight: Any = None, **_: Any) -> Tensor | None:
        edge_weight = edge_weight if "edge_weight" in self._user_args else None  # What `message` takes.
        if (data := self._of_sources(x, 2)) is None or not _fits(edge_weight, edge_index):
            return None
        edges, weights = self._edges(edge_index, size, _pair(x)), None if edge_weight is None else edge_weight.view(-1)
        return gather_reduce(data, edges, str(self._reduction()), weights=weights)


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

    def _projected(self: Any, linear: Any, root: Any, x: Tensor, edge_index: Any, **arguments: Any) -> Tensor:
        projected = functional.linear(x, linear.weight)
        result = self.propagate(edge_index, x=(projected, projected), **arguments)
        result = result if linear.bias is None else result.add_(linear.bias)
        return result if root is None else result.add_(root(x))


class Sage(_Projecting):
    def forward(self: Any, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        if self.project or not self._projects_first(self.lin_l, x, edge_index):
            return super().forward(x, edge_index, size)
        result = self._projected(self.lin_l, self.lin_r if self.root_weight else None, x, edge_index, size=size)
        return functional.normalize(result, dim=-1) if self.normalize else result


class Graph(_Projecting):
    def forward(self: Any, x: Any, edge_index: Any, edge_weight: Any = None, size: Any = None) -> Tensor:
        if not self._projects_first(self.lin_rel, x, edge_index):
            return super().forward(x, edge_index, edge_weight, size)
        return self._projected(self.lin_rel, self.lin_root, x, edge_index, edge_weight=edge_weight, size=size)


def _unit_norm(edges: Edges, dtype: torch.dtype) -> Tensor:
    """`gcn_norm` of edges without weights."""
    degrees = edges.by_target.offsets.diff().to(wide(dtype))
    factors = degrees.rsqrt().masked_fill(degrees == 0, 0)
    return (segment_expand(factors, route=edges.by_source) * segment_expand(factors, route=edges.by_target)).to(dtype)


class Normalising(Neighbours):
    """`GCNConv`, and `LGConv`, which lacks three of its options."""

    def forward(self: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Tensor:
        has_loops, improved, cached = (getattr(self, name, False) for name in ("add_self_loops", "improved", "cached"))
        is_plain = isinstance(x, Tensor) and isinstance(edge_index, Tensor) and self._of_sources(x, 2) is not None
        is_plain = is_plain and not (has_loops and edge_weight is not None and torch.compiler.is_compiling())
        if self.normalize and not cached and is_plain and self._takes(edge_index) and _fits(edge_weight, edge_index):
            edges = self._edges(edge_index, None, (x, x), x.size(0) if has_loops else None)
            if edge_weight is None:
                weights = for_edges(edges, x.dtype, lambda: _unit_norm(edges, x.dtype))
            else:
                weights = gcn_norm(edge_index, edge_weight, x.size(0), improved, has_loops, self.flow, x.dtype)[1]
            return super().forward(x, edges, weights)
        return super().forward(x, edge_index, edge_weight)


class Attention(_Fused):
    """That of `GATConv`."""

    def edge_updater(self: Any, edge_index: Any, size: Any = None, **kwargs: Any) -> Tensor:
        alpha, edge_attr = kwargs["alpha"], kwargs.get("edge_attr")
        if not self._takes(edge_index) or (of_sources := self._of_sources(alpha, 2)) is None:
            return super().edge_updater(edge_index, size=size, **kwargs)
        edges, of_targets = self._edges(edge_index, size, alpha), alpha[1]
        scores = segment_expand(of_sources, route=edges.by_source)
        if of_targets is not None:
            scores = scores.add_(segment_expand(of_targets, route=edges.by_target))
        if edge_attr is not None and self.lin_edge is not None:
            features = self.lin_edge(edge_attr[:, None] if edge_attr.ndim == 1 else edge_attr)
            scores = scores + (features.view(-1, self.heads, self.out_channels) * self.att_edge).sum(-1)
        weights = segment_softmax(functional.leaky_relu(scores, self.negative_slope), route=edges.by_target)
        return functional.dropout(weights, self.dropout, self.training)

    def _fused(self, edge_index: Any, size: Any, x: Any, alpha: Tensor, **_: Any) -> Tensor | None:
        if (data := self._of_sources(x, 3)) is None:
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
        is_plain = return_attention_weights is None and (edge_attr is None or not torch.compiler.is_compiling())
        is_plain = is_plain and self.flow == "source_to_target" and self._of_sources(x, 2) is not None
        if self.add_self_loops and is_plain and isinstance(edge_index, Tensor) and self._takes(edge_index):
            loops = min([side.size(0) for side in _pair(x) if side is not None] if size is None else size)
            if edge_attr is not None:
                without_loops = utils.remove_self_loops(edge_index, edge_attr)
                edge_attr = utils.add_self_loops(*without_loops, self.fill_value, loops)[1]
            edge_index = self._edges(edge_index, size, _pair(x), loops)
            if self.lin is not None and _multiplies_exactly(x):
                return self._attend(x, edge_index, edge_attr, size)
        return super().forward(x, edge_index, edge_attr, size, return_attention_weights)

    def _attend(self: Any, x: Tensor, edges: Edges, edge_attr: Any, size: Any) -> Tensor:
        """The layer's `forward`, but one matmul scores the nodes, where that makes six products of their size."""
        residual, projected = None if getattr(self, "res", None) is None else self.res(x), self.lin(x)
        vectors = torch.cat([torch.block_diag(*side[0].unbind()) for side in (self.att_src, self.att_dst)])
        scores, values = functional.linear(projected, vectors), projected.view(-1, self.heads, self.out_channels)
        weights = self.edge_updater(edges, alpha=scores.chunk(2, 1), edge_attr=edge_attr, size=size)
        result = self.propagate(edges, x=(values, values), alpha=weights, size=size)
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
        self._alpha = segment_softmax(scores, route=edges.by_target)
        weights = functional.dropout(self._alpha, self.dropout, self.training)
        return gather_reduce(value, edges, self._reduction(), weights=weights)
