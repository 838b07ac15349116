"""Sums by an index that is not sorted, and their backward."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...._core import backends
from ...._core.op import Arguments, Result


class Sizes(NamedTuple):
    """Of `[batches, rows, groups, features]`, the same with `segments`, and ids of `[id_batches, rows, groups]`.

    Batch `b` has the ids of batch `b % id_batches`.
    """

    batches: int
    id_batches: int
    rows: int
    segments: int
    groups: int
    features: int


class Sum(NamedTuple):
    """A call of `scatter_sum` in which no size is 0. Its `ids` are contiguous, and not yet checked."""

    args: Arguments
    is_mean: bool
    ids: Tensor
    sizes: Sizes
    results: tuple[Any, ...]


class Backend(Protocol):
    def plan_sum(self, work: Sum) -> tuple[Any, ...] | None:
        """The steps of the op's results, or `None` where a sort serves better."""

    def plan_gather(self, values: Tensor, ids: Tensor, dim: int, sizes: Sizes, result: Result) -> Tensor: ...


def backend(device: torch.device, has_kernel: bool = True) -> Backend:
    chosen = backends.backend_for(device)
    return backends.load("ops.adapters.torch_scatter", chosen if has_kernel else "portable")


if TYPE_CHECKING:
    from . import cpu, gpu, portable

    _IMPLEMENTATIONS: tuple[Backend, ...] = (cpu, gpu, portable)
