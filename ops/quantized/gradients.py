"""The gradient reductions: from the copies of an element back to the element, and from a block to its scale."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotune.gpus import on_host

from .._core import checks as _checks
from .._core.autograd import Gradients
from .._core.op import Arguments, Result, define
from .._core.sharding import is_sharded, unflatten
from .._core.steps import in_order, step
from . import checks
from .formats import WHOLE, block_count


def sum_repeated(grad: Tensor, shape: Sequence[int], repeats: Sequence[int]) -> Tensor:
    new_dims = len(repeats) - len(shape)
    for _ in range(new_dims):
        grad = grad.sum(0)
    has_shards = is_sharded(grad)
    for dim, count in enumerate(repeats[new_dims:]):
        if count == 1:
            continue
        if has_shards:
            grad = unflatten(grad, dim, (count, shape[dim])).sum(dim)
        else:
            grad = grad.reshape(*shape[:dim], count, shape[dim], *grad.shape[dim + 1 :]).sum(dim)
    return grad


def sum_interleaved(grad: Tensor, shape: Sequence[int], dim: int, repeats: int) -> Tensor:
    dim %= len(shape)
    return unflatten(grad, dim, (shape[dim], repeats)).sum(dim + 1)


def block_sum(values: Tensor, block_shape: Sequence[int]) -> Tensor:
    for dim, block in reversed(list(enumerate(block_shape))):
        if block == WHOLE:
            values = values.sum(dim, keepdim=True)
        elif block > 1:
            values = _block_sum(values, dim, block)
    return values


def coarser_blocks(finer: Sequence[int], block_shape: Sequence[int]) -> list[int]:
    """`block_shape`, counted in the `finer` blocks that it was refined to. Those need not divide an only block."""
    blocks = []
    for new, block in zip(finer, block_shape, strict=True):
        if new in (block, WHOLE):
            blocks.append(1)
        else:
            blocks.append(block if block == WHOLE or block % new else block // new)
    return blocks


# The next two are ops so that a trace does not depend on whether the last block is full, nor on the device.


def _resized(values: Tensor, dim: int, size: int) -> Result:
    shape = list(values.shape)
    shape[dim] = size
    return Result(tuple(shape), values.dtype)


def _save(ctx: Any, args: Arguments, _: Tensor) -> None:
    ctx.dim = args.dim
    ctx.size = args.values.size(args.dim)
    if "index" in args._fields:
        ctx.save_for_backward(args.index)
    else:
        ctx.block = args.block


def _declare_block_sum(args: Arguments) -> Result:
    op = "quantized_block_sum"
    dim = _checks.dimension(op, "dim", args.dim, args.values.ndim)
    if args.block < 1:
        raise RuntimeError(f"{op}: block is {args.block}, expected at least 1")
    return _resized(args.values, dim, block_count(args.values.size(dim), args.block))


def _plan_sum_along(values: Tensor, shape: Sequence[int], dim: int, block: int) -> Tensor:
    count = block_count(shape[dim], block)
    block = min(block, shape[dim])
    missing = count * block - shape[dim]
    if missing:
        values = step(torch.constant_pad_nd, values, (0, 0) * (len(shape) - 1 - dim) + (0, missing))
    blocks = step(torch.unflatten, values, dim, (count, block))  # type: ignore[call-overload]
    return step(Tensor.contiguous, step(torch.sum, blocks, dim + 1))  # type: ignore[call-overload]


def plan_block_sum(values: Tensor, shape: Sequence[int], block_shape: Sequence[int]) -> Tensor:
    """`block_sum` as steps, for values of `shape`."""
    for dim, block in reversed(list(enumerate(block_shape))):
        if block == WHOLE:
            values = step(torch.sum, values, dim, True)  # type: ignore[call-overload]
        elif block > 1:
            values = _plan_sum_along(values, shape, dim, block)
    return values


def _block_sum_backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    return {"values": grad.repeat_interleave(min(ctx.block, ctx.size), ctx.dim).narrow(ctx.dim, 0, ctx.size)}


_block_sum = define(
    "quantized_block_sum(Tensor values, int dim, int block) -> Tensor",
    declare=_declare_block_sum,
    plan=lambda args, _: _plan_sum_along(args.values, args.values.shape, args.dim % args.values.ndim, args.block),
    save=_save,
    backward=_block_sum_backward,
    sharding="BLOCK_SUM",
)


def _declare_index_sum(args: Arguments) -> Result:
    op = "quantized_index_sum"
    checks.index_vector(op, "index", args.index, args.values)
    return _resized(args.values, _checks.dimension(op, "dim", args.dim, args.values.ndim), args.size)


def _plan_index_sum(args: Arguments, result: Result) -> Tensor:
    """Each of torch's two ops adds in a fixed order on just one type of device."""
    sums = step(Tensor.new_zeros, args.values, result.shape)
    index = args.index if args.index.ndim else step(torch.unsqueeze, args.index, 0)
    if on_host(args.values):
        return step(Tensor.index_add_, sums, args.dim, index, args.values)
    target = step(torch.transpose, sums, args.dim, 0)  # type: ignore[call-overload]
    values = step(torch.transpose, args.values, args.dim, 0)  # type: ignore[call-overload]
    return in_order(step(Tensor.index_put_, target, (index,), values, accumulate=True), sums)


index_sum = define(
    "quantized_index_sum(Tensor values, int dim, Tensor index, SymInt size) -> Tensor",
    declare=_declare_index_sum,
    plan=_plan_index_sum,
    save=_save,
    backward=lambda ctx, needs, grad: {"values": grad.index_select(ctx.dim, *ctx.saved_tensors)},
    sharding="INDEX_SUM",
)
