"""The CPU back end: kernels with their candidate configs. It always checks the values of a user's bounds."""

import ctypes
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autotune import Launcher, size_bucket

from ...._core.backends import tuned_by
from ...._core.dtypes import INDICES
from ...._core.steps import Run, Step, checked, inlined, step
from ...._core.symbols import pinned, read
from ...._cpu import memory, threads
from ...._cpu.compiler import target
from ...._torch_private.tensors import contiguous_strides
from ...layout import MOST_ROWS, MOST_SEGMENTS, TRUSTED, Bounds, Layout
from ...passes import Broadcast, Reduction, Tensors, Work
from .. import Launch, ToOffsets, tuning
from ..offsets import count_segments, fault
from . import bounds as conversions
from . import formulas, kernels, readers
from .packings import MOST_SHORT, indexed_packing_for, packing_for

_LEAST_ROW_COST = 4  # A narrow row takes as long as so many more bytes.
_SEGMENT_COST = 16  # Bytes that the prefix sum moves.
_INDEXED_COST = 32  # The same through an index.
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


def _allocation(
    leading: tuple[int, ...], trailing: tuple[int, ...], dtype: torch.dtype, most: int
) -> Callable[..., Any]:
    """`allocate(run, size)` for the shapes `(*leading, size, *trailing)`, where `size` is at most `most`."""
    new = memory.allocation_for(math.prod((*leading, most, *trailing)) * dtype.itemsize)
    if leading:
        return lambda run, size: run(memory.empty, (*leading, size, *trailing), dtype)
    strides = contiguous_strides((1, *trailing))
    return lambda run, size: run(new, (size, *trailing), strides, dtype)


def read_count(indices: Tensor, bounds: Bounds) -> int | None:
    return read(_count_segments, bounds, indices, indices.shape[-1]) if indices.is_contiguous() else None


def bind_offsets(given: Tensor, bounds: Bounds, segments: int | None = None) -> ToOffsets:
    batch = pinned(given.shape[:-1])
    batches = math.prod(batch)
    least_end, covered = _least_end(bounds)
    most = MOST_SEGMENTS if segments is None else size_bucket(segments)
    allocate = _allocation(batch, (), torch.int64, most + 1)
    may_use_threads = threads.team(_SEGMENT_COST * most) > threads.ALONE

    def convert(run: Run, given: Tensor, rows: Any, segments: int | None) -> Tensor:
        count = run(_count_segments, bounds, given, rows) if segments is None else segments
        offsets = allocate(run, run(operator.add, count, 1) if segments is None else segments + 1)
        team = run(_team, count, 0, _SEGMENT_COST) if may_use_threads else threads.ALONE
        limits = (least_end, MOST_ROWS) if rows is None else (least_end + rows if covered else least_end, rows)
        is_valid = conversions.write_offsets.launch(run, bounds.dtype, team, given, offsets, batches, count, *limits)
        return run(checked, is_valid, offsets, fault, bounds, given, rows, segments)

    return inlined(convert)


def _team(rows: int, segments: int, cost: int) -> int:
    return threads.team((rows + segments) * cost)


def _streams(size: int, least: float, result: Tensor) -> bool:
    return size >= least and memory.is_paged_in(result)


def _size(run: Run, tensor: Any, dim: int) -> int:
    return run(Tensor.size, tensor, dim) if isinstance(tensor, Step) else tensor.shape[dim]


class Config(NamedTuple):
    tile_bytes: int = 1 << 21
    lookahead_bytes: int = 4096  # Between a prefetch and its use.
    stream_bytes: int = memory.STREAM_BYTES  # Results from this size on get non-temporal stores.
    byte_cost: int = 4  # In quarters of a plain copy's. The higher, the sooner another thread joins.
    interleave_bytes: int = 1 << 62  # A segment from this size on is read in several streams at once.


