"""The stages of a first run on a GPU. Each runs alone within its time, and writes its results as it goes.

It uses the Python at hand and installs nothing. A stage exits with 1 if anything failed or was left undone.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]

_NO_TESTS, _OUT_OF_TIME = 5, 124  # Exit codes: pytest's, and that of `timeout`.
_GRACE_SECONDS = 15
# For each family its share of the time that those before it have left, and the row that a rehearsal runs.
_FAMILIES = {
    "segments": (0.3, "reduce_backward, 64 rows sum"),
    "graphs": (0.25, "edge_dot, 1 head"),
    "quantized": (0.3, "repeat, one token"),
    "attention": (0.4, "per token, one token"),
    "experts": (1.0, "route, 16384 rows, 8"),
}
_SANITIZERS = ("memcheck", "racecheck")


@dataclass(frozen=True)
class Stage:
    name: str
    folder: Path
    deadline: float
    shards: int
    resumes: bool
    rehearses: bool
    extra: list[str]

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def run(self, *args: Any, seconds: float | None = None, prefix: Sequence[str] = (), **environment: Any) -> int:
        """Runs Python with its output in the log. At the end of its time it gets Ctrl-C, and then is killed."""
        command = [*prefix, sys.executable, *map(str, args)]
        variables = os.environ | {name: str(value) for name, value in environment.items()}
        with (self.folder / "log.txt").open("a") as log:
            print(f"[{self.name}]", *command, file=log, flush=True)
            process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=log, stderr=log, start_new_session=True)
        try:
            return process.wait(self.seconds_left if seconds is None else seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            return _OUT_OF_TIME
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _outcomes(journal: Path) -> dict[str, dict[str, Any]]:
    lines = journal.read_text().splitlines() if journal.exists() else []
    entries = [json.loads(line) for line in lines if line.endswith("}")]  # A shard may be writing the last.
    return {entry["test"]: entry for entry in entries}


def _tests(stage: Stage, selection: Sequence[str], journal: Path, prefix: Sequence[str] = (), **variables: Any) -> bool:
    """Runs pytest in shards, as most of its time is compilation. A shard that dies goes on after the fatal test."""
    kept = [entry for entry in _outcomes(journal).values() if stage.resumes and entry["outcome"] == "passed"]
    journal.write_text("".join(json.dumps(entry) + "\n" for entry in kept))

    codes: list[int] = []

    def shard(number: int) -> None:
        options = ["-q", "-p", "no:cacheprovider", "--continue-on-collection-errors", f"--journal={journal}"]
        command = ["-m", "pytest", *options, f"--shard={number + 1}/{stage.shards}", *selection, *stage.extra]
        while True:
            begun = len(_outcomes(journal))
            code = stage.run(*command, prefix=prefix, OMP_NUM_THREADS=1, **variables)
            codes.append(code)
            if code in (0, _NO_TESTS, _OUT_OF_TIME) or len(_outcomes(journal)) == begun:
                return

    with ThreadPoolExecutor(stage.shards) as pool:
        list(pool.map(shard, range(stage.shards)))
    entries = _outcomes(journal).values()
    faulty = [entry for entry in entries if entry["outcome"] in ("failed", "unfinished")]
    for entry in faulty:
        print(entry["outcome"], entry["test"], *entry.get("message", "").splitlines()[-1:])
    print(f"{stage.name}: {dict(Counter(entry['outcome'] for entry in entries))}")
    if _OUT_OF_TIME in codes:
        print(f"{stage.name}: out of time; --resume goes on from here")
    return bool(entries) and not faulty and set(codes) <= {0, _NO_TESTS}


def _smoke_tests(stage: Stage) -> list[str]:
    selection = ["-m", "smoke", "-k", "routing"] if stage.rehearses else ["-m", "smoke and gpu"]
    return ["tests/triton_kernels/test_execution.py", *selection]


def smoke(stage: Stage) -> bool:
    """Each kernel once, against its reference."""
    return _tests(stage, _smoke_tests(stage), stage.folder / "smoke.jsonl")


def suite(stage: Stage) -> bool:
    """All other tests that use a GPU."""
    selection = ["tests/ops/test_on_device.py", "-k", "opcheck or native"]
    selection = selection if stage.rehearses else ["-m", "gpu and not slow and not smoke"]
    return _tests(stage, selection, stage.folder / "suite.jsonl")


def sanitize(stage: Stage) -> bool:
    """The smoke tests under compute-sanitizer, with an allocation for each tensor so that it sees their ends."""
    program = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}{os.pathsep}/usr/local/cuda/bin")
    if program is None:
        print("sanitize: skipped, as compute-sanitizer is not installed")
        return True
    passed = [
        _tests(
            stage,
            _smoke_tests(stage),
            stage.folder / f"{tool}.jsonl",
            [program, "--tool", tool, "--error-exitcode", "1"],
            PYTORCH_NO_CUDA_MEMORY_CACHING="1",
        )
        for tool in _SANITIZERS
    ]
    return all(passed)


def bench(stage: Stage) -> bool:
    """The benchmark with default configs. Each family has a process of its own, as a device fault ends one."""
    if stage.rehearses:
        runs = {family: ["--heap=default", "--match", text] for family, (_, text) in _FAMILIES.items()}
        runs["graphs"].append("--quick")  # A tenth of the graph.
        runs["attention"].append("--quick")  # No compiled peer.
    else:
        scale = 8 if torch.cuda.get_device_properties(0).total_memory > 30e9 else 2
        runs = {family: ["--scale", str(scale)] for family in _FAMILIES}
    results, codes = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        for family, options in runs.items():
            path, seconds = Path(scratch, f"{family}.json"), stage.seconds_left * _FAMILIES[family][0]
            command = ["bench/run.py", "--only", family, "--json", path, *options, *stage.extra]
            codes.append(stage.run(*command, seconds=seconds, FANOUT_TUNE="off"))
            results[family] = json.loads(path.read_text()) if path.exists() else {"rows": []}
            (stage.folder / "bench.json").write_text(json.dumps(results, indent=1) + "\n")
            print(f"bench: {len(results[family]['rows'])} rows of {family}, exit code {codes[-1]}")
    return not any(codes)


def tune(stage: Stage) -> bool:
    """Tunes the presets into the default cache, or FANOUT_CACHE_DIR, and keeps an archive of it."""
    from autotune.settings import cache_dir

    presets = sorted((ROOT / "ops/presets").glob("*.jsonl"))
    lines = [line for path in presets for line in path.read_text().splitlines() if line.startswith("{")]
    with tempfile.TemporaryDirectory() as scratch:
        if stage.rehearses:
            lines = ['{"op": "segment_expand", "dtype": "float32", "rows": 900, "segments": 9, "features": 8}']
        cache = Path(scratch, "cache") if stage.rehearses else cache_dir()
        parts = [Path(scratch, f"{number}.jsonl") for number in range(min(stage.shards, len(lines)))]
        for number, part in enumerate(parts):
            part.write_text("\n".join(lines[number :: len(parts)]))
        # Compilation takes most of the time, and unlike timing it can use every core.
        seconds, target = stage.seconds_left / 2, "cuda:90" if stage.rehearses else _target()
        with ThreadPoolExecutor(len(parts)) as pool:
            for part in parts:
                pool.submit(stage.run, "-m", "autotune", "precompile", part, "--target", target, seconds=seconds)
        budget = max(stage.seconds_left - 2 * _GRACE_SECONDS, 0)
        code = stage.run("-m", "autotune", "warm", *parts, "--budget", budget, *stage.extra, FANOUT_CACHE_DIR=cache)
        stage.run("-m", "autotune", "show", seconds=_GRACE_SECONDS, FANOUT_CACHE_DIR=cache)
        cache.mkdir(parents=True, exist_ok=True)
        shutil.make_archive(str(stage.folder / "tuned"), "zip", cache)
        print(f"tune: {len(list(cache.glob('*.json')))} configs in {cache}, exit code {code}")
    return code == 0


def _target() -> str:
    from triton.runtime import driver

    gpu = driver.active.get_current_target()
    return f"{gpu.backend}:{gpu.arch}"


STAGES: dict[str, Callable[[Stage], bool]] = {each.__name__: each for each in (smoke, bench, suite, sanitize, tune)}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to the stage's own command.", allow_abbrev=False
    )
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-results", help="the folder of the results")
    parser.add_argument("--seconds", type=float, default=530, help="the stage's time")
    parser.add_argument("--shards", type=int, default=min(os.cpu_count() or 1, 16), help="processes that run at once")
    parser.add_argument("--resume", action="store_true", help="skip the tests that have passed")
    parser.add_argument("--rehearse", action="store_true", help="a small part of the stage, without a GPU")
    arguments, extra = parser.parse_known_args(argv)
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        parser.error("torch finds no GPU; --rehearse needs none")
    arguments.out.mkdir(parents=True, exist_ok=True)
    folder, deadline = arguments.out.resolve(), time.monotonic() + arguments.seconds
    stage = Stage(arguments.stage, folder, deadline, arguments.shards, arguments.resume, arguments.rehearse, extra)
    passed = STAGES[stage.name](stage)
    print(f"{stage.name}: {'done' if passed else 'FAILED'}; the results and log.txt are in {folder}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
