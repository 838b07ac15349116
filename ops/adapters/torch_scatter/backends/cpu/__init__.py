"""The CPU back end. It adds rows where they lie, unless they are both wide and many."""

from typing import Any

import torch
from torch import Tensor

from autotune import size_bucket

from ....._core.dtypes import FLOATS
from ....._core.op import Result
from ....._core.steps import checked, in_order, step
from ....._cpu import memory, simd, threads
from ....._torch_private.tensors import contiguous_strides
from .....routing.backends.portable import stray_error
from .. import Sizes, Sum, portable
from . import kernels

_MOST_WIDE_ELEMENTS = 1 << 16  # Beyond that, sorted rows win: they are added in registers, and in their own dtype.
_MOST_CHUNKS = 16
_ROWS_PER_ENTRY = 2  # A further table must be cleared and added up, which pays only if it gets more rows than that.
_BYTES_PER_CHUNK = 128 << 10


def _lanes(features: int, most: int) -> int:
    return min(size_bucket(features), most)


def _new(result: Result | None, most_elements: int) -> Any:
    if result is None:
        return None
    new = memory.allocation_for(most_elements * result.dtype.itemsize)
    return step(new, tuple(result.shape), contiguous_strides(result.shape), result.dtype)


def _in_buckets(sizes: Sizes) -> Sizes:
    """The largest call of the plan. The features are exact."""
    return Sizes._make([*map(size_bucket, sizes[:-1]), int(sizes.features)])


def _batch_bytes(most: Sizes, rows: int, dtype: torch.dtype) -> int:
    """Of so many rows with their ids, for a call in the middle of its bucket."""
    return rows * most.groups * (8 + most.features * dtype.itemsize) // 2


def plan_sum(work: Sum) -> tuple[Any, ...] | None:
    args, is_mean, ids, sizes, results = work
    dtype = args.src.dtype
    if dtype not in FLOATS:
        return portable.plan_sum(work)
    most = _in_buckets(sizes)
    batches, _, rows, segments, groups, features = most
    lanes = _lanes(features, kernels.MOST_LANES)
    if features > lanes and batches * max(rows, segments) * groups * features > _MOST_WIDE_ELEMENTS:
        return None
    worth = min(rows // (_ROWS_PER_ENTRY * segments), _batch_bytes(most, rows, dtype) // _BYTES_PER_CHUNK)
    chunks = max(min(worth, _MOST_CHUNKS // batches), 1)
    form = kernels.form_of(lanes, features > lanes, groups > 1, is_mean, dtype.itemsize == 8)
    output = _new(results[0], batches * segments * groups * features)
    kept_ids = _new(results[1], batches * rows * groups)
    counts = _new(results[2], batches * segments * groups)
    key = (form, dtype, args.index.dtype, args.for_backward)
    inputs = (args.src.contiguous(), ids, kept_ids)
    team = threads.team(batches * _batch_bytes(most, rows + segments, dtype))
    is_valid = kernels.add.launch(step, key, team, form, chunks, inputs, (output, counts), tuple(sizes))
    return step(
        checked, is_valid, (output, kept_ids, counts), stray_error, args.index, 0, sizes.segments, args.op, "index"
    )


def plan_gather(values: Tensor, ids: Tensor, dim: int, sizes: Sizes, result: Result) -> Tensor:
    most = _in_buckets(sizes)
    lanes = _lanes(most.features, simd.LANES)
    form = kernels.form_of(lanes, most.features > lanes, most.groups > 1)
    rows = _new(result, most.batches * most.rows * most.groups * most.features)
    key = (form, values.dtype, ids.dtype)
    team = threads.team(most.batches * _batch_bytes(most, most.rows, values.dtype))
    return in_order(kernels.gather.launch(step, key, team, form, values.contiguous(), ids, rows, tuple(sizes)), rows)
