"""What the segment ops have in common: a declared call, and the plan and `vmap` rule that follow from it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import batching
from .._core.dtypes import INEXACT
from .._core.op import Arguments, Result
from . import launches
from .backends.offsets import count_segments, last_end, to_offsets
from .bounds import FORMS, axis_of
from .layout import TRUSTED, size_from_values
from .passes import Work

SHAPED_AS_DATA = ("data", "output", "grad", "values", "ties", "chosen")  # But for the size along the axis.


class Call(NamedTuple):
    """A declared call. The attributes from `workload` on are its workload line.

    A public op has `saved` optional results after its first: the offsets, and then the reduction's further results.
    It gives them only `for_backward`, and no offsets that it was given as trusted.
    """

    work: Work
    workload: str
    saved: int = 0
    for_backward: bool = False
    reduce: str = ""
    initial: bool = False
    empty: bool = False
    ties: bool = False
    backward: bool = False

    @property
    def keeps_offsets(self) -> bool:
        return self.for_backward and self.work.bounds is not TRUSTED

    def arranged(self, outputs: Any, offsets: Any) -> Any:
        """The op's results, from those of its last pass."""
        count = 1 if self.work.reduction is None or self.work.broadcast else len(self.work.reduction.results)
        results = [outputs[position] for position in range(count)]
        if not self.saved:
            return results[0] if count == 1 else tuple(results)
        return (results[0], offsets if self.keeps_offsets else None, *results[1:], None)[: 1 + self.saved]

    @property
    def results(self) -> Any:
        layout, bounds, given, _, reduction, broadcast, *_ = self.work
        if layout.segments is None and not broadcast:
            layout = layout._replace(segments=size_from_values(bounds.op, "num_segments", given))
        elif layout.segments is None and self.keeps_offsets:
            layout = layout._replace(segments=size_from_values(bounds.op, "num_segments", given, least=1) - 1)
        if layout.rows is None:
            layout = layout._replace(rows=size_from_values("segment_expand", "size", given))
        if broadcast or reduction is None:
            outputs = [Result(layout.row_shape, layout.dtype)]
        else:
            outputs = [Result(layout.segment_shape, dtype) for dtype in reduction.dtypes(layout.dtype)]
        offsets = Result((*given.shape[:-1], layout.segments + 1), torch.int64) if self.keeps_offsets else None
        return self.arranged(outputs, offsets)

    @property
    def _is_seen_as_real(self) -> bool:
        return self.work.layout.dtype.is_complex and self.reduce != "prod" and not self.initial

    @property
    def dtype(self) -> torch.dtype:
        return self.work.layout.dtype.to_real() if self._is_seen_as_real else self.work.layout.dtype

    @property
    def rows(self) -> int:
        layout, bounds, given, *_ = self.work
        if layout.rows is not None:
            return layout.rows
        return last_end(given if bounds is TRUSTED else to_offsets(bounds, False, given, None, None))

    @property
    def segments(self) -> int:
        return count_segments(self.work.given) if self.work.layout.segments is None else self.work.layout.segments

    @property
    def features(self) -> int:
        return self.work.layout.features * (1 + self._is_seen_as_real)

    @property
    def batch(self) -> int:
        return self.work.layout.batches

    @property
    def route(self) -> bool:
        return bool(self.work.links)


def plan(args: Arguments, call: Call) -> Any:
    return call.arranged(*launches.plan(call.work, call.keeps_offsets))


def segments_of(args: Arguments, results: Any) -> tuple[Tensor, Tensor | None]:
    """The offsets and the order that a public op saves for its backward."""
    return args.trusted_offsets if results[1] is None else results[1], args.order


def check_initial(op: str, value: Any, dtype: torch.dtype, name: str = "initial") -> None:
    if isinstance(value, complex):
        fits = dtype.is_complex
    elif dtype in INEXACT:
        fits = not torch.finfo(dtype).max < abs(value) < math.inf
    else:
        fits = torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)
    if not fits:
        raise RuntimeError(f"{op}: {name} must be a value that the data's {dtype} can hold, got {value}")


def vmap(op: Callable[..., Any], function: str, info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    """The mapped dimension becomes one more batch."""
    given = {name: value for name, value in args._asdict().items() if value is not None}
    of_bounds = [name for name in (*FORMS, "trusted_offsets", "order", "inverse") if name in given]
    are_bounds_mapped = any(getattr(dims, name) is not None for name in of_bounds)
    if are_bounds_mapped and "order" in given:
        return batching.by_loop(op, info, dims, args)
    if are_bounds_mapped and "size" in args._fields and not {"size", "indices"} & given.keys():
        raise RuntimeError(f"{function}: under vmap over the bounds, give size, the number of rows")
    if are_bounds_mapped and "indices" in given and "num_segments" in args._fields and args.num_segments is None:
        raise RuntimeError(f"{function}: under vmap over the indices, give num_segments")
    changes = {
        name: batching.in_front(info, getattr(dims, name), given[name]) for name in SHAPED_AS_DATA if name in given
    }
    name, first = next(iter(changes.items()))
    axis = axis_of(function, name, first.ndim - 1, args.axis) + 1
    for name in of_bounds:
        if getattr(dims, name) is not None or (given[name].ndim > 1 and "order" not in given):
            bounds = batching.in_front(info, getattr(dims, name), given[name])
            is_shared = bounds.ndim == 2
            changes[name] = bounds[:, *[None] * (axis - 1)].expand(*first.shape[:axis], -1) if is_shared else bounds
    results, result_dims = batching.mapped_along(op(*args._replace(axis=axis, **changes)))
    if "for_backward" in args._fields and results[1] is not None and results[1].ndim == 1:  # All batches share them.
        result_dims = (0, None, *result_dims[2:])
    return results, result_dims
