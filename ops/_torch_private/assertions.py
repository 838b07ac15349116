"""Keeps what a branch asserts about sizes read from data inside that branch.

A tracer checks such an assertion as soon as the size is known, which is before any branch is chosen, and then compiles
all that follows as if it held. So a branch that asserts gets symbols of its own, with the same values.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


@contextlib.contextmanager
def withheld(shape_env: Any) -> Iterator[set[Any]]:
    """Drops each assertion on sizes that were read from data before the block. Gives the symbols of those sizes."""
    symbols: set[Any] = set()
    if shape_env is None:
        yield symbols
        return
    known = set(shape_env.var_to_range)
    record = shape_env.guard_or_defer_runtime_assert

    def record_own(condition: Any, *args: Any, **kwargs: Any) -> Any:
        read = set(filter(shape_env.is_unbacked_symint, condition.free_symbols))
        if read and read <= known and shape_env._maybe_evaluate_static(condition) is None:
            symbols.update(read)
            return True
        return record(condition, *args, **kwargs)

    outer = vars(shape_env).get("guard_or_defer_runtime_assert")
    shape_env.guard_or_defer_runtime_assert = record_own
    try:
        yield symbols
    finally:
        del shape_env.guard_or_defer_runtime_assert
        if outer is not None:
            shape_env.guard_or_defer_runtime_assert = outer


def shape_env_of(tensor: Tensor) -> Any:
    return getattr(torch._guards.detect_fake_mode([tensor]), "shape_env", None)


def with_own_sizes(branch: Callable[..., Sequence[Any]], symbols: set[Any], inputs: Sequence[Any]) -> list[Any]:
    """`branch(*inputs)`, where each size that depends on `symbols` goes by a new symbol until the branch returns."""
    pairs: dict[Any, tuple[Any, Any]] = {}

    def inside(size: Any) -> Any:
        if not (isinstance(size, torch.SymInt) and size.node.expr.free_symbols & symbols):
            return size
        if size.node.expr not in pairs:
            pairs[size.node.expr] = size, torch.full((), size, dtype=torch.int64, device="cpu").item()
        return pairs[size.node.expr][1]

    def outside(size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        return next((outer for outer, own in pairs.values() if own.node.expr == size.node.expr), size)

    return [_renamed(result, outside) for result in branch(*(_renamed(value, inside) for value in inputs))]


def _renamed(value: Any, rename: Callable[[Any], Any]) -> Any:
    if not isinstance(value, Tensor):
        return rename(value)
    for dim, size in enumerate(value.shape):
        name = rename(size)
        if name is not size:
            torch._check(name >= 0)
            value = value.index_select(dim, torch.arange(name, device=value.device))
    return value
