"""Makes the signatures of `api.md` from the code. It needs the extras `pyg`, `transformers` and `peft`."""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

PAGE = Path(__file__).with_name("api.md")
MODULES = ("ops", "ops.compat", "ops.adapters.pyg", "ops.adapters.transformers", "ops.adapters.peft")
_MADE = re.compile(r"(?<=<!-- docs/signatures.py -->\n).*(?=<!-- end -->)", re.DOTALL)


def _result(annotation: ast.expr | None, names: dict[str, Any]) -> str:
    text = ast.unparse(annotation).strip("'") if annotation else "None"
    if isinstance(variable := names.get(text), TypeVar):
        types: Any = variable.__constraints__ or [variable.__bound__]
        text = " | ".join(each.__name__ for each in types)
    return "" if text in ("None", "Iterator[None]") else f" -> {text}"


def _signature(name: str, function: Any) -> str:
    """From the source, so that a default reads as it was written. The docstrings give the types."""
    node: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    names = inspect.unwrap(function).__globals__
    arguments = node.args
    arguments.args = [each for each in arguments.args if each.arg not in ("self", "cls")]
    for each in ast.walk(arguments):
        if isinstance(each, ast.arg):
            each.annotation = None
    text = re.sub(r"(?<==)_[A-Z_]+", lambda constant: repr(names[constant[0]]), ast.unparse(arguments))
    return f"{name}({text}){_result(node.returns, names)}".replace("'", '"')


def _class_lines(name: str, public: type) -> Iterator[str]:
    if dataclasses.is_dataclass(public) or issubclass(public, tuple):
        fields = [field for field in inspect.get_annotations(public) if not field.startswith("_")]
        yield f"{name}({', '.join(fields)})"
    else:
        yield _signature(name, vars(public)["__init__"])
    for attribute, member in vars(public).items():
        if attribute.startswith("_") or any(hasattr(base, attribute) for base in public.__bases__):
            continue
        if isinstance(member, property):
            yield f"{name}.{attribute}"
        elif isinstance(member, FunctionType | classmethod | staticmethod):
            yield _signature(f"{name}.{attribute}", getattr(public, attribute))


def _section(module_name: str) -> str:
    module = importlib.import_module(module_name)
    lines: list[str] = []
    for name in module.__all__:
        public = getattr(module, name)
        if inspect.isclass(public):
            lines += _class_lines(name, public)
        elif not inspect.ismodule(public):
            lines.append(_signature(name, public))
    return f"### {module_name}\n\n```text\n" + "\n".join(lines) + "\n```"


def page() -> str:
    """What `PAGE` should hold."""
    made = "\n" + "\n\n".join(map(_section, MODULES)) + "\n\n"
    return made.join(_MADE.split(PAGE.read_text(encoding="utf-8")))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
