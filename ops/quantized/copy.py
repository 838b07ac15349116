"""What the copy ops share. Each obeys one law: `dequantize(op(q))` is `op(dequantize(q))`, bit for bit.

A copy op takes the codes, scales and zero points of a `QTensor`, and gives those of its result: contiguous, and sharing
no memory with the source. Packed rows are told by `padding`, the empty slots at their end, so no schema holds a shape
and a shard takes the same arguments as the whole tensor.

The results are in the order `scale, zero_point, data`, as `torch.library.opcheck` adds all results to the first.

The public function chooses the result's blocks, and the op is told them as `result_blocks`. The best blocks depend on
the sizes, while a trace holds for one block layout: an op that chose by itself would, for a size of 1, give other
scales than an exported program expects.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotune import size_bucket

from .._core import checks as _checks
from .._core.autograd import Backward, Gradients
from .._core.op import Arguments, Result
from .._core.steps import in_order, step
from .._torch_private.symbolic import holds
from . import checks, index_map
from .backends import backend
from .backends.source import Source
from .formats import FORMATS, WHOLE, code_shape, scale_shape, stored_shape
from .index_map import IndexMap

own_copy = functools.partial(torch.clone, memory_format=torch.contiguous_format)


@dataclass
class Call:
    """A checked call that moves the codes of a quantized tensor. Its attributes and `args` make its workload line."""

    op: str
    args: Arguments
    codes: IndexMap
    dim: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.args, name)

    @property
    def workload(self) -> str | None:
        return None if 0 in self.codes.result else self.op

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.source

    @property
    def indices(self) -> int:
        return self.args.index.numel()

    @property
    def scale_dtype(self) -> torch.dtype:
        return self.args.scale.dtype

    @property
    def zero_point_dtype(self) -> torch.dtype | None:
        return None if self.args.zero_point is None else self.args.zero_point.dtype


@dataclass(kw_only=True)
class Copy(Call):
    """The scales are refined to the blocks `finer`, and then moved by `scales`."""

    finer: Sequence[int]
    scales: IndexMap

    @property
    def results(self) -> tuple[Result | None, ...]:
        return results(self.args, self.codes.result, self.scales.result)


def source_shape(op: str, args: Arguments) -> tuple[int, ...]:
    """Checks the quantized tensor among an op's arguments."""
    return checks.layout(op, args.data, args.scale, args.zero_point, args.padding, args.format, args.block_shape)


def results(args: Arguments, shape: Sequence[int], counts: Sequence[int]) -> tuple[Result | None, ...]:
    """For codes of `shape` with so many scales along each dimension."""
    data = Result(stored_shape(shape, FORMATS[args.format].packing), args.data.dtype)
    zero_point = None if args.zero_point is None else Result(counts, args.zero_point.dtype)
    return Result(counts, args.scale.dtype), zero_point, data


def finer_shape(args: Arguments, shape: Sequence[int], finer: Sequence[int]) -> tuple[int, ...]:
    """That of the scales in other blocks. Along the dimensions that keep theirs, a trace keeps its symbols."""
    sizes = zip(args.scale.shape, scale_shape(shape, finer), args.block_shape, finer, strict=True)
    return tuple(old if block == new else refined for old, refined, block, new in sizes)


def unfit_blocks(op: str, blocks: Sequence[int]) -> RuntimeError:
    return RuntimeError(f"{op}: the result's values do not fit blocks of {list(blocks)}; trace again for these sizes")


def check_finer(op: str, counts: Sequence[int], block_shape: Sequence[int], finer: Sequence[int]) -> None:
    """That scales of shape `counts` can be refined to other blocks."""
    checks.blocks(op, finer, len(block_shape))
    for count, block, new in zip(counts, block_shape, finer, strict=True):
        if new != block and holds(count != 1) and (new == WHOLE or (block % new and holds(count != 0))):
            raise unfit_blocks(op, finer)


# Plans


def is_empty(op: str, shape: Sequence[int]) -> bool:
    """Refuses a result that would overflow. A plan pins the bucket anyway, which answers for nearly all sizes."""
    most = size_bucket(index_map.elements(shape))
    if not 0 < most < 2**60:
        checks.countable(op, shape)
    return most == 0


def plan_index(op: str, index: Tensor, dim: int, size: int) -> Tensor:
    """The index as the back end's kernels read it."""
    if not size and index.numel():
        raise IndexError(f"{op}: dimension {dim} has size 0, expected an empty index")
    return backend(index.device).plan_index(op, index, dim, size)


