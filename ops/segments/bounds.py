"""The shapes that bounds may have, and `segment_offsets`, which turns any form of them into checked int64 offsets.

The public ops take the bounds as a user gives them: `lengths`, `offsets` or `indices`, or a route's `trusted_offsets`,
`order` and `inverse`. Derivatives pass `trusted_offsets` too. Those of other forms are a copy, so that editing the
bounds before the backward changes nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks
from .._core.dtypes import INDICES
from .._core.op import Arguments, Result, define
from .._torch_private.symbolic import holds
from ..routing import route as routing
from . import launches
from .layout import MOST_SEGMENTS, TRUSTED, Bounds, Layout, Segments, check_count, size_from_values, vector
from .passes import Work

FORMS = ("lengths", "offsets", "indices")
LABELS = {"trusted_offsets": "the route's offsets", "order": "the route's order", "inverse": "the route's inverse"}
NO_ROUTE = (None, None, None)


def route_arguments(op: str, route: Any) -> tuple[Tensor, Tensor, Tensor]:
    """An op's `trusted_offsets`, `order` and `inverse`."""
    if not isinstance(route, routing.Route):
        raise checks.wrong_type(op, "route", route, "a Route")
    order, inverse, offsets = route
    if order is None or inverse is None or offsets is None:  # To the op, that would be another form of bounds.
        for name, part in zip(routing.LABELS.values(), route, strict=True):
            checks.tensor(op, name, part)
    return offsets, order, inverse


def axis_of(op: str, name: str, ndim: int, axis: int) -> int:
    if ndim == 0:
        raise RuntimeError(f"{op}: {name} must have at least one dimension, got a scalar tensor")
    return checks.dimension(op, "axis", axis, ndim)


def declare_over_rows(op: str, name: str, tensor: Tensor, args: Arguments) -> Work:
    """The layout and bounds of a public op, whose `tensor` has the rows along the axis."""
    axis = axis_of(op, name, tensor.ndim, args.axis)
    segments = getattr(args, "num_segments", None)
    check_count(op, "num_segments", segments, MOST_SEGMENTS)
    return _declare(op, tensor, axis, args, tensor.shape[axis], segments)


def declare_over_segments(op: str, name: str, tensor: Tensor, args: Arguments, rows: int | None) -> Work:
    """The same where it has the segments. By default there is a row for each id, or they end with the last segment."""
    axis = axis_of(op, name, tensor.ndim, args.axis)
    ids = args.indices if args.order is None else args.order
    if rows is None and ids is not None and ids.ndim > 0:
        rows = ids.shape[-1]
    work = _declare(op, tensor, axis, args, rows, None if args.indices is None else tensor.shape[axis])
    check_segments(op, name, tensor, work.layout)
    return work


def check_segments(op: str, name: str, tensor: Tensor, layout: Layout) -> None:
    count = tensor.shape[len(layout.leading)]
    if holds(count != layout.segments):
        raise RuntimeError(f"{op}: {name} must have one entry for each of the {layout.segments} segments, got {count}")


def _declare(op: str, tensor: Tensor, axis: int, args: Arguments, rows: int | None, segments: int | None) -> Work:
    forms = [form for form in FORMS if getattr(args, form) is not None]
    if args.trusted_offsets is not None:
        if forms:
            raise RuntimeError(f"{op}: expected route alone, got lengths, offsets or indices with it")
        work = declare_trusted(op, tensor, Segments(axis, args.trusted_offsets, args.order), rows)
        if args.inverse is not None:
            vector(op, "the route's inverse", args.inverse, tensor, rows)
        if segments is not None and holds(segments != work.layout.segments):
            raise RuntimeError(f"{op}: num_segments is {segments}, but route has {work.layout.segments} segments")
        return work
    if not forms or args.order is not None:
        raise RuntimeError(f"{op}: expected bounds, such as lengths or offsets, got none")
    if forms[-1] == "indices" and len(forms) > 1:
        raise RuntimeError(f"{op}: expected indices alone, got lengths or offsets with them")
    given = getattr(args, forms[-1])
    return declare_given(
        tensor, axis, given, Bounds(forms[-1], given.dtype, args.unsafe, op, forms[-1]), rows, segments
    )


def declare_given(
    tensor: Tensor, axis: int, given: Tensor, bounds: Bounds, rows: int | None, segments: int | None
) -> Work:
    """For one of the three `FORMS`."""
    checks.same_device(bounds.op, bounds.name, given, "the data", tensor)
    count = _check_shape(given, bounds, tensor.shape[:axis], rows, segments)
    return Work(_layout(tensor, axis, rows, count, given), bounds, given)


