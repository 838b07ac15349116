"""The op behind `route`."""

from typing import Any

import torch
from torch import Tensor

from autotune import Bucket, is_worth_tuning, size_bucket

from .._core.backends import backend
from .._core.define import Op
from .._core.dtypes import CHOICES, INDICES
from .._core.plans import Plan
from .._torch_private.symbolic import holds

_BYTES_PER_ENTRY = 80  # The index is read twice. Of its two results, one is scattered: a sector read and written.


def check_index(op: str, index: Tensor) -> None:
    if index.dtype not in CHOICES:
        raise RuntimeError(f"{op}: index must have an integer or bool dtype, got {index.dtype}")


def plain_index(index: Tensor) -> Tensor:
    """The index as the back ends take it: contiguous, and int32 or int64."""
    return (index if index.dtype in INDICES else index.long()).contiguous()


def _check(index: Tensor, branches: int) -> None:
    check_index("route", index)
    if holds(branches < 0) or holds(branches >= 2**62):
        raise RuntimeError(f"route: num_branches must lie in [0, 2**62), got {branches}")


def bind(device: torch.device, entries: int, branches: int) -> Plan:
    """The launcher, which takes a plain index and `branches`."""
    kind, sizes = {"branches": size_bucket(branches + 1)}, {"entries": size_bucket(entries)}
    return backend(__package__, device).bind(
        Bucket(device, kind, sizes, is_worth_tuning(sizes["entries"] * _BYTES_PER_ENTRY))
    )


def _plan(index: Tensor, branches: int) -> Plan:
    _check(index, branches)
    launch = bind(index.device, index.numel(), branches)
    return lambda index, branches: launch(plain_index(index), branches)


def _fake(index: Tensor, branches: int) -> tuple[Tensor, ...]:
    _check(index, branches)
    return tuple(index.new_empty(size, dtype=torch.int64) for size in (index.numel(), index.numel(), branches + 1))


def _line(index: Tensor, branches: int) -> dict[str, Any]:
    return {"op": "route", "rows": index.numel(), "branches": branches, "index_dtype": plain_index(index).dtype}


sort = Op(
    "route(Tensor index, SymInt num_branches) -> (Tensor, Tensor, Tensor)",
    kind=lambda index, branches: (size_bucket(index.numel()), size_bucket(branches + 1)),
    plan=_plan,
    fake=_fake,
    sharding="GATHERED",
    line=_line,
)