def plan_copy(
    op: str, source: Source, moves: IndexMap, index: Tensor | None = None, packing: int = 1, is_tuned: bool = False
) -> Tensor:
    """Moves the elements of one tensor, or the codes that are packed in it."""
    if is_empty(op, moves.result):
        return step(Tensor.new_empty, source.tensor, stored_shape(moves.result, packing))
    chosen = backend(source.device)
    bits = 8 * source.dtype.itemsize // packing
    of_bytes = moves if packing == 1 else index_map.of_bytes(moves, packing)
    if of_bytes is None:
        bucket = index_map.bucket(moves, bits, source.device, packing=packing) if is_tuned else None
        return chosen.plan_packed_copy(source, moves, index, packing, bucket)
    bucket = index_map.bucket(moves, bits, source.device) if is_tuned else None
    return chosen.plan_copy(source, of_bytes, index, bucket)


def plan_finer(op: str, part: Source, shape: Sequence[int], block_shape: Sequence[int], finer: Sequence[int]) -> Source:
    """The same scales or zero points in blocks that `check_finer` has passed. It takes at most one copy."""
    dims = [dim for dim, block in enumerate(block_shape) if finer[dim] not in (block, WHOLE)]
    factors = {dim: block_shape[dim] // finer[dim] for dim in dims if part.shape[dim] > 1}
    if factors:
        moves = index_map.interleave(part.shape, factors)
        part = Source.fresh(plan_copy(op, part, moves), part.dtype, part.device, moves.result)
    counts = scale_shape(shape, finer)
    for dim in dims:
        part = part.resized(dim, counts[dim], part.strides[dim] if dim in factors else 0)
    return part


def plan(args: Arguments, copy: Copy) -> tuple[Tensor | None, ...]:
    op = copy.op
    if _checks.differ(copy.scales.result, scale_shape(copy.codes.result, args.result_blocks)):
        raise unfit_blocks(op, args.result_blocks)
    index = None
    block_index = None
    dim = copy.codes.indexed_dim
    if dim is not None:
        index = plan_index(op, args.index, dim, copy.shape[dim])
        if copy.scales.indexed_dim is not None:
            block = args.block_shape[dim]
            block_index = index if block == 1 else step(torch.floor_divide, step(Tensor.long, index), block)

    def plan_scales(part: Tensor | None) -> Tensor | None:
        if part is None:
            return None
        counts = copy.scales.result
        if block_index is None and not _checks.differ(counts, (*[1] * (len(counts) - part.ndim), *part.shape)):
            unmoved = part if len(counts) == part.ndim else step(torch.reshape, part, counts)
            return step(Tensor.clone, unmoved) if part.is_contiguous() else step(own_copy, unmoved)
        finer = plan_finer(op, Source.of(part), copy.shape, args.block_shape, copy.finer)
        return plan_copy(op, finer, copy.scales, block_index)

    data = plan_copy(op, Source.of(args.data), copy.codes, index, FORMATS[args.format].packing, is_tuned=True)
    return in_order(index, data, (plan_scales(args.scale), plan_scales(args.zero_point), data))


# Derivatives


def mark_constants(ctx: Any, results: Sequence[Any], needs_scale: bool, needs_zero_point: bool) -> None:
    """Codes have no gradient, although float8 ones are floats. Nor has a part that comes from one without."""
    scale, zero_point, data = results
    constants = [data]
    if not needs_scale:
        constants.append(scale)
    if zero_point is not None and not needs_zero_point:
        constants.append(zero_point)
    ctx.mark_non_differentiable(*constants)
    ctx.set_materialize_grads(False)


def save(ctx: Any, args: Arguments, results: Sequence[Any]) -> None:
    """A copy's derivative needs no tensor but an index."""
    mark_constants(
        ctx, results, args.scale.requires_grad, args.zero_point is not None and args.zero_point.requires_grad
    )
    ctx.stored_shape = args.data.shape
    ctx.args = args._replace(data=None, scale=None, zero_point=None)
    if "index" in args._fields:
        ctx.save_for_backward(args.index)
        ctx.args = ctx.args._replace(index=None)


Reduction = Callable[[Tensor], Tensor]


def backward_by(reduction_for: Callable[[Arguments, Sequence[int]], Reduction]) -> Backward:
    """`reduction_for(args, shape)` sums the gradient of a result's scales back to those of the codes of `shape`."""

    def backward(ctx: Any, needs: Arguments, *grads: Tensor | None) -> Gradients:
        args = ctx.args._replace(index=ctx.saved_tensors[0]) if "index" in ctx.args._fields else ctx.args
        reduce = reduction_for(args, code_shape(ctx.stored_shape, FORMATS[args.format].packing, args.padding))
        found = {}
        for name, grad in zip(("scale", "zero_point"), grads[:2], strict=True):
            if grad is not None:
                found[name] = reduce(grad.to(torch.promote_types(grad.dtype, torch.float32))).to(grad.dtype)
        return found

    return backward
