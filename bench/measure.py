"""Checks and times the implementations of one case."""

import gc
import random
import statistics
import time
from dataclasses import dataclass

import torch

from .case import Case, Implementation

OURS, FLOOR, ATEN = "ours", "floor", "ATen"

_SAMPLE_SECONDS = 2e-3  # Quicker calls are repeated within a sample.
_MOST_ROUNDS = 40


@dataclass(frozen=True)
class Timing:
    """Seconds for one call: the median and the quartiles over `samples` samples."""

    median: float
    low: float
    high: float
    samples: int


@dataclass(frozen=True)
class Row:
    op: str
    table: str
    name: str
    group: str | None
    moved_bytes: int
    timings: dict[str, Timing]
    wrong: dict[str, str]  # Peers whose result failed the check. They are timed, but are not the fastest peer.
    note: str = ""

    def ratio(self, other: str | None) -> float | None:
        """The time of `other` over ours."""
        return self.timings[other].median / self.timings[OURS].median if other in self.timings else None

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name in self.timings if name not in (OURS, FLOOR, *self.wrong)]
        return min(peers, key=lambda name: self.timings[name].median, default=None)


class WrongResultError(Exception):
    """This library's own result failed the check."""


def measure(case: Case, device: torch.device, quick: bool) -> Row:
    contest = case.build()
    implementations = {OURS: contest.ours, **contest.peers}
    wrong = {}
    for name, implementation in implementations.items():
        try:
            contest.check(implementation())
        except AssertionError as error:
            if name == OURS:
                raise WrongResultError(f"{case.table}, {case.name}: {error}") from error
            wrong[name] = " ".join(str(error).split())
    moved = contest.read_bytes + contest.written_bytes
    if contest.floor or moved:
        implementations[FLOOR] = contest.floor or _memory_floor(contest.read_bytes, contest.written_bytes, device)
        implementations[FLOOR]()
    timings = _interleave(implementations, device, *((3, 0.1) if quick else (7, 0.5)))
    return Row(case.op, case.table, case.name, case.group, moved, timings, wrong, contest.note)


def _memory_floor(read_bytes: int, written_bytes: int, device: torch.device) -> Implementation:
    """Moves as many bytes with torch's plainest kernels, in memory that is already paged in."""
    source, target = (torch.ones(size // 4, device=device) for size in (read_bytes, written_bytes))
    copied = min(len(source), len(target))
    (copy_from, only_read), (copy_to, only_written) = source.tensor_split([copied]), target.tensor_split([copied])

    def move() -> None:
        copy_to.copy_(copy_from)
        if only_read.numel():
            only_read.sum()
        else:
            only_written.fill_(1)

    return move


def _interleave(
    implementations: dict[str, Implementation], device: torch.device, least_rounds: int, seconds: float
) -> dict[str, Timing]:
    """Takes one sample of each implementation in each round, in a new order, so that drift and caches favour none."""
    samples: dict[str, list[float]] = {name: [] for name in implementations}
    repeats = dict.fromkeys(implementations, 1)
    order, shuffle = list(implementations), random.Random(0).shuffle
    deadline = time.perf_counter() + seconds
    gc.disable()
    try:
        for rounds in range(1, _MOST_ROUNDS + 1):
            shuffle(order)
            for name in order:
                sample = _time(implementations[name], repeats[name], device)
                while sample * repeats[name] < _SAMPLE_SECONDS / 2:
                    repeats[name] = int(_SAMPLE_SECONDS / sample)
                    sample = _time(implementations[name], repeats[name], device)
                samples[name].append(sample)
            if rounds >= least_rounds and time.perf_counter() > deadline:
                break
            order = [name for name in order if not _is_far_behind(name, samples)]
    finally:
        gc.enable()
    return {name: _summarise(times) for name, times in samples.items()}


def _is_far_behind(name: str, samples: dict[str, list[float]]) -> bool:
    """Whether a slow peer has had its share of the time: three samples, all at twice the time of another peer."""
    peers = [statistics.median(times) for peer, times in samples.items() if peer not in (OURS, FLOOR)]
    return name not in (OURS, FLOOR) and len(samples[name]) >= 3 and min(samples[name]) > max(2 * min(peers), 0.1)


def _time(implementation: Implementation, repeats: int, device: torch.device) -> float:
    """Wall time, which includes allocating and freeing the result, and on a GPU the launch."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        implementation()
    _synchronize(device)
    return (time.perf_counter() - start) / repeats


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _summarise(times: list[float]) -> Timing:
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return Timing(median, low, high, len(times))
