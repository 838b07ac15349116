"""The CPU back end: numba kernels with their candidate configs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import autotune

from .._cpu import memory, threads
from . import bounds, cpu_bounds, cpu_formulas, cpu_kernels, cpu_rows, cpu_tiles, tuning
from .cpu_formulas import FORMULAS
from .layout import Layout
from .passes import Fold, Spread, Tensors

_CANDIDATES = [
    {"tile_bytes": tile_kib << 10, "group_rows": group_rows, "lookahead_bytes": lookahead}
    for tile_kib, group_rows, lookahead in (
        (1024, 8, 4096),
        (1024, 4, 2048),
        (1024, 16, 8192),
        (256, 8, 4096),
        (256, 2, 1024),
        (4096, 4, 4096),
    )
]
_LEAST_TILES = 32  # Smaller inputs get smaller tiles, so that there are enough to share out.
_LEAST_TILE_BYTES = 32 << 10
_CHAIN_ROWS = 128  # Where one vector holds a row, groups only keep the chains of rounding errors short.
_INT32, _INT64 = np.int32(0), np.int64(0)


def offsets(
    given: torch.Tensor, form: str, rows: int | None, segments: int | None, unsafe: bool
) -> torch.Tensor | None:
    """As `bounds.to_offsets`, but the CPU always checks."""
    if segments is None:
        segments = bounds.count_segments(given)
        if segments > bounds.MOST_SEGMENTS:
            return None
    given, batches = given.contiguous(), math.prod(given.shape[:-1])
    result = memory.empty((*given.shape[:-1], segments + 1), torch.int64)
    most_rows = bounds.MOST_ROWS if rows is None else rows
    if form == "lengths":
        valid = cpu_bounds.from_lengths(given, result, batches, segments, 0 if unsafe else rows or 0, most_rows)
    elif form == "offsets":
        valid = cpu_bounds.from_offsets(given, result, batches, segments, most_rows)
    else:
        valid = cpu_bounds.from_indices(given, result, batches, segments, most_rows)
    return result if valid else None


def _plan(
    first: torch.Tensor, layout: Layout, tile_bytes: int, group_rows: int, lookahead_bytes: int
) -> tuple[Any, ...]:
    """The threads, the vector layout, and the fields of a `Grid`."""
    offsets, batches, rows, segments, features = layout[:5]
    packing, element_bytes, items = cpu_rows.packing_for(features), first.element_size(), batches * (rows + segments)
    item_bytes = element_bytes * min(features, cpu_tiles.PANEL)
    tile_items = max(min(tile_bytes // item_bytes, items // _LEAST_TILES), _LEAST_TILE_BYTES // item_bytes, 32)
    lookahead = lookahead_bytes // element_bytes
    if features <= packing.lanes:
        group_rows = _CHAIN_ROWS
    else:
        lookahead = max(lookahead, group_rows * features)
    index_type = _INT32 if rows < 2**31 - 64 else _INT64
    sizes = (
        offsets,
        layout.offsets_stride,
        batches,
        rows,
        segments,
        features,
        tile_items,
        group_rows,
        lookahead,
        index_type,
    )
    return threads.team(items * features * element_bytes), packing, sizes


def _fold(
    first: torch.Tensor,
    layout: Layout,
    formula: Fold,
    per_row: Tensors,
    per_segment: Tensors,
    initial: float,
    **config: int,
) -> Tensors:
    results = tuple([memory.empty(layout.segment_shape, dtype) for dtype in formula.dtypes(first.dtype)])
    cpu_kernels.fold(*_plan(first, layout, **config), (FORMULAS[formula.name], per_row, per_segment, results, initial))
    return results


def _spread(
    first: torch.Tensor, layout: Layout, formula: Spread, per_row: Tensors, per_segment: Tensors, **config: int
) -> torch.Tensor:
    result = memory.empty(layout.row_shape, first.dtype)
    operands = (FORMULAS[formula.name], per_row, per_segment, result, formula.outside)
    cpu_kernels.spread(*_plan(first, layout, **config), operands)
    return result


def _fold_and_spread(
    first: torch.Tensor,
    layout: Layout,
    fold: Fold,
    spread: Spread,
    per_row: Tensors,
    per_segment: Tensors,
    initial: float,
    **config: int,
) -> torch.Tensor:
    folded = tuple([memory.empty(layout.segment_shape, dtype) for dtype in fold.dtypes(first.dtype)])
    result = memory.empty(layout.row_shape, first.dtype)
    cpu_kernels.fold_and_spread(
        *_plan(first, layout, **config),
        (FORMULAS[fold.name], per_row[: fold.row_inputs], per_segment[: fold.segment_inputs], folded, initial),
        (FORMULAS[spread.name], per_row, per_segment + folded, result, spread.outside),
    )
    return result


_tuned: Callable[..., autotune.Kernel[Any]] = functools.partial(
    autotune.Kernel,
    compiler="numba",
    candidates=_CANDIDATES,
    bucket=tuning.bucket,
    sources=(cpu_kernels, cpu_rows, cpu_tiles, cpu_formulas),
)
fold = _tuned("segment_fold.numba", _fold)
spread = _tuned("segment_spread.numba", _spread)
fold_and_spread = _tuned("segment_fold_and_spread.numba", _fold_and_spread)
