"""Turns the passes of a call into steps. Empty calls end here, and complex ones become real."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotune import size_bucket

from .._core.dtypes import FLOATS
from .._core.steps import step, untracked
from .._core.symbols import StandIn
from .backends import Launch, backend
from .backends.offsets import last_end
from .layout import TRUSTED, Bounds, Layout
from .passes import COPY, MEAN, MEAN_GRAD, SUM, Broadcast, Reduction, Tensors, Work

_LINEAR = (SUM, MEAN, COPY, MEAN_GRAD)


def plan_offsets(given: Tensor, bounds: Bounds, rows: int | None, segments: int | None) -> Tensor:
    """The step that checks a user's bounds, and gives them as new int64 offsets."""
    return step(backend(given.device).bind_offsets(given, bounds, segments), given.contiguous(), rows, segments)


def plan(work: Work, keeps_offsets: bool = False) -> tuple[Tensors, Tensor]:
    """The step of the last pass's results, and with `keeps_offsets` that of the int64 offsets.

    The work's tensors are stand-ins, or steps that give contiguous tensors.
    """
    layout, bounds, given, _, reduction, broadcast, *_ = work
    if layout.segments is None and isinstance(given, StandIn):
        layout = layout._replace(segments=backend(layout.device).read_count(given, bounds))
    has_initial = work.initial is not None
    links, per_row, per_segment = (
        tuple(map(_contiguous, tensors)) for tensors in (work.links, work.per_row, work.per_segment)
    )
    initial = _initial_for_kernel(work.initial if has_initial or not reduction else reduction.neutral, layout.dtype)
    if bounds is not TRUSTED and layout.dtype in FLOATS and layout.rows and _has_work(layout, broadcast):
        prepared = Work(layout, bounds, _contiguous(given), links, reduction, broadcast, per_row, per_segment, initial)
        fused = backend(layout.device).plan_fused(prepared, keeps_offsets)
        if fused is not None:
            return fused
    offsets = _contiguous(given) if bounds is TRUSTED else plan_offsets(given, bounds, layout.rows, layout.segments)
    rows = step(last_end, offsets) if layout.rows is None else layout.rows
    segments = step(_count_segments, offsets) if layout.segments is None else layout.segments
    launch = _for_buckets(functools.partial(_bind, reduction, broadcast, has_initial), layout)
    return step(launch, offsets, rows, segments, per_row, per_segment, initial, links), offsets


def _for_buckets(bind: Callable[[Layout], Launch], layout: Layout) -> Launch:
    """`bind` for the buckets of the layout. Where values decide a size, each launch finds that one's bucket."""
    buckets = layout.in_buckets()
    if buckets.rows is not None and buckets.segments is not None:
        return bind(buckets)
    bound = functools.cache(lambda rows, segments: bind(buckets._replace(rows=rows, segments=segments)))

    def launch(offsets: Any, rows: int, segments: int, *inputs: Any) -> Tensors:
        return bound(size_bucket(rows), size_bucket(segments))(offsets, rows, segments, *inputs)

    return launch


def _contiguous(tensor: Any) -> Tensor:
    return tensor.contiguous() if hasattr(tensor, "contiguous") else tensor


def _count_segments(offsets: Tensor) -> int:
    return offsets.shape[-1] - 1


def _initial_for_kernel(initial: Any, dtype: torch.dtype) -> Any:
    if initial is None:
        return 0.0
    if dtype.is_floating_point:
        return initial if type(initial) is float else step(float, initial)
    return initial if dtype.is_complex else int(min(max(initial, torch.iinfo(dtype).min), torch.iinfo(dtype).max))


def _has_work(layout: Layout, broadcast: Broadcast | None) -> bool:
    return bool(layout.batches and layout.segments != 0 and layout.features and (layout.rows or not broadcast))


def _bind(reduction: Reduction | None, broadcast: Broadcast | None, has_initial: bool, layout: Layout) -> Launch:
    if not _has_work(layout, broadcast):
        return functools.partial(_without_work, layout, reduction, broadcast)
    if not (layout.dtype.is_complex and not has_initial and (reduction or broadcast) in _LINEAR):
        return backend(layout.device, layout.dtype).bind(layout, reduction, broadcast)
    real = layout._replace(dtype=layout.dtype.to_real(), trailing=(*layout.trailing, 2))
    launch = backend(real.device).bind(real, reduction, broadcast)

    def as_real(
        offsets: Tensor, rows: int, segments: int, per_row: Tensors, per_segment: Tensors, initial: Any, links: Tensors
    ) -> Tensors:
        per_row = tuple(map(torch.view_as_real, per_row))
        per_segment = tuple(map(torch.view_as_real, per_segment))
        return tuple(map(torch.view_as_complex, launch(offsets, rows, segments, per_row, per_segment, initial, links)))

    return untracked(as_real)


def _without_work(
    layout: Layout, reduction: Any, broadcast: Broadcast | None, offsets: Tensor, rows: int, segments: int, *_: Any
) -> Tensors:
    layout = layout._replace(rows=rows, segments=segments)
    if broadcast:
        return (offsets.new_full(layout.row_shape, broadcast.outside, dtype=layout.dtype),)
    return tuple([offsets.new_empty(layout.segment_shape, dtype=dtype) for dtype in reduction.dtypes(layout.dtype)])
