"""`quantized_repeat`, `quantized_repeat_interleave` and `quantized_index_select`: the copies of one tensor's slices."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import checks as _checks
from .._core.jit_trace import traced_whole
from .._core.op import Arguments, define
from .._torch_private.symbolic import holds
from . import checks, copy, gradients, index_map, native
from .copy import Copy
from .counts import index_of_counts
from .formats import FORMATS, WHOLE, block_count, common_divisor, scale_shape
from .qtensor import QTensor, Quantized, as_qtensor

_REPEAT = "quantized_repeat"
_INTERLEAVE = "quantized_repeat_interleave"
_SELECT = "quantized_index_select"
_COUNT = "each entry of repeats"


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
    source = as_qtensor(_REPEAT, q)
    counts = repeats[0] if len(repeats) == 1 and isinstance(repeats[0], (tuple, list)) else repeats
    blocks, padding = _repeated_layout(source, counts, is_native=source is not q)
    scale, zero_point, data = _repeat(
        source.data, source.scale, source.zero_point, source.padding, source.format, source.block_shape, counts, blocks
    )
    result: Any = QTensor(data, scale, zero_point, source.format, blocks, padding, source.is_centred)
    return result if source is q else native.restore(_REPEAT, result, q, len(counts) - source.data.ndim)


def _repeated_layout(q: QTensor, counts: Sequence[Any], is_native: bool) -> tuple[tuple[int, ...], int]:
    """The result's blocks and padding. A block of 1 stays, as does an only block; otherwise each copy must start one.

    New dimensions have a block of 1 if the first has. PyTorch's tensors have scales along one dimension alone.
    """
    new_dims = len(counts) - len(q.block_shape)
    if new_dims < 0:
        checks.repeats(_REPEAT, _checks.integers(_REPEAT, "repeats", counts), len(q.block_shape))
    packing = FORMATS[q.format].packing
    blocks = [*map(operator.index, q.block_shape)]
    for dim, block in enumerate(blocks):
        if block in (WHOLE, 1):
            continue
        count = counts[new_dims + dim]
        if (count if type(count) is int else _checks.integer(_REPEAT, _COUNT, count)) == 1:
            continue
        is_traced = type(q.data) is not Tensor or torch.compiler.is_compiling()  # If not, two frames are spared.
        if (holds if is_traced else bool)(q.scale.shape[dim] == 1):
            blocks[dim] = WHOLE
        elif block > 1:
            size = q.data.shape[dim]
            if packing > 1 and dim == len(blocks) - 1:
                size = size * packing - q.padding
            blocks[dim] = (common_divisor if is_traced else math.gcd)(block, size)
    padding = q.padding * _checks.integer(_REPEAT, _COUNT, counts[-1]) % packing if packing > 1 else 0
    new_block = 1 if new_dims and blocks[:1] == [1] and not is_native else WHOLE
    return (new_block,) * new_dims + tuple(blocks), padding


def _tiles(args: Arguments) -> list[int]:
    """How often the scales are repeated."""
    return [1 if block == WHOLE else count for count, block in zip(args.repeats, args.result_blocks, strict=True)]


def _declare_repeat(args: Arguments) -> Copy:
    shape = copy.source_shape(_REPEAT, args)
    checks.repeats(_REPEAT, args.repeats, len(shape))
    checks.blocks(_REPEAT, args.result_blocks, len(args.repeats))
    new_dims = len(args.repeats) - len(shape)
    finer = args.result_blocks[new_dims:]
    copy.check_finer(_REPEAT, args.scale.shape, args.block_shape, finer)
    for size, count, block in zip(shape, args.repeats[new_dims:], finer, strict=True):
        if block > 1 and holds(count > 1) and holds(size % block != 0):
            raise copy.unfit_blocks(_REPEAT, args.result_blocks)
    scales = index_map.repeat(copy.finer_shape(args, shape, finer), _tiles(args))
    return Copy(_REPEAT, args, index_map.repeat(shape, args.repeats), finer=finer, scales=scales)


def _repeat_reduction(args: Arguments, shape: Sequence[int]) -> copy.Reduction:
    finer = args.result_blocks[len(args.repeats) - len(shape) :]
    counts = scale_shape(shape, finer)
    tiles = _tiles(args)
    blocks = gradients.coarser_blocks(finer, args.block_shape)
    return lambda grad: gradients.block_sum(gradients.sum_repeated(grad, counts, tiles), blocks)


_repeat = define(
    "quantized_repeat.v3(Tensor data, Tensor scale, Tensor? zero_point, SymInt padding, str format, int[] block_shape, "
    "SymInt[] repeats, int[] result_blocks) -> (Tensor, Tensor?, Tensor)",
    declare=_declare_repeat,
    plan=copy.plan,
    save=copy.save,
    backward=copy.backward_by(_repeat_reduction),
    sharding="COPY",
)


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
    source: QTensor = as_qtensor(_INTERLEAVE, q)
    packing = FORMATS[source.format].packing
    if isinstance(repeats, Tensor):
        dim, index = index_of_counts(_INTERLEAVE, source, repeats, dim, output_size)
        if output_size is None and packing > 1 and dim == source.data.ndim - 1:
            _checks.may_size_by_values(_INTERLEAVE, index, "the length that the packed rows have now")
        selected: Any = _selected(source, dim, index)
        return selected if source is q else native.restore(_INTERLEAVE, selected, q)
    dim = _checks.dimension(_INTERLEAVE, "dim", dim, source.data.ndim)
    count = repeats if type(repeats) is int else _checks.integer(_INTERLEAVE, "repeats", repeats)
    blocks = [*map(operator.index, source.block_shape)]
    if blocks[dim] not in (WHOLE, 1) and count != 1:
        blocks[dim] = WHOLE if holds(source.scale.shape[dim] == 1) else blocks[dim] * max(operator.index(count), 1)
    parts = (source.data, source.scale, source.zero_point, source.padding, source.format, source.block_shape)
    scale, zero_point, data = _interleave(*parts, dim, count, output_size, blocks)
    padding = source.padding * (count if dim == len(blocks) - 1 else 1) % packing if packing > 1 else 0
    result: Any = QTensor(data, scale, zero_point, source.format, tuple(blocks), padding, source.is_centred)
    return result if source is q else native.restore(_INTERLEAVE, result, q)


def _finer_along(op: str, args: Arguments, dim: int, block: int) -> list[int]:
    """The source's blocks, for a result that has those too, but `block` or just one along `dim`."""
    finer = list(args.block_shape)
    expected = list(args.block_shape)
    expected[dim] = block
    checks.blocks(op, args.result_blocks, len(finer))
    if args.result_blocks[dim] == WHOLE:
        finer[dim] = WHOLE
        expected[dim] = WHOLE
    if _checks.differ(args.result_blocks, expected):
        raise copy.unfit_blocks(op, args.result_blocks)
    copy.check_finer(op, args.scale.shape, args.block_shape, finer)
    return finer


