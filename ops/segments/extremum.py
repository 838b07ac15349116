"""`segment_extremum`, a maximum or minimum with its row as torch_scatter has them, and its adjoint `segment_place`."""

from typing import Any

import torch
from torch import Tensor

from autotune import size_bucket

from .._core import checks
from .._core.define import Op
from .._core.dtypes import FLOATS
from .._core.plans import Plan
from . import dispatch, layout, passes, reduce
from .layout import Layout, vmap_rule

_FOLDS = {"max": passes.MAX_AND_ROW, "min": passes.MIN_AND_ROW}


def _check(data: Tensor, offsets: Tensor, axis: int, which: str) -> Layout:
    checks.one_of("segment_extremum", "reduce", which, _FOLDS)
    return reduce.check(data, offsets, axis, which, None, "segment_extremum")


def _plan(data: Tensor, offsets: Tensor, axis: int, which: str) -> Plan:
    launch = dispatch.bind(_check(data, offsets, axis, which), _FOLDS[which])
    return lambda data, offsets, axis, which: launch(
        offsets.contiguous(), data.shape[axis], (data.contiguous(),), (), 0.0
    )


def _fake(data: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    shape = _check(data, *args).segment_shape
    return data.new_empty(shape), data.new_empty(shape, dtype=torch.int64)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    data, offsets, axis, _ = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], offsets)
    ctx.options = (axis, data.size(axis))


segment_extremum = Op(
    "segment_extremum(Tensor data, Tensor offsets, int axis, str reduce) -> (Tensor, Tensor)",
    kind=reduce.kind,
    plan=_plan,
    fake=_fake,
    save=_save,
    backward=lambda ctx, grad, _: () if grad is None else (segment_place(grad, *ctx.saved_tensors, *ctx.options),),
    vmap=vmap_rule("segment_extremum"),
    sharding="INDEPENDENT",
    line=lambda *args: layout.line("segment_extremum", _check(*args), reduce=args[3]),
)


def _check_place(values: Tensor, chosen: Tensor, offsets: Tensor, axis: int, size: int) -> Layout:
    checks.dtype("segment_place", "values", values, FLOATS)
    sizes = layout.check("segment_place", "values", values, offsets, axis, size)
    layout.companion("segment_place", "chosen", chosen, sizes.segment_shape, torch.int64, values)
    return sizes


def _kind_place(values: Tensor, chosen: Tensor, offsets: Tensor, axis: int, size: int) -> Any:
    fits = (chosen.shape == values.shape, values.shape[axis] - offsets.shape[-1])
    return size_bucket(size), *fits, *layout.kind(values, offsets, axis)


def _plan_place(*args: Any) -> Plan:
    launch = dispatch.bind(_check_place(*args), None, passes.PLACE)
    return lambda values, chosen, offsets, axis, size: launch(
        offsets.contiguous(), size, (), (values.contiguous(), chosen.contiguous()), 0.0
    )[0]


def _save_place(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, chosen, _, ctx.axis, _ = inputs
    ctx.save_for_backward(chosen)


def _place_derivative(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    padding = (0, 0) * (grad.ndim - ctx.axis - 1) + (0, 1)  # An empty segment chooses the row past the last.
    return (torch.nn.functional.pad(grad, padding).gather(ctx.axis, *ctx.saved_tensors),)


segment_place: Op = Op(
    "segment_place(Tensor values, Tensor chosen, Tensor offsets, int axis, SymInt size) -> Tensor",
    kind=_kind_place,
    plan=_plan_place,
    fake=lambda values, *args: values.new_empty(_check_place(values, *args).row_shape),
    save=_save_place,
    backward=_place_derivative,
    vmap=vmap_rule("segment_place"),
    sharding="INDEPENDENT",
    line=lambda *args: layout.line("segment_extremum", _check_place(*args), reduce="max", backward=True),
)
