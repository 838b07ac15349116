"""The back end in plain torch."""

import torch
from torch import Tensor

from autotune import Bucket
from autotune.gpus import on_host

from ..._core.steps import untracked
from ..._torch_private.tensors import assert_on_device
from . import RangeCheck, Sort


def _sort(index: Tensor, branches: int) -> tuple[Tensor, Tensor, Tensor]:
    index = index.flatten().long()
    keys, order = index.where((index >= 0) & (index < branches), branches).sort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=index.device))
    return order, inverse, torch.searchsorted(keys, torch.arange(branches + 1, device=index.device))


def bind(bucket: Bucket) -> Sort:
    return untracked(_sort)


def check_range(ids: Tensor, lowest: int, end: int, op: str, name: str) -> None:
    if not ids.numel():
        return
    least, most = ids.aminmax()
    if not on_host(ids):
        assert_on_device((least >= lowest) & (most < end), f"{op}: {name} is out of range")
    elif int(least) < lowest or int(most) >= end:
        raise stray_error(ids, lowest, end, op, name)


def stray_error(ids: Tensor, lowest: int, end: int, op: str, name: str) -> IndexError:
    """Names the first id that is out of range."""
    where = ((ids < lowest) | (ids.long() >= end)).nonzero()[0].tolist()
    return IndexError(f"{op}: {name} must lie in [{lowest}, {end}), got {name}{where} = {int(ids[*where])}")


def bind_range_check(most_entries: int) -> RangeCheck:
    return check_range


def are_copies(ids: Tensor, dim: int) -> bool:
    return torch.equal(ids, ids.narrow(dim, 0, 1).expand_as(ids))
