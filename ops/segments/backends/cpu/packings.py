"""Which inner loops a width of rows gets."""

import math
from typing import Any

from .packed import packed
from .wide import wide

MOST_SHORT = 128  # Features whose states fit in registers.

_PACKED = {period: packed(period) for period in (1, 2, 3, 4, 8)}  # Rows of 5 to 7 are no quicker so.


def _unpacked(features: int) -> Any:
    """Longer vectors spend less on the loops around them, unless much of a row's last one overlaps."""
    if features < 16:
        return wide(16 if features > 8 else 8, 1, is_full=0)
    if features <= MOST_SHORT:
        vectors = -(-features // 16)
        return wide(64, 2) if vectors == 8 else wide(16, vectors)
    overlap = features // 8 if features % 32 else 0  # Only rows without any can have non-temporal stores.
    return wide(64 if -features % 64 <= overlap else 32)


def packing_for(features: int) -> Any:
    return _PACKED.get(features) or _unpacked(features)


def indexed_packing_for(features: int, heads: int) -> Any:
    """Rows that are found through an index are not neighbours, and a vector lies in one of the `heads`."""
    if heads > 1 or features in (1, 2, 4, 8):
        lanes = math.gcd(features // heads, 16)
        return wide(lanes, features // lanes) if features <= 8 * lanes else wide(lanes)
    return _unpacked(features)
