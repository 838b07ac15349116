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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]

_NO_TESTS = 5  # pytest's exit code.
_OUT_OF_TIME = 124  # That of `timeout`.
_GRACE_SECONDS = 15
_COMPILING_FRACTION = 0.35  # Of the benchmark's time, at most.
# For each family its fraction of the time that those before it have left, and the row that a short rehearsal runs.
_FAMILIES = {
    "segments": (0.3, "reduce_backward, small sum"),
    "graphs": (0.3, "edge_dot, 1 head"),
    "experts": (0.4, "gated experts"),
    "decoding": (0.45, "int8"),
    "quantized": (0.7, "repeat, narrow rows"),
    "attention": (1.0, "int8 per token, 4,096"),
}
_KERNELS = ("tests/triton_kernels", "gpu and smoke and not slow")
_JOBS = ("tests/cuda", "gpu and smoke and not slow")
# Each stage's tests, as a folder and the markers in it. Together they are all that use a GPU.
TESTS = {
    "first": (_KERNELS, _JOBS),
    "suite": (("tests", "gpu and not smoke and not slow"),),
    "slow": (("tests", "gpu and slow"),),
}
# What stands for those in a rehearsal, where the tests of the jobs run over the stand-in driver.
_REHEARSED = {
    _KERNELS: ["tests/triton_kernels/test_execution.py", "-m", "smoke", "-k", "routing"],
    _JOBS: ["tests/cuda/test_jobs.py", "-k", "40"],
    TESTS["suite"][0]: ["tests/cuda/test_stand_in.py", "-k", "in_a_cuda_graph"],
    TESTS["slow"][0]: ["tests/triton_kernels/test_execution.py", "-m", "slow", "-k", "routing-777-5-1"],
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

    def part(self, fraction: float) -> "Stage":
        """The same stage, with that fraction of the time that is left."""
        return replace(self, deadline=time.monotonic() + fraction * self.seconds_left)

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


def _selection(stage: Stage, tests: tuple[str, str]) -> list[str]:
    folder, markers = tests
    return _REHEARSED[tests] if stage.rehearses else [folder, "-m", markers]


def first(stage: Stage) -> bool:
    """Each kernel once for its values, then the adapters for theirs, and then the rows behind the headlines."""
    passed = [
        _tests(stage.part(0.25), _selection(stage, _KERNELS), stage.folder / "smoke.jsonl"),
        _tests(stage.part(0.25), _selection(stage, _JOBS), stage.folder / "jobs.jsonl"),
        _benchmark(stage, stage.folder / "headlines.json", "--headlines"),
    ]
    return all(passed)


def smoke(stage: Stage) -> bool:
    """The first part of `first` alone."""
    return _tests(stage, _selection(stage, _KERNELS), stage.folder / "smoke.jsonl")


def suite(stage: Stage) -> bool:
    """The other tests of `make test` that use a GPU."""
    return _tests(stage, _selection(stage, *TESTS["suite"]), stage.folder / "suite.jsonl")


def slow(stage: Stage) -> bool:
    """Those of `make test-slow`: every candidate config, real models, and tensors beyond 2**31 elements."""
    return _tests(stage, _selection(stage, *TESTS["slow"]), stage.folder / "slow.jsonl")


def sanitize(stage: Stage) -> bool:
    """The smoke tests under compute-sanitizer, with an allocation for each tensor so that it sees their ends."""
    program = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}{os.pathsep}/usr/local/cuda/bin")
    if program is None:
        print("sanitize: skipped, as compute-sanitizer is not installed")
        return True
    passed = [
        _tests(
            stage,
            _selection(stage, _KERNELS),
            stage.folder / f"{tool}.jsonl",
            [program, "--tool", tool, "--error-exitcode", "1"],
            PYTORCH_NO_CUDA_MEMORY_CACHING="1",
        )
        for tool in _SANITIZERS
    ]
    return all(passed)


def bench(stage: Stage) -> bool:
    """The whole benchmark."""
    return _benchmark(stage, stage.folder / "bench.json")


