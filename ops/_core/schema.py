"""An op's arguments by name, and the checks of their Python types that its schema implies."""

import collections
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._torch_private import dispatcher
from . import checks

Arguments = Any
"""A call's arguments: a named tuple that is made from its op's schema."""

FOR_BACKWARD = "for_backward"
"""Autograd sets an argument of this name. The op's results after the first are then what its backward needs."""


def _tensor(op: str, name: str, value: Any) -> Any:
    checks.tensor(op, name, value)
    return value


def _tensors(op: str, name: str, values: Any, may_be_none: bool = False) -> Any:
    if not isinstance(values, (tuple, list)):
        raise checks.wrong_type(op, name, values, "a tuple or list")
    for position, value in enumerate(values):
        if value is not None or not may_be_none:
            checks.tensor(op, f"{name}[{position}]", value)
    return values


def _instance_of(python_type: type, expected: str) -> Callable[[str, str, Any], Any]:
    def convert(op: str, name: str, value: Any) -> Any:
        if not isinstance(value, python_type):
            raise checks.wrong_type(op, name, value, expected)
        return value

    return convert


_CONVERTERS: dict[str, Callable[[str, str, Any], Any]] = {
    "Tensor": _tensor,
    "Tensor[]": _tensors,
    "Tensor?[]": lambda op, name, values: _tensors(op, name, values, may_be_none=True),
    "int": lambda op, name, value: operator.index(checks.integer(op, name, value)),
    "int[]": lambda op, name, values: [operator.index(value) for value in checks.integers(op, name, values)],
    "SymInt": checks.integer,
    "SymInt[]": checks.integers,
    "float": checks.real,
    "Scalar": checks.number,
    "bool": _instance_of(bool, "a bool"),
    "bool[]": lambda op, name, values: [_CONVERTERS["bool"](op, name, value) for value in values],
    "str": _instance_of(str, "a str"),
    "ScalarType": _instance_of(torch.dtype, "a torch.dtype"),
}


class Parameter(NamedTuple):
    name: str
    label: str  # What errors call it.
    type: str  # Without the `?` of an optional one.
    is_optional: bool


class Schema:
    """Parses `text`, the schema of `op`. Errors start with `function`, and call arguments by their `labels`.

    If the first argument is called `op`, errors start with that. A text without a name is that of a plain function.
    """

    def __init__(self, text: str, op: Any, function: str, labels: Mapping[str, str]) -> None:
        self.op = op
        self.name = re.split(r"[.(]", text)[0]
        self.function = function or self.name
        self.defaults = dispatcher.argument_defaults(op) if self.name else ()
        self.results = text.partition(" ->")[2].count("Tensor")
        self.parameters = []
        listed = re.sub(r"\(\w!?\)", "", text.partition(" ->")[0]).partition("(")[2]
        for declared, name in re.findall(r"(?:^|, )([\w?\[\]]+) (\w+)", listed):
            parameter = Parameter(name, labels.get(name, name), declared.removesuffix("?"), declared.endswith("?"))
            self.parameters.append(parameter)
        self.names = [parameter.name for parameter in self.parameters]
        arguments = collections.namedtuple("arguments", self.names, defaults=self.defaults)  # type: ignore[misc]
        self.arguments: Any = arguments
        self._conversions = tuple((_CONVERTERS[each.type], each.label, each.is_optional) for each in self.parameters)

    def converted(self, values: Sequence[Any]) -> list[Any]:
        """A user's arguments as the dispatcher takes them. Raises `TypeError` for those that cannot be."""
        function = values[0] if self.names[0] == "op" else self.function
        return [
            value if value is None and is_optional else convert(function, label, value)
            for (convert, label, is_optional), value in zip(self._conversions, values, strict=True)
        ]
