"""The `csr` and `coo` functions, whose rows are sorted."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autotune.gpus import on_host

from ..._core import batching, checks
from ..._core.dtypes import INEXACT
from ..._core.op import Arguments, define
from ..._core.sharding import replicated_like
from ..._torch_private.dispatcher import in_forward_mode
from ..._torch_private.symbolic import holds
from ...segments.backends import backend
from ...segments.bounds import check_segments, declare_given
from ...segments.layout import MOST_ROWS, MOST_SEGMENTS, Bounds, along_axis, check_count
from ...segments.reduce import ORDERED
from . import formulas
from .call import EXTREMA, GATHERS, REDUCTIONS, Call, check_rank_of_out, dtype_for
from .evaluators import Evaluator, Planner, TensorLike, composer_for

_REDUCTIONS = [reduce for reduce in REDUCTIONS if reduce != "mul"]


def reduce_csr(op: str, src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str) -> tuple[Tensor, Any]:
    """The result, and for a minimum or maximum its rows."""
    output, _, _, integers, _ = _csr(op, src, indptr, out, reduce, in_forward_mode())
    if reduce == "mean" and integers is not None:
        output = formulas.mean_of(output, integers, None, src.dtype, "trunc")
        integers = None
    return output if out is None else out.copy_(output), integers


def reduce_coo(
    op: str, src: Tensor, index: Tensor, out: Tensor | None, dim_size: int | None, reduce: str
) -> tuple[Tensor, Any]:
    """As `reduce_csr`, but what `out` holds is included in the reduction."""
    output, _, _, integers, _ = _coo(op, src, index, out, dim_size, reduce, in_forward_mode())
    if reduce == "mean" and integers is not None:
        mean = formulas.mean_of(output, integers, out, src.dtype, "trunc")
        return mean if out is None else out.copy_(mean), None
    if out is None:
        return output, integers
    return formulas.into_out(out, output, integers, reduce, src.size(index.ndim - 1))


def gather(op: str, src: Tensor, bounds: Tensor, name: str, out: Tensor | None) -> Tensor:
    output, offsets, *_ = (_csr if name == "indptr" else _coo)(op, src, bounds, out, forward_mode=in_forward_mode())
    if out is None:
        return output
    axis = bounds.ndim - 1
    row = replicated_like(torch.arange(out.size(axis), device=src.device), offsets)
    is_inside = along_axis((row >= offsets[..., :1]) & (row < offsets[..., -1:]), src, axis)
    return out.copy_(torch.where(replicated_like(is_inside, output), output, out))


def _bounds(args: Arguments) -> tuple[Tensor, Bounds]:
    """A GPU syncs to check an `index`, which may well be unsorted. It only asserts an `indptr`."""
    if "indptr" in args._fields:
        return args.indptr, Bounds("offsets", args.indptr.dtype, True, args.op, "indptr")
    return args.index, Bounds("indices", args.index.dtype, False, args.op, "index")


def _broadcast_shape(given: Tensor, bounds: Bounds, src: Tensor, rows: Any) -> tuple[int, ...]:
    """Bounds that all batches share are a vector. An empty `indptr` stands for `[0]`."""
    *batch, entries = given.shape
    if bounds.form == "offsets" and holds(entries == 0):
        return (1,)
    if bounds.form == "indices" and holds(entries == 1):
        entries = rows
    if all(holds(size == 1) for size in batch):
        return (entries,)
    return *(full if holds(size == 1) else size for size, full in zip(batch, src.shape, strict=False)), entries


def _declare(args: Arguments) -> Call:
    op, src, _, out, *_ = args
    given, bounds = _bounds(args)
    checks.one_of(op, "reduce", args.reduce, _REDUCTIONS)
    checks.dtype(op, "src", src, ORDERED)
    if not 1 <= given.ndim <= src.ndim:
        expected = f"from 1 to the {src.ndim} dimensions of src"
        raise RuntimeError(f"{op}: {bounds.name} must have {expected}, got {given.ndim}")
    check_rank_of_out(args)
    axis = given.ndim - 1
    is_coo = bounds.form == "indices"
    size_of_out = None if out is None else out.size(axis)
    formula = "gather" if op in GATHERS else REDUCTIONS[args.reduce]
    rows = src.size(axis)
    segments = None
    if formula == "gather":
        rows = given.size(-1) if is_coo else size_of_out
        segments = src.size(axis) if is_coo else None
    elif is_coo and out is None:
        check_count(op, "dim_size", args.dim_size, MOST_SEGMENTS)
        segments = args.dim_size
    elif is_coo:
        segments = size_of_out
    if formula == "mean" and (src.dtype not in INEXACT or (is_coo and out is not None)):
        formula = "total"
    like: Any = TensorLike(_broadcast_shape(given, bounds, src, rows), given.dtype, given.device)
    layout = declare_given(src, axis, like, bounds, rows, segments).layout
    if formula == "gather":
        check_segments(op, "src", src, layout)
    sizes = (axis, axis, axis + 1, rows, layout.segments, like.shape[:-1])
    call = Call(args, formula, dtype_for(formula, src), *sizes, is_sorted=True)
    call.check_out()
    return call


def _broadcast(given: Tensor, shape: tuple[int, ...]) -> Tensor:
    if holds(given.numel() == 0):
        return given.new_zeros(shape)
    return (given.flatten() if len(shape) == 1 else given).expand(shape).contiguous()


def _with_falls_out_of_range(indptr: Tensor) -> Tensor:
    """An entry that is less than the one before becomes −1, so that one assertion finds both faults."""
    return indptr.long().masked_fill(indptr < functional.pad(indptr, (1, -1)), -1)


def _evaluate(evaluator: Evaluator, call: Call) -> tuple[Any, ...]:
    given, bounds = _bounds(call.args)
    shape = _broadcast_shape(given, bounds, call.args.src, call.rows)
    is_asserted = bounds.form == "offsets" and not on_host(given)
    given = evaluator.apply(_broadcast, given, shape) if checks.differ(given.shape, shape) else given.contiguous()
    if is_asserted:
        end = MOST_ROWS if call.rows is None else call.rows + 1
        marked = evaluator.apply(_with_falls_out_of_range, given)
        given = evaluator.in_range(marked, math.prod(shape), end, bounds.op, bounds.name)
        bounds = bounds._replace(dtype=torch.int64)
    return formulas.evaluate(evaluator, call, evaluator.offsets(given, shape, bounds))


def _plan(args: Arguments, call: Call) -> tuple[Any, ...]:
    layout = call.layout
    if layout.segments is None and args.index.ndim == 1 and args.index.shape[0] == layout.rows:
        bounds = Bounds("indices", args.index.dtype, False, args.op, "index")
        layout = layout._replace(segments=backend(layout.device).read_count(args.index, bounds))
    return _evaluate(Planner(layout), call)


def compose(call: Call) -> tuple[Any, ...]:
    return formulas.with_replicated_integers(_evaluate(composer_for(call), call))


def _vmap(op: Callable[..., Any], name: str, info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    """The mapped dimension becomes one more batch."""
    given = getattr(args, name)
    dim = getattr(dims, name)
    is_gather = args.op in GATHERS
    if dim is not None and args.out is None:
        if name == "indptr" and is_gather:
            raise RuntimeError(f"{args.op}: under vmap over indptr, give out")
        if name == "index" and not is_gather and args.dim_size is None:
            raise RuntimeError(f"{args.op}: under vmap over the index, give dim_size")
    if given.ndim == (dim is not None):
        raise RuntimeError(f"{args.op}: {name} must have at least one dimension, got a scalar tensor")
    changes = {
        "src": batching.in_front(info, dims.src, args.src),
        name: given[None] if dim is None else given.movedim(dim, 0),
        "out": batching.in_front(info, dims.out, args.out),
    }
    results = op(*args._replace(**changes))
    of_bounds = 0 if results[1].ndim > 1 else None
    of_integers = None if results[3] is None else 0 if args.reduce in EXTREMA else of_bounds
    return results, (0, of_bounds, None, of_integers, None)


_define = functools.partial(
    define,
    declare=_declare,
    plan=_plan,
    composite=compose,
    save=formulas.save,
    backward=formulas.backward,
    sharding="IN_ORDER",
)
_csr: Callable[..., Any] = _define(
    "segment_csr(str op, Tensor src, Tensor indptr, Tensor? out, str reduce='sum', bool forward_mode=False) "
    "-> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
    vmap=lambda *call: _vmap(_csr, "indptr", *call),
)
_coo: Callable[..., Any] = _define(
    "segment_coo(str op, Tensor src, Tensor index, Tensor? out, SymInt? dim_size=None, str reduce='sum', "
    "bool forward_mode=False) -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
    vmap=lambda *call: _vmap(_coo, "index", *call),
)
