"""Under `torch.jit.trace`, a public call is recorded whole, as one op that makes the call again.

That tracer turns sizes into tensors while it runs, and into constants wherever an op takes an int, so the steps inside
a call would hold for one size only.
"""

import functools
import inspect
import json
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._torch_private.dispatcher import is_jit_tracing, jit_trace_paused
from .._torch_private.tensors import pytree
from .functions import function_from
from .op import LIBRARY

_Function = TypeVar("_Function", bound=Callable[..., Any])
TRACED: dict[str, Callable[..., Any]] = {}
AS_RELEASED: dict[str, Callable[..., Any]] = {}  # Forms of those whose results an older trace has in another layout.


def traced_whole(function: _Function) -> _Function:
    """For a function that makes a whole public call, and takes no callable. Saved traces hold its name."""
    TRACED[function.__qualname__] = function
    # A wrapper of `*args` and `**kwargs` would take half a microsecond. This one has the function's own parameters,
    # and passes them all by position to a copy that takes them so.
    code = function.__code__
    count = code.co_argcount + code.co_kwonlyargcount
    positional = list(code.co_varnames[: code.co_argcount])
    keywords = code.co_varnames[code.co_argcount : count]
    rest = [f"*{code.co_varnames[count]}"] if code.co_flags & inspect.CO_VARARGS else []
    body = types.FunctionType(
        code.replace(co_argcount=count, co_kwonlyargcount=0), function.__globals__, closure=function.__closure__
    )
    by_name = ", ".join(f"{name}={name}" for name in keywords)
    lines = [
        f"def call({', '.join([*positional, *(rest or ['*'] * bool(keywords)), *keywords])}):",
        "    if _is_jit_tracing():",
        f"        return _record(_function, [{', '.join(positional + rest)}], dict({by_name}))",
        f"    return _body({', '.join([*positional, *keywords, *rest])})",
    ]
    constants = {"_is_jit_tracing": is_jit_tracing, "_record": _record, "_function": function, "_body": body}
    call = function_from(function.__name__, lines, constants)
    call.__defaults__ = function.__defaults__
    call.__kwdefaults__ = function.__kwdefaults__
    return cast(_Function, functools.wraps(function)(call))


def _record(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    call: Any = inspect.signature(function).bind(*args, **kwargs)
    tensors: list[Tensor] = []
    rehearsal = inspect.BoundArguments(call.signature, call.arguments | {"out": None})  # It must write nothing.
    with jit_trace_paused():
        structure = pytree.tree_structure(function(*rehearsal.args, **rehearsal.kwargs))
        encode = functools.partial(_encode, tensors)
        # JSON would write a named tuple as a list.
        args = [encode(value) if hasattr(value, "_fields") else value for value in args]
        kwargs = {name: encode(value) if hasattr(value, "_fields") else value for name, value in kwargs.items()}
        text = json.dumps([function.__qualname__, args, kwargs, pytree.treespec_dumps(structure)], default=encode)
    return pytree.tree_unflatten(torch.ops.fanout.traced_call(text, tensors), structure)


def _encode(tensors: list[Tensor], value: Any) -> Any:
    """The arguments that JSON has no form for."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return {"tensor": len(tensors) - 1}
    if isinstance(value, torch.dtype):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, complex):
        return {"complex": (value.real, value.imag)}
    if pytree.tree_is_leaf(value):  # The checks have let it through, so it is another library's number.
        return value.__index__() if hasattr(value, "__index__") else float(value)
    leaves, structure = pytree.tree_flatten(value)
    return {"leaves": leaves, "structure": pytree.treespec_dumps(structure)}


def _decode(tensors: Sequence[Tensor], fields: dict[str, Any]) -> Any:
    match fields:
        case {"tensor": position}:
            return tensors[position]
        case {"torch": name}:
            return getattr(torch, name)
        case {"complex": parts}:
            return complex(*parts)
        case {"leaves": leaves, "structure": structure}:
            return pytree.tree_unflatten(leaves, pytree.treespec_loads(structure))
    return fields


def _replay(text: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    name, args, kwargs, traced = json.loads(text, object_hook=functools.partial(_decode, tensors))
    expected = pytree.treespec_loads(traced)
    leaves, structure = pytree.tree_flatten(TRACED[name](*args, **kwargs))
    if structure != expected and name in AS_RELEASED:
        leaves, structure = pytree.tree_flatten(AS_RELEASED[name](*args, **kwargs))
    if structure != expected:
        raise RuntimeError(
            f"{name}: a torch.jit.trace holds for one layout of a QTensor, but these sizes give other blocks or "
            "another filling of each row's last byte; trace again, or use torch.export"
        )
    return leaves


# "Conservative", as a call may write into `out=` or return a view.
LIBRARY.define("traced_call(str call, Tensor[] tensors) -> Tensor[]", alias_analysis="CONSERVATIVE")
LIBRARY.impl("traced_call", _replay, "CompositeImplicitAutograd")


def refuse(op: str, reason: str) -> None:
    if is_jit_tracing():
        raise RuntimeError(f"{op}: torch.jit.trace would keep {reason} for all inputs; use torch.export")
