"""Protects the slow steps of a first call, importing a compiler and compiling, which cannot be left half done."""

import contextlib
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.RLock()
_held_for_fork: list[Any] = []


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A compiler makes objects by the million, and each full collection walks all of torch's too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Ctrl-C, and a fork in another thread, wait for the end of the block.

    A half-imported numba cannot be imported again, and a child would inherit locks that nobody releases.
    """
    with _lock, _without_collections():
        handler, interrupts = signal.getsignal(signal.SIGINT), []
        if threading.current_thread() is not threading.main_thread() or not callable(handler):
            yield
            return
        signal.signal(signal.SIGINT, lambda *interrupt: interrupts.append(interrupt))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            if interrupts:
                handler(*interrupts[0])


def _before_fork() -> None:
    _lock.acquire()
    _held_for_fork.append(_lock)
    # The program may be compiling numba functions of its own.
    if lock := getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None):
        lock.acquire()
        _held_for_fork.append(lock)


def _after_fork() -> None:
    for lock in [_held_for_fork.pop() for _ in range(len(_held_for_fork))]:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
