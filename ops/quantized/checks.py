"""Argument checks. They read shapes and dtypes only, so real and fake tensors share them, but for the last two."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from .formats import FORMATS, WHOLE, Format, code_shape, scale_shape

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_INDICES = (torch.int32, torch.int64)
_INT64_END = 1 << 63


# Python types


def integer(op: str, name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{op}: {name} must be an int, got {type(value).__name__}")
    number: Any = value if type(value) is int or isinstance(value, torch.SymInt) else int(value)
    if not torch.compiler.is_compiling() and type(number) is int and abs(number) >= _INT64_END:
        raise RuntimeError(f"{op}: {name} is {number}, expected an int64")
    return number


def integers(op: str, name: str, values: Any) -> tuple[int, ...]:
    if not isinstance(values, (tuple, list)):
        raise TypeError(f"{op}: {name} must be a tuple or list of ints, got {type(values).__name__}")
    return tuple([integer(op, f"each entry of {name}", value) for value in values])


def tensor(op: str, name: str, value: Any, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{op}: {name} must be a Tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise RuntimeError(f"{op}: {name} has dtype {value.dtype}, expected {' or '.join(map(str, dtypes))}")
    if value.layout != torch.strided or value.is_nested:
        raise RuntimeError(f"{op}: {name} is sparse or nested, expected a dense tensor")


def known_format(op: str, format: Any) -> Format:
    if not isinstance(format, str):
        raise TypeError(f"{op}: format must be a str, got {type(format).__name__}")
    if format not in FORMATS:
        raise RuntimeError(f"{op}: unknown format {format!r}; expected one of {', '.join(FORMATS)}")
    return FORMATS[format]


def result_dtype(op: str, dtype: Any) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{op}: dtype must be a torch.dtype, got {type(dtype).__name__}")
    if dtype not in FLOATS:
        raise RuntimeError(f"{op}: dtype is {dtype}, expected {' or '.join(map(str, FLOATS))}")


# Layouts


def same_device(op: str, name: str, value: torch.Tensor, data: torch.Tensor) -> None:
    if value.device != data.device:
        raise RuntimeError(f"{op}: {name} is on {value.device}, expected the device of the codes, {data.device}")


def not_negative(op: str, name: str, sizes: Sequence[int]) -> None:
    for size in sizes:
        if size < 0:
            raise RuntimeError(f"{op}: {name} must not be negative, got {size}")


def countable(op: str, shape: Sequence[int]) -> None:
    if max(shape, default=0) >= _INT64_END:
        raise RuntimeError(f"{op}: the result would have shape {list(shape)}, expected sizes below 2**63")


def packable(op: str, ndim: int, packing: int) -> None:
    if packing > 1 and ndim == 0:
        raise RuntimeError(f"{op}: sub-byte codes are packed along the last dimension, but the tensor has none")


def packed_shape(op: str, data: torch.Tensor, packing: int, padding: int) -> tuple[int, ...]:
    """The shape of the codes in `data`."""
    if packing == 1:
        return tuple(data.shape)
    if packing not in (2, 4):
        raise RuntimeError(f"{op}: packing is {packing}, expected 1, 2 or 4 codes in a byte")
    tensor(op, "packed data", data, (torch.uint8,))
    packable(op, data.ndim, packing)
    shape = code_shape(data, packing, padding)
    if maybe(padding < 0) or maybe(padding >= packing) or maybe(shape[-1] < 0):
        raise RuntimeError(f"{op}: padding is {padding}, expected 0 to {packing - 1}, and 0 for empty rows")
    return shape


def blocks(op: str, block_shape: Sequence[int], ndim: int) -> None:
    if len(block_shape) != ndim:
        raise RuntimeError(f"{op}: block_shape is {list(block_shape)}, expected {ndim} entries, one for each dimension")
    for block in block_shape:
        if block != WHOLE and not 0 < block < _INT64_END:
            raise RuntimeError(f"{op}: block_shape is {list(block_shape)}, expected positive int64 entries or -1")


def layout(
    op: str,
    data: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    padding: int,
    format: str,
    block_shape: Sequence[int],
) -> tuple[int, ...]:
    """Checks that the parts of a quantized tensor fit together, and gives its shape."""
    known = known_format(op, format)
    tensor(op, "data", data, (known.stored_dtype,))
    shape = packed_shape(op, data, known.packing, padding)
    blocks(op, block_shape, len(shape))
    expected = scale_shape(shape, block_shape)
    tensor(op, "scale", scale, FLOATS)
    if zero_point is not None:
        tensor(op, "zero_point", zero_point, INTEGERS + FLOATS)
    for name, value in (("scale", scale), ("zero_point", zero_point)):
        if value is None:
            continue
        same_device(op, name, value, data)
        if value.shape != expected:
            raise RuntimeError(
                f"{op}: {name} has shape {list(value.shape)}, expected {list(expected)}: "
                f"one element for each block of {list(block_shape)} in {list(shape)}"
            )
    return shape


def maybe(condition: bool) -> bool:
    """`condition`, or false where it rests on a size that a trace learns only when it runs."""
    if condition is True or condition is False:
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import, but a trace has done so.

    return guard_or_false(condition)


# Arguments of the single ops


def dimension(op: str, name: str, dim: int, ndim: int) -> int:
    """`dim` counted from the front."""
    if not -ndim <= dim < ndim:
        expected = f"expected {-ndim} to {ndim - 1}" if ndim else "but the tensor has no dimensions"
        raise IndexError(f"{op}: {name} is {dim}, {expected}")
    return dim % ndim


def repeats(op: str, counts: Sequence[int], ndim: int) -> None:
    if len(counts) < ndim:
        raise RuntimeError(f"{op}: repeats is {list(counts)}, expected at least {ndim} entries, one for each dimension")
    not_negative(op, "repeats", counts)


def index_vector(op: str, name: str, index: torch.Tensor, data: torch.Tensor) -> None:
    tensor(op, name, index, _INDICES)
    same_device(op, name, index, data)
    if index.ndim > 1:
        raise RuntimeError(f"{op}: {name} has shape {list(index.shape)}, expected at most one dimension")


def window(op: str, length: int, size: int, step: int) -> None:
    if not 0 <= size <= length:
        raise RuntimeError(f"{op}: size is {size}, expected 0 to {length}, the size of the dimension")
    if step <= 0:
        raise RuntimeError(f"{op}: step is {step}, expected at least 1")


def joined_shape(op: str, shapes: Sequence[Sequence[int]], dim: int) -> tuple[int, ...]:
    first = shapes[0]
    for number, shape in enumerate(shapes):
        if len(shape) != len(first) or shape[:dim] != first[:dim] or shape[dim + 1 :] != first[dim + 1 :]:
            raise RuntimeError(
                f"{op}: qs[{number}] has shape {list(shape)}, expected {list(first)} but for dimension {dim}"
            )
    return (*first[:dim], sum([shape[dim] for shape in shapes]), *first[dim + 1 :])


def quantizable(op: str, x: torch.Tensor, symmetric: bool, format: str, block_shape: Sequence[int]) -> Format:
    known = known_format(op, format)
    tensor(op, "x", x, FLOATS)
    packable(op, x.ndim, known.packing)
    blocks(op, block_shape, x.ndim)
    if not symmetric and known.dtype.is_floating_point:
        raise RuntimeError(f"{op}: symmetric=False needs an integer format, got {format}")
    return known


# Values, for real tensors only


def index_values(op: str, index: torch.Tensor, dim: int, size: int) -> None:
    """On a GPU the kernel that reads the index asserts this, as reading it here would wait for the device."""
    if not index.numel():
        return
    if not size:
        raise IndexError(f"{op}: dimension {dim} has size 0, expected an empty index")
    if index.is_cpu:
        low, high = map(int, torch.aminmax(index))
        if low < 0 or high >= size:
            bad = low if low < 0 else high
            raise IndexError(f"{op}: index {bad} is out of range for dimension {dim}, expected 0 to {size - 1}")


def code_values(op: str, codes: torch.Tensor, format: Format) -> None:
    if not codes.numel():
        return
    low, high = torch.stack(torch.aminmax(codes)).tolist()
    if low < format.lowest or high > format.highest:
        raise RuntimeError(
            f"{op}: codes holds {low if low < format.lowest else high}, which is outside the range of {format.name}; "
            f"expected {format.lowest} to {format.highest}"
        )
