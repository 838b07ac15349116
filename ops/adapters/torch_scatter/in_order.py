"""The `csr` and `coo` functions, whose rows are sorted."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autotune.gpus import on_host

from ..._core import checks
from ..._core.dtypes import INEXACT, wide
from ..._core.sharding import replicated_like
from ..._torch_private.symbolic import holds
from ...routing.ids import ids_in_range
from ...segments import transition as arguments
from ...segments.bounds import segment_offsets
from ...segments.layout import MOST_ROWS, MOST_SEGMENTS, along_axis, companion
from ...segments.reduce import ORDERED
from ...segments.transition import counts_of
from .primitives import segment_expand, segment_extremum, segment_reduce

_REDUCTIONS = {"sum": "sum", "add": "sum", "mean": "mean", "min": "min", "max": "max"}


def reduce_csr(op: str, src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str) -> tuple[Tensor, Any]:
    """The result, and for a minimum or maximum its rows."""
    reduce, axis = arguments.reduction(op, reduce, _REDUCTIONS), _axis(op, src, indptr, "indptr", out)
    result, rows = reduce_rows(src, _offsets(op, src, indptr, "indptr", axis, src.size(axis), None), axis, reduce)
    if out is None:
        return result, rows
    companion(op, "out", out, result.shape, src.dtype, src)
    return out.copy_(result), rows


def reduce_coo(
    op: str, src: Tensor, index: Tensor, out: Tensor | None, dim_size: int | None, reduce: str
) -> tuple[Tensor, Any]:
    """As `reduce_csr`, but what `out` holds joins the reduction."""
    reduce, axis = arguments.reduction(op, reduce, _REDUCTIONS), _axis(op, src, index, "index", out)
    segments = arguments.count(op, "dim_size", dim_size, MOST_SEGMENTS) if out is None else out.size(axis)
    offsets = _offsets(op, src, index, "index", axis, src.size(axis), segments)
    if out is None:
        return reduce_rows(src, offsets, axis, reduce)
    companion(op, "out", out, (*src.shape[:axis], out.size(axis), *src.shape[axis + 1 :]), src.dtype, src)
    if reduce in ("sum", "mean"):
        return out.copy_(reduce_rows(src, offsets, axis, reduce, out)[0]), None
    return join_extremum(out, *reduce_rows(src, offsets, axis, reduce), src.size(axis), reduce)


def with_own_arg(pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """An extremum and an arg that the caller may edit, as the backward keeps another."""
    result, arg = pair
    return result, arg.clone() if result.requires_grad else arg


def join_extremum(out: Tensor, result: Tensor, rows: Tensor, no_row: int, reduce: str) -> tuple[Tensor, Tensor]:
    wins = (result > out if reduce == "max" else result < out) & (rows < no_row)
    return out.copy_(torch.where(wins, result, out)), torch.where(wins, rows, no_row)


def gather(op: str, src: Tensor, bounds: Tensor, name: str, out: Tensor | None) -> Tensor:
    axis = _axis(op, src, bounds, name, out)
    size = bounds.size(-1) if name == "index" else None if out is None else out.size(axis)
    offsets = _offsets(op, src, bounds, name, axis, size, src.size(axis) if name == "index" else None)
    if holds(offsets.size(-1) - 1 != src.size(axis)):
        raise RuntimeError(
            f"{op}: src must have one entry for each of the {offsets.size(-1) - 1} segments, got {src.size(axis)}"
        )
    result = segment_expand(src, offsets, axis, size)
    if out is None:
        return result
    companion(op, "out", out, result.shape, src.dtype, src)
    row = torch.arange(out.size(axis), device=src.device)
    is_inside = along_axis((row >= offsets[..., :1]) & (row < offsets[..., -1:]), src, axis)
    return out.copy_(torch.where(is_inside, result, out))


def _axis(op: str, src: Tensor, bounds: Tensor, name: str, out: Tensor | None) -> int:
    checks.tensor(op, "src", src)
    checks.tensor(op, name, bounds)
    checks.dtype(op, "src", src, ORDERED)
    if not 1 <= bounds.ndim <= src.ndim:
        raise RuntimeError(f"{op}: {name} must have from 1 to the {src.ndim} dimensions of src, got {bounds.ndim}")
    if out is not None:
        check_out(op, out, src)
    return bounds.ndim - 1


def check_out(op: str, out: Tensor, src: Tensor) -> None:
    checks.tensor(op, "out", out)
    if out.ndim != src.ndim:
        raise RuntimeError(f"{op}: out must have the {src.ndim} dimensions of src, got {out.ndim}")


def _offsets(
    op: str, src: Tensor, bounds: Tensor, name: str, axis: int, rows: int | None, segments: int | None
) -> Tensor:
    """Broadcasts the bounds. A GPU syncs to check an `index`, which may well be unsorted, and asserts `indptr`."""
    if axis > 0 and all(size == 1 for size in bounds.shape[:-1]):
        bounds = bounds[(0,) * axis]
    elif axis > 0:
        bounds = bounds.expand(
            *[full if size == 1 else size for size, full in zip(bounds.shape[:-1], src.shape, strict=False)], -1
        )
    if name == "index":
        index = bounds.expand(*bounds.shape[:-1], rows) if holds(bounds.size(-1) == 1) else bounds  # type: ignore[arg-type]
        return segment_offsets(*arguments.bounds(op, src, axis, (None, None, index), rows, segments, False, name))
    indptr = bounds.new_zeros(1) if holds(bounds.size(-1) == 0) else bounds
    if not on_host(indptr):  # An entry that is less than the one before becomes one that is out of range.
        marked = indptr.masked_fill(indptr < functional.pad(indptr, (1, -1)), -1)
        indptr = ids_in_range(marked, 0, MOST_ROWS if rows is None else rows + 1, op, name)
    return segment_offsets(*arguments.bounds(op, src, axis, (None, indptr, None), rows, segments, True, name))


def reduce_rows(
    src: Tensor, offsets: Any, axis: int, reduce: str, start: Tensor | None = None, rounding: str = "trunc"
) -> tuple[Tensor, Any]:
    """`start` is added to a sum, also that of a mean. `rounding` is that of a mean of integers."""
    if reduce in ("min", "max"):
        return segment_extremum(src, offsets, axis, reduce)
    if reduce == "sum":
        total = segment_reduce(src, offsets, axis, "sum")
        return total if start is None else total + start, None
    is_inexact = src.dtype in INEXACT
    if is_inexact and start is None:
        return segment_reduce(src, offsets, axis, "mean"), None
    total = reduce_rows(src.to(wide(src.dtype) if is_inexact else torch.int64), offsets, axis, "sum", start)[0]
    counts = replicated_like(counts_of(offsets, src, axis), total)
    return total.div(counts, rounding_mode=None if is_inexact else rounding).to(src.dtype), None