def _declare_interleave(args: Arguments) -> Copy:
    shape = copy.source_shape(_INTERLEAVE, args)
    dim = _checks.dimension(_INTERLEAVE, "dim", args.dim, len(shape))
    checks.interleaving(_INTERLEAVE, shape[dim], args.repeats, args.output_size)
    codes = index_map.interleave(shape, {dim: args.repeats})
    counts = list(args.scale.shape)
    block = args.block_shape[dim]
    if block == 1 and 1 in args.result_blocks[dim : dim + 1]:
        scales = index_map.interleave(counts, {dim: args.repeats})
        return Copy(_INTERLEAVE, args, codes, dim, finer=_finer_along(_INTERLEAVE, args, dim, 1), scales=scales)
    if WHOLE not in args.result_blocks[dim : dim + 1]:
        if args.repeats == 0:
            counts[dim] = 0
        else:
            block *= args.repeats
    finer = _finer_along(_INTERLEAVE, args, dim, block)
    return Copy(_INTERLEAVE, args, codes, dim, finer=finer, scales=index_map.identity(counts))


def _interleave_reduction(args: Arguments, shape: Sequence[int]) -> copy.Reduction:
    """Those of larger blocks than 1 were copied as they are, unless the result has none."""
    if args.result_blocks[args.dim] == 1:
        counts = scale_shape(shape, args.block_shape)
        return lambda grad: gradients.sum_interleaved(grad, counts, args.dim, args.repeats)
    if args.result_blocks[args.dim] == WHOLE or args.repeats != 0:
        return lambda grad: grad
    return lambda grad: grad.sum(args.dim, keepdim=True).expand(scale_shape(shape, args.block_shape))


