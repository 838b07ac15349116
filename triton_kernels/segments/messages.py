"""An edge's message and its derivative. The SpMM and the SDDMM share them, and so agree on each bit.

An operand that the edge lacks is `None`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..numerics import narrow, widen


@triton.jit
def weighted(values: tensor, weight: tensor) -> tensor:
    if weight is not None:
        values *= weight
    return values


@triton.jit
def _affine(values: tensor, weight: tensor, addend: tensor) -> tensor:
    """The `fma` is explicit, as the compiler might fuse the two steps in one kernel and not in another."""
    if addend is None:
        values = weighted(values, weight)
    elif weight is None:
        values += addend
    else:
        values = tl.fma(values, weight.to(values.dtype), addend.to(values.dtype))
    return values


@triton.jit
def message(values: tensor, weight: tensor, addend: tensor, RELU: constexpr) -> tensor:
    values = _affine(values, weight, addend)
    if RELU:
        values = tl.maximum(values, 0.0, propagate_nan=tl.PropagateNan.ALL)
    return values


@triton.jit
def rounded_message(values: tensor, weight: tensor, addend: tensor, RELU: constexpr, DTYPE: constexpr) -> tensor:
    """A message that is compared is rounded first, as the output that it may be."""
    values = message(values, weight, addend, RELU)
    if weight is not None or addend is not None:
        values = widen(narrow(values, DTYPE))
    return values


@triton.jit
def where_active(values: tensor, weight: tensor, addend: tensor, RELU: constexpr, terms: tensor) -> tensor:
    """The terms of the features that the ReLU lets through. As in torch, NaN is one."""
    if RELU:
        terms = tl.where(_affine(values, weight, addend) <= 0, 0, terms)
    return terms


@triton.jit
def score_terms(
    values: tensor, others: tensor, weight: tensor, addend: tensor, vector: tensor, negative_slope: tensor
) -> tl.tuple:
    """The weighted derivatives of `edge_score` by the sum inside its leaky ReLU, and by its vector."""
    sums = _affine(values + others, None, addend)
    slopes = weighted(tl.where(sums > 0, 1, negative_slope), weight)
    return slopes * vector, slopes * sums
