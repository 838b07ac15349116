"""The three kinds of function that a kernel can call."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from . import source, trees
from .builder import builder
from .control import Definition
from .expressions import CALLABLE
from .statements import trace


def primitive(function: Callable[..., Any]) -> Callable[..., Any]:
    """Plain Python that runs during a trace. It gets constants and `Value`s, and emits instructions."""

    def noted(*args: Any) -> Any:
        builder.modules.add(function.__module__)
        return function(*args)

    CALLABLE[function] = noted
    return function


class _Inline:
    def __init__(self, function: FunctionType) -> None:
        source.remember(function)
        self.function = function
        CALLABLE[self] = self

    def __call__(self, *args: Any) -> Any:
        return trace(self.function, args)


class _Outline(_Inline):
    def __call__(self, *args: Any) -> Any:
        args = trees.held(args)
        values = trees.values_in(args)
        key = (self, repr(args))
        if key not in builder.outlined:
            builder.outlined[key] = Definition(
                "outlined",
                [value.type for value in values],
                lambda *parameters: trace(self.function, trees.with_values(args, parameters)),
            )
        return builder.outlined[key](*values)


def inline(function: Any) -> Any:
    """A function in the subset that only kernels call. It is traced at each call, so constants stay constant."""
    return _Inline(function)


def outline(function: Any) -> Any:
    """As `inline`, for a large function, which is compiled once for each set of argument types.

    Numbers that are passed to it are no longer constant, and it cannot `allocate`.
    """
    return _Outline(function)
