"""Warnings of faults that the op survives."""

import warnings
from collections.abc import Hashable

_given: dict[Hashable, object] = {}


def warn_once(topic: Hashable, message: str) -> None:
    """Warns unless this process has already warned of `topic`."""
    mine = object()
    if _given.setdefault(topic, mine) is mine:  # One step, so only one of several threads gets through.
        warnings.warn(f"fanout-ops: {message}", stacklevel=2)


def summary(error: BaseException) -> str:
    """An exception in one line. Triton's start with a listing of the source and end with the cause."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 300 else f'{text[:140]} ... {text[-155:]}'}"
