"""The public quantized functions. Each copy obeys one law: `dequantize(op(q))` is `op(dequantize(q))`, bit for bit."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core import checks as _checks
from .._core import sharding as _sharding
from .._core.jit_trace import traced_whole
from . import blocks, checks, copy, native, whole
from . import dequantize as _dequantize
from .arguments import for_cat, interleaving, operand, repeat_counts
from .formats import WHOLE, stored_shape
from .parts import Scales, own_copy
from .qtensor import QTensor, assemble

Quantized = TypeVar("Quantized", QTensor, Tensor)


@traced_whole
def dequantize(q: QTensor | Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`(code - zero_point) * scale`, computed in float32, or float64 for a float64 scale, and rounded to `dtype`.

    `dtype` defaults to that of the scale, and to float32 for PyTorch's quantized tensors.

    Raises:
        RuntimeError: `dtype` is not float16, bfloat16, float32 or float64.

    Example:
        >>> ops.dequantize(ops.quantize(torch.tensor([127.0, 0.4, -3.0])))
        tensor([127.,   0.,  -3.])
    """
    source = operand("dequantize", q)
    return source.dequantize(_dequantize.repeat, copy.repeat, dtype, [1] * len(source.shape))


@traced_whole
def empty_quantized(size: Sequence[int], qtensor: Quantized) -> Quantized:
    """Uninitialised codes of shape `size`, with the format and blocks of `qtensor`, and a copy of its scales.

    The number of dimensions may change by trailing ones that have a block of -1.

    Raises:
        RuntimeError: The scales do not fit `size`.

    Example:
        >>> ops.empty_quantized((4, 9), ops.quantize(torch.ones(4, 2), block_shape=(1, -1)))
        QTensor(format='int8', shape=(4, 9), block_shape=(1, -1), device='cpu')
    """
    op = "empty_quantized"
    source, size = operand(op, qtensor, "qtensor"), checks.integers(op, "size", size)
    checks.not_negative(op, "size", size)
    checks.countable(op, size)
    checks.packable(op, len(size), source.packing)
    scales: Scales = source.scales.map(own_copy)
    block_shape: tuple[int, ...] = scales.block_shape
    if len(size) != len(block_shape) and all(block == WHOLE for block in block_shape[len(size) :]):
        counts = (*scales.scale.shape, *(1,) * len(size))[: len(size)]
        scales = scales.map(lambda part: part.reshape(counts))
        block_shape = (*block_shape, *(WHOLE,) * len(size))[: len(size)]
    data = source.data.new_empty(stored_shape(size, source.packing))
    q = assemble(op, data, scales.scale, scales.zero_point, source.format, block_shape, size)
    q = QTensor(q.data, q.scale, q.zero_point, q.format, q.block_shape, q.padding, source.is_centred)
    return q if isinstance(qtensor, QTensor) else native.restore(op, q, qtensor)


@traced_whole
def quantized_repeat(q: Quantized, *repeats: int | Sequence[int]) -> Quantized:
    """As `Tensor.repeat`: tiles `q` so many times along each dimension, and along new leading ones.

    Raises:
        RuntimeError: There are fewer `repeats` than dimensions, or one is negative.

    Example:
        >>> q = ops.quantize(torch.tensor([1.0, 2.0, 7.0]), "int4")
        >>> ops.quantized_repeat(q, 1, 2).codes()
        tensor([[1, 2, 7, 1, 2, 7]], dtype=torch.int8)
    """
    if type(q) is not QTensor or q.is_centred:
        return whole.repeat_op_by_op(q, repeats)
    counts = repeats[0] if len(repeats) == 1 and isinstance(repeats[0], (tuple, list)) else repeats
    return whole.repeat(q.data, q.scale, q.zero_point, q.format, q.block_shape, q.padding, *counts)


@traced_whole
def quantized_repeat_interleave(
    q: Quantized, repeats: int | Tensor, dim: int, *, output_size: int | None = None
) -> Quantized:
    """As `torch.repeat_interleave`: puts the copies of each slice along `dim` next to each other.

    Args:
        q: Of any shape with at least one dimension.
        repeats: One count for all slices, or an int32 or int64 tensor with a count for each.
        dim: The dimension.
        output_size: The result's size along `dim`. With a tensor of counts it spares a GPU a sync.

    Raises:
        IndexError: `dim` is out of range.
        RuntimeError: A count is negative, or the counts do not match `q` or `output_size`.

    Example:
        >>> q = ops.quantize(torch.tensor([1.0, 2.0, 7.0]), "int4")
        >>> ops.quantized_repeat_interleave(q, torch.tensor([2, 0, 1]), 0).codes()
        tensor([1, 1, 7], dtype=torch.int8)
    """
    if type(q) is QTensor and type(repeats) is type(dim) is int and output_size is None and not q.is_centred:
        return whole.interleave(q.data, q.scale, q.zero_point, q.format, q.block_shape, q.padding, repeats, dim)
    return whole.interleave_op_by_op(q, repeats, dim, output_size)


@traced_whole
def quantized_index_select(q: Quantized, dim: int, index: Tensor) -> Quantized:
    """As `torch.index_select`: the slices along `dim` that the int32 or int64 vector `index` names.

    Raises:
        IndexError: `dim` or an index is out of range. On a GPU the latter is a device-side assertion.

    Example:
        >>> q = ops.quantize(torch.tensor([1.0, 2.0, 7.0]), "int4")
        >>> ops.quantized_index_select(q, 0, torch.tensor([2, 0])).codes()
        tensor([7, 1], dtype=torch.int8)
    """
    source = operand("quantized_index_select", q)
    checks.index_vector(source.op, "index", index, source.data)
    return whole.select(source, source.dimension("dim", dim), index)


