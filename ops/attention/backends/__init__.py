"""Attention on Triton, on the CPU and in plain torch, and the protocol that the three satisfy."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from autotune import Bucket

from ..._core import backends
from ...quantized.formats import Format

MAX_DECODE_QUERIES = 16  # More are a prefill, which is compute-bound, and there torch's attention is the better kernel.

Cache = tuple[Tensor, Tensor, Tensor | None]
"""The codes, scales and zero points of the keys or of the values."""


class Layout(NamedTuple):
    """How the keys or the values are stored."""

    format: Format
    features: int
    block_shape: tuple[int, ...]
    scale_dtype: torch.dtype
    zero_point_dtype: torch.dtype | None

    @property
    def padding(self) -> int:
        """The unused codes in the last byte of a token."""
        return -self.features % self.format.packing


class Problem(NamedTuple):
    """All that a launcher is specialised for. The numbers of sequences, KV heads and tokens are not among it."""

    device: torch.device
    on_host: bool  # Whether `lengths` can be read without waiting for a device.
    dtype: torch.dtype
    group: int  # The heads that share one KV head.
    queries: int  # Exact for decoding. For a prefill, the power of two at or above.
    keys: Layout
    values: Layout
    mask_dtype: torch.dtype | None
    causal: bool

    @property
    def rows(self) -> int:
        """The queries of all heads that share one KV head."""
        return self.group * self.queries


class Operands(NamedTuple):
    """The operands of a checked call. A kernel needs tensors that are not empty, and adjacent codes."""

    query: Tensor
    keys: Cache
    values: Cache
    mask: Tensor | None
    lengths: Tensor | None
    scale: float
    softcap: float | None
    sinks: Tensor | None

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return *self.query.shape[:3], self.keys[0].size(2)


def broadcast_strides(mask: Tensor) -> tuple[int, ...]:
    """Those of a mask once it is broadcast over the four dimensions of the scores."""
    strides = (0 if size == 1 else stride for size, stride in zip(mask.shape, mask.stride(), strict=True))
    return *(0,) * (4 - mask.ndim), *strides


class Backend(Protocol):
    def supports(self, layout: Layout, /) -> bool: ...

    def plan(self, bucket: Bucket, problem: Problem, operands: Operands, /) -> Tensor:
        """The step that gives the result."""


def backend(device: torch.device) -> Backend:
    return backends.backend("ops.attention", device)


if TYPE_CHECKING:
    from . import cpu, gpu, portable

    _IMPLEMENTATIONS: tuple[Backend, ...] = (cpu, gpu, portable)
