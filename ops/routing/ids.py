"""The check of ids that must name something. It is an op, so that compiled code makes it too."""

from typing import Any

import torch
from torch import Tensor

from autotune import size_bucket

from .._core import checks
from .._core.dtypes import INDICES
from .._core.op import Arguments, Result, define
from .._core.steps import in_order, step
from .backends import backend


def _declare(args: Arguments) -> Result:
    checks.dtype(args.op, args.name, args.index, INDICES)
    return Result(args.index.shape, torch.int64)


def _plan(args: Arguments, _: Result) -> Tensor:
    copy = step(Tensor.to, args.index, torch.int64, copy=True, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return plan_range_check(args.index.device, copy, args.index.numel(), args.lowest, args.end, args.op, args.name)


def plan_range_check(
    device: torch.device, ids: Tensor, entries: int, lowest: int, end: int, op: str, name: str
) -> Tensor:
    """At most so many contiguous int64 ids, once a step has checked them as `ids_in_range` does."""
    check = backend(device).bind_range_check(size_bucket(entries))
    return in_order(step(check, ids, lowest, end, op, name), ids)


def _vmap(info: Any, dims: Arguments, args: Arguments) -> tuple[Tensor, int]:
    return ids_in_range(*args), dims.index


ids_in_range = define(
    "ids_in_range(Tensor index, int lowest, SymInt end, str op, str name) -> Tensor",
    declare=_declare,
    plan=_plan,
    vmap=_vmap,
    sharding="GATHERED",
)
"""A new int64 copy, or an `IndexError`. Off the CPU the device asserts it, which takes no sync."""