@traced_whole
def quantized_cat(qs: Sequence[Quantized], dim: int) -> Quantized:
    """As `torch.cat`, for tensors of one format and one dtype of scale. Their blocks and zero points may differ.

    Raises:
        IndexError: `dim` is out of range.
        RuntimeError: `qs` is empty, or its formats, dtypes, devices or other sizes differ.

    Example:
        >>> cache, token = (ops.quantize(torch.ones(tokens, 4), block_shape=(1, -1)) for tokens in (5, 1))
        >>> ops.quantized_cat([cache, token], 0)
        QTensor(format='int8', shape=(6, 4), block_shape=(1, -1), device='cpu')
    """
    op = "quantized_cat"
    if not isinstance(qs, (tuple, list)):
        raise _checks.wrong_type(op, "qs", qs, "a tuple or list")
    if not qs:
        raise RuntimeError(f"{op}: qs is empty, expected at least one tensor")
    are_native = all(native.is_native(q) for q in qs)
    given: Any = qs
    parts = [operand(op, q, f"qs[{n}]") for n, q in enumerate(for_cat(op, given) if are_native else given)]
    is_centred = all(part.is_centred for part in parts)
    first = parts[0]._replace(native=given[0] if are_native else None, is_centred=is_centred)
    for number, part in enumerate(parts):
        if (part.format, part.scales.scale.dtype) != (first.format, first.scales.scale.dtype):
            raise RuntimeError(
                f"{op}: qs[{number}] is {part.format} with scales of {part.scales.scale.dtype}, "
                f"expected {first.format} with scales of {first.scales.scale.dtype}, as qs[0]"
            )
    dim, shapes = first.dimension("dim", dim), [part.shape for part in parts]
    data = copy.cat([part.data for part in parts], first.packing, [part.padding for part in parts], dim)
    length = first.length_after(dim, sum([shape[dim] for shape in shapes]))
    return first.result(data, blocks.cat([part.scales for part in parts], shapes, dim), length)


@traced_whole
def quantized_unfold(q: Quantized, dimension: int, size: int, step: int) -> Quantized:
    """As `Tensor.unfold`: windows of `size` every `step` along `dimension`, whose elements make a new last dimension.

    The result is `read_only`. It is a view, unless the codes are packed or the windows need smaller blocks.

    Raises:
        IndexError: `dimension` is out of range.
        RuntimeError: `size` is negative or larger than the dimension, or `step` is not positive.

    Example:
        >>> ops.quantized_unfold(ops.quantize(torch.tensor([1.0, 2.0, 7.0]), "int4"), 0, 2, 1).codes()
        tensor([[1, 2],
                [2, 7]], dtype=torch.int8)
    """
    source = operand("quantized_unfold", q)
    dim = source.dimension("dimension", dimension)
    size, step = _checks.integer(source.op, "size", size), _checks.integer(source.op, "step", step)
    checks.window(source.op, source.shape[dim], size, step)
    scales, are_shared = blocks.unfold(source.scales, dim, source.shape[dim], size, step)
    # Codes that followed a write to `q` without their scales, or scales without their codes, would be other values.
    if source.packing > 1:
        data = copy.unfold(*source.codes, dim, size, step)
        scales = scales.map(own_copy)
    else:
        data = _sharding.unfold(source.data if are_shared else own_copy(source.data), dim, size, step)
    return source.result(data, scales, size, read_only=True)


@traced_whole
def dequantize_repeat(q: QTensor | Tensor, *repeats: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`dequantize(q, dtype).repeat(*repeats)` in one pass. It raises what those two do.

    Example:
        >>> ops.dequantize_repeat(ops.quantize(torch.tensor([127.0, -3.0])), 2)
        tensor([127.,  -3., 127.,  -3.])
    """
    source = operand("dequantize_repeat", q)
    counts = repeat_counts(source.op, repeats, len(source.shape))
    return source.dequantize(_dequantize.repeat, copy.repeat, dtype, counts)


@traced_whole
def dequantize_repeat_interleave(
    q: QTensor | Tensor,
    repeats: int | Tensor,
    dim: int,
    *,
    dtype: torch.dtype | None = None,
    output_size: int | None = None,
) -> Tensor:
    """`dequantize(q, dtype).repeat_interleave(repeats, dim)` in one pass, as grouped-query attention needs it.

    It takes and raises what `quantized_repeat_interleave` and `dequantize` do.

    Example:
        >>> keys = ops.quantize(torch.randn(1, 2, 10, 64), block_shape=(1, 1, 1, -1))
        >>> ops.dequantize_repeat_interleave(keys, 4, dim=1, dtype=torch.bfloat16).shape
        torch.Size([1, 8, 10, 64])
    """
    source = operand("dequantize_repeat_interleave", q)
    dim = source.dimension("dim", dim)
    if dtype is not None:  # Before the index is made, which may be large.
        checks.result_dtype(source.op, dtype)
    counts = interleaving(source, repeats, dim, output_size)
    if isinstance(counts, Tensor):
        return source.dequantize(_dequantize.index_select, copy.index_select, dtype, dim, counts)
    return source.dequantize(_dequantize.repeat_interleave, copy.repeat_interleave, dtype, dim, counts)
