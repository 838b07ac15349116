"""The index of the `scatter` functions, which is in any order and may differ along any dimension."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotune.gpus import on_host

from ..._core import batching, checks
from ..._core.dtypes import FLOATS, INDICES, INEXACT
from ..._core.op import Arguments
from ..._core.plan_cache import PlanCache
from ..._core.schema import Schema
from ..._core.sharding import is_sharded
from ..._core.steps import step
from ..._torch_private.symbolic import holds
from ...routing.backends import backend
from ...segments.layout import MOST_SEGMENTS, Segments, check_count
from ...segments.reduce import NUMBERS, ORDERED
from . import formulas
from .call import COMPOSITES, REDUCTIONS, Call, check_rank_of_out, dtype_for
from .evaluators import Evaluator, composer_for

_DTYPES = {"sum": NUMBERS, "mean": NUMBERS, "prod": NUMBERS, "min": ORDERED, "max": ORDERED, "squares": ORDERED}


def _plan_without_copies(args: Arguments, _: Any) -> Tensor:
    _, src, index, dim = args
    if not (src.ndim and index.dtype in INDICES and on_host(index)):
        return index
    others = [each for each in reversed(range(index.ndim)) if each != dim % src.ndim and index.size(each) > 1]
    if not any(index.stride(each) for each in others):
        return index
    return step(_drop_copies, index, tuple(others), backend(index.device).are_copies)


def _drop_copies(index: Tensor, dims: tuple[int, ...], are_copies: Callable[[Tensor, int], bool]) -> Tensor:
    distinct = index
    for dim in dims:
        if distinct.stride(dim) == 0:
            distinct = distinct.narrow(dim, 0, 1)
        elif are_copies(distinct, dim):
            distinct = distinct.narrow(dim, 0, 1).contiguous()
    return distinct.expand_as(index)


_AS_GIVEN = Schema("(str op, Tensor src, Tensor index, int dim)", lambda op, src, index, dim: index, "", {})
without_copies = PlanCache(_AS_GIVEN, _plan_without_copies, skips_dispatcher=True).call
"""An index that holds copies of itself along some dimensions, as after `repeat`, as an expanded view of the first.

