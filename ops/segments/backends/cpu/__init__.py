"""The CPU back end: numba kernels with their candidate configs."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autotune import Launcher

from ...._core.backends import tuned_by
from ...._cpu import memory, threads
from ... import passes
from ...layout import Layout
from ...passes import Fold, Spread, Tensors
from ..offsets import MOST_ROWS, MOST_SEGMENTS, count_segments
from . import bounds, formulas, kernels
from .rows import packing_for

Given = tuple[str | None, bool, torch.dtype]  # The form of the bounds, `unsafe`, and their dtype.

_LEAST_ROW_COST = 4  # A narrow row takes as long as so many more bytes.


def _least_end(form: str | None, unsafe: bool) -> tuple[int, int]:
    """The `least_end` of `bounds.py`: a constant, plus a multiple of the rows."""
    return {None: bounds.CHECKED, "offsets": bounds.AS_OFFSETS}.get(form, 0), form == "lengths" and not unsafe


def bind_offsets(given: Tensor, form: str, unsafe: bool) -> Launcher:
    """As `offsets.to_offsets`, but the CPU always checks."""
    kernel, dtype = bounds.from_indices if form == "indices" else bounds.from_runs, given.dtype
    batches, (least_end, covered) = math.prod(batch := tuple(given.shape[:-1])), _least_end(form, unsafe)
    new_offsets = memory.allocator(batch, (), torch.int64)

    def convert(given: Tensor, rows: int | None, segments: Any) -> Tensor | None:
        if form != "indices":
            segments = given.shape[-1] - (form == "offsets")
        elif segments is None and (segments := count_segments(given)) > MOST_SEGMENTS:
            return None
        elif segments > given.shape[-1] and not bounds.are_sorted[dtype](given, batches, given.shape[-1], segments):
            return None  # Before a result is made that a bad index may have blown up.
        result, most = new_offsets(segments + 1), MOST_ROWS if rows is None else rows
        least, team = least_end + covered * (rows or 0), threads.team(16 * segments)
        return result if kernel[dtype](team, given, result, batches, segments, least, most) else None

    return convert


class Config(NamedTuple):
    tile_bytes: int = 1 << 21
    lookahead_bytes: int = 4096  # Between a prefetch and its use.
    stream_bytes: int = memory.STREAM_BYTES  # Results from this size on are written past the caches.
    byte_cost: int = 4  # In quarters of a plain copy's. The higher, the sooner another thread joins.


def _prepare(
    config: Config, layout: Layout, fold: Any, spread: Any, given: Given = (None, True, torch.int64)
) -> Launcher:
    _, dtype, leading, most_rows, _, trailing, shares_offsets = layout
    batches, features, dtypes = layout.batches, layout.features, passes.result_dtypes(fold, dtype)
    packing, index_type = packing_for(features), (np.int32 if most_rows < 2**31 else np.int64)(0)
    kernel = kernels.fold_and_spread if fold and spread else kernels.fold if fold else kernels.spread
    key, spare = repr((fold, spread, dtype, type(packing), type(index_type), given[2])), given[0] != "lengths"
    facts: Any = (packing, batches, shares_offsets, features, dtype.itemsize, index_type, *_least_end(*given[:2]))
    facts += (config.tile_bytes, config.lookahead_bytes)
    new_rows, *allocators = (memory.allocator(leading, trailing, each) for each in (dtype, *dtypes))
    folding, spreading = (each and formulas.named(each.name) for each in (fold, spread))
    row_bytes = batches * features * dtype.itemsize
    row_cost = row_bytes * config.byte_cost // 4 + _LEAST_ROW_COST * batches
    streamed_rows = math.inf if features % packing.lanes else config.stream_bytes / row_bytes

    def launch(offsets: Tensor, rows: int, per_row: Tensors, per_segment: Tensors, initial: float) -> Tensors:
        segments, results = offsets.shape[-1] - spare, ()  # type: int, Tensors
        call = (threads.team((rows + segments) * row_cost), offsets, rows, segments, facts)
        if fold:
            for allocate in allocators:
                results += (allocate(segments),)
            first = (folding, per_row[: fold.row_inputs], per_segment[: fold.segment_inputs], results, initial)
            if not spread:
                return results if kernel[key](call, first) else ()
        result = new_rows(rows)
        streams = rows >= streamed_rows and memory.is_paged_in(result)
        last = (spreading, per_row, per_segment + results, result, spread.outside, streams)
        return (result,) if (kernel[key](call, first, last) if fold else kernel[key](call, last)) else ()

    return launch


_FOLDS = (Config(), Config(byte_cost=1), Config(byte_cost=16), Config(tile_bytes=1 << 18))
_SPREADS = (*_FOLDS, Config(lookahead_bytes=0), Config(stream_bytes=0), Config(stream_bytes=1 << 62))
_KERNELS = {
    name: tuned_by("numba", kernels)(name, _prepare, candidates)
    for name, candidates in zip(passes.KERNEL_NAMES, (_FOLDS, _SPREADS, _SPREADS), strict=True)
}


def bind(layout: Layout, fold: Fold | None, spread: Spread | None, *given: Given) -> Launcher:
    """With `given`, the launcher takes the caller's own bounds, checks them, and gives no results if they are bad."""
    kernel = _KERNELS[passes.kernel_name(fold, spread)]
    return kernel.bind(passes.bucket(layout, fold, spread), layout, fold, spread, *given)
