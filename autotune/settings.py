"""The `FANOUT_*` environment variables, read afresh on every call so that a change takes effect at once."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# `os.environ.get` costs a microsecond for an unset name, as it raises and catches a KeyError, and every call of an op
# reads several. The dictionary behind it answers in 30 ns.
ENVIRONMENT: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]


class Setting:
    """One environment variable. An empty value means unset."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.key = os.environ.encodekey(name)

    def get(self) -> str | None:
        return os.fsdecode(value) if (value := ENVIRONMENT.get(self.key)) else None


class Choice(Setting):
    """A variable that holds one of `values`, in any letter case. The first is the default."""

    def __init__(self, name: str, values: Sequence[str]) -> None:
        super().__init__(name)
        self.values = tuple(values)

    def get(self) -> str:
        return self.parse(super().get() or "", self.name)

    def parse(self, text: str, source: str) -> str:
        value = text.strip().lower() or self.values[0]
        if value not in self.values:
            raise RuntimeError(f"{source}: unknown value {text!r}; expected one of {', '.join(self.values)}")
        return value


TUNE = Choice("FANOUT_TUNE", ("auto", "online", "cached", "off"))
RECORD = Setting("FANOUT_RECORD")
CACHE_DIR = Setting("FANOUT_CACHE_DIR")
XDG_CACHE_HOME = Setting("XDG_CACHE_HOME")
VARIABLES = (TUNE, RECORD, CACHE_DIR, XDG_CACHE_HOME)

epoch = [object()]
"""A bound launcher is right for as long as this, the variables, torch's threads and its deterministic mode stay."""


def outdate_launchers() -> None:
    epoch[0] = object()


def cache_dir() -> Path:
    folder = Path(CACHE_DIR.get() or Path(XDG_CACHE_HOME.get() or "~/.cache", "fanout-ops"))
    try:
        return folder.expanduser()
    except RuntimeError:  # The user has no home, as in some containers.
        return Path(tempfile.gettempdir(), "fanout-ops")
