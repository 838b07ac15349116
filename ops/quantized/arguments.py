"""Turns the arguments of a public function into those of the ops, and their results back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks as _checks
from .._core.define import Op
from . import checks, coding, native
from .formats import FORMATS, padding_of
from .parts import Scales
from .qtensor import QTensor, borrowed_from, plain_blocks


class Operand(NamedTuple):
    """A checked quantized argument of the function `op`."""

    op: str
    data: Tensor
    packing: int
    padding: int
    format: str
    shape: tuple[int, ...]
    scales: Scales
    native: Tensor | None  # The argument, if it was one of PyTorch's quantized tensors.
    is_centred: bool

    @property
    def codes(self) -> tuple[Tensor, int, int]:
        """The leading arguments of a copying op."""
        return self.data, self.packing, self.padding

    def dimension(self, name: str, dim: Any) -> int:
        return _checks.dimension(self.op, name, dim, len(self.shape))

    def length_after(self, dim: int, size: int) -> int:
        """The length of a row once `dim` has `size`."""
        return size if dim == len(self.shape) - 1 else self.shape[-1]

    def result(self, data: Tensor, scales: Scales, length: int, new_dims: int = 0, read_only: bool = False) -> Any:
        """A tensor of the argument's kind, with rows of `length` codes."""
        scale, zero_point, block_shape = scales
        padding = padding_of((length,), self.packing)
        q = QTensor(data, scale, zero_point, self.format, block_shape, padding, self.is_centred, read_only)
        return q if self.native is None else native.restore(self.op, q, self.native, new_dims)

    def dequantize(self, fused: Op, copy: Op, dtype: Any, *how: Any) -> Tensor:
        """The values, moved as `how` says. `copy` is the op that moves them alike without dequantizing."""
        scale, zero_point, block_shape = self.scales
        if dtype is None:
            dtype = scale.dtype if self.native is None else torch.float32
        checks.result_dtype(self.op, dtype)
        if self.native is not None and native.rounds_otherwise(self.native):
            return copy(self.native.dequantize().to(dtype), 1, 0, *how)
        return fused(self.data, scale, zero_point, self.padding, self.format, block_shape, dtype, *how)


def of_tensors(op: str, name: str, q: QTensor) -> QTensor:
    """For a function that reads the parts before its op checks them. The constructor checks nothing."""
    for part, value in (("data", q.data), ("scale", q.scale), ("zero_point", q.zero_point)):
        if not isinstance(value, Tensor) and (value is not None or part != "zero_point"):
            raise _checks.wrong_type(op, f"{name}.{part}", value, "a Tensor")
    return q


def as_qtensor(op: str, name: str, given: Any) -> QTensor:
    if isinstance(given, QTensor):
        return given
    if not native.is_native(given):
        kind = native.described(given)
        raise TypeError(f"{op}: {name} must be a QTensor or one of PyTorch's quantized tensors, got {kind}")
    return borrowed_from(given)


def operand(op: str, given: Any, name: str = "q") -> Operand:
    q = as_qtensor(op, name, given)
    original, block_shape = None if isinstance(given, QTensor) else given, plain_blocks(q)
    shape = checks.layout(op, q.data, q.scale, q.zero_point, q.padding, q.format, block_shape)
    packing = FORMATS[q.format].packing
    scales = Scales(q.scale, q.zero_point, block_shape)
    return Operand(
        op, q.data, packing, q.padding if packing > 1 else 0, q.format, shape, scales, original, q.is_centred
    )


def for_cat(op: str, natives: Sequence[Tensor]) -> list[QTensor]:
    """The parts, sharing their scales where these are equal, so that the result does not repeat them."""
    first, parts = natives[0], [borrowed_from(each) for each in natives]
    for number, each in enumerate(natives):
        if each.qscheme() != first.qscheme() or (
            native.is_per_tensor(first)
            and (each.q_scale(), each.q_zero_point()) != (first.q_scale(), first.q_zero_point())
        ):
            raise RuntimeError(
                f"{op}: qs[{number}] has another quantizer than qs[0], expected the same; {native.ADVICE}"
            )
    scale, zero_point = parts[0].scale, parts[0].zero_point

    def shared(part: QTensor) -> QTensor:
        assert part.zero_point is not None
        assert zero_point is not None
        if part.device == scale.device and part.scale.equal(scale) and part.zero_point.equal(zero_point):
            return QTensor(part.data, scale, zero_point, part.format, part.block_shape, part.padding)
        return part

    return [shared(part) for part in parts]


def repeat_counts(op: str, repeats: Sequence[Any], ndim: int) -> tuple[int, ...]:
    """The counts, whether they were given one by one or as a sequence."""
    nested = len(repeats) == 1 and isinstance(repeats[0], (tuple, list))
    counts = checks.integers(op, "repeats", repeats[0] if nested else repeats)
    checks.repeats(op, counts, ndim)
    return counts


def interleaving(source: Operand, repeats: Any, dim: int, output_size: Any) -> int | Tensor:
    """One count for all slices, or else the index of the slices that make the result."""
    op, size = source.op, source.shape[dim]
    if output_size is not None:
        output_size = _checks.integer(op, "output_size", output_size)
        checks.not_negative(op, "output_size", (output_size,))
    if not isinstance(repeats, Tensor):
        count = _checks.integer(op, "repeats", repeats)
        checks.not_negative(op, "repeats", (count,))
        if output_size is not None and output_size != size * count:
            raise RuntimeError(f"{op}: output_size is {output_size}, expected {size * count}")
        return count
    checks.index_vector(op, "repeats", repeats, source.data)
    if repeats.numel() != size and repeats.numel() != 1:
        raise RuntimeError(f"{op}: repeats has {repeats.numel()} counts, expected 1 or the size of dim {dim}, {size}")
    return coding.interleave_index(repeats.expand(size), output_size, op)
