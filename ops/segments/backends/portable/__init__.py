"""The portable back end: both passes in plain torch, for any device and also for integer and complex data."""

import functools
from typing import Any

from torch import Tensor

from autotune.gpus import on_host

from ...._core.dtypes import wide
from ...._core.steps import untracked
from ...layout import Bounds, Layout
from ...passes import Broadcast, Reduction, Tensors, Work
from .. import Launch, ToOffsets
from ..offsets import to_offsets
from .formulas import BROADCASTS, REDUCTIONS, weighed
from .rows import Rows


def bind_offsets(given: Tensor, bounds: Bounds) -> ToOffsets:
    return functools.partial(to_offsets, bounds, on_host(given) or not bounds.unsafe)


def bind(layout: Layout, reduction: Reduction | None, broadcast: Broadcast | None) -> Launch:
    leading = layout.leading
    trailing = layout.trailing
    features = layout.features
    axis = len(leading)
    dtypes = reduction.dtypes(layout.dtype) if reduction else []
    as_matrix = functools.partial(_as_matrix, features)

    def reduce(reduction: Reduction, rows: Rows, inputs: list[Tensor], initial: Any, links: Tensors) -> Tensors:
        if layout.heads:
            count = len(links[1])
            weights = links[2].view(count, layout.heads)[links[1].clamp(0, count - 1)]
            inputs = weighed(reduction.name, weights.repeat_interleave(features // layout.heads, 1), *inputs)
        if not reduction.only_if_empty:
            return REDUCTIONS[reduction.name](rows, initial, *inputs)
        first, *others = REDUCTIONS[reduction.name](rows, reduction.neutral, *inputs)
        return first.masked_fill(rows.lengths == 0, initial), *others

    def launch(
        offsets: Tensor, count: int, segments: int, per_row: Tensors, per_segment: Tensors, initial: Any, links: Tensors
    ) -> Tensors:
        order = links[0].clamp(0, (per_row[0].shape[axis] if per_row else count) - 1) if links else None
        rows = Rows(offsets, layout._replace(rows=count, segments=segments), order)
        if order is not None:
            per_row = tuple([each.index_select(axis, order) for each in per_row])
        of_rows = list(map(as_matrix, per_row))
        of_segments = list(map(as_matrix, per_segment))
        reduced: Tensors = ()
        if reduction:
            inputs = [*of_rows[: reduction.row_inputs], *of_segments[: reduction.segment_inputs]]
            reduced = reduce(reduction, rows, inputs, initial, links)
        if not broadcast:
            shape = (*leading, segments, *trailing)
            return tuple([result.to(dtype).view(shape) for result, dtype in zip(reduced, dtypes, strict=True)])
        result = BROADCASTS[broadcast.name](rows, *of_rows, *map(rows.expand, (*of_segments, *reduced)))
        result = (
            result.masked_fill(rows.is_outside, broadcast.outside).to(layout.dtype).view(*leading, count, *trailing)
        )
        return (result if order is None else result.index_select(axis, order.argsort()),)

    return untracked(launch)


def _as_matrix(features: int, tensor: Tensor) -> Tensor:
    return tensor.view(-1, features).to(wide(tensor.dtype))


def plan_fused(work: Work, keeps_offsets: bool) -> None:
    """Plain torch checks the bounds on their own."""
