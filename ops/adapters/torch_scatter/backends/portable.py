"""The back end in plain torch. It leaves floats to the sort, as torch's own sums drift."""

from typing import Any

import torch
from torch import Tensor

from ...._core.dtypes import INTEGERS
from ...._core.op import Result
from ...._core.steps import step, untracked
from ....routing.ids import plan_range_check
from . import Sizes, Sum


def _add(src: Tensor, ids: Tensor, sizes: Sizes, shape: tuple[int, ...]) -> Tensor:
    batches, id_batches, rows, segments, groups, features = sizes
    src = src.view(batches // id_batches, id_batches, rows, groups, features)
    index = ids.view(1, id_batches, rows, groups, 1).expand_as(src)
    output = src.new_zeros(shape)
    output.view(-1, id_batches, segments, groups, features).scatter_add_(2, index, src)
    return output


def plan_sum(work: Sum) -> tuple[Any, ...] | None:
    """Integers are exact in any order."""
    args, _, ids, sizes, results = work
    if args.src.dtype not in INTEGERS:
        return None
    entries = sizes.id_batches * sizes.rows * sizes.groups
    checked = plan_range_check(args.src.device, step(Tensor.long, ids), entries, 0, sizes.segments, args.op, "index")
    return step(_add, args.src.contiguous(), checked, sizes, results[0].shape), None, None


def _gather(values: Tensor, ids: Tensor, dim: int, shape: tuple[int, ...]) -> Tensor:
    if ids.numel() == shape[dim]:
        return values.index_select(dim, ids.flatten()).contiguous()
    index = ids.long().view(*ids.shape, *[1] * (values.ndim - ids.ndim)).expand(shape)
    return torch.gather(values, dim, index).contiguous()


def plan_gather(values: Tensor, ids: Tensor, dim: int, sizes: Sizes, result: Result) -> Tensor:
    return step(untracked(_gather), values, ids, dim, tuple(result.shape))
