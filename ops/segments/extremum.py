"""A maximum or minimum with its row, as torch_scatter has them, and its adjoint. Both take trusted offsets."""

from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.autograd import Gradients
from .._core.dtypes import FLOATS
from .._core.op import Arguments, Op, define
from . import bounds, passes
from .call import Call, plan, vmap
from .layout import Segments, companion
from .reduce import ORDERED

WITH_ROW = {"max": passes.MAX_AND_ROW, "min": passes.MIN_AND_ROW}


def _declare(args: Arguments) -> Call:
    op = "segment_extremum"
    data, offsets, axis, reduce, order = args
    checks.one_of(op, "reduce", reduce, WITH_ROW)
    checks.dtype(op, "data", data, ORDERED, reduce)
    work = bounds.declare_trusted(op, data, Segments(axis, offsets, order), bounds.rows_of(data, axis))
    return Call(work._replace(reduction=WITH_ROW[reduce], per_row=(data,)), op, reduce=reduce)


def _save(ctx: Any, args: Arguments, results: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.axis = args.axis
    ctx.rows = args.data.size(args.axis)
    ctx.save_for_backward(results[1], args.offsets, args.order)


def _backward(ctx: Any, needs: Arguments, grad: Tensor | None, _: Any) -> Gradients:
    chosen, offsets, order = ctx.saved_tensors
    return {} if grad is None else {"data": to_rows_op(grad, chosen, offsets, ctx.axis, ctx.rows, order)}


extremum_op: Op = define(
    "segment_extremum(Tensor data, Tensor offsets, int axis, str reduce, Tensor? order=None) -> (Tensor, Tensor)",
    declare=_declare,
    plan=plan,
    save=_save,
    backward=_backward,
    vmap=lambda *call: vmap(extremum_op, "segment_extremum", *call),
    sharding="INDEPENDENT",
)


def _declare_to_rows(args: Arguments) -> Call:
    op = "segment_place"
    values, chosen, offsets, axis, size, order = args
    checks.dtype(op, "values", values, FLOATS)
    work = bounds.declare_trusted(op, values, Segments(axis, offsets, order), size)
    bounds.check_segments(op, "values", values, work.layout)
    companion(op, "chosen", chosen, work.layout.segment_shape, torch.int64, values)
    work = work._replace(broadcast=passes.TO_ROW, per_segment=(values, chosen))
    return Call(work, "segment_extremum", reduce="max", backward=True)


def _save_to_rows(ctx: Any, args: Arguments, result: Tensor) -> None:
    ctx.axis = args.axis
    ctx.save_for_backward(args.chosen)


def _to_rows_backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    padding = (0, 0) * (grad.ndim - ctx.axis - 1) + (0, 1)  # An empty segment chooses the row past the last.
    return {"values": torch.nn.functional.pad(grad, padding).gather(ctx.axis, *ctx.saved_tensors)}


to_rows_op: Op = define(
    "segment_place(Tensor values, Tensor chosen, Tensor offsets, int axis, SymInt size, Tensor? order=None) -> Tensor",
    declare=_declare_to_rows,
    plan=plan,
    save=_save_to_rows,
    backward=_to_rows_backward,
    vmap=lambda *call: vmap(to_rows_op, "segment_place", *call),
    sharding="INDEPENDENT",
)
"""Gives each segment's value to its `chosen` row, and 0 to the others."""
