"""Argument checks that every family makes."""

import numbers
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from autotune import gpus

from .._torch_private.dispatcher import has_own_memory
from .._torch_private.symbolic import holds
from .._torch_private.tensors import assert_on_device, is_traced_with_values
from . import storage

Branches = Sequence[Callable[..., Any]] | torch.nn.ModuleList

INT64_END = 1 << 63


def wrong_type(op: str, name: str, value: Any, expected: str) -> TypeError:
    return TypeError(f"{op}: {name} must be {expected}, got {type(value).__name__}")


def tensor(op: str, name: str, value: Any, dtypes: Collection[torch.dtype] | None = None) -> None:
    """That it is a dense tensor whose elements are all in memory."""
    if not isinstance(value, torch.Tensor):
        raise wrong_type(op, name, value, "a Tensor")
    if value.layout != torch.strided or value.is_nested:
        layout = "nested" if value.is_nested else value.layout
        raise RuntimeError(f"{op}: {name} must be a dense tensor, got a {layout} one")
    if value.is_quantized:
        raise RuntimeError(f"{op}: {name} must be a plain tensor, got one of {value.dtype}; dequantize it first")
    if not torch.compiler.is_compiling() and has_own_memory(value):
        storage.check(op, name, value)
    if dtypes is not None:
        dtype(op, name, value, dtypes)


def dtype(op: str, name: str, value: torch.Tensor, allowed: Collection[torch.dtype], purpose: str = "") -> None:
    if value.dtype not in allowed:
        expected = f"{purpose and f'for {purpose}, '}expected {' or '.join(map(str, allowed))}"
        raise RuntimeError(f"{op}: {name} has dtype {value.dtype}, {expected}")


def flag(op: str, name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise wrong_type(op, name, value, "a bool")


def one_of(op: str, name: str, value: Any, known: Collection[str]) -> None:
    if not isinstance(value, str):
        raise wrong_type(op, name, value, "a str")
    if value not in known:
        raise RuntimeError(f"{op}: unknown {name} {value!r}; expected one of {', '.join(known)}")


def integer(op: str, name: str, value: Any) -> Any:
    """`value` as an int, or as it is if it is symbolic."""
    if type(value) is not int:
        if isinstance(value, torch.SymInt):  # Asked first, as Dynamo 2.11 cannot trace hasattr of one.
            return value
        is_unfit = isinstance(value, torch.Tensor) and (value.is_floating_point() or value.numel() != 1)
        if isinstance(value, bool) or is_unfit or not hasattr(value, "__index__"):
            raise wrong_type(op, name, value, "an int")
        value = operator.index(value)
    if not torch.compiler.is_compiling() and not -INT64_END < value < INT64_END:
        raise RuntimeError(f"{op}: {name} is {value}, expected an int64")
    return value


def integers(op: str, name: str, values: Any) -> tuple[int, ...]:
    if not isinstance(values, (tuple, list)):
        raise wrong_type(op, name, values, "a tuple or list of ints")
    return tuple([integer(op, f"each entry of {name}", value) for value in values])


def number(op: str, name: str, value: Any) -> Any:
    """`value` as a Python number, or as it is if it is symbolic."""
    if isinstance(value, int) and not torch.compiler.is_compiling() and not -INT64_END <= value < INT64_END:
        raise RuntimeError(f"{op}: {name} must fit 64 bits, got {value}")
    if type(value) in (bool, int, float, complex) or isinstance(value, (torch.SymInt, torch.SymFloat)):
        return value
    is_scalar_tensor = isinstance(value, torch.Tensor) and value.ndim == 0 and not value.requires_grad
    if not (is_scalar_tensor or isinstance(value, numbers.Number)):
        raise wrong_type(op, name, value, "a number")
    if hasattr(value, "item"):
        return value.item()
    return int(value) if isinstance(value, int) else complex(value) if isinstance(value, complex) else float(value)


def real(op: str, name: str, value: Any) -> Any:
    """`value` as a float, or as it is if it is symbolic."""
    if type(value) is float or isinstance(value, torch.SymFloat):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(op, name, value, "a float")
    return float(value)


def dimension(op: str, name: str, value: Any, ndim: int) -> int:
    """`value` as a dimension in `[0, ndim)`. A trace holds for one dimension."""
    value = operator.index(value if type(value) is int else integer(op, name, value))
    if not -ndim <= value < ndim:
        expected = f"expected {-ndim} to {ndim - 1}" if ndim else "but the tensor has no dimensions"
        raise IndexError(f"{op}: {name} is {value}, {expected}")
    return value % ndim


def same_device(op: str, name: str, value: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    if not (value.is_cpu and other.is_cpu) and value.device != other.device:  # `device` makes a new object.
        raise RuntimeError(f"{op}: {name} is on {value.device}, expected the device of {other_name}, {other.device}")


def differ(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Whether two shapes are known to differ."""
    return len(shape) != len(other) or any(holds(size != other[dim]) for dim, size in enumerate(shape))


def may_size_by_values(op: str, value: torch.Tensor, size: str) -> None:
    if is_traced_with_values(value):
        raise RuntimeError(
            f'{op}: make_fx with tracing_mode="real" would keep {size} for all inputs; use tracing_mode="symbolic"'
        )


def passes(condition: torch.Tensor, message: str) -> bool:
    """Reads the outcome of a check of values. A CUDA graph cannot wait for that, so there the device asserts it."""
    if gpus.is_capturing(condition):
        assert_on_device(condition, message)
        return True
    return bool(condition)
