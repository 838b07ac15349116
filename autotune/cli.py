"""Tunes the calls of a workload ahead of time, and looks after the folder of tuned configs and compiled code."""

import argparse
import importlib
import importlib.util
import math
import os
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from . import cache_commands, devices, environment, gpus, offline, replay, settings, workload_files
from .workloads import MOST_FILE_BYTES

_EPILOG = """\
example:
  FANOUT_RECORD=calls.jsonl python train.py            record the calls
  FANOUT_CACHE_DIR=tuned %(prog)s warm calls.jsonl
  FANOUT_CACHE_DIR=tuned FANOUT_TUNE=cached python serve.py

The folder is FANOUT_CACHE_DIR, else $XDG_CACHE_HOME/fanout-ops, else ~/.cache/fanout-ops.
Exit codes: 0 done, 1 something failed or is missing, 2 bad usage or a bad file."""

_LINES = f"""\
A workload is JSON Lines of at most {MOST_FILE_BYTES >> 20} MiB, recorded with FANOUT_RECORD=FILE or typed:
  {{"op": "segment_reduce", "reduce": "max", "dtype": "float32", "rows": 1e6, "segments": 60000, "features": 64}}"""


class _UsageError(Exception):
    """Ends the command with exit code 2."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    os.environ.pop(settings.RECORD.name, None)  # Or the replayed calls would be recorded.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return 0 if _dispatch(console, arguments) else 1
    except (_UsageError, workload_files.BadWorkloadError) as error:
        print(error, file=sys.stderr)
        return 2
    except OSError as error:
        print(f"{error.filename}: {error.strerror}" if error.filename else error, file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted. What was finished is stored.", file=sys.stderr)
    return 1


def _dispatch(console: Console, arguments: argparse.Namespace) -> bool:
    if arguments.command == "env":  # A bad setting is among the things to report.
        return environment.show(console, _library())
    try:
        settings.TUNE.get()  # No command obeys it, but the servers that share this environment will.
    except RuntimeError as error:
        raise _UsageError(error) from error
    folder = settings.cache_dir()
    match arguments.command:
        case "warm":
            deadline = time.monotonic() + arguments.budget
            device = _device(arguments.device)
            return replay.warm(console, _lines(arguments, device), device, folder, deadline)
        case "verify":
            device = _device(arguments.device)
            return replay.verify(console, _lines(arguments, device), device, folder)
        case "precompile":
            if importlib.util.find_spec("triton") is None:
                raise OSError("precompile needs Triton, which is not installed; `fanout-ops[triton]` brings it")
            os.environ.pop("TRITON_INTERPRET", None)  # Kernels that are defined under it cannot be compiled.
            lines = _lines(arguments, torch.device("cpu"))
            with _library().use_backend("triton"):
                return replay.precompile(console, lines, arguments.target)
        case "show":
            return cache_commands.show(console, folder, arguments.json)
        case "merge":
            if absent := [source for source in arguments.sources if not source.is_dir()]:
                raise _UsageError(f"{absent[0]}: expected a folder of entries")
            return cache_commands.merge(console, folder, arguments.sources)
        case _:
            _library()
            return cache_commands.prune(console, folder, arguments.dry_run)


def _library() -> Any:
    """Has every kernel and workload line registered. This is all that the package knows of `ops`."""
    try:
        return importlib.import_module("ops._kernels")
    except ModuleNotFoundError as error:
        if error.name != "ops._kernels":
            raise
        raise _UsageError(f"{sys.modules['ops']} hides the `ops` of fanout-ops; run from another folder") from error


def _lines(arguments: argparse.Namespace, device: torch.device) -> list[workload_files.Line]:
    presets = {path.stem: path for path in sorted(_library().PRESETS.glob("*.jsonl"))}
    if unknown := [name for name in arguments.preset if name not in presets]:
        raise _UsageError(f"--preset {unknown[0]}: expected one of {', '.join(presets)}")
    paths = [*arguments.workloads, *(presets[name] for name in arguments.preset)]
    if not paths:
        raise _UsageError(f"{arguments.command} needs a workload file, or --preset with one of {', '.join(presets)}")
    if arguments.max_memory is not None:
        return workload_files.read(paths, arguments.max_memory * 2**30)
    # Half, because tuning holds the default's result beside each candidate's.
    return workload_files.read(paths, (devices.memory(device) or 2**34) / 2)


def _device(name: str | None) -> torch.device:
    known = {"cpu": torch.device("cpu")} | {f"cuda:{index}": gpu.device for index, gpu in enumerate(gpus.all_gpus())}
    name = (name or ("cuda" if "cuda:0" in known else "cpu")).strip().lower()
    if (device := known.get("cuda:0" if name == "cuda" else name)) is None:
        raise _UsageError(f"--device {name}: expected one of this machine's devices: {', '.join(known)}")
    return device


def _amount(text: str) -> float:
    try:
        if (amount := float(text)) >= 0:
            return amount
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number that is not negative, got {text!r}")


def _target(text: str) -> str:
    try:
        return offline.check_target(text.strip().lower())
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    program = "python -m autotune" if Path(sys.argv[0]).name == "__main__.py" else "fanout-autotune"
    parser = argparse.ArgumentParser(program, description=__doc__, epilog=_EPILOG, formatter_class=layout)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, details: str, *, replays: bool = False) -> argparse.ArgumentParser:
        description = f"{purpose[0].upper()}{purpose[1:]}.\n{details}"
        one = commands.add_parser(name, help=purpose, description=description, formatter_class=layout)
        if replays:
            one.epilog = _LINES
            one.add_argument("workloads", nargs="*", type=Path, metavar="WORKLOAD.jsonl", help="files of calls")
            presets = "gnn, pooling, kv-cache or moe: a workload that comes with the library; may be repeated"
            one.add_argument("--preset", action="append", default=[], type=str.lower, metavar="NAME", help=presets)
            memory = "the most that one line may need (default: half of the device's memory)"
            one.add_argument("--max-memory", type=_amount, metavar="GIB", help=memory)
        return one

    details = "Calls that are already stored are skipped, so running it again resumes."
    warm = command("warm", "tune each call, and store its best config and its CPU code", details, replays=True)
    details = "Nothing is measured or stored. The exit code is 1 if a call would miss."
    verify = command("verify", "check that each call has its config and CPU code stored", details, replays=True)
    for one in (warm, verify):
        one.add_argument("--device", metavar="DEV", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    budget = "stop after this long, with exit code 1 if lines are left"
    warm.add_argument("--budget", type=_amount, default=math.inf, metavar="SECONDS", help=budget)

    details = "It needs no GPU. The kernels go to TRITON_CACHE_DIR, which must have the same path where they are used."
    precompile = command("precompile", "compile each call's Triton kernels for a GPU", details, replays=True)
    precompile.add_argument("--target", required=True, type=_target, help="such as cuda:80, cuda:90 or hip:gfx942")

    show = command("show", "list the stored configs", "The gain is the default config's time over the stored one's.")
    show.add_argument("--json", action="store_true", help="print a JSON list of the entries")

    details = "Of two for one call, the faster stays. Compiled code is not copied; `warm` makes it."
    merge = command("merge", "copy other folders' configs into this one", details)
    merge.add_argument("sources", nargs="+", type=Path, metavar="DIR", help="folders of entries; they are not changed")

    details = "Entries of other devices, other compiler versions, unknown kernels and newer formats stay."
    prune = command("prune", "remove configs and code that are damaged, or of kernels that have changed", details)
    prune.add_argument("--dry-run", action="store_true", help="only list what would be removed")

    command(
        "env", "print what a bug report needs", "Versions, the processor, devices, back ends, folders and variables."
    )
    return parser
