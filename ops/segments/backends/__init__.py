"""The passes on Triton, on the CPU and in plain torch."""

from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from ..._core import backends
from ..._core.dtypes import FLOATS
from ..layout import Bounds, Layout
from ..passes import Broadcast, Reduction, Tensors, Work


class ToOffsets(Protocol):
    def __call__(self, given: Tensor, rows: int | None, segments: int | None, /) -> Tensor:
        """New int64 offsets from contiguous bounds, or an error. A count is `None` where the bounds decide it."""


class Launch(Protocol):
    def __call__(
        self,
        offsets: Tensor,
        rows: int,
        segments: int,
        per_row: Tensors,
        per_segment: Tensors,
        initial: Any,
        links: Tensors,
        /,
    ) -> Tensors:
        """The last pass's results. All tensors are contiguous, no result is empty, and there is a segment."""


class Backend(Protocol):
    def read_count(self, indices: Tensor, bounds: Bounds) -> int | None:
        """The number of segments of a stand-in for indices, as a symbol, if the host can read it with no sync."""

    def bind_offsets(self, given: Tensor, bounds: Bounds, segments: int | None = None) -> ToOffsets: ...

    def bind(self, layout: Layout, reduction: Reduction | None, broadcast: Broadcast | None) -> Launch:
        """For trusted offsets, and all calls in the buckets of `layout`."""

    def plan_fused(self, work: Work, keeps_offsets: bool) -> tuple[Tensors, Any] | None:
        """Where a kernel can check the user's bounds as it goes: the steps of the results, and of kept offsets."""


def backend(device: torch.device, dtype: torch.dtype = torch.float32) -> Backend:
    """Only plain torch takes other data than floats."""
    chosen = backends.backend_for(device)
    return backends.load("ops.segments", chosen if dtype in FLOATS else "portable")


if TYPE_CHECKING:
    from . import cpu, gpu, portable

    _IMPLEMENTATIONS: tuple[Backend, ...] = (cpu, gpu, portable)
