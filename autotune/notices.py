"""Warnings of faults that the op survives."""

import signal
import traceback
import warnings
from collections.abc import Hashable

_given: dict[Hashable, object] = {}


def warn_once(topic: Hashable, message: str) -> None:
    """Warns unless this process has already warned of `topic`."""
    mine = object()
    if _given.setdefault(topic, mine) is mine:  # One step, so only one of several threads gets through.
        warnings.warn(f"fanout-ops: {message}", stacklevel=2)


def reraise_if_from_a_signal(error: Exception) -> None:
    """A signal's handler can raise anything anywhere, as on a timeout. That is no fault to survive."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


def summary(error: BaseException) -> str:
    """An exception in one line. Triton's start with a listing of the source and end with the cause."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 300 else f'{text[:140]} ... {text[-155:]}'}"
