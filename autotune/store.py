"""A folder with one file for each entry. Writers share no file, so they need no lock and a fault costs one entry."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from .entries import FILE_NAME, DamagedError, Entry

_MOST_BYTES = 1 << 20


def files(folder: Path, pattern: re.Pattern[str] = FILE_NAME) -> list[Path]:
    """The store's own files. Whatever else is in the folder is somebody else's."""
    return sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name)) if folder.exists() else []


def drafts(folder: Path, pattern: re.Pattern[str] = FILE_NAME) -> list[Path]:
    """Those of such files, whose writers may have died."""
    return files(folder, re.compile(rf"\.{pattern.pattern}\.[0-9a-f]{{32}}\.tmp"))


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A temporary name for an atomic write of `path`. Not `tempfile`, whose files only their owner can read."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def read(path: Path) -> Entry | None:
    """The entry at `path`, if there is one. Raises `DamagedError`, `NewerFormatError` or `OSError`."""
    if not path.exists():
        return None
    if not path.is_file():  # Opening a pipe would block.
        raise DamagedError("it is not a regular file")
    try:
        with path.open("rb") as file:
            entry = Entry.parse(file.read(_MOST_BYTES))
    except FileNotFoundError:
        return None
    if entry.key.file_name != path.name:
        raise DamagedError("its key does not match its name")
    return entry


def write(folder: Path, entry: Entry, keep: Callable[[Entry], bool]) -> Entry:
    """Stores `entry` unless `keep` accepts one that is already there, and returns whichever is stored.

    The write is atomic. Raises `NewerFormatError` or `OSError`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / entry.key.file_name
    with draft_of(path) as draft:
        with draft.open("x", encoding="utf-8") as file:
            file.write(json.dumps(entry.as_dict(), indent=1) + "\n")
            file.flush()
            os.fsync(file.fileno())
        try:
            os.link(draft, path)  # Fails if the name is taken, so ranks that tune at once all end up with one config.
        except OSError:  # It is taken, or the file system has no links.
            with contextlib.suppress(DamagedError):
                if (present := read(path)) and keep(present):
                    return present
            draft.replace(path)
    return entry
