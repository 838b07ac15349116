"""The `scatter` functions, whose index is in any order and may differ along any dimension."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._core.dtypes import FLOATS, INDICES, wide
from ..._core.sharding import replicated_like
from ..._torch_private.dispatcher import in_transform
from ..._torch_private.symbolic import assume_between, holds
from ...routing.ids import ids_in_range
from ...routing.route import sort
from ...segments import transition as arguments
from ...segments.layout import MOST_SEGMENTS, companion
from ...segments.reduce import NUMBERS, ORDERED
from ...segments.transition import Routed, counts_of
from .in_order import check_out, join_extremum, reduce_rows
from .primitives import segment_expand, segment_extremum, segment_logsumexp, segment_reduce, segment_softmax

EPS = 1e-12  # torch_scatter's default. It is added to sums of at least 1, so it is left out.

_REDUCTIONS = {"sum": "sum", "add": "sum", "mul": "prod", "mean": "mean", "min": "min", "max": "max"}


class _Rows(NamedTuple):
    """A call as segments. The dimensions along which the index differs, and those between them, are one `axis`."""

    data: Tensor
    route: Routed
    axis: int
    dim: int
    shape: tuple[int, ...]  # Of a reduction's result.
    inner: int  # The rows from one entry of `dim` to the next.


def aligned(index: Tensor, ndim: int, dim: int) -> Tensor:
    """A vector lies along `dim`, and any other index lacks its last dimensions."""
    for _ in range(dim if index.dim() == 1 else 0):
        index = index.unsqueeze(0)
    for _ in range(index.dim(), ndim):
        index = index.unsqueeze(-1)
    return index


def _compact(op: str, index: Tensor, src: Tensor, dim: int) -> Tensor:
    """With a size of 1 wherever it is broadcast, also by its caller, but for `dim`."""
    given, index = list(index.shape), aligned(index, src.ndim, dim)
    sizes = zip(index.shape, src.shape, strict=False)
    if index.ndim > src.ndim or any(holds(size != 1) and holds(size != full) for size, full in sizes):
        along = f" along dim {dim}" if len(given) == 1 else ""
        raise RuntimeError(f"{op}: index must broadcast to the shape of src, {list(src.shape)}, got {given}{along}")
    for other in range(src.ndim):
        if other != dim and holds(index.stride(other) == 0) and holds(index.size(other) > 1):
            index = index.narrow(other, 0, 1)
    return index.expand(*index.shape[:dim], src.size(dim), *index.shape[dim + 1 :])


def _count(op: str, index: Tensor) -> int:
    """The highest index plus one."""
    if holds(index.numel() == 0):
        return 0
    if index.is_meta:
        raise RuntimeError(f"{op}: meta tensors have no values to take the result's size from; give dim_size")
    checks.may_size_by_values(op, index, "dim_size")
    count: Any = (index.max().long().clamp(-1, MOST_SEGMENTS - 1) + 1).item()
    if torch.compiler.is_compiling() or isinstance(count, torch.SymInt):
        assume_between(count, 0, MOST_SEGMENTS)
    return count


def _rows(op: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None) -> _Rows:
    dim = arguments.axis_of(op, "src", src, dim, "dim")
    checks.tensor(op, "index", index, INDICES)
    checks.same_device(op, "index", index, "src", src)
    index, count = _compact(op, index, src, dim), arguments.count(op, "dim_size", dim_size, MOST_SEGMENTS)
    if out is not None:
        check_out(op, out, src)
        count = out.size(dim)
    shape = (*src.shape[:dim], _count(op, index) if count is None else count, *src.shape[dim + 1 :])
    if out is not None:
        companion(op, "out", out, shape, src.dtype, src)
    ids = ids_in_range(index, 0, shape[dim], op, "index")
    varying = [each for each in range(src.ndim) if each == dim or not holds(index.size(each) == 1)]
    first, end = varying[0], varying[-1] + 1
    if end - first > 1:  # Each id becomes its place in those dimensions of the result.
        places: Any = 0
        for each in range(first, end):
            own = ids if each == dim else aligned(torch.arange(shape[each], device=src.device), src.ndim, each)
            places = places * shape[each] + own
        ids = places
    order, _, offsets = sort(ids, math.prod(shape[first:end]))
    inner = math.prod(shape[dim + 1 : end])
    return _Rows(src.flatten(first, end - 1), Routed(offsets, order), first, dim, shape, inner)


def _shaped(result: Tensor, shape: Any) -> Tensor:
    return result if result.ndim == len(shape) else result.reshape(shape)


def reduce(
    op: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, kind: str
) -> tuple[Tensor, Any]:
    """The result, and for a minimum or maximum its places along `dim`."""
    kind = arguments.reduction(op, kind, _REDUCTIONS)
    checks.tensor(op, "src", src, ORDERED if kind in ("min", "max") else NUMBERS)
    data, route, axis, dim, shape, inner = _rows(op, src, index, dim, out, dim_size)
    if kind == "prod":
        product = _shaped(segment_reduce(data, route, axis, kind), shape)
        return product if out is None else out.mul_(product), None
    if kind in ("sum", "mean"):
        start = None if out is None else out.flatten(axis, axis + src.ndim - data.ndim)
        result = _shaped(reduce_rows(data, route, axis, kind, start, "floor")[0], shape)
        return result if out is None else out.copy_(result), None
    result, rows = (_shaped(part, shape) for part in segment_extremum(data, route, axis, kind))
    if data.ndim < src.ndim:
        places = rows // max(inner, 1) % max(src.size(dim), 1)
        rows = torch.where(rows < data.size(axis), places, src.size(dim))
    return (result, rows) if out is None else join_extremum(out, result, rows, src.size(dim), kind)


def std(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, unbiased: bool) -> Tensor:
    checks.tensor(op := "scatter_std", "src", src, ORDERED)
    data, route, axis, _, shape, _ = _rows(op, src, index, dim, out, dim_size)
    dtype = src.dtype if src.is_floating_point() else torch.get_default_dtype()
    data = data.to(wide(dtype))
    deviations = data - segment_expand(segment_reduce(data, route, axis, "mean"), route, axis, data.size(axis))
    squares = segment_reduce(deviations * deviations, route, axis, "sum")
    counts = counts_of(route, data, axis)
    if out is not None:
        squares = squares + out.reshape(squares.shape)
        out.copy_(_shaped(squares, shape))
    divisors = (counts - 1).clamp(min=1) if unbiased else counts
    variance = squares / replicated_like(divisors.to(squares.dtype) + 1e-6, squares)
    is_flat = variance == 0  # The root has no slope there. `torch.std` takes it for 0.
    return _shaped(variance.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0).to(dtype), shape)


def _is_differentiated(tensor: Tensor) -> bool:
    """Inside `vmap` no tensor says that it requires a gradient."""
    return torch.is_grad_enabled() and (tensor.requires_grad or in_transform())


def _share_of_eps(op: str, rows: _Rows, eps: Any) -> Tensor | None:
    """What `eps` adds to the logarithm of each segment's sum of `exp(row - peak)`."""
    if not isinstance(eps, int | float):
        raise checks.wrong_type(op, "eps", eps, "a number")
    if 0 <= eps <= EPS:
        return None
    peak = segment_extremum(segment_softmax(rows.data, rows.route, rows.axis, False), rows.route, rows.axis, "max")[0]
    return (float(eps) * peak).log1p()


