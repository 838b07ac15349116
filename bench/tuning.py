"""What tuning gains over the default config."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autotune import Kernel, agreement, tuning
from autotune.entries import Config, Key
from autotune.kernel import chosen_by
from autotune.workloads import Workload
from ops.segments.workloads import Reduce, ReduceBackward

from .case import Case, Contest, Options

_SIZES = {
    "small": {"rows": 12_600, "segments": 512, "features": 128},
    "medium": {"rows": 50_000, "segments": 2_800, "features": 64},
    "graph": {"rows": 1_100_000, "segments": 60_000, "features": 64},
    "pooling": {"rows": 70_000, "segments": 256, "features": 768},
    "scalar": {"rows": 9_000_000, "segments": 500_000, "features": 1},
}
_CALLS: dict[str, Callable[..., Workload]] = {
    "sum forward": functools.partial(Reduce, reduce="sum"),
    "sum backward": functools.partial(ReduceBackward, reduce="sum"),
    "max backward": functools.partial(ReduceBackward, reduce="max"),
}


def cases(options: Options) -> Iterator[Case]:
    for name in ["small"] if options.quick else _SIZES:
        for call in _CALLS:
            build = functools.partial(_tuned_against_default, call, name, options.device)
            yield Case("tuning", "Tuned against the default config", f"{name}, {call}", build, group="all")


def _tuned_against_default(call: str, name: str, device: torch.device) -> Contest:
    """The tuner chooses, and the benchmark then times its choice afresh."""
    reached: list[Any] = []

    def note(kernel: Kernel, key: Key, *launch: Any) -> Config:
        reached.append((kernel, key, *launch))
        return kernel.default(key.bucket)

    with chosen_by(note):
        _CALLS[call](dtype=torch.float32, **_SIZES[name]).run(device)
    kernel, key, launch, args = reached[-1]
    entry = tuning.tune(key, launch, kernel.default_first(key.bucket), args)
    default = functools.partial(launch, *args, **kernel.default(key.bucket))
    expected = default()

    def check(result: Any) -> None:
        difference = agreement.difference(result, expected)
        assert difference is None, difference

    return Contest(functools.partial(launch, *args, **entry.config), {"default config": default}, check)
