"""Protects the slow steps of a first call, importing a compiler and compiling, which cannot be left half done."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.RLock()
_SIGNALS: tuple[int, ...] = tuple(signal.valid_signals())


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Imports and traces make many objects, and each full collection walks all of torch's too."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _set_handler(number: int, handler: Any) -> None:
    """Python's alone. The system's stays with its flags, as it may be C code's, such as that of a DataLoader worker."""
    if sys.platform == "win32":
        signal.signal(number, handler)
        return
    sigaction = ctypes.CDLL(None).sigaction
    action = ctypes.create_string_buffer(512)  # More than any system's struct.
    sigaction(number, None, action)
    try:
        signal.signal(number, handler)
    finally:
        sigaction(number, action, None)


@contextlib.contextmanager
def _without_signal_handlers() -> Iterator[None]:
    """Python's handlers may raise anywhere. They are run afterwards, once for each signal that came."""
    is_main = threading.current_thread() is threading.main_thread()  # No other thread runs or can set a handler.
    handlers = {number: handler for number in _SIGNALS if is_main and callable(handler := signal.getsignal(number))}
    with contextlib.ExitStack() as deferred, contextlib.ExitStack() as restored:
        arrived: set[int] = set()

        def defer(number: int, frame: Any) -> None:
            if number not in arrived:
                arrived.add(number)
                deferred.callback(handlers[number], number, frame)

        for number, handler in handlers.items():
            restored.callback(_set_handler, number, handler)
            _set_handler(number, defer)
        yield


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Signals such as Ctrl-C or an alarm, and a fork in another thread, wait for the end of the block.

    A half-imported compiler cannot be imported again, and a child would inherit locks that nobody releases.
    """
    with _without_signal_handlers(), _lock, _without_collections():
        yield


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
