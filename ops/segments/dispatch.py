"""Binds the passes to a back end. Empty calls end here, and so does all that kernels would have to know of dtypes."""

import math
from typing import Any

import torch
from torch import Tensor

from autotune import Launcher, size_bucket

from .._core.backends import backend, load
from .._core.dtypes import FLOATS, INEXACT
from .._core.plans import untracked
from .layout import Layout
from .passes import COPY, MEAN, SHARE, SUM, Fold, Spread, Tensors, result_dtypes


def bind(layout: Layout, fold: Fold | None, spread: Spread | None = None, has_initial: bool = False) -> Launcher:
    """The launcher of `passes.py`, for any dtype and size."""
    device, dtype, leading, rows, segments, trailing, _ = layout
    if not (layout.batches and segments and layout.features and (rows or not spread)):
        return _without_work(layout, fold, spread)
    if dtype.is_complex and not has_initial and (fold or spread) in (SUM, MEAN, COPY, SHARE):
        launch = bind(layout._replace(dtype=dtype.to_real(), trailing=(*trailing, 2)), fold, spread)

        def as_real(offsets: Tensor, rows: int, per_row: Tensors, per_segment: Tensors, initial: Any) -> Tensors:
            inputs = (tuple(map(torch.view_as_real, tensors)) for tensors in (per_row, per_segment))
            return tuple(map(torch.view_as_complex, launch(offsets, rows, *inputs, initial)))

        return untracked(as_real)
    chosen = backend(__package__, device)
    most = Layout(device, dtype, leading, size_bucket(rows), size_bucket(segments), trailing, layout.shares_offsets)
    return (chosen if dtype in FLOATS else load(__package__, "portable")).bind(most, fold, spread)


def _without_work(layout: Layout, fold: Fold | None, spread: Spread | None) -> Launcher:
    def launch(offsets: Tensor, rows: int, *inputs: Any) -> Tensors:
        own = layout._replace(rows=rows, segments=offsets.shape[-1] - 1)
        if spread:
            return (offsets.new_full(own.row_shape, spread.outside, dtype=own.dtype),)
        return tuple(offsets.new_empty(own.segment_shape, dtype=dtype) for dtype in result_dtypes(fold, own.dtype))

    return launch


def check_initial(op: str, value: Any, dtype: torch.dtype) -> None:
    if isinstance(value, complex):
        fits = dtype.is_complex
    elif dtype in INEXACT:
        fits = not math.isfinite(value) or abs(value) <= torch.finfo(dtype).max
    else:
        fits = torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)
    if not fits:
        raise RuntimeError(f"{op}: initial must be a value that the data's {dtype} can hold, got {value}")


def start(op: str, fold: Fold, initial: Any, dtype: torch.dtype) -> Any:
    """The checked `initial`, or else the fold's neutral one, as the kernels for `dtype` take it."""
    if initial is None:
        initial = fold.neutral
    else:
        check_initial(op, initial, dtype)
    if dtype.is_floating_point:
        return float(initial)
    return initial if dtype.is_complex else int(min(max(initial, torch.iinfo(dtype).min), torch.iinfo(dtype).max))
