"""Finds the plan of a call, and has one made if there is none.

The cache's key holds the settings, the arguments' Python types, and the values of the options. It also holds each
tensor's `size_bucket`, only so that a key has few plans. Each plan's own guards decide whether it serves the call, and
the one that served last is asked first.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from autotune import settings

from .._torch_private import dispatcher
from . import backends
from .codegen import MISS, function_from, indented
from .schema import Parameter, Schema

MOST_PLANS = 512

_VARIABLES = {f"_variable{number}": each.key for number, each in enumerate((backends.SETTING, *settings.VARIABLES))}
_SETTINGS = (
    *(f"_read({name})" for name in _VARIABLES),
    "_epoch[0]",
    "tuple(_forced.values()) if _forced else None",
    "_threads()",
    "_is_deterministic()",
)
_DISPATCHER_STATE = ("_is_grad_enabled()", "_is_profiling()", "_forward_ad._current_level")
_CONSTANTS = _VARIABLES | {
    "_MISS": MISS,
    "_bits": int.bit_length,  # It refuses a symbolic size, where the method would specialise that.
    "_read": settings.read_raw,
    "_epoch": settings.epoch,
    "_forced": backends.forced,
    "_threads": torch.get_num_threads,
    "_is_deterministic": dispatcher.is_deterministic,
    "_is_grad_enabled": torch.is_grad_enabled,
    "_is_profiling": dispatcher.is_profiling,
    "_forward_ad": dispatcher.forward_ad,
    "_is_dynamo_compiling": torch.compiler.is_dynamo_compiling,
    "_has_function_mode": dispatcher.has_function_mode,
}


def _key_parts(parameter: Parameter) -> list[str]:
    name = parameter.name
    if parameter.type == "Tensor":  # Its plan's guard checks its type.
        return [f"None if {name} is None else _bits({name}.numel() - 1)"]
    if parameter.type in ("int", "bool"):  # As 0, 0.0 and False are equal.
        return [f"type({name})", name]
    if parameter.type in ("str", "ScalarType"):
        return [name]
    if parameter.type == "SymInt":
        return [f"_bits({name} - 1) if type({name}) is int else type({name})"]
    return [f"type({name})"]


class PlanCache:
    """An op's plans. `call(*args)` runs the right one.

    Args:
        make: Checks a call's converted arguments, and gives a plan that serves it.
        skips_dispatcher: Whether the plans also do the dispatcher's work for autograd and the profiler. Calls that need
            more of it then go to the op.
    """

    def __init__(self, schema: Schema, make: Callable[[Sequence[Any]], Any], skips_dispatcher: bool) -> None:
        self._schema = schema
        self._make = make
        self._skips_dispatcher = skips_dispatcher
        self._plans: dict[Hashable, tuple[Callable[..., Any], ...]] = {}
        self._count = 0
        parts = [part for parameter in schema.parameters for part in _key_parts(parameter)]
        key = f"({', '.join([*parts, *_SETTINGS, *_DISPATCHER_STATE * skips_dispatcher])})"
        names = ", ".join(schema.names)
        traced = ["if _is_dynamo_compiling() or _has_function_mode():", f"    return _dispatch({names})"]
        body = [
            *traced * skips_dispatcher,
            "try:",
            f"    _key = {key}",
            "    _candidates = _plans[_key]",
            "except (KeyError, AttributeError, TypeError):",
            "    _candidates = ()",
            "for _plan in _candidates:",
            f"    _results = _plan({names})",
            "    if _results is not _MISS:",
            "        if _plan is not _candidates[0]:",
            "            _prefer(_key, _plan)",
            "        return _results",
            f"return _miss({names})",
        ]
        constants = _CONSTANTS | {"_plans": self._plans, "_miss": self._miss, "_dispatch": self._dispatch}
        constants["_prefer"] = self._prefer
        self.call = function_from(schema.name, [f"def call({names}):", *indented(body)], constants)
        self.call.__defaults__ = schema.defaults
        self._key = function_from(schema.name, [f"def call({names}):", f"    return {key}"], constants)
        dispatcher.hide_from_dynamo(self.call)

    def _dispatch(self, *values: Any) -> Any:
        return self._schema.op(*self._schema.converted(values))

    def _prefer(self, key: Hashable, plan: Callable[..., Any]) -> None:
        plans = self._plans.get(key, ())  # Another thread may have changed them.
        if plan in plans:
            position = plans.index(plan)
            self._plans[key] = (plan, *plans[:position], *plans[position + 1 :])

    def _miss(self, *given: Any) -> Any:
        values = self._schema.converted(given if self._skips_dispatcher else self._with_empty_lists(given))
        if self._skips_dispatcher and not dispatcher.is_idle(_flattened(values)):
            return self._schema.op(*values)
        if not all(map(_is_unconverted, given, values)):
            return self.call(*values)
        key = self._key(*given)
        plan = self._make(given)
        if key == self._key(*given):  # Or else another thread has changed a setting meanwhile.
            if self._count >= MOST_PLANS:
                self._plans.clear()
                self._count = 0
            self._plans[key] = (plan, *self._plans.get(key, ()))
            self._count += 1
        results = plan(*given)
        return self.call(*given) if results is MISS else results

    def _with_empty_lists(self, values: Sequence[Any]) -> list[Any]:
        """AOTInductor passes `None` for an empty list."""
        return [
            [] if value is None and parameter.type.endswith("[]") and not parameter.is_optional else value
            for parameter, value in zip(self._schema.parameters, values, strict=True)
        ]


def _flattened(values: Sequence[Any]) -> list[Any]:
    return [entry for value in values for entry in (value if isinstance(value, tuple | list) else (value,))]


def _is_unconverted(given: Any, converted: Any) -> bool:
    if isinstance(given, tuple | list):
        return all(map(_is_unconverted, given, converted))
    return type(given) is type(converted)
