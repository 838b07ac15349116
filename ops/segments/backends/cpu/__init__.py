"""The CPU back end: numba kernels with their candidate configs."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from ...._core.tuning import tuned
from ...._cpu import jit, memory, threads
from ...layout import Layout
from ...passes import Fold, Spread, Tensors, result_dtypes
from .. import offsets as bounds
from .. import tuning
from . import bounds as cpu_bounds
from . import formulas as cpu_formulas
from . import kernels as cpu_kernels
from . import rows as cpu_rows
from . import tiles as cpu_tiles
from .formulas import FORMULAS

_INT32, _INT64 = np.int32(0), np.int64(0)


def to_offsets(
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
    least_rows = rows if form == "lengths" and rows is not None and not unsafe else 0
    valid = cpu_bounds.KERNELS[form].keyed(given.dtype, given, result, batches, segments, least_rows, most_rows)
    return result if valid else None


@functools.lru_cache(maxsize=512)
def _plan(layout: Layout, dtype: torch.dtype) -> tuple[Any, ...]:
    """The packing, the sizes, what else tells the kernel's types, and the bytes to move."""
    offsets_stride, batches, rows, segments, features, _, _ = layout
    packing, is_short = cpu_rows.packing_for(features), rows < 2**31 - 64
    sizes = (offsets_stride, batches, rows, segments, features, dtype.itemsize, _INT32 if is_short else _INT64)
    return packing, sizes, (dtype, packing, is_short), batches * (rows + segments) * features * dtype.itemsize


def _run(
    kernel: jit.kernel, formulas: Hashable, first: torch.Tensor, layout: Layout, config: dict[str, int], *operands: Any
) -> None:
    packing, sizes, types, moved_bytes = _plan(layout, first.dtype)
    tiling = (config["tile_bytes"], config["group_rows"], config["lookahead_bytes"])
    kernel.keyed((formulas, types), threads.team(moved_bytes), packing, sizes, tiling, *operands)


def _fold(
    first: torch.Tensor,
    offsets: torch.Tensor,
    layout: Layout,
    formula: Fold,
    per_row: Tensors,
    per_segment: Tensors,
    initial: float,
    **config: int,
) -> Tensors:
    results = tuple([memory.empty(layout.segment_shape, dtype) for dtype in result_dtypes(formula, first.dtype)])
    operands = (FORMULAS[formula.name], per_row, per_segment, results, initial)
    _run(cpu_kernels.fold, formula, first, layout, config, offsets, operands)
    return results


def _spread(
    first: torch.Tensor,
    offsets: torch.Tensor,
    layout: Layout,
    formula: Spread,
    per_row: Tensors,
    per_segment: Tensors,
    **config: int,
) -> torch.Tensor:
    result = memory.empty(layout.row_shape, first.dtype)
    operands = (FORMULAS[formula.name], per_row, per_segment, result, formula.outside)
    _run(cpu_kernels.spread, formula, first, layout, config, offsets, operands)
    return result


def _fold_and_spread(
    first: torch.Tensor,
    offsets: torch.Tensor,
    layout: Layout,
    fold: Fold,
    spread: Spread,
    per_row: Tensors,
    per_segment: Tensors,
    initial: float,
    **config: int,
) -> torch.Tensor:
    folded = tuple([memory.empty(layout.segment_shape, dtype) for dtype in result_dtypes(fold, first.dtype)])
    result = memory.empty(layout.row_shape, first.dtype)
    operands = (
        (FORMULAS[fold.name], per_row[: fold.row_inputs], per_segment[: fold.segment_inputs], folded, initial),
        (FORMULAS[spread.name], per_row, per_segment + folded, result, spread.outside),
    )
    _run(cpu_kernels.fold_and_spread, (fold, spread), first, layout, config, offsets, *operands)
    return result


_tuned = functools.partial(tuned, "numba", (cpu_kernels, cpu_rows, cpu_tiles, cpu_formulas))

_TILES = (
    "tile_bytes group_rows lookahead_bytes",
    *((1 << 20, 8, 4096), (1 << 20, 4, 2048), (1 << 20, 16, 8192)),
    *((1 << 18, 8, 4096), (1 << 18, 2, 1024), (1 << 22, 4, 4096)),
)
fold = _tuned("segment_fold", _fold, tuning.bucket, *_TILES)
spread = _tuned("segment_spread", _spread, tuning.bucket, *_TILES)
fold_and_spread = _tuned("segment_fold_and_spread", _fold_and_spread, tuning.bucket, *_TILES)
