"""The launchers of the experts' kernels on Triton, on the CPU and in plain torch.

Launchers take and give contiguous tensors, and rows as matrices. Only a weight has any strides.
"""

from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from ..._core import backends
from .problems import Layer, Rows
from .weight import WeightTensors

RouteParts = tuple[Tensor, Tensor, Tensor]
"""`order`, `inverse` and `offsets`."""


class Needs(NamedTuple):
    """The gradients that a backward launcher gives."""

    x: bool = False
    weight: bool = False
    bias: bool = False
    gates: bool = False


class Gather(Protocol):
    def __call__(self, source: Tensor, gates: Tensor | None, order: Tensor, /) -> Tensor:
        """`out[position] = gates[order[position]] * source[order[position] // top_k]`"""


class Combine(Protocol):
    def __call__(self, source: Tensor, gates: Tensor | None, inverse: Tensor, /) -> Tensor:
        """For each row, the sum over its `top_k` entries of `gates[entry] * source[inverse[entry]]`."""


class Dot(Protocol):
    def __call__(self, left: Tensor, right: Tensor, inverse: Tensor, /) -> Tensor:
        """`out[entry] = left[entry // top_k] @ right[inverse[entry]]`, shaped as `inverse`, in at least float32."""


class Linear(Protocol):
    def __call__(
        self, x: Tensor, weight: WeightTensors, bias: Tensor | None, gates: Tensor | None, route: RouteParts, /
    ) -> Tensor:
        """One row for each entry, or with gates for each `top_k` of them. `x` may also be `[rows, top_k, K]`."""


class LinearBackward(Protocol):
    def __call__(
        self,
        grad: Tensor,
        index: Tensor,
        x: Tensor,
        weight: WeightTensors,
        bias: Tensor | None,
        gates: Tensor | None,
        route: RouteParts,
        /,
    ) -> tuple[Tensor | None, ...]:
        """Those of `Needs`. The weight's is laid out as its lines, and that of the gates is flat and wide."""


class Backend(Protocol):
    def bind_gather(self, rows: Rows) -> Gather: ...

    def bind_combine(self, rows: Rows) -> Combine: ...

    def bind_dot(self, rows: Rows) -> Dot: ...

    def bind_linear(self, layer: Layer) -> Linear: ...

    def bind_linear_backward(self, layer: Layer, needs: Needs) -> LinearBackward: ...


def backend(device: torch.device) -> Backend:
    return backends.backend("ops.experts", device)


if TYPE_CHECKING:
    from . import cpu, gpu, portable

    _IMPLEMENTATIONS: tuple[Backend, ...] = (cpu, gpu, portable)
