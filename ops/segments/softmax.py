"""The `torch.ops.fanout` ops of the softmax family."""

from typing import Any

from torch import Tensor

import autotune

from .._core import checks as _checks
from .._core.dtypes import FLOATS
from . import checks, derivatives, dispatch, passes
from .layout import Layout
from .reduce import define_batched


def _name(log: bool) -> str:
    return "segment_log_softmax" if log else "segment_softmax"


@_checks.remembered
def _check(op: str, data: Tensor, offsets: Tensor, axis: int) -> Layout:
    _checks.dtype(op, "data", data, FLOATS)
    return checks.layout(op, "data", data, offsets, axis)


def _softmax(data: Tensor, offsets: Tensor, axis: int, log: bool) -> Tensor:
    layout = _check(_name(log), data, offsets, axis)
    if autotune.is_recording():
        dispatch.record(_name(log), data, layout)
    return dispatch.spread(
        offsets, layout, passes.LOG_SOFTMAX if log else passes.SOFTMAX, (data.contiguous(),), (), passes.EXP_SUM
    )


@_checks.remembered
def _check_softmax_backward(grad: Tensor, output: Tensor, offsets: Tensor, axis: int, log: bool) -> Layout:
    layout = _check(_name(log), output, offsets, axis)
    checks.companion(_name(log), "grad", grad, layout.row_shape, output.dtype, output)
    return layout


def _softmax_backward(grad: Tensor, output: Tensor, offsets: Tensor, axis: int, log: bool) -> Tensor:
    layout = _check_softmax_backward(grad, output, offsets, axis, log)
    if autotune.is_recording():
        dispatch.record(_name(log), output, layout, backward=True)
    spread, fold = (passes.LOG_SOFTMAX_GRAD, passes.WIDE_SUM) if log else (passes.SOFTMAX_GRAD, passes.DOT)
    return dispatch.spread(offsets, layout, spread, (grad.contiguous(), output.contiguous()), (), fold)


def _logsumexp(data: Tensor, offsets: Tensor, axis: int) -> Tensor:
    layout = _check("segment_logsumexp", data, offsets, axis)
    if autotune.is_recording():
        dispatch.record("segment_logsumexp", data, layout)
    return dispatch.fold(offsets, layout, passes.LOGSUMEXP, data)[0]


@_checks.remembered
def _check_logsumexp_backward(grad: Tensor, data: Tensor, *args: Any) -> Layout:
    layout = _check("segment_logsumexp", data, *args)
    checks.companion("segment_logsumexp", "grad", grad, layout.segment_shape, data.dtype, data)
    return layout


def _logsumexp_backward(grad: Tensor, data: Tensor, offsets: Tensor, axis: int) -> Tensor:
    """Sums the exponentials again, as `exp(data - output)` would magnify the rounding of a large or 16-bit output."""
    layout = _check_logsumexp_backward(grad, data, offsets, axis)
    if autotune.is_recording():
        dispatch.record("segment_logsumexp", data, layout, backward=True)
    return dispatch.spread(
        offsets, layout, passes.LOGSUMEXP_GRAD, (data.contiguous(),), (grad.contiguous(),), passes.EXP_SUM
    )


segment_softmax = define_batched(
    "segment_softmax(Tensor data, Tensor offsets, int axis, bool log) -> Tensor",
    _softmax,
    fake=lambda data, offsets, axis, log: data.new_empty(_check(_name(log), data, offsets, axis).row_shape),
    save=derivatives.save_softmax,
    backward=derivatives.softmax,
)
segment_softmax_backward = define_batched(
    "segment_softmax_backward(Tensor grad, Tensor output, Tensor offsets, int axis, bool log) -> Tensor",
    _softmax_backward,
    fake=lambda grad, *args: grad.new_empty(_check_softmax_backward(grad, *args).row_shape),
    save=derivatives.save_inputs,
    backward=derivatives.softmax_backward,
)
segment_logsumexp = define_batched(
    "segment_logsumexp(Tensor data, Tensor offsets, int axis) -> Tensor",
    _logsumexp,
    fake=lambda data, *args: data.new_empty(_check("segment_logsumexp", data, *args).segment_shape),
    save=derivatives.save_inputs,
    backward=derivatives.logsumexp,
)
segment_logsumexp_backward = define_batched(
    "segment_logsumexp_backward(Tensor grad, Tensor data, Tensor offsets, int axis) -> Tensor",
    _logsumexp_backward,
    fake=lambda grad, *args: grad.new_empty(_check_logsumexp_backward(grad, *args).row_shape),
    save=derivatives.save_inputs,
    backward=derivatives.logsumexp_backward,
)
