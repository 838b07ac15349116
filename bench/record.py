"""Writes the files in `bench/results`, and then the manual's tables: `python -m bench.record MACHINE [STAGE ...]`.

Each stage is a process with a file of its own, so one that dies loses no other. It replaces that file only if it
succeeds, and otherwise leaves its rows in one that ends in `.partial`.
"""

import argparse
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "bench/results"


class Stage(NamedTuple):
    command: str  # Python's arguments.
    file: str = "{machine}-{stage}.json"


def _timed(family: str, options: str = "") -> Stage:
    return Stage(f"bench/run.py --only {family} {options}")


def _modelled(family: str, options: str = "") -> Stage:
    return Stage(f"bench/run.py --model --quick --only {family} {options}", f"model/{family}.json")


def _table(script: str, options: str = "") -> Stage:
    return Stage(f"-m bench.{script} {options}", "tables/{stage}.json")


# Those with headlines come first. The manual has their rows in this order.
TIMED = {
    "segments": _timed("segments"),
    "quantized": _timed("quantized"),
    "experts": _timed("experts"),
    "graphs": _timed("graphs"),
    "attention": _timed("attention"),
    "generation": _timed("generation"),
    "calls": _timed("calls"),
    "host": _timed("host"),
    "scatter": _timed("scatter"),
    "granite": _timed("granite"),
    "tuning": _timed("tuning"),
    "scaling": _timed("scaling", "--quick"),
    "branching": _timed("branching", "--match 'switch, '"),
    "training": _timed("training"),
    "layers-molecules": _timed("layers", "--match molecules"),
    "layers": _timed("layers", "--match 'on 200,000 edges'"),
    "layers-one-thread": _timed("layers", "--match 'one thread'"),
    "layers-large": _timed("layers", "--match 'on 2,000,000 edges' --quick"),
    "widths": _timed("widths", "--quick"),
    "startup": Stage("-m bench.startup", "tables/{stage}-{machine}.json"),
}
# These time nothing, so all machines share their files.
UNTIMED = {
    "model-segments": _modelled("segments", "--headlines"),
    "model-quantized": _modelled("quantized"),
    "model-experts": _modelled("expert_token"),
    "model-graphs": _modelled("graphs"),
    "model-attention": _modelled("attention", "--match 32,768"),
    "stalls": _table("stalls"),
    "rounding": _table("rounding"),
    "cache-1": _table("generation"),
    "cache-2": _table("generation", "--schemes int8 int4 --outliers"),
    "cache-3": _table("generation", "--schemes int8 int4 --passages 2 --prompt 1 --tokens 255"),
    "cache-4": _table("generation", "--schemes int8 int4 --passages 2 --prompt 1 --tokens 255 --outliers"),
    "cache-5": _table(
        "generation", "--schemes int8 int4 --passages 2 --model ibm-granite/granite-3.1-1b-a400m-instruct"
    ),
}
STAGES = TIMED | UNTIMED


def _record(machine: str, name: str) -> bool:
    stage = STAGES[name]
    path = RESULTS / stage.file.format(machine=machine, stage=name)
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    print(f"{name}: python {stage.command}", flush=True)
    start = time.monotonic()
    command = [sys.executable, *shlex.split(stage.command), "--json", str(partial)]
    code = subprocess.run(command, cwd=ROOT, check=False).returncode
    if code == 0:
        partial.replace(path)
    print(f"{name}: exit code {code} after {time.monotonic() - start:.0f} s", flush=True)
    return code == 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"By default: {', '.join(TIMED)}. On request: {', '.join(UNTIMED)}."
    )
    parser.add_argument("machine", metavar="MACHINE", help="how the names of its files start, such as epyc-zen-3")
    parser.add_argument("stages", metavar="STAGE", nargs="*", default=list(TIMED))
    arguments = parser.parse_args(argv)
    if arguments.machine in STAGES or not re.fullmatch(r"\w[\w-]*", arguments.machine):
        parser.error(f"{arguments.machine}: expected a name for this machine first, of letters, digits and hyphens")
    if unknown := [name for name in arguments.stages if name not in STAGES]:
        parser.error(f"{unknown[0]}: expected one of {', '.join(STAGES)}")
    failed = [name for name in arguments.stages if not _record(arguments.machine, name)]
    if failed:
        print(f"These stages failed, and their files are as before: {' '.join(failed)}", file=sys.stderr)
    code = subprocess.run([sys.executable, "-m", "bench.publish"], cwd=ROOT, check=False).returncode
    return 1 if failed else code


if __name__ == "__main__":
    sys.exit(main())
