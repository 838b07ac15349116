"""Times this library against its peers and the memory floor, after checking every result."""

import argparse
import contextlib
import importlib
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

sys.path[0] = str(Path(__file__).resolve().parents[1])  # Run from a bare checkout, and keep bench/ itself off the path.

from bench import heap

if __name__ == "__main__":
    heap.arrange()

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from autotune import devices
from bench import report, results
from bench.case import Case, Options, is_installed
from bench.lengths import read_lengths
from bench.measure import Row, WrongResultError, measure
from bench.results import Results
from bench.tables import writable

USUAL = (
    "segments",
    "graphs",
    "scatter",
    "quantized",
    "attention",
    "experts",
    "branching",
    "calls",
    "tuning",
    "training",
)
# On request only: `generation` and `granite` download models, `host` needs Triton and a C compiler, and the others
# take long or need much memory.
FAMILIES = (*USUAL, "generation", "granite", "decoding", "host", "layers", "widths", "scaling")
MODELLED = ("segments", "graphs", "quantized", "attention", "expert_token")  # The model knows no tensor cores.

_Row = TypeVar("_Row")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, parents=[heap.OPTIONS])
    parser.add_argument("--quick", action="store_true", help="a first look, on one screen; or fewer samples")
    parser.add_argument("--only", metavar="NAME", help=f"one of {', '.join(FAMILIES)}, or the name of an op")
    parser.add_argument("--match", metavar="TEXT", default="", help="only rows whose title or label holds this text")
    parser.add_argument("--device", metavar="DEV", help="default: cuda if there is a GPU, else cpu")
    parser.add_argument(
        "--lengths", metavar="FILE", type=Path, help="your own segment lengths: .npy, or text with a column of integers"
    )
    parser.add_argument("--scale", metavar="N", type=int, default=1, help="make the large cases N times as large")
    parser.add_argument("--runs", metavar="N", type=int, default=1, help="measure the headlines in N processes")
    parser.add_argument("--headlines", action="store_true", help="only the rows behind the headlines, in one process")
    parser.add_argument("--model", action="store_true", help="time nothing, and model the GPU kernels on an H100")
    parser.add_argument("--rehearse", action="store_true", help="a GPU's cases, over a driver that runs no kernel")
    parser.add_argument("--json", metavar="FILE", type=writable, help="write every timing as JSON")
    parser.add_argument(
        "--plot", metavar="FILE", type=writable, help="write a plot of the speed-ups (needs matplotlib)"
    )
    return parser


def _options(arguments: argparse.Namespace) -> Options:
    """Raises `ValueError` now for whatever would otherwise fail after minutes of measuring."""
    for option in ("scale", "runs"):
        if (count := getattr(arguments, option)) < 1:
            raise ValueError(f"--{option} {count}: expected at least 1")
    if arguments.model:
        if arguments.plot or arguments.rehearse or arguments.device not in (None, "cpu"):
            raise ValueError("--model runs on the CPU, and draws no plot")
        if not is_installed("triton"):
            raise ValueError("--model needs Triton")
        os.environ.pop("TRITON_INTERPRET", None)  # Kernels that are defined under it cannot be compiled.
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    name = "cpu" if arguments.model or arguments.rehearse else arguments.device or usual
    try:
        device = torch.zeros(1, device=name).device
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {name}: {str(error).splitlines()[0]}") from error
    if arguments.plot and not is_installed("matplotlib"):
        raise ValueError("--plot needs matplotlib")
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise ValueError(f"--plot {arguments.plot}: expected a name that ends in .png, .svg, .pdf or .jpg")
    lengths = read_lengths(arguments.lengths) if arguments.lengths else None
    return Options(device, arguments.quick and not arguments.model, lengths, arguments.scale)


def _is_first_look(options: Options, arguments: argparse.Namespace) -> bool:
    return options.quick and not (arguments.only or arguments.match or arguments.lengths)


def _select(options: Options, arguments: argparse.Namespace) -> list[Case]:
    only = arguments.only
    match = arguments.match
    offered, usual = (MODELLED, MODELLED) if arguments.model else (FAMILIES, USUAL)
    families = [only] if only in offered else usual if options.lengths is None else ["segments"]
    if only == "branching":  # The flag covers the experts too.
        families = ["experts", *families]
    cases = [case for family in families for case in importlib.import_module(f"bench.{family}").cases(options)]
    if arguments.model:  # Much of a model's step is torch's.
        cases = [case for case in cases if case.op != "accelerate" and not (case.sorts and arguments.quick)]
    if only is not None and only not in offered:
        known = dict.fromkeys([*offered, *(case.op for case in cases)])
        if only not in known:
            raise ValueError(f"--only {only}: expected one of {', '.join(known)}")
        cases = [case for case in cases if case.op == only]
    cases = [case for case in cases if match in case.title]
    if not cases:
        raise ValueError(f"--match {match}: no row has this in its title or label")
    cases = [case for case in cases if case.is_first_look or not _is_first_look(options, arguments)]
    return [case for case in cases if case.headline or not arguments.headlines]


