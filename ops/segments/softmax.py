"""The softmax family and its derivatives."""

from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.dtypes import FLOATS
from . import layout, passes
from .definition import SegmentOp, Work, define, keep_inputs, kept
from .layout import Layout, companion
from .reduce import Gradients, segment_expand, summed

_NAMES = {False: "segment_softmax", True: "segment_log_softmax", None: "segment_logsumexp"}

# segment_softmax, which with `log` is the log-softmax


def _check(data: Tensor, offsets: Tensor, axis: int, log: bool | None = None) -> Layout:
    checks.dtype(_NAMES[log], "data", data, FLOATS)
    return layout.check(_NAMES[log], "data", data, offsets, axis)


segment_softmax = define(
    "segment_softmax(Tensor data, Tensor offsets, int axis, bool log) -> Tensor",
    _check,
    lambda data, offsets, axis, log: Work(passes.EXP_SUM, passes.LOG_SOFTMAX if log else passes.SOFTMAX, (data,)),
    lambda *args: {"op": _NAMES[args[3]]},
    save=lambda ctx, inputs, output: keep_inputs(ctx, (output, *inputs[1:]), output),
    backward=lambda ctx, grad: (segment_softmax_backward(grad, *kept(ctx), *ctx.options),),
    sharding="INDEPENDENT",
)


def _check_backward(grad: Tensor, output: Tensor, offsets: Tensor, axis: int, log: bool) -> Layout:
    sizes = _check(output, offsets, axis, log)
    companion(_NAMES[log], "grad", grad, sizes.row_shape, output.dtype, output)
    return sizes


def _work_backward(grad: Tensor, output: Tensor, offsets: Tensor, axis: int, log: bool) -> Work:
    formulas = (passes.WIDE_SUM, passes.LOG_SOFTMAX_GRAD) if log else (passes.DOT, passes.SOFTMAX_GRAD)
    return Work(*formulas, (grad, output))


def _second_derivative(ctx: Any, outer: Tensor) -> Gradients:
    (grad, output, offsets), (axis, log) = kept(ctx), ctx.options

    def total(data: Tensor) -> Tensor:
        return segment_expand(summed(data, offsets, axis), offsets, axis, data.size(axis), False)

    if log:
        weighted = outer * output.exp()
        return torch.where(total(torch.ones_like(grad)) > 0, outer, 0) - total(weighted), -weighted * total(grad)
    of_output = outer * (grad - total(grad * output)) - grad * total(outer * output)
    return segment_softmax_backward(outer, output, offsets, axis, False), of_output


segment_softmax_backward: SegmentOp = define(
    "segment_softmax_backward(Tensor grad, Tensor output, Tensor offsets, int axis, bool log) -> Tensor",
    _check_backward,
    _work_backward,
    lambda *args: {"op": _NAMES[args[4]], "backward": True},
    save=keep_inputs,
    backward=_second_derivative,
    sharding="INDEPENDENT",
)

# segment_logsumexp

segment_logsumexp = define(
    "segment_logsumexp(Tensor data, Tensor offsets, int axis) -> Tensor",
    _check,
    lambda data, *_: Work(passes.LOGSUMEXP, None, (data,)),
    lambda *args: {},
    save=keep_inputs,
    backward=lambda ctx, grad: (segment_logsumexp_backward(grad, *kept(ctx), *ctx.options),),
    sharding="INDEPENDENT",
)


def _check_logsumexp_backward(grad: Tensor, data: Tensor, offsets: Tensor, axis: int) -> Layout:
    sizes = _check(data, offsets, axis)
    companion("segment_logsumexp", "grad", grad, sizes.segment_shape, data.dtype, data)
    return sizes


def _logsumexp_second_derivative(ctx: Any, outer: Tensor) -> Gradients:
    (grad, data, offsets), (axis,) = kept(ctx), ctx.options
    weights = segment_softmax(data, offsets, axis, False)
    scaled = outer * segment_expand(grad, offsets, axis, data.size(axis), False)
    return summed(outer * weights, offsets, axis), segment_softmax_backward(scaled, weights, offsets, axis, False)


# It sums the exponentials again, as `exp(data - output)` would magnify the rounding of a large or 16-bit output.
segment_logsumexp_backward: SegmentOp = define(
    "segment_logsumexp_backward(Tensor grad, Tensor data, Tensor offsets, int axis) -> Tensor",
    _check_logsumexp_backward,
    lambda grad, data, *_: Work(passes.EXP_SUM, passes.LOGSUMEXP_GRAD, (data,), (grad,)),
    lambda *args: {"op": "segment_logsumexp", "backward": True},
    save=keep_inputs,
    backward=_logsumexp_second_derivative,
    sharding="INDEPENDENT",
)
