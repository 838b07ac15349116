"""What the last call of each accelerated layer did."""

import itertools
import weakref
from typing import NamedTuple

import torch

from ..._torch_private.deferral import call_while_tracing

FUSED = "fused"
ROUTED = "routed"
PYG = "PyG"


class Row(NamedTuple):
    name: str
    layer: str
    path: str
    reason: str


class Report(tuple[Row, ...]):
    """A `Row` for each layer. It prints as a table."""

    def __repr__(self) -> str:
        lines = [Row("Name", "Layer", "Path", "Why"), *self]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


_clock = itertools.count()
_last_calls: weakref.WeakKeyDictionary[torch.nn.Module, tuple[int, str, str]] = weakref.WeakKeyDictionary()


def note(module: torch.nn.Module, path: str, reason: str) -> None:
    """Compiled code runs no Python of a layer, so there it holds for the last call that was traced."""
    if torch.compiler.is_dynamo_compiling():
        call_while_tracing(note, module, (path, reason))
    else:
        _last_calls[module] = (next(_clock), path, reason)


def forget(module: torch.nn.Module) -> None:
    _last_calls.pop(module, None)


def row(name: str, module: torch.nn.Module, aggregations: list[torch.nn.Module], is_accelerated: bool) -> Row:
    """A layer that leaves its messages to PyG is routed if one of its `aggregations` has used our ops since."""
    unknown = (-1, "-", "it has not been called") if is_accelerated else (-1, PYG, "it is not accelerated")
    time, path, reason = _last_calls.get(module, unknown)
    later = [_last_calls[each] for each in aggregations if _last_calls.get(each, unknown)[0] > time]
    if later and time < 0:
        _, path, reason = max(later)
    elif path == PYG and any(call[1] == ROUTED for call in later):
        path = ROUTED
    return Row(name or "(model)", type(module).__name__, path, reason)
