"""The workload lines of the quantized ops."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, make_dataclass
from typing import Any

import torch

import autotune

from .._core import checks as _checks
from .._core.dtypes import as_integers
from . import api, checks, whole
from .formats import WHOLE, scale_shape, stored_shape
from .qtensor import QTensor
from .quantize import quantize, quantize_into


class _Checked(ABC):
    def __post_init__(self) -> None:
        try:  # On the meta device the call checks its arguments, and needs no memory.
            self.run(torch.device("meta"))
        except (RuntimeError, IndexError, TypeError) as error:
            raise ValueError(str(error).splitlines()[0]) from error

    @abstractmethod
    def run(self, device: torch.device) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Line(_Checked):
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
        return _CALLS[type(self).__name__](self, self.operand(self.shape, device))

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

    def index(self, dim: int, count: int, device: torch.device) -> torch.Tensor:
        size = self.shape[_checks.dimension("workload", "dim", dim, len(self.shape))]
        checks.not_negative("workload", "indices", (count,))
        if count and not size:
            raise IndexError(f"dim {dim} has size 0, so indices must be 0")
        return torch.randint(max(size, 1), (count,), device=device)


_CALLS: dict[str, Callable[[Any, QTensor], QTensor | torch.Tensor]] = {}


def _line(op: str, call: Callable[[Any, QTensor], QTensor | torch.Tensor], **keys: Any) -> None:
    """`call(line, q)` makes the call. `keys` has the types of the line's own keys."""
    fields: list[Any] = [*keys.items(), *[("dtype", torch.dtype | None, None)] * op.startswith("dequantize")]
    _CALLS[op] = call
    autotune.workload(op)(make_dataclass(op, fields, bases=(Line,), frozen=True, kw_only=True))


def _cat(line: Any, q: QTensor) -> QTensor:
    """Appends tensors that have these `sizes` along `dim`."""
    dim = _checks.dimension("workload", "dim", line.dim, len(line.shape))
    others = [line.operand((*line.shape[:dim], size, *line.shape[dim + 1 :]), q.device) for size in line.sizes]
    return api.quantized_cat([q, *others], dim)


def _by_counts(line: Any, q: QTensor) -> torch.Tensor:
    """An interleaving by a tensor of counts that add up to `indices`."""
    index = line.index(line.dim, line.indices, q.device)
    counts = index.new_zeros(line.shape[line.dim]).index_add_(0, index, torch.ones_like(index))
    return api.dequantize_repeat_interleave(q, counts, line.dim, dtype=line.dtype, output_size=line.indices)


@dataclass(frozen=True, kw_only=True)
class _Scheme(_Checked):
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
        q, sizes = QTensor.zeros(self.shape, self.format, **self.options, device=device), list(self.shape)
        sizes[_checks.dimension("workload", "dim", self.dim, q.ndim)] = self.length
        quantize_into(q, self.floats(sizes, device), self.dim, q.shape[self.dim] - self.length)


_SIZES = tuple[int, ...]
# These two go op by op, as compiled code does. A small eager call would skip the tuned kernel.
_line("quantized_repeat", lambda line, q: whole.repeat_op_by_op(q, tuple(line.repeats)), repeats=_SIZES)
_line(
    "quantized_repeat_interleave",
    lambda line, q: whole.interleave_op_by_op(q, line.repeats, line.dim, None),
    repeats=int,
    dim=int,
)
_line(
    "quantized_index_select",
    lambda line, q: api.quantized_index_select(q, line.dim, line.index(line.dim, line.indices, q.device)),
    dim=int,
    indices=int,
)
_line("quantized_cat", _cat, dim=int, sizes=_SIZES)
_line(
    "quantized_unfold",
    lambda line, q: api.quantized_unfold(q, line.dim, line.size, line.step),
    dim=int,
    size=int,
    step=int,
)
_line("dequantize", lambda line, q: api.dequantize(q, line.dtype))
_line("dequantize_repeat", lambda line, q: api.dequantize_repeat(q, line.repeats, dtype=line.dtype), repeats=_SIZES)
_line(
    "dequantize_repeat_interleave",
    lambda line, q: api.dequantize_repeat_interleave(q, line.repeats, line.dim, dtype=line.dtype),
    repeats=int,
    dim=int,
)
_line("dequantize_index_select", _by_counts, dim=int, indices=int)
