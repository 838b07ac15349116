"""An edge's message and its derivative in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._core.dtypes import wide
from ...layout import Layout
from ...passes import Message, Tensors


class Edge(NamedTuple):
    """The operands of a `Message`, as wide matrices of `[edges, features]`."""

    weights: Tensor | None
    addend: Tensor | None
    vector: Tensor | None
    relu: bool
    dtype: torch.dtype  # Of the results.

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.weights is None else values * self.weights

    def shifted(self, values: Tensor) -> Tensor:
        return values if self.addend is None else values + self.addend

    def message(self, values: Tensor) -> Tensor:
        values = self.shifted(self.weighted(values))
        return values.relu() if self.relu else values

    def rounded_message(self, values: Tensor) -> Tensor:
        """A message that is compared is rounded first, as the output that it may be."""
        return self.message(values).to(self.dtype).to(values.dtype)

    def where_active(self, values: Tensor, terms: Tensor) -> Tensor:
        """The terms of the features that the ReLU lets through. As in torch, NaN is one."""
        return terms.masked_fill(self.shifted(self.weighted(values)) <= 0, 0) if self.relu else terms

    def score_terms(self, values: Tensor, others: Tensor, negative_slope: float) -> tuple[Tensor, Tensor]:
        """The weighted derivatives of `edge_score` by the sum inside its leaky ReLU, and by its vector."""
        assert self.vector is not None
        sums = self.shifted(values + others)
        slopes = self.weighted(torch.ones_like(sums).masked_fill(~(sums > 0), negative_slope))
        return slopes * self.vector, slopes * sums


def load_edges(layout: Layout, message: Message, order: Tensor, operands: Tensors) -> Edge:
    """From the weights, addend and vector that the message has, with the edges in `order`."""
    given = (operand.to(wide(layout.dtype)) for operand in operands)
    order = order.clamp(0, len(order) - 1)
    weights = None
    if message.weights:
        weights = next(given).view(-1, layout.heads)[order].repeat_interleave(layout.features // layout.heads, 1)
    addend = next(given).view(-1, layout.features)[order] if message.addend else None
    vector = next(given).flatten() if message.has_vector else None
    return Edge(weights, addend, vector, message.relu, layout.dtype)
