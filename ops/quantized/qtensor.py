"""`QTensor`, and how it passes through pytrees and files."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core import checks as _checks
from .._core.dtypes import INTEGERS
from .._core.jit_trace import refuse, traced_whole
from .._torch_private.symbolic import holds_for_all
from .._torch_private.tensors import pytree
from . import checks, coding, released, slices
from .formats import FORMATS, code_shape, padding_of, scale_shape, stored_shape
from .native import parts_of, to_torch
from .parts import Parts, Scales, own_copy

_FILE_VERSION = 1
_FIELDS = ("data", "scale", "zero_point", "format", "block_shape")


@dataclass(frozen=True, eq=False, repr=False)
class QTensor:
    """Codes with a scale and a zero point for each block of them. An element is `(code - zero_point) * scale`.

    Make one with `ops.quantize`, `zeros`, `from_codes`, `from_packed` or `from_torch`.

    Attributes:
        data: The codes. Sub-byte ones are packed into uint8 along the last dimension, low bits first, and each row
            starts on a byte.
        scale: A float for each block: `ceil(size / block)` along each dimension, and 1 for a block of -1.
        zero_point: Integers or floats in the shape of `scale`, or `None` for zeros.
        format: `int8`, `uint8`, `int32`, `int4`, `uint4`, `uint2`, `float8_e4m3fn` or `float8_e5m2`.
        block_shape: For each dimension, how many elements share a scale, or -1 for all of them.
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
    # The empty places at the end of a packed row. It stands in for the shape, which a trace must be free to vary.
    padding: int = 0
    is_centred: bool = False
    read_only: bool = False

    @property
    def shape(self) -> torch.Size:
        """It counts codes, where that of `data` counts bytes if they are packed."""
        return torch.Size(code_shape(self.data, FORMATS[self.format].packing, self.padding))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def nbytes(self) -> int:
        """Of the codes, scales and zero points together."""
        return sum([part.numel() * part.element_size() for part in _flatten(self)[0]])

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
            RuntimeError: The format is unknown, `block_shape` does not fit `shape`, or float8 is not symmetric.

        Example:
            >>> ops.QTensor.zeros((8, 64), "int4", block_shape=(1, 32), scale_dtype=torch.float16).nbytes
            288
        """
        op = "QTensor.zeros"
        shape, block_shape = checks.integers(op, "shape", shape), static_blocks(op, block_shape)
        checks.not_negative(op, "shape", shape)
        checks.countable(op, shape)
        _checks.flag(op, "symmetric", symmetric)
        known = checks.scheme(op, len(shape), symmetric, format, block_shape, scale_dtype)
        data = torch.zeros(stored_shape(shape, known.packing), dtype=known.stored_dtype, device=device)
        scale = torch.zeros(scale_shape(shape, block_shape), dtype=scale_dtype, device=device)
        zero_point = torch.full_like(scale, known.centre if symmetric else 0, dtype=known.zero_point_dtype)
        return in_scheme(data, scale, zero_point, format, block_shape, shape, symmetric)

    @staticmethod
    @traced_whole
    def from_codes(
        codes: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, format: str, block_shape: Sequence[int]
    ) -> "QTensor":
        """From one code for each element: integers, or floats of a float8 format's own dtype.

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
        op = "QTensor.from_codes"
        known = checks.known_format(op, format)
        _checks.tensor(op, "codes", codes, (known.dtype,) if known.dtype.is_floating_point else INTEGERS)
        if known.packing == 1 and codes.dtype == known.dtype:
            return assemble(op, codes, scale, zero_point, format, block_shape, codes.shape)
        q = assemble(op, coding.pack(codes, known.packing, format), scale, zero_point, format, block_shape, codes.shape)
        scales = Scales(scale, zero_point, q.block_shape)
        scales = scales.map(lambda part: part if part.requires_grad else own_copy(part))
        return QTensor(q.data, scales.scale, scales.zero_point, format, q.block_shape, q.padding)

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
        return assemble("QTensor.from_packed", data, scale, zero_point, format, block_shape, shape)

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
        return borrowed_from(native)._map(own_copy)

    @traced_whole
    def to_torch(self) -> Tensor:
        """A copy, as one of PyTorch's quantized tensors.

        Raises:
            RuntimeError: PyTorch has no dtype for the format, or the scales vary along more than one dimension.

        Example:
            >>> ops.quantize(torch.tensor([127.0, -3.0])).to_torch().int_repr()
            tensor([127,  -3], dtype=torch.int8)
        """
        self._check("QTensor.to_torch")
        return to_torch(self._map(own_copy))

    @traced_whole
    def codes(self) -> Tensor:
        """One code for each element: int8 for `int4`, uint8 for `uint4` and `uint2`, and otherwise `data` itself.

        Example:
            >>> ops.quantize(torch.tensor([1.0, -2.0, 7.0]), "int4").codes()
            tensor([ 1, -2,  7], dtype=torch.int8)
        """
        known = FORMATS[self.format]
        return coding.unpack(self.data, known.packing, self.padding, known.dtype) if known.packing > 1 else self.data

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
        whole = self._whole(op := "QTensor.narrow")
        dim, length = _checks.dimension(op, "dim", dim, self.ndim), _checks.integer(op, "length", length)
        start = slices.start_of(op, dim, whole.parts.shape[dim], _checks.integer(op, "start", start), length)
        return self._with(slices.narrow(whole, dim, start, length))

    def __getitem__(self, key: Any) -> "QTensor":
        """Takes ints, `...` and slices of step 1, each as `narrow` does.

        Raises:
            IndexError: An int is out of range, or there are more indices than dimensions.
            RuntimeError: A slice has another step.
            TypeError: An index is of another kind, such as a tensor.

        Example:
            >>> ops.quantize(torch.tensor([[1.0, 2.0, 7.0]]), "int4")[0, 1:].codes()
            tensor([2, 7], dtype=torch.int8)
        """
        refuse(op := "QTensor.__getitem__", "the bounds of a slice")
        return self._with(slices.subscript(op, self._whole(op), key))

    @traced_whole
    def clone(self) -> "QTensor":
        """A contiguous copy that shares no memory with it, and so takes any write.

        Example:
            >>> q = ops.quantize(torch.ones(2))
            >>> ops.quantize_into(q.clone(), torch.zeros(2), 0, 0)
            >>> ops.dequantize(q)
            tensor([1., 1.])
        """
        self._check("QTensor.clone")
        return self._map(own_copy)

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
        self._check("QTensor.to")
        moved = self._map(lambda part: part.to(device, non_blocking=non_blocking))
        return self if moved.device == self.device else moved

    def _map(self, function: Callable[[Tensor], Tensor]) -> "QTensor":
        """A tensor that takes any write, so `function` must copy the parts of one that is `read_only`."""
        scales = Scales(self.scale, self.zero_point, plain_blocks(self)).map(function)
        return QTensor(function(self.data), *scales[:2], self.format, scales[2], self.padding, self.is_centred)

    def _whole(self, op: str) -> slices.Slice:
        self._check(op)
        scales = Scales(self.scale, self.zero_point, plain_blocks(self))
        return slices.Slice(Parts(self.data, self.padding, self.format, scales), self.read_only)

    def _with(self, piece: slices.Slice) -> "QTensor":
        (data, padding, format, (scale, zero_point, block_shape)), read_only = piece
        return QTensor(data, scale, zero_point, format, block_shape, padding, self.is_centred, read_only)

    def _check(self, op: str) -> None:
        checks.layout(op, self.data, self.scale, self.zero_point, self.padding, self.format, self.block_shape)

    def __repr__(self) -> str:
        if not isinstance(self.data, Tensor):  # `tree_map` may put anything here.
            return f"QTensor({', '.join(f'{name}={getattr(self, name)!r}' for name in _FIELDS)})"
        return (
            f"QTensor(format={self.format!r}, shape={tuple(self.shape)}, block_shape={self.block_shape}, "
            f"device='{self.device}')"
        )

    def __getstate__(self) -> dict[str, Any]:
        state = {"version": _FILE_VERSION} | {name: getattr(self, name) for name in _FIELDS}
        # A slice may hold its source's very `scale`. Plain pickle would keep that one object, and part their codes.
        for name, part in zip(_FIELDS, _flatten(self)[0], strict=False):
            state[name] = part if part.requires_grad else part.detach()
        return state | {"shape": tuple(self.shape), "is_centred": self.is_centred, "read_only": self.read_only}

    def __setstate__(self, state: dict[str, Any]) -> None:
        op = "loading a QTensor"
        if state.get("version") != _FILE_VERSION:
            raise RuntimeError(f"{op}: it has version {state.get('version')}, expected {_FILE_VERSION}")
        if missing := [name for name in (*_FIELDS, "shape") if name not in state]:
            raise RuntimeError(f"{op}: it lacks {', '.join(missing)}")
        q = assemble(op, *(state[name] for name in (*_FIELDS, "shape")))
        if "read_only" not in state and released.needs_own_memory(_flatten(q)[0], q.shape, q.block_shape):
            q = q._map(own_copy)
        vars(self).update(vars(q), is_centred=state.get("is_centred") is True, read_only=state.get("read_only") is True)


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