def _prepare(
    config: Config,
    layout: Layout,
    reduction: Any,
    broadcast: Any,
    bounds: Bounds = TRUSTED,
) -> Launch:
    """With `bounds`, the launcher takes those in place of trusted offsets."""
    _, dtype, leading, most_rows, most_segments, trailing, shares_offsets, table_rows, heads = layout
    batches = layout.batches
    features = layout.features
    axis = len(leading)
    message = reduction and reduction.message
    reader = readers.reader_for(layout, message)
    heads = 1 if layout.has_feature_heads else max(heads, 1)
    packing = packing_for(features) if table_rows is None else indexed_packing_for(features, heads)
    of_heads = (heads, torch.arange(features, device="cpu") // (features // heads)) if message else ()
    lookahead_bytes = config.lookahead_bytes // (1 + message.streams(layout) if message else 1)
    index_type = (np.int32 if most_rows < 2**31 else np.int64)(0)
    key = repr((reduction, broadcast, dtype, *map(type, (packing, reader, index_type)), bounds.dtype))
    facts: tuple[Any, ...] = (
        packing,
        batches,
        shares_offsets,
        features,
        dtype.itemsize,
        index_type,
        *_least_end(bounds),
    )
    facts += (config.tile_bytes, lookahead_bytes, config.interleave_bytes)
    row_bytes = batches * features * dtype.itemsize
    row_cost = row_bytes * config.byte_cost // 4 + (_LEAST_ROW_COST if table_rows is None else _INDEXED_COST) * batches
    may_use_threads = _team(most_rows, most_segments, row_cost) > threads.ALONE
    splits_lines = table_rows is not None and features * dtype.itemsize % 64
    streamed = math.inf if features % packing.lanes or splits_lines else config.stream_bytes / row_bytes
    kernel = kernels.broadcast
    if reduction:
        kernel = kernels.reduce_and_broadcast if broadcast else kernels.reduce
        reducing = formulas.named(reduction.name)
        allocations = [_allocation(leading, trailing, each, most_segments) for each in reduction.dtypes(dtype)]
        may_stream_segments = most_segments >= streamed and table_rows is not None and not broadcast
    if broadcast:
        broadcasting = formulas.named(broadcast.name)
        allocate_rows = _allocation(leading, trailing, dtype, most_rows)

    def launch(
        run: Run,
        given: Tensor,
        rows: int,
        segments: int,
        per_row: Tensors,
        per_segment: Tensors,
        initial: float,
        links: Tensors,
    ) -> Tensors:
        team = run(_team, rows, segments, row_cost) if may_use_threads else threads.ALONE
        table = _size(run, per_row[0], axis) if links and not broadcast else rows
        operands: list[Any] = [(team, given, rows, segments, facts, reader, table, links + of_heads)]
        results: Tensors = ()
        if reduction:
            for allocate in allocations:
                results += (allocate(run, segments),)
            inputs = (per_row[: reduction.row_inputs], per_segment[: reduction.segment_inputs])
            included = reduction.neutral if reduction.only_if_empty else initial
            streams = may_stream_segments and run(_streams, segments, streamed, results[0])
            operands.append((reducing, *inputs, results, included, initial, streams))
        if broadcast:
            result = allocate_rows(run, rows)
            streams = most_rows >= streamed and run(_streams, rows, streamed, result)
            operands.append((broadcasting, per_row, per_segment + results, result, broadcast.outside, streams))
            results = (result,)
        return run(checked, kernel.launch(run, key, *operands), results, fault, bounds, given, rows, segments)

    return inlined(launch)


def _for_any_bounds(layout: Layout, reduction: Any, broadcast: Any, bounds: Bounds = TRUSTED) -> list[Launcher]:
    """A workload line has trusted offsets, and stands for bounds of any form and dtype."""

    def convert(*_: Any) -> None:
        for dtype in INDICES:
            indices = torch.ones(1, dtype=dtype, device="cpu")
            bind_offsets(indices, Bounds("indices", dtype))(indices, 1, None)

    def from_int32(offsets: Tensor, *inputs: Any) -> None:
        _prepare(Config(), layout, reduction, broadcast, Bounds("offsets", torch.int32))(offsets.int(), *inputs)

    return [convert, from_int32] if layout.table_rows is None and bounds is TRUSTED else [convert]


_NEAR = Config(lookahead_bytes=512)
_INTERLEAVED = _NEAR._replace(interleave_bytes=64 << 10)  # Streams of under 16 KiB are slower than one.
_INTERLEAVED_UNAIDED = _INTERLEAVED._replace(lookahead_bytes=0)
_STREAMED_SOONER = Config(stream_bytes=12 << 20)  # Below that, the op that reads the result loses what we gain.
_SUMS = ("sum", "mean", "mean_from_initial")
_MEMORY_BOUND = (*_SUMS, "max", "min", "ties+extremum_grad")


def _default(bucket: Mapping[str, Any]) -> Config:
    """Where wide rows are only read in order, a far prefetch slows a Zen's own prefetcher. An Ice Lake needs it.

    Interleaving has been measured on a Zen 3 alone. Elsewhere, tuning finds out whether it pays.
    """
    if bucket["formula"] not in _MEMORY_BOUND or "heads" in bucket or bucket["features"] < 16:
        return Config()
    if target.current.cpu == "znver3":
        runs_ahead = bucket["formula"] in _SUMS and bucket["features"] > MOST_SHORT  # Few instructions for each line.
        return _INTERLEAVED_UNAIDED if runs_ahead else _INTERLEAVED
    is_widened = str(bucket["dtype"]).endswith("float16")  # That is more work for each line.
    return _NEAR if target.current.cpu == "znver4" and not is_widened else Config()


def _broadcast_default(bucket: Mapping[str, Any]) -> Config:
    """Rows that are written through an index miss the caches sooner. That too has been measured on a Zen 3 alone."""
    return _STREAMED_SOONER if "heads" in bucket and target.current.cpu == "znver3" else _default(bucket)


_EITHER = (Config(), _NEAR, Config(byte_cost=1), Config(byte_cost=16))
_READS = (_INTERLEAVED, _INTERLEAVED_UNAIDED, Config(interleave_bytes=64 << 10), Config(tile_bytes=1 << 18))
_WRITES = (Config(lookahead_bytes=0), Config(stream_bytes=0), _STREAMED_SOONER, Config(stream_bytes=1 << 62))
_CANDIDATES = (_EITHER + _READS, _EITHER + _WRITES, _EITHER + _READS + _WRITES)
_DEFAULTS = (_default, _broadcast_default, _default)  # A softmax through an index loses by it on some runs.
_KERNELS = {
    name: tuned_by("llvmlite", kernels)(name, _prepare, candidates, default=default, variants=_for_any_bounds)
    for name, candidates, default in zip(tuning.KERNEL_NAMES, _CANDIDATES, _DEFAULTS, strict=True)
}


def bind(layout: Layout, reduction: Reduction | None, broadcast: Broadcast | None, bounds: Bounds = TRUSTED) -> Launch:
    kernel = _KERNELS[tuning.kernel_name(reduction, broadcast)]
    return kernel.bind(tuning.bucket(layout, reduction, broadcast), layout, reduction, broadcast, bounds)


def plan_fused(work: Work, keeps_offsets: bool) -> tuple[Tensors, None] | None:
    """A kernel makes the offsets itself, in scratch memory."""
    layout, bounds, given, _, reduction, broadcast, per_row, per_segment, initial = work
    if keeps_offsets or layout.segments is None:
        return None
    launch = bind(layout.in_buckets(), reduction, broadcast, bounds)
    return step(launch, given, layout.rows, layout.segments, per_row, per_segment, initial, ()), None
