"""Symbolic numbers. Their helpers are documented, but live in `torch.fx.experimental`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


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


def with_dropped_results(call: Callable[[], torch.Tensor], inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """`call()`, which drops some results of an op. A tracer would refuse a size from data that only those have."""
    shape_env = getattr(torch._guards.detect_fake_mode(inputs), "shape_env", None)
    if shape_env is None:
        return call()
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    earlier = set(shape_env.pending_fresh_unbacked_symbols)
    result = call()
    kept = earlier.union(free_unbacked_symbols(result))
    pending = shape_env.pending_fresh_unbacked_symbols
    pending[:] = [symbol for symbol in pending if symbol in kept]
    return result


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
