"""The workload lines of the quantized ops."""

from dataclasses import dataclass

import torch

import autotune

from .._core import checks as _checks
from .._core.dtypes import as_integers
from . import api, checks
from .formats import WHOLE, scale_shape, stored_shape
from .qtensor import QTensor


@dataclass(frozen=True, kw_only=True)
class _Line:
    """A call on a tensor of `shape`, which by default has one scale and no zero point."""

    format: str
    shape: tuple[int, ...]
    block_shape: tuple[int, ...] | None = None
    scale_dtype: torch.dtype = torch.float32
    zero_point_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        try:  # On the meta device the call checks its arguments, and needs no memory.
            self.run(torch.device("meta"))
        except (RuntimeError, IndexError, TypeError) as error:
            raise ValueError(str(error).splitlines()[0]) from error

    def nbytes(self) -> int:
        meta = torch.device("meta")
        return _nbytes(self.operand(self.shape, meta)) + 2 * _nbytes(self.call(meta))  # Tuning compares two results.

    def run(self, device: torch.device) -> None:
        self.call(device)

    def call(self, device: torch.device) -> QTensor | torch.Tensor:
        raise NotImplementedError

    def operand(self, shape: tuple[int, ...], device: torch.device) -> QTensor:
        op, block_shape = "workload", (WHOLE,) * len(shape) if self.block_shape is None else self.block_shape
        format = checks.known_format(op, self.format)
        checks.not_negative(op, "shape", shape)
        checks.packable(op, len(shape), format.packing)
        checks.blocks(op, block_shape, len(shape))
        data = torch.empty(stored_shape(shape, format.packing), dtype=format.stored_dtype, device=device)
        as_integers(data).random_(0x78)  # Finite in every format.
        scale = torch.rand(scale_shape(shape, block_shape), device=device).add_(0.5).to(self.scale_dtype)
        zero_point = None if self.zero_point_dtype is None else torch.ones_like(scale, dtype=self.zero_point_dtype)
        return QTensor.from_packed(data, scale, zero_point, format=self.format, block_shape=block_shape, shape=shape)

    def size_along(self, dim: int) -> int:
        return self.shape[_checks.dimension("workload", "dim", dim, len(self.shape))]


def _nbytes(value: QTensor | torch.Tensor) -> int:
    parts = (value.data, value.scale, value.zero_point) if isinstance(value, QTensor) else (value,)
    return sum(part.nbytes for part in parts if part is not None)


@autotune.workload("quantized_repeat")
@dataclass(frozen=True, kw_only=True)
class Repeat(_Line):
    repeats: tuple[int, ...]

    def call(self, device: torch.device) -> QTensor | torch.Tensor:
        return api.quantized_repeat(self.operand(self.shape, device), self.repeats)


@autotune.workload("quantized_repeat_interleave")
@dataclass(frozen=True, kw_only=True)
class RepeatInterleave(_Line):
    repeats: int
    dim: int

    def call(self, device: torch.device) -> QTensor | torch.Tensor:
        return api.quantized_repeat_interleave(self.operand(self.shape, device), self.repeats, self.dim)


@dataclass(frozen=True, kw_only=True)
class _Gather(_Line):
    """A gather of so many `indices`. An interleaving by a tensor of counts is one too."""

    dim: int
    indices: int

    def index(self, device: torch.device) -> torch.Tensor:
        checks.not_negative("workload", "indices", (self.indices,))
        if self.indices and not self.size_along(self.dim):
            raise IndexError(f"dim {self.dim} has size 0, so indices must be 0")
        return torch.randint(max(self.size_along(self.dim), 1), (self.indices,), device=device)

    def nbytes(self) -> int:
        return super().nbytes() + 8 * self.indices


@autotune.workload("quantized_index_select")
@dataclass(frozen=True, kw_only=True)
class IndexSelect(_Gather):
    def call(self, device: torch.device) -> QTensor | torch.Tensor:
        return api.quantized_index_select(self.operand(self.shape, device), self.dim, self.index(device))


@autotune.workload("quantized_cat")
@dataclass(frozen=True, kw_only=True)
class Cat(_Line):
    """Appends tensors that have these `sizes` along `dim`."""

    dim: int
    sizes: tuple[int, ...]

    def call(self, device: torch.device) -> QTensor | torch.Tensor:
        dim = _checks.dimension("workload", "dim", self.dim, len(self.shape))
        shapes = [self.shape, *((*self.shape[:dim], size, *self.shape[dim + 1 :]) for size in self.sizes)]
        return api.quantized_cat([self.operand(shape, device) for shape in shapes], dim)


@autotune.workload("quantized_unfold")
@dataclass(frozen=True, kw_only=True)
class Unfold(_Line):
    dim: int
    size: int
    step: int

    def call(self, device: torch.device) -> QTensor | torch.Tensor:
        return api.quantized_unfold(self.operand(self.shape, device), self.dim, self.size, self.step)


@autotune.workload("dequantize")
@dataclass(frozen=True, kw_only=True)
class Dequantize(_Line):
    dtype: torch.dtype | None = None

    def call(self, device: torch.device) -> QTensor | torch.Tensor:
        return api.dequantize(self.operand(self.shape, device), self.dtype)


@autotune.workload("dequantize_repeat")
@dataclass(frozen=True, kw_only=True)
class DequantizeRepeat(Dequantize):
    repeats: tuple[int, ...]

    def call(self, device: torch.device) -> QTensor | torch.Tensor:
        return api.dequantize_repeat(self.operand(self.shape, device), self.repeats, dtype=self.dtype)


@autotune.workload("dequantize_repeat_interleave")
@dataclass(frozen=True, kw_only=True)
class DequantizeRepeatInterleave(Dequantize):
    repeats: int
    dim: int

    def call(self, device: torch.device) -> QTensor | torch.Tensor:
        q = self.operand(self.shape, device)
        return api.dequantize_repeat_interleave(q, self.repeats, self.dim, dtype=self.dtype)


@autotune.workload("dequantize_index_select")
@dataclass(frozen=True, kw_only=True)
class DequantizeIndexSelect(_Gather):
    """`dequantize_repeat_interleave` with a tensor of counts that add up to `indices`."""

    dtype: torch.dtype | None = None

    def call(self, device: torch.device) -> QTensor | torch.Tensor:
        q, index = self.operand(self.shape, device), self.index(device)
        counts = index.new_zeros(self.size_along(self.dim)).index_add_(0, index, torch.ones_like(index))
        return api.dequantize_repeat_interleave(q, counts, self.dim, dtype=self.dtype, output_size=self.indices)
