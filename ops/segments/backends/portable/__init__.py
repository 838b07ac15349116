"""The portable back end: both passes in plain torch, for any device and also for integer and complex data."""

import functools
from typing import Any

import torch

from autotune import Launcher
from autotune.gpus import on_host

from ...._core.dtypes import wide
from ...._core.plans import untracked
from ...layout import Layout
from ...passes import Fold, Spread, Tensors, result_dtypes
from ..offsets import to_offsets
from .formulas import FOLDS, SPREADS, attains, weighed
from .rows import Rows


def bind_offsets(given: torch.Tensor, form: str, unsafe: bool) -> Launcher:
    return functools.partial(to_offsets, form, unsafe, on_host(given) or not unsafe)


def bind(kind: Layout, fold: Fold | None, spread: Spread | None) -> Launcher:
    def launch(
        offsets: torch.Tensor, count: int, per_row: Tensors, per_segment: Tensors, initial: Any, links: Tensors = ()
    ) -> Tensors:
        layout, axis = kind._replace(rows=count, segments=offsets.shape[-1] - 1), len(kind.leading)
        order = links[0].clamp(0, (per_row[0].shape[axis] if per_row else count) - 1) if links else None
        rows, folded = Rows(offsets, layout, order), ()  # type: Rows, Tensors
        if order is not None:
            per_row = tuple(each.index_select(axis, order) for each in per_row)
        of_rows, of_segments = (
            [each.view(-1, kind.features).to(wide(each.dtype)) for each in side] for side in (per_row, per_segment)
        )
        if fold:
            inputs = [*of_rows[: fold.row_inputs], *of_segments[: fold.segment_inputs]]
            if kind.heads:
                weights = links[2].view(count, kind.heads)[links[1].clamp(0, count - 1)]
                weights = weights.repeat_interleave(kind.features // kind.heads, 1)
                inputs = weighed(fold.name, weights, *inputs)
            folded = FOLDS[fold.name](rows, fold.neutral if fold.only_if_empty else initial, *inputs)
            if fold.only_if_empty:
                folded = (folded[0].masked_fill(rows.lengths == 0, initial), *folded[1:])
        if not spread:
            pairs = zip(folded, result_dtypes(fold, kind.dtype), strict=True)
            return tuple(result.to(dtype).view(layout.segment_shape) for result, dtype in pairs)
        result = SPREADS[spread.name](rows, *of_rows, *map(rows.expand, (*of_segments, *folded)))
        result = result.masked_fill(rows.is_outside, spread.outside).to(kind.dtype).view(layout.row_shape)
        return (result if order is None else result.index_select(axis, order.argsort()),)

    return untracked(launch)


def bind_dots(kind: Layout, is_chosen: bool) -> Launcher:
    def launch(offsets: torch.Tensor, sources: torch.Tensor, order: torch.Tensor, data: Tensors, shape: Any) -> Any:
        rows, order = Rows(offsets, kind._replace(rows=shape[0], segments=len(data[1]))), order.clamp(0, shape[0] - 1)
        values, *of_targets = (each.view(len(each), kind.heads, -1).to(wide(kind.dtype)) for each in data[:3])
        values = values[sources.clamp(0, len(values) - 1)]
        terms = values * rows.expand(of_targets[0])
        if is_chosen:
            (products,) = weighed("max", data[3].view(-1, kind.heads, 1)[order], values)
            terms = torch.where(attains(products, rows.expand(of_targets[1])), terms, 0)
        return terms.sum(-1).masked_fill(rows.is_outside, 0).to(kind.dtype)[order.argsort()].view(shape)

    return untracked(launch)
