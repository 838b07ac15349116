"""The operations that the ops behind `ops.compat` are written in, so that each is written once.

`Planner` makes steps of them, and serves every call but those of DTensors and of forward mode. For those, `Composer`
calls the segment ops, which have sharding rules, and `PlainTorch` replaces them, as they have no forward mode. Code for
torch_scatter may take `jvp`, `jacfwd` or `hessian`, since its sums are plain torch too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.dtypes import INEXACT, wide
from ..._core.steps import step, untracked
from ...routing.ids import ids_in_range, plan_range_check
from ...routing.route import plan_sort, sort
from ...segments import launches, passes
from ...segments.backends import backend
from ...segments.bounds import FORMS, segment_offsets
from ...segments.extremum import WITH_ROW, extremum_op
from ...segments.layout import TRUSTED, Bounds, Layout, Segments, along_axis, counts_of
from ...segments.reduce import expanded, reduce_op
from ...segments.softmax import log_softmax_op, logsumexp_op, softmax_op
from .call import Call

_REDUCTIONS = {"sum": passes.SUM, "mean": passes.MEAN_FROM_INITIAL, "prod": passes.PROD}


class TensorLike(NamedTuple):
    """What a declaration or a back end asks of a tensor that does not exist yet."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"


class Evaluator(Protocol):
    """For the contiguous tensors of one layout."""

    layout: Layout

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """Any function of plain torch."""

    def reshape(self, output: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The caller may edit the result in place."""

    def in_range(self, ids: Tensor, entries: int, end: int, op: str, name: str) -> Tensor:
        """At most so many int64 ids, once they are known to lie in `[0, end)`."""

    def sort(self, ids: Tensor) -> Segments: ...

    def offsets(self, given: Tensor, shape: tuple[int, ...], bounds: Bounds) -> Segments: ...

    def reduce(self, data: Tensor, segments: Segments, reduce: str) -> Tensor:
        """A `sum`, a `prod`, or a `mean` that gives an empty segment 0."""

    def expand(self, values: Tensor, segments: Segments) -> Tensor: ...

    def extremum(self, data: Tensor, segments: Segments, reduce: str) -> tuple[Tensor, Tensor]: ...

    def softmax(self, data: Tensor, segments: Segments, log: bool) -> Tensor: ...

    def logsumexp(self, data: Tensor, segments: Segments) -> Tensor: ...


class Planner:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        return step(function, *args)

    def reshape(self, output: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self.apply(untracked(torch.reshape), output, shape)

    def in_range(self, ids: Tensor, entries: int, end: int, op: str, name: str) -> Tensor:
        return plan_range_check(self.layout.device, ids, entries, 0, end, op, name)

    def sort(self, ids: Tensor) -> Segments:
        route = plan_sort(self.layout.device, ids, self.layout.rows, self.layout.segments)
        return Segments(len(self.layout.leading), route[2], route[0])

    def offsets(self, given: Tensor, shape: tuple[int, ...], bounds: Bounds) -> Segments:
        layout = self.layout
        like: Any = TensorLike(shape, bounds.dtype, layout.device)
        convert = backend(layout.device).bind_offsets(like, bounds, layout.segments)
        return Segments(len(layout.leading), step(convert, given, layout.rows, layout.segments))

    def _passes(self, segments: Segments, **work: Any) -> passes.Tensors:
        links = () if segments.order is None else (segments.order,)
        return launches.plan(passes.Work(self.layout, TRUSTED, segments.offsets, links, **work))[0]

    def reduce(self, data: Tensor, segments: Segments, reduce: str) -> Tensor:
        initial = 0.0 if reduce == "mean" else None
        return self._passes(segments, reduction=_REDUCTIONS[reduce], per_row=(data,), initial=initial)[0]

    def expand(self, values: Tensor, segments: Segments) -> Tensor:
        return self._passes(segments, broadcast=passes.COPY, per_segment=(values,))[0]

    def extremum(self, data: Tensor, segments: Segments, reduce: str) -> tuple[Tensor, Tensor]:
        results = self._passes(segments, reduction=WITH_ROW[reduce], per_row=(data,))
        return results[0], results[1]

    def softmax(self, data: Tensor, segments: Segments, log: bool) -> Tensor:
        broadcast = passes.LOG_SOFTMAX if log else passes.SOFTMAX
        return self._passes(segments, reduction=passes.EXP_SUM, broadcast=broadcast, per_row=(data,))[0]

    def logsumexp(self, data: Tensor, segments: Segments) -> Tensor:
        return self._passes(segments, reduction=passes.LOGSUMEXP, per_row=(data,))[0]


class Composer:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def reshape(self, output: Tensor, shape: tuple[int, ...]) -> Tensor:
        return output.reshape(shape)

    def in_range(self, ids: Tensor, entries: int, end: int, op: str, name: str) -> Tensor:
        return ids_in_range(ids, 0, end, op, name)

    def sort(self, ids: Tensor) -> Segments:
        order, _, offsets = sort(ids, self.layout.segments)
        return Segments(len(self.layout.leading), offsets, order)

    def offsets(self, given: Tensor, shape: tuple[int, ...], bounds: Bounds) -> Segments:
        layout = self.layout
        sizes = (layout.leading, layout.rows, layout.segments)
        offsets = segment_offsets(given, FORMS.index(bounds.form), *sizes, bounds.unsafe, bounds.op, bounds.name)
        return Segments(len(layout.leading), offsets)

    def reduce(self, data: Tensor, segments: Segments, reduce: str) -> Tensor:
        return reduce_op(data, reduce, 0 if reduce == "mean" else None, None, *segments)[0]

    def expand(self, values: Tensor, segments: Segments) -> Tensor:
        return expanded(values, segments, self.layout.rows)

    def extremum(self, data: Tensor, segments: Segments, reduce: str) -> tuple[Tensor, Tensor]:
        return extremum_op(data, segments.offsets, segments.axis, reduce, segments.order)

    def softmax(self, data: Tensor, segments: Segments, log: bool) -> Tensor:
        return (log_softmax_op if log else softmax_op)(data, *segments)[0]

    def logsumexp(self, data: Tensor, segments: Segments) -> Tensor:
        return logsumexp_op(data, *segments)[0]


class PlainTorch(Composer):
    """A product has no such form, and raises."""

    def _slots(self, like: Tensor, segments: Segments) -> Tensor:
        """For each element of the rows, its segment's number plus one, or 0 if it is in none."""
        axis = segments.axis
        numbers = torch.arange(1, segments.offsets.size(-1), device=like.device).expand(*like.shape[:axis], -1)
        slots = super().expand(numbers, segments)
        return along_axis(slots, like, axis).expand(*slots.shape, *like.shape[axis + 1 :])

    def reduce(self, data: Tensor, segments: Segments, reduce: str) -> Tensor:
        if reduce == "prod":
            return super().reduce(data, segments, reduce)
        axis, offsets, _ = segments
        exact = data.to(wide(data.dtype))
        zeros = exact.new_zeros(*data.shape[:axis], offsets.size(-1), *data.shape[axis + 1 :])
        totals = zeros.scatter_add(axis, self._slots(data, segments), exact)
        totals = totals.narrow(axis, 1, offsets.size(-1) - 1).contiguous()
        return (totals / counts_of(offsets, data, axis) if reduce == "mean" else totals).to(data.dtype)

    def expand(self, values: Tensor, segments: Segments) -> Tensor:
        return _padded_gather(values, segments.axis, self._slots(values, segments), (1, 0))

    def extremum(self, data: Tensor, segments: Segments, reduce: str) -> tuple[Tensor, Tensor]:
        rows = super().extremum(data.detach(), segments, reduce)[1]  # An empty segment has the row past the last.
        return _padded_gather(data, segments.axis, rows, (0, 1)), rows.clone()

    def softmax(self, data: Tensor, segments: Segments, log: bool) -> Tensor:
        shifted, totals = self._exp_sum(data, segments, super().extremum(data.detach(), segments, "max")[0])
        totals = self.expand(totals, segments)
        return (shifted - totals.log() if log else shifted.exp() / totals).to(data.dtype)

    def logsumexp(self, data: Tensor, segments: Segments) -> Tensor:
        peaks = super().extremum(data.detach(), segments, "max")[0].nan_to_num(0, 0, 0)
        return (self._exp_sum(data, segments, peaks)[1].log() + peaks).to(data.dtype)

    def _exp_sum(self, data: Tensor, segments: Segments, peaks: Tensor) -> tuple[Tensor, Tensor]:
        """The rows less their segment's peak, and each segment's sum of the exponentials of those."""
        shifted = data.to(wide(data.dtype)) - self.expand(peaks, segments)
        return shifted, self.reduce(shifted.exp(), segments, "sum")


def _padded_gather(values: Tensor, axis: int, positions: Tensor, padding: tuple[int, int]) -> Tensor:
    return functional.pad(values, (0, 0) * (values.ndim - axis - 1) + padding).gather(axis, positions)


def composer_for(call: Call) -> Evaluator:
    return (PlainTorch if call.args.forward_mode and call.dtype in INEXACT else Composer)(call.layout)
