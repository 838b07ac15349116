"""`scatter`'s sums and means. A back end may make them without a sort, and their backward never needs one."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import batching, checks
from ..._core.autograd import Gradients
from ..._core.dtypes import FLOATS, INDICES, INEXACT, wide
from ..._core.op import Arguments, Result, define
from ..._core.steps import checked, step
from ..._torch_private.symbolic import holds
from ...routing.backends.portable import stray_error
from ...segments.layout import MOST_SEGMENTS, size_from_values
from . import formulas
from .backends import Sizes, Sum, backend
from .call import Call
from .evaluators import Planner
from .index import compose, count_segments, declare, ids_of_rows, ids_shape, mapped_call, sorted_rows


def _sizes(shape: Any, dim: int, first: int, end: int, rows: Any, segments: Any) -> Sizes:
    """The ids differ along the dimensions `[first, end)` of `shape`."""
    batches = math.prod(shape[:dim])
    groups = math.prod(shape[dim + 1 : end])
    return Sizes(batches, math.prod(shape[first:dim]), rows, segments, groups, math.prod(shape[end:]))


class _Forward(NamedTuple):
    """The fields after `sizes` are for the workload line."""

    call: Call
    sizes: Sizes
    workload: str | None
    reduce: str
    dtype: torch.dtype
    index_dtype: torch.dtype
    backward: bool
    batch: int
    rows: int
    segments: int
    groups: int
    features: int

    @property
    def results(self) -> tuple[Result | None, ...]:
        """The output. For the backward also a copy of the ids, and for a mean the divisors."""
        call = self.call
        args = call.args
        if call.segments is None:
            call = call._replace(segments=size_from_values(args.op, "dim_size", args.src))
        output = Result(call.output_shape, call.dtype)
        if not args.for_backward:
            return output, None, None
        counts_shape = (*call.flattened_shape(call.segments), *[1] * (args.src.ndim - call.end))
        counts = Result(counts_shape, wide(call.dtype).to_real()) if call.formula == "mean" else None
        return output, Result(ids_shape(call), args.index.dtype), counts


def _declare(args: Arguments) -> _Forward:
    call = declare(args)
    checks.one_of(args.op, "reduce", call.formula, ("sum", "mean"))
    sizes = _sizes(args.src.shape, call.dim, call.first, call.end, call.rows, call.segments)
    workload = None if call.segments is None else "scatter"
    options = (call.formula, call.dtype, args.index.dtype, args.for_backward)
    return _Forward(call, sizes, workload, *options, sizes.batches, *sizes[2:])


def _plan(args: Arguments, forward: _Forward) -> Any:
    """Launchers are bound for a number of segments. If only the index tells that, the plan reads it and calls again."""
    call = forward.call
    planner = Planner(call.layout)
    if call.segments is None:
        count = count_segments(planner, args.index, call.dim)
        error: Any = (stray_error, args.index, 0, MOST_SEGMENTS - 1, args.op, "index")
        count = step(checked, step(operator.lt, count, MOST_SEGMENTS), count, *error)  # Before it is allocated.
        return step(scatter_sum, *args._replace(dim_size=count))
    ids = ids_of_rows(planner, call)
    if all(forward.sizes):
        work = Sum(args, call.formula == "mean", ids, forward.sizes, forward.results)
        unsorted = backend(args.src.device).plan_sum(work)
        if unsorted is not None:
            return unsorted
    segments = sorted_rows(planner, call, args.index)
    output = formulas.evaluate(planner, call, segments)[0]
    _, kept_ids, counts = forward.results
    copy = kept_ids and step(
        torch.clone, step(torch.reshape, ids, kept_ids.shape), memory_format=torch.contiguous_format
    )
    return output, copy, counts and step(Tensor.to, formulas.counts_of(planner, call, segments), counts.dtype)


def composed(forward: _Forward) -> tuple[Any, ...]:
    return compose(forward.call)[0], None, None


def _save(ctx: Any, args: Arguments, results: tuple[Any, ...]) -> None:
    ctx.dim = args.dim % args.src.ndim
    ctx.save_for_backward(*results[1:])


def _backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    if not needs.src:
        return {}
    ids, counts = ctx.saved_tensors
    return {"src": _gather(grad if counts is None else (grad / counts).to(grad.dtype), ids, ctx.dim)}


def _vmap(info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    mapped = mapped_call(info, dims, args)
    if mapped is None:
        return batching.by_loop(scatter_sum, info, dims, args)
    output, ids, counts = scatter_sum(*mapped)
    return (output, None if ids is None else ids[0], counts), (0, None, None)


scatter_sum = define(
    "scatter_sum(str op, Tensor src, Tensor index, int dim, Tensor? out, SymInt? dim_size, str reduce='sum', "
    "bool forward_mode=False, bool for_backward=False) -> (Tensor, Tensor?, Tensor?)",
    declare=_declare,
    plan=_plan,
    composite=composed,
    save=_save,
    backward=_backward,
    vmap=_vmap,
    sharding="SUM",
)
"""`out` only gives the number of segments."""


class _Gather(NamedTuple):
    sizes: Sizes
    results: Result


def _declare_gather(args: Arguments) -> _Gather:
    op = "scatter_sum_backward"
    grad, ids, dim = args
    checks.dtype(op, "grad", grad, INEXACT)
    checks.dtype(op, "ids", ids, INDICES)
    checks.same_device(op, "ids", ids, "grad", grad)
    end = ids.ndim
    if not 0 <= dim < end <= grad.ndim:
        raise RuntimeError(f"{op}: ids must have more than {dim} dimensions and at most {grad.ndim}, got {end}")
    first = next(each for each in range(end) if each == dim or not holds(ids.size(each) == 1))
    shape = (*grad.shape[:dim], ids.size(dim), *grad.shape[dim + 1 :])
    if checks.differ(ids.shape[first:], shape[first:end]):
        raise RuntimeError(f"{op}: ids must broadcast to {list(shape)}, got {list(ids.shape)}")
    return _Gather(_sizes(shape, dim, first, end, ids.size(dim), grad.size(dim)), Result(shape, grad.dtype))


def _plan_gather(args: Arguments, call: _Gather) -> Tensor:
    grad, ids, dim = args
    has_kernel = all(call.sizes) and grad.dtype in FLOATS
    return backend(grad.device, has_kernel).plan_gather(grad, ids.contiguous(), dim, call.sizes, call.results)


def _save_gather(ctx: Any, args: Arguments, result: Tensor) -> None:
    ctx.dim = args.dim
    ctx.segments = args.grad.size(args.dim)
    ctx.save_for_backward(args.ids)


def _gather_backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    return {"grad": scatter_sum("scatter_sum", grad, ctx.saved_tensors[0], ctx.dim, None, ctx.segments)[0]}


def _vmap_gather(info: Any, dims: Arguments, args: Arguments) -> tuple[Tensor, int]:
    if dims.ids is not None:
        return batching.by_loop(_gather, info, dims, args)
    return _gather(args.grad.movedim(dims.grad, 0), args.ids[None], args.dim + 1), 0


_gather = define(
    "scatter_sum_backward(Tensor grad, Tensor ids, int dim) -> Tensor",
    declare=_declare_gather,
    plan=_plan_gather,
    save=_save_gather,
    backward=_gather_backward,
    vmap=_vmap_gather,
    sharding="GATHERED",
)
"""`grad.gather(dim, ids)`, for checked ids that lack the last dimensions and have a size of 1 in the first ones."""
