"""The check of ids that must name something. It is an op, so that compiled code makes it too."""

from typing import Any

import torch
from torch import Tensor

from autotune.gpus import on_host

from .._core import checks
from .._core.define import Op
from .._core.dtypes import INDICES
from .._core.plans import unplanned
from .._torch_private.tensors import assert_on_device


def _fake(ids: Tensor, lowest: int, end: int, op: str, name: str) -> Tensor:
    checks.dtype(op, name, ids, INDICES)
    return ids.new_empty(ids.shape, dtype=torch.int64)


def _run(ids: Tensor, lowest: int, end: int, op: str, name: str) -> Tensor:
    copy = _fake(ids, lowest, end, op, name).copy_(ids)
    if copy.numel():
        least, most = copy.aminmax()
        if not on_host(copy):
            assert_on_device((least >= lowest) & (most < end), f"{op}: {name} is out of range")
        elif int(least) < lowest or int(most) >= end:
            place = ((copy < lowest) | (copy >= end)).nonzero()[0].tolist()
            raise IndexError(f"{op}: {name} must lie in [{lowest}, {end}), got {name}{place} = {int(copy[*place])}")
    return copy


def _vmap(info: Any, dims: Any, *args: Any) -> tuple[Tensor, int]:
    return ids_in_range(*args), dims[0]


ids_in_range: Op = Op(
    "ids_in_range(Tensor index, int lowest, SymInt end, str op, str name) -> Tensor",
    plan=unplanned(_run),
    fake=_fake,
    vmap=_vmap,
    sharding="GATHERED",
)
"""A new int64 copy, or an `IndexError`. Off the CPU the device asserts it, which takes no sync."""
