"""The tensors behind a `QTensor`, as the ops and their back ends pass them around."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch_private.symbolic import holds
from .formats import FORMATS, WHOLE, code_shape


def own_copy(part: Tensor) -> Tensor:
    return part.clone(memory_format=torch.contiguous_format)


class Scales(NamedTuple):
    scale: Tensor
    zero_point: Tensor | None
    block_shape: tuple[int, ...]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Scales":
        zero_point = None if self.zero_point is None else function(self.zero_point)
        return Scales(function(self.scale), zero_point, self.block_shape)

    def with_block(self, dim: int, block: int) -> "Scales":
        return Scales(self.scale, self.zero_point, (*self.block_shape[:dim], block, *self.block_shape[dim + 1 :]))

    def is_uniform(self, dim: int) -> bool:
        """Whether `dim` has one block."""
        return self.block_shape[dim] == WHOLE or holds(self.scale.size(dim) == 1)


class Parts(NamedTuple):
    data: Tensor
    padding: int
    format: str
    scales: Scales

    @property
    def shape(self) -> tuple[int, ...]:
        return code_shape(self.data, FORMATS[self.format].packing, self.padding)
