"""Symbolic numbers. Their helpers are documented, but live in `torch.fx.experimental`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

_Results = TypeVar("_Results")


def holds(condition: bool | torch.SymBool) -> bool:
    """Whether a condition on sizes is known to hold. One on sizes that depend on values is left to the real op."""
    if condition is True or condition is False:  # Not `type`: to Dynamo, a SymBool is a bool.
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def holds_for_all(condition: bool | torch.SymBool) -> bool:
    """As `holds`, but only if it does for every size that a trace serves. So asking never costs a recompilation."""
    if condition is True or condition is False:
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def unknown_size() -> int:
    """In a fake implementation, a size that depends on data.

    The public `new_dynamic_size` breaks the graph unless the user sets `fullgraph` or a flag of Dynamo's.
    """
    context = torch.library.get_ctx()
    if context._shape_env is None:
        return context.new_dynamic_size()  # type: ignore[return-value]  # Raises torch's usual error.
    size = context._shape_env.create_unbacked_symint()
    torch._check(size >= 0)
    return size


def with_hidden_sizes(call: Callable[[], _Results], inputs: Sequence[Any]) -> _Results:
    """`call()`, which stands for one op but makes other calls, or drops some results.

    A tracer would refuse a size from data that it cannot read off the results' shapes. It is told of no such size, and
    finds it when it traces the inner calls.
    """
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    shape_env = getattr(torch._guards.detect_fake_mode(tensors), "shape_env", None)
    if shape_env is None:
        return call()
    kept = set(shape_env.pending_fresh_unbacked_symbols)
    results = call()
    listed: Any = results if isinstance(results, tuple | list) else (results,)
    for result in listed:
        sizes = () if result is None else result.shape
        kept.update(size.node._expr for size in sizes if isinstance(size, torch.SymInt))
    pending = shape_env.pending_fresh_unbacked_symbols
    pending[:] = [symbol for symbol in pending if symbol in kept]
    return results


def is_constant(index: Any) -> bool:
    """Under Dynamo a SymInt passes for an int."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return isinstance(index, int) and has_static_value(index)


def specialize(number: Any) -> Any:
    """Torch's control flow takes no symbolic float or bool, so a branch is compiled for the value."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number) if isinstance(number, torch.SymFloat | torch.SymBool) else number


def assume_between(number: Any, low: int, high: int) -> None:
    torch._check(number >= low)
    torch._check(number <= high)
