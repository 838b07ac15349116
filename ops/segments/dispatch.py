"""Sends a pass to its back end. Empty calls end here, and so does all that the kernels would have to know of dtypes."""

from types import ModuleType
from typing import Any

import torch

import autotune

from .._core.backends import Backends
from .._core.dtypes import FLOATS
from .backends import portable
from .layout import Layout
from .passes import COPY, MEAN, SHARE, SUM, Fold, Spread, Tensors, result_dtypes

backends = Backends(__package__)


def _backend(first: torch.Tensor) -> ModuleType:
    backend = backends(first)
    return backend if first.dtype in FLOATS else portable


def record(op: str, first: torch.Tensor, layout: Layout, **fields: Any) -> None:
    """Adds the call to the workload file. Call it if `autotune.is_recording()`."""
    rows, segments, features, batch = layout.rows, layout.segments, layout.features, layout.batches
    dtype = first.dtype
    if dtype.is_complex and fields.get("reduce") != "prod":
        dtype, features = dtype.to_real(), 2 * features
    if dtype in FLOATS and rows and segments and features and batch:
        autotune.record(op, dtype=dtype, rows=rows, segments=segments, features=features, batch=batch, **fields)


def _as_real(layout: Layout) -> Layout:
    """Complex numbers as twice as many real features."""
    row_shape, segment_shape = (*layout.row_shape, 2), (*layout.segment_shape, 2)
    return layout._replace(features=2 * layout.features, row_shape=row_shape, segment_shape=segment_shape)


def _initial(formula: Fold, given: Any, dtype: torch.dtype) -> Any:
    value = formula.neutral if given is None else given
    if dtype.is_floating_point:
        return float(value)
    if dtype.is_complex:
        return value
    return int(min(max(value, torch.iinfo(dtype).min), torch.iinfo(dtype).max))


def fold(
    offsets: torch.Tensor, layout: Layout, formula: Fold, data: torch.Tensor, initial: complex | None = None
) -> Tensors:
    if not (layout.batches and layout.segments and layout.features):
        return tuple(data.new_empty(layout.segment_shape, dtype=dtype) for dtype in result_dtypes(formula, data.dtype))
    data = data.contiguous()
    if data.dtype.is_complex and initial is None and formula in (SUM, MEAN):
        return (torch.view_as_complex(fold(offsets, _as_real(layout), formula, torch.view_as_real(data))[0]),)
    return _backend(data).fold(
        data, offsets.contiguous(), layout, formula, (data,), (), _initial(formula, initial, data.dtype)
    )


def spread(
    offsets: torch.Tensor,
    layout: Layout,
    formula: Spread,
    per_row: Tensors,
    per_segment: Tensors,
    after: Fold | None = None,
    initial: complex | None = None,
) -> torch.Tensor:
    """Runs a spread on contiguous tensors, `after` a fold if one is given."""
    first = (per_row or per_segment)[0]
    if not (layout.batches and layout.rows and layout.segments and layout.features):
        return first.new_full(layout.row_shape, formula.outside)
    if after is not None:
        initial = _initial(after, initial, first.dtype)
        return _backend(first).fold_and_spread(
            first, offsets.contiguous(), layout, after, formula, per_row, per_segment, initial
        )
    if first.dtype.is_complex and formula in (COPY, SHARE):
        return torch.view_as_complex(spread(offsets, _as_real(layout), formula, (), (torch.view_as_real(first),)))
    return _backend(first).spread(first, offsets.contiguous(), layout, formula, per_row, per_segment)
