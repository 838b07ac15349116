"""The commands that make a workload's calls: `warm`, `verify` and `precompile`. Each returns whether it is done."""

import contextlib
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from . import code_store, gpus, notices, offline, store, tuning
from .entries import Config, DamagedError, Entry, Key, NewerFormatError, describe
from .kernel import Kernel, Launcher, chosen_by, size_bucket
from .workload_files import Line

Visit = Callable[[Line, Kernel, Key, Launcher, Sequence[Any]], None]


def warm(console: Console, lines: Sequence[Line], device: torch.device, folder: Path, deadline: float) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        tempfile.TemporaryFile(dir=folder).close()  # Better now than after the first measurement.
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from error
    seen: set[str] = set()
    tuned: list[Entry] = []

    def visit(line: Line, kernel: Kernel, key: Key, launch: Launcher, args: Sequence[Any]) -> None:
        if key.file_name not in seen and _miss(folder, kernel, key):
            entry = tuning.tune(key, launch, kernel.default_first(key.bucket), args, deadline)
            store.write(folder, entry, keep=lambda present: present.config in kernel.candidates)
            tuned.append(entry)
            is_default = entry.config == kernel.default(key.bucket)
            outcome = "the default" if is_default else f"{entry.gain:.2f}x the default"
            console.print(
                f"{line.location}: {_call(key)}\n  {describe(entry.config)}: {entry.time_us:,.1f} us, {outcome}"
            )
            for config, fault in entry.dropped.items():
                console.print(f"  dropped {config}: {fault}", style="yellow")
        seen.add(key.file_name)

    with code_store.watching(writes=True) as code:
        done = _replay(console, _novel_first(lines), device, visit, deadline)
    if code.misses:
        compiled = sum(map(bool, code.misses.values()))
        console.print(f"CPU code: {compiled} compiled, {len(code.misses) - compiled} already stored")
    console.print(f"{len(tuned)} tuned, {len(seen) - len(tuned)} already stored, in {folder}")
    if tuned:
        gain = statistics.geometric_mean(entry.gain for entry in tuned)
        console.print(f"Geometric mean gain over the default: {gain:.2f}x, on {tuned[0].key.device}")
    return done


def verify(console: Console, lines: Sequence[Line], device: torch.device, folder: Path) -> bool:
    misses: dict[str, str | None] = {}

    def visit(line: Line, kernel: Kernel, key: Key, launch: Launcher, args: Sequence[Any]) -> None:
        if key.file_name not in misses:
            try:
                cause = _miss(folder, kernel, key)
            except (NewerFormatError, OSError) as error:
                cause = f"{key.file_name} cannot be read: {error}"
            misses[key.file_name] = cause
            if cause:
                console.print(f"{line.location}: miss: {_call(key)} on {key.device} with {key.compiler}: {cause}")

    with code_store.watching(writes=False) as code:
        done = _replay(console, lines, device, visit)
    uncompiled = {name: cause for name, cause in code.misses.items() if cause}
    for name, cause in uncompiled.items():
        console.print(f"miss: {code_store.FOLDER}/{name}: {cause}")
    if code.misses:
        console.print(f"CPU code: {len(code.misses) - len(uncompiled)} stored, {len(uncompiled)} missing")
    missing = sum(map(bool, misses.values()))
    console.print(f"{len(misses) - missing} stored, {missing} missing, in {folder}")
    return done and not missing and not uncompiled


def precompile(console: Console, lines: Sequence[Line], target: str) -> bool:
    """Compiles every candidate, as any of them may be stored for the GPU, and tuning on it needs them all."""
    import triton

    failed: set[tuple[str, str]] = set()

    def visit(line: Line, kernel: Kernel, key: Key, launch: Launcher, args: Sequence[Any]) -> None:
        # The call itself goes on with the default, and fails if that does.
        for config in kernel.default_first(key.bucket)[1:]:
            try:
                launch(*args, **config)
            except Exception as error:
                if (candidate := (kernel.name, describe(config))) not in failed:
                    failed.add(candidate)
                    console.print(f"{line.location}: skipped {' '.join(candidate)}: {notices.summary(error)}")

    with offline.compile_only(target) as compiled:
        done = _replay(console, lines, torch.device("cpu"), visit)
    console.print(f"{len({kernel.hash for kernel in compiled})} kernels for {target} are in {triton.knobs.cache.dir}")
    return done


def _miss(folder: Path, kernel: Kernel, key: Key) -> str | None:
    """Why a call would not find its config, if it would not."""
    try:
        entry = store.read(folder / key.file_name)
    except DamagedError as error:
        return f"{key.file_name} is damaged: {error}"
    if entry is None:
        return "not stored"
    return None if entry.config in kernel.candidates else "the stored config is not a candidate"


def _call(key: Key) -> str:
    return f"{key.kernel} {describe(key.bucket)}"


def _novel_first(lines: Sequence[Line]) -> list[Line]:
    """Puts off lines whose sizes are near an earlier line's, so that a budget is spent on new keys."""

    def rough(value: Any) -> Any:
        return tuple(map(rough, value)) if type(value) is tuple else size_bucket(value) if type(value) is int else value

    counts: Counter[Any] = Counter()

    def earlier(line: Line) -> int:
        shape = (line.op, rough(tuple(vars(line.workload).values())))
        counts[shape] += 1
        return counts[shape]

    return sorted(lines, key=earlier)


def _replay(
    console: Console, lines: Sequence[Line], device: torch.device, visit: Visit, deadline: float = float("inf")
) -> bool:
    """Makes each line's call and shows `visit` every kernel that it reaches. One line's failure stops no other."""
    reached: set[str] = set()
    untuned: dict[str, list[str]] = {}  # Told once for each op, as a recording can have thousands of such lines.
    failures = 0

    def choose(kernel: Kernel, key: Key, launch: Launcher, args: Sequence[Any]) -> Config:
        reached.add(line.location)
        visit(line, kernel, key, launch, args)
        return kernel.default(key.bucket)

    # No thread redraws the bar, as it would disturb the timings.
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    progress = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    with progress, chosen_by(choose):
        task = progress.add_task("", total=len(lines))
        for finished, line in enumerate(lines):
            progress.update(task, completed=finished, description=f"{line.location} {line.op}", refresh=True)
            try:
                tuning.check_deadline(deadline)
                _run(line, device)
            except tuning.OutOfTimeError:
                left = len(lines) - finished
                console.print(f"The budget is spent with {left} of {len(lines)} lines left; run again.")
                return False
            except OSError:
                raise  # A full disk would waste the work on every later line too.
            except Exception as error:
                failures += 1
                console.print(f"{line.location}: failed: {notices.summary(error)}", style="red")
            else:
                if line.location not in reached:
                    untuned.setdefault(line.op, []).append(line.location)
    for op, (first, *others) in untuned.items():
        console.print(f"{first}{f' and {len(others)} more' if others else ''}: {op} launches no tuned kernel here")
    return not failures


def _run(line: Line, device: torch.device) -> None:
    gpu = gpus.gpu_of(device)
    with _seeded(torch.default_generator), _seeded(gpu.generator() if gpu else torch.default_generator):
        line.workload.run(device)
    if gpu:
        gpu.synchronize()  # So that a fault is reported with its own line.


@contextlib.contextmanager
def _seeded(generator: torch.Generator) -> Iterator[None]:
    """A line gets the same inputs wherever in a workload it stands, and the caller's random state stays."""
    state = generator.get_state()
    generator.manual_seed(0)
    try:
        yield
    finally:
        generator.set_state(state)
