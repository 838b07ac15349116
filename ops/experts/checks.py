"""Argument checks, shared by the public functions and by the real and the fake implementation of each op."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import checks as _checks
from .._core.dtypes import FLOATS, INEXACT, wide
from .._core.storage import is_backed
from .._torch_private.dispatcher import has_own_memory
from ..quantized import checks as quantized_checks
from ..routing.route import Route, check_index
from .operands import ROUTE, Operands

_kind_of = operator.attrgetter("dtype", "device", "layout")


def tensors(op: str, required: dict[str, Any], optional: dict[str, Any]) -> None:
    for name, value in required.items():
        _checks.tensor(op, name, value)
    for name, value in optional.items():
        if value is not None:
            _checks.tensor(op, name, value)


def same_device(op: str, index: Tensor, **others: Tensor | None) -> None:
    for name, tensor in others.items():
        if tensor is not None:
            _checks.same_device(op, name, tensor, "index", index)


def has_shape(op: str, name: str, tensor: Tensor, expected: Sequence[int], meaning: str) -> None:
    if _checks.differ(tensor.shape, expected):
        raise RuntimeError(f"{op}: {name} must have shape {list(expected)} ({meaning}), got {list(tensor.shape)}")


def gates_for(op: str, index: Tensor, gates: Tensor | None) -> None:
    if gates is None:
        return
    if gates.dtype not in FLOATS:
        raise RuntimeError(f"{op}: gates must be float16, bfloat16, float32 or float64, got {gates.dtype}")
    has_shape(op, "gates", gates, index.shape, "that of index")
    same_device(op, index, gates=gates)


def parts_of_route(op: str, route: Any) -> None:
    if not isinstance(route, Route):
        raise _checks.wrong_type(op, "route", route, "a Route")
    for name, part in zip(ROUTE, route, strict=True):
        _checks.tensor(op, f"the route's {name}", part)


def route_for(op: str, index: Tensor, branches: int, route: Sequence[Any]) -> None:
    entries = (index.numel(), "an element for each of index")
    sizes = {"order": entries, "inverse": entries, "offsets": (branches + 1, "one more than the branches")}
    for (name, (size, meaning)), part in zip(sizes.items(), route, strict=True):
        _checks.tensor(op, f"the route's {name}", part, (torch.int64,))
        has_shape(op, f"the route's {name}", part, (size,), meaning)
        _checks.same_device(op, f"the route's {name}", part, "index", index)


def run_lengths(op: str, offsets: Tensor, entries: int) -> list[int]:
    """Reads the offsets on the host."""
    bounds = offsets.tolist()
    if bounds[0] < 0 or bounds[-1] > entries or bounds != sorted(bounds):
        raise RuntimeError(f"{op}: the route's offsets must never decrease, and lie in [0, {entries}]")
    return list(map(operator.sub, bounds[1:], bounds))


def switch_rows(index: Tensor, branches: Any, operands: Any, leaves: Sequence[Any]) -> None:
    op = "switch_rows"
    check_index(op, index)
    if index.ndim not in (1, 2):
        raise RuntimeError(f"{op}: index must have shape [rows] or [rows, k], got {list(index.shape)}")
    if not isinstance(branches, (tuple, list, torch.nn.ModuleList)):
        raise _checks.wrong_type(op, "branches", branches, "a tuple, list or ModuleList")
    if len(branches) == 0:
        raise RuntimeError(f"{op}: branches must hold at least one callable, got none")
    for number, branch in enumerate(branches):
        if not callable(branch):
            raise TypeError(f"{op}: branches must be callable, got {type(branch).__name__} for branch{number}")
    if not isinstance(operands, (tuple, list)):
        raise _checks.wrong_type(op, "operands", operands, "a tuple or list")
    if len(leaves) == 0:
        raise RuntimeError(f"{op}: operands must hold at least one tensor, got none")
    for leaf in leaves:
        _checks.tensor(op, "each leaf of operands", leaf)
        has_shape(op, "each leaf of operands", leaf, (index.shape[0], *leaf.shape[1:]), "as many rows as index")
        same_device(op, index, operands=leaf)


def _is_like(leaf: Any, first: Any, rows: int) -> bool:
    """The usual case of `branch_result`, told quickly: with many small branches, the checks would show."""
    if torch.compiler.is_compiling() or type(leaf) is not Tensor or first is None or leaf.is_nested:
        return False
    is_alike = _kind_of(leaf) == _kind_of(first) and leaf.shape == (rows, *first.shape[1:])
    return is_alike and has_own_memory(leaf) and is_backed(leaf)


def branch_result(number: int, leaf: Any, first: Any, rows: int, index: Tensor, gated: bool) -> None:
    """One leaf of what a branch of `switch_rows` returned for `rows` rows, against that of the first branch."""
    if (leaf is None and first is None) or (number > 0 and _is_like(leaf, first, rows)):
        return
    op, name = "switch_rows", f"each result of branch{number}"
    _checks.tensor(op, name, leaf)
    if first is None or leaf.dtype != first.dtype:
        expected = None if first is None else first.dtype
        raise RuntimeError(f"{op}: {name} must be {expected}, as that of branch0, got {leaf.dtype}")
    has_shape(op, name, leaf, (rows, *first.shape[1:]), "the rows it was given, then the sizes that branch0 returns")
    same_device(op, index, results=leaf)
    if gated and leaf.dtype not in INEXACT:
        raise RuntimeError(f"{op}: with gates, {name} must be floating point or complex, got {leaf.dtype}")


def rows(
    op: str, by_row: Tensor | None, by_place: Tensor | None, gates: Tensor | None, order: Tensor, inverse: Tensor
) -> tuple[Sequence[int], torch.dtype]:
    """Checks data in the order of the rows, in branch order, or both. Gives the shape and dtype of what moves it."""
    if (order.dtype, order.ndim, inverse.dtype, inverse.ndim) != (torch.int64, 1, torch.int64, 2):
        given = f"{order.dtype} {list(order.shape)} and {inverse.dtype} {list(inverse.shape)}"
        raise RuntimeError(f"{op}: order and inverse must be int64 with 1 and 2 dimensions, got {given}")
    gates_for(op, inverse, gates)
    same_device(op, inverse, order=order, by_row=by_row, by_place=by_place)
    data: Any = by_place if by_row is None else by_row
    for name, tensor, count in (("by_row", by_row, inverse.shape[0]), ("by_place", by_place, order.shape[0])):
        if tensor is not None:
            has_shape(op, name, tensor, (count, *data.shape[1:]), "rows or places, then features")
    if by_place is not None and by_place.dtype != data.dtype:
        raise RuntimeError(f"{op}: by_place must be {data.dtype}, as by_row, got {by_place.dtype}")
    if (by_place is not None or gates is not None) and data.dtype not in INEXACT:
        raise RuntimeError(f"{op}: data that is scaled or summed must be floating point or complex, got {data.dtype}")
    if by_row is not None and by_place is not None:
        return inverse.shape, wide(data.dtype.to_real())
    return ((inverse if by_row is None else order).shape[0], *data.shape[1:]), data.dtype


def dtype_of_x(name: str, tensor: Tensor | None, x: Tensor) -> None:
    if tensor is not None and tensor.dtype != x.dtype:
        raise RuntimeError(f"switch_linear: {name} must have the dtype of x, {x.dtype}, got {tensor.dtype}")


def linear_operands(index: Tensor, x: Tensor, weight: Tensor, shape: Sequence[int], bias: Tensor | None) -> None:
    """`weight` holds the floats or the codes of a weight of that `shape`."""
    op = "switch_linear"
    check_index(op, index)
    if index.ndim > 2:
        raise RuntimeError(f"{op}: index must have shape [], [rows] or [rows, k], got {list(index.shape)}")
    if len(shape) != 3:
        raise RuntimeError(f"{op}: weight must have shape [branches, out, in], got {list(shape)}")
    if index.ndim == 2 and x.ndim == 3:
        has_shape(op, "x", x, (*index.shape, shape[2]), "rows and k of index, in of weight")
    elif index.ndim > 0:
        has_shape(op, "x", x, (index.shape[0], shape[2]), "rows of index, in of weight")
    else:
        has_shape(op, "x", x, (x.shape[0] if x.ndim > 0 else 1, shape[2]), "rows, in of weight")
    if bias is not None:
        has_shape(op, "bias", bias, shape[:2], "branches and out of weight")
    dtype_of_x("bias", bias, x)
    same_device(op, index, x=x, weight=weight, bias=bias)


def linear(operands: Operands) -> tuple[int, ...]:
    """Returns the shape of the result."""
    op, (index, x, weight, bias, gates) = "switch_linear", operands[:5]
    scale, scheme = operands.scale, operands[9:]
    shape = weight.shape if scale is None else quantized_checks.layout(op, weight, scale, *scheme)
    linear_operands(index, x, weight, shape, bias)
    if x.dtype not in FLOATS:
        raise RuntimeError(f"{op}: x must be float16, bfloat16, float32, float64 or complex, got {x.dtype}")
    if operands.scale is None and weight.dtype not in FLOATS:
        dtype_of_x("weight", weight, x)
    if index.ndim == 0 and gates is not None:
        raise RuntimeError(f"{op}: gates must be None with an index of shape [], got shape {list(gates.shape)}")
    gates_for(op, index, gates)
    if any(part is not None for part in operands.route):
        route_for(op, index, shape[0], operands.route)
    return (x.shape[0], *(index.shape[1:] if gates is None else ()), shape[1])


def linear_backward(grad: Tensor, operands: Operands) -> None:
    op = "switch_linear_backward"
    has_shape(op, "grad", grad, linear(operands), "that of the result")
    if grad.dtype != operands.x.dtype:
        raise RuntimeError(f"{op}: grad must have the dtype of x, {operands.x.dtype}, got {grad.dtype}")
    same_device(op, operands.index, grad=grad)
