"""The `FANOUT_*` environment variables, read afresh on every call so that a change takes effect at once."""

import os
from collections.abc import Sequence


class Setting:
    """One environment variable. An empty value means unset."""

    def __init__(self, name: str) -> None:
        self.name = name
        # `os.environ.get` costs a microsecond for an unset name, as it raises and catches a KeyError, and every op
        # call reads several. The dictionary behind it answers in 30 ns.
        self._environment = os.environ._data  # type: ignore[attr-defined]
        self._key = os.environ.encodekey(name)

    def get(self) -> str | None:
        value = self._environment.get(self._key)
        return os.fsdecode(value) if value else None


class Choice(Setting):
    """A variable that holds one of `values`, in any letter case. The first is the default."""

    def __init__(self, name: str, values: Sequence[str]) -> None:
        super().__init__(name)
        self.values = tuple(values)

    def get(self) -> str:
        value = self._environment.get(self._key)
        return self.parse(os.fsdecode(value), self.name) if value else self.values[0]

    def parse(self, text: str, source: str) -> str:
        value = text.strip().lower() or self.values[0]
        if value not in self.values:
            raise RuntimeError(f"{source}: unknown value {text!r}; expected one of {', '.join(self.values)}")
        return value


TUNE = Choice("FANOUT_TUNE", ("auto", "online", "cached", "off"))
RECORD = Setting("FANOUT_RECORD")
