"""The checks that `switch_linear` and `switch_rows` have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.dtypes import FLOATS
from ..routing.route import LABELS, Route

NO_ROUTE = (None, None, None)


def same_device(op: str, index: Tensor, **others: Tensor | None) -> None:
    for name, tensor in others.items():
        if tensor is not None:
            checks.same_device(op, name, tensor, "index", index)


def has_shape(op: str, name: str, tensor: Tensor, expected: Sequence[int], meaning: str) -> None:
    if checks.differ(tensor.shape, expected):
        raise RuntimeError(f"{op}: {name} must have shape {list(expected)} ({meaning}), got {list(tensor.shape)}")


def gates_for(op: str, index: Tensor, gates: Tensor | None, may_be_complex: bool = False) -> None:
    if gates is None:
        return
    if (gates.dtype.to_real() if may_be_complex and gates.is_complex() else gates.dtype) not in FLOATS:
        raise RuntimeError(f"{op}: gates must be float16, bfloat16, float32 or float64, got {gates.dtype}")
    has_shape(op, "gates", gates, index.shape, "that of index")
    same_device(op, index, gates=gates)


def parts_of_route(op: str, route: Any) -> Route:
    """For an op's arguments, where an `order` of `None` would mean that there is no route."""
    if not isinstance(route, Route):
        raise checks.wrong_type(op, "route", route, "a Route")
    if route.order is None:
        raise checks.wrong_type(op, LABELS["order"], None, "a Tensor")
    return route


def route_for(op: str, index: Tensor, branches: int, route: Sequence[Tensor | None]) -> None:
    if all(part is None for part in route):
        return
    entries = (index.numel(), "an element for each of index")
    sizes = (entries, entries, (branches + 1, "one more than the branches"))
    for name, part, (size, meaning) in zip(LABELS.values(), route, sizes, strict=True):
        if part is None:
            raise checks.wrong_type(op, name, part, "a Tensor")
        checks.dtype(op, name, part, (torch.int64,))
        has_shape(op, name, part, (size,), meaning)
        checks.same_device(op, name, part, "index", index)


def read_offsets(op: str, offsets: Tensor, entries: int) -> list[int]:
    """Reads a route's offsets on the host."""
    bounds = offsets.tolist()
    if bounds[0] < 0 or bounds[-1] > entries or bounds != sorted(bounds):
        raise RuntimeError(f"{op}: the route's offsets must never decrease, and lie in [0, {entries}]")
    return bounds
