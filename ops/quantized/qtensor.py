"""`QTensor`, and how it passes through pytrees and files."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core import checks as _checks
from .._core.dtypes import INTEGERS
from .._core.jit_trace import traced_whole
from .._torch_private.tensors import pytree
from . import checks, coding
from .formats import FORMATS, code_shape, padding_of, stored_shape
from .native import parts_of, to_torch

_FILE_VERSION = 1
_FIELDS = ("data", "scale", "zero_point", "format", "block_shape")


@dataclass(frozen=True, eq=False, repr=False)
class QTensor:
    """Codes with a scale and a zero point for each block of them. An element is `(code - zero_point) * scale`.

    Make one with `ops.quantize`, `from_codes`, `from_packed` or `from_torch`.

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

    @property
    def shape(self) -> torch.Size:
        return torch.Size(code_shape(self.data, FORMATS[self.format].packing, self._padding))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @staticmethod
    @traced_whole
    def from_codes(
        codes: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, format: str, block_shape: Sequence[int]
    ) -> "QTensor":
        """From one code for each element: integers, or floats of a float8 format's own dtype.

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
        """
        return assemble("QTensor.from_torch", *parts_of(native))

    @traced_whole
    def to_torch(self) -> Tensor:
        """As one of PyTorch's quantized tensors.

        Raises:
            RuntimeError: PyTorch has no dtype for the format, or the scales vary along more than one dimension.
        """
        self._check("QTensor.to_torch")
        return to_torch(self)

    @traced_whole
    def codes(self) -> Tensor:
        """One code for each element: int8 for `int4`, uint8 for `uint4` and `uint2`, and otherwise `data` itself."""
        known = FORMATS[self.format]
        return coding.unpack(self.data, known.packing, self._padding, known.dtype) if known.packing > 1 else self.data

    def to(self, device: torch.device | str | int) -> "QTensor":
        """The same tensor on `device`."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"QTensor.to: device must be a device, got {type(device).__name__}; see ops.dequantize")
        self._check("QTensor.to")
        zero_point = None if self.zero_point is None else self.zero_point.to(device)
        data, scale = self.data.to(device), self.scale.to(device)
        return QTensor(data, scale, zero_point, self.format, self.block_shape, self._padding)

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
        return {"version": _FILE_VERSION, **fields, "shape": tuple(self.shape)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        op = "loading a QTensor"
        if state.get("version") != _FILE_VERSION:
            raise RuntimeError(f"{op}: it has version {state.get('version')}, expected {_FILE_VERSION}")
        if missing := [name for name in (*_FIELDS, "shape") if name not in state]:
            raise RuntimeError(f"{op}: it lacks {', '.join(missing)}")
        self.__dict__.update(vars(assemble(op, *(state[name] for name in (*_FIELDS, "shape")))))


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
    return leaves, (q.format, tuple([operator.index(block) for block in q.block_shape]), operator.index(q._padding))


def _flatten_with_keys(q: QTensor) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    leaves, context = _flatten(q)
    return [(pytree.GetAttrKey(name), leaf) for name, leaf in zip(_FIELDS, leaves, strict=False)], context


def _unflatten(leaves: Iterable[Any], context: tuple[Any, ...]) -> QTensor:
    data, scale, *zero_point = leaves
    return QTensor(data, scale, zero_point[0] if zero_point else None, *context)


QTensor.__module__ = "ops"  # The name that files hold.
torch.serialization.add_safe_globals([QTensor])
pytree.register_pytree_node(
    QTensor,
    _flatten,
    _unflatten,
    serialized_type_name="ops.QTensor",
    to_dumpable_context=list,
    from_dumpable_context=lambda dumped: (dumped[0], tuple(dumped[1]), dumped[2]),
    flatten_with_keys_fn=_flatten_with_keys,
)
