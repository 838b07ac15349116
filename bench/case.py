"""What a family of ops hands to the benchmark. Each family's file has `cases(options)`, which yields `Case`s."""

import contextlib
import importlib.util
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from autotune import devices, gpus

Implementation = Callable[[], Any]


@dataclass(frozen=True)
class Options:
    device: torch.device
    quick: bool
    lengths: torch.Tensor | None
    scale: int = 1  # How many times larger the large cases are made.


@dataclass(frozen=True)
class Contest:
    """Implementations of one computation, on inputs that are already made.

    Attributes:
        ours: The call of this library.
        peers: Its rivals, by name. The one named `ATen` has a column of its own.
        check: Raises `AssertionError` unless it is given the right result.
        read_bytes, written_bytes: The least traffic that the computation needs. They give GB/s and the memory floor.
        floor: Replaces the memory floor where arithmetic is the limit. Its result is not checked.
        note: What else was measured, to stand under the table.
        in_float32: For 16-bit data, our own call on the same in float32.
        timed_under: Makes a context that is entered after the checks, and in which the calls are timed.
    """

    ours: Implementation
    peers: Mapping[str, Implementation]
    check: Callable[[Any], None]
    read_bytes: int = 0
    written_bytes: int = 0
    floor: Implementation | None = None
    note: str = ""
    in_float32: Implementation | None = None
    timed_under: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


@dataclass(frozen=True)
class Case:
    """One row of the table. `build` runs only if the row is selected.

    Attributes:
        op: The public function, as `--only` names it.
        table: The title of the table that the row stands in.
        name: The row's label.
        group: Rows of a table that share a group get a geometric mean under this name.
        missing: Peers that are not installed.
        headline: The figure of the summary that the row counts towards.
        is_first_look: Whether a plain `--quick` shows it.
        lacks: What the row needs and this machine does not have. Such a row is named, and not measured.
        sorts: Whether the call sorts its index. A sample of a grid leaves that order unfinished, so cannot model it.
    """

    op: str
    table: str
    name: str
    build: Callable[[], Contest]
    group: str | None = None
    missing: tuple[str, ...] = ()
    headline: str | None = None
    is_first_look: bool = False
    lacks: str | None = None
    sorts: bool = False

    @property
    def title(self) -> str:
        return f"{self.table}, {self.name}"


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def lacking_memory(gigabytes: int, device: torch.device) -> str | None:
    """For `Case.lacks`. The system would end the whole process at a row that does not fit."""
    memory = devices.memory(device)
    return f"{gigabytes} GB of memory" if memory is not None and memory < gigabytes * 1e9 else None


def is_gpu(device: torch.device) -> bool:
    """Whether the cases and peers are those of a GPU, as they also are over the stand-in driver."""
    return gpus.gpu_of(device) is not None


def can_compile(device: torch.device) -> bool:
    return device.type != "cpu" or shutil.which(os.environ.get("CXX", "g++")) is not None


def missing_compiler(device: torch.device) -> tuple[str, ...]:
    """For `Case.missing`."""
    return () if can_compile(device) else ("a C++ compiler for torch.compile",)


def not_installed(*names: str) -> tuple[str, ...]:
    """For `Case.missing`."""
    return tuple(name for name in names if not is_installed(name))


def compiled(function: Callable[..., Any], device: torch.device) -> dict[str, Any]:
    """The peer that `torch.compile` makes of a formula for these very sizes, if it has a compiler."""
    torch.compiler.reset()
    return {"torch.compile": torch.compile(function, dynamic=False)} if can_compile(device) else {}
