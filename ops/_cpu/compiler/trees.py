"""Nested tuples, which exist only while a kernel is traced. Their leaves are `Value`s and constants."""

from collections.abc import Callable, Iterable
from typing import Any

from .values import Value, convert, type_of


def each(function: Callable[..., Any], *trees: Any) -> Any:
    """`function` on the leaves of trees of one shape."""
    first = trees[0]
    if not isinstance(first, tuple):
        if any(isinstance(tree, tuple) for tree in trees[1:]):
            raise TypeError("a tuple does not go with a single value")
        return function(*trees)
    if not all(isinstance(tree, tuple) and len(tree) == len(first) for tree in trees[1:]):
        raise TypeError("the tuples differ in length")
    tuple_type = type(first) if all(type(tree) is type(first) for tree in trees[1:]) else tuple
    return tuple.__new__(tuple_type, [each(function, *items) for items in zip(*trees, strict=True)])


def leaves(tree: Any) -> list[Any]:
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, tuple) else [tree]


def values_in(tree: Any) -> list[Value]:
    return [leaf for leaf in leaves(tree) if type(leaf) is Value]


def with_values(tree: Any, values: Iterable[Value]) -> Any:
    """`tree`, with `values` in place of its own."""
    remaining = iter(values)
    return each(lambda leaf: next(remaining) if type(leaf) is Value else leaf, tree)


def held(tree: Any) -> Any:
    """With each constant number as a `Value`."""
    return each(lambda leaf: convert(leaf, type_of(leaf)) if type_of(leaf) else leaf, tree)


def types_of(tree: Any) -> Any:
    """With each number, vector and pointer replaced by its type. Other constants stay."""
    return each(lambda leaf: type_of(leaf) or leaf, tree)
