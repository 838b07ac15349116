"""`quantized_cat`."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune import Bucket, is_worth_tuning, size_bucket

from .._core import checks as _checks
from .._core.autograd import Gradients
from .._core.dtypes import INTEGER_OF_SIZE, wide
from .._core.guarded import guarded
from .._core.jit_trace import traced_whole
from .._core.op import Arguments, Result, define
from .._core.steps import in_order, step
from .._core.symbols import Symbol
from .._torch_private.symbolic import holds
from . import checks, copy, gradients, native
from .backends import backend
from .backends.source import Source
from .formats import FORMATS, WHOLE, block_count, common_divisor, padding_of, scale_shape, stored_shape
from .qtensor import QTensor, Quantized, as_qtensor

_OP = "quantized_cat"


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
    if not isinstance(qs, (tuple, list)):
        raise _checks.wrong_type(_OP, "qs", qs, "a tuple or list")
    if not qs:
        raise RuntimeError(f"{_OP}: qs is empty, expected at least one tensor")
    given: Any = qs
    are_native = True
    for q in given:
        are_native = are_native and isinstance(q, Tensor) and q.is_quantized
    sources = [*itertools.starmap(QTensor, native.for_cat(_OP, given))] if are_native else given
    first = sources[0] if are_native else as_qtensor(_OP, sources[0], "qs[0]")
    data = []
    scales = []
    zero_points = []
    with_zero_points = []
    paddings = []
    block_shapes: list[int] = []
    is_centred = True
    have_one_scale = True
    for number, q in enumerate(sources):
        if not isinstance(q, QTensor) or not isinstance(q.scale, Tensor):
            q = as_qtensor(_OP, q, f"qs[{number}]") if number else first
        if q.format != first.format or q.scale.dtype != first.scale.dtype:
            raise RuntimeError(
                f"{_OP}: qs[{number}] is {q.format} with scales of {q.scale.dtype}, "
                f"expected {first.format} with scales of {first.scale.dtype}, as qs[0]"
            )
        data.append(q.data)
        scales.append(q.scale)
        if q.zero_point is not None:
            zero_points.append(q.zero_point)
            with_zero_points.append(number)
        paddings.append(q.padding)
        block_shapes += q.block_shape
        is_centred = is_centred and q.is_centred
        have_one_scale = have_one_scale and q.scale is first.scale and q.zero_point is first.zero_point
    arguments = (data, scales, zero_points, with_zero_points, paddings, first.format, block_shapes, dim)
    blocks, padding = _joined_layout(_OP, *arguments, have_one_scale)
    scale, zero_point, codes = _cat(*arguments, blocks)
    result: Any = QTensor(codes, scale, zero_point, first.format, blocks, padding, is_centred)
    return native.restore(_OP, result, given[0]) if are_native else result


class _Part(NamedTuple):
    data: Tensor
    scale: Tensor
    zero_point: Tensor | None
    block_shape: tuple[int, ...]
    shape: tuple[int, ...]

    def is_uniform(self, dim: int) -> bool:
        """Whether `dim` has one block that may grow. One of 1 does not, so that each slice keeps its own scales."""
        block = self.block_shape[dim]
        return block == WHOLE or (block != 1 and holds(self.scale.size(dim) == 1))


def _parts(args: Arguments) -> tuple[list[_Part], int, tuple[int, ...]]:
    """Checks them. Also gives `dim` as it is counted from the front, and the result's shape."""
    count = len(args.data)
    zero_points = dict(zip(args.with_zero_points, args.zero_points, strict=False))
    if not count or {len(args.scales), len(args.paddings)} != {count} or len(zero_points) != len(args.zero_points):
        raise RuntimeError(f"{_OP}: expected a scale and a padding for each of {count} parts, and at least one")
    parts = []
    end = 0
    for number, (data, scale, padding) in enumerate(zip(args.data, args.scales, args.paddings, strict=True)):
        start = end
        end = start + data.ndim if number + 1 < count else len(args.block_shapes)
        block_shape = tuple(args.block_shapes[start:end])
        shape = checks.layout(_OP, data, scale, zero_points.get(number), padding, args.format, block_shape)
        _checks.same_device(_OP, f"qs[{number}]", data, "the codes", args.data[0])
        _checks.dtype(_OP, f"the scale of qs[{number}]", scale, (args.scales[0].dtype,))
        parts.append(_Part(data, scale, zero_points.get(number), block_shape, shape))
    first = parts[0].shape
    dim = _checks.dimension(_OP, "dim", args.dim, len(first))
    for number, part in enumerate(parts):
        if len(part.shape) != len(first) or _checks.differ(_but(part.shape, dim, 0), _but(first, dim, 0)):
            raise RuntimeError(
                f"{_OP}: qs[{number}] has shape {list(part.shape)}, expected {list(first)} but for dimension {dim}"
            )
    return parts, dim, _but(first, dim, sum([part.shape[dim] for part in parts]))


