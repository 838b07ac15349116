"""All that exists only to open what a release stored.

Exported programs and AOTInductor packages name ops by their schemas, and saved traces name functions. Those that no
call makes any more are defined here, in terms of today's ops.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._core.jit_trace import TRACED
from ._core.op import LIBRARY
from ._torch_private import dispatcher

_fanout = torch.ops.fanout


def _reduce(data: Tensor, offsets: Tensor, order: Tensor | None, axis: int, reduce: str, initial: Any) -> Tensor:
    return _fanout.segment_reduce.v3(data, reduce, initial, None, axis, offsets, order)[0]


def _reduce_and_ties(data: Tensor, offsets: Tensor, order: Tensor | None, axis: int, reduce: str, initial: Any) -> Any:
    output, _, ties = _fanout.segment_reduce.v3(data, reduce, initial, None, axis, offsets, order, for_backward=True)
    return output, ties


def _reduce_backward(
    grad: Tensor,
    output: Any,
    data: Tensor,
    ties: Any,
    offsets: Tensor,
    order: Any,
    axis: int,
    reduce: str,
    initial: Any,
) -> Tensor:
    return _fanout.segment_reduce_backward.v3(grad, output, data, ties, reduce, initial, axis, offsets, order)[0]


def _expand(values: Tensor, offsets: Tensor, order: Tensor | None, axis: int, size: int | None, mean: bool) -> Tensor:
    return _fanout.segment_expand.v3(values, size, mean, axis, offsets, order)[0]


def _softmax(data: Tensor, offsets: Tensor, order: Tensor | None, axis: int, log: bool) -> Tensor:
    return (_fanout.segment_log_softmax.default if log else _fanout.segment_softmax.v3)(data, axis, offsets, order)[0]


def _logsumexp(data: Tensor, offsets: Tensor, order: Tensor | None, axis: int) -> Tensor:
    return _fanout.segment_logsumexp.v3(data, axis, offsets, order)[0]


def _without_order(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    return lambda *args: function(*args[:position], None, *args[position:])


def _with_order_last(name: str, position: int) -> Callable[..., Any]:
    return lambda *args: getattr(_fanout, name).default(*args[:position], *args[position + 1 :], args[position])


OPS: dict[str, Callable[..., Any]] = {
    "routed_segment_expand(Tensor values, Tensor offsets, Tensor order, int axis, SymInt size, bool mean) -> Tensor": (
        _expand
    ),
    "routed_segment_extremum(Tensor data, Tensor offsets, Tensor order, int axis, str reduce) -> (Tensor, Tensor)": (
        _with_order_last("segment_extremum", 2)
    ),
    "routed_segment_logsumexp(Tensor data, Tensor offsets, Tensor order, int axis) -> Tensor": _logsumexp,
    "routed_segment_logsumexp_backward(Tensor grad, Tensor data, Tensor offsets, Tensor order, int axis) -> Tensor": (
        _with_order_last("segment_logsumexp_backward", 3)
    ),
    "routed_segment_place(Tensor values, Tensor chosen, Tensor offsets, Tensor order, int axis, SymInt size) -> "
    "Tensor": _with_order_last("segment_place", 3),
    "routed_segment_reduce(Tensor data, Tensor offsets, Tensor order, int axis, str reduce, Scalar? initial) -> "
    "Tensor": _reduce,
    "routed_segment_reduce_and_ties(Tensor data, Tensor offsets, Tensor order, int axis, str reduce, Scalar? "
    "initial) -> (Tensor, Tensor)": _reduce_and_ties,
    "routed_segment_reduce_backward(Tensor grad, Tensor? output, Tensor data, Tensor? ties, Tensor offsets, Tensor "
    "order, int axis, str reduce, Scalar? initial) -> Tensor": _reduce_backward,
    "routed_segment_softmax(Tensor data, Tensor offsets, Tensor order, int axis, bool log) -> Tensor": _softmax,
    "routed_segment_softmax_backward(Tensor grad, Tensor output, Tensor offsets, Tensor order, int axis, bool log) "
    "-> Tensor": _with_order_last("segment_softmax_backward", 3),
    "segment_expand(Tensor values, Tensor offsets, int axis, SymInt? size, bool mean) -> Tensor": (
        _without_order(_expand, 2)
    ),
    "segment_logsumexp(Tensor data, Tensor offsets, int axis) -> Tensor": _without_order(_logsumexp, 2),
    "segment_reduce(Tensor data, Tensor offsets, int axis, str reduce, Scalar? initial) -> Tensor": (
        _without_order(_reduce, 2)
    ),
    "segment_reduce_and_ties(Tensor data, Tensor offsets, int axis, str reduce, Scalar? initial) -> (Tensor, "
    "Tensor)": _without_order(_reduce_and_ties, 2),
    "segment_reduce_backward(Tensor grad, Tensor? output, Tensor data, Tensor? ties, Tensor offsets, int axis, str "
    "reduce, Scalar? initial) -> Tensor": _without_order(_reduce_backward, 5),
    "segment_softmax(Tensor data, Tensor offsets, int axis, bool log) -> Tensor": _without_order(_softmax, 2),
}
"""By their released schemas."""


def segment_call(
    function: str,
    data: Tensor,
    lengths: Tensor | None,
    offsets: Tensor | None,
    indices: Tensor | None,
    axis: int,
    unsafe: bool,
    num_segments: int | None,
    reduce: str | None,
    initial: Any,
    grad: Tensor | None,
    output: Tensor | None,
    route: Any = None,
    empty: Any = None,
) -> Tensor:
    """What traces call for a public segment `function`."""
    call = functools.partial(TRACED[function], lengths=lengths, offsets=offsets, axis=axis)
    if function == "segment_reduce_backward":
        return call(grad, output, data, reduce, initial=initial)
    options = {"reduce": reduce, "initial": initial, "empty": empty} if function == "segment_reduce" else {}
    return call(data, indices=indices, unsafe=unsafe, num_segments=num_segments, route=route, **options)


TRACED["segment_call"] = segment_call


def register(rows: dict[str, Callable[..., Any]]) -> None:
    """As composite ops, which so have the derivatives, fakes, and batching and sharding rules of those they call."""
    for schema, function in rows.items():
        name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        LIBRARY.impl(
            name, dispatcher.with_empty_lists(getattr(_fanout, name).default, function), "CompositeImplicitAutograd"
        )


register(OPS)
