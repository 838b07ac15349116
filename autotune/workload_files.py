"""Reads workload files: JSON Lines, one call a line."""

import dataclasses
import difflib
import functools
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from . import fields
from .notices import warn_once
from .workloads import CLASSES, MOST_FILE_BYTES, Workload

_MOST_FAULTS = 20
_COMMENTS = ("#", "//", "```")
_PADDING = " \t\ufeff\u00a0\u200b\x1a"  # Joining files leaves byte-order marks inside, and pasting odd spaces.

_types = functools.cache(get_type_hints)


class BadWorkloadError(Exception):
    """Its message has a line for each fault, with the file, the line and the cause."""


@dataclass(frozen=True)
class Line:
    location: str
    op: str
    workload: Workload


def read(paths: Sequence[Path], most_bytes: float) -> list[Line]:
    """The distinct calls in the files, of which none may need more than `most_bytes` of memory."""
    lines: dict[tuple[str, Workload], Line] = {}
    faults = []
    for path in paths:
        try:
            texts = _texts(path)
        except (OSError, ValueError) as error:
            faults.append(f"{path}: {getattr(error, 'strerror', None) or error}")
            continue
        for number, text in texts:
            try:
                for line in _parse(f"{path}:{number}", text, most_bytes):
                    lines.setdefault((line.op, line.workload), line)
            except ValueError as error:
                faults.append(f"{path}, line {number}: {error}")
            if len(faults) > _MOST_FAULTS:
                raise BadWorkloadError("\n".join([*faults[:_MOST_FAULTS], "and more"]))
    if faults:
        raise BadWorkloadError("\n".join(faults))
    return list(lines.values())


def _texts(path: Path) -> list[tuple[int, str]]:
    """The numbered lines that are neither blank nor comments."""
    with path.open("rb") as file:
        content = file.read(MOST_FILE_BYTES + 1)
    if len(content) > MOST_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MOST_FILE_BYTES >> 20} MiB; split it")
    decoded = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), errors="replace").read()
    if "\0" in decoded:
        raise ValueError("expected JSON Lines, got binary data")
    stripped = (text.strip(_PADDING) for text in decoded.split("\n"))
    texts = [(number, text) for number, text in enumerate(stripped, 1) if text and not text.startswith(_COMMENTS)]
    if not texts:
        raise ValueError("it holds no calls")
    number, first = texts[0]
    if first == "{" or first.startswith("["):
        raise ValueError(f"line {number}: expected JSON Lines: each call on one line, and no outer list")
    return texts


def _parse(location: str, text: str, most_bytes: float) -> list[Line]:
    try:
        given = json.loads(text.removesuffix(","), parse_int=str, parse_float=str, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"expected one JSON object on the line: {error.msg}, column {error.colno}") from error
    except RecursionError as error:
        raise ValueError("expected one JSON object on the line: it is nested too deeply") from error
    if not isinstance(given, dict) or "op" not in given:
        raise ValueError('expected a JSON object with the key "op"')
    try:
        op = fields.choose(given.pop("op"), sorted(CLASSES))
    except ValueError as error:
        raise ValueError(f"op: {error}") from error
    workloads = [CLASSES[op](**arguments) for arguments in _arguments(location, op, given)]
    if (needed := max(workload.nbytes() for workload in workloads)) > most_bytes:
        size = f"{needed / 2**30:,.1f}" if needed < 2**80 else "over 1e15"
        raise ValueError(
            f"it needs {size} GiB of memory, and the limit (--max-memory) is {most_bytes / 2**30:,.3g} GiB"
        )
    return [Line(location, op, workload) for workload in workloads]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    given = {}
    for spelling, value in pairs:
        if (name := spelling.strip().lower()) in given:
            raise ValueError(f"the key {name!r} is given twice")
        given[name] = value
    return given


def _arguments(location: str, op: str, given: dict[str, Any]) -> list[dict[str, Any]]:
    cls: Any = CLASSES[op]
    members = {member.name: member for member in dataclasses.fields(cls) if member.init}
    absent = [name for name in members if name not in given]
    for name in (name for name in given if name not in members):
        if alike := difflib.get_close_matches(name, absent, n=1, cutoff=0.7):
            raise ValueError(f"{op} has no key {name!r}; did you mean {alike[0]!r}?")
        warn_once((op, name), f"{location}: ignoring the key {name!r}; the keys of {op} are {', '.join(members)}")
    if missing := [name for name in absent if members[name].default is dataclasses.MISSING]:
        raise ValueError(f"{op} needs {', '.join(map(repr, missing))}")
    arguments = {}
    for name in (name for name in members if name in given):
        try:
            arguments[name] = [fields.convert(value, _types(cls)[name]) for value in fields.alternatives(given[name])]
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    return [dict(zip(arguments, values, strict=True)) for values in fields.combinations(list(arguments.values()))]
