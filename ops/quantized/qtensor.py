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
from .._torch_private.tensors import pytree
from . import checks, coding, slices
from .formats import FORMATS, code_shape, padding_of, scale_shape, stored_shape
from .native import parts_of, to_torch
from .parts import Parts, Scales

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
    _padding: int = 0
    # Whether it is symmetric although it has zero points, as an unsigned format does. Only a write asks.
    _is_centred: bool = False
    # Whether other codes depend on its scales, which a write would change under them.
    _borrows_scales: bool = False

    @property
    def shape(self) -> torch.Size:
        """It counts codes, where that of `data` counts bytes if they are packed."""
        return torch.Size(code_shape(self.data, FORMATS[self.format].packing, self._padding))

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
        fits = known.packing == 1 and codes.dtype == known.dtype
        data = codes if fits else coding.pack(codes, known.packing, format)
        return assemble(op, data, scale, zero_point, format, block_shape, codes.shape)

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
        """From one of PyTorch's quantized tensors, whose codes it shares unless their rows have to be packed anew.

        A per-tensor scale becomes float32, which is what PyTorch computes with. Per-channel scales keep their dtype.

        Raises:
            TypeError: `native` is not a quantized tensor.

        Example:
            >>> ops.QTensor.from_torch(torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)).codes()
            tensor([2, 2], dtype=torch.int8)
        """
        return assemble("QTensor.from_torch", *parts_of(native))

    @traced_whole
    def to_torch(self) -> Tensor:
        """As one of PyTorch's quantized tensors.

        Raises:
            RuntimeError: PyTorch has no dtype for the format, or the scales vary along more than one dimension.

        Example:
            >>> ops.quantize(torch.tensor([127.0, -3.0])).to_torch().int_repr()
            tensor([127,  -3], dtype=torch.int8)
        """
        self._check("QTensor.to_torch")
        return to_torch(self)

    @traced_whole
    def codes(self) -> Tensor:
        """One code for each element: int8 for `int4`, uint8 for `uint4` and `uint2`, and otherwise `data` itself.

        Example:
            >>> ops.quantize(torch.tensor([1.0, -2.0, 7.0]), "int4").codes()
            tensor([ 1, -2,  7], dtype=torch.int8)
        """
        known = FORMATS[self.format]
        return coding.unpack(self.data, known.packing, self._padding, known.dtype) if known.packing > 1 else self.data

    @traced_whole
    def narrow(self, dim: int, start: int, length: int) -> "QTensor":
        """As `Tensor.narrow`. It is a view if it starts on a block and on a byte, and otherwise a copy.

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
        return self._map(lambda part: part.clone(memory_format=torch.contiguous_format))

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
        return self if moved.data is self.data else moved

    def _map(self, function: Callable[[Tensor], Tensor]) -> "QTensor":
        leaves, context = _flatten(self)
        return _unflatten([function(leaf) for leaf in leaves], context)

    def _whole(self, op: str) -> slices.Slice:
        self._check(op)
        scales = Scales(self.scale, self.zero_point, plain_blocks(self))
        return slices.Slice(Parts(self.data, self._padding, self.format, scales), self._borrows_scales)

    def _with(self, piece: slices.Slice) -> "QTensor":
        (data, padding, format, (scale, zero_point, block_shape)), borrows_scales = piece
        return QTensor(data, scale, zero_point, format, block_shape, padding, self._is_centred, borrows_scales)

    def _check(self, op: str) -> None:
        checks.layout(op, self.data, self.scale, self.zero_point, self._padding, self.format, self.block_shape)

    def __repr__(self) -> str:
        if not isinstance(self.data, Tensor):  # `tree_map` may put anything here.
            return f"QTensor({', '.join(f'{name}={getattr(self, name)!r}' for name in _FIELDS)})"
        return (
            f"QTensor(format={self.format!r}, shape={tuple(self.shape)}, block_shape={self.block_shape}, "
            f"device='{self.device}')"
        )

    def __getstate__(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _FIELDS}
        return {"version": _FILE_VERSION, **fields, "shape": tuple(self.shape), "is_centred": self._is_centred}

    def __setstate__(self, state: dict[str, Any]) -> None:
        op = "loading a QTensor"
        if state.get("version") != _FILE_VERSION:
            raise RuntimeError(f"{op}: it has version {state.get('version')}, expected {_FILE_VERSION}")
        if missing := [name for name in (*_FIELDS, "shape") if name not in state]:
            raise RuntimeError(f"{op}: it lacks {', '.join(missing)}")
        self.__dict__.update(vars(assemble(op, *(state[name] for name in (*_FIELDS, "shape")))))
        self.__dict__["_is_centred"] = state.get("is_centred") is True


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


# Symmetry travels in a pytree's context as one of two equal constants. Stored programs do not hold it, and must go on
# taking either kind of tensor.
_CENTRED, _NOT_CENTRED = False, 0

# A missing zero point is no leaf, because `torch.export` takes only tensors from a registered node.


def _flatten(q: QTensor) -> tuple[list[Any], tuple[Any, ...]]:
    leaves = [q.data, q.scale] if q.zero_point is None else [q.data, q.scale, q.zero_point]
    block_shape = plain_blocks(q)
    return leaves, (q.format, block_shape, operator.index(q._padding), _CENTRED if q._is_centred else _NOT_CENTRED)


def _flatten_with_keys(q: QTensor) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    leaves, context = _flatten(q)
    return [(pytree.GetAttrKey(name), leaf) for name, leaf in zip(_FIELDS, leaves, strict=False)], context


def _unflatten(leaves: Iterable[Any], context: tuple[Any, ...]) -> QTensor:
    data, scale, *zero_point = leaves
    format, block_shape, padding, symmetry = context
    return QTensor(
        data, scale, zero_point[0] if zero_point else None, format, block_shape, padding, symmetry is _CENTRED
    )


QTensor.__module__ = "ops"  # The name that files hold.
torch.serialization.add_safe_globals([QTensor])
pytree.register_pytree_node(
    QTensor,
    _flatten,
    _unflatten,
    serialized_type_name="ops.QTensor",
    to_dumpable_context=lambda context: [*context[:3], *[True] * (context[3] is _CENTRED)],
    from_dumpable_context=lambda dumped: (
        dumped[0],
        tuple(dumped[1]),
        dumped[2],
        _CENTRED if dumped[3:] else _NOT_CENTRED,
    ),
    flatten_with_keys_fn=_flatten_with_keys,
)
