"""The Triton back end: the launchers with their candidate configs."""

import functools
import math
import operator
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune import Launcher, gpus

from ..._core import checks
from ..._core.backends import tuned_by
from ..._core.gpu import segments as kernels
from ..._core.steps import Run, after, in_order, inlined, step
from ..._core.symbols import pinned
from .. import passes
from ..layout import MOST_ROWS, Bounds, Layout
from ..passes import Broadcast, Message, Reduction, Tensors, Work
from . import Launch, ToOffsets, tuning
from .offsets import fault, to_offsets

_UNCHECKED = -1  # As a `least_end`.

_thread = threading.local()


def _cleared_error_flag(like: Tensor) -> Tensor:
    """Where a kernel notes a fault of the bounds. It is pinned host memory, which takes no launch to clear or read."""
    gpu = gpus.gpu_of(like.device)
    if gpu and gpu.is_capturing():
        return like.new_zeros(1, dtype=torch.int64)
    error_flags = vars(_thread).setdefault("error_flags", {})
    if type(gpu) not in error_flags:
        tensor = gpu.pinned_zero() if gpu else like.new_zeros(1, dtype=torch.int64)
        error_flags[type(gpu)] = tensor, tensor.numpy()
    tensor, array = error_flags[type(gpu)]
    array[0] = 0
    return tensor


def _raise_if_flagged(error_flag: Tensor, bounds: Bounds, given: Tensor, rows: int | None) -> None:
    gpu = gpus.gpu_of(given.device)
    if gpu and gpu.is_capturing():
        checks.passes(error_flag == 0, f"fanout-ops: invalid segment {bounds.form}")
        return
    if gpu:
        gpu.synchronize()
    if error_flag.item():
        raise fault(bounds, given, rows, None)


def read_count(indices: Tensor, bounds: Bounds) -> None:
    """One sync both counts the segments and checks the indices, in `to_offsets`."""


def bind_offsets(given: Tensor, bounds: Bounds, segments: int | None = None) -> ToOffsets:
    """One launch, where there are few segments."""
    is_summed = bounds.form == "lengths"
    if bounds.form == "indices" or not 0 < given.shape[-1] - (not is_summed) <= kernels.validation.MOST_SEGMENTS:
        return functools.partial(to_offsets, bounds, not bounds.unsafe)
    start = kernels.validation.from_lengths if is_summed else kernels.validation.from_offsets
    batch = pinned(given.shape[:-1])
    batches = math.prod(batch)

    def convert(given: Tensor, rows: int | None, segments: Any) -> Tensor:
        offsets = given.new_empty((*batch, segments + 1), dtype=torch.int64)
        limit = MOST_ROWS if rows is None else rows
        if bounds.unsafe:
            start(batches, given, offsets, offsets, segments, limit, _UNCHECKED)
            return offsets
        error_flag = _cleared_error_flag(given)
        start(batches, given, offsets, error_flag, segments, limit, (rows or 0) * is_summed)
        _raise_if_flagged(error_flag, bounds, given, rows)
        return offsets

    return convert


class PairConfig(NamedTuple):
    """The passes of a pair are tuned together, as only the second's result does not depend on the order of the work."""

    programs: int
    unroll: int
    vectors: int
    num_warps: int


def kernel_sizes(layout: Layout, message: Message | None = None) -> Any:
    sizes = (layout.batches, layout.rows, layout.segments, layout.features, layout.table_rows, layout.heads)
    parts = message and kernels.tiling.Message(message.addend is not None, message.relu, message.has_vector)
    return kernels.tiling.Sizes(layout.dtype, *sizes, parts)


