"""The portable back end: both passes in plain torch, for any device and also for integer and complex data."""

import functools
from typing import Any

import torch

from autotune import Launcher

from ...._core.dtypes import wide
from ...._core.plans import untracked
from ...layout import Layout
from ...passes import Fold, Spread, Tensors, result_dtypes
from ..offsets import to_offsets
from .formulas import FOLDS, SPREADS
from .rows import Rows


def bind_offsets(given: torch.Tensor, form: str, unsafe: bool) -> Launcher:
    return functools.partial(to_offsets, form, unsafe, given.is_cpu or not unsafe)


def bind(kind: Layout, fold: Fold | None, spread: Spread | None) -> Launcher:
    def launch(offsets: torch.Tensor, count: int, per_row: Tensors, per_segment: Tensors, initial: Any) -> Tensors:
        layout = kind._replace(rows=count, segments=offsets.shape[-1] - 1)
        rows = Rows(offsets, layout)
        folded: Tensors = ()
        of_rows, of_segments = (
            [each.view(-1, kind.features).to(wide(each.dtype)) for each in side] for side in (per_row, per_segment)
        )
        if fold:
            folded = FOLDS[fold.name](rows, initial, *of_rows[: fold.row_inputs], *of_segments[: fold.segment_inputs])
        if not spread:
            pairs = zip(folded, result_dtypes(fold, kind.dtype), strict=True)
            return tuple(result.to(dtype).view(layout.segment_shape) for result, dtype in pairs)
        result = SPREADS[spread.name](rows, *of_rows, *map(rows.expand, (*of_segments, *folded)))
        return (result.masked_fill(rows.is_outside, spread.outside).to(kind.dtype).view(layout.row_shape),)

    return untracked(launch)
