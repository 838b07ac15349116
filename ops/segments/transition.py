# type: ignore
# ruff: noqa
"""TEMPORARY, until compat is converted."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._torch_private.symbolic import holds
from ..routing.route import Route
from .bounds import FORMS
from . import extremum, layout, softmax as _softmax
from .backends import backend
from .call import check_initial  # noqa: F401
from .reduce import expand_op, reduce_op
from collections import namedtuple

REDUCTIONS = {"sum": "sum", "mean": "mean", "prod": "prod", "max": "max", "amax": "max", "min": "min", "amin": "min"}


def reduction(op: str, reduce: Any, known: Mapping[str, str] = REDUCTIONS) -> str:
    checks.one_of(op, "reduce", reduce, known)
    return known[reduce]


def initial(op: str, value: Any, name: str = "initial") -> Any:
    """A Python number or `None`."""
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise RuntimeError(f"{op}: {name} must fit 64 bits, got {value}")
    if value is None or isinstance(value, (int, float, complex, torch.SymInt, torch.SymFloat)):
        return value
    if isinstance(value, numbers.Number) or (isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad):
        return value.item() if hasattr(value, "item") else float(value)  # type: ignore[arg-type]
    raise checks.wrong_type(op, name, value, "a number")


def axis_of(op: str, name: str, tensor: Any, axis: Any, axis_name: str = "axis") -> int:
    """Checks the call's main tensor, and gives `axis` counted from its front."""
    checks.tensor(op, name, tensor)
    if tensor.ndim == 0:
        raise RuntimeError(f"{op}: {name} must have at least one dimension, got a scalar tensor")
    return checks.dimension(op, axis_name, axis, tensor.ndim)


def count(op: str, name: str, value: Any, most: int) -> int | None:
    if value is None:
        return None
    value = checks.integer(op, name, value)
    if isinstance(value, int) and not torch.compiler.is_compiling() and not 0 <= value <= most:
        raise RuntimeError(f"{op}: {name} must lie in [0, {most}], got {value}")
    return value


def bounds(
    op: str,
    tensor: Tensor,
    axis: int,
    forms: tuple[Any, Any, Any],
    rows: int | None,
    segments: int | None,
    unsafe: Any,
    name: str | None = None,
) -> tuple[Any, ...]:
    """The arguments of `segment_offsets` for `forms`: `(lengths, offsets, indices)`. Errors call them `name`."""
    form = 2 if forms[2] is not None else 1 if forms[1] is not None else 0
    if forms[form] is None:
        raise RuntimeError(f"{op}: expected lengths, offsets or indices, got none of them")
    if form == 2 and (forms[0] is not None or forms[1] is not None):
        raise RuntimeError(f"{op}: expected indices alone, got lengths or offsets with them")
    checks.flag(op, "unsafe", unsafe)
    name = name or FORMS[form]
    checks.tensor(op, name, forms[form])
    checks.same_device(op, name, forms[form], "the data", tensor)
    return forms[form], form, tensor.shape[:axis], rows, segments, unsafe, op, name


def routed(op: str, route: Any, tensor: Tensor, forms: tuple[Any, ...], segments: int | None, unsafe: Any) -> Any:
    """What the ops take for a `route`. They check it against the rows."""
    if not isinstance(route, Route):
        raise checks.wrong_type(op, "route", route, "a Route")
    if any(form is not None for form in forms):
        raise RuntimeError(f"{op}: expected route alone, got lengths, offsets or indices with it")
    checks.flag(op, "unsafe", unsafe)
    for name, part in zip(("order", "inverse", "offsets"), route, strict=True):
        checks.tensor(op, f"the route's {name}", part)
    layout.vector(op, "the route's inverse", route.inverse, tensor, route.order.numel())
    if segments is not None and holds(segments != route.offsets.numel() - 1):
        raise RuntimeError(f"{op}: num_segments is {segments}, but route has {route.offsets.numel() - 1} segments")
    return Routed(route.offsets, route.order)


class Routed(namedtuple("Routed", "offsets order")):
    shape = property(lambda self: self.offsets.shape)


Gradients = tuple


def _of(b):
    return b if isinstance(b, Routed) else (b, None)


def counts_of(b, like, axis):
    return layout.counts_of(_of(b)[0], like, axis)


def segment_reduce(data, b, axis, reduce, initial):
    return reduce_op(data, reduce, initial, None, axis, *_of(b))[0]


def summed(data, b, axis):
    return segment_reduce(data, b, axis, "sum", None)


def segment_expand(values, b, axis, size, mean):
    return expand_op(values, size, mean, axis, *_of(b))[0]


def segment_extremum(data, b, axis, reduce):
    return extremum.extremum_op(data, _of(b)[0], axis, reduce, _of(b)[1])


def segment_softmax(data, b, axis, log):
    return (_softmax.log_softmax_op if log else _softmax.softmax_op)(data, axis, *_of(b))[0]


def segment_logsumexp(data, b, axis):
    return _softmax.logsumexp_op(data, axis, *_of(b))[0]