def _run_all(
    cases: Sequence[Case], run: Callable[[Case], _Row], path: Path | None, write: Callable[[Path, list[_Row]], None]
) -> tuple[list[_Row], int]:
    """The rows and the exit code. The rows are written after each case, and one that fails loses no other."""
    rows: list[_Row] = []
    code = 0
    most_held = (devices.memory(torch.device("cpu")) or 0) // 4
    console = Console(stderr=True)
    # No thread redraws the bar, as it would take a core from the timings.
    columns = (MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, completed=done, description=case.title, refresh=True)
            if not console.is_terminal:
                print(f"{done + 1}/{len(cases)} {case.title}", file=sys.stderr, flush=True)
            if done and case.table != cases[done - 1].table:
                heap.release(most_held)  # What tables leave behind adds up, but paging it in again is slow.
            torch.manual_seed(0)
            try:
                rows.append(run(case))
            except KeyboardInterrupt:
                print(f"Interrupted after {done} of {len(cases)} rows.", file=sys.stderr)
                return rows, code or 130
            except WrongResultError as error:
                print(f"Wrong result: {error}", file=sys.stderr)
                code = 1
            except Exception:
                print(f"{case.title} failed:\n{traceback.format_exc()}", file=sys.stderr)
                code = 1
            if path:
                write(path, rows)
    return rows, code


def _run_again(arguments: argparse.Namespace, heap_mode: str) -> tuple[list[Row], int]:
    """The rows behind the headlines, from a new process with that heap, and its exit code."""
    names = ("only", "match", "device", "lengths", "scale")
    given = [f"--{name}={value}" for name in names if (value := getattr(arguments, name))]
    print(f"The headlines again, with a {heap_mode} heap", file=sys.stderr)
    heap.release()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.json")
        command = [
            sys.executable,
            __file__,
            *given,
            *["--quick"] * arguments.quick,
            "--headlines",
            f"--heap={heap_mode}",
        ]
        code = subprocess.run([*command, f"--json={path}"], stdout=subprocess.DEVNULL, check=False).returncode
        return Results.read(path).rows if code == 0 else [], code


def _missing(cases: Sequence[Case]) -> list[str]:
    names = sorted({name for case in cases for name in case.missing})
    left_out = report.grouped((case for case in cases if case.lacks), lambda case: case.lacks)
    for lacking, members in left_out.items():
        tables = report.grouped(members, lambda case: case.table)
        rows = (f"{' / '.join(case.name for case in own)} in “{table}”" for table, own in tables.items())
        names.append(f"{lacking}, for {' and '.join(rows)}")
    return names


def _measure(console: Console, cases: Sequence[Case], options: Options, arguments: argparse.Namespace) -> int:
    facts = results.machine(options.device) | ({"scale": str(options.scale)} if options.scale > 1 else {})
    missing = _missing(cases)
    rows, code = _run_all(
        [case for case in cases if not case.lacks],
        lambda case: measure(case, options.device, options.quick, has_values=not arguments.rehearse),
        arguments.json,
        lambda path, rows: Results(facts, missing, rows).write(path),
    )
    found = Results(facts, missing, rows)
    if any(row.headline for row in rows) and not (arguments.headlines or arguments.rehearse):
        for heap_mode in [arguments.heap] * (arguments.runs - 1) + [heap.DEFAULT] * (facts.get("heap") == heap.WARM):
            try:
                rows, code = ([], code) if code else _run_again(arguments, heap_mode)
            except KeyboardInterrupt:
                rows = []
                code = 130
            if heap_mode != arguments.heap:
                found.default_heap = rows
            elif rows:
                found.more_runs.append(rows)
    if arguments.json:
        found.write(arguments.json)
    (report.print_first_look if _is_first_look(options, arguments) else report.print_tables)(console, found)
    if arguments.plot:
        report.write_plot(arguments.plot, found)
    return code


def _model(console: Console, cases: Sequence[Case], arguments: argparse.Namespace) -> int:
    from bench import model

    rows, code = _run_all(
        cases,
        lambda case: model.model(case, arguments.quick),
        arguments.json,
        lambda path, rows: model.write_json(path, rows, arguments.quick),
    )
    model.print_tables(console, rows, arguments.quick)
    return code


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    console = Console(width=None if sys.stdout.isatty() else 120)
    with contextlib.ExitStack() as stack:
        try:
            options = _options(arguments)
            if arguments.rehearse:
                from tests.support.driver import stand_in

                stack.enter_context(stand_in("cuda:90", counts_syncs=False))
                console.print("A rehearsal: no kernel of ours runs, so no result is checked and no time counts.")
            cases = _select(options, arguments)
        except ValueError as error:
            parser.error(str(error))
        return _model(console, cases, arguments) if arguments.model else _measure(console, cases, options, arguments)


if __name__ == "__main__":
    sys.exit(main())