def softmax(op: str, src: Tensor, index: Tensor, dim: int, dim_size: int | None, log: bool, eps: float) -> Tensor:
    checks.tensor(op, "src", src, FLOATS)
    rows = _rows(op, src, index, dim, None, dim_size)
    result = segment_softmax(rows.data, rows.route, rows.axis, log)
    if (share := _share_of_eps(op, rows, eps)) is not None:
        result = result - segment_expand(share, rows.route, rows.axis, result.size(rows.axis))
    elif _is_differentiated(result):  # The op keeps its result for the backward, and the caller may edit this one.
        result = result.clone()
    return _shaped(result, src.shape)


def logsumexp(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, eps: float) -> Tensor:
    checks.tensor(op := "scatter_logsumexp", "src", src, FLOATS)
    if _is_differentiated(src):  # A segment of only −inf gives the constant 0, so its gradient is 0 and not NaN.
        src = src.masked_fill(src == -math.inf, -math.inf)
    rows = _rows(op, src, index, dim, out, dim_size)
    result = segment_logsumexp(rows.data, rows.route, rows.axis)
    if (share := _share_of_eps(op, rows, eps)) is not None:
        result = result + share.masked_fill(result.isinf(), 0)
    result = _shaped(result, rows.shape)
    if out is not None:
        result = torch.logaddexp(result, out.clone())
    result = result.masked_fill(result == -math.inf, 0)
    return result if out is None else out.copy_(result)
