"""The portable back end: both passes in plain torch, for any device and also for integer and complex data."""

import functools
from typing import Any

import torch

from autotune import Launcher
from autotune.gpus import on_host

from ...._core.dtypes import wide
from ...._core.plans import untracked
from ...layout import Layout
from ...passes import Broadcast, Reduction, Tensors, result_dtypes
from ..offsets import to_offsets
from .formulas import BROADCASTS, REDUCTIONS, weighed
from .rows import Rows


def bind_offsets(given: torch.Tensor, form: str, unsafe: bool) -> Launcher:
    return functools.partial(to_offsets, form, unsafe, on_host(given) or not unsafe)


def bind(kind: Layout, reduction: Reduction | None, broadcast: Broadcast | None) -> Launcher:
    def launch(
        offsets: torch.Tensor, count: int, per_row: Tensors, per_segment: Tensors, initial: Any, links: Tensors = ()
    ) -> Tensors:
        layout, axis = kind._replace(rows=count, segments=offsets.shape[-1] - 1), len(kind.leading)
        order = links[0].clamp(0, (per_row[0].shape[axis] if per_row else count) - 1) if links else None
        rows, reduced = Rows(offsets, layout, order), ()  # type: Rows, Tensors
        if order is not None:
            per_row = tuple(each.index_select(axis, order) for each in per_row)
        of_rows, of_segments = (
            [each.view(-1, kind.features).to(wide(each.dtype)) for each in side] for side in (per_row, per_segment)
        )
        if reduction:
            inputs = [*of_rows[: reduction.row_inputs], *of_segments[: reduction.segment_inputs]]
            if kind.heads:
                weights = links[2].view(count, kind.heads)[links[1].clamp(0, count - 1)]
                weights = weights.repeat_interleave(kind.features // kind.heads, 1)
                inputs = weighed(reduction.name, weights, *inputs)
            reduced = REDUCTIONS[reduction.name](
                rows, reduction.neutral if reduction.only_if_empty else initial, *inputs
            )
            if reduction.only_if_empty:
                reduced = (reduced[0].masked_fill(rows.lengths == 0, initial), *reduced[1:])
        if not broadcast:
            pairs = zip(reduced, result_dtypes(reduction, kind.dtype), strict=True)
            return tuple(result.to(dtype).view(layout.segment_shape) for result, dtype in pairs)
        result = BROADCASTS[broadcast.name](rows, *of_rows, *map(rows.expand, (*of_segments, *reduced)))
        result = result.masked_fill(rows.is_outside, broadcast.outside).to(kind.dtype).view(layout.row_shape)
        return (result if order is None else result.index_select(axis, order.argsort()),)

    return untracked(launch)
