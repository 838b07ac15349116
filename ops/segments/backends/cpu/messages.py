"""An edge's message and its derivative on SIMD vectors. The SpMM and the SDDMM share them, and so agree on each bit."""

from typing import Any, NamedTuple

from ...._cpu.jit import inline
from ...._cpu.simd import cast, rounded, where


class Edge(NamedTuple):
    """An edge's operands for one vector of features. Those that it lacks are `None`."""

    weight: Any  # A scalar or a vector.
    addend: Any
    vector: Any
    relu: bool  # A constant.
    negative_slope: float
    like: Any  # A pointer of the results' dtype.


@inline
def weighted(edge: Any, values: Any) -> Any:
    return values if edge.weight is None else values * edge.weight


@inline
def _shifted(edge: Any, values: Any) -> Any:
    return values if edge.addend is None else values + edge.addend


@inline
def message(edge: Any, values: Any) -> Any:
    values = _shifted(edge, weighted(edge, values))
    return where(values < 0, 0, values) if edge.relu else values


@inline
def rounded_message(edge: Any, values: Any) -> Any:
    """A message that is compared is rounded first, as the output that it may be."""
    is_exact = edge.weight is None and edge.addend is None
    return message(edge, values) if is_exact else rounded(message(edge, values), edge.like)


@inline
def where_active(edge: Any, values: Any, terms: Any) -> Any:
    """The terms of the features that the ReLU lets through. As in torch, NaN is one."""
    return where(_shifted(edge, weighted(edge, values)) <= 0, 0, terms) if edge.relu else terms


@inline
def score_terms(edge: Any, values: Any, others: Any) -> Any:
    """The weighted derivatives of `edge_score` by the sum inside its leaky ReLU, and by its vector."""
    sums = _shifted(edge, values + others)
    slopes = weighted(edge, where(sums > 0, 1, cast(edge.negative_slope, sums)))
    return slopes * edge.vector, slopes * sums