def _but(sizes: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*sizes[:dim], size, *sizes[dim + 1 :])


# The result's blocks


def _declare_layout(args: Arguments) -> tuple[tuple[int, ...], int]:
    """The blocks and the padding. Parts that have the very same scales, and are uniform along `dim`, keep those."""
    parts, dim, shape = _parts(args)
    padding = padding_of(shape, FORMATS[args.format].packing)
    shared = _but(parts[0].block_shape, dim, WHOLE)
    if args.have_one_scale and all(p.is_uniform(dim) and _but(p.block_shape, dim, WHOLE) == shared for p in parts):
        return shared, padding
    filled = [part for part in parts if not holds(part.shape[dim] == 0)]
    block = _common_block(filled, dim, [part.shape[dim] for part in filled[:-1]])  # Each part must start a block.
    if block == WHOLE:
        block = _as_block(filled[0].shape[dim]) if filled else 1
    return tuple([block if each == dim else _common_block(parts, each, []) for each in range(len(shape))]), padding


def _common_block(parts: Sequence[_Part], dim: int, starts: Sequence[int]) -> int:
    """The largest block along `dim` that all parts can be refined to, and that divides `starts`."""
    blocks = [part.block_shape[dim] for part in parts]
    if not starts and len(set(blocks)) == 1:
        return blocks[0]
    # A part with one block fits any, but keeping a block that the others use keeps the layout of a growing cache.
    bounds = [block for part, block in zip(parts, blocks, strict=True) if not part.is_uniform(dim)]
    bounds += starts
    if not bounds:
        return WHOLE
    common = _as_block(bounds[0])
    for bound in bounds[1:]:
        common = common_divisor(common, bound)
    return common


def _as_block(size: int) -> int:
    """A trace holds for one block layout. A plan need not, or each new length would make another."""
    return size if isinstance(size, Symbol) else operator.index(size)


_joined_layout = guarded(
    "(str op, Tensor[] data, Tensor[] scales, Tensor[] zero_points, int[] with_zero_points, SymInt[] paddings, "
    "str format, int[] block_shapes, int dim, bool have_one_scale)",
    _declare_layout,
)

# The op


class _Call(NamedTuple):
    """Its workload line has the first part, and the sizes of the others."""

    parts: list[_Part]
    dim: int
    joined: tuple[int, ...]
    format: str
    blocks: tuple[int, ...]

    @property
    def scaled(self) -> list[_Part]:
        """The parts whose scales the result holds. With one block along `dim`, those of the first serve all."""
        return self.parts[:1] if self.blocks[self.dim] == WHOLE else self.parts

    @property
    def results(self) -> tuple[Result | None, ...]:
        first = self.parts[0]
        size = sum([block_count(part.shape[self.dim], self.blocks[self.dim]) for part in self.scaled])
        counts = _but(scale_shape(first.shape, self.blocks), self.dim, size)
        dtype = self.joined_zero_point_dtype
        data = Result(stored_shape(self.joined, FORMATS[self.format].packing), first.data.dtype)
        return Result(counts, first.scale.dtype), None if dtype is None else Result(counts, dtype), data

    @property
    def joined_zero_point_dtype(self) -> torch.dtype | None:
        dtypes = {part.zero_point.dtype for part in self.scaled if part.zero_point is not None}
        if len(dtypes) < 2:
            return next(iter(dtypes), None)
        return wide(self.parts[0].scale.dtype) if any(dtype.is_floating_point for dtype in dtypes) else torch.int64

    @property
    def workload(self) -> str | None:
        return None if 0 in self.joined else _OP

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(part.shape[self.dim] for part in self.parts[1:])

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.parts[0].block_shape

    @property
    def scale_dtype(self) -> torch.dtype:
        return self.parts[0].scale.dtype


def _declare(args: Arguments) -> _Call:
    parts, dim, shape = _parts(args)
    checks.blocks(_OP, args.result_blocks, len(shape))
    call = _Call(parts, dim, shape, args.format, tuple(args.result_blocks))
    start = 0
    for part in call.scaled:
        copy.check_finer(_OP, part.scale.shape, part.block_shape, call.blocks)
        if holds(start % call.blocks[dim] != 0) and holds(part.shape[dim] != 0):
            raise copy.unfit_blocks(_OP, call.blocks)
        start = start + part.shape[dim]
    return call


def _plan_join(parts: Sequence[Tensor], like: Tensor, dim: int, result: Result) -> Tensor:
    """torch's own kernel copies all parts in one launch. Not every device has it for float8."""
    joined = backend(like.device).plan_empty(like, tuple(result.shape), result.dtype)
    tensors = [joined, *parts]
    if result.dtype.is_floating_point and result.dtype.itemsize == 1:
        tensors = [step(Tensor.view, each, INTEGER_OF_SIZE[1]) for each in tensors]  # type: ignore[arg-type]
    return in_order(step(torch.cat, tensors[1:], dim, out=tensors[0]), joined)  # type: ignore[call-overload]


