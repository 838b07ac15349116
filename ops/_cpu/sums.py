"""Summation whose error does not grow with the number of terms."""

from typing import Any

from . import simd
from .jit import inline


@inline
def compensated_add(total: Any, excess: Any, term: Any) -> Any:
    """Kahan's step on vectors. `excess` is what rounding has added to `total`, or 0 once that is not finite."""
    term = term - excess
    result = total + term
    excess = result - total - term
    return result, simd.where(excess - excess == 0, excess, 0)
