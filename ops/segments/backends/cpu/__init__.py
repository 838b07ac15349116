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


def bind_offsets(given: Tensor, form: str, unsafe: bool) -> Launcher:
    """As `offsets.to_offsets`, but the CPU always checks."""
    kernel, dtype, batch = bounds.KERNELS[form], given.dtype, tuple(given.shape[:-1])
    batches, spare, must_cover = math.prod(batch), int(form == "offsets"), form == "lengths" and not unsafe
    new_offsets = memory.allocator(batch, (), torch.int64)

    def convert(given: Tensor, rows: int | None, segments: Any) -> Tensor | None:
        if form != "indices":
            segments = given.shape[-1] - spare
        elif segments is None and (segments := count_segments(given)) > MOST_SEGMENTS:
            return None
        result = new_offsets(segments + 1)
        least_end, most = (0, MOST_ROWS) if rows is None else (rows * must_cover, rows)
        return result if kernel[dtype](given, result, batches, segments, least_end, most) else None

    return convert


class Config(NamedTuple):
    tile_bytes: int = 1 << 20
    group_rows: int = 8
    lookahead_bytes: int = 4096


def _prepare(config: Config, layout: Layout, fold: Fold | None, spread: Spread | None) -> Launcher:
    _, dtype, leading, most_rows, _, trailing, shares_offsets = layout
    batches, features, dtypes = layout.batches, layout.features, passes.result_dtypes(fold, dtype)
    packing, tiling, index_type = packing_for(features), tuple(config), (np.int32 if most_rows < 2**31 else np.int64)(0)
    kernel = kernels.fold_and_spread if fold and spread else kernels.fold if fold else kernels.spread
    key = repr((fold, spread, dtype, type(packing), type(index_type)))
    itemsize, row_bytes = dtype.itemsize, batches * features * dtype.itemsize
    new_rows, *allocators = (memory.allocator(leading, trailing, each) for each in (dtype, *dtypes))
    folding, spreading = (each and formulas.named(each.name) for each in (fold, spread))

    def launch(offsets: Tensor, rows: int, per_row: Tensors, per_segment: Tensors, initial: float) -> Tensors:
        segments = offsets.shape[-1] - 1
        sizes = (0 if shares_offsets else segments + 1, batches, rows, segments, features, itemsize, index_type)
        team = threads.team((rows + segments) * row_bytes)
        if fold:
            results: Tensors = ()
            for allocate in allocators:
                results += (allocate(segments),)
            first = (folding, per_row[: fold.row_inputs], per_segment[: fold.segment_inputs], results, initial)
            if not spread:
                kernel[key](team, packing, sizes, tiling, offsets, first)
                return results
            per_segment += results
        last = (spreading, per_row, per_segment, result := new_rows(rows), spread and spread.outside)
        kernel[key](team, packing, sizes, tiling, offsets, *((first, last) if fold else (last,)))
        return (result,)

    return launch


_CANDIDATES = (
    Config(),
    Config(group_rows=4, lookahead_bytes=2048),
    Config(group_rows=16, lookahead_bytes=8192),
    Config(tile_bytes=1 << 18),
    Config(tile_bytes=1 << 18, group_rows=2, lookahead_bytes=1024),
    Config(tile_bytes=1 << 22, group_rows=4),
)
_KERNELS = {name: tuned_by("numba", kernels)(name, _prepare, _CANDIDATES) for name in passes.KERNEL_NAMES}


def bind(layout: Layout, fold: Fold | None, spread: Spread | None) -> Launcher:
    return _KERNELS[passes.kernel_name(fold, spread)].bind(passes.bucket(layout, fold, spread), layout, fold, spread)