def _plan_codes(call: _Call, result: Result) -> Tensor:
    packing = FORMATS[call.format].packing
    first = call.parts[0].data
    if not math.prod(call.joined):
        return step(Tensor.new_empty, first, result.shape)
    if packing > 1 and call.dim == first.ndim - 1 and any(part.shape[-1] % packing for part in call.parts[:-1]):
        filled = [part for part in call.parts if part.shape[-1]]
        size = size_bucket(math.prod(result.shape))
        bucket = Bucket(first.device, {"packing": packing}, {"bytes": size}, is_worth_tuning(size))
        sources = [Source.of(part.data) for part in filled]
        return backend(first.device).plan_packed_cat(sources, [part.shape[-1] for part in filled], packing, bucket)
    return _plan_join([part.data for part in call.parts], first, call.dim, result)


def _plan(args: Arguments, call: _Call) -> tuple[Tensor | None, ...]:
    def plan_scales(part: _Part, tensor: Tensor | None, dtype: torch.dtype) -> Tensor:
        if tensor is None:
            return step(Tensor.new_zeros, part.scale, scale_shape(part.shape, call.blocks), dtype=dtype)
        if part.block_shape != call.blocks:
            finer = copy.plan_finer(_OP, Source.of(tensor), part.shape, part.block_shape, call.blocks).view()
        else:
            finer = tensor
        return finer if tensor.dtype == dtype else step(Tensor.to, finer, dtype)  # type: ignore[call-overload]

    scale, zero_point, data = call.results
    assert data is not None
    assert scale is not None
    like = args.data[0]
    scales = _plan_join([plan_scales(part, part.scale, scale.dtype) for part in call.scaled], like, call.dim, scale)
    if zero_point is None:
        return scales, None, _plan_codes(call, data)
    zero_points = [plan_scales(part, part.zero_point, zero_point.dtype) for part in call.scaled]
    return scales, _plan_join(zero_points, like, call.dim, zero_point), _plan_codes(call, data)


def _save(ctx: Any, args: Arguments, results: Sequence[Any]) -> None:
    needs = operator.attrgetter("requires_grad")
    copy.mark_constants(ctx, results, any(map(needs, args.scales)), any(map(needs, args.zero_points)))
    ctx.stored_sizes = [*map(Tensor.size, args.data, itertools.repeat(args.dim))]
    ctx.args = args._replace(data=None, scales=None, zero_points=None)


def _backward(ctx: Any, needs: Arguments, scale_grad: Tensor | None, zero_grad: Tensor | None, _: None) -> Gradients:
    args = ctx.args
    blocks = args.result_blocks
    ndim = len(blocks)
    dim = args.dim % ndim
    packing = FORMATS[args.format].packing if dim == ndim - 1 else 1
    needs_zero_point = dict(zip(args.with_zero_points, needs.zero_points or (), strict=True))
    scales: list[Tensor | None] = [None] * len(ctx.stored_sizes)
    zero_points: list[Tensor | None] = [None] * len(ctx.stored_sizes)
    start = 0
    for number, stored in enumerate(ctx.stored_sizes[: 1 if blocks[dim] == WHOLE else None]):
        own_blocks = args.block_shapes[number * ndim : (number + 1) * ndim]
        is_refined = tuple(own_blocks) != tuple(blocks)
        coarser = gradients.coarser_blocks(blocks, own_blocks) if is_refined else ()
        count = block_count(stored * packing - args.paddings[number] if packing > 1 else stored, blocks[dim])
        wanted = ((scales, scale_grad, needs.scales[number]), (zero_points, zero_grad, needs_zero_point.get(number)))
        for found, grad, is_needed in wanted:
            if grad is None or not is_needed:
                continue
            own = grad.narrow(dim, start, count)
            if is_refined:
                own = gradients.block_sum(own.to(torch.promote_types(own.dtype, torch.float32)), coarser).to(own.dtype)
            found[number] = own
        start = start + count
    return {"scales": scales, "zero_points": [*map(zero_points.__getitem__, args.with_zero_points)]}


_cat = define(
    "quantized_cat.v3(Tensor[] data, Tensor[] scales, Tensor[] zero_points, int[] with_zero_points, SymInt[] paddings, "
    "str format, int[] block_shapes, int dim, SymInt[] result_blocks) -> (Tensor, Tensor?, Tensor)",
    declare=_declare,
    plan=_plan,
    save=_save,
    backward=_backward,
    sharding="CAT",
)
"""`zero_points` are those of the parts `with_zero_points`, and `block_shapes` has one part's after the other."""
