"""The portable back end: both passes in plain torch, for any device and also for integer and complex data."""

import functools
import itertools
from typing import Any

from torch import Tensor

from autotune.gpus import on_host

from ...._core.dtypes import wide
from ...._core.steps import untracked
from ...layout import Bounds, Layout
from ...passes import Broadcast, Reduction, Tensors, Work
from .. import Launch, ToOffsets
from ..offsets import to_offsets
from .formulas import BROADCASTS, REDUCTIONS, along_edges
from .messages import load_edges
from .rows import Rows


def read_count(indices: Tensor, bounds: Bounds) -> None:
    """`to_offsets` counts the segments as it checks the indices."""


def bind_offsets(given: Tensor, bounds: Bounds, segments: int | None = None) -> ToOffsets:
    return functools.partial(to_offsets, bounds, on_host(given) or not bounds.unsafe)


def bind(layout: Layout, reduction: Reduction | None, broadcast: Broadcast | None) -> Launch:
    leading = layout.leading
    trailing = layout.trailing
    batches = layout.batches
    features = layout.features
    axis = len(leading)
    dtypes = reduction.dtypes(layout.dtype) if reduction else []
    widened = {layout.dtype: wide(layout.dtype)}

    def launch(
        offsets: Tensor, count: int, segments: int, per_row: Tensors, per_segment: Tensors, initial: Any, links: Tensors
    ) -> Tensors:
        order = links[0].clamp(0, (per_row[0].shape[axis] if per_row else count) - 1) if links else None
        rows = Rows(offsets, batches, count, order)
        matrices = []
        for position, tensor in enumerate((*per_row, *per_segment)):
            in_order = tensor if order is None or position >= len(per_row) else tensor.index_select(axis, order)
            matrices.append(in_order.view(-1, features).to(widened.get(tensor.dtype, tensor.dtype)))
        of_rows = matrices[: len(per_row)]
        of_segments = matrices[len(per_row) :]
        reduced = []
        if reduction:
            inputs = [*of_rows[: reduction.row_inputs], *of_segments[: reduction.segment_inputs]]
            if reduction.message:
                edge = load_edges(layout, reduction.message, links[1], links[2:])
                inputs = [*along_edges(reduction.name, rows, edge, initial, *inputs)]
            included = reduction.neutral if reduction.only_if_empty else initial
            reduced = list(REDUCTIONS[reduction.name](rows, included, *inputs))
            if reduction.only_if_empty:
                reduced[0] = reduced[0].masked_fill(rows.lengths == 0, initial)
        if not broadcast:
            shape = (*leading, segments, *trailing)
            return tuple(map(Tensor.view, map(Tensor.to, reduced, dtypes), itertools.repeat(shape)))
        result = BROADCASTS[broadcast.name](rows, *of_rows, *map(rows.expand, (*of_segments, *reduced)))
        result = result.masked_fill(rows.is_outside, broadcast.outside).to(layout.dtype)
        result = result.view(*leading, count, *trailing)
        return (result if order is None else result.index_select(axis, order.argsort()),)

    return untracked(launch)


def plan_fused(work: Work, keeps_offsets: bool) -> None:
    """Plain torch checks the bounds on their own."""
