"""The back end in plain torch."""

import torch
from torch import Tensor

from autotune import Bucket

from ..._core.steps import untracked
from . import Sort


def route(index: Tensor, branches: int) -> tuple[Tensor, Tensor, Tensor]:
    index = index.flatten().long()
    keys, order = index.where((index >= 0) & (index < branches), branches).sort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=index.device))
    return order, inverse, torch.searchsorted(keys, torch.arange(branches + 1, device=index.device))


def bind(bucket: Bucket) -> Sort:
    return untracked(route)
