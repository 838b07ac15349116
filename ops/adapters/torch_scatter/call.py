"""A declared call of one of the three ops behind `ops.compat`.

Each takes the name of the public function, which errors start with, and that function's own arguments. It checks the
bounds, groups the rows and runs the segment passes. What is left is elementwise, such as `out=`, and stays plain torch.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.dtypes import INEXACT, wide
from ..._core.op import Arguments, Result
from ..._core.symbols import ask
from ...segments.layout import Layout, companion, size_from_values

REDUCTIONS = {"sum": "sum", "add": "sum", "mul": "prod", "mean": "mean", "min": "min", "max": "max"}
"""The formula for each `reduce`."""

COMPOSITES = {
    "scatter_std": "squares",
    "scatter_logsumexp": "logsumexp",
    "scatter_softmax": "softmax",
    "scatter_log_softmax": "log_softmax",
}
"""The formula of each `scatter` function that is no plain reduction."""

GATHERS = ("gather_csr", "gather_coo")
EXTREMA = ("min", "max")
_GIVE_ROWS = ("softmax", "log_softmax", "gather")


class Results(NamedTuple):
    """What each op gives, as a plain tuple.

    Attributes:
        output: For `squares`, the sums of squared deviations from the mean. For `total`, the numerator of a mean.
        offsets: As the segment ops trust them. Beside an `order`, they have a dimension of size 1 for each batch one.
        order: The sorted rows, in the shape of the dimensions that are flattened into rows. So the ranks of these two
            tell the derivative which dimensions those are.
        integers: The arg of an extremum. For `squares` and `total`, each segment's number of rows, and at least 1.
        saved: With flattened rows: the deviations of `squares`, or the rows of an extremum if those are not its arg.
    """

    output: Any
    offsets: Any
    order: Any = None
    integers: Any = None
    saved: Any = None


class Call(NamedTuple):
    """The passes see the dimensions `[first, end)` of `src`, which hold `dim`, flattened into one.

    Attributes:
        formula: A value of `REDUCTIONS` or `COMPOSITES`, `gather`, or `total`: a mean that the caller divides.
        dtype: That of the passes.
        rows: The size along `dim` on the side of the rows, or `None` if only the values of the bounds tell it.
        segments: The same on the side of the segments.
        batch: The shape of the offsets before their last dimension.
    """

    args: Arguments
    formula: str
    dtype: torch.dtype
    dim: int
    first: int
    end: int
    rows: Any
    segments: Any
    batch: tuple[int, ...]
    is_sorted: bool

    @property
    def is_flattened(self) -> bool:
        return self.end - self.first > 1

    def shape_with(self, size: Any) -> tuple[int, ...]:
        shape = tuple(self.args.src.shape)
        return *shape[: self.dim], size, *shape[self.dim + 1 :]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.shape_with(self.rows if self.formula in _GIVE_ROWS else self.segments)

    def flattened_shape(self, size: Any) -> tuple[int, ...]:
        return self.shape_with(size)[self.first : self.end]

    @property
    def layout(self) -> Layout:
        src = self.args.src
        rows, segments = (
            None if size is None else math.prod(self.flattened_shape(size)) for size in (self.rows, self.segments)
        )
        sizes = (tuple(src.shape[: self.first]), rows, segments, tuple(src.shape[self.end :]))
        if self.is_sorted:
            return Layout(src.device, self.dtype, *sizes, shares_offsets=not self.batch)
        return Layout(src.device, self.dtype, *sizes, shares_offsets=True, table_rows=rows)

    @property
    def results(self) -> tuple[Result | None, ...]:
        if self.segments is None:
            size = size_from_values(self.args.op, "dim_size", self.args.src)
            results = Results(*self._replace(segments=size).results)
            if self.formula in _GIVE_ROWS:  # A tracer must find the unknown size itself in a shape.
                results = results._replace(offsets=Result((*self.batch, size), torch.int64))
            return tuple(results)
        if self.rows is None:
            return self._replace(rows=size_from_values(self.args.op, "out", self.args.src)).results
        layout = self.layout
        offsets = Result((*self.batch, layout.segments + 1), torch.int64)
        order = None if self.is_sorted else Result(self.flattened_shape(self.rows), torch.int64)
        results = Results(Result(self.output_shape, layout.dtype), offsets, order)
        if self.formula in EXTREMA:
            rows = Result(layout.segment_shape, torch.int64) if self.is_flattened else None
            results = results._replace(integers=Result(self.output_shape, torch.int64), saved=rows)
        elif self.formula in ("squares", "total"):
            batch = self.batch if self.is_sorted else ()
            counts = Result((*batch, *self.flattened_shape(self.segments), *[1] * len(layout.trailing)), torch.int64)
            deviations = Result(layout.row_shape, layout.dtype) if self.formula == "squares" else None
            results = results._replace(integers=counts, saved=deviations)
        return tuple(results)

    def check_out(self) -> None:
        args = self.args
        if args.out is not None:
            companion(args.op, "out", args.out, self.output_shape, args.src.dtype, args.src)


def dtype_for(formula: str, src: Tensor) -> torch.dtype:
    if formula not in ("total", "squares"):
        return src.dtype
    if src.dtype in INEXACT:
        return wide(src.dtype)
    return torch.int64 if formula == "total" else wide(ask(_default_dtype, src))


def _default_dtype(_: Tensor) -> torch.dtype:
    return torch.get_default_dtype()


def check_rank_of_out(args: Arguments) -> None:
    if args.out is not None and args.out.ndim != args.src.ndim:
        raise RuntimeError(f"{args.op}: out must have the {args.src.ndim} dimensions of src, got {args.out.ndim}")
