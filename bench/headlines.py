"""The figures that sum a run up. Each is a geometric mean over rows of one process, never a mix of several runs."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from . import heap
from .measure import ATEN, Row
from .results import Results

# The library's three core ops, and then what is built on them. Those of a GPU alone follow.
ORDER = (
    "segment_reduce",
    "segment_reduce_backward",
    "quantized_repeat and _repeat_interleave",
    "switch_linear, forward + backward",
    "segment_softmax, forward + backward",
    "Edges in any order, forward + backward",
    "A training step of a 2-layer PyG model",
    "dequantize_repeat_interleave",
    "quantized_attention, int8",
    "A token of SmolLM2-135M with an int8 cache, greedy",
    "A token of SmolLM2-135M with an int8 cache, 4 beams",
    "transformers' experts, forward + backward",
)


class Figure(NamedTuple):
    """That of the middle run, and the lowest and the highest of all runs."""

    middle: float
    lowest: float
    highest: float
    runs: int

    def __str__(self) -> str:
        return times(self.middle) + (f" ({self.range})" if self.runs > 1 else "")

    @property
    def range(self) -> str:
        return span([self.lowest, self.highest], times)


class Headline(NamedTuple):
    name: str
    to_peer: Figure | None
    to_aten: Figure | None
    to_peer_by_default: Figure | None  # In a default process.


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 9.995 else 1 if ratio < 99.95 else 0}f}×"


def percent(fraction: float) -> str:
    return f"{fraction:.0%}"


def span(values: Sequence[float], form: Callable[[float], str]) -> str:
    """From the lowest to the highest. `form` ends a figure with a sign, which stands only once."""
    lowest = form(min(values))
    highest = form(max(values))
    return highest if lowest == highest else f"{lowest[:-1]}–{highest}"


def to_peer(row: Row) -> float | None:
    return row.ratio(row.fastest_peer)


def to_aten(row: Row) -> float | None:
    return row.ratio(ATEN)


def mean(ratios: Iterable[float | None]) -> float | None:
    """The geometric mean, if every row has its ratio."""
    known = list(ratios)
    return statistics.geometric_mean(filter(None, known)) if known and all(known) else None


def _figure(name: str, runs: Sequence[Sequence[Row]], ratio: Callable[[Row], float | None]) -> Figure | None:
    means = sorted(filter(None, (mean(ratio(row) for row in run if row.headline == name) for run in runs)))
    return Figure(statistics.median_low(means), means[0], means[-1], len(means)) if means else None


def headlines(results: Results) -> list[Headline]:
    runs = [results.rows, *results.more_runs]
    default = [results.default_heap]
    measured = [row.headline for row in results.rows if row.headline is not None]
    return [
        Headline(name, _figure(name, runs, to_peer), _figure(name, runs, to_aten), _figure(name, default, to_peer))
        for name in dict.fromkeys([*ORDER, *measured])
        if name in measured
    ]


def summary(results: Results) -> str:
    """The outcome in plain words."""
    ratios = sorted((ratio, f"{row.table}, {row.name}") for row in results.rows if (ratio := to_peer(row)))
    if not ratios:
        return "No row had a peer."
    terms = {heap.WARM: "With a pre-faulted heap", heap.DEFAULT: "In a default process"}.get(
        results.machine.get("heap", "")
    )
    ahead = sum(ratio >= 1 for ratio, _ in ratios)
    (least, worst) = ratios[0]
    text = (
        f"{terms or 'On this GPU'}, fanout-ops beat the fastest peer in {ahead} of {len(ratios)} cases, "
        f"and was {times(statistics.geometric_mean(ratio for ratio, _ in ratios))} as fast in the geometric mean. "
        f"Its worst was {times(least)}: {worst}."
    )
    again = results.default_heap
    if by_default := mean(map(to_peer, again)):
        text += f" In a default process, with its page faults, {len(again)} of the cases gave {times(by_default)}."
    return text
