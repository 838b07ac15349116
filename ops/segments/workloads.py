"""The workload lines of the segment ops. Each makes just the one call that is recorded as that line."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch

import autotune

from .._core.dtypes import FLOATS, wide
from . import extremum, softmax
from .layout import Segments
from .reduce import REDUCTIONS, backward_op, expanded, reduce_op

_AXIS = 1
_PERIOD = 1_000_003  # A prime, so that random numbers which repeat after so many do not line up with the rows.


@dataclass(frozen=True, kw_only=True)
class Sizes:
    dtype: torch.dtype
    rows: int
    segments: int
    features: int

    def __post_init__(self) -> None:
        if self.dtype not in FLOATS:
            raise ValueError(f"dtype: expected float16, bfloat16, float32 or float64, got {self.dtype}")
        for name in ("rows", "segments", "features", "batch", "sources"):
            if getattr(self, name, 1) < 1:
                raise ValueError(f"{name}: expected at least 1, got {getattr(self, name)}")

    def skewed_offsets(self, segments: int, device: torch.device) -> torch.Tensor:
        """Log-normal lengths, as degrees and documents have: the longest tenth of the segments holds half the rows."""
        ends = torch.empty(segments, dtype=torch.float64).log_normal_(std=1.25).cumsum(0)
        ends = (ends / ends[-1] * self.rows).round().long()
        return torch.cat([ends.new_zeros(1), ends]).to(device)

    def normal(self, shape: tuple[int, ...], device: torch.device, factors: int = 0) -> torch.Tensor:
        """Normal values, or values of which so many `factors` have a finite product."""
        size = math.prod(shape)
        period = torch.randn(min(size, _PERIOD), device=device)  # Drawing them all would take longer than the op.
        if factors:
            period = period.div_(math.sqrt(factors)).exp_()
        return period.to(self.dtype).repeat(-(-size // _PERIOD))[:size].view(shape)


@dataclass(frozen=True, kw_only=True)
class _Line(Sizes):
    """`[batch, rows, features]` on one side of the op and `[batch, segments, features]` on the other."""

    batch: int = 1
    route: bool = False

    def nbytes(self) -> int:
        """Of a backward: three tensors on the side of the rows, and up to three wide ones on the other."""
        per_feature = 3 * self.rows * self.dtype.itemsize + 3 * self.segments * 8
        return self.batch * self.features * per_feature + 32 * self.segments + 8 * self.rows * self.route

    def bounds(self, device: torch.device) -> Segments:
        offsets = self.skewed_offsets(self.segments, device)
        return Segments(_AXIS, offsets, torch.randperm(self.rows, device=device) if self.route else None)

    def first_rows(self, segments: Segments) -> torch.Tensor:
        starts = segments.offsets[:-1].clamp(max=self.rows - 1)
        return starts if segments.order is None else segments.order[starts]

    def values(self, count: int, device: torch.device, near_one: bool = False) -> torch.Tensor:
        return self.normal((self.batch, count, self.features), device, count * near_one)


@dataclass(frozen=True, kw_only=True)
class _Reduction(_Line):
    reduce: Literal["sum", "mean", "prod", "max", "amax", "min", "amin"]
    ties: bool = False  # Under autograd, the forward of max and min counts them for the backward.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ties and self.reduce in ("sum", "mean", "prod"):
            raise ValueError(f"ties: only max and min have them, got {self.reduce}")

    def data(self, device: torch.device) -> torch.Tensor:
        return self.values(self.rows, device, near_one=self.reduce == "prod")


@autotune.workload("segment_reduce")
class Reduce(_Reduction):
    initial: bool = False
    empty: bool = False

    def run(self, device: torch.device) -> None:
        numbers = (1.0 if self.initial else None, 0.0 if self.empty else None)
        reduce_op(self.data(device), self.reduce, *numbers, *self.bounds(device), for_backward=self.ties)


@autotune.workload("segment_reduce_backward")
class ReduceBackward(_Reduction):
    def run(self, device: torch.device) -> None:
        grad = self.values(self.segments, device)
        data = self.data(device)
        segments = self.bounds(device)
        # Each segment's first row stands for its extremum. A real forward would reach a kernel that no line names.
        output = data.index_select(_AXIS, self.first_rows(segments))
        ties = torch.ones_like(output, dtype=wide(self.dtype)) if self.ties else None
        backward_op(grad, output, data, ties, self.reduce, None, *segments)


@autotune.workload("segment_expand")
class Expand(_Line):
    def run(self, device: torch.device) -> None:
        expanded(self.values(self.segments, device), self.bounds(device), self.rows)


@autotune.workload("segment_extremum")
class Extremum(_Line):
    reduce: Literal["max", "amax", "min", "amin"]
    backward: bool = False

    def run(self, device: torch.device) -> None:
        segments = self.bounds(device)
        if self.backward:
            grad = self.values(self.segments, device)
            chosen = self.first_rows(segments)[:, None].expand_as(grad)
            extremum.to_rows_op(grad, chosen, segments.offsets, _AXIS, self.rows, segments.order)
        else:
            data = self.values(self.rows, device)
            extremum.extremum_op(data, segments.offsets, _AXIS, REDUCTIONS[self.reduce], segments.order)


@autotune.workload("segment_softmax")
class Softmax(_Line):
    log: ClassVar[bool] = False
    backward: bool = False

    def run(self, device: torch.device) -> None:
        data = self.values(self.rows, device)
        axis, offsets, order = self.bounds(device)
        if self.backward:
            output = self.values(self.rows, device).sigmoid_()
            softmax.softmax_backward_op(data, output.log_() if self.log else output, offsets, axis, self.log, order)
        else:
            (softmax.log_softmax_op if self.log else softmax.softmax_op)(data, axis, offsets, order)


@autotune.workload("segment_log_softmax")
class LogSoftmax(Softmax):
    log = True


@autotune.workload("segment_logsumexp")
class LogSumExp(_Line):
    backward: bool = False

    def run(self, device: torch.device) -> None:
        data = self.values(self.rows, device)
        axis, offsets, order = self.bounds(device)
        if self.backward:
            softmax.logsumexp_backward_op(self.values(self.segments, device), data, offsets, axis, order)
        else:
            softmax.logsumexp_op(data, axis, offsets, order)
