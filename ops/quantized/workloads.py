"""The workload lines of the quantized ops."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import autotune

from .._core import checks as _checks
from .._core.dtypes import as_integers
from . import checks
from .cat import quantized_cat
from .dequantize import dequantize, dequantize_repeat, dequantize_repeat_interleave
from .formats import WHOLE, scale_shape, stored_shape
from .qtensor import QTensor
from .quantize import quantize, quantize_into
from .repeat import quantized_index_select, quantized_repeat, quantized_repeat_interleave
from .unfold import quantized_unfold


class Checked(ABC):
    def __post_init__(self) -> None:
        try:  # On the meta device the call checks its arguments, and needs no memory.
            self.run(torch.device("meta"))
        except (RuntimeError, IndexError, TypeError) as error:
            raise ValueError(str(error).splitlines()[0]) from error

    @abstractmethod
    def run(self, device: torch.device) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Line(Checked):
    """A call on a tensor of `shape`, which by default has one scale and no zero point."""

    format: str
    shape: tuple[int, ...]
    block_shape: tuple[int, ...] | None = None
    scale_dtype: torch.dtype = torch.float32
    zero_point_dtype: torch.dtype | None = None

    def nbytes(self) -> int:
        """With two results, which tuning compares."""
        meta = torch.device("meta")
        return self.operand(self.shape, meta).nbytes + 2 * self.call(meta).nbytes + 8 * getattr(self, "indices", 0)

    def run(self, device: torch.device) -> None:
        self.call(device)

    def call(self, device: torch.device) -> QTensor | torch.Tensor:
        return self.on(self.operand(self.shape, device))

    def on(self, q: QTensor) -> QTensor | torch.Tensor:
        raise NotImplementedError

    def operand(self, shape: tuple[int, ...], device: torch.device) -> QTensor:
        op = "workload"
        block_shape = (WHOLE,) * len(shape) if self.block_shape is None else self.block_shape
        format = checks.known_format(op, self.format)
        checks.not_negative(op, "shape", shape)
        checks.packable(op, len(shape), format.packing)
        checks.blocks(op, block_shape, len(shape))
        data = torch.empty(stored_shape(shape, format.packing), dtype=format.stored_dtype, device=device)
        as_integers(data).random_(0x78)  # Finite in every format.
        scale = torch.rand(scale_shape(shape, block_shape), device=device).add_(0.5).to(self.scale_dtype)
        zero_point = None if self.zero_point_dtype is None else torch.ones_like(scale, dtype=self.zero_point_dtype)
        return QTensor.from_packed(data, scale, zero_point, format=self.format, block_shape=block_shape, shape=shape)


@autotune.workload("quantized_repeat")
class _Repeat(Line):
    repeats: tuple[int, ...]

    def on(self, q: QTensor) -> QTensor | torch.Tensor:
        return quantized_repeat(q, self.repeats)


@autotune.workload("quantized_repeat_interleave")
class _Interleave(Line):
    repeats: int
    dim: int

    def on(self, q: QTensor) -> QTensor | torch.Tensor:
        return quantized_repeat_interleave(q, self.repeats, self.dim)


@autotune.workload("quantized_index_select")
class _Select(Line):
    dim: int
    indices: int

    def index(self, device: torch.device) -> torch.Tensor:
        size = self.shape[_checks.dimension("workload", "dim", self.dim, len(self.shape))]
        checks.not_negative("workload", "indices", (self.indices,))
        if self.indices and not size:
            raise IndexError(f"dim {self.dim} has size 0, so indices must be 0")
        return torch.randint(max(size, 1), (self.indices,), device=device)

    def on(self, q: QTensor) -> QTensor | torch.Tensor:
        return quantized_index_select(q, self.dim, self.index(q.device))


@autotune.workload("quantized_cat")
class _Cat(Line):
    """Appends tensors that have these `sizes` along `dim`."""

    dim: int
    sizes: tuple[int, ...]

    def on(self, q: QTensor) -> QTensor:
        dim = _checks.dimension("workload", "dim", self.dim, len(self.shape))
        others = [self.operand((*self.shape[:dim], size, *self.shape[dim + 1 :]), q.device) for size in self.sizes]
        return quantized_cat([q, *others], dim)


@autotune.workload("quantized_unfold")
class _Unfold(Line):
    dim: int
    size: int
    step: int

    def on(self, q: QTensor) -> QTensor:
        return quantized_unfold(q, self.dim, self.size, self.step)


@autotune.workload("dequantize")
class _Dequantize(Line):
    dtype: torch.dtype | None = None

    def on(self, q: QTensor) -> torch.Tensor:
        return dequantize(q, self.dtype)


@autotune.workload("dequantize_repeat")
class _DequantizeRepeat(_Repeat):
    dtype: torch.dtype | None = None

    def on(self, q: QTensor) -> torch.Tensor:
        return dequantize_repeat(q, self.repeats, dtype=self.dtype)


@autotune.workload("dequantize_repeat_interleave")
class _DequantizeInterleave(_Interleave):
    dtype: torch.dtype | None = None

    def on(self, q: QTensor) -> torch.Tensor:
        return dequantize_repeat_interleave(q, self.repeats, self.dim, dtype=self.dtype)


@autotune.workload("dequantize_index_select")
class _DequantizeSelect(_Select):
    """An interleaving by a tensor of counts that add up to `indices`."""

    dtype: torch.dtype | None = None

    def on(self, q: QTensor) -> torch.Tensor:
        index = self.index(q.device)
        counts = index.new_zeros(self.shape[self.dim]).index_add_(0, index, torch.ones_like(index))
        return dequantize_repeat_interleave(q, counts, self.dim, dtype=self.dtype, output_size=self.indices)


@dataclass(frozen=True, kw_only=True)
class _Scheme(Checked):
    """A call on a tensor of `shape` in the scheme that `quantize` has for these keys, and on floats of `dtype`."""

    format: str
    shape: tuple[int, ...]
    block_shape: tuple[int, ...] | None = None
    symmetric: bool = True
    scale_dtype: torch.dtype = torch.float32
    dtype: torch.dtype = torch.float32

    @property
    def options(self) -> dict[str, Any]:
        block_shape = (WHOLE,) * len(self.shape) if self.block_shape is None else self.block_shape
        return {"block_shape": block_shape, "symmetric": self.symmetric, "scale_dtype": self.scale_dtype}

    def floats(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, device=device)

    def nbytes(self) -> int:
        return 12 * math.prod(self.shape)


@autotune.workload("quantize")
@dataclass(frozen=True, kw_only=True)
class _Quantize(_Scheme):
    def run(self, device: torch.device) -> None:
        quantize(self.floats(self.shape, device), self.format, **self.options)


@autotune.workload("quantize_into")
@dataclass(frozen=True, kw_only=True)
class _QuantizeInto(_Scheme):
    dim: int
    length: int = 1

    def run(self, device: torch.device) -> None:
        q = QTensor.zeros(self.shape, self.format, **self.options, device=device)
        sizes = list(self.shape)
        sizes[_checks.dimension("workload", "dim", self.dim, q.ndim)] = self.length
        quantize_into(q, self.floats(sizes, device), self.dim, q.shape[self.dim] - self.length)