def declare_trusted(op: str, tensor: Tensor, segments: Segments, rows: int | None = None) -> Work:
    axis, offsets, order = segments
    if not 0 <= axis < tensor.ndim:
        raise IndexError(f"{op}: axis must lie in [0, {tensor.ndim - 1}] in a call of the op itself, got {axis}")
    if order is not None:
        vector(op, "the route's offsets", offsets, tensor)
        if rows is not None and holds(order.numel() != rows):
            raise RuntimeError(f"{op}: route must have one id for each of the {rows} rows, got {order.numel()}")
        vector(op, "the route's order", order, tensor, order.numel())
    checks.same_device(op, "offsets", offsets, "the data", tensor)
    *batch, entries = offsets.shape or (0,)
    if offsets.dtype != torch.int64 or holds(entries == 0) or (batch and checks.differ(batch, tensor.shape[:axis])):
        raise RuntimeError(
            f"{op}: offsets must be as segment_offsets gives them, got {offsets.dtype} of shape {list(offsets.shape)}"
        )
    layout = _layout(tensor, axis, rows, entries - 1, offsets)
    if order is None:
        return Work(layout, TRUSTED, offsets)
    return Work(layout._replace(rows=order.numel(), table_rows=order.numel()), TRUSTED, offsets, (order,))


def rows_of(tensor: Tensor, axis: int) -> int | None:
    """`None` for an axis that `declare_trusted` refuses."""
    return tensor.shape[axis] if 0 <= axis < tensor.ndim else None


def _layout(tensor: Tensor, axis: int, rows: int | None, segments: int | None, given: Tensor) -> Layout:
    shape = tuple(tensor.shape)
    return Layout(tensor.device, tensor.dtype, shape[:axis], rows, segments, shape[axis + 1 :], given.ndim == 1)


def _check_shape(given: Tensor, bounds: Bounds, leading: Sequence[int], rows: Any, segments: Any) -> int | None:
    """Gives the number of segments, unless that depends on the values."""
    form, _, _, op, name = bounds
    checks.dtype(op, name, given, INDICES)
    shape = given.shape
    if len(shape) != 1 and (not shape or checks.differ(shape[:-1], leading)):
        batched = f", or have the data's {list(leading)} before its last dimension" if leading else " when axis is 0"
        raise RuntimeError(f"{op}: {name} must be 1-D{batched}, got shape {list(shape)}")
    if form == "indices":
        if rows is not None and holds(shape[-1] != rows):
            raise RuntimeError(f"{op}: {name} must have one entry for each of the {rows} rows, got {shape[-1]}")
        return segments
    count = shape[-1] - 1 if form == "offsets" else shape[-1]
    if holds(count < 0):
        raise RuntimeError(f"{op}: {name} must have at least one entry, got shape {list(shape)}")
    if segments is not None and holds(count != segments):
        raise RuntimeError(f"{op}: num_segments is {segments}, but {name} describes {count} segments")
    return count


class _Conversion(NamedTuple):
    given: Tensor
    bounds: Bounds
    rows: int | None
    segments: int | None

    @property
    def results(self) -> Result:
        if self.segments is None:
            entries = size_from_values(self.bounds.op, "num_segments", self.given, least=1)
        else:
            entries = self.segments + 1
        return Result((*self.given.shape[:-1], entries), torch.int64)


def _declare_offsets(args: Arguments) -> _Conversion:
    bounds = Bounds(FORMS[args.form], args.bounds.dtype, args.unsafe, args.op, args.name)
    segments = _check_shape(args.bounds, bounds, args.leading, args.rows, args.segments)
    return _Conversion(args.bounds, bounds, args.bounds.shape[-1] if bounds.form == "indices" else args.rows, segments)


def _vmap_offsets(info: Any, dims: Arguments, args: Arguments) -> tuple[Tensor, int]:
    if FORMS[args.form] == "indices" and args.segments is None:
        raise RuntimeError(f"{args.op}: under vmap over the indices, give num_segments")
    leading = [info.batch_size, *args.leading] if args.bounds.ndim != 2 else [info.batch_size]
    return segment_offsets(*args._replace(bounds=args.bounds.movedim(dims.bounds, 0), leading=leading)), 0


segment_offsets = define(
    "segment_offsets(Tensor bounds, int form, SymInt[] leading, SymInt? rows, SymInt? segments, bool unsafe, str op, "
    "str name) -> Tensor",
    declare=_declare_offsets,
    plan=lambda args, conversion: launches.plan_offsets(*conversion),
    vmap=_vmap_offsets,
    sharding="OFFSETS",
)
