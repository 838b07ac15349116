"""The check of ids that must name something. It is an op, so that compiled code makes it too."""

from typing import Any

import torch
from torch import Tensor

from autotune.gpus import on_host

from .._core import checks
from .._core.dtypes import INDICES
from .._core.op import Arguments, Result, define
from .._core.steps import step
from .._torch_private.tensors import assert_on_device


def _declare(args: Arguments) -> Result:
    checks.dtype(args.op, args.name, args.index, INDICES)
    return Result(args.index.shape, torch.int64)


def _checked_copy(ids: Tensor, lowest: int, end: int, op: str, name: str) -> Tensor:
    copy = ids.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    if copy.numel():
        least, most = copy.aminmax()
        if not on_host(copy):
            assert_on_device((least >= lowest) & (most < end), f"{op}: {name} is out of range")
        elif int(least) < lowest or int(most) >= end:
            where = ((copy < lowest) | (copy >= end)).nonzero()[0].tolist()
            raise IndexError(f"{op}: {name} must lie in [{lowest}, {end}), got {name}{where} = {int(copy[*where])}")
    return copy


def _vmap(info: Any, dims: Arguments, args: Arguments) -> tuple[Tensor, int]:
    return ids_in_range(*args), dims.index


ids_in_range = define(
    "ids_in_range(Tensor index, int lowest, SymInt end, str op, str name) -> Tensor",
    declare=_declare,
    plan=lambda args, _: step(_checked_copy, *args),
    vmap=_vmap,
    sharding="GATHERED",
)
"""A new int64 copy, or an `IndexError`. Off the CPU the device asserts it, which takes no sync."""
