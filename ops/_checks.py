"""Argument checks that every family makes."""

import operator
from collections.abc import Sequence
from typing import Any

import torch


def tensor(op: str, name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{op}: {name} must be a Tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise RuntimeError(
            f"{op}: {name} must be a dense tensor, got a {'nested' if value.is_nested else value.layout} one"
        )


def integer(op: str, name: str, value: Any) -> Any:
    """`value` as an int, or as it is if it is symbolic."""
    is_int = isinstance(value, (int, torch.SymInt))  # Asked first, as Dynamo 2.11 cannot trace hasattr of a SymInt.
    if isinstance(value, bool) or not (is_int or hasattr(value, "__index__")):
        raise TypeError(f"{op}: {name} must be an int, got {type(value).__name__}")
    return value if is_int else operator.index(value)


def dimension(op: str, name: str, value: Any, ndim: int) -> int:
    """`value` as a dimension in `[0, ndim)`."""
    if type(value) is not int:
        value = operator.index(integer(op, name, value))
    if not -ndim <= value < ndim:
        raise IndexError(f"{op}: {name} must lie in [{-ndim}, {ndim - 1}], got {value}")
    return value % ndim


def same_device(op: str, name: str, value: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    if value.device != other.device:
        raise RuntimeError(f"{op}: {name} must be on the device of {other_name}, {other.device}, got {value.device}")


def holds(condition: bool | torch.SymBool) -> bool:
    """Whether a condition on sizes is known to hold. One on sizes that depend on values is left to the real op."""
    if not torch.compiler.is_dynamo_compiling() and type(condition) is bool:  # To Dynamo, a SymBool is a bool.
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import, and loaded by now.

    return guard_or_false(condition)


def differ(shape: Sequence[int], other: Sequence[int]) -> bool:
    return len(shape) != len(other) or any(map(holds, map(operator.ne, shape, other)))
