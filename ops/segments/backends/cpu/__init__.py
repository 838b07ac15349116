"""The CPU back end: kernels with their candidate configs."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autotune import Launcher

from ...._core.backends import tuned_by
from ...._core.dtypes import INDICES
from ...._cpu import memory, threads
from ... import passes
from ...layout import Layout
from ...passes import Broadcast, Reduction, Tensors
from ..offsets import MOST_ROWS, MOST_SEGMENTS, count_segments
from . import bounds, formulas, kernels, readers
from .rows import indexed_packing_for, packing_for

Given = tuple[str | None, bool, torch.dtype]  # The form of the bounds, `unsafe`, and their dtype.

_LEAST_ROW_COST = 4  # A narrow row takes as long as so many more bytes.
_INDEXED_COST = 32  # The same through an index.
_INDEXED = (readers.Indexed(), readers.Weighted(), readers.Headed())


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
    config: Config, layout: Layout, reduction: Any, broadcast: Any, given: Given = (None, True, torch.int64)
) -> Launcher:
    _, dtype, leading, most_rows, _, trailing, shares_offsets, table_rows, heads = layout
    batches, features, dtypes = layout.batches, layout.features, passes.result_dtypes(reduction, dtype)
    packing = packing_for(features) if table_rows is None else indexed_packing_for(features, heads)
    reader = readers.Direct() if table_rows is None else _INDEXED[min(heads, 2)]
    of_heads = (heads, torch.arange(features, device="cpu") // (features // heads)) if heads else ()
    index_type, axis = (np.int32 if most_rows < 2**31 else np.int64)(0), len(leading)
    kernel = (
        kernels.reduce_and_broadcast if reduction and broadcast else kernels.reduce if reduction else kernels.broadcast
    )
    key, spare = (
        repr((reduction, broadcast, dtype, *map(type, (packing, reader, index_type)), given[2])),
        given[0] != "lengths",
    )
    facts: Any = (packing, batches, shares_offsets, features, dtype.itemsize, index_type, *_least_end(*given[:2]))
    facts += (config.tile_bytes, config.lookahead_bytes)
    new_rows, *allocators = (memory.allocator(leading, trailing, each) for each in (dtype, *dtypes))
    reducing, broadcasting = (each and formulas.named(each.name) for each in (reduction, broadcast))
    row_bytes = batches * features * dtype.itemsize
    row_cost = row_bytes * config.byte_cost // 4 + (_LEAST_ROW_COST if table_rows is None else _INDEXED_COST) * batches
    splits_lines = table_rows is not None and features * dtype.itemsize % 64
    streamed_rows = math.inf if features % packing.lanes or splits_lines else config.stream_bytes / row_bytes

    def launch(
        offsets: Tensor, rows: int, per_row: Tensors, per_segment: Tensors, initial: float, links: Tensors = ()
    ) -> Tensors:
        segments, results = offsets.shape[-1] - spare, ()  # type: int, Tensors
        table = per_row[0].shape[axis] if links and per_row else rows
        team = threads.team((rows + segments) * row_cost)
        call = (team, offsets, rows, segments, facts, reader, table, links + of_heads)
        if reduction:
            for allocate in allocators:
                results += (allocate(segments),)
            joined = reduction.neutral if reduction.only_if_empty else initial
            streams = bool(links) and not broadcast and segments >= streamed_rows and memory.is_paged_in(results[0])
            inputs = (per_row[: reduction.row_inputs], per_segment[: reduction.segment_inputs])
            first = (reducing, *inputs, results, joined, initial, streams)
            if not broadcast:
                return results if kernel[key](call, first) else ()
        result = new_rows(rows)
        streams = rows >= streamed_rows and memory.is_paged_in(result)
        last = (broadcasting, per_row, per_segment + results, result, broadcast.outside, streams)
        return (result,) if (kernel[key](call, first, last) if reduction else kernel[key](call, last)) else ()

    return launch


def _for_any_bounds(layout: Layout, reduction: Any, broadcast: Any, *_: Given) -> list[Launcher]:
    """A workload line has int64 offsets, and stands for bounds of any form and dtype."""

    def convert(*_: Any) -> None:
        for dtype, form in itertools.product(INDICES, ("lengths", "indices")):
            given = torch.zeros(1, dtype=dtype, device="cpu")
            bind_offsets(given, form, True)(given, 1, 2)

    def from_int32(offsets: Tensor, *args: Any) -> None:
        _prepare(Config(), layout, reduction, broadcast, ("offsets", True, torch.int32))(offsets.int(), *args)

    return [convert, from_int32] if layout.table_rows is None else [convert]


# On long rows, a Zen 4 does better without a lookahead, and an Ice Lake worse.
_REDUCTIONS = (
    Config(),
    Config(byte_cost=1),
    Config(byte_cost=16),
    Config(tile_bytes=1 << 18),
    Config(lookahead_bytes=0),
)
_BROADCASTS = (*_REDUCTIONS, Config(stream_bytes=0), Config(stream_bytes=1 << 62))
_KERNELS = {
    name: tuned_by("llvmlite", kernels)(name, _prepare, candidates, variants=_for_any_bounds)
    for name, candidates in zip(passes.KERNEL_NAMES, (_REDUCTIONS, _BROADCASTS, _BROADCASTS), strict=True)
}


def bind(layout: Layout, reduction: Reduction | None, broadcast: Broadcast | None, *given: Given) -> Launcher:
    """With `given`, the launcher takes the caller's own bounds, checks them, and gives no results if they are bad."""
    kernel = _KERNELS[passes.kernel_name(reduction, broadcast)]
    return kernel.bind(passes.bucket(layout, reduction, broadcast), layout, reduction, broadcast, *given)
