"""The `torch.ops.fanout` ops of the reductions and their adjoints. All take the offsets of `library_bounds.py`."""

from typing import Any

import torch
from torch import Tensor

import autotune

from .._core import checks as _checks
from .._core.define import Op, define
from .._core.dtypes import FLOATS, INEXACT, wide
from . import batching, checks, derivatives, dispatch, passes
from .layout import Layout
from .passes import Tensors

_FOLDS = {"sum": passes.SUM, "mean": passes.MEAN, "prod": passes.PROD, "max": passes.MAX, "min": passes.MIN}
_WITH_TIES = {"max": passes.MAX_AND_TIES, "min": passes.MIN_AND_TIES}
_WITH_ROW = {"max": passes.MAX_AND_ROW, "min": passes.MIN_AND_ROW}


def define_batched(schema: str, run: Op, **registrations: Any) -> Op:
    return define(schema, run, vmap=batching.rule(schema.partition("(")[0]), **registrations)


# segment_reduce, and for autograd's sake the same with the number of ties of a maximum or minimum


@_checks.remembered
def _check_reduce(
    data: Tensor, offsets: Tensor, axis: int, reduce: str, initial: Any, op: str = "segment_reduce"
) -> Layout:
    _checks.one_of(op, "reduce", reduce, checks.DTYPES)
    _checks.dtype(op, "data", data, checks.DTYPES[reduce], reduce)
    if initial is not None:
        checks.initial(op, initial, data.dtype)
    return checks.layout(op, "data", data, offsets, axis)


def _reduce(data: Tensor, offsets: Tensor, axis: int, reduce: str, initial: Any) -> Tensor:
    layout = _check_reduce(data, offsets, axis, reduce, initial)
    if autotune.is_recording():
        dispatch.record("segment_reduce", data, layout, reduce=reduce, initial=initial is not None)
    formula = passes.MEAN_FROM_INITIAL if initial is not None and reduce == "mean" else _FOLDS[reduce]
    return dispatch.fold(offsets, layout, formula, data, initial)[0]


def _reduce_fake(data: Tensor, *args: Any) -> Tensor:
    return data.new_empty(_check_reduce(data, *args).segment_shape)


@_checks.remembered
def _check_ties(data: Tensor, offsets: Tensor, axis: int, reduce: str, initial: Any) -> Layout:
    _checks.one_of("segment_reduce", "reduce", reduce, _WITH_TIES)
    _checks.dtype("segment_reduce", "data", data, FLOATS, reduce)
    return _check_reduce(data, offsets, axis, reduce, initial)


def _reduce_and_ties(data: Tensor, offsets: Tensor, axis: int, reduce: str, initial: Any) -> Tensors:
    layout = _check_ties(data, offsets, axis, reduce, initial)
    if autotune.is_recording():
        dispatch.record("segment_reduce", data, layout, reduce=reduce, ties=True)
    return dispatch.fold(offsets, layout, _WITH_TIES[reduce], data, initial)


def _reduce_and_ties_fake(data: Tensor, *args: Any) -> Tensors:
    shape = _check_ties(data, *args).segment_shape
    return data.new_empty(shape), data.new_empty(shape, dtype=wide(data.dtype))


segment_reduce = define_batched(
    "segment_reduce(Tensor data, Tensor offsets, int axis, str reduce, Scalar? initial) -> Tensor",
    _reduce,
    fake=_reduce_fake,
    save=derivatives.save_reduce,
    backward=derivatives.reduce,
)
segment_reduce_and_ties = define_batched(
    "segment_reduce_and_ties(Tensor data, Tensor offsets, int axis, str reduce, Scalar? initial) -> (Tensor, Tensor)",
    _reduce_and_ties,
    fake=_reduce_and_ties_fake,
    save=derivatives.save_reduce,
    backward=derivatives.reduce,
)


# segment_reduce_backward


@_checks.remembered
def _check_backward(
    grad: Tensor,
    output: Tensor | None,
    data: Tensor,
    ties: Tensor | None,
    offsets: Tensor,
    axis: int,
    reduce: str,
    initial: Any,
) -> Layout:
    op = "segment_reduce_backward"
    _checks.dtype(op, "data", data, INEXACT)
    layout = _check_reduce(data, offsets, axis, reduce, initial, op)
    checks.companion(op, "grad", grad, layout.segment_shape, data.dtype, data)
    if output is not None:
        checks.companion(op, "output", output, layout.segment_shape, data.dtype, data)
    elif reduce in _WITH_TIES:
        raise RuntimeError(f"{op}: {reduce} needs output, got None")
    if ties is not None:
        checks.companion(op, "ties", ties, layout.segment_shape, wide(data.dtype), data)
    return layout


