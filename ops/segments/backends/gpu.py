"""The Triton back end: the launchers with their candidate configs."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune import Launcher, gpus

from ..._core import checks
from ..._core.backends import tuned_by
from ..._core.gpu import segments as kernels
from .. import passes
from ..layout import Layout
from ..passes import Broadcast, Reduction, Tensors
from .offsets import MOST_ROWS, to_offsets

_thread = threading.local()


def _cleared_error_flag(like: Tensor) -> Tensor:
    """Where a kernel notes a fault of the bounds. It is pinned host memory, which takes no launch to clear or read."""
    if gpus.is_capturing(like):
        return like.new_zeros(1, dtype=torch.int64)
    gpu = gpus.gpu_of(like.device)
    if type(gpu) not in (error_flags := vars(_thread).setdefault("error_flags", {})):
        tensor = gpu.pinned_zero() if gpu else like.new_zeros(1, dtype=torch.int64)
        error_flags[type(gpu)] = tensor, tensor.numpy()
    tensor, array = error_flags[type(gpu)]
    array[0] = 0
    return tensor


def _is_clear(error_flag: Tensor, like: Tensor, form: str) -> bool:
    if gpus.is_capturing(like):
        return checks.passes(error_flag == 0, f"fanout-ops: invalid segment {form}")
    if gpu := gpus.gpu_of(like.device):
        gpu.synchronize()
    return not error_flag.item()


def bind_offsets(given: Tensor, form: str, unsafe: bool) -> Launcher:
    """As `offsets.to_offsets`, in one launch where there are few segments."""
    batch, spare = tuple(given.shape[:-1]), int(form == "offsets")
    if form == "indices" or not 0 < given.shape[-1] - spare <= kernels.validation.MOST_SEGMENTS:
        return functools.partial(to_offsets, form, unsafe, not unsafe)
    start, batches = kernels.validation.from_offsets if spare else kernels.validation.from_lengths, math.prod(batch)

    def convert(given: Tensor, rows: int | None, _: Any) -> Tensor | None:
        segments = given.shape[-1] - spare
        offsets = given.new_empty((*batch, segments + 1), dtype=torch.int64)
        error_flag, least_end = (offsets, -1) if unsafe else (_cleared_error_flag(given), 0 if spare else rows or 0)
        start(batches, given, offsets, error_flag, segments, MOST_ROWS if rows is None else rows, least_end)
        return offsets if unsafe or _is_clear(error_flag, given, form) else None

    return convert


def bind_unvalidated_offsets(given: Tensor, form: str, unsafe: bool) -> Launcher:
    """For offsets that go straight to a reduction, which checks them and writes the leading zeros of summed lengths.

    Gives them with a function that waits for the error flag. They carry what the reduction needs as their `validation`.
    """
    batch = tuple(given.shape[:-1])

    def convert(given: Tensor, rows: int) -> tuple[Tensor, Callable[[], bool]]:
        if form == "offsets":
            offsets: Any = given.to(torch.int64, copy=True)
        else:
            offsets = given.new_empty((*batch, given.shape[-1] + 1), dtype=torch.int64)
            torch.cumsum(given, -1, dtype=torch.int64, out=offsets[..., 1:])
        error_flag, sums = None if unsafe else _cleared_error_flag(given), int(form == "lengths")
        offsets.validation = (error_flag, -1 if unsafe else rows * sums, sums)
        return offsets, lambda: error_flag is None or _is_clear(error_flag, given, form)

    return convert


class PairConfig(NamedTuple):
    """The passes of a pair are tuned together, as only the second's result does not depend on the order of the work."""

    programs: int
    unroll: int
    vectors: int
    num_warps: int


def _sizes(layout: Layout) -> Any:
    sizes = (layout.batches, layout.rows, layout.segments, layout.features, layout.table_rows, layout.heads)
    return kernels.tiling.Sizes(layout.dtype, *sizes)


def _prepare(config: Any, layout: Layout, reduction: Reduction | None, broadcast: Broadcast | None) -> Launcher:
    _, dtype, leading, _, _, trailing, shares_offsets, *_ = layout
    batches, dtypes, chunk, sizes = layout.batches, passes.result_dtypes(reduction, dtype), None, _sizes(layout)
    if (
        reduction is passes.TIES
    ):  # It leaves a bit for each tie and each segment's share, so the data is read only once.
        reduction, broadcast, dtypes = Reduction("grad_per_tie", segment_inputs=2), Broadcast("marked"), [dtype]
        chunk = kernels.reduce.chunk_rows(sizes, config.unroll)
    neutral = reduction.neutral if reduction and reduction.only_if_empty else None
    start_reduction = kernels.reduce.prepare(config, sizes, reduction.name, neutral) if reduction else None
    start_broadcast = (
        kernels.broadcast.prepare(config, sizes, broadcast.name, broadcast.outside, chunk) if broadcast else None
    )
    row_inputs, segment_inputs = (reduction.row_inputs, reduction.segment_inputs) if reduction else (0, 0)

    def launch(
        offsets: Tensor, rows: int, per_row: Tensors, per_segment: Tensors, initial: float, links: Tensors = ()
    ) -> Tensors:
        segments, marks = offsets.shape[-1] - 1, None
        bounds = (offsets, 0 if shares_offsets else segments + 1, batches, rows, segments)
        results: Tensors = ()
        if chunk:
            shape = (batches * rows // chunk + batches * segments, sizes.features)
            marks = offsets.new_empty(shape, dtype=torch.uint8 if chunk <= 8 else torch.int16)
        if start_reduction:
            for each in dtypes:
                results += (offsets.new_empty((*leading, segments, *trailing), dtype=each),)
            error_flag, least_end, unwritten = vars(offsets).pop("validation", (None, -1, 0))
            validation = (offsets if error_flag is None else error_flag, least_end, unwritten)
            reading = (links, per_row[0].shape[len(leading)] if links else rows)
            operands = (
                per_row[:row_inputs],
                per_segment[:segment_inputs],
                results,
                initial,
                reading,
                marks,
                validation,
            )
            start_reduction(bounds, *operands)
        if start_broadcast:
            inputs = ((), results) if chunk else (per_row, per_segment + results)
            results = (offsets.new_empty((*leading, rows, *trailing), dtype=dtype),)
            start_broadcast(bounds, *inputs, *results, links, marks)
        return results

    return launch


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
    for name, candidates in zip(passes.KERNEL_NAMES, (_REDUCTIONS, _BROADCASTS, _PAIRS), strict=True)
}


def bind(layout: Layout, reduction: Reduction | None, broadcast: Broadcast | None) -> Launcher:
    return _KERNELS[passes.kernel_name(reduction, broadcast)].bind(
        passes.bucket(layout, reduction, broadcast), layout, reduction, broadcast
    )