def _prepare(config: Any, layout: Layout, reduction: Reduction | None, broadcast: Broadcast | None) -> Launcher:
    """A `Launch` that may also take the `(error_flag, least_end, unwritten)` of `validation.py`."""
    _, dtype, leading, _, _, trailing, shares_offsets, *_ = layout
    batches = layout.batches
    sizes = kernel_sizes(layout, reduction.message if reduction else None)
    chunk: Any = None
    if reduction is passes.TIES:  # It leaves a bit for each tie, so the data is read only once.
        reduction = Reduction("grad_per_tie", segment_inputs=2)
        broadcast = Broadcast("marked")
        chunk = kernels.reduce.chunk_rows(sizes, config.unroll)
    if reduction:
        neutral = reduction.neutral if reduction.only_if_empty else None
        dtypes = reduction.dtypes(dtype)
        start_reduction = kernels.reduce.prepare(config, sizes, reduction.name, neutral, dtypes != [dtype])
    if broadcast:
        start_broadcast = kernels.broadcast.prepare(config, sizes, broadcast.name, broadcast.outside, chunk)

    def new_marks(like: Tensor, rows: int, segments: int) -> Tensor:
        shape = (batches * rows // chunk + batches * segments, sizes.features)
        return like.new_empty(shape, dtype=torch.uint8 if chunk <= 8 else torch.int16)

    def launch(
        run: Run,
        offsets: Tensor,
        rows: int,
        segments: int,
        per_row: Tensors,
        per_segment: Tensors,
        initial: float,
        links: Tensors,
        validation: tuple[Tensor, int, int] | None = None,
    ) -> Tensors:
        bounds = (offsets, 0 if shares_offsets else run(operator.add, segments, 1), batches, rows, segments)
        marks = run(new_marks, offsets, rows, segments) if chunk else None
        results: Tensors = ()
        if reduction:
            for each in dtypes:
                results += (run(Tensor.new_empty, offsets, (*leading, segments, *trailing), dtype=each),)
            inputs = (per_row[: reduction.row_inputs], per_segment[: reduction.segment_inputs])
            reading = (links, run(Tensor.size, per_row[0], len(leading)) if links else rows)
            validation = validation or (offsets, _UNCHECKED, 0)
            write = run(start_reduction, bounds, *inputs, results, initial, reading, marks, validation)
            if not broadcast:
                return after(run, write, results)
            results = tuple(map(functools.partial(after, run, write), results))
        inputs = ((), results) if chunk else (per_row, per_segment + results)
        result = run(Tensor.new_empty, offsets, (*leading, rows, *trailing), dtype=dtype)
        return after(run, run(start_broadcast, bounds, *inputs, result, links, marks), (result,))

    return inlined(launch)


_REDUCTIONS = (
    kernels.reduce.Config(programs=1024, unroll=8, num_warps=4),
    kernels.reduce.Config(programs=2048, unroll=8, num_warps=4),
    kernels.reduce.Config(programs=1024, unroll=4, num_warps=8),
    kernels.reduce.Config(programs=4096, unroll=4, num_warps=4),
    kernels.reduce.Config(programs=4096, unroll=8, num_warps=2),
    kernels.reduce.Config(programs=512, unroll=8, num_warps=8),
)
_BROADCASTS = [
    kernels.broadcast.Config(vectors, reduction.num_warps)
    for vectors, reduction in zip((8, 4, 4, 2, 8, 8), _REDUCTIONS, strict=True)
]
_PAIRS = [PairConfig(*reduction[:2], *broadcast) for reduction, broadcast in zip(_REDUCTIONS, _BROADCASTS, strict=True)]
_KERNELS = {
    name: tuned_by("triton", kernels)(name, _prepare, candidates)
    for name, candidates in zip(tuning.KERNEL_NAMES, (_REDUCTIONS, _BROADCASTS, _PAIRS), strict=True)
}


def bind(layout: Layout, reduction: Reduction | None, broadcast: Broadcast | None) -> Launch:
    kernel = _KERNELS[tuning.kernel_name(reduction, broadcast)]
    return kernel.bind(tuning.bucket(layout, reduction, broadcast), layout, reduction, broadcast)


def _ends_of(lengths: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Offsets without their leading zeros."""
    offsets = lengths.new_empty(shape, dtype=torch.int64)
    torch.cumsum(lengths, -1, dtype=torch.int64, out=offsets[..., 1:])
    return offsets


def _as_int64(offsets: Tensor, copy: bool) -> Tensor:
    return offsets.to(torch.int64, copy=copy)


def plan_fused(work: Work, keeps_offsets: bool) -> tuple[Tensors, Tensor] | None:
    """A reduction checks the offsets and writes their leading zeros, so the host waits only once all work is queued."""
    layout, bounds, given, _, reduction, broadcast, *inputs = work
    if reduction is None or bounds.form == "indices":
        return None
    buckets = layout.in_buckets()
    if _KERNELS[tuning.kernel_name(reduction, broadcast)].will_tune(tuning.bucket(buckets, reduction, broadcast)):
        return None  # It must not do so on bad bounds.
    is_summed = bounds.form == "lengths"
    if is_summed:
        batch = () if layout.shares_offsets else buckets.leading
        offsets = step(_ends_of, given, (*batch, layout.segments + 1))
    else:
        offsets = step(_as_int64, given, keeps_offsets)
    error_flag = offsets if bounds.unsafe else step(_cleared_error_flag, given)
    least_end = _UNCHECKED if bounds.unsafe else layout.rows if is_summed else 0
    launch: Launcher = bind(buckets, reduction, broadcast)
    results = step(launch, offsets, layout.rows, layout.segments, *inputs, (), (error_flag, least_end, int(is_summed)))
    if not bounds.unsafe:
        results = in_order(results, step(_raise_if_flagged, error_flag, bounds, given, layout.rows), results)
    return results, offsets