def borrowed_from(native: Tensor) -> QTensor:
    """For reading only: it may share the codes of PyTorch's quantized tensor, and not its scale."""
    return assemble("QTensor.from_torch", *parts_of(native))


def plain_blocks(q: QTensor) -> tuple[int, ...]:
    """Dynamo makes symbols of a dataclass's ints, but a trace holds for one block layout."""
    return tuple([operator.index(block) for block in q.block_shape])


def static_blocks(op: str, block_shape: Any) -> tuple[int, ...]:
    """`block_shape` as plain ints: a trace holds for one block layout."""
    return tuple([operator.index(block) for block in checks.integers(op, "block_shape", block_shape)])


def assemble(op: str, data: Any, scale: Any, zero_point: Any, format: Any, block_shape: Any, shape: Any) -> QTensor:
    """A `QTensor` from parts that nothing has checked yet."""
    known, shape = checks.known_format(op, format), checks.integers(op, "shape", shape)
    _checks.tensor(op, "data", data, (known.stored_dtype,))
    checks.not_negative(op, "shape", shape)
    checks.packable(op, len(shape), known.packing)
    if data.shape != stored_shape(shape, known.packing):
        raise RuntimeError(
            f"{op}: data has shape {list(data.shape)}, expected {list(stored_shape(shape, known.packing))} "
            f"for {format} codes of shape {list(shape)}"
        )
    block_shape, padding = static_blocks(op, block_shape), padding_of(shape, known.packing)
    checks.layout(op, data, scale, zero_point, padding, format, block_shape)
    return QTensor(data.detach() if data.requires_grad else data, scale, zero_point, format, block_shape, padding)


