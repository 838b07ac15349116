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
from ..passes import Fold, Spread, Tensors
from .offsets import MOST_ROWS, to_offsets

_thread = threading.local()


def _cleared_verdict(like: Tensor) -> Tensor:
    """Where a kernel notes a fault of the bounds. It is pinned host memory, which takes no launch to clear or read."""
    if gpus.is_capturing(like):
        return like.new_zeros(1, dtype=torch.int64)
    gpu = gpus.gpu_of(like.device)
    if type(gpu) not in (verdicts := vars(_thread).setdefault("verdicts", {})):
        tensor = gpu.pinned_zero() if gpu else like.new_zeros(1, dtype=torch.int64)
        verdicts[type(gpu)] = tensor, tensor.numpy()
    tensor, array = verdicts[type(gpu)]
    array[0] = 0
    return tensor


def _is_clear(verdict: Tensor, like: Tensor, form: str) -> bool:
    if gpus.is_capturing(like):
        return checks.passes(verdict == 0, f"fanout-ops: invalid segment {form}")
    if gpu := gpus.gpu_of(like.device):
        gpu.synchronize()
    return not verdict.item()


def bind_offsets(given: Tensor, form: str, unsafe: bool) -> Launcher:
    """As `offsets.to_offsets`, in one launch where there are few segments."""
    batch, spare = tuple(given.shape[:-1]), int(form == "offsets")
    if form == "indices" or not 0 < given.shape[-1] - spare <= kernels.vetting.MOST_SEGMENTS:
        return functools.partial(to_offsets, form, unsafe, not unsafe)
    start, batches = kernels.vetting.from_offsets if spare else kernels.vetting.from_lengths, math.prod(batch)

    def convert(given: Tensor, rows: int | None, _: Any) -> Tensor | None:
        segments = given.shape[-1] - spare
        offsets = given.new_empty((*batch, segments + 1), dtype=torch.int64)
        verdict, least_end = (offsets, -1) if unsafe else (_cleared_verdict(given), 0 if spare else rows or 0)
        start(batches, given, offsets, verdict, segments, MOST_ROWS if rows is None else rows, least_end)
        return offsets if unsafe or _is_clear(verdict, given, form) else None

    return convert


def bind_unvetted_offsets(given: Tensor, form: str, unsafe: bool) -> Launcher:
    """For offsets that go straight to a fold, which checks them and writes the leading zeros of summed lengths.

    Gives them with a function that waits for the verdict. They carry what the fold needs as their `vetting`.
    """
    batch = tuple(given.shape[:-1])

    def convert(given: Tensor, rows: int) -> tuple[Tensor, Callable[[], bool]]:
        if form == "offsets":
            offsets: Any = given.to(torch.int64, copy=True)
        else:
            offsets = given.new_empty((*batch, given.shape[-1] + 1), dtype=torch.int64)
            torch.cumsum(given, -1, dtype=torch.int64, out=offsets[..., 1:])
        verdict, sums = None if unsafe else _cleared_verdict(given), int(form == "lengths")
        offsets.vetting = (verdict, -1 if unsafe else rows * sums, sums)
        return offsets, lambda: verdict is None or _is_clear(verdict, given, form)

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


def _prepare(config: Any, layout: Layout, fold: Fold | None, spread: Spread | None) -> Launcher:
    _, dtype, leading, _, _, trailing, shares_offsets, *_ = layout
    batches, dtypes, chunk, sizes = layout.batches, passes.result_dtypes(fold, dtype), None, _sizes(layout)
    if fold is passes.TIES:  # It leaves a bit for each tie and each segment's share, so the data is read only once.
        fold, spread, dtypes = Fold("share_of_ties", segment_inputs=2), Spread("marked"), [dtype]
        chunk = kernels.fold.chunk_rows(sizes, config.unroll)
    neutral = fold.neutral if fold and fold.only_if_empty else None
    start_fold = kernels.fold.prepare(config, sizes, fold.name, neutral) if fold else None
    start_spread = kernels.spread.prepare(config, sizes, spread.name, spread.outside, chunk) if spread else None
    row_inputs, segment_inputs = (fold.row_inputs, fold.segment_inputs) if fold else (0, 0)

    def launch(
        offsets: Tensor, rows: int, per_row: Tensors, per_segment: Tensors, initial: float, links: Tensors = ()
    ) -> Tensors:
        segments, marks = offsets.shape[-1] - 1, None
        bounds = (offsets, 0 if shares_offsets else segments + 1, batches, rows, segments)
        results: Tensors = ()
        if chunk:
            shape = (batches * rows // chunk + batches * segments, sizes.features)
            marks = offsets.new_empty(shape, dtype=torch.uint8 if chunk <= 8 else torch.int16)
        if start_fold:
            for each in dtypes:
                results += (offsets.new_empty((*leading, segments, *trailing), dtype=each),)
            verdict, least_end, unwritten = vars(offsets).pop("vetting", (None, -1, 0))
            vetting = (offsets if verdict is None else verdict, least_end, unwritten)
            reading = (links, per_row[0].shape[len(leading)] if links else rows)
            operands = (per_row[:row_inputs], per_segment[:segment_inputs], results, initial, reading, marks, vetting)
            start_fold(bounds, *operands)
        if start_spread:
            inputs = ((), results) if chunk else (per_row, per_segment + results)
            results = (offsets.new_empty((*leading, rows, *trailing), dtype=dtype),)
            start_spread(bounds, *inputs, *results, links, marks)
        return results

    return launch


_FOLDS = (
    kernels.fold.Config(programs=1024, unroll=8, num_warps=4),
    kernels.fold.Config(programs=2048, unroll=8, num_warps=4),
    kernels.fold.Config(programs=1024, unroll=4, num_warps=8),
    kernels.fold.Config(programs=4096, unroll=4, num_warps=4),
    kernels.fold.Config(programs=4096, unroll=8, num_warps=2),
    kernels.fold.Config(programs=512, unroll=8, num_warps=8),
)
_SPREADS = [
    kernels.spread.Config(vectors, fold.num_warps) for vectors, fold in zip((8, 4, 4, 2, 8, 8), _FOLDS, strict=True)
]
_PAIRS = [PairConfig(*fold[:2], *spread) for fold, spread in zip(_FOLDS, _SPREADS, strict=True)]
_KERNELS = {
    name: tuned_by("triton", kernels)(name, _prepare, candidates)
    for name, candidates in zip(passes.KERNEL_NAMES, (_FOLDS, _SPREADS, _PAIRS), strict=True)
}


def bind(layout: Layout, fold: Fold | None, spread: Spread | None) -> Launcher:
    return _KERNELS[passes.kernel_name(fold, spread)].bind(passes.bucket(layout, fold, spread), layout, fold, spread)


def _prepare_dots(config: Any, layout: Layout) -> Launcher:
    start = kernels.dots.prepare(config, _sizes(layout))

    def launch(offsets: Tensor, sources: Tensor, order: Tensor, data: Tensors, shape: tuple[int, ...]) -> Tensor:
        start((offsets, sources, order), data, result := data[0].new_empty(shape))
        return result

    return launch


_DOT_CONFIGS = [kernels.dots.Config(vectors, num_warps) for vectors, num_warps in ((8, 4), (4, 4), (4, 8), (8, 2))]
_DOTS = tuned_by("triton", kernels)("edge_dot", _prepare_dots, _DOT_CONFIGS)


def bind_dots(layout: Layout, is_chosen: bool) -> Launcher:
    return _DOTS.bind(passes.dot_bucket(layout, is_chosen), layout)
