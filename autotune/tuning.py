"""Finds the fastest of a kernel's candidates that is also right."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import agreement, devices, gpus, notices
from .entries import Config, Entry, Key, describe

Launch = Callable[[], Any]

_LEAST_GAIN = 1.03
_ROUNDS = (5, 11)  # Of all candidates, and then of the fastest against the default.
_INTERPRETER_ROUNDS = (1, 3)  # It is slow, and its times say nothing about a GPU.
_SAMPLE_SECONDS = 1e-3


class OutOfTimeError(Exception):
    """The deadline passed."""


class InconclusiveError(Exception):
    """Tuning failed through no fault of a candidate, for example for lack of memory."""


def tune(
    key: Key,
    launch: Callable[..., Any],
    candidates: Sequence[Config],
    args: Sequence[Any],
    deadline: float = math.inf,
) -> Entry:
    """Checks and times `launch(*args, **config)` for each candidate. The first is the default.

    Raises:
        OutOfTimeError: `time.monotonic()` passed `deadline`. It is looked at between launches.
        InconclusiveError: The default runs, but nothing was learnt. If the default fails, its own error is raised.
    """
    device = args[0].device
    launches: list[Launch] = [functools.partial(launch, *args, **config) for config in candidates]
    interpreted = key.device == devices.INTERPRETER
    gpu = gpus.gpu_of(device)
    timer = gpu.seconds if gpu and not interpreted else _wall_time

    def sample(index: int) -> float:
        check_deadline(deadline)
        return timer(launches[index])

    with torch.no_grad(), devices.prepared_for_tuning(device):
        expected = launches[0]()
        try:
            faults = {}
            for index in range(1, len(launches)):
                check_deadline(deadline)
                if fault := _fault(launches[index], expected):
                    faults[index] = fault
            del expected
            sound = [index for index in range(len(launches)) if index not in faults]
            best, seconds, default_seconds = race(sound, sample, *(_INTERPRETER_ROUNDS if interpreted else _ROUNDS))
        except (RuntimeError, MemoryError) as error:
            notices.reraise_if_from_a_signal(error)
            raise InconclusiveError(notices.summary(error)) from None
    dropped = {describe(candidates[index]): fault for index, fault in faults.items()}
    return Entry(key, dict(candidates[best]), _microseconds(seconds), _microseconds(default_seconds), dropped)


def check_deadline(deadline: float) -> None:
    if time.monotonic() >= deadline:
        raise OutOfTimeError


def _fault(launch: Launch, expected: Any) -> str | None:
    """Why a candidate cannot be used, if it cannot."""
    _poison_free_memory(expected)
    try:
        result = launch()
    except Exception as error:
        notices.reraise_if_from_a_signal(error)
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise
        return notices.summary(error)
    return agreement.difference(result, expected)


def _poison_free_memory(expected: Any) -> None:
    """An allocator hands out the last candidate's result again, where an unwritten element would look right."""
    sizes = [(tensor.nbytes, tensor.device) for tensor in agreement.tensors(expected) if tensor is not None]
    decoys = [torch.full((size,), 0x7B, dtype=torch.uint8, device=device) for size, device in sizes]
    decoys.clear()


def race(
    candidates: Sequence[int], sample: Callable[[int], float], rounds: int, final_rounds: int
) -> tuple[int, float, float]:
    """The winner, its time and the time of the default, which is the first candidate.

    The fastest of many is partly the luckiest, so it is timed afresh against the default. It wins only if the middle
    halves of their samples do not overlap.
    """
    default = candidates[0]
    medians = {
        candidate: statistics.median(times) for candidate, times in _interleave(candidates, sample, rounds).items()
    }
    best = min(candidates, key=medians.__getitem__)
    if medians[default] > _LEAST_GAIN * medians[best]:
        final = _interleave([default, best], sample, final_rounds)
        (low, default_median, _), (_, median, high) = (
            statistics.quantiles(times, n=4, method="inclusive") for times in final.values()
        )
        if high < low and default_median > _LEAST_GAIN * median:
            return best, median, default_median
    return default, medians[default], medians[default]


def _interleave(candidates: Sequence[int], sample: Callable[[int], float], rounds: int) -> dict[int, list[float]]:
    """Each round starts with another candidate, so that drift and warm caches favour none."""
    samples: dict[int, list[float]] = {candidate: [] for candidate in candidates}
    for first in range(rounds):
        for turn in range(len(candidates)):
            candidate = candidates[(first + turn) % len(candidates)]
            samples[candidate].append(sample(candidate))
    return samples


def _wall_time(launch: Launch) -> float:
    calls = 0
    start = time.perf_counter()
    while True:
        launch()
        calls += 1
        if (elapsed := time.perf_counter() - start) >= _SAMPLE_SECONDS:
            return elapsed / calls


def _microseconds(seconds: float) -> float:
    return max(round(seconds * 1e6, 2), 0.01)  # A GPU's timer may see nothing of a launch on empty tensors.
