"""The machine code of CPU kernels, in the folder `code` beside the configs, one file a kernel.

That code is executed. So it is read only from a file that, like its folder, no other unprivileged user can write.
"""

import contextlib
import functools
import hashlib
import json
import linecache
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from .entries import DamagedError
from .notices import warn_once
from .settings import TUNE, cache_dir
from .store import draft_of

FOLDER = "code"
FILE_NAME = re.compile(r"\w+-[0-9a-f]{24}\.bin")

_MOST_BYTES = 1 << 26


class UntrustedError(PermissionError):
    """Another user could have written the file."""


class Code(NamedTuple):
    """A file is a line with the checksum of the rest, a line of JSON with all fields but the last, and `content`."""

    name: str  # Of its file. It tells the kernel, its argument types, the processor and the compiler's version.
    package: str  # A digest of all of the library's files.
    text: str  # A digest of what the compiler was given.
    sources: dict[str, str]  # A digest of each module that the kernel's functions are in.
    content: bytes

    def is_current(self) -> bool:
        return all(source_digest(module) == recorded for module, recorded in self.sources.items())


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def source_digest(module: str) -> str:
    """Of a module that has been imported. Any other has an empty one."""
    path = getattr(sys.modules.get(module), "__file__", None)
    return _file_digest(path) if path else ""


@functools.cache
def _file_digest(path: str) -> str:
    return digest("".join(linecache.getlines(path)).encode())


def file_name(kernel: str, facts: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_]', '', kernel).strip('_')}-{digest(facts.encode())}.bin"


# Files


def _check_writers(path: Path, status: os.stat_result) -> None:
    if sys.platform == "win32":  # Modes say nothing there. By default, only its user can write to a profile.
        is_private = path.resolve().is_relative_to(Path.home().resolve())
    else:
        is_private = status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if not is_private:
        raise UntrustedError(f"another user can write to {path}")


def read(path: Path) -> Code:
    """Raises `DamagedError`, `UntrustedError` or `OSError`."""
    _check_writers(path.parent, path.parent.stat())
    if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would block.
        raise DamagedError("it is not a regular file")
    with path.open("rb") as file:
        _check_writers(path, os.fstat(file.fileno()))  # Of the very file that is read, whatever was renamed meanwhile.
        checksum, _, rest = file.read(_MOST_BYTES).partition(b"\n")
    if checksum != digest(rest).encode():
        raise DamagedError("it fails its checksum")
    header, _, content = rest.partition(b"\n")
    try:
        code = Code(**json.loads(header), content=content)
    except (TypeError, ValueError) as error:
        raise DamagedError("its header is not one of this release") from error
    if code.name != path.name:
        raise DamagedError("its key does not match its name")
    return code


def write(folder: Path, code: Code) -> None:
    """The write is atomic. Raises `UntrustedError` or `OSError`."""
    folder.mkdir(0o755, parents=True, exist_ok=True)
    _check_writers(folder, folder.stat())
    header = {field: value for field, value in code._asdict().items() if field != "content"}
    rest = json.dumps(header).encode() + b"\n" + code.content
    with draft_of(folder / code.name) as draft:
        with open(draft, "xb", opener=functools.partial(os.open, mode=0o644)) as file:
            file.write(digest(rest).encode() + b"\n" + rest)
        draft.replace(folder / code.name)


# What a first call does


class Watch:
    """What became of the kernels that a command has called, by the names of their files."""

    def __init__(self, writes: bool) -> None:
        self.writes = writes
        self.misses: dict[str, str | None] = {}  # Why a kernel had to be compiled, if it had to.


before_watching: list[Callable[[], None]] = []
"""Each has a kernel forget the code that it has loaded, so that its next call looks in the folder."""

_watch: Watch | None = None


@contextlib.contextmanager
def watching(*, writes: bool) -> Iterator[Watch]:
    """With `writes`, code is stored whatever `FANOUT_TUNE` is, and a failure to do so raises. Without, none is."""
    global _watch
    for forget in before_watching:
        forget()
    _watch = Watch(writes)
    try:
        yield _watch
    finally:
        _watch = None


def is_watching() -> bool:
    return _watch is not None


def find(name: str) -> Code | None:
    """The stored code of that name, if it can be used."""
    folder = cache_dir() / FOLDER
    code = None
    miss = None
    try:
        code = read(folder / name)
    except FileNotFoundError:
        miss = "not stored"
    except UntrustedError as error:
        miss = str(error)
        if _watch is None:
            advice = "it must belong to you or to root, and be writable by its owner alone"
            warn_once((folder, "untrusted"), f"not loading compiled code, as {error}; {advice}")
    except DamagedError as error:
        miss = f"damaged: {error}"
    except OSError as error:
        miss = f"cannot be read: {error.strerror}"
    if _watch is not None:
        _watch.misses.setdefault(name, miss)
    return code


def keep(code: Code, was_stored: bool) -> None:
    """Stores code if that is possible: without, the next process only compiles it again.

    Code that `was_stored` has been found right for newer sources than its file names.
    """
    folder = cache_dir() / FOLDER
    if _watch is None:
        if TUNE.get() != "cached":
            with contextlib.suppress(OSError):
                write(folder, code)
        return
    if not was_stored:
        _watch.misses[code.name] = _watch.misses[code.name] or "stale: its kernel has changed"
    if _watch.writes:
        write(folder, code)