Only the values tell that, and the shapes of what an op saves follow from it. So it is no part of the op, and tracers,
modes and subclasses get the index as it is. Any other index shows a difference within its first rows.
"""


def declare(args: Arguments) -> Call:
    """The dimensions along which the index differs, and those between them, are flattened into rows."""
    op, src, index, _, out, dim_size, reduce, *_ = args
    checks.one_of(op, "reduce", reduce, REDUCTIONS)
    formula = COMPOSITES.get(op) or REDUCTIONS[reduce]
    checks.dtype(op, "src", src, _DTYPES.get(formula, FLOATS))
    if formula == "mean" and (out is not None or src.dtype not in INEXACT):
        formula = "total"
    dim = _dimension(op, args.dim, src.ndim)
    checks.dtype(op, "index", index, INDICES)
    checks.same_device(op, "index", index, "src", src)
    shape = _aligned_shape(index.shape, src.ndim, dim)
    pairs = zip(shape, src.shape, strict=False)
    if len(shape) > src.ndim or any(holds(size != full) and holds(size != 1) for size, full in pairs):
        given = f"{list(index.shape)} along dim {dim}" if index.ndim == 1 else list(index.shape)
        raise RuntimeError(f"{op}: index must broadcast to the shape of src, {list(src.shape)}, got {given}")
    check_count(op, "dim_size", dim_size, MOST_SEGMENTS)
    check_rank_of_out(args)
    segments = dim_size if out is None else out.size(dim)
    if segments is None and holds(src.size(dim) * index.numel() == 0):
        segments = 0
    repeated = _repeated_dims(index, dim)
    varying = [each for each, size in enumerate(shape) if each == dim or not (each in repeated or holds(size == 1))]
    first = varying[0]
    sizes = (dim, first, varying[-1] + 1, src.size(dim), segments, (1,) * first)
    call = Call(args, formula, dtype_for(formula, src), *sizes, is_sorted=False)
    call.check_out()
    return call


def _dimension(op: str, dim: int, ndim: int) -> int:
    if ndim == 0:
        raise RuntimeError(f"{op}: src must have at least one dimension, got a scalar tensor")
    return checks.dimension(op, "dim", dim, ndim)


def _aligned_shape(shape: Any, ndim: int, dim: int) -> tuple[int, ...]:
    """A vector lies along `dim`, and any other index lacks its last dimensions."""
    shape = (*[1] * dim, *shape) if len(shape) == 1 else tuple(shape)
    return *shape, *[1] * (ndim - len(shape))


def _repeated_dims(index: Tensor, dim: int) -> list[int]:
    """Those but `dim` along which the caller has expanded the index."""
    others = [each for each in range(index.ndim) if each != dim and index.ndim > 1]
    return [each for each in others if holds(index.stride(each) == 0) and holds(index.size(each) > 1)]


def _distinct_ids(evaluator: Evaluator, index: Tensor, dim: int) -> Tensor:
    """The contiguous index, with a size of 1 in its `_repeated_dims`."""
    repeated = _repeated_dims(index, dim)
    if not repeated:
        return index.contiguous()
    slices = tuple(slice(1 if each in repeated else None) for each in range(index.ndim))
    return evaluator.apply(Tensor.contiguous, evaluator.apply(operator.getitem, index, slices))


def _expanded(ids: Tensor, dim: int, shape: tuple[int, ...]) -> Tensor:
    """The dimensions of `ids` past those of `shape` have a size of 1."""
    return ids.view(_aligned_shape(ids.shape, len(shape), dim)[: len(shape)]).expand(shape).contiguous()


def ids_shape(call: Call) -> tuple[int, ...]:
    """With an id for each of the flattened rows, and a size of 1 in the dimensions before them."""
    return *call.batch, *call.flattened_shape(call.rows)


def ids_of_rows(evaluator: Evaluator, call: Call) -> Tensor:
    """Contiguous ids with the entries of `ids_shape`, in the index's dtype. It may be the caller's own tensor."""
    index = call.args.index
    ids = _distinct_ids(evaluator, index, call.dim)
    if not (call.is_flattened or _is_broadcast(call, index)):
        return ids
    return evaluator.apply(_expanded, ids, call.dim, ids_shape(call))


def _is_broadcast(call: Call, index: Tensor) -> bool:
    return not holds(_aligned_shape(index.shape, call.args.src.ndim, call.dim)[call.dim] == call.rows)


def sorted_rows(evaluator: Evaluator, call: Call, index: Tensor) -> Segments:
    """Checks the ids, and sorts the flattened rows by them."""
    ids = _distinct_ids(evaluator, index, call.dim)
    if index.dtype != torch.int64:
        ids = evaluator.apply(Tensor.long, ids)
    if not holds(call.rows == 0):
        ids = evaluator.in_range(ids, index.numel(), call.segments, call.args.op, "index")
    if call.is_flattened or _is_broadcast(call, index):
        ids = evaluator.apply(_keys, ids, call.shape_with(call.segments), call.dim, call.first, call.end, call.rows)
    return evaluator.sort(ids)


def _keys(ids: Tensor, shape: tuple[int, ...], dim: int, first: int, end: int, rows: int) -> Tensor:
    """For each row, its position in the dimensions `[first, end)` of a result of `shape`."""
    leading = (1,) * dim if ids.ndim == 1 else ()
    ids = ids.reshape((*leading, *ids.shape, *[1] * (len(shape) - len(leading) - ids.ndim)))
    keys = ids.expand(*ids.shape[:dim], rows, *ids.shape[dim + 1 :]) * math.prod(shape[dim + 1 : end])
    for each in range(first, end):
        if each != dim:
            starts = torch.arange(shape[each], device=ids.device) * math.prod(shape[each + 1 : end])
            keys = keys + starts.view(shape[each], *[1] * (len(shape) - each - 1))
    return keys.contiguous()


def count_segments(evaluator: Evaluator, index: Tensor, dim: int) -> Any:
    """The highest id plus one. The check of the range refuses an id for which this is clamped."""
    apply = evaluator.apply
    highest = apply(Tensor.item, apply(torch.max, _distinct_ids(evaluator, index, dim)))
    return apply(torch.sym_max, apply(operator.add, apply(torch.sym_min, highest, MOST_SEGMENTS - 1), 1), 0)


def compose(call: Call) -> tuple[Any, ...]:
    """The call's `Results`, by calls of the segment ops."""
    index: Any = call.args.index
    if is_sharded(index):
        index = index.full_tensor()
        call = declare(call.args._replace(index=index))
    if call.segments is None:
        checks.may_size_by_values(call.args.op, index, "dim_size")
        call = call._replace(segments=count_segments(composer_for(call), index, call.dim))
    if call.formula == "logsumexp":  # A segment of only −inf gives the constant 0, so its derivatives are 0.
        src = call.args.src
        call = call._replace(args=call.args._replace(src=src.masked_fill(src == -math.inf, -math.inf)))
    composer = composer_for(call)
    results = formulas.evaluate(composer, call, sorted_rows(composer, call, index), getattr(call.args, "eps", 0))
    return formulas.with_replicated_integers(results)


def mapped_call(info: Any, dims: Arguments, args: Arguments) -> Arguments | None:
    """With the mapped dimension as a leading one, along which the index does not differ. `None` if it does."""
    if dims.index is not None:
        if args.dim_size is None and args.out is None:
            raise RuntimeError(f"{args.op}: under vmap over the index, give dim_size")
        return None
    src = batching.in_front(info, dims.src, args.src)
    return args._replace(
        src=src,
        index=args.index[None] if args.index.ndim > 1 else args.index,
        dim=_dimension(args.op, args.dim, src.ndim - 1) + 1,
        out=batching.in_front(info, dims.out, args.out),
    )
