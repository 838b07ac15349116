"""The commands that look after a store: `show`, `merge` and `prune`. Each returns whether it is done."""

import functools
import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from . import code_store, devices, store
from .entries import DamagedError, Entry, NewerFormatError, describe
from .kernel import kernels

_DRAFT_SECONDS = 600  # A younger draft may still have its writer.


def show(console: Console, folder: Path, as_json: bool) -> bool:
    entries, _ = _read_all(folder)
    if as_json:
        console.out(json.dumps([entry.as_dict() for entry in entries], indent=1))
        return True
    tables: dict[str, Table] = {}
    for entry in entries:
        title = f"{entry.key.device}; {entry.key.compiler}"
        if title not in tables:
            words = [Column(name, overflow="fold") for name in ("kernel", "bucket", "config")]
            figures = [Column(name, justify="right", no_wrap=True) for name in ("time, us", "gain")]
            tables[title] = Table(*words, *figures, title=title, title_justify="left", box=box.SIMPLE_HEAD)
        call = entry.key.kernel, describe(entry.key.bucket)
        tables[title].add_row(*call, describe(entry.config), f"{entry.time_us:,.1f}", f"{entry.gain:.2f}x")
    for table in tables.values():
        console.print(table, soft_wrap=False)
    console.print(f"{len(entries)} entries in {folder}")
    return True


def merge(console: Console, folder: Path, sources: Sequence[Path]) -> bool:
    """Of two entries with one key the faster stays, so the order of the sources does not matter.

    Compiled code is never copied: the copy would belong to this user, and be trusted, whoever wrote it.
    """
    copied = 0
    kept = 0
    skipped = 0
    for source in sources:
        entries, unread = _read_all(source)
        skipped += unread
        if not entries and not unread:
            print(f"{source} holds no entries", file=sys.stderr)
        for entry in entries:
            try:
                is_new = store.write(folder, entry, keep=functools.partial(_is_no_slower, entry)) is entry
            except NewerFormatError as error:
                print(f"not replacing {folder / entry.key.file_name}: {error}", file=sys.stderr)
                is_new = False
            copied = copied + is_new
            kept = kept + (not is_new)
    console.print(f"{copied} copied, {kept} already stored, {skipped} skipped, into {folder}")
    return not skipped


def _is_no_slower(entry: Entry, present: Entry) -> bool:
    return present.time_us <= entry.time_us


def _read_all(folder: Path) -> tuple[list[Entry], int]:
    """The entries in order, and the number of files that could not be read, each of which is reported."""
    entries = []
    unread = 0
    for path in store.files(folder):
        try:
            if entry := store.read(path):
                entries.append(entry)
        except (DamagedError, NewerFormatError, OSError) as error:
            unread += 1
            print(f"skipped {path}: {getattr(error, 'strerror', None) or error}", file=sys.stderr)
    return sorted(entries, key=_order), unread


def _order(entry: Entry) -> tuple[str, list[str]]:
    return entry.key.kernel, [str(value).zfill(20) for value in entry.key.bucket.values()]


def prune(console: Console, folder: Path, dry_run: bool) -> bool:
    """Removes only what no machine with this release can use. Other devices and compilers may share the folder."""
    counts: Counter[str] = Counter()
    removed = "would remove" if dry_run else "removed"
    code = folder / code_store.FOLDER
    paths = [*store.files(folder), *store.drafts(folder)]
    paths += [*store.files(code, code_store.FILE_NAME), *store.drafts(code, code_store.FILE_NAME)]
    for path in paths:
        try:
            cause = _obsolete(path)
            if cause and not dry_run:
                path.unlink()
        except FileNotFoundError:
            continue  # A writer has finished with its draft.
        except (_MayBeLiveError, NewerFormatError, code_store.UntrustedError) as error:
            outcome = "kept"
            cause = str(error)
        except OSError as error:
            outcome = "failed on"
            cause = error.strerror
        else:
            outcome = removed if cause else "kept"
        counts[outcome] += 1
        if cause:
            console.print(f"{outcome} {path.name}: {cause}")
    console.print(f"{removed.capitalize()} {counts[removed]} and kept {counts['kept']}, in {folder}")
    return not counts["failed on"]


class _MayBeLiveError(Exception):
    """The entry may be live elsewhere."""


def _obsolete(path: Path) -> str | None:
    """Why the file can go, if it can."""
    if path.suffix == ".tmp":
        return "its writer did not finish" if time.time() - path.stat().st_mtime > _DRAFT_SECONDS else None
    try:
        if code_store.FILE_NAME.fullmatch(path.name):
            return None if code_store.read(path).is_current() else "stale: its kernel has changed"
        entry = store.read(path)
    except DamagedError as error:
        return f"damaged: {error}"
    if entry is None:
        return None
    if entry.key.kernel.endswith(".numba"):
        return "stale: numba no longer compiles its kernel"
    kernel = kernels().get(entry.key.kernel)
    if kernel is None:
        raise _MayBeLiveError("its kernel is not installed here")
    if entry.key.source != kernel.source_hash:
        return "stale: its kernel has changed"
    if entry.key.candidates != kernel.candidates_hash:
        if entry.key.device not in devices.names():
            raise _MayBeLiveError("its device may have other candidates than this machine's")
        return "stale: its kernel's candidates have changed"
    return None if entry.config in kernel.candidates else "stale: its config is not a candidate"
