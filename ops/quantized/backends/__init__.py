"""The copies and the dequantization on Triton, on the CPU and in plain torch.

A back end's functions run when a plan is made. They take symbolic sizes, work out the launch, and give it as a step.
No kernel gets an empty result. One without a `bucket` takes its kernel's default config, and is never tuned.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from autotune import Bucket

from ..._core import backends
from ..formats import Format
from ..index_map import IndexMap
from .source import Scales, Source


class Backend(Protocol):
    quantize: Any

    def plan_empty(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A result for torch to fill, which may have no elements."""

    def plan_index(self, op: str, index: Tensor, dim: int, size: int) -> Tensor:
        """An index into a dimension of `size` as the kernels read it, checked unless they assert that themselves."""

    def plan_copy(self, source: Source, index_map: IndexMap, index: Tensor | None, bucket: Bucket | None) -> Tensor:
        """Copies whole elements of any dtype."""

    def plan_packed_copy(
        self, source: Source, index_map: IndexMap, index: Tensor | None, packing: int, bucket: Bucket | None
    ) -> Tensor:
        """Moves sub-byte codes to other positions in their bytes. `index_map` counts codes."""

    def plan_packed_cat(self, parts: Sequence[Source], lengths: Sequence[int], packing: int, bucket: Bucket) -> Tensor:
        """Joins rows of so many codes, none of them empty."""

    def plan_dequantize(
        self,
        codes: Source,
        scales: Scales,
        format: Format,
        index_map: IndexMap,
        index: Tensor | None,
        dtype: torch.dtype,
        bucket: Bucket,
    ) -> Tensor:
        """The values of the codes that `index_map` visits."""


def backend(device: torch.device) -> Backend:
    return backends.backend("ops.quantized", device)


if TYPE_CHECKING:
    from . import cpu, gpu, portable

    _IMPLEMENTATIONS: tuple[Backend, ...] = (cpu, gpu, portable)
