"""What the ops' `vmap` rules share. A rule is `rule(info, dims, args)`, where `dims` has the fields of `args`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .dtypes import joined
from .schema import Arguments


def in_front(info: Any, dim: int | None, tensor: Any) -> Any:
    """With the mapped dimension first, also if it is not mapped. `None` stays."""
    if tensor is None:
        return None
    return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def mapped_along(results: Any, dim: int = 0) -> tuple[Any, Any]:
    """What a rule returns for results that all have the mapped dimension at `dim`."""
    if isinstance(results, Tensor):
        return results, dim
    return results, type(results)(None if result is None else dim for result in results)


def by_loop(op: Callable[..., Any], info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    """The rule that is right for any op: one call for each batch element."""

    def element(value: Any, dim: Any, index: int) -> Any:
        if isinstance(value, list) and isinstance(dim, list):
            return [element(entry, own, index) for entry, own in zip(value, dim, strict=True)]
        if not isinstance(dim, int):
            return value
        if info.batch_size == 0:  # One call on zeros still tells the results' shapes.
            return value.new_zeros(value.shape[:dim] + value.shape[dim + 1 :])
        return value.select(dim, index)

    def stack(column: Sequence[Any]) -> Tensor | None:
        return None if column[0] is None else joined([result.unsqueeze(0) for result in column])[: info.batch_size]

    results = [
        op(*(element(value, dim, index) for value, dim in zip(args, dims, strict=True)))
        for index in range(max(info.batch_size, 1))
    ]
    if isinstance(results[0], Tensor):
        return mapped_along(stack(results))
    return mapped_along(type(results[0])(map(stack, zip(*results, strict=True))))
