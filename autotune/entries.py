"""What is known about one tuned call, and its form as JSON."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_origin

FORMAT = 1
FILE_NAME = re.compile(r"[\w.]+-[0-9a-f]{24}\.json")

Config = Mapping[str, int]


class DamagedError(ValueError):
    """The file is not an entry."""


class NewerFormatError(Exception):
    """The file was written by a later release, and is not ours to judge or replace."""


def to_json(value: Any, **options: Any) -> str:
    """`json.dumps` that writes `torch.float32` as `"float32"`."""
    return json.dumps(value, default=lambda other: str(other).removeprefix("torch."), **options)


def describe(values: Mapping[str, Any]) -> str:
    """A config or a bucket, for people."""
    return " ".join(f"{name}={value}" for name, value in values.items())


@dataclass(frozen=True)
class Key:
    """All that the best config depends on."""

    kernel: str
    source: str  # A hash, as is the next.
    candidates: str
    device: str
    compiler: str
    bucket: dict[str, Any]

    @property
    def file_name(self) -> str:
        digest = hashlib.sha256(to_json(vars(self), sort_keys=True).encode()).hexdigest()
        return f"{re.sub(r'[^A-Za-z0-9_.]', '_', self.kernel)[:100]}-{digest[:24]}.json"


@dataclass(frozen=True)
class Entry:
    key: Key
    config: dict[str, int]
    time_us: float
    default_time_us: float
    dropped: dict[str, str] = field(default_factory=dict)  # Why each wrong or failing candidate was left out.

    @property
    def gain(self) -> float:
        return self.default_time_us / self.time_us

    def as_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return {"format": FORMAT, **fields.pop("key"), **fields}

    @classmethod
    def parse(cls, content: bytes) -> "Entry":
        """Raises `DamagedError` or `NewerFormatError`."""
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise DamagedError("it is not JSON") from error
        version = fields.get("format") if isinstance(fields, dict) else None
        if type(version) is not int or version < FORMAT:
            raise DamagedError("it has no known format version")
        if version > FORMAT:
            raise NewerFormatError(f"it has format {version}, and this release reads format {FORMAT}")
        return _build(cls, fields | {"key": _build(Key, fields)})


def _build(cls: Any, fields: dict[str, Any]) -> Any:
    for member in dataclasses.fields(cls):
        value = fields.get(member.name)
        annotation = get_origin(member.type) or member.type
        is_time = type(value) in (int, float) and 0 < fields[member.name] < 1e15
        if not (is_time if annotation is float else type(value) is annotation):
            raise DamagedError(f"its {member.name} is missing or invalid")
    return cls(**{member.name: fields[member.name] for member in dataclasses.fields(cls)})
