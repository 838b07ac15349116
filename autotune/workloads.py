"""The registry of workload lines: one dataclass for each op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar, dataclass_transform

import torch

MOST_FILE_BYTES = 16 << 20


class Workload(Protocol):
    """One call of an op, described by its sizes, dtypes and options."""

    def nbytes(self) -> int:
        """The memory that `run` needs."""

    def run(self, device: torch.device) -> None:
        """Makes realistic inputs and makes the call. Under `precompile` the kernels' results are garbage."""


_Class = TypeVar("_Class", bound=type[Workload])

CLASSES: dict[str, type[Workload]] = {}


@dataclass_transform(kw_only_default=True, frozen_default=True)
def workload(op: str) -> Callable[[_Class], _Class]:
    """Makes a class a frozen dataclass, and registers it as the line for `op`.

    Its fields are the line's keys: `int`, `bool`, `str`, `Literal[...]`, `torch.dtype` or `tuple[int, ...]`, each
    optionally `| None` or with a default. Its `__post_init__` raises `ValueError` for a bad line.
    """

    def register(cls: _Class) -> _Class:
        CLASSES[op] = cls if "__dataclass_fields__" in vars(cls) else dataclass(cls, frozen=True, kw_only=True)
        return cls

    return register
