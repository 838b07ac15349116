"""Argument checks. All but the last two read only shapes and dtypes, so they serve plans and fake tensors alike."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._core import checks as _checks
from .._core.dtypes import E8M0, FLOATS, INDICES, INTEGERS, SCALES
from .._torch_private.symbolic import holds
from .formats import FORMATS, WHOLE, Format, code_shape, scale_shape

# Python types


def known_format(op: str, format: Any) -> Format:
    _checks.one_of(op, "format", format, FORMATS)
    return FORMATS[format]


def result_dtype(op: str, dtype: Any, name: str = "dtype", known: Sequence[torch.dtype] = FLOATS) -> None:
    if not isinstance(dtype, torch.dtype):
        raise _checks.wrong_type(op, name, dtype, "a torch.dtype")
    if dtype not in known:
        raise RuntimeError(f"{op}: {name} is {dtype}, expected {' or '.join(map(str, known))}")


def has_gradient(op: str, scale_dtype: torch.dtype) -> None:
    """For a backward that is asked for that of the scales. Autograd would cast it to their dtype."""
    if scale_dtype == E8M0:
        raise RuntimeError(f"{op}: scales of {E8M0} cannot hold a gradient; train them as float32, or detach them")


# Layouts


def not_negative(op: str, name: str, sizes: Sequence[int]) -> None:
    for size in sizes:
        if holds(size < 0):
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
    shape = code_shape(data.shape, packing, padding)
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
    _checks.dtype(op, "data", data, (known.stored_dtype,))
    shape = packed_shape(op, data, known.packing, padding)
    scales(op, data, shape, scale, zero_point, block_shape)
    return shape


def scales(
    op: str,
    codes: torch.Tensor,
    shape: Sequence[int],
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    block_shape: Sequence[int],
) -> None:
    """That they fit codes of `shape`."""
    blocks(op, block_shape, len(shape))
    for name, part, dtypes in (("scale", scale, SCALES), ("zero_point", zero_point, INTEGERS + FLOATS)):
        if part is not None:
            _checks.dtype(op, name, part, dtypes)
            _checks.same_device(op, name, part, "the codes", codes)
            block_counts(op, name, part.shape, shape, block_shape)


def block_counts(op: str, name: str, counts: Sequence[int], shape: Sequence[int], block_shape: Sequence[int]) -> None:
    expected = scale_shape(shape, block_shape)
    if _checks.differ(counts, expected):
        raise RuntimeError(
            f"{op}: {name} has shape {list(counts)}, expected {list(expected)}: "
            f"one element for each block of {list(block_shape)} in {list(shape)}"
        )


# Arguments of the single ops


def repeats(op: str, counts: Sequence[int], ndim: int) -> None:
    if len(counts) < ndim:
        raise RuntimeError(f"{op}: repeats is {list(counts)}, expected at least {ndim} entries, one for each dimension")
    not_negative(op, "repeats", [count for count in counts if not holds(count == 1)])  # A plan then knows those.


def interleaving(op: str, size: int, repeats: int, output_size: int | None) -> None:
    if output_size is not None:
        not_negative(op, "output_size", (output_size,))
    not_negative(op, "repeats", (repeats,))
    if output_size is not None and output_size != size * repeats:
        raise RuntimeError(f"{op}: output_size is {output_size}, expected {size * repeats}")


def index_vector(op: str, name: str, index: torch.Tensor, data: torch.Tensor) -> None:
    _checks.dtype(op, name, index, INDICES)
    _checks.same_device(op, name, index, "the codes", data)
    if index.ndim > 1:
        raise RuntimeError(f"{op}: {name} has shape {list(index.shape)}, expected at most one dimension")


def window(op: str, length: int, size: int, step: int) -> None:
    if not 0 <= size <= length:
        raise RuntimeError(f"{op}: size is {size}, expected 0 to {length}, the size of the dimension")
    if step <= 0:
        raise RuntimeError(f"{op}: step is {step}, expected at least 1")


def scheme(op: str, ndim: int, symmetric: int, format: str, block_shape: Sequence[int], scale_dtype: Any) -> Format:
    known = known_format(op, format)
    packable(op, ndim, known.packing)
    blocks(op, block_shape, ndim)
    result_dtype(op, scale_dtype, "scale_dtype", SCALES)
    if not symmetric and known.mantissa:
        raise RuntimeError(f"{op}: symmetric=False needs an integer format, got {format}")
    return known


# Values, for real tensors only


def index_values(op: str, index: torch.Tensor, dim: int, size: int) -> None:
    if index.numel():
        low, high = map(int, torch.aminmax(index))
        if low < 0 or high >= size:
            bad = low if low < 0 else high
            raise IndexError(f"{op}: index {bad} is out of range for dimension {dim}, expected 0 to {size - 1}")


def code_values(op: str, codes: torch.Tensor, format: Format) -> None:
    if not codes.numel():
        return
    lowest, highest = (0, (1 << format.bits) - 1) if format.mantissa else (format.lowest, format.highest)
    extremes = torch.stack(torch.aminmax(codes)).long()
    fits = (extremes.clamp(lowest, highest) == extremes).all()
    if not _checks.passes(fits, f"{op}: codes must lie in the range of {format.name}"):
        low, high = extremes.tolist()
        raise RuntimeError(
            f"{op}: codes holds {low if low < lowest else high}, which is outside the range of {format.name}; "
            f"expected {lowest} to {highest}"
        )
