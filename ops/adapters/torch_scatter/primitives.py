"""The segment ops that the functions are made of, or in forward mode, which those lack, the same in plain torch.

Code that is written for torch_scatter may take `jvp`, `jacfwd` or `hessian` of it, as its sums are plain torch too.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.dtypes import INEXACT, wide
from ..._torch_private.dispatcher import in_forward_mode
from ...segments import transition as reduce
from ...segments import transition as softmax
from ...segments.layout import along_axis
from ...segments.transition import Routed, counts_of

Bounds = Tensor | Routed


def _may_have_tangent(tensor: Tensor) -> bool:
    return in_forward_mode() and tensor.dtype in INEXACT


def _slots(like: Tensor, bounds: Bounds, axis: int, rows: int | None) -> Tensor:
    """For each element of the rows, its segment's number plus one, or 0 if it is in none."""
    numbers = torch.arange(1, bounds.shape[-1], device=like.device).expand(*like.shape[:axis], -1)
    slots = reduce.segment_expand(numbers, bounds, axis, rows, False)
    return along_axis(slots, like, axis).expand(*slots.shape, *like.shape[axis + 1 :])


def _picked(values: Tensor, axis: int, places: Tensor, padding: tuple[int, int]) -> Tensor:
    return functional.pad(values, (0, 0) * (values.ndim - axis - 1) + padding).gather(axis, places)


def segment_reduce(data: Tensor, bounds: Bounds, axis: int, kind: str) -> Tensor:
    """A `sum`, a `prod`, or a `mean` that gives an empty segment 0."""
    if kind == "prod" or not _may_have_tangent(data):
        return reduce.segment_reduce(data, bounds, axis, kind, 0 if kind == "mean" else None)
    exact = data.to(wide(data.dtype))
    zeros = exact.new_zeros(*data.shape[:axis], bounds.shape[-1], *data.shape[axis + 1 :])
    totals = zeros.scatter_add(axis, _slots(data, bounds, axis, data.size(axis)), exact)
    totals = totals.narrow(axis, 1, bounds.shape[-1] - 1).contiguous()
    return (totals / counts_of(bounds, data, axis) if kind == "mean" else totals).to(data.dtype)


def segment_expand(values: Tensor, bounds: Bounds, axis: int, rows: int | None) -> Tensor:
    if not _may_have_tangent(values):
        return reduce.segment_expand(values, bounds, axis, rows, False)
    return _picked(values, axis, _slots(values, bounds, axis, rows), (1, 0))


def segment_extremum(data: Tensor, bounds: Bounds, axis: int, kind: str) -> tuple[Tensor, Any]:
    if not _may_have_tangent(data):
        return reduce.segment_extremum(data, bounds, axis, kind)
    rows = reduce.segment_extremum(data.detach(), bounds, axis, kind)[1]
    return _picked(data, axis, rows, (0, 1)), rows.clone()  # An empty segment has the row past the last.


def segment_softmax(data: Tensor, bounds: Bounds, axis: int, log: bool) -> Tensor:
    if not _may_have_tangent(data):
        return softmax.segment_softmax(data, bounds, axis, log)
    shifted, totals = _below(reduce.segment_extremum(data.detach(), bounds, axis, "max")[0], data, bounds, axis)
    totals = segment_expand(totals, bounds, axis, data.size(axis))
    return (shifted - totals.log() if log else shifted.exp() / totals).to(data.dtype)


def segment_logsumexp(data: Tensor, bounds: Bounds, axis: int) -> Tensor:
    if not _may_have_tangent(data):
        return softmax.segment_logsumexp(data, bounds, axis)
    peaks = reduce.segment_extremum(data.detach(), bounds, axis, "max")[0].nan_to_num(0, 0, 0)
    return (_below(peaks, data, bounds, axis)[1].log() + peaks).to(data.dtype)


def _below(peaks: Tensor, data: Tensor, bounds: Bounds, axis: int) -> tuple[Tensor, Tensor]:
    """The rows less their segment's peak, and each segment's sum of the exponentials of those."""
    shifted = data.to(wide(data.dtype)) - segment_expand(peaks, bounds, axis, data.size(axis))
    return shifted, segment_reduce(shifted.exp(), bounds, axis, "sum")