_interleave = define(
    "quantized_repeat_interleave.v3(Tensor data, Tensor scale, Tensor? zero_point, SymInt padding, str format, "
    "int[] block_shape, int dim, SymInt repeats, SymInt? output_size, int[] result_blocks) "
    "-> (Tensor, Tensor?, Tensor)",
    declare=_declare_interleave,
    plan=copy.plan,
    save=copy.save,
    backward=copy.backward_by(_interleave_reduction),
    sharding="COPY",
)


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
    source = as_qtensor(_SELECT, q)
    result: Any = _selected(source, _checks.dimension(_SELECT, "dim", dim, source.data.ndim), index)
    return result if source is q else native.restore(_SELECT, result, q)


def _selected(q: QTensor, dim: int, index: Tensor) -> QTensor:
    blocks = [*map(operator.index, q.block_shape)]
    if blocks[dim] not in (WHOLE, 1):
        is_one_block = q.scale.shape[dim] == 1
        blocks[dim] = WHOLE if is_one_block is not False and holds(is_one_block) else 1
    scale, zero_point, data = _select(
        q.data, q.scale, q.zero_point, q.padding, q.format, q.block_shape, dim, index, blocks
    )
    packing = FORMATS[q.format].packing
    padding = 0 if packing == 1 else -index.numel() % packing if dim == len(blocks) - 1 else q.padding
    return QTensor(data, scale, zero_point, q.format, tuple(blocks), padding, q.is_centred)


def _declare_select(args: Arguments) -> Copy:
    shape = copy.source_shape(_SELECT, args)
    checks.index_vector(_SELECT, "index", args.index, args.data)
    dim = _checks.dimension(_SELECT, "dim", args.dim, len(shape))
    finer = _finer_along(_SELECT, args, dim, WHOLE if args.block_shape[dim] == WHOLE else 1)
    indices = args.index.numel()
    counts = args.scale.shape
    scales = index_map.identity(counts) if finer[dim] == WHOLE else index_map.select(counts, dim, indices)
    return Copy(_SELECT, args, index_map.select(shape, dim, indices), dim, finer=finer, scales=scales)


def _select_reduction(args: Arguments, shape: Sequence[int]) -> copy.Reduction:
    if args.result_blocks[args.dim] == WHOLE:
        return lambda grad: grad
    block = args.block_shape[args.dim]
    blocks = args.index if block == 1 else args.index.long() // block
    return lambda grad: gradients.index_sum(grad, args.dim, blocks, block_count(shape[args.dim], block))


_select = define(
    "quantized_index_select.v3(Tensor data, Tensor scale, Tensor? zero_point, SymInt padding, str format, "
    "int[] block_shape, int dim, Tensor index, int[] result_blocks) -> (Tensor, Tensor?, Tensor)",
    declare=_declare_select,
    plan=copy.plan,
    save=copy.save,
    backward=copy.backward_by(_select_reduction),
    sharding="COPY",
)
