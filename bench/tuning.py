"""What tuning gains over the default config, and what finding a tuned config costs."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from autotune import Kernel, agreement, tuning
from autotune.entries import Config
from autotune.kernel import chosen_by
from autotune.workloads import Workload
from ops.segments.workloads import Reduce, ReduceBackward

from .case import Case, Contest, Options

_SIZES = {
    "small": {"rows": 12_600, "segments": 512, "features": 128},
    "graph": {"rows": 1_100_000, "segments": 60_000, "features": 64},
    "pooling": {"rows": 70_000, "segments": 256, "features": 768},
    "scalar": {"rows": 9_000_000, "segments": 500_000, "features": 1},
}
_CALLS: dict[str, Callable[..., Workload]] = {
    "sum forward": functools.partial(Reduce, reduce="sum"),
    "max forward": functools.partial(Reduce, reduce="max"),
    "max backward": functools.partial(ReduceBackward, reduce="max"),
}
_HITS = 1000


def cases(options: Options) -> Iterator[Case]:
    for name in ["small"] if options.quick else _SIZES:
        for call in _CALLS:
            build = functools.partial(_tuned_against_default, call, name, options.device)
            yield Case("tuning", "Tuned against the default config", f"{name}, {call}", build, group="all")
    yield Case("tuning", "Finding a tuned config", f"{_HITS:,} hits", functools.partial(_hits, options.device))


def _kernel_call(call: str, name: str, device: torch.device) -> tuple[Kernel[Any], Sequence[Any]]:
    """The kernel that a workload line reaches, and its arguments."""
    calls = []

    def note(kernel: Kernel[Any], args: Sequence[Any]) -> Config:
        calls.append((kernel, args))
        return kernel.candidates[0]

    with chosen_by(note):
        _CALLS[call](dtype=torch.float32, **_SIZES[name]).run(device)
    return calls[-1]


def _tuned_against_default(call: str, name: str, device: torch.device) -> Contest:
    """The tuner chooses, and the benchmark then times its choice afresh."""
    kernel, args = _kernel_call(call, name, device)
    entry = tuning.tune(kernel.key(*args), kernel.launch, kernel.candidates, args)
    default = functools.partial(kernel.launch, *args, **kernel.candidates[0])
    expected = default()

    def check(result: Any) -> None:
        difference = agreement.difference(result, expected)
        assert difference is None, difference

    return Contest(functools.partial(kernel.launch, *args, **entry.config), {"default config": default}, check)


def _hits(device: torch.device) -> Contest:
    """All that lies between a kernel's arguments and its config: reading the settings, the bucket and the look-up."""
    kernel, args = _kernel_call("sum forward", "small", device)
    folder = tempfile.TemporaryDirectory()
    with _environment(FANOUT_TUNE="online", FANOUT_CACHE_DIR=folder.name):
        tuned = kernel.config(*args)

    def look_up() -> Config:
        with _environment(FANOUT_TUNE="cached", FANOUT_CACHE_DIR=folder.name):
            for _ in range(_HITS):
                config = kernel.config(*args)
        return config

    def check(config: Config) -> None:
        assert config is tuned, f"got {config}, but {tuned} was tuned"

    return Contest(look_up, {}, check)


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    previous = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(previous)
