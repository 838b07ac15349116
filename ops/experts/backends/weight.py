"""A weight as the back ends see it: floats or codes, in lines that run along its depth or along its width."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...quantized.api import dequantize
from ...quantized.formats import FORMATS, WHOLE
from ...quantized.qtensor import QTensor

_SLAB, _SLAB_COLUMNS = 1 << 21, 256  # A slab has about so many elements, in a multiple of so many columns.


class Weight(NamedTuple):
    """Each branch's matrix takes rows of `depth` numbers to rows of `width`.

    Attributes:
        lines: `[branches, lines, length]`. If the matrices are contiguous along either side, the lines are.
        is_deep: Whether the lines run along the depth, as those of `torch.nn.Linear` do.
    """

    lines: Tensor | QTensor
    is_deep: bool

    @staticmethod
    def of(weight: Tensor | QTensor) -> "Weight":
        """From `[branches, width, depth]`."""
        if isinstance(weight, Tensor):
            return Weight(weight.mT, False) if _is_turned(weight) else Weight(weight, True)
        if FORMATS[weight.format].packing > 1 or not _is_turned(weight.data):
            return Weight(weight, True)
        zero_point = None if weight.zero_point is None else weight.zero_point.mT
        first, second, third = weight.block_shape
        return Weight(
            QTensor(weight.data.mT, weight.scale.mT, zero_point, weight.format, (first, third, second)), False
        )

    @property
    def mT(self) -> "Weight":
        return Weight(self.lines, not self.is_deep)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The branches, the width and the depth."""
        branches, lines, length = self.lines.shape
        return (branches, lines, length) if self.is_deep else (branches, length, lines)

    def slabs(self, branch: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Columns of a branch, and their `[depth, columns]` floats. Codes are decoded a slab at a time."""
        _, width, depth = self.shape
        if isinstance(self.lines, Tensor):
            matrix = self.lines[branch].to(dtype)
            yield slice(None), matrix.T if self.is_deep else matrix
            return
        step = max(_SLAB // (max(depth, 1) * _SLAB_COLUMNS), 1) * _SLAB_COLUMNS
        for columns in (slice(first, first + step) for first in range(0, width, step)):
            slab = dequantize(self.lines[branch, columns] if self.is_deep else self.lines[branch, :, columns], dtype)
            yield columns, slab.T if self.is_deep else slab


def _is_turned(data: Tensor) -> bool:
    return data.stride(1) == 1 != data.stride(2)


def scales_of(q: QTensor) -> tuple[Tensor, Tensor | None, list[int]]:
    """The scales and zero points with one set of strides, and the blocks as sizes that fit the shape."""
    scale, zero_point = q.scale, q.zero_point
    if zero_point is not None and zero_point.stride() != scale.stride():
        scale, zero_point = scale.contiguous(), zero_point.contiguous()
    sizes = zip(q.shape, q.block_shape, strict=True)
    return scale, zero_point, [max(size if block == WHOLE else min(block, size), 1) for size, block in sizes]
