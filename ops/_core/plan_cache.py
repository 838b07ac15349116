"""Finds the plan of a call, and has one made if there is none.

The cache's key holds the settings, the values of the options, and which arguments are given. Under it are a few
templates, whose guards tell tensors and sizes apart.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from autotune import settings

from .._torch_private import dispatcher
from . import backends
from .codegen import PlanWriter
from .functions import MISS, Template, function_from, indented, joined
from .schema import Arguments, Parameter, Schema

MOST_PLANS = 512
_MOST_WITH_STATIC_SIZES = 8  # Templates under one key. Each costs the calls of later ones a look at their tensors.
_PER_FUNCTION = 12  # Templates. A new one has its function compiled again.

_VARIABLES = {f"_variable{number}": each.key for number, each in enumerate((backends.SETTING, *settings.VARIABLES))}
_SETTINGS = (
    *(f"{name} in _environment and _environment[{name}]" for name in _VARIABLES),
    "_epoch[0]",
    "tuple(_forced.values()) if _forced else None",
    "_threads()",
    "_is_deterministic()",
)
_DISPATCHER_STATE = ("_is_profiling()", "_forward_ad._current_level")
_CONSTANTS = _VARIABLES | {
    "_MISS": MISS,
    "_environment": settings.ENVIRONMENT,
    "_epoch": settings.epoch,
    "_forced": backends.forced,
    "_threads": torch.get_num_threads,
    "_is_deterministic": dispatcher.is_deterministic,
    "_is_profiling": dispatcher.is_profiling,
    "_forward_ad": dispatcher.forward_ad,
    "_is_dynamo_compiling": torch.compiler.is_dynamo_compiling,
    "_has_function_mode": dispatcher.has_function_mode,
    "_count_dispatch_modes": dispatcher.count_dispatch_modes,
}


def _key_parts(parameter: Parameter) -> list[str]:
    name = parameter.name
    if parameter.type == "Tensor":  # Its plan's guard checks its type.
        return [f"{name} is None"] * parameter.is_optional
    if parameter.type in ("int", "bool", "str", "ScalarType"):
        return [name]
    if parameter.type in ("int[]", "bool[]"):
        return [f"type({name})", f"None if {name} is None else tuple({name})"]
    return [f"type({name})"]


class PlanCache:
    """An op's plans. `call(*args)` runs the right one.

    Args:
        plan: Checks a call's stand-ins, and gives its results as steps. It also gets the real arguments.
        skips_dispatcher: Whether the plans also do the dispatcher's work for autograd and the profiler. Calls that need
            more of it then go to the op.
    """

    def __init__(self, schema: Schema, plan: Callable[[Arguments, Sequence[Any]], Any], skips_dispatcher: bool) -> None:
        self._schema = schema
        self._plan = plan
        self._skips_dispatcher = skips_dispatcher
        self._plans: dict[Hashable, tuple[Callable[..., Any], ...]] = {}
        self._templates: dict[Hashable, tuple[tuple[Template, ...], tuple[Callable[..., Any], ...]]] = {}
        self._count = 0
        self._dispatcher = schema.op
        self._names = ", ".join(schema.names)
        parts = [part for parameter in schema.parameters for part in _key_parts(parameter)]
        self._key_text = f"({', '.join([*parts, *_SETTINGS, *_DISPATCHER_STATE * skips_dispatcher])})"
        self._key = function_from(schema.name, [f"def call({self._names}): return {self._key_text}"], _CONSTANTS)
        self.call = self._entry(self._dispatch, self._miss)

    def _entry(self, dispatch: Callable[..., Any], miss: Callable[..., Any]) -> Callable[..., Any]:
        names = self._names
        traced = [
            "if _is_dynamo_compiling() or _has_function_mode() or _count_dispatch_modes():",
            f"    return _dispatch({names})",
        ]
        body = [
            *traced * self._skips_dispatcher,
            "try:",
            f"    _functions = _plans[{self._key_text}]",
            "except (KeyError, TypeError):",
            "    _functions = ()",
            "for _function in _functions:",
            f"    _results = _function({names})",
            "    if _results is not _MISS:",
            "        return _results",
            f"return _miss({names})",
        ]
        constants = _CONSTANTS | {"_plans": self._plans, "_miss": miss, "_dispatch": dispatch}
        entry = function_from(self._schema.name, [f"def call({names}):", *indented(body)], constants)
        entry.__defaults__ = self._schema.defaults
        dispatcher.hide_from_dynamo(entry)
        return entry

    def in_front_of(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """What the op itself calls in place of `original`, the dispatcher. Tracers' proxies pass as they are."""
        self._dispatcher = original

        def miss(*values: Any) -> Any:
            return self._miss(*values) if dispatcher.is_idle(_flattened(values)) else original(*values)

        return self._entry(original, miss)

    def _dispatch(self, *values: Any) -> Any:
        return self._schema.op(*self._schema.converted(values))

    def _miss(self, *given: Any) -> Any:
        filled = given if self._skips_dispatcher else dispatcher.with_empty_lists(self._schema.op, given)
        values = self._schema.converted(filled)
        if self._skips_dispatcher and not dispatcher.is_idle(_flattened(values)):
            return self._dispatcher(*values)
        if not all(map(_is_unconverted, given, values)):
            return self.call(*values)
        results = self._new_plan(given)(*given)
        return self.call(*given) if results is MISS else results

    def _new_plan(self, values: Sequence[Any]) -> Callable[..., Any]:
        key = self._key(*values)
        writer = PlanWriter(self._schema, values)
        writer.write_steps(self._plan(writer.args, values))
        if key != self._key(*values):  # Another thread has changed a setting meanwhile.
            function = self._joined([writer.template(has_static_sizes=True)[0]])
        else:
            function = self._keep(key, writer)
        writer.release()
        return function

    def _keep(self, key: Hashable, writer: PlanWriter) -> Callable[..., Any]:
        """Threads may lose each other's plans here, which are then made again."""
        if self._count >= MOST_PLANS:
            self._plans.clear()
            self._templates.clear()
            self._count = 0
        self._count += 1
        templates, functions = self._templates.get(key, ((), ()))
        for has_static_sizes in (True, False) if len(templates) >= _MOST_WITH_STATIC_SIZES else (True,):
            template, tensors = writer.template(has_static_sizes)
            for position, known in enumerate(templates):
                if known.covers(template, tensors):
                    known.table.update(template.table)
                    self._plans[key] = functions
                    return functions[position // _PER_FUNCTION]
        full = len(templates) // _PER_FUNCTION
        templates = (*templates, template)
        functions = (*functions[:full], self._joined(templates[full * _PER_FUNCTION :]))
        self._templates[key] = templates, functions
        self._plans[key] = functions
        return functions[-1]

    def _joined(self, templates: Sequence[Template]) -> Callable[..., Any]:
        return joined(f"{self._schema.name} plan", self._schema.names, templates)


def _flattened(values: Sequence[Any]) -> list[Any]:
    return [entry for value in values for entry in (value if isinstance(value, tuple | list) else (value,))]


def _is_unconverted(given: Any, converted: Any) -> bool:
    if isinstance(given, tuple | list):
        return all(map(_is_unconverted, given, converted))
    return type(given) is type(converted)
