"""The Triton back end: the launchers with their candidate configs."""

import functools

import torch

from ..._core import gpu as _triton
from ..._core.tuning import tuned
from ..layout import Layout
from ..passes import TIES, Fold, Spread, Tensors, result_dtypes
from . import offsets as bounds
from . import tuning

_SOURCES = {
    name: _triton.load(f"segments.{name}")
    for name in (
        "fold",
        "stitch",
        "spread",
        "tiling",
        "bounds",
        "chunks",
        "tuples",
        "fold_formulas",
        "spread_formulas",
        "products",
    )
}
_Sizes = _SOURCES["tiling"].Sizes


def to_offsets(
    given: torch.Tensor, form: str, rows: int | None, segments: int | None, unsafe: bool
) -> torch.Tensor | None:
    return bounds.to_offsets(given, form, rows, segments, unsafe, check=not unsafe)


def _fold(
    first: torch.Tensor,
    offsets: torch.Tensor,
    layout: Layout,
    formula: Fold,
    per_row: Tensors,
    per_segment: Tensors,
    initial: float,
    **config: int,
) -> Tensors:
    results = tuple(
        [first.new_empty(layout.segment_shape, dtype=dtype) for dtype in result_dtypes(formula, first.dtype)]
    )
    inputs = (per_row[: formula.row_inputs], per_segment[: formula.segment_inputs])
    _SOURCES["fold"].fold(_Sizes(offsets, *layout[:5]), formula.name, *inputs, results, initial, **config)
    return results


def _spread(
    first: torch.Tensor,
    offsets: torch.Tensor,
    layout: Layout,
    formula: Spread,
    per_row: Tensors,
    per_segment: Tensors,
    **config: int,
) -> torch.Tensor:
    result = first.new_empty(layout.row_shape)
    _SOURCES["spread"].spread(
        _Sizes(offsets, *layout[:5]), formula.name, per_row, per_segment, result, formula.outside, **config
    )
    return result


def _fold_and_spread(
    first: torch.Tensor,
    offsets: torch.Tensor,
    layout: Layout,
    fold: Fold,
    spread: Spread,
    per_row: Tensors,
    per_segment: Tensors,
    initial: float,
    *,
    programs: int,
    unroll: int,
    **config: int,
) -> torch.Tensor:
    fold_config = {"programs": programs, "unroll": unroll, "num_warps": config["num_warps"]}
    if fold is TIES:  # The fold leaves a bit for each tie, so that the data is read only once.
        sizes, shares, result = _Sizes(offsets, *layout[:5]), torch.empty_like(per_segment[1]), torch.empty_like(first)
        chunk = _SOURCES["fold"].chunk_rows(layout.features, first.element_size(), unroll)
        marks = _SOURCES["fold"].empty_marks(sizes, chunk)
        _SOURCES["fold"].fold(sizes, "share_of_ties", per_row, per_segment, (shares,), 0.0, marks, **fold_config)
        _SOURCES["spread"].spread(sizes, "marked", (), (shares,), result, 0.0, marks, chunk, **config)
        return result
    folded = _fold(first, offsets, layout, fold, per_row, per_segment, initial, **fold_config)
    return _spread(first, offsets, layout, spread, per_row, per_segment + folded, **config)


_tuned = functools.partial(tuned, "triton", tuple(_SOURCES.values()))

_FOLDS = ((1024, 8, 4), (2048, 8, 4), (1024, 4, 8), (4096, 4, 4), (4096, 8, 2), (512, 8, 8))
_SPREADS = ((8, 4), (4, 4), (4, 8), (2, 4), (8, 2), (8, 8))
fold = _tuned("segment_fold", _fold, tuning.bucket, "programs unroll num_warps", *_FOLDS)
spread = _tuned("segment_spread", _spread, tuning.bucket, "vectors num_warps", *_SPREADS)
# The passes of a pair are tuned together, since only the second's result does not depend on the order of the work.
fold_and_spread = _tuned(
    "segment_fold_and_spread",
    _fold_and_spread,
    tuning.bucket,
    "programs unroll vectors num_warps",
    *(first[:2] + second for first, second in zip(_FOLDS, _SPREADS, strict=True)),
)
