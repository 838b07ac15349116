"""Sums that take a gradient back from the copies of an element to the element, and from a block to its scale."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from autotune.gpus import on_host

from .._core.define import Op, save_inputs
from .._core.plans import unplanned
from .._core.sharding import unflatten
from . import checks
from .formats import WHOLE, block_count


def sum_repeated(grad: Tensor, shape: Sequence[int], repeats: Sequence[int]) -> Tensor:
    new = len(repeats) - len(shape)
    for _ in range(new):
        grad = grad.sum(0)
    for dim, (size, count) in enumerate(zip(shape, repeats[new:], strict=True)):
        if count != 1:
            grad = unflatten(grad, dim, (count, size)).sum(dim)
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


# The next two are ops so that a trace does not depend on whether the last block is full, nor on the device.


def _resized(values: Tensor, dim: int, size: int) -> list[int]:
    shape = list(values.shape)
    shape[dim] = size
    return shape


def _fake_block_sum(values: Tensor, dim: int, block: int) -> Tensor:
    return values.new_empty(_resized(values, dim, block_count(values.size(dim), block)))


def _run_block_sum(values: Tensor, dim: int, block: int) -> Tensor:
    dim, size = dim % values.ndim, values.size(dim)
    count, block = block_count(size, block), min(block, size)
    if count * block > size:
        values = F.pad(values, (0, 0) * (values.ndim - 1 - dim) + (0, count * block - size))
    return values.unflatten(dim, (count, block)).sum(dim + 1).contiguous()


def _block_sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    dim, block, size = ctx.options
    return (grad.repeat_interleave(min(block, size), dim).narrow(dim, 0, size),)


_block_sum = Op(
    "quantized_block_sum(Tensor values, int dim, int block) -> Tensor",
    plan=unplanned(_run_block_sum),
    fake=_fake_block_sum,
    save=lambda ctx, inputs, output: save_inputs(ctx, (*inputs[1:], inputs[0].size(inputs[1])), output),
    backward=_block_sum_backward,
    sharding="BLOCK_SUM",
)


def _fake_index_sum(values: Tensor, dim: int, index: Tensor, size: int) -> Tensor:
    checks.index_vector("quantized_index_sum", "index", index, values)
    return values.new_empty(_resized(values, dim, size))


def _run_index_sum(values: Tensor, dim: int, index: Tensor, size: int) -> Tensor:
    sums, index = _fake_index_sum(values, dim, index, size).zero_(), index.reshape(-1)
    if on_host(values):  # Each of the two adds in a fixed order on just one kind of device.
        return sums.index_add_(dim, index, values)
    sums.movedim(dim, 0).index_put_((index,), values.movedim(dim, 0), accumulate=True)
    return sums


index_sum = Op(
    "quantized_index_sum(Tensor values, int dim, Tensor index, SymInt size) -> Tensor",
    plan=unplanned(_run_index_sum),
    fake=_fake_index_sum,
    save=lambda ctx, inputs, output: save_inputs(ctx, (inputs[2], inputs[1]), output),
    backward=lambda ctx, grad: (grad.index_select(*ctx.options, *ctx.saved_tensors),),
    sharding="INDEX_SUM",
)
