"""Shows the measured rows: as tables, as JSON and as a plot."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from autotune import devices

from .measure import ATEN, FLOOR, OURS, Row

_Key = TypeVar("_Key")
_Row = TypeVar("_Row")


def machine(device: torch.device) -> dict[str, str]:
    """The hardware, versions and settings that the figures depend on."""
    facts = {"cpu": devices.processor(), "threads": str(torch.get_num_threads())}
    if device.type == "cuda":
        facts["gpu"] = torch.cuda.get_device_name(device)
    facts |= {"device": str(device), "python": platform.python_version()}
    for package in ("torch", "triton", "numba", "torch_scatter", "torch_geometric"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    if pages := re.search(r"\[(\w+)\]", devices.read_text("/sys/kernel/mm/transparent_hugepage/enabled")):
        facts["huge pages"] = pages[1]
    settings = ("FANOUT_BACKEND", "FANOUT_TUNE", "THP_MEM_ALLOC_ENABLE", "TRITON_INTERPRET")
    return facts | {name: os.environ[name] for name in settings if os.environ.get(name)}


def grouped(rows: Iterable[_Row], key: Callable[[_Row], _Key]) -> dict[_Key, list[_Row]]:
    groups: dict[_Key, list[_Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def _mean_ratio(ratios: Iterable[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio is not None]
    if not known:
        return ""
    mean = statistics.geometric_mean(known)
    return f"[{'green' if mean >= 1 else 'red'}]{mean:.{2 if mean < 10 else 1}f}×[/]"


def _ratios(rows: Sequence[Row]) -> tuple[str, str]:
    return _mean_ratio(row.ratio(ATEN) for row in rows), _mean_ratio(row.ratio(row.fastest_peer) for row in rows)


def print_tables(console: Console, rows: Sequence[Row], facts: dict[str, str], missing: Iterable[str]) -> None:
    for title, members in grouped(rows, lambda row: row.table).items():
        table = Table("case", title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
        host = ["host"] * (members[0].timings[OURS].host is not None)
        for heading in ("median", *host, "spread", "GB/s", "of floor", "vs ATen", "vs peer"):
            table.add_column(heading, justify="right", no_wrap=True)
        table.add_column("fastest peer")
        for row in members:
            ours, floor = row.timings[OURS], row.ratio(FLOOR)
            table.add_row(
                row.name,
                *(_duration(seconds) for seconds in (ours.median, ours.host) if seconds is not None),
                f"±{(ours.high - ours.low) / 2 / ours.median:.0%}",
                f"{row.moved_bytes / ours.median / 1e9:.1f}" if row.moved_bytes else "",
                f"{floor:.0%}" if floor else "",
                *_ratios([row]),
                row.fastest_peer,
            )
        for group, alike in grouped(members, lambda row: row.group).items():
            if group is not None and len(alike) > 1:
                table.add_row(f"geometric mean: {group}", *[""] * (4 + len(host)), *_ratios(alike), style="bold")
        console.print(table)
        for row in members:
            if row.note:
                console.print(f"{row.name}: {row.note}", markup=False, highlight=False)
    for row in rows:
        for peer, reason in row.wrong.items():
            console.print(f"{row.table}, {row.name}: {peer} is wrong: {reason[:200]}", markup=False)
    if missing := sorted(missing):
        console.print(f"Not installed, so not measured: {', '.join(missing)}.")
    if "gpu" in facts:
        console.print("The median is the device's time from a cold L2 cache; host is the time until the call returns.")
    console.print("Spread is half the interquartile range. A ratio is the other's median over ours.")
    console.print(", ".join(f"{name}: {value}" for name, value in facts.items()), highlight=False)


def write_json(path: Path, rows: Sequence[Row], facts: dict[str, str], missing: Iterable[str]) -> None:
    entries = [
        dataclasses.asdict(row)
        | {
            "share_of_floor": row.ratio(FLOOR),
            "ratio_to_aten": row.ratio(ATEN),
            "fastest_peer": row.fastest_peer,
            "ratio_to_fastest_peer": row.ratio(row.fastest_peer),
        }
        for row in rows
    ]
    path.write_text(json.dumps({"machine": facts, "missing": sorted(missing), "rows": entries}, indent=1) + "\n")


def write_plot(path: Path, rows: Sequence[Row], facts: dict[str, str]) -> None:
    """One line for each table, with a dot for each of its rows."""
    from matplotlib.figure import Figure

    tables = grouped(rows, lambda row: row.table)
    figure = Figure(figsize=(9, 1.6 + 0.36 * len(tables)), layout="constrained")
    axes = figure.subplots()
    series: dict[str, tuple[float, Callable[[Row], float | None]]] = {
        "against ATen": (-0.14, lambda row: row.ratio(ATEN)),
        "against the fastest peer": (0.14, lambda row: row.ratio(row.fastest_peer)),
    }
    for label, (shift, ratio) in series.items():
        dots = [(ratio(row), line + shift) for line, members in enumerate(tables.values()) for row in members]
        axes.scatter([x for x, _ in dots if x], [y for x, y in dots if x], s=22, alpha=0.7, linewidths=0, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(tables)), list(tables))
    axes.set_ylim(len(tables) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.3)
    axes.set_xlabel("speed-up, one dot a case")
    hardware = facts.get("gpu") or f"{facts['cpu']}, {facts['threads']} threads"
    axes.set_title(f"fanout-ops on {hardware}, torch {facts['torch']}", fontsize=10)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
