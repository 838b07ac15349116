"""The `scatter` functions, and the op of those that sort their index."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._core import batching, checks
from ..._core.dtypes import INEXACT
from ..._core.op import Arguments, define
from ..._core.steps import step
from ..._torch_private.dispatcher import in_forward_mode, in_transform
from ..._torch_private.tensors import are_in_memory
from . import formulas
from .call import COMPOSITES, EXTREMA, Call
from .evaluators import Planner
from .index import compose, count_segments, declare, mapped_call, sorted_rows, without_copies
from .sums import scatter_sum


def reduce(
    op: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, reduce: str
) -> tuple[Tensor, Any]:
    """The result, and for a minimum or maximum its positions along `dim`."""
    index = without_copies(op, src, index, dim) if getattr(index, "ndim", 0) > 1 else index
    if reduce in ("sum", "add") or (reduce == "mean" and out is None and getattr(src, "dtype", None) in INEXACT):
        output = scatter_sum(op, src, index, dim, out, dim_size, reduce, in_forward_mode())[0]
        return output if out is None else out.copy_(output + out), None
    output, _, _, integers, _ = _scatter(op, src, index, dim, out, dim_size, reduce, forward_mode=in_forward_mode())
    if reduce == "mean" and integers is not None:
        mean = formulas.mean_of(output, integers, out, src.dtype, "floor")
        return mean if out is None else out.copy_(mean), None
    return (output, integers) if out is None else formulas.into_out(out, output, integers, reduce, src.size(dim))


def std(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, unbiased: bool) -> Tensor:
    index = without_copies("scatter_std", src, index, dim) if getattr(index, "ndim", 0) > 1 else index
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
    index = without_copies(op, src, index, dim) if getattr(index, "ndim", 0) > 1 else index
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
    index = without_copies("scatter_logsumexp", src, index, dim) if getattr(index, "ndim", 0) > 1 else index
    output = _scatter("scatter_logsumexp", src, index, dim, out, dim_size, "sum", eps, in_forward_mode())[0]
    if out is not None:
        output = torch.logaddexp(output, out.clone())
    output = output.masked_fill(output == -math.inf, 0)
    return output if out is None else out.copy_(output)


def _declare(args: Arguments) -> Call:
    if isinstance(args.eps, complex):
        raise checks.wrong_type(args.op, "eps", args.eps, "a real number")
    return declare(args)


def _plan(args: Arguments, call: Call) -> Any:
    """Launchers are bound for a number of segments. If only the index tells that, the plan reads it and calls again."""
    planner = Planner(call.layout)
    if call.segments is not None:
        return formulas.evaluate(planner, call, sorted_rows(planner, call, args.index), args.eps)
    return step(_scatter, *args._replace(dim_size=count_segments(planner, args.index, call.dim)))


def _vmap(info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    mapped = mapped_call(info, dims, args)
    if mapped is None:
        return batching.by_loop(_scatter, info, dims, args)
    output, offsets, order, integers, saved = _scatter(*mapped)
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
