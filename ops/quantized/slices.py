"""Slices of quantized tensors.

Each is a view throughout or a copy throughout, so that a write never reaches codes without their scales. It is
read-only unless a write to it would change its own elements of the source and no others.
"""

import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks as _checks
from .._core.op import Arguments, Result, define
from .._core.steps import step
from .._torch_private.symbolic import holds
from . import checks, copy, gradients, index_map
from .backends.source import Source
from .formats import FORMATS, WHOLE, AnyQTensor, block_count, common_divisor, scale_shape

_OP = "quantized_slice"

Cut = tuple[int, int, int, bool]
"""`(dim, start, length, is_dropped)`, of a range that lies inside its dimension. An int index drops that."""


def start_of(op: str, dim: int, size: int, start: Any, length: int) -> int:
    """`start` as `Tensor.narrow` counts it."""
    if holds(start < -size) or holds(start > size):
        raise IndexError(f"{op}: start is {start}, expected {-size} to {size} for dimension {dim}")
    start = start + size if holds(start < 0) else start
    if holds(length < 0) or holds(start + length > size):
        raise RuntimeError(f"{op}: {length} elements from {start} do not fit dimension {dim}, which has {size}")
    return start


def cuts_of(op: str, shape: Sequence[int], key: Any) -> list[Cut]:
    """What a subscript asks for, in the order of the dimensions."""
    keys: Sequence[Any] = key if isinstance(key, tuple) else (key,)
    # Under Dynamo, `each is ...` would tie the trace to the bounds of a slice.
    gaps = [position for position, each in enumerate(keys) if isinstance(each, EllipsisType)]
    if len(gaps) > 1 or len(keys) - len(gaps) > len(shape):
        raise IndexError(f"{op}: got {len(keys)} indices, expected at most {len(shape)} and one `...`")
    if gaps:
        keys = (*keys[: gaps[0]], *[slice(None)] * (len(shape) + 1 - len(keys)), *keys[gaps[0] + 1 :])
    cuts = []
    for dim, (size, each) in enumerate(zip(shape, keys, strict=False)):
        if isinstance(each, Tensor):
            raise TypeError(
                f"{op}: each index must be an int, a slice or `...`, got Tensor; see quantized_index_select"
            )
        if not isinstance(each, slice):
            index = each if type(each) is int else _checks.integer(op, "each index that is no slice or `...`", each)
            if not -size <= index < size:
                raise IndexError(f"{op}: index {index} is out of range for dimension {dim}, which has size {size}")
            cuts.append((dim, index + size if index < 0 else index, 1, True))
        elif each.step is not None and each.step != 1:
            raise RuntimeError(f"{op}: a slice has step {each.step}, expected 1; see quantized_index_select")
        elif each.start is not None or each.stop is not None:
            bounds = [0, size]
            for side, bound in enumerate((each.start, each.stop)):
                if bound is not None:
                    bound = bound if type(bound) is int else _checks.integer(op, "each bound of a slice", bound)
                    bounds[side] = max(bound + size, 0) if bound < 0 else min(bound, size)
            cuts.append((dim, bounds[0], max(bounds[1] - bounds[0], 0), False))
    return cuts


