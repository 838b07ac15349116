"""The Triton back end: the launchers with their candidate configs."""

import functools

import torch

from .. import _triton
from .._tuning import tuned
from . import bounds, tuning
from .layout import Layout
from .passes import Fold, Spread, Tensors, result_dtypes

_SOURCES = {
    name: _triton.load(f"segments.{name}")
    for name in ("fold", "spread", "tiling", "bounds", "tuples", "fold_formulas", "spread_formulas", "products")
}
_Sizes = _SOURCES["tiling"].Sizes


def to_offsets(
    given: torch.Tensor, form: str, rows: int | None, segments: int | None, unsafe: bool
) -> torch.Tensor | None:
    """As `bounds.to_offsets`. The check syncs, so it is left out where the caller or a graph capture forbids that."""
    check = not (unsafe or (given.is_cuda and torch.cuda.is_current_stream_capturing()))
    return bounds.to_offsets(given, form, rows, segments, unsafe, check)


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
    folded = _fold(first, offsets, layout, fold, per_row, per_segment, initial, **fold_config)
    return _spread(first, offsets, layout, spread, per_row, per_segment + folded, **config)


_tuned = functools.partial(tuned, "triton", tuple(_SOURCES.values()))

_FOLDS = ((2048, 4, 4), (1024, 8, 4), (1024, 4, 8), (4096, 2, 4), (4096, 4, 2), (512, 8, 8))
_SPREADS = ((2, 8, 4), (4, 4, 4), (2, 8, 8), (2, 2, 4), (4, 16, 2), (1, 16, 8))
fold = _tuned("segment_fold", _fold, tuning.bucket, "programs unroll num_warps", *_FOLDS)
spread = _tuned("segment_spread", _spread, tuning.bucket, "vectors rounds num_warps", *_SPREADS)
# The passes of a pair are tuned together, since only the second's result does not depend on the order of the work.
fold_and_spread = _tuned(
    "segment_fold_and_spread",
    _fold_and_spread,
    tuning.bucket,
    "programs unroll vectors rounds num_warps",
    *(first[:2] + second for first, second in zip(_FOLDS, _SPREADS, strict=True)),
)
