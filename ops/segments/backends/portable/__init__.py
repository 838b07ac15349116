"""The portable back end: both passes in plain torch, for any device and also for integer and complex data."""

import torch

from ...._core.dtypes import wide
from ...layout import Layout
from ...passes import Fold, Spread, Tensors, result_dtypes
from .. import offsets as bounds
from .formulas import FOLDS, SPREADS
from .rows import Rows


def to_offsets(
    given: torch.Tensor, form: str, rows: int | None, segments: int | None, unsafe: bool
) -> torch.Tensor | None:
    return bounds.to_offsets(given, form, rows, segments, unsafe, check=given.is_cpu or not unsafe)


def _matrices(tensors: Tensors, layout: Layout) -> list[torch.Tensor]:
    return [tensor.view(-1, layout.features).to(wide(tensor.dtype)) for tensor in tensors]


def _spread(
    first: torch.Tensor, layout: Layout, rows: Rows, formula: Spread, per_row: list, per_segment: list
) -> torch.Tensor:
    result = SPREADS[formula.name](rows, *per_row, *map(rows.expand, per_segment))
    return result.masked_fill(rows.is_outside, formula.outside).to(first.dtype).view(layout.row_shape)


def fold(
    first: torch.Tensor,
    offsets: torch.Tensor,
    layout: Layout,
    formula: Fold,
    per_row: Tensors,
    per_segment: Tensors,
    initial: complex,
) -> Tensors:
    results = FOLDS[formula.name](Rows(offsets, layout), initial, *_matrices(per_row + per_segment, layout))
    pairs = zip(results, result_dtypes(formula, first.dtype), strict=True)
    return tuple(result.to(dtype).view(layout.segment_shape) for result, dtype in pairs)


def spread(
    first: torch.Tensor, offsets: torch.Tensor, layout: Layout, formula: Spread, per_row: Tensors, per_segment: Tensors
) -> torch.Tensor:
    return _spread(
        first, layout, Rows(offsets, layout), formula, _matrices(per_row, layout), _matrices(per_segment, layout)
    )


def fold_and_spread(
    first: torch.Tensor,
    offsets: torch.Tensor,
    layout: Layout,
    fold: Fold,
    spread: Spread,
    per_row: Tensors,
    per_segment: Tensors,
    initial: complex,
) -> torch.Tensor:
    rows, of_rows, of_segments = Rows(offsets, layout), _matrices(per_row, layout), _matrices(per_segment, layout)
    folded = FOLDS[fold.name](rows, initial, *of_rows[: fold.row_inputs], *of_segments[: fold.segment_inputs])
    return _spread(first, layout, rows, spread, of_rows, [*of_segments, *folded])
