"""Shows the results in the terminal, and as a plot."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from .headlines import headlines, mean, percent, summary, times, to_aten, to_peer
from .measure import FLOAT32, FLOOR, OURS, Row
from .results import Results

_Key = TypeVar("_Key")
_Row = TypeVar("_Row")


def grouped(rows: Iterable[_Row], key: Callable[[_Row], _Key]) -> dict[_Key, list[_Row]]:
    groups: dict[_Key, list[_Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def _coloured(ratio: float | None) -> str:
    return f"[{'green' if ratio >= 1 else 'red'}]{times(ratio)}[/]" if ratio else ""


def _ratios(rows: Sequence[Row]) -> tuple[str, str]:
    return _coloured(mean(map(to_aten, rows))), _coloured(mean(map(to_peer, rows)))


def _table(title: str | None, figures: Iterable[str], *words: str) -> Table:
    columns = (Column(heading, justify="right", no_wrap=True) for heading in figures)
    return Table(
        "case", *columns, *words, title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True
    )


def print_first_look(console: Console, results: Results) -> None:
    """All rows on one screen."""
    table = _table(None, ("median", "vs ATen", "vs peer"), "fastest peer")
    table.show_edge = False
    for row in results.rows:
        name = Text(f"{row.op}: {row.name}", no_wrap=True, overflow="ellipsis")
        table.add_row(name, duration(row.timings[OURS].median), *_ratios([row]), row.fastest_peer)
    console.print(table)
    _print_faults(console, results)
    console.print(f"{results.hardware}, torch {results.machine['torch']}.", highlight=False)
    console.print(summary(results), markup=False, highlight=False)


def print_tables(console: Console, results: Results) -> None:
    for title, members in grouped(results.rows, lambda row: row.table).items():
        host = ["host", "device"] * (members[0].timings[OURS].host is not None)
        table = _table(title, ("median", *host, "± IQR/2", "GB/s", "of floor", "vs ATen", "vs peer"), "fastest peer")
        for row in members:
            ours = row.timings[OURS]
            floor = row.ratio(FLOOR)
            table.add_row(
                row.name,
                *(duration(seconds) for seconds in (ours.median, ours.host, ours.device) if seconds is not None),
                f"±{(ours.high - ours.low) / 2 / ours.median:.0%}",
                f"{row.moved_bytes / ours.median / 1e9:.1f}" if row.moved_bytes else "",
                percent(floor) if floor else "",
                *_ratios([row]),
                row.fastest_peer,
            )
        for group, alike in grouped(members, lambda row: row.group).items():
            if group is not None and len(alike) > 1:
                table.add_row(f"geometric mean: {group}", *[""] * (4 + len(host)), *_ratios(alike), style="bold")
        console.print(table)
        for row in members:
            ratio = row.ratio(FLOAT32)
            against_float32 = ratio and f"{times(ratio)} our own speed in float32"
            for note in filter(None, (row.note, against_float32)):
                console.print(f"{row.name}: {note}", markup=False, highlight=False)
    if figures := headlines(results):
        title = "Headlines: geometric means of a whole run, with the range over runs"
        table = _table(title, ("vs peer", "vs ATen", "vs peer, default process"))
        for name, *ratios in figures:
            table.add_row(name, *(str(ratio or "") for ratio in ratios))
        console.print(table)
    _print_faults(console, results)
    if "gpu" in results.machine:
        console.print("The median and the ratios are wall time. Host is the time until the call returns, and device")
        console.print("that of its kernels from a cold L2 cache.")
    console.print("IQR is the interquartile range. A ratio is the other's median over ours.")
    console.print(", ".join(f"{name}: {value}" for name, value in results.machine.items()), highlight=False)
    console.print(summary(results), markup=False, highlight=False)


def _print_faults(console: Console, results: Results) -> None:
    for row in results.rows:
        for peer, reason in row.wrong.items():
            console.print(f"{row.table}, {row.name}: {peer} is wrong: {reason[:200]}", markup=False)
    if results.missing:
        console.print(results.what_is_missing, markup=False, highlight=False)


def write_plot(path: Path, results: Results) -> None:
    """One line for each table, with a dot for each of its rows."""
    from matplotlib.figure import Figure

    tables = grouped(results.rows, lambda row: row.table)
    figure = Figure(figsize=(9, 1.6 + 0.36 * len(tables)), layout="constrained")
    axes = figure.subplots()
    series = {"against ATen": (-0.14, to_aten), "against the fastest peer": (0.14, to_peer)}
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
    figure.suptitle(f"fanout-ops on {results.hardware}, torch {results.machine['torch']}", fontsize=10)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
