"""Argument checks. They read shapes and dtypes only, so real and fake tensors share them, but for the last two."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from autotune.gpus import on_host

from .._core import checks as _checks
from .._core.dtypes import FLOATS, INDICES, INTEGERS
from .._core.symbols import StandIn
from .._torch_private.symbolic import holds
from .formats import FORMATS, WHOLE, Format, code_shape, scale_shape

# Python types


def integers(op: str, name: str, values: Any) -> tuple[int, ...]:
    if not isinstance(values, (tuple, list)):
        raise _checks.wrong_type(op, name, values, "a tuple or list of ints")
    name = f"each entry of {name}"
    return tuple([_checks.integer(op, name, value) for value in values])


def known_format(op: str, format: Any) -> Format:
    _checks.one_of(op, "format", format, FORMATS)
    return FORMATS[format]


def result_dtype(op: str, dtype: Any, name: str = "dtype") -> None:
    if not isinstance(dtype, torch.dtype):
        raise _checks.wrong_type(op, name, dtype, "a torch.dtype")
    if dtype not in FLOATS:
        raise RuntimeError(f"{op}: {name} is {dtype}, expected {' or '.join(map(str, FLOATS))}")


# Layouts


def not_negative(op: str, name: str, sizes: Sequence[int]) -> None:
    for size in sizes:
        if size < 0:
            raise RuntimeError(f"{op}: {name} must not be negative, got {size}")


def countable(op: str, shape: Sequence[int]) -> None:
    """Sizes of 0 count as 1, as they do in strides. An element may take 8 bytes."""
    if not torch.compiler.is_compiling() and holds(math.prod(filter(None, shape)) >= _checks.INT64_END // 8):
        raise RuntimeError(f"{op}: a result of shape {list(shape)} would overflow, expected fewer than 2**60 elements")


def packable(op: str, ndim: int, packing: int) -> None:
    if packing > 1 and ndim == 0:
        raise RuntimeError(f"{op}: sub-byte codes are packed along the last dimension, but the tensor has none")


def packed_shape(op: str, data: torch.Tensor, packing: int, padding: int) -> tuple[int, ...]:
    """The shape of the codes in `data`."""
    if packing == 1:
        return tuple(data.shape)
    if packing not in (2, 4):
        raise RuntimeError(f"{op}: packing is {packing}, expected 1, 2 or 4 codes in a byte")
    _checks.dtype(op, "packed data", data, (torch.uint8,))
    packable(op, data.ndim, packing)
    shape = code_shape(data, packing, padding)
    if holds(padding < 0) or holds(padding >= packing) or holds(shape[-1] < 0):
        raise RuntimeError(f"{op}: padding is {padding}, expected 0 to {packing - 1}, and 0 for empty rows")
    return shape


def blocks(op: str, block_shape: Sequence[int], ndim: int) -> None:
    if len(block_shape) != ndim:
        raise RuntimeError(f"{op}: block_shape is {list(block_shape)}, expected {ndim} entries, one for each dimension")
    for block in block_shape:
        if block != WHOLE and not 0 < block < _checks.INT64_END:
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
    if not isinstance(data, StandIn):
        for name, part in (("data", data), ("scale", scale), ("zero_point", zero_point)):
            if part is not None or name != "zero_point":
                _checks.tensor(op, name, part)
    _checks.dtype(op, "data", data, (known.stored_dtype,))
    shape = packed_shape(op, data, known.packing, padding)
    blocks(op, block_shape, len(shape))
    expected = scale_shape(shape, block_shape)
    _checks.dtype(op, "scale", scale, FLOATS)
    if zero_point is not None:
        _checks.dtype(op, "zero_point", zero_point, INTEGERS + FLOATS)
    for name, value in (("scale", scale), ("zero_point", zero_point)):
        if value is None:
            continue
        _checks.same_device(op, name, value, "the codes", data)
        if _checks.differ(value.shape, expected):
            raise RuntimeError(
                f"{op}: {name} has shape {list(value.shape)}, expected {list(expected)}: "
                f"one element for each block of {list(block_shape)} in {list(shape)}"
            )
    return shape


# Arguments of the single ops


def repeats(op: str, counts: Sequence[int], ndim: int) -> None:
    if len(counts) < ndim:
        raise RuntimeError(f"{op}: repeats is {list(counts)}, expected at least {ndim} entries, one for each dimension")
    not_negative(op, "repeats", counts)


def index_vector(op: str, name: str, index: torch.Tensor, data: torch.Tensor) -> None:
    _checks.tensor(op, name, index, INDICES)
    _checks.same_device(op, name, index, "the codes", data)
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


def scheme(op: str, ndim: int, symmetric: int, format: str, block_shape: Sequence[int], scale_dtype: Any) -> Format:
    known = known_format(op, format)
    packable(op, ndim, known.packing)
    blocks(op, block_shape, ndim)
    result_dtype(op, scale_dtype, "scale_dtype")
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
    if on_host(index):
        low, high = map(int, torch.aminmax(index))
        if low < 0 or high >= size:
            bad = low if low < 0 else high
            raise IndexError(f"{op}: index {bad} is out of range for dimension {dim}, expected 0 to {size - 1}")


def code_values(op: str, codes: torch.Tensor, format: Format) -> None:
    if not codes.numel():
        return
    extremes = torch.stack(torch.aminmax(codes)).long()
    fits = (extremes.clamp(format.lowest, format.highest) == extremes).all()
    if not _checks.passes(fits, f"{op}: codes must lie in the range of {format.name}"):
        low, high = extremes.tolist()
        raise RuntimeError(
            f"{op}: codes holds {low if low < format.lowest else high}, which is outside the range of {format.name}; "
            f"expected {format.lowest} to {format.highest}"
        )
