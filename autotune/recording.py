"""Appends a workload line to `FANOUT_RECORD` for each distinct call."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from .entries import to_json
from .notices import warn_once
from .settings import RECORD
from .workloads import MOST_FILE_BYTES


@dataclass
class _Known:
    """The lines in the first `size` bytes of a file."""

    inode: int
    size: int = 0
    lines: set[bytes] = field(default_factory=set)

    def still_holds(self, status: os.stat_result) -> bool:
        return status.st_ino == self.inode and status.st_size >= self.size


_known: dict[str, _Known] = {}


def record(op: str, **fields: Any) -> None:
    """Notes a call of `op`, unless any process already has. The fields are those of its `workload` class."""
    if (name := RECORD.get()) is None:
        return
    path = os.path.expanduser(name)
    line = to_json({"op": op, **fields}).encode()
    with contextlib.suppress(KeyError, OSError):
        if line in _known[path].lines and _known[path].still_holds(os.stat(path)):
            return
    try:
        _append(path, line)
    except OSError as error:
        warn_once((path, "recording"), f"cannot record calls in {path}: {error.strerror or error}")


def _append(path: str, line: bytes) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b", buffering=0) as file, _locked(file):
        status = os.fstat(file.fileno())
        if path not in _known or not _known[path].still_holds(status):
            _known[path] = _Known(status.st_ino)
        known = _known[path]
        file.seek(known.size)
        unread = file.read(min(status.st_size - known.size, MOST_FILE_BYTES))
        known.lines.update(unread.splitlines())
        known.size += unread.rfind(b"\n") + 1
        if line in known.lines:
            return
        # A typed file may lack its last newline.
        text = (b"\n" if known.size < status.st_size else b"") + line + b"\n"
        if status.st_size + len(text) > MOST_FILE_BYTES:
            raise OSError(f"it has reached the limit of {MOST_FILE_BYTES >> 20} MiB")
        if file.write(text) < len(text):
            file.truncate(status.st_size)  # Half a line would make the whole file a bad one.
            raise OSError("the disk is full")
        known.lines.add(line)
        known.size = status.st_size + len(text)


@contextlib.contextmanager
def _locked(file: BinaryIO) -> Iterator[None]:
    """Keeps other threads and processes out. Where files have no locks, a line may be written twice."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not do it if a fork has copied the descriptor.
