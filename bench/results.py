"""What the benchmark measured, and its form as JSON."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from autotune import devices, gpus

from . import heap
from .measure import ATEN, FLOOR, Row, Timing

_SETTINGS = (
    *("FANOUT_BACKEND", "FANOUT_TUNE", "TRITON_INTERPRET", "THP_MEM_ALLOC_ENABLE"),
    *("ATEN_CPU_CAPABILITY", "FBGEMM_ENABLE_INSTRUCTIONS"),
)


@dataclass
class Results:
    """Each run is one process.

    Attributes:
        machine: The hardware, versions and settings that the figures depend on.
        missing: Peers and data that are not installed, and what else a row needed.
        rows: The first run, of all cases.
        more_runs: Further runs of the cases that have a headline.
        default_heap: A run of those in a default process.
    """

    machine: dict[str, str]
    missing: list[str]
    rows: list[Row] = field(default_factory=list)
    more_runs: list[list[Row]] = field(default_factory=list)
    default_heap: list[Row] = field(default_factory=list)

    @property
    def hardware(self) -> str:
        return self.machine.get("gpu") or f"{self.machine['cpu']}, {self.machine['threads']} threads"

    @property
    def what_is_missing(self) -> str:
        return f"Missing here, so not measured: {'; '.join(self.missing)}."

    def write(self, path: Path) -> None:
        """One row a line."""
        text = json.dumps(vars(self), default=_entry, ensure_ascii=False)
        path.write_text(text.replace('{"op": ', '\n{"op": ') + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> "Results":
        fields = json.loads(path.read_bytes())
        rows, default, *runs = (
            [*map(_row, run)] for run in (fields["rows"], fields["default_heap"], *fields["more_runs"])
        )
        return cls(fields["machine"], fields["missing"], rows, runs, default)


def _entry(row: Row) -> dict[str, Any]:
    ratios = {"share_of_floor": row.ratio(FLOOR), "ratio_to_aten": row.ratio(ATEN)}
    peer = {"fastest_peer": row.fastest_peer, "ratio_to_fastest_peer": row.ratio(row.fastest_peer)}
    return dataclasses.asdict(row) | ratios | peer


def _row(entry: dict[str, Any]) -> Row:
    entry["timings"] = {name: Timing(**timing) for name, timing in entry["timings"].items()}
    return Row(*(entry[each.name] for each in dataclasses.fields(Row)))


def machine(device: torch.device) -> dict[str, str]:
    facts = {"cpu": devices.processor(), "threads": str(torch.get_num_threads())}
    facts |= {"gpu": gpu.name()} if (gpu := gpus.gpu_of(device)) else {"heap": heap.current()}
    facts |= {"device": str(device), "python": platform.python_version()}
    for package in ("torch", "triton", "llvmlite", "torch_scatter", "torch_geometric"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    if pages := re.search(r"\[(\w+)\]", devices.read_text("/sys/kernel/mm/transparent_hugepage/enabled")):
        facts["huge pages"] = pages[1]
    return facts | {name: os.environ[name] for name in _SETTINGS if os.environ.get(name)}
