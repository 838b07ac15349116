"""The softmax family and its derivatives."""

from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.define import Op, save_inputs
from .._core.dtypes import FLOATS
from .._core.plans import Plan
from . import dispatch, layout, passes
from .layout import Layout, companion, vmap_rule
from .reduce import Gradients, kind, segment_expand, summed

_NAMES = {False: "segment_softmax", True: "segment_log_softmax", None: "segment_logsumexp"}

# segment_softmax, which with `log` is the log-softmax


def _check(data: Tensor, offsets: Tensor, axis: int, log: bool | None = None) -> Layout:
    checks.dtype(_NAMES[log], "data", data, FLOATS)
    return layout.check(_NAMES[log], "data", data, offsets, axis)


def _plan(data: Tensor, offsets: Tensor, axis: int, log: bool | None = None) -> Plan:
    formulas = (passes.LOGSUMEXP,) if log is None else (passes.EXP_SUM, passes.LOG_SOFTMAX if log else passes.SOFTMAX)
    launch = dispatch.bind(_check(data, offsets, axis, log), *formulas)
    return lambda data, offsets, *_: launch(offsets.contiguous(), data.shape[axis], (data.contiguous(),), (), 0.0)[0]


segment_softmax = Op(
    "segment_softmax(Tensor data, Tensor offsets, int axis, bool log) -> Tensor",
    kind=kind,
    plan=_plan,
    fake=lambda data, *args: data.new_empty(_check(data, *args).row_shape),
    save=lambda ctx, inputs, output: save_inputs(ctx, (output, *inputs[1:]), output),
    backward=lambda ctx, grad: (segment_softmax_backward(grad, *ctx.saved_tensors, *ctx.options),),
    vmap=vmap_rule("segment_softmax"),
    sharding="INDEPENDENT",
    line=lambda *args: layout.line(_NAMES[args[3]], _check(*args)),
)


def _check_backward(grad: Tensor, output: Tensor, offsets: Tensor, axis: int, log: bool) -> Layout:
    sizes = _check(output, offsets, axis, log)
    companion(_NAMES[log], "grad", grad, sizes.row_shape, output.dtype, output)
    return sizes


def _plan_backward(grad: Tensor, output: Tensor, offsets: Tensor, axis: int, log: bool) -> Plan:
    formulas = (passes.WIDE_SUM, passes.LOG_SOFTMAX_GRAD) if log else (passes.DOT, passes.SOFTMAX_GRAD)
    launch = dispatch.bind(_check_backward(grad, output, offsets, axis, log), *formulas)
    return lambda grad, output, offsets, *_: launch(
        offsets.contiguous(), grad.shape[axis], (grad.contiguous(), output.contiguous()), (), 0.0
    )[0]


def _second_derivative(ctx: Any, outer: Tensor) -> Gradients:
    (grad, output, offsets), (axis, log) = ctx.saved_tensors, ctx.options

    def total(data: Tensor) -> Tensor:
        return segment_expand(summed(data, offsets, axis), offsets, axis, data.size(axis), False)

    if log:
        weighted = outer * output.exp()
        return torch.where(total(torch.ones_like(grad)) > 0, outer, 0) - total(weighted), -weighted * total(grad)
    of_output = outer * (grad - total(grad * output)) - grad * total(outer * output)
    return segment_softmax_backward(outer, output, offsets, axis, False), of_output


segment_softmax_backward: Op = Op(
    "segment_softmax_backward(Tensor grad, Tensor output, Tensor offsets, int axis, bool log) -> Tensor",
    kind=lambda grad, output, *args: (grad.shape == output.shape, kind(output, *args)),
    plan=_plan_backward,
    fake=lambda grad, *args: grad.new_empty(_check_backward(grad, *args).row_shape),
    save=save_inputs,
    backward=_second_derivative,
    vmap=vmap_rule("segment_softmax_backward"),
    sharding="INDEPENDENT",
    line=lambda *args: layout.line(_NAMES[args[4]], _check_backward(*args), backward=True),
)

# segment_logsumexp

segment_logsumexp = Op(
    "segment_logsumexp(Tensor data, Tensor offsets, int axis) -> Tensor",
    kind=kind,
    plan=_plan,
    fake=lambda data, *args: data.new_empty(_check(data, *args).segment_shape),
    save=save_inputs,
    backward=lambda ctx, grad: (segment_logsumexp_backward(grad, *ctx.saved_tensors, *ctx.options),),
    vmap=vmap_rule("segment_logsumexp"),
    sharding="INDEPENDENT",
    line=lambda *args: layout.line("segment_logsumexp", _check(*args)),
)


def _check_logsumexp_backward(grad: Tensor, data: Tensor, offsets: Tensor, axis: int) -> Layout:
    sizes = _check(data, offsets, axis)
    companion("segment_logsumexp", "grad", grad, sizes.segment_shape, data.dtype, data)
    return sizes


def _kind_logsumexp_backward(grad: Tensor, data: Tensor, offsets: Tensor, axis: int) -> Any:
    return grad.shape[axis] - offsets.shape[-1], kind(grad, offsets, axis), kind(data, offsets, axis)


def _plan_logsumexp_backward(*args: Any) -> Plan:
    """Sums the exponentials again, as `exp(data - output)` would magnify the rounding of a large or 16-bit output."""
    launch = dispatch.bind(_check_logsumexp_backward(*args), passes.EXP_SUM, passes.LOGSUMEXP_GRAD)
    return lambda grad, data, offsets, axis: launch(
        offsets.contiguous(), data.shape[axis], (data.contiguous(),), (grad.contiguous(),), 0.0
    )[0]


def _logsumexp_second_derivative(ctx: Any, outer: Tensor) -> Gradients:
    (grad, data, offsets), (axis,) = ctx.saved_tensors, ctx.options
    weights = segment_softmax(data, offsets, axis, False)
    scaled = outer * segment_expand(grad, offsets, axis, data.size(axis), False)
    return summed(outer * weights, offsets, axis), segment_softmax_backward(scaled, weights, offsets, axis, False)


segment_logsumexp_backward: Op = Op(
    "segment_logsumexp_backward(Tensor grad, Tensor data, Tensor offsets, int axis) -> Tensor",
    kind=_kind_logsumexp_backward,
    plan=_plan_logsumexp_backward,
    fake=lambda grad, *args: grad.new_empty(_check_logsumexp_backward(grad, *args).row_shape),
    save=save_inputs,
    backward=_logsumexp_second_derivative,
    vmap=vmap_rule("segment_logsumexp_backward"),
    sharding="INDEPENDENT",
    line=lambda *args: layout.line("segment_logsumexp", _check_logsumexp_backward(*args), backward=True),
)