def _benchmark(stage: Stage, path: Path, *options: str) -> bool:
    """With default configs. Each family has a process of its own, as a device fault ends one."""

    def run(part: Stage, family: str, *more: Any) -> int:
        if stage.rehearses:
            sizes = ["--rehearse", "--quick", "--heap=default", "--match", _FAMILIES[family][1]]
        else:
            sizes = ["--scale", str(8 if torch.cuda.get_device_properties(0).total_memory > 30e9 else 2)]
        return part.run("bench/run.py", "--only", family, *sizes, *options, *more, *stage.extra, FANOUT_TUNE="off")

    if stage.shards > 1:  # Compiling takes most of the time, and unlike timing it can use every core.
        compiling = stage.part(_COMPILING_FRACTION)
        with ThreadPoolExecutor(stage.shards) as pool:
            list(pool.map(lambda family: run(compiling, family), _FAMILIES))
    results = {}
    codes = []
    for family, (fraction, _) in _FAMILIES.items():
        rows = path.with_suffix(f".{family}.json")  # It grows row by row, and is all that a killed stage leaves.
        rows.unlink(missing_ok=True)
        codes.append(run(stage.part(fraction), family, "--json", rows))
        results[family] = json.loads(rows.read_text()) if rows.exists() else {"rows": []}
        path.write_text(json.dumps(results, indent=1) + "\n")
        rows.unlink(missing_ok=True)
        print(f"{stage.name}: {len(results[family]['rows'])} rows of {family}, exit code {codes[-1]}")
        for row in results[family]["rows"] if not stage.rehearses else ():
            print(f"  {row['op']}, {row['name']}: {row['ratio_to_fastest_peer'] or 0:.2f}x {row['fastest_peer']}")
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
        seconds = stage.seconds_left / 2
        target = "cuda:90" if stage.rehearses else _target()
        with ThreadPoolExecutor(len(parts)) as pool:
            for part in parts:
                pool.submit(stage.run, "-m", "autotune", "precompile", part, "--target", target, seconds=seconds)
        budget = max(stage.seconds_left - 2 * _GRACE_SECONDS, 0)
        command = ["-m", "tests.support.driver", "autotune"] if stage.rehearses else ["-m", "autotune"]
        code = stage.run(*command, "warm", *parts, "--budget", budget, *stage.extra, FANOUT_CACHE_DIR=cache)
        stage.run("-m", "autotune", "show", seconds=_GRACE_SECONDS, FANOUT_CACHE_DIR=cache)
        cache.mkdir(parents=True, exist_ok=True)
        shutil.make_archive(str(stage.folder / "tuned"), "zip", cache)
        print(f"tune: {len(list(cache.glob('*.json')))} configs in {cache}, exit code {code}")
    return code == 0


def _target() -> str:
    from triton.runtime import driver

    gpu = driver.active.get_current_target()
    return f"{gpu.backend}:{gpu.arch}"


# Each with its seconds. The first three matter most, and with their start and grace take under 25 minutes together.
STAGES: dict[str, tuple[Callable[[Stage], bool], int]] = {
    "first": (first, 540),
    "suite": (suite, 420),
    "bench": (bench, 420),
    "tune": (tune, 530),
    "sanitize": (sanitize, 530),
    "slow": (slow, 530),
    "smoke": (smoke, 530),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to the stage's own command.", allow_abbrev=False
    )
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-results", help="the folder of the results")
    parser.add_argument("--seconds", type=float, help="in place of the stage's own time")
    parser.add_argument("--shards", type=int, default=min(os.cpu_count() or 1, 16), help="processes that run at once")
    parser.add_argument("--resume", action="store_true", help="skip the tests that have passed")
    parser.add_argument("--rehearse", action="store_true", help="a small part of the stage, over the stand-in driver")
    arguments, extra = parser.parse_known_args(argv)
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ.pop("TRITON_INTERPRET", None)
    elif not torch.cuda.is_available():
        parser.error("torch finds no GPU; --rehearse needs none")
    arguments.out.mkdir(parents=True, exist_ok=True)
    run, seconds = STAGES[arguments.stage]
    folder = arguments.out.resolve()
    deadline = time.monotonic() + (seconds if arguments.seconds is None else arguments.seconds)
    stage = Stage(arguments.stage, folder, deadline, arguments.shards, arguments.resume, arguments.rehearse, extra)
    passed = run(stage)
    print(f"{stage.name}: {'done' if passed else 'FAILED'}; the results and log.txt are in {folder}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
