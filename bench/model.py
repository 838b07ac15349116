"""Runs a case's compiled sm_90 kernels in the PTX executor, and models their time on an H100. Nothing is timed."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import triton
from rich import box
from rich.console import Console
from rich.table import Table

import ops
from tests.support.ptx import cost, execute
from tests.support.ptx.cost import BYTES_PER_US

from .case import Case
from .measure import WrongResultError
from .report import grouped

LABEL = "H100 model, not a measurement"

_SAMPLED_BLOCKS = 256


@dataclasses.dataclass(frozen=True)
class Row:
    """Times are in µs, summed over the launches."""

    op: str
    table: str
    name: str
    launches: int
    time: float
    efficiency: float  # The time in which the least bytes would move, over `time`.
    bound: str  # Of the launch that takes longest: `memory`, `issue` or `latency`.
    traffic: float  # The bytes moved, over the least.
    alu: float  # The time of the half-rate pipe, over the memory time.


def model(case: Case, quick: bool) -> Row:
    """With `quick`, only a sample of each grid runs, and so the result cannot be checked."""
    contest = case.build()
    with ops.use_backend("triton"), execute("cuda:90", _SAMPLED_BLOCKS if quick else None) as launches:
        result = contest.ours()
    if not quick:
        try:
            contest.check(result)
        except AssertionError as error:
            raise WrongResultError(f"{case.title}: {error}") from error
    costs = [cost(launch) for launch in launches]
    floor = (contest.read_bytes + contest.written_bytes) / BYTES_PER_US
    time, memory, alu = (sum(getattr(each, part) for each in costs) for part in ("time", "memory_time", "alu_time"))
    longest = max(costs, key=lambda each: each.time)
    bound = max(("memory", "issue", "latency"), key=lambda part: getattr(longest, f"{part}_time"))
    return Row(case.op, case.table, case.name, len(costs), time, floor / time, bound, memory / floor, alu / memory)


def print_tables(console: Console, rows: Sequence[Row], quick: bool) -> None:
    for title, members in grouped(rows, lambda row: row.table).items():
        table = Table("case", title=f"{title} ({LABEL})", title_justify="left", box=box.SIMPLE_HEAD)
        for heading in ("launches", "modelled µs", "modelled efficiency", "bound by", "traffic", "ALU / memory"):
            table.add_column(heading, justify="right", no_wrap=True)
        for row in members:
            figures = (f"{row.time:.1f}", f"{row.efficiency:.0%}", row.bound, f"{row.traffic:.2f}×", f"{row.alu:.2f}")
            table.add_row(row.name, str(row.launches), *figures)
        console.print(table)
    console.print(
        f"{LABEL}: lower bounds on our kernels' time, without launch overhead or torch's own ops. Efficiency is "
        f"against {BYTES_PER_US / 1e6:g} TB/s, for the least bytes of the call; traffic is the bytes moved over "
        f"those. Compiled by Triton {triton.__version__}, run {'on a sample of each grid' if quick else 'in full'}.",
        highlight=False,
    )


def write_json(path: Path, rows: Sequence[Row], quick: bool) -> None:
    facts = {"model": LABEL, "triton": triton.__version__, "sampled": quick}
    path.write_text(json.dumps(facts | {"rows": list(map(dataclasses.asdict, rows))}, indent=1) + "\n")