def sliced(op: str, q: AnyQTensor, shape: Sequence[int], cuts: Sequence[Cut]) -> tuple[Any, ...]:
    """The fields of a slice of the checked `q`. In a trace `read_only` stays symbolic, so only a write ties it down."""
    packing = FORMATS[q.format].packing
    packed_dim = len(shape) - 1 if packing > 1 else None
    blocks = [*map(operator.index, q.block_shape)]
    is_view = True
    read_only = q.read_only
    for dim, start, length, is_dropped in cuts:
        block = blocks[dim]
        is_view = is_view and (block in (WHOLE, 1) or holds(start % block == 0))
        is_view = is_view and (dim != packed_dim or (not is_dropped and holds(start % packing == 0)))
        if block == WHOLE:
            read_only = read_only | (length != shape[dim])
        elif block > 1:
            read_only = read_only | ((length % block != 0) & (start + length != shape[dim]))

    data = q.data
    scales = [q.scale] if q.zero_point is None else [q.scale, q.zero_point]
    padding = q.padding if packing > 1 else 0
    left = []  # For the op.
    for source_dim, start, length, is_dropped in cuts:
        dim = source_dim - (len(shape) - data.ndim)
        block = blocks[dim]
        unit = packing if source_dim == packed_dim else 1
        if is_dropped and unit == 1:
            data = data.select(dim, start)
            for number, part in enumerate(scales):
                scales[number] = part.select(dim, 0 if block == WHOLE else start // block)
            del blocks[dim]
        elif is_view:
            data = data.narrow(dim, start // unit, (length + unit - 1) // unit)
            for number, part in enumerate(scales if block != WHOLE else ()):
                scales[number] = part.narrow(dim, start // block, (length + block - 1) // block)
            padding = -length % unit if unit > 1 else padding
        else:
            left.append((dim, start, length, is_dropped))
    zero_point = None if q.zero_point is None else scales[1]
    if is_view:
        return data, scales[0], zero_point, q.format, tuple(blocks), padding, q.is_centred, read_only
    return *_copied(op, (data, scales[0], zero_point, padding, q.format, blocks), left), q.is_centred, True


def _copied(op: str, parts: tuple[Any, ...], cuts: Sequence[Cut]) -> tuple[Any, ...]:
    """The result's tensors, format, blocks and padding. Of its cuts, only one along packed rows drops its dimension."""
    data, _, _, padding, format, block_shape = parts
    packing = FORMATS[format].packing
    blocks = list(block_shape)
    dims = []
    starts = []
    lengths = []
    drops_last = False
    for dim, start, length, drops_last in cuts:
        dims.append(dim)
        starts.append(start)
        lengths.append(length)
        if drops_last:
            checks.packable(op, dim, packing)
            del blocks[dim]
            padding = -(lengths[-2] if dim - 1 in dims else data.size(dim - 1)) % packing
            continue
        if blocks[dim] > 1:
            blocks[dim] = common_divisor(blocks[dim], start)
        if packing > 1 and dim == data.ndim - 1:
            padding = -length % packing
    scale, zero_point, data = _slice(*parts, dims, starts, lengths, drops_last, blocks)
    return data, scale, zero_point, format, tuple(blocks), padding


class _Call(NamedTuple):
    shape: tuple[int, ...]  # Of the slice, with all its dimensions.
    results: tuple[Result | None, ...]


def _declare(args: Arguments) -> _Call:
    shape = list(copy.source_shape(_OP, args))
    checks.packable(_OP, len(shape) - args.drops_last, FORMATS[args.format].packing)
    checks.blocks(_OP, args.result_blocks, len(shape) - args.drops_last)
    finer = list(args.block_shape)
    for dim, start, length in zip(args.dims, args.starts, args.lengths, strict=True):
        checks.not_negative(_OP, "dims and starts", (dim, start))
        start_of(_OP, dim, shape[_checks.dimension(_OP, "dim", dim, len(shape))], start, length)
        shape[dim] = length
        if finer[dim] != WHOLE and dim < len(args.result_blocks):
            finer[dim] = abs(args.result_blocks[dim])
            if args.block_shape[dim] % finer[dim] or holds(start % finer[dim] != 0):
                raise copy.unfit_blocks(_OP, args.result_blocks)
    kept = shape[: len(args.result_blocks)]
    if finer[: len(kept)] != list(args.result_blocks) or (args.drops_last and holds(shape[-1] != 1)):
        raise copy.unfit_blocks(_OP, args.result_blocks)
    return _Call(tuple(shape), copy.results(args, kept, scale_shape(kept, args.result_blocks)))


def owners_of_blocks(start: int, length: int, block: int, finer: int, device: torch.device) -> Tensor:
    """For each block of a slice, the source's block that it lies in."""
    return (torch.arange(0, length, finer, device=device) + start) // block


def _scaled_cuts(args: Arguments) -> list[tuple[int, ...]]:
    """Along each dimension that is cut and has blocks: that dimension, and the sizes that `owners_of_blocks` takes."""
    finer = [*args.result_blocks, 1]
    cuts = zip(args.dims, args.starts, args.lengths, strict=True)
    blocks = args.block_shape
    return [(dim, start, length, blocks[dim], finer[dim]) for dim, start, length in cuts if blocks[dim] != WHOLE]


def _plan(args: Arguments, call: _Call) -> tuple[Tensor | None, ...]:
    packing = FORMATS[args.format].packing
    codes = Source.of(args.data)
    moves = index_map.identity(call.shape)
    for dim, start, length in zip(args.dims, args.starts, args.lengths, strict=True):
        if packing > 1 and dim == len(call.shape) - 1:
            moves = moves._replace(skipped=int(start % packing))
            codes = codes.narrow(dim, start // packing, block_count(moves.skipped + length, packing))
        else:
            codes = codes.narrow(dim, start, length)
    if args.drops_last:
        moves = moves._replace(result=moves.result[:-1], loops=moves.loops[:-1])
    narrowed = []
    gathered = []
    for dim, start, length, block, finer in _scaled_cuts(args):
        if finer == block or dim == len(args.result_blocks):
            narrowed.append((dim, start // block, block_count(length, finer)))
        else:
            owners = step(owners_of_blocks, start, length, block, finer, codes.device)
            gathered.append((dim, block_count(length, finer), owners))

    def plan_scales(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        part = Source.of(tensor)
        for cut in narrowed:
            part = part.narrow(*cut)
        if args.drops_last:
            part = part._replace(shape=part.shape[:-1], strides=part.strides[:-1])
        for dim, count, owners in gathered:
            select = index_map.select(part.shape, dim, count)
            part = Source.fresh(copy.plan_copy(_OP, part, select, owners), part.dtype, part.device, select.result)
        return part.tensor if gathered else part.copied().tensor

    return plan_scales(args.scale), plan_scales(args.zero_point), copy.plan_copy(_OP, codes, moves, None, packing)


def _reduction(args: Arguments, shape: Sequence[int]) -> copy.Reduction:
    cuts = _scaled_cuts(args)[::-1]

    def reduce(grad: Tensor) -> Tensor:
        if args.drops_last:
            grad = grad.unsqueeze(-1)
        for dim, start, length, block, finer in cuts:
            owners = owners_of_blocks(start, length, block, finer, grad.device)
            grad = gradients.index_sum(grad, dim, owners, (shape[dim] + (block - 1)) // block)
        return grad

    return reduce


_slice = define(
    "quantized_slice(Tensor data, Tensor scale, Tensor? zero_point, SymInt padding, str format, int[] block_shape, "
    "int[] dims, SymInt[] starts, SymInt[] lengths, bool drops_last, int[] result_blocks) -> (Tensor, Tensor?, Tensor)",
    declare=_declare,
    plan=_plan,
    save=copy.save,
    backward=copy.backward_by(_reduction),
    sharding="COPY",
)
"""A copy of ranges along `dims`. If it `drops_last`, whose length is then 1, the dimension before that is packed."""
