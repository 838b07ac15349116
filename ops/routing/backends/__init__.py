"""`route` on Triton, on the CPU and in plain torch."""

from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from autotune import Bucket

from ..._core import backends


class Sort(Protocol):
    def __call__(self, index: Tensor, branches: int, /) -> tuple[Tensor, Tensor, Tensor]:
        """The parts of a `Route`, for a contiguous int32 or int64 index."""


class RangeCheck(Protocol):
    def __call__(self, ids: Tensor, lowest: int, end: int, op: str, name: str, /) -> None:
        """That contiguous int64 ids lie in `[lowest, end)`: an `IndexError`, or a device-side assertion."""


class Backend(Protocol):
    def bind(self, bucket: Bucket) -> Sort: ...

    def bind_range_check(self, most_entries: int) -> RangeCheck: ...

    def are_copies(self, ids: Tensor, dim: int) -> bool:
        """Whether all slices of int32 or int64 ids along `dim` are equal. The host reads them."""


def backend(device: torch.device) -> Backend:
    return backends.backend("ops.routing", device)


if TYPE_CHECKING:
    from . import cpu, gpu, portable

    _IMPLEMENTATIONS: tuple[Backend, ...] = (cpu, gpu, portable)
