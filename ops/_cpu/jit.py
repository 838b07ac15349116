"""Compiles each CPU kernel at its first call, once for each combination of argument types."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

from autotune import code_store

from .._core.startup import undisturbed
from .._core.steps import Run
from . import cache
from .compiler import entry, machine, source
from .compiler.functions import inline, outline, primitive
from .compiler.target import processor_has

__all__ = ["inline", "kernel", "outline", "primitive", "processor_has"]


class kernel(dict[Hashable, Callable[..., Any]]):
    """A function in the subset that Python calls, and that runs without the GIL. It returns a bool or nothing.

    It takes tensors, which it sees as pointers, ints, floats, bools, `None`, `Strategy`s and tuples of these. Unlike
    numpy views, pointers cost nothing to make and exist for every dtype. The caller answers for contiguity and sizes.
    `kernel[key](*args)`, with a `key` that tells the types of all arguments, goes straight to the compiled code.
    """

    def __init__(self, function: Any) -> None:
        source.remember(function)
        self.function = function
        code_store.before_watching.append(self.clear)

    def __call__(self, *args: Any) -> Any:
        """For arguments whose tuples hold only ints."""
        key: list[Any] = [len(arg) if type(arg) is tuple else getattr(arg, "dtype", type(arg)) for arg in args]
        return self[tuple(key)](*args)

    def launch(self, run: Run, key: Hashable, *args: Any) -> Any:
        """`self[key](*args)`, inside an `inlined` launcher. The code is looked up at each call, as it comes later."""
        return run(operator.call, run(self.__getitem__, key), *args)

    def __missing__(self, key: Hashable) -> Callable[..., Any]:
        def first_call(*args: Any) -> Any:
            with undisturbed():
                compiled = self.get(key)  # Another thread may have been first.
                if compiled is None:
                    compiled = machine.load(cache.object_code(self.function, entry.signature_of(args)))
                    self[key] = compiled
            return compiled(*args)

        return first_call
