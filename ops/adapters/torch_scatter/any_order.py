"""The `scatter` functions, whose index is in any order and may differ along any dimension."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from ..._core import batching, checks
from ..._core.dtypes import FLOATS, INDICES, INEXACT
from ..._core.op import Arguments, define
from ..._core.sharding import is_sharded
from ..._core.steps import step
from ..._torch_private.dispatcher import in_forward_mode, in_transform
from ..._torch_private.symbolic import holds
from ..._torch_private.tensors import are_in_memory
from ...segments.layout import MOST_SEGMENTS, check_count
from ...segments.reduce import NUMBERS, ORDERED
from . import formulas
from .call import COMPOSITES, EXTREMA, REDUCTIONS, Call, check_rank_of_out, dtype_for
from .evaluators import Evaluator, Planner, composer_for

_DTYPES = {"sum": NUMBERS, "mean": NUMBERS, "prod": NUMBERS, "min": ORDERED, "max": ORDERED, "squares": ORDERED}


def reduce(
    op: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, reduce: str
) -> tuple[Tensor, Any]:
    """The result, and for a minimum or maximum its positions along `dim`."""
    output, _, _, integers, _ = _scatter(op, src, index, dim, out, dim_size, reduce, forward_mode=in_forward_mode())
    if reduce == "mean" and integers is not None:
        mean = formulas.mean_of(output, integers, out, src.dtype, "floor")
        return mean if out is None else out.copy_(mean), None
    return (output, integers) if out is None else formulas.into_out(out, output, integers, reduce, src.size(dim))


def std(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, unbiased: bool) -> Tensor:
    squares, _, _, counts, _ = _scatter("scatter_std", src, index, dim, out, dim_size, forward_mode=in_forward_mode())
    if out is not None:
        squares = squares + out
        out.copy_(squares)
    divisors = (counts - 1).clamp(min=1) if unbiased else counts
    variance = squares / (divisors.to(squares.dtype) + 1e-6)
    is_flat = variance == 0  # The root has no slope there. `torch.std` takes it for 0.
    dtype = src.dtype if src.is_floating_point() else torch.get_default_dtype()
    return variance.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0).to(dtype)


def softmax(op: str, src: Tensor, index: Tensor, dim: int, dim_size: int | None, eps: float) -> Tensor:
    output = _scatter(op, src, index, dim, None, dim_size, "sum", eps, in_forward_mode())[0]
    # The op keeps its output for the backward, and the caller may edit this one. Inside `vmap` no tensor says that it
    # requires a gradient.
    return output.clone() if torch.is_grad_enabled() and (output.requires_grad or in_transform()) else output


def logsumexp(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, eps: float) -> Tensor:
    # The op keeps `src` for the backward. torch_scatter does not, so the caller may edit it.
    if isinstance(src, Tensor) and torch.is_grad_enabled() and (src.requires_grad or in_transform()):
        if not are_in_memory((src,)):
            checks.tensor("scatter_logsumexp", "src", src)
        src = src.clone(memory_format=torch.contiguous_format)
    output = _scatter("scatter_logsumexp", src, index, dim, out, dim_size, "sum", eps, in_forward_mode())[0]
    if out is not None:
        output = torch.logaddexp(output, out.clone())
    output = output.masked_fill(output == -math.inf, 0)
    return output if out is None else out.copy_(output)


def _declare(args: Arguments) -> Call:
    """The dimensions along which the index differs, and those between them, are flattened into rows."""
    op, src, index, _, out, dim_size, reduce, eps, _ = args
    checks.one_of(op, "reduce", reduce, REDUCTIONS)
    formula = COMPOSITES.get(op) or REDUCTIONS[reduce]
    checks.dtype(op, "src", src, _DTYPES.get(formula, FLOATS))
    if formula == "mean" and (out is not None or src.dtype not in INEXACT):
        formula = "total"
    if isinstance(eps, complex):
        raise checks.wrong_type(op, "eps", eps, "a real number")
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
    """The index as contiguous int64, with a size of 1 in its `_repeated_dims`."""
    repeated = _repeated_dims(index, dim)
    if repeated:
        slices = tuple(slice(1 if each in repeated else None) for each in range(index.ndim))
        ids = evaluator.apply(Tensor.contiguous, evaluator.apply(operator.getitem, index, slices))
    else:
        ids = index.contiguous()
    return ids if index.dtype == torch.int64 else evaluator.apply(Tensor.long, ids)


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


def _count(evaluator: Evaluator, index: Tensor, dim: int) -> Any:
    """The highest id plus one. The check of the range refuses an id for which this is clamped."""
    apply = evaluator.apply
    highest = apply(Tensor.item, apply(torch.max, _distinct_ids(evaluator, index, dim)))
    return apply(torch.sym_max, apply(operator.add, apply(torch.sym_min, highest, MOST_SEGMENTS - 1), 1), 0)


def _evaluate(evaluator: Evaluator, call: Call, index: Tensor) -> tuple[Any, ...]:
    ids = _distinct_ids(evaluator, index, call.dim)
    if not holds(call.rows == 0):
        ids = evaluator.in_range(ids, index.numel(), call.segments, call.args.op, "index")
    is_broadcast = not holds(_aligned_shape(index.shape, call.args.src.ndim, call.dim)[call.dim] == call.rows)
    if call.is_flattened or is_broadcast:
        ids = evaluator.apply(_keys, ids, call.shape_with(call.segments), call.dim, call.first, call.end, call.rows)
    return formulas.evaluate(evaluator, call, evaluator.sort(ids), call.args.eps)


def _plan(args: Arguments, call: Call) -> Any:
    """Launchers are bound for a number of segments. If only the index tells that, the plan reads it and calls again."""
    planner = Planner(call.layout)
    if call.segments is not None:
        return _evaluate(planner, call, args.index)
    return step(_scatter, *args._replace(dim_size=_count(planner, args.index, call.dim)))


def compose(call: Call) -> tuple[Any, ...]:
    index: Any = call.args.index
    if is_sharded(index):
        index = index.full_tensor()
        call = _declare(call.args._replace(index=index))
    if call.segments is None:
        checks.may_size_by_values(call.args.op, index, "dim_size")
        call = call._replace(segments=_count(composer_for(call), index, call.dim))
    if call.formula == "logsumexp":  # A segment of only −inf gives the constant 0, so its derivatives are 0.
        src = call.args.src
        call = call._replace(args=call.args._replace(src=src.masked_fill(src == -math.inf, -math.inf)))
    return formulas.with_replicated_integers(_evaluate(composer_for(call), call, index))


def _vmap(info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    """The mapped dimension becomes a leading one, along which the index does not differ."""
    if dims.index is not None:
        if args.dim_size is None and args.out is None:
            raise RuntimeError(f"{args.op}: under vmap over the index, give dim_size")
        return batching.by_loop(_scatter, info, dims, args)
    src = batching.in_front(info, dims.src, args.src)
    changes = {
        "src": src,
        "index": args.index[None] if args.index.ndim > 1 else args.index,
        "dim": _dimension(args.op, args.dim, src.ndim - 1) + 1,
        "out": batching.in_front(info, dims.out, args.out),
    }
    output, offsets, order, integers, saved = _scatter(*args._replace(**changes))
    has_arg = args.op not in COMPOSITES and args.reduce in EXTREMA
    result_dims = (0, None, None, 0 if has_arg else None, None if saved is None else 0)
    return (output, offsets[0], order, integers, saved), result_dims


_scatter = define(
    "scatter(str op, Tensor src, Tensor index, int dim, Tensor? out, SymInt? dim_size, str reduce='sum', "
    "Scalar eps=0, bool forward_mode=False) -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
    declare=_declare,
    plan=_plan,
    composite=compose,
    save=formulas.save,
    backward=formulas.backward,
    vmap=_vmap,
    sharding="ANY_ORDER",
)
