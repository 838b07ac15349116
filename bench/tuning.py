"""What tuning gains over the default config, and what finding a tuned config costs."""

import contextlib
import functools
import importlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from autotune import Kernel, agreement, tuning
from autotune.entries import Config
from autotune.kernel import chosen_by
from autotune.workloads import CLASSES

from .case import Case, Contest, Options

_SIZES = {
    "small": {"rows": 12_600, "segments": 512, "features": 128},
    "graph": {"rows": 1_100_000, "segments": 60_000, "features": 64},
    "pooling": {"rows": 70_000, "segments": 256, "features": 768},
    "scalar": {"rows": 9_000_000, "segments": 500_000, "features": 1},
}
_CALLS = (("segment_reduce", "sum"), ("segment_reduce", "max"), ("segment_reduce_backward", "max"))
_HITS = 1000


def cases(options: Options) -> Iterator[Case]:
    for name in ["small"] if options.quick else _SIZES:
        for op, reduce in _CALLS:
            build = functools.partial(_tuned_against_default, op, reduce, name, options.device)
            label = f"{name}, {reduce} {'backward' if op.endswith('backward') else 'forward'}"
            yield Case("tuning", "Tuned against the default config", label, build, group="all")
    yield Case("tuning", "Finding a tuned config", f"{_HITS:,} hits", functools.partial(_hits, options.device))


def _kernel_call(op: str, reduce: str, name: str, device: torch.device) -> tuple[Kernel[Any], Sequence[Any]]:
    """The kernel that a workload line reaches, and its arguments."""
    importlib.import_module("ops._kernels")
    calls = []

    def note(kernel: Kernel[Any], args: Sequence[Any]) -> Config:
        calls.append((kernel, args))
        return kernel.candidates[0]

    line: Any = CLASSES[op]
    with chosen_by(note):
        line(reduce=reduce, dtype=torch.float32, **_SIZES[name]).run(device)
    return calls[-1]


def _tuned_against_default(op: str, reduce: str, name: str, device: torch.device) -> Contest:
    """The tuner chooses, and the benchmark then times its choice afresh."""
    kernel, args = _kernel_call(op, reduce, name, device)
    entry = tuning.tune(kernel.key(*args), kernel.launch, kernel.candidates, args)
    default = functools.partial(kernel.launch, *args, **kernel.candidates[0])
    expected = default()

    def check(result: Any) -> None:
        difference = agreement.difference(result, expected)
        assert difference is None, difference

    return Contest(functools.partial(kernel.launch, *args, **entry.config), {"default config": default}, check)


def _hits(device: torch.device) -> Contest:
    """All that lies between a kernel's arguments and its config: reading the settings, the bucket and the look-up."""
    kernel, args = _kernel_call(*_CALLS[0], "small", device)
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
