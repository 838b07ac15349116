"""Shows `torch.jit.script` other code than Python runs. It relies on where that compiler looks for a function."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def script_form_of(function: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Decorates the function that TorchScript compiles wherever it meets `function`."""

    def register(scriptable: _Function) -> _Function:
        function.__prepare_scriptable__ = lambda: scriptable  # type: ignore[attr-defined]
        return scriptable

    return register


def scripted_as(original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """A method that runs `replacement`, and that TorchScript takes for `original`.

    It reads a method's source through `__wrapped__`, but looks the names up in the method's own globals. A module's
    `__prepare_scriptable__` would not do: torch puts what that returns into the user's model for good.
    """

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(self, *args, **kwargs)

    code = call.__code__.replace(co_name=original.__name__)  # Dynamo counts recompilations by code object.
    return functools.wraps(original)(types.FunctionType(code, original.__globals__, closure=call.__closure__))
