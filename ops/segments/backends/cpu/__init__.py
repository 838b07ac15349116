"""The CPU back end: kernels with their candidate configs. It always checks the values of a user's bounds."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autotune import Launcher

from ...._core.backends import tuned_by
from ...._core.dtypes import INDICES
from ...._core.steps import step
from ...._core.symbols import pinned
from ...._cpu import memory, threads
from ...layout import MOST_ROWS, MOST_SEGMENTS, TRUSTED, Bounds, Layout
from ...passes import Broadcast, Reduction, Tensors, Work
from .. import Launch, ToOffsets, tuning
from ..offsets import count_segments, fault
from . import bounds as conversions
from . import formulas, kernels, readers
from .rows import indexed_packing_for, packing_for

_LEAST_ROW_COST = 4  # A narrow row takes as long as so many more bytes.
_INDEXED_COST = 32  # The same through an index.
_INDEXED = (readers.Indexed(), readers.Weighted(), readers.Headed())
_LEAST_ENDS = {
    "lengths": 0,
    "offsets": conversions.AS_OFFSETS,
    "indices": conversions.AS_INDICES,
    "trusted": conversions.TRUSTED,
}
_C_TYPES: dict[torch.dtype, Any] = {torch.int32: ctypes.c_int32, torch.int64: ctypes.c_int64}


def _least_end(bounds: Bounds) -> tuple[int, int]:
    """The `least_end` of `bounds.py`: a constant, plus a multiple of the rows."""
    return _LEAST_ENDS[bounds.form], bounds.form == "lengths" and not bounds.unsafe


def _count_segments(bounds: Bounds, indices: Tensor, rows: int) -> int:
    """Of contiguous indices. A count that a bad index has blown up is refused before anything is allocated for it."""
    dtype = indices.dtype
    if indices.ndim == 1 and rows:  # A fifth of the time of `int(indices[-1])`.
        segments = _C_TYPES[dtype].from_address(indices.data_ptr() + (rows - 1) * dtype.itemsize).value + 1
    else:
        segments = count_segments(indices)
    if 0 < segments <= rows or not indices.numel():
        return segments
    batches = indices.numel() // rows
    if not (0 < segments <= MOST_SEGMENTS and conversions.are_sorted[dtype](indices, batches, rows, segments)):
        raise fault(bounds, indices, rows, None)
    return segments


def bind_offsets(given: Tensor, bounds: Bounds) -> ToOffsets:
    dtype = bounds.dtype
    batch = pinned(given.shape[:-1])
    batches = math.prod(batch)
    least_end, covered = _least_end(bounds)
    new_offsets = memory.allocator(batch, (), torch.int64)

    def convert(given: Tensor, rows: Any, segments: int | None) -> Tensor:
        count = _count_segments(bounds, given, rows) if segments is None else segments
        offsets = new_offsets(count + 1)
        limits = (least_end, MOST_ROWS) if rows is None else (least_end + covered * rows, rows)
        if not conversions.write_offsets[dtype](threads.team(16 * count), given, offsets, batches, count, *limits):
            raise fault(bounds, given, rows, segments)
        return offsets

    return convert


class Config(NamedTuple):
    tile_bytes: int = 1 << 21
    lookahead_bytes: int = 4096  # Between a prefetch and its use.
    stream_bytes: int = memory.STREAM_BYTES  # Results from this size on get non-temporal stores.
    byte_cost: int = 4  # In quarters of a plain copy's. The higher, the sooner another thread joins.


def _prepare(
    config: Config,
    layout: Layout,
    reduction: Any,
    broadcast: Any,
    bounds: Bounds = TRUSTED,
) -> Launch:
    """With `bounds`, the launcher takes those in place of trusted offsets."""
    _, dtype, leading, most_rows, _, trailing, shares_offsets, table_rows, heads = layout
    batches = layout.batches
    features = layout.features
    axis = len(leading)
    packing = packing_for(features) if table_rows is None else indexed_packing_for(features, heads)
    reader = readers.Direct() if table_rows is None else _INDEXED[min(heads, 2)]
    of_heads = (heads, torch.arange(features, device="cpu") // (features // heads)) if heads else ()
    index_type = (np.int32 if most_rows < 2**31 else np.int64)(0)
    key = repr((reduction, broadcast, dtype, *map(type, (packing, reader, index_type)), bounds.dtype))
    facts = (packing, batches, shares_offsets, features, dtype.itemsize, index_type, *_least_end(bounds), *config[:2])
    new_rows = memory.allocator(leading, trailing, dtype)
    allocators = [memory.allocator(leading, trailing, each) for each in reduction.dtypes(dtype)] if reduction else []
    reducing = reduction and formulas.named(reduction.name)
    broadcasting = broadcast and formulas.named(broadcast.name)
    neutral = reduction.neutral if reduction and reduction.only_if_empty else None
    outside = broadcast and broadcast.outside
    row_bytes = batches * features * dtype.itemsize
    row_cost = row_bytes * config.byte_cost // 4 + (_LEAST_ROW_COST if table_rows is None else _INDEXED_COST) * batches
    splits_lines = table_rows is not None and features * dtype.itemsize % 64
    streamed_rows = math.inf if features % packing.lanes or splits_lines else config.stream_bytes / row_bytes

    # What the buckets rule out, no call has to ask.
    may_use_threads = threads.team((most_rows + layout.segments) * row_cost) > threads.ALONE
    may_stream = layout.segments >= streamed_rows and table_rows is not None

    def reduce(
        given: Tensor, rows: int, segments: int, per_row: Tensors, per_segment: Tensors, initial: float, links: Tensors
    ) -> Tensors:
        team = threads.team((rows + segments) * row_cost) if may_use_threads else threads.ALONE
        call = (team, given, rows, segments, facts, reader, per_row[0].shape[axis] if links else rows, links + of_heads)
        results: Tensors = ()
        for allocate in allocators:
            results += (allocate(segments),)
        streams = may_stream and segments >= streamed_rows and memory.is_paged_in(results[0])
        included = initial if neutral is None else neutral
        if not kernels.reduce[key](call, (reducing, per_row, per_segment, results, included, initial, streams)):
            raise fault(bounds, given, rows, segments)
        return results

    def broadcast_alone(
        given: Tensor, rows: int, segments: int, per_row: Tensors, per_segment: Tensors, initial: float, links: Tensors
    ) -> Tensors:
        team = threads.team((rows + segments) * row_cost) if may_use_threads else threads.ALONE
        result = new_rows(rows)
        streams = rows >= streamed_rows and memory.is_paged_in(result)
        call = (team, given, rows, segments, facts, reader, rows, links)
        if not kernels.broadcast[key](call, (broadcasting, per_row, per_segment, result, outside, streams)):
            raise fault(bounds, given, rows, segments)
        return (result,)

    def reduce_and_broadcast(
        given: Tensor, rows: int, segments: int, per_row: Tensors, per_segment: Tensors, initial: float, links: Tensors
    ) -> Tensors:
        team = threads.team((rows + segments) * row_cost) if may_use_threads else threads.ALONE
        reduced: Tensors = ()
        for allocate in allocators:
            reduced += (allocate(segments),)
        result = new_rows(rows)
        streams = rows >= streamed_rows and memory.is_paged_in(result)
        inputs = (per_row[: reduction.row_inputs], per_segment[: reduction.segment_inputs])
        first = (reducing, *inputs, reduced, initial, initial, False)
        last = (broadcasting, per_row, per_segment + reduced, result, outside, streams)
        if not kernels.reduce_and_broadcast[key](
            (team, given, rows, segments, facts, reader, rows, links), first, last
        ):
            raise fault(bounds, given, rows, segments)
        return (result,)

    return reduce_and_broadcast if reduction and broadcast else reduce if reduction else broadcast_alone


def _for_any_bounds(layout: Layout, reduction: Any, broadcast: Any, bounds: Bounds = TRUSTED) -> list[Launcher]:
    """A workload line has trusted offsets, and stands for bounds of any form and dtype."""

    def convert(*_: Any) -> None:
        for dtype in INDICES:
            indices = torch.ones(1, dtype=dtype, device="cpu")
            bind_offsets(indices, Bounds("indices", dtype))(indices, 1, None)

    def from_int32(offsets: Tensor, *inputs: Any) -> None:
        _prepare(Config(), layout, reduction, broadcast, Bounds("offsets", torch.int32))(offsets.int(), *inputs)

    return [convert, from_int32] if layout.table_rows is None and bounds is TRUSTED else [convert]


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
    for name, candidates in zip(tuning.KERNEL_NAMES, (_REDUCTIONS, _BROADCASTS, _BROADCASTS), strict=True)
}


def bind(layout: Layout, reduction: Reduction | None, broadcast: Broadcast | None, bounds: Bounds = TRUSTED) -> Launch:
    kernel = _KERNELS[tuning.kernel_name(reduction, broadcast)]
    return kernel.bind(tuning.bucket(layout, reduction, broadcast), layout, reduction, broadcast, bounds)


def plan_fused(work: Work, keeps_offsets: bool) -> tuple[Tensors, None] | None:
    """A kernel makes the offsets itself, in scratch memory."""
    layout, bounds, given, _, reduction, broadcast, per_row, per_segment, initial = work
    if keeps_offsets:
        return None
    launch = tuning.for_buckets(lambda buckets: bind(buckets, reduction, broadcast, bounds), layout)
    segments = step(_count_segments, bounds, given, layout.rows) if layout.segments is None else layout.segments
    return step(launch, given, layout.rows, segments, per_row, per_segment, initial, ()), None
