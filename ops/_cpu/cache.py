"""Keeps compiled kernels on disk: numba's cache, with a name for each state of the code and a checksum."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core.registry import cpu_target

_SETTINGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK", "DEBUGINFO_DEFAULT")  # They change the code.


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(files)))).hexdigest()


_SOURCES = _digest(Path(__file__).parents[1].rglob("*.py"))[:12]  # The whole package: a kernel may inline any of it.


def _name(function: Any, signature: Any) -> str:
    """numba notices a change to the function's own file only, and two processes that add to one index can swap their
    files. With this name, each piece of compiled code has an index of its own."""
    settings, processor = [getattr(numba.config, name) for name in _SETTINGS], cpu_target.target_context.codegen()
    facts = (_digest([Path(function.__code__.co_filename)]), signature, settings, processor.magic_tuple())
    return f"{function.__name__}_{_SOURCES}_{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"


def compile_and_keep(function: Any, signature: Any, **options: Any) -> Callable[..., Any]:
    """numba would run damaged machine code, and never replaces a damaged index. So files that fail their sum go.

    So do those of other states of the code, which would pile up with each upgrade.
    """
    copy = FunctionType(function.__code__, function.__globals__, function.__name__)
    copy.__qualname__ = name = _name(function, signature)
    dispatcher = numba.njit(copy, cache=True, **options)
    folder, pattern = Path(dispatcher.stats.cache_path), f"*.{name}-*.nb[ic]"
    checksum, files = folder / f"{name}.sha256", list(folder.glob(pattern))
    if not checksum.exists() or checksum.read_bytes() != _digest(files).encode():
        for file in files:
            file.unlink(missing_ok=True)
    compiled = dispatcher.compile(signature)
    if dispatcher.stats.cache_misses:
        checksum.write_bytes(_digest(folder.glob(pattern)).encode())
        for file in [*folder.glob("*.nb[ic]"), *folder.glob("*.sha256")]:
            if _SOURCES not in file.name:
                file.unlink(missing_ok=True)
    return compiled
