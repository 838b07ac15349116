"""Times this library against its peers and the memory floor, after checking every result."""

import argparse
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])  # Run from a bare checkout, and keep bench/ itself off the path.

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from bench import report
from bench.case import Case, Options
from bench.lengths import read_lengths
from bench.measure import Row, WrongResultError, measure

USUAL = ("segments", "quantized", "branching", "tuning", "training")
FAMILIES = (*USUAL, "scaling")  # That one needs 8 GB of memory.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer cases and samples: under a minute once compiled")
    parser.add_argument("--only", metavar="NAME", help=f"one of {', '.join(FAMILIES)}, or the name of an op")
    parser.add_argument("--match", metavar="TEXT", default="", help="only rows whose title or label holds this text")
    parser.add_argument("--device", metavar="DEV", help="default: cuda if there is a GPU, else cpu")
    parser.add_argument(
        "--lengths", metavar="FILE", type=Path, help="your own segment lengths: .npy, or text with a column of integers"
    )
    parser.add_argument("--json", metavar="FILE", type=Path, help="write every timing as JSON")
    parser.add_argument("--plot", metavar="FILE", type=Path, help="write a plot of the speed-ups (needs matplotlib)")
    return parser


def _options(arguments: argparse.Namespace) -> Options:
    """Raises `ValueError` now for whatever would otherwise fail after minutes of measuring."""
    name = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.zeros(1, device=name).device
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {name}: {str(error).splitlines()[0]}") from error
    for path in filter(None, (arguments.json, arguments.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: expected a file in a folder that exists")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib")
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise ValueError(f"--plot {arguments.plot}: expected a name that ends in .png, .svg, .pdf or .jpg")
    return Options(device, arguments.quick, read_lengths(arguments.lengths) if arguments.lengths else None)


def _select(options: Options, only: str | None, match: str) -> list[Case]:
    families = [only] if only in FAMILIES else USUAL if options.lengths is None else ["segments"]
    cases = [case for family in families for case in importlib.import_module(f"bench.{family}").cases(options)]
    if only is not None and only not in FAMILIES:
        known = dict.fromkeys([*FAMILIES, *(case.op for case in cases)])
        if only not in known:
            raise ValueError(f"--only {only}: expected one of {', '.join(known)}")
        cases = [case for case in cases if case.op == only]
    cases = [case for case in cases if match in f"{case.table}, {case.name}"]
    if not cases:
        raise ValueError(f"--match {match}: no row has this in its title or label")
    return cases


def _measure_all(cases: Sequence[Case], options: Options) -> list[Row]:
    rows = []
    console = Console(stderr=True)
    # No thread redraws the bar, as it would take a core from the timings.
    columns = (MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, completed=done, description=f"{case.table}, {case.name}", refresh=True)
            if not console.is_terminal:
                print(f"{done + 1}/{len(cases)} {case.table}, {case.name}", file=sys.stderr, flush=True)
            torch.manual_seed(0)
            try:
                rows.append(measure(case, options.device, options.quick))
            except KeyboardInterrupt:
                print(f"Interrupted after {done} of {len(cases)} rows.", file=sys.stderr)
                break
    return rows


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    try:
        options = _options(arguments)
        cases = _select(options, arguments.only, arguments.match)
    except ValueError as error:
        parser.error(str(error))
    try:
        rows = _measure_all(cases, options)
    except WrongResultError as error:
        print(f"Wrong result: {error}", file=sys.stderr)
        return 1
    facts, missing = report.machine(options.device), {name for case in cases for name in case.missing}
    report.print_tables(Console(width=None if sys.stdout.isatty() else 120), rows, facts, missing)
    if arguments.json:
        report.write_json(arguments.json, rows, facts, missing)
    if arguments.plot:
        report.write_plot(arguments.plot, rows, facts)
    return 0 if len(rows) == len(cases) else 130


if __name__ == "__main__":
    sys.exit(main())
