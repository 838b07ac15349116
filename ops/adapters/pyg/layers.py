"""Mixins for layers whose message fuses by its form, and whose `forward` has more to spare."""

# mypy: disable-error-code="misc"

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric import nn

from ..._core.dtypes import FLOATS, autocast_dtype
from . import aggregations, edge_values, sizes
from .aggregations import is_dense, is_hooked
from .graphs import for_edges
from .memory import plain
from .passing import Known, Prepared
from .reports import FUSED, note


def multiplies_exactly(x: Any) -> bool:
    """Whether a matmul is as precise as a product and a sum, unless the user has allowed TensorFloat-32."""
    return is_dense(x, (torch.float32, torch.float64)) and autocast_dtype(x) is None


def _fits(weights: Any, edge_index: Any) -> bool:
    return weights is None or (is_dense(weights, FLOATS) and weights.numel() == edge_index.size(1))


class _Projecting(Known):
    """A sum or mean commutes with the `Linear` after it. With that first, nothing more is kept for the backward."""

    def _projects_first(self: Any, linear: Any, x: Any, edge_index: Any) -> bool:
        """Whether it may, and would gather no more features so, forward and backward."""
        if not (isinstance(x, Tensor) and x.ndim == 2 and self._pays(edge_index, x.size(1), 0, syncs=False)):
            return False
        is_plain = type(linear) is nn.Linear and not is_hooked(linear) and multiplies_exactly(x)
        if not (is_plain and self._is_matrix(x) and aggregations.name_of(self.aggr_module) in ("sum", "mean")):
            return False
        after, before = linear.weight.shape
        if torch.is_grad_enabled() and linear.weight.requires_grad and not x.requires_grad:
            after *= 2
        return after <= before

    def _projected(self: Any, linear: Any, root: Any, x: Tensor, edge_index: Any, size: Any, weights: Any) -> Any:
        """The result, or `None` if the map has to come last after all.

        The weight's gradient multiplies every row of `x`, if only by 0, so a NaN in a node that is no source would
        spoil it. Such a NaN shows in any one column of the projection. Where that cannot be read, or where `x` may
        be edited before the backward, a copy with zeros in those rows is projected.
        """
        edges = self._edges(edge_index, size, x)
        is_trained = torch.is_grad_enabled() and linear.weight.requires_grad
        is_saved_by_pyg = type(root) is nn.Linear and root.weight.requires_grad
        is_masked = is_trained and not (is_saved_by_pyg and edge_values.is_readable(x))
        sources = x.masked_fill(edges.by_source.offsets.diff()[:, None] == 0, 0) if is_masked else x
        projected = functional.linear(sources, linear.weight)
        if is_trained and not is_masked and not math.isfinite(projected.detach()[:, :1].sum()):
            return None
        note(self, FUSED, "a `gather_reduce`, after its linear map")
        result = self._weighted(projected, weights, edges, is_private=True)
        result = result if linear.bias is None else result.add_(linear.bias)
        return result if root is None else result.add_(root(x))


class Sage(_Projecting):
    def forward(self: Any, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        if self._projects_first(self.lin_l, x, edge_index) and not self.project:
            result = self._projected(self.lin_l, self.lin_r if self.root_weight else None, x, edge_index, size, None)
            if result is not None:
                return functional.normalize(result, dim=-1) if self.normalize else result
        return super().forward(x, edge_index, size)


class Graph(_Projecting):
    def forward(self: Any, x: Any, edge_index: Any, edge_weight: Any = None, size: Any = None) -> Tensor:
        if self._projects_first(self.lin_rel, x, edge_index) and _fits(edge_weight, edge_index):
            weights = None if edge_weight is None else edge_weight.view(-1)
            if weights is not None and torch.is_grad_enabled() and not x.requires_grad:
                weights = weights.clone()  # PyG would not save them, so the caller may edit them.
            result = self._projected(self.lin_rel, self.lin_root, x, edge_index, size, weights)
            if result is not None:
                return result
        return super().forward(x, edge_index, edge_weight, size)


class Normalising(Known):
    """For the layers that begin with `gcn_norm`. Its self-loops and its norm are kept with the sort."""

    def forward(self: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Tensor:
        options = self.__dict__  # Each of these classes lacks some of the options.
        has_loops = options.get("add_self_loops", False)
        is_usual = options.get("normalize", True) and not options.get("cached") and self._is_matrix(x)
        is_usual = is_usual and not (self.training and options.get("dropout"))  # That of APPNP needs an `edge_index`.
        features = options.get("out_channels", x.size(1)) + 1 if is_usual else 0  # The norm is one more.
        spared = sizes.NORM + sizes.LOOPS * has_loops
        if not (is_usual and self._pays(edge_index, features, spared, has_loops) and _fits(edge_weight, edge_index)):
            return super().forward(x, edge_index, edge_weight)
        loops = x.size(0) if has_loops else None
        edges = self._edges(edge_index, None, x, loops)
        if edge_weight is None:
            norm = for_edges(edges, x.dtype, lambda: edge_values.unit_norm(edges, x.dtype))
        else:
            weights = edge_weight.reshape(-1)
            if loops is not None:
                fill_value = 2 if options.get("improved") else 1
                weights = edge_values.with_loop_weights(weights, plain(edge_index), loops, fill_value)
            norm = edge_values.weighted_norm(edges, weights)
        note(self, FUSED, "a `gather_reduce`, whose norm is kept with the sort")
        return super().forward(x, Prepared(edges), norm)

    def propagate(self: Any, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(edge_index, Prepared):
            return super().propagate(edge_index, *args, **kwargs)
        return self._weighted(kwargs["x"], kwargs["edge_weight"], edge_index.edges, isinstance(self, nn.GCNConv))
