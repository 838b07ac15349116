"""A weight as the back ends see it: floats or codes, as `[experts, lines, length]`.

Each expert's matrix takes rows of K numbers to rows of N. Its lines run along K, as those of `torch.nn.Linear` do, or
along N. If the matrices are contiguous along either side, the lines are.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...quantized.dequantize import dequantize
from ...quantized.formats import FORMATS, WHOLE
from ...quantized.qtensor import QTensor

ALIGNMENT = 16  # Bytes: the widest access of a GPU's thread.
_SLAB_ELEMENTS = 1 << 21  # About so many codes are decoded at once for torch's matmul.
_SLAB_COLUMNS = 256  # A slab has a multiple of so many.


class WeightTensors(NamedTuple):
    """Codes are viewed as integers, which every kernel can load. Scales and zero points have one set of strides."""

    data: Tensor
    scale: Tensor | None = None
    zero_point: Tensor | None = None


class Weight(NamedTuple):
    """All about a weight but its tensors.

    Attributes:
        shape: It counts codes, also where they are packed.
        dtype: Of the data. So are the `strides`.
        starts_aligned: Whether the data starts on 16 bytes.
        scale_dtypes: Of the scales, and of any zero points.
    """

    shape: tuple[int, ...]
    k_major: bool
    dtype: torch.dtype
    strides: tuple[int, ...]
    starts_aligned: bool
    format: str | None = None
    block_shape: tuple[int, ...] = ()
    scale_strides: tuple[int, ...] = ()
    scale_dtypes: tuple[torch.dtype, ...] = ()

    @property
    def N(self) -> int:
        return self.shape[1 if self.k_major else 2]

    @property
    def K(self) -> int:
        return self.shape[2 if self.k_major else 1]

    @property
    def blocks(self) -> tuple[int, ...]:
        """The block shape, as sizes that fit the shape."""
        sizes = zip(self.shape, self.block_shape, strict=False)
        return tuple(max(size if block == WHOLE else min(block, size), 1) for size, block in sizes)

    @property
    def is_aligned(self) -> bool:
        """Whether each line starts on 16 bytes."""
        strides = [stride * self.dtype.itemsize for stride in self.strides if stride != 1]
        return self.starts_aligned and not any(stride % ALIGNMENT for stride in strides)

    def transposed(self) -> "Weight":
        """The same tensors, for the product that gives the gradient of `x`."""
        return self._replace(k_major=not self.k_major)

    def slabs(self, tensors: WeightTensors, expert: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Decodes an expert's codes piece by piece. Gives columns, and their `[K, columns]` floats."""
        assert self.format is not None
        assert tensors.scale is not None
        format = FORMATS[self.format]
        data = tensors.data.view(format.stored_dtype)
        padding = -self.shape[2] % format.packing
        q = QTensor(data, tensors.scale, tensors.zero_point, self.format, self.block_shape, padding)
        width = max(_SLAB_ELEMENTS // (max(self.K, 1) * _SLAB_COLUMNS), 1) * _SLAB_COLUMNS
        for first in range(0, self.N, width):
            columns = slice(first, first + width)
            slab = dequantize(q[expert, columns] if self.k_major else q[expert, :, columns], dtype)
            yield columns, slab.T if self.k_major else slab