def _backward(
    grad: Tensor, output: Any, data: Tensor, ties: Tensor | None, offsets: Tensor, axis: int, reduce: str, initial: Any
) -> Tensor:
    layout = _check_backward(grad, output, data, ties, offsets, axis, reduce, initial)
    if autotune.is_recording():
        dispatch.record("segment_reduce_backward", data, layout, reduce=reduce, ties=ties is not None)
    grad = grad.contiguous()
    if reduce in ("sum", "mean"):
        return dispatch.spread(offsets, layout, passes.COPY if reduce == "sum" else passes.SHARE, (), (grad,))
    data = data.contiguous()
    if data.is_complex():
        return derivatives.complex_prod(grad, data, offsets, axis, initial)
    if reduce == "prod":
        return dispatch.spread(offsets, layout, passes.PROD_GRAD, (data,), (grad,), passes.FACTORS, initial)
    if ties is None:
        return dispatch.spread(offsets, layout, passes.EXTREMUM_GRAD, (data,), (output.contiguous(), grad), passes.TIES)
    return dispatch.spread(
        offsets, layout, passes.EXTREMUM_GRAD, (data,), (output.contiguous(), grad, ties.contiguous())
    )


segment_reduce_backward = define_batched(
    "segment_reduce_backward(Tensor grad, Tensor? output, Tensor data, Tensor? ties, Tensor offsets, int axis, "
    "str reduce, Scalar? initial) -> Tensor",
    _backward,
    fake=lambda grad, *args: grad.new_empty(_check_backward(grad, *args).row_shape),
    save=derivatives.save_backward,
    backward=derivatives.backward,
)


# segment_expand, which with `mean` is the adjoint of the mean


@_checks.remembered
def _check_expand(values: Tensor, offsets: Tensor, axis: int, size: Any, mean: bool) -> Layout:
    _checks.dtype("segment_expand", "values", values, INEXACT if mean else (*checks.NUMBERS, torch.bool))
    return checks.layout("segment_expand", "values", values, offsets, axis, size)


def _expand(values: Tensor, offsets: Tensor, axis: int, size: int | None, mean: bool) -> Tensor:
    if size is None:
        size = max(int(offsets[..., -1].max()), 0) if offsets.numel() else 0
    layout = _check_expand(values, offsets, axis, size, mean)
    if autotune.is_recording():
        line = {"op": "segment_reduce_backward", "reduce": "mean"} if mean else {"op": "segment_expand"}
        dispatch.record(first=values, layout=layout, **line)
    return dispatch.spread(offsets, layout, passes.SHARE if mean else passes.COPY, (), (values.contiguous(),))


def _expand_fake(values: Tensor, offsets: Tensor, axis: int, size: int | None, mean: bool) -> Tensor:
    rows = checks.size_from_values("segment_expand", "size", values) if size is None else size
    return values.new_empty(_check_expand(values, offsets, axis, rows, mean).row_shape)


segment_expand = define_batched(
    "segment_expand(Tensor values, Tensor offsets, int axis, SymInt? size, bool mean) -> Tensor",
    _expand,
    fake=_expand_fake,
    save=derivatives.save_expand,
    backward=derivatives.expand,
)


# segment_extremum, a maximum or minimum with its row as torch_scatter has them, and its adjoint segment_place


@_checks.remembered
def _check_extremum(data: Tensor, offsets: Tensor, axis: int, reduce: str) -> Layout:
    _checks.one_of("segment_extremum", "reduce", reduce, _WITH_ROW)
    return _check_reduce(data, offsets, axis, reduce, None, "segment_extremum")


def _extremum(data: Tensor, offsets: Tensor, axis: int, reduce: str) -> Tensors:
    layout = _check_extremum(data, offsets, axis, reduce)
    if autotune.is_recording():
        dispatch.record("segment_extremum", data, layout, reduce=reduce)
    return dispatch.fold(offsets, layout, _WITH_ROW[reduce], data)


def _extremum_fake(data: Tensor, *args: Any) -> Tensors:
    shape = _check_extremum(data, *args).segment_shape
    return data.new_empty(shape), data.new_empty(shape, dtype=torch.int64)


@_checks.remembered
def _check_place(values: Tensor, chosen: Tensor, offsets: Tensor, axis: int, size: int) -> Layout:
    _checks.dtype("segment_place", "values", values, FLOATS)
    layout = checks.layout("segment_place", "values", values, offsets, axis, size)
    checks.companion("segment_place", "chosen", chosen, layout.segment_shape, torch.int64, values)
    return layout


def _place(values: Tensor, chosen: Tensor, offsets: Tensor, axis: int, size: int) -> Tensor:
    layout = _check_place(values, chosen, offsets, axis, size)
    if autotune.is_recording():
        dispatch.record("segment_extremum", values, layout, reduce="max", backward=True)
    return dispatch.spread(offsets, layout, passes.PLACE, (), (values.contiguous(), chosen.contiguous()))


segment_extremum = define_batched(
    "segment_extremum(Tensor data, Tensor offsets, int axis, str reduce) -> (Tensor, Tensor)",
    _extremum,
    fake=_extremum_fake,
    save=derivatives.save_extremum,
    backward=derivatives.extremum,
)
segment_place = define_batched(
    "segment_place(Tensor values, Tensor chosen, Tensor offsets, int axis, SymInt size) -> Tensor",
    _place,
    fake=lambda values, *args: values.new_empty(_check_place(values, *args).row_shape),
    save=derivatives.save_place,
    backward=derivatives.place,
)
