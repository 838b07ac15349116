"""Appends a workload line to `FANOUT_RECORD` for each distinct call."""

import json
from typing import Any

from .settings import RECORD

_seen: set[tuple[str, str]] = set()


def is_recording() -> bool:
    """Whether `FANOUT_RECORD` is set. Ops ask first, so that an ordinary call builds no line."""
    return RECORD.get() is not None


def record(op: str, **fields: Any) -> None:
    """Notes a call of `op`. The fields are those of its `workload` class."""
    path = RECORD.get()
    line = json.dumps({"op": op, **fields}, default=lambda dtype: str(dtype).removeprefix("torch."))
    if path is not None and (path, line) not in _seen:
        _seen.add((path, line))
        with open(path, "a", encoding="utf-8") as file:
            file.write(line + "\n")
