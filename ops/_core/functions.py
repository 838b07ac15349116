"""Makes functions from source text, as `dataclasses` makes an `__init__`. A function's `__doc__` is its source."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .storage import is_backed

MISS = object()
"""What a function of plans gives for a call that it does not serve."""


def function_from(title: str, lines: Sequence[str], constants: dict[str, Any]) -> Any:
    """The function `call` that these lines define. Tracebacks name its `title`."""
    source = "\n".join(lines)
    namespace = dict(constants)
    exec(compile(source, f"<fanout::{title}>", "exec"), namespace)
    function = namespace.pop("call")
    function.__doc__ = source
    return function


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class Template(NamedTuple):
    """The code of plans that differ only in their constants, as those for other buckets do.

    Its lines check guards, look the constants up in `_table` by the values that were pinned, and run the steps. They
    `break` for a call that they do not serve.
    """

    lines: list[str]
    guard_constants: dict[str, Any]
    tensor_guards: dict[str, Callable[..., bool]]
    table: dict[tuple[Any, ...], tuple[Any, ...]]

    def covers(self, other: "Template", tensors: dict[str, list[Tensor]]) -> bool:
        """Whether it is the same as `other`, whose tensor guards were made from these tensors."""
        is_same_code = self.lines == other.lines and self.guard_constants == other.guard_constants
        return is_same_code and all(guard(*tensors[name]) for name, guard in self.tensor_guards.items())


def joined(title: str, parameters: Sequence[str], templates: Sequence[Template]) -> Callable[..., Any]:
    """One function that tries each template, so that a call pays no frame for those before its own."""
    constants: dict[str, Any] = {"_MISS": MISS, "_is_backed": is_backed, "_new": tuple.__new__}
    body = []
    for number, template in enumerate(templates):
        own = {"_table": template.table, **template.guard_constants, **template.tensor_guards}
        constants |= {f"{name}_{number}": value for name, value in own.items()}
        renamed = re.sub(rf"\b({'|'.join(own)})\b", rf"\1_{number}", "\n".join(template.lines))
        body += ["while True:", *indented(renamed.splitlines())]
    return function_from(title, [f"def call({', '.join(parameters)}):", *indented([*body, "return _MISS"])], constants)
