"""What a plan knows of the tensors that a kernel reads, be they arguments or the results of earlier steps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.steps import step
from ..index_map import dense_strides, elements, identity, to_axes


class Source(NamedTuple):
    """A strided view that starts where `tensor` does. Kernels take a pointer, so most views need never be made."""

    tensor: Tensor
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int  # Only its alignment counts.
    span: int  # A kernel may read any of so many bytes from there on.

    @staticmethod
    def of(tensor: Tensor) -> "Source":
        """An op's argument."""
        if tensor.is_contiguous():
            return Source.fresh(tensor, tensor.dtype, tensor.device, tensor.shape)._replace(address=tensor.data_ptr())
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        span = (last + 1) * tensor.itemsize
        return Source(tensor, tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.data_ptr(), span)

    @staticmethod
    def fresh(tensor: Tensor, dtype: torch.dtype, device: torch.device, shape: Sequence[int]) -> "Source":
        """The contiguous result of a step."""
        return Source(tensor, dtype, device, tuple(shape), dense_strides(shape), 0, elements(shape) * dtype.itemsize)

    def view(self) -> Tensor:
        """The step that makes it."""
        return step(Tensor.as_strided, self.tensor, self.shape, self.strides)

    def copied(self) -> "Source":
        copy = step(Tensor.clone, self.view(), memory_format=torch.contiguous_format)
        return Source.fresh(copy, self.dtype, self.device, self.shape)

    def resized(self, dim: int, size: int, stride: int) -> "Source":
        shape = (*self.shape[:dim], size, *self.shape[dim + 1 :])
        return self._replace(shape=shape, strides=(*self.strides[:dim], stride, *self.strides[dim + 1 :]))

    def narrow(self, dim: int, start: int, length: int) -> "Source":
        skipped = start * self.strides[dim] * self.dtype.itemsize
        tensor = step(torch.narrow, self.view(), dim, start, length)
        moved = self._replace(tensor=tensor, address=self.address + skipped, span=self.span - skipped)
        return moved.resized(dim, length, self.strides[dim])

    def in_codes(self, packing: int) -> tuple["Source", tuple[int, ...]]:
        """Itself or a copy, and its strides in codes. Packed rows have such only if their bytes are adjacent."""
        if packing == 1:
            return self, self.strides
        source = self if self.strides[-1] == 1 or self.shape[-1] == 1 else self.copied()
        return source, (*(stride * packing for stride in source.strides[:-1]), 1)

    def as_rows(self) -> tuple["Source", int]:
        """Itself or a copy whose rows are adjacent bytes and equally far apart, and that distance."""
        rows = to_axes(identity(self.shape[:-1]), self.strides)
        if len(rows) == 1 and (self.strides[-1] == 1 or self.shape[-1] == 1):
            return self, rows[0].stride
        return self.copied(), self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


def plan_bytes(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor of `dtype` as a Triton kernel takes it. Not every GPU has the float8 types, so those become uint8."""
    is_float8 = dtype.is_floating_point and dtype.itemsize == 1
    return step(Tensor.view, tensor, torch.uint8) if is_float8 else tensor  # type: ignore[arg-type]


class Scales(NamedTuple):
    """Arguments of an op."""

    scale: Tensor
    zero_point: Tensor | None
    block_shape: tuple[int, ...]
