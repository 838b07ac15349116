"""What the choice of a config depends on, for the Triton and the numba kernels alike."""

import functools
from typing import Any

import torch

from autotune import size_bucket

from ..._core.tuning import Bucket
from ..layout import Layout
from ..passes import Fold, Spread


def bucket(
    first: torch.Tensor, offsets: torch.Tensor, layout: Layout, formula: Fold | Spread, then: Any, *_: Any
) -> Bucket:
    return _bucket(f"{formula.name}+{then.name}" if type(then) is Spread else formula.name, first.dtype, layout)


@functools.lru_cache(maxsize=512)
def _bucket(formula: str, dtype: torch.dtype, layout: Layout) -> Bucket:
    """Lengths enter only through their mean, which needs no sync, in steps of four."""
    length = size_bucket(layout.rows // layout.segments)
    return {
        "formula": formula,
        "dtype": dtype,
        "rows": size_bucket(layout.batches * layout.rows),
        "mean_length": length << (1 - length.bit_length() % 2),
        "features": layout.features if layout.features < 16 else size_bucket(layout.features),
    }
