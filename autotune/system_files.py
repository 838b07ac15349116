"""The files under /proc and /sys, which only Linux has."""

from pathlib import Path


def read_text(path: str) -> str:
    """A file of the system's, or nothing if this system has none such."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
