"""What a family of ops hands to the benchmark. Each family's file has `cases(options)`, which yields `Case`s."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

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
    """

    ours: Implementation
    peers: Mapping[str, Implementation]
    check: Callable[[Any], None]
    read_bytes: int = 0
    written_bytes: int = 0
    floor: Implementation | None = None
    note: str = ""


@dataclass(frozen=True)
class Case:
    """One row of the table. `build` runs only if the row is selected.

    Attributes:
        op: The public function, as `--only` names it.
        table: The title of the table that the row stands in.
        name: The row's label.
        group: Rows of a table that share a group get a geometric mean under this name.
        missing: Peers that are not installed.
    """

    op: str
    table: str
    name: str
    build: Callable[[], Contest]
    group: str | None = None
    missing: tuple[str, ...] = ()
