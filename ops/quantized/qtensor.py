"""`QTensor`, with its methods and its form in files."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _migrations
from .._core.dtypes import E8M0
from .._core.jit_trace import refuse, traced_whole
from . import codes as _codes
from . import layouts, native, slices
from .copy import own_copy
from .formats import FORMATS, padding_of

_FILE_VERSION = 1


@dataclass(frozen=True, init=False, eq=False, repr=False)
class QTensor:
    """Codes with a scale and a zero point for each block of them. An element is `(code - zero_point) * scale`.

    Make one with `ops.quantize`, `zeros`, `from_codes`, `from_packed` or `from_torch`.

    Attributes:
        data: The codes. Sub-byte ones are packed into uint8 along the last dimension, low bits first, and each row
            starts on a byte.
        scale: A float for each block: `ceil(size / block)` along each dimension, and 1 for a block of -1. It may
            also be a power of two, in `torch.float8_e8m0fnu`.
        zero_point: Integers or floats in the shape of `scale`, or `None` for zeros.
        format: `int8`, `uint8`, `int32`, `int4`, `uint4`, `uint2`, `float8_e4m3fn`, `float8_e5m2` or `float4_e2m1fn`.
        block_shape: For each dimension, how many elements share a scale, or -1 for all of them.
        padding: The empty slots at the end of a packed row. It stands in for the shape, which a trace may vary.
        is_centred: Whether it is symmetric although it has zero points, as an unsigned format does. A write keeps that.
        read_only: Whether `ops.quantize_into` refuses it, as a slice or windows of another tensor in which a write
            would not land exactly. Pytrees and files keep this, and `clone` drops it.

    Example:
        >>> q = ops.quantize(torch.ones(2, 5), "int4", block_shape=(1, 4))
        >>> q.shape, q.data.shape, q.scale.shape
        (torch.Size([2, 5]), torch.Size([2, 3]), torch.Size([2, 2]))
    """

    data: Tensor
    scale: Tensor
    zero_point: Tensor | None
    format: str
    block_shape: tuple[int, ...]
    padding: int = 0
    is_centred: bool = False
    read_only: bool = False

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        zero_point: Tensor | None,
        format: str,
        block_shape: tuple[int, ...],
        padding: int = 0,
        is_centred: bool = False,
        read_only: bool = False,
    ) -> None:
        """It checks nothing, as pytrees put anything here. A frozen dataclass's own takes three times as long."""
        fields = self.__dict__
        fields["data"] = data
        fields["scale"] = scale
        fields["zero_point"] = zero_point
        fields["format"] = format
        fields["block_shape"] = block_shape
        fields["padding"] = padding
        fields["is_centred"] = is_centred
        fields["read_only"] = read_only

    @property
    def shape(self) -> torch.Size:
        """It counts codes, where that of `data` counts bytes if they are packed."""
        stored = self.data.shape
        packing = FORMATS[self.format].packing
        return stored if packing == 1 else torch.Size((*stored[:-1], stored[-1] * packing - self.padding))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def nbytes(self) -> int:
        """Of the codes, scales and zero points together."""
        return sum([part.numel() * part.element_size() for part in leaves_of(self)])

    @staticmethod
    def zeros(
        shape: Sequence[int],
        format: str,
        *,
        block_shape: Sequence[int],
        symmetric: bool = True,
        scale_dtype: torch.dtype = torch.float32,
        device: torch.device | str | int | None = None,
    ) -> "QTensor":
        """Zeros of `shape` in the scheme that `ops.quantize` has for these arguments: room for `ops.quantize_into`.

        Raises:
            RuntimeError: The format is unknown, `block_shape` does not fit `shape`, or float codes are not symmetric.

        Example:
            >>> ops.QTensor.zeros((8, 64), "int4", block_shape=(1, 32), scale_dtype=torch.float16).nbytes
            288
        """
        layout = layouts.of_zeros("QTensor.zeros", shape, format, block_shape, symmetric, scale_dtype)
        shape, data_shape, counts, block_shape = layout
        known = FORMATS[format]
        data = torch.zeros(data_shape, dtype=known.stored_dtype, device=device)
        if scale_dtype == E8M0 and symmetric and known.centre:  # No such scale is 0, so the codes must be.
            data.fill_(sum([known.centre << shift for shift in range(0, 8, known.bits)]))
        scale = torch.zeros(counts, dtype=scale_dtype, device=device)
        zero_point = torch.full_like(scale, known.centre if symmetric else 0, dtype=known.zero_point_dtype)
        return in_scheme(data, scale, zero_point, format, block_shape, shape, symmetric)

    @staticmethod
    @traced_whole
    def from_codes(
        codes: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, format: str, block_shape: Sequence[int]
    ) -> "QTensor":
        """From one code for each element: integers, floats of a float8 format's own dtype, or float4's bit patterns.

        `scale` and `zero_point` have `ceil(size / block)` elements along each dimension, and 1 for a block of -1.
        It shares all parts if the codes have the stored dtype and are not packed. Otherwise it copies all, but for
        scales and zero points that need a gradient, which it goes on following.

        Raises:
            RuntimeError: The format is unknown, a code is outside its range, or the scales do not fit the blocks.

        Example:
            >>> codes, scale = torch.tensor([[-8, 7, 1]]), torch.tensor([[0.5]])
            >>> ops.dequantize(ops.QTensor.from_codes(codes, scale, format="int4", block_shape=(-1, -1)))
            tensor([[-4.0000,  3.5000,  0.5000]])
        """
        block_shape, padding = layouts.of_codes("QTensor.from_codes", codes, scale, zero_point, format, block_shape)
        known = FORMATS[format]
        if known.packing == 1 and codes.dtype == known.dtype:
            return QTensor(codes.detach() if codes.requires_grad else codes, scale, zero_point, format, block_shape)
        if not scale.requires_grad:
            scale = own_copy(scale)
        if zero_point is not None and not zero_point.requires_grad:
            zero_point = own_copy(zero_point)
        return QTensor(_codes.pack(codes, known.packing, format), scale, zero_point, format, block_shape, padding)

    @staticmethod
    @traced_whole
    def from_packed(
        data: Tensor,
        scale: Tensor,
        zero_point: Tensor | None = None,
        *,
        format: str,
        block_shape: Sequence[int],
        shape: Sequence[int],
    ) -> "QTensor":
        """From codes that are laid out as `QTensor.data` is, without a copy. `shape` counts codes, not bytes.

        The scales and zero points are as for `from_codes`.

        Raises:
            RuntimeError: The format is unknown, `data` does not hold `shape`, or the scales do not fit the blocks.

        Example:
            >>> data = torch.tensor([0x21, 0x03], dtype=torch.uint8)
            >>> ops.QTensor.from_packed(data, torch.ones(1), format="uint4", block_shape=(-1,), shape=(3,)).codes()
            tensor([1, 2, 3], dtype=torch.uint8)
        """
        return _assembled("QTensor.from_packed", data, scale, zero_point, format, block_shape, shape)

    @staticmethod
    @traced_whole
    def from_torch(native: Tensor) -> "QTensor":
        """A copy of one of PyTorch's quantized tensors.

        A per-tensor scale becomes float32, which is what PyTorch computes with. Per-channel scales keep their dtype.

        Raises:
            TypeError: `native` is not a quantized tensor.

        Example:
            >>> ops.QTensor.from_torch(torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)).codes()
            tensor([2, 2], dtype=torch.int8)
        """
        return _from_torch(native)

    @traced_whole
    def to_torch(self) -> Tensor:
        """A copy, as one of PyTorch's quantized tensors.

        Raises:
            RuntimeError: PyTorch has no dtype for the format, or the scales vary along more than one dimension.

        Example:
            >>> ops.quantize(torch.tensor([127.0, -3.0])).to_torch().int_repr()
            tensor([127,  -3], dtype=torch.int8)
        """
        return native.to_torch(mapped("QTensor.to_torch", own_copy, self))

    @traced_whole
    def codes(self) -> Tensor:
        """One code for each element: int8 for `int4`, uint8 for the other packed formats, and otherwise `data` itself.

        Those of `float4_e2m1fn` are bit patterns: 0 to 7 for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, plus 8 for a minus sign.

        Example:
            >>> ops.quantize(torch.tensor([1.0, -2.0, 7.0]), "int4").codes()
            tensor([ 1, -2,  7], dtype=torch.int8)
        """
        known = FORMATS[self.format]
        return _codes.unpack(self.data, known.packing, self.padding, known.dtype) if known.packing > 1 else self.data

    @traced_whole
    def narrow(self, dim: int, start: int, length: int) -> "QTensor":
        """As `Tensor.narrow`. It is a view if it starts on a block and on a byte, and otherwise a copy.

        A copy is `read_only`, and so is a view that holds only a part of some block.

        Raises:
            IndexError: `dim` or `start` is out of range.
            RuntimeError: `length` is negative, or reaches beyond the dimension.

        Example:
            >>> ops.quantize(torch.tensor([1.0, 2.0, 7.0]), "int4").narrow(0, 1, 2).codes()
            tensor([2, 7], dtype=torch.int8)
        """
        op = "QTensor.narrow"
        parts = (self.data, self.scale, self.zero_point, self.padding, self.format, self.block_shape)
        shape, cut = layouts.narrowed(op, *parts, dim, start, length)
        return QTensor(*slices.sliced(op, self, shape, [cut]))

    def __getitem__(self, key: Any) -> "QTensor":
        """Takes ints, `...` and slices of step 1, each as `narrow` does.

        Raises:
            IndexError: An int is out of range, or there are more indices than dimensions.
            RuntimeError: A slice has another step.
            TypeError: An index is of another type, such as a tensor.

        Example:
            >>> ops.quantize(torch.tensor([[1.0, 2.0, 7.0]]), "int4")[0, 1:].codes()
            tensor([2, 7], dtype=torch.int8)
        """
        op = "QTensor.__getitem__"
        refuse(op, "the bounds of a slice")
        shape = layouts.checked_shape(
            op, self.data, self.scale, self.zero_point, self.padding, self.format, self.block_shape
        )
        return QTensor(*slices.sliced(op, self, shape, slices.cuts_of(op, shape, key)))

    @traced_whole
    def clone(self) -> "QTensor":
        """A contiguous copy that shares no memory with it, and so takes any write.

        Example:
            >>> q = ops.quantize(torch.ones(2))
            >>> ops.quantize_into(q.clone(), torch.zeros(2), 0, 0)
            >>> ops.dequantize(q)
            tensor([1., 1.])
        """
        return mapped("QTensor.clone", own_copy, self)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "QTensor":
        """The same tensor on `device`.

        Raises:
            TypeError: `device` is no device, but a dtype for instance.

        Example:
            >>> ops.quantize(torch.ones(2)).to("meta")
            QTensor(format='int8', shape=(2,), block_shape=(-1,), device='meta')
        """
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"QTensor.to: device must be a device, got {type(device).__name__}; see ops.dequantize")
        moved = mapped("QTensor.to", lambda part: part.to(device, non_blocking=non_blocking), self)
        return self if moved.device == self.device else moved

    def __repr__(self) -> str:
        if not isinstance(self.data, Tensor):  # `tree_map` may put anything here.
            return f"QTensor({', '.join(f'{name}={getattr(self, name)!r}' for name in FIELDS)})"
        return (
            f"QTensor(format={self.format!r}, shape={tuple(self.shape)}, block_shape={self.block_shape}, "
            f"device='{self.device}')"
        )

    def __getstate__(self) -> dict[str, Any]:
        """The fields, with the shape for the padding."""
        state = {"version": _FILE_VERSION} | {name: getattr(self, name) for name in FIELDS if name != "padding"}
        # A slice may hold its source's very `scale`. Plain pickle would keep that one object, and part their codes.
        for name, part in zip(FIELDS, leaves_of(self), strict=False):
            state[name] = part if part.requires_grad else part.detach()
        return state | {"shape": tuple(self.shape)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        op = "loading a QTensor"
        if state.get("version") != _FILE_VERSION:
            raise RuntimeError(f"{op}: it has version {state.get('version')}, expected {_FILE_VERSION}")
        if missing := [name for name in _REQUIRED_KEYS if name not in state]:
            raise RuntimeError(f"{op}: it lacks {', '.join(missing)}")
        q = _assembled(op, *(state[name] for name in _REQUIRED_KEYS))
        if "read_only" not in state and _migrations.needs_own_memory(leaves_of(q), q.shape, q.block_shape):
            q = mapped(op, own_copy, q)
        vars(self).update(vars(q), **{name: state.get(name) is True for name in FLAGS})


Quantized = TypeVar("Quantized", QTensor, Tensor)
"""A function of either gives the same."""

FIELDS = tuple(field.name for field in dataclasses.fields(QTensor))
FLAGS = tuple(field.name for field in dataclasses.fields(QTensor) if field.type is bool)
_REQUIRED_KEYS = (*(name for name in FIELDS if name not in ("padding", *FLAGS)), "shape")

QTensor.__module__ = "ops"  # The name that files hold.
torch.serialization.add_safe_globals([QTensor])


def leaves_of(q: QTensor) -> list[Any]:
    """A missing zero point is none, because `torch.export` takes only tensors from a registered node."""
    return [q.data, q.scale] if q.zero_point is None else [q.data, q.scale, q.zero_point]


def as_qtensor(op: str, given: Any, name: str = "q") -> QTensor:
    """`given`, or one that reads PyTorch's quantized tensor. It is fit to choose blocks by; the op checks the rest."""
    if not isinstance(given, QTensor):
        if not (isinstance(given, Tensor) and given.is_quantized):
            found = native.described(given)
            raise TypeError(f"{op}: {name} must be a QTensor or one of PyTorch's quantized tensors, got {found}")
        return QTensor(*native.fields_of(given))
    data = given.data
    scale = given.scale
    are_tensors = isinstance(data, Tensor) and isinstance(scale, Tensor)
    if not (are_tensors and 0 < data.ndim == scale.ndim == len(given.block_shape) and given.format in FORMATS):
        layouts.checked_shape(op, data, scale, given.zero_point, given.padding, given.format, given.block_shape)
    return given


def mapped(op: str, function: Callable[[Tensor], Tensor], q: QTensor) -> QTensor:
    """Checks `q`, and maps its tensors. The result takes any write, so `function` must copy if `q` is `read_only`."""
    layouts.checked_shape(op, q.data, q.scale, q.zero_point, q.padding, q.format, q.block_shape)
    zero_point = None if q.zero_point is None else function(q.zero_point)
    block_shape = tuple(map(operator.index, q.block_shape))  # Dynamo makes symbols of a dataclass's ints.
    return QTensor(function(q.data), function(q.scale), zero_point, q.format, block_shape, q.padding, q.is_centred)


def in_scheme(
    data: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    format: str,
    block_shape: tuple[int, ...],
    shape: Sequence[int],
    symmetric: bool,
) -> QTensor:
    """A `QTensor` from parts of our own making. Symmetric, signed codes keep no zero points."""
    known = FORMATS[format]
    kept = None if symmetric and not known.centre else zero_point
    padding = padding_of(shape, known.packing)
    return QTensor(data, scale, kept, format, block_shape, padding, symmetric and kept is not None)


def _from_torch(given: Any) -> QTensor:
    op = "QTensor.from_torch"
    if not (isinstance(given, Tensor) and given.is_quantized):
        raise TypeError(f"{op}: native must be a quantized tensor, got {native.described(given)}")
    return mapped(op, own_copy, QTensor(*native.fields_of(given)))


def _assembled(op: str, data: Any, scale: Any, zero_point: Any, format: Any, block_shape: Any, shape: Any) -> QTensor:
    block_shape, padding = layouts.of_packed(op, data, scale, zero_point, format, block_shape, shape)
    return QTensor(data.detach() if data.requires_grad else data, scale, zero_point, format, block_shape, padding)