# A missing zero point is no leaf, because `torch.export` takes only tensors from a registered node.


def _flatten(q: QTensor) -> tuple[list[Any], tuple[Any, ...]]:
    leaves = [q.data, q.scale] if q.zero_point is None else [q.data, q.scale, q.zero_point]
    # In a trace it may depend on sizes. Asking what holds for all of them ties the trace to none.
    read_only = q.read_only is not False and not holds_for_all(torch.sym_not(q.read_only))
    return leaves, (q.format, plain_blocks(q), operator.index(q.padding), bool(q.is_centred), read_only)


def _flatten_with_keys(q: QTensor) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    leaves, context = _flatten(q)
    return [(pytree.GetAttrKey(name), leaf) for name, leaf in zip(_FIELDS, leaves, strict=False)], context


def _unflatten(leaves: Iterable[Any], context: tuple[Any, ...]) -> QTensor:
    data, scale, *zero_point = leaves
    format, block_shape, padding, is_centred, read_only = context
    flags = (is_centred is True, read_only is True)
    return QTensor(data, scale, zero_point[0] if zero_point else None, format, block_shape, padding, *flags)


def _dump_context(context: tuple[Any, ...]) -> list[Any]:
    return [field for field in context if not isinstance(field, released.Unstated)]


def _load_context(dumped: list[Any]) -> tuple[Any, ...]:
    format, block_shape, padding, *flags = dumped
    return format, tuple(block_shape), padding, *flags, *[released.Unstated()] * (2 - len(flags))


QTensor.__module__ = "ops"  # The name that files hold.
torch.serialization.add_safe_globals([QTensor])
pytree.register_pytree_node(
    QTensor,
    _flatten,
    _unflatten,
    serialized_type_name="ops.QTensor",
    to_dumpable_context=_dump_context,
    from_dumpable_context=_load_context,
    flatten_with_keys_fn=_flatten_with_keys,
)
