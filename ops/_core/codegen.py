"""Writes a plan as one flat Python function, as `dataclasses` writes an `__init__`: its guards, and then its steps.

The function takes the op's arguments, and gives `MISS` for a call that it does not serve. Its `__doc__` is its source.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._torch_private import dispatcher
from .schema import Arguments, Parameter, Schema
from .steps import Step
from .storage import is_backed
from .symbols import StandIn, Symbol, Trace, unpacked

MISS = object()


def function_from(title: str, lines: Sequence[str], constants: dict[str, Any]) -> Callable[..., Any]:
    """The function `call` that these lines define. Tracebacks name its `title`."""
    source = "\n".join(lines)
    namespace = dict(constants)
    exec(compile(source, f"<fanout::{title}>", "exec"), namespace)
    function = namespace.pop("call")
    function.__doc__ = source
    return function


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class PlanWriter:
    """Has stand-ins for a call's arguments in `args`, and writes the plan for all calls that answer as they did."""

    def __init__(self, schema: Schema, values: Sequence[Any]) -> None:
        self._schema = schema
        self._trace = Trace()
        self._tensors: list[StandIn] = []
        self._done: dict[Step, str] = {}
        self._body: list[str] = []
        self.args: Arguments = schema.arguments(*map(self._stand_in, schema.parameters, values))

    def _stand_in(self, parameter: Parameter, value: Any) -> Any:
        """The cache's key holds each argument's Python type, and the values of those that are left as they are."""
        name = parameter.name
        if value is None:
            return None
        if parameter.type == "Tensor":
            return self._tensor(name, value)
        if parameter.type.endswith("[]"):
            return self._entries(parameter, value)
        if parameter.type not in ("SymInt", "float", "Scalar"):
            return value
        symbol = Symbol(self._trace, value, lambda: name)
        if type(value) is int:
            self._trace.require(f"{-(2**63)} {'<=' if value == -(2**63) else '<'} {name} < {2**63}")
        return symbol if type(value) in (int, float) else symbol.pin()

    def _tensor(self, name: str, tensor: Tensor) -> StandIn:
        stand_in = StandIn(self._trace, name, tensor)
        self._trace.require(f"{self._trace.constant(dispatcher.guard(tensor, stand_in.has_unit_stride))}({name})")
        self._tensors.append(stand_in)
        return stand_in

    def _entries(self, parameter: Parameter, values: Sequence[Any]) -> tuple[Any, ...]:
        trace = self._trace
        trace.require(f"len({parameter.name}) == {len(values)}")
        entries: list[Any] = []
        for symbol in unpacked(trace, parameter.name, f"{parameter.name}__", values):
            trace.require(f"type({symbol.name}) is {trace.constant(type(symbol.value))}")
            value = symbol.value
            if parameter.type == "SymInt[]":
                trace.require(f"{-(2**63)} < {symbol.name} < {2**63}")
                entries.append(symbol)
            elif parameter.type in ("int[]", "bool[]"):
                entries.append(symbol.pin())
            else:
                entries.append(None if value is None else self._tensor(symbol.name, value))
        return tuple(entries)

    def _require_storage(self, tensor: StandIn) -> None:
        """Kernels take raw pointers. The sum is that of `storage.needed_bytes`, which also knows empty tensors."""
        if not dispatcher.has_own_memory(tensor.tensor):
            return
        name = tensor.name
        if tensor.has_unit_stride:
            needed = f"({name}.storage_offset() + {self._text(tensor.numel())}) * {tensor.itemsize}"
        elif tensor.is_contiguous():
            needed = f"{name}.storage_offset() * {tensor.itemsize} + {name}.nbytes"
        else:
            sizes = zip(tensor.shape, tensor.stride(), strict=True)
            last = " + ".join(f"({self._text(size)} - 1) * {self._text(stride)}" for size, stride in sizes)
            needed = f"({name}.storage_offset() + {last} + 1) * {tensor.itemsize}"
        self._trace.require(f"{name}.untyped_storage().nbytes() >= {needed} or _is_backed({name})")

    def _text(self, value: Any) -> str:
        """An expression for a step's argument."""
        if isinstance(value, Symbol):
            return self._trace.constant(value.value) if value.is_pinned else value.name
        if isinstance(value, StandIn):
            return value.name
        if isinstance(value, Step):
            return self._done.get(value) or self._write(value)
        if type(value) is list:
            return f"[{', '.join(map(self._text, value))}]"
        if not (isinstance(value, tuple) and _varies(value)):
            return self._trace.constant(value)
        entries = f"({', '.join(map(self._text, value))},)"
        return entries if type(value) is tuple else f"_new({self._trace.constant(type(value))}, {entries})"

    def _write(self, step: Step) -> str:
        texts = [*map(self._text, step.args), *(f"{name}={self._text(each)}" for name, each in step.keywords.items())]
        if step.function is None:
            name = texts[-1]
        elif step.function is operator.getitem and type(step.args[1]) is int:
            name = f"{texts[0]}[{texts[1]}]"
        else:
            name = f"_r{len(self._body)}"
            self._body.append(f"{name} = {self._trace.constant(step.function)}({', '.join(texts)})")
        self._done[step] = name
        return name

    def function(
        self, results: Any, contexts: Sequence[Callable[[], Any]], apply: Callable[..., Any] | None
    ) -> Callable[..., Any]:
        """The plan that gives `results`. Its steps run inside the `contexts`, and through `apply(*args, run)`."""
        trace = self._trace
        names = ", ".join(self._schema.names)
        for tensor in self._tensors:
            self._require_storage(tensor)
        result = self._text(results)
        body = [*self._body, f"return {result}"]
        for context in contexts:
            body = [f"with {trace.constant(context)}():", *indented(body)]
        if apply is not None:
            body = ["def _run():", *indented(body), f"return {trace.constant(apply)}({names}, _run)"]
        trace.is_open = False
        for tensor in self._tensors:
            tensor.tensor = None
        constants = trace.constants | {"_MISS": MISS, "_is_backed": is_backed, "_new": tuple.__new__}
        lines = [f"def call({names}):", *indented([*trace.lines, *body])]
        return function_from(f"{self._schema.name} plan", lines, constants)


def _varies(value: Any) -> bool:
    return any(map(_varies, value)) if isinstance(value, tuple) else isinstance(value, Symbol | StandIn | Step | list)
