"""Checks and times the implementations of one case."""

import gc
import random
import statistics
import time
from dataclasses import dataclass

import torch

from .case import Case, Implementation
from .timers import Sample, timer

OURS = "ours"
FLOOR = "floor"
ATEN = "ATen"
FLOAT32 = "ours in float32"
_NO_PEERS = (OURS, FLOOR, FLOAT32)

_MOST_ROUNDS = 40


@dataclass(frozen=True)
class Timing:
    """Seconds for one call: the median and the quartiles over `samples` samples."""

    median: float
    low: float
    high: float
    samples: int
    host: float | None = None  # On a GPU, the median time that the call takes to return.
    device: float | None = None  # On a GPU, the median time of its kernels.


@dataclass(frozen=True)
class Row:
    op: str
    table: str
    name: str
    group: str | None
    moved_bytes: int
    timings: dict[str, Timing]
    wrong: dict[str, str]  # Peers that raised, or whose result failed the check. They are not the fastest peer.
    note: str = ""
    headline: str | None = None

    def ratio(self, other: str | None) -> float | None:
        """The time of `other` over ours."""
        return self.timings[other].median / self.timings[OURS].median if other in self.timings else None

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name in self.timings if name not in (*_NO_PEERS, *self.wrong)]
        return min(peers, key=lambda name: self.timings[name].median, default=None)


class WrongResultError(Exception):
    """This library's own result failed the check."""


def measure(case: Case, device: torch.device, quick: bool, has_values: bool = True) -> Row:
    """Without `has_values`, as over the stand-in driver, our kernels do not run and no result is checked."""
    contest = case.build()
    implementations = {OURS: contest.ours, **contest.peers}
    wrong = {}
    for name, implementation in list(implementations.items()):
        try:
            result = implementation()
            if has_values:
                contest.check(result)
            del result
        except AssertionError as error:
            if name == OURS:
                raise WrongResultError(f"{case.title}: {error}") from error
            wrong[name] = " ".join(str(error).split())
        except Exception as error:
            if name == OURS:
                raise
            wrong[name] = " ".join(f"it raised {type(error).__name__}: {error}".split())
            del implementations[name]
    moved = contest.read_bytes + contest.written_bytes
    if contest.floor or moved:
        implementations[FLOOR] = contest.floor or _memory_floor(contest.read_bytes, contest.written_bytes, device)
        implementations[FLOOR]()
    if contest.in_float32:
        implementations[FLOAT32] = contest.in_float32
        contest.in_float32()
    with contest.timed_under() as context:
        if context is not None:  # Other kernels compile there.
            contest.ours()
        timings = _interleave(implementations, device, *((3, 0.1) if quick else (7, 0.5)))
    return Row(case.op, case.table, case.name, case.group, moved, timings, wrong, contest.note, case.headline)


def _memory_floor(read_bytes: int, written_bytes: int, device: torch.device) -> Implementation:
    """Moves as many bytes with torch's plainest kernels, in memory that is already paged in."""
    source, target = (torch.ones(size // 4, device=device) for size in (read_bytes, written_bytes))
    copied = min(len(source), len(target))
    (copy_from, only_read) = source.tensor_split([copied])
    (copy_to, only_written) = target.tensor_split([copied])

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
    samples: dict[str, list[Sample]] = {name: [] for name in implementations}
    timers = {name: timer(implementation, device) for name, implementation in implementations.items()}
    order = list(implementations)
    shuffle = random.Random(0).shuffle
    deadline = time.perf_counter() + seconds
    gc.disable()
    try:
        for rounds in range(1, _MOST_ROUNDS + 1):
            shuffle(order)
            for name in order:
                samples[name].append(timers[name]())
            if rounds >= least_rounds and time.perf_counter() > deadline:
                break
            order = [name for name in order if not _is_far_behind(name, samples)]
    finally:
        gc.enable()
    return {name: _summarise(times) for name, times in samples.items()}


def _is_far_behind(name: str, samples: dict[str, list[Sample]]) -> bool:
    """Whether a slow peer has been timed enough: three samples, all at twice the time of another peer."""
    peers = {peer: [each.seconds for each in taken] for peer, taken in samples.items() if peer not in _NO_PEERS}
    if len(peers.get(name, ())) < 3:
        return False
    return min(peers[name]) > max(2 * min(map(statistics.median, peers.values())), 0.1)


def _summarise(samples: list[Sample]) -> Timing:
    low, median, high = statistics.quantiles([each.seconds for each in samples], n=4, method="inclusive")
    host = [each.host_seconds for each in samples if each.host_seconds is not None]
    device = [each.device_seconds for each in samples if each.device_seconds is not None]
    median, low, high = (float(f"{seconds:.4g}") for seconds in (median, low, high))
    return Timing(median, low, high, len(samples), *(statistics.median(part) for part in (host, device) if part))
