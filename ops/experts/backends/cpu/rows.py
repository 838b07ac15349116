"""Kernels that move rows into branch order and back. `experts/rows.py` explains the terms."""

from typing import Any

from ...._cpu import simd
from ...._cpu.jit import inline, kernel
from ...._cpu.pointer import on_stack
from ...._cpu.simd import LANES
from ...._cpu.sums import compensated_add
from ...._cpu.threads import Team, parallel

_AHEAD = 2  # The rows between a prefetch and its use.

# The error of a sum grows with the additions that follow one another, so a long one is made of short ones.
_CHAIN = 32
LANE_CHAIN = _CHAIN * LANES  # For a dot product that is summed in all lanes of a vector.
STRETCH = 16 * LANES  # The features of a job of `sum_runs`.


@inline
def gated(vector: Any, gates: Any, entry: int) -> Any:
    return vector if gates is None else vector * gates[entry]


@parallel
@inline
def _gather(first: int, last: int, source: Any, gates: Any, order: Any, out: Any, sizes: Any) -> None:
    entries, features, k = sizes
    for place in range(first, last):
        entry, target = order[place], out + place * features
        if 0 <= entry < entries:
            row, upcoming = (
                source + entry // k * features,
                source + order[min(place + _AHEAD, last - 1)] // k * features,
            )
            for at in range(0, features, LANES):
                simd.prefetch(upcoming + at)
                simd.store(target + at, gated(simd.load(row + at, features - at), gates, entry), features - at)
        else:
            for at in range(features):
                target[at] = 0


@parallel
@inline
def _combine(first: int, last: int, source: Any, gates: Any, inverse: Any, out: Any, sizes: Any) -> None:
    places, features, k = sizes
    for row in range(first, last):
        upcoming = (min(row + _AHEAD, last - 1) - row) * k
        for at in range(0, features, LANES):
            total = simd.cast(0, source)
            for entry in range(row * k, row * k + k):
                place = inverse[entry]
                simd.prefetch(source + (inverse[entry + upcoming] * features + at))
                if 0 <= place < places:
                    total += gated(simd.load(source + (place * features + at), features - at), gates, entry)
            simd.store(out + (row * features + at), total, features - at)


@parallel
@inline
def _dot(first: int, last: int, left: Any, right: Any, inverse: Any, out: Any, sizes: Any) -> None:
    places, features, k = sizes
    for entry in range(first, last):
        place, total = inverse[entry], simd.cast(0, left)
        if 0 <= place < places:
            row, other = left + entry // k * features, right + place * features
            upcoming = right + inverse[min(entry + _AHEAD, last - 1)] * features
            excess = total
            for done in range(0, features, LANE_CHAIN):
                part = simd.cast(0, left)
                for at in range(done, min(done + LANE_CHAIN, features), LANES):
                    simd.prefetch(upcoming + at)
                    products = simd.load(row + at, features - at) * simd.load(other + at, features - at)
                    part += simd.where(simd.lane_numbers(LANES) < min(features - at, LANES), products, 0)
                total, excess = compensated_add(total, excess, part)
        out[entry] = simd.total(total)


@parallel
@inline
def _sum_runs(first: int, last: int, source: Any, gates: Any, order: Any, offsets: Any, out: Any, sizes: Any) -> None:
    """A job is a stretch of the features of one run. It takes a few rows at a time, which are then in the cache."""
    (branches, features, k), zero = sizes, simd.cast(0, source)
    totals, starts = on_stack(STRETCH, simd.lane(zero, 0)), on_stack(_CHAIN, first)
    for job in range(first, last):
        branch, left = job % branches, job // branches * STRETCH
        wide, end = min(features - left, STRETCH), offsets[branch + 1]
        for at in range(0, wide, LANES):
            simd.store(totals + at, zero, LANES)
        for top in range(offsets[branch], end, _CHAIN):
            for row in range(min(end - top, _CHAIN)):
                starts[row] = order[top + row] // k * features + left
            for at in range(0, wide, LANES):
                part = zero
                for row in range(min(end - top, _CHAIN)):
                    simd.prefetch(source + (starts[row] + at + 2 * LANES))
                    part += gated(simd.load(source + (starts[row] + at), wide - at), gates, order[top + row])
                simd.store(totals + at, simd.load(totals + at, LANES) + part, LANES)
        for at in range(0, wide, LANES):
            simd.store(out + (branch * features + left + at), simd.load(totals + at, LANES), wide - at)


@kernel
def gather(team: Team, places: int, source: Any, gates: Any, order: Any, out: Any, sizes: tuple[int, ...]) -> None:
    _gather(team, places, (source, gates, order, out, sizes))


@kernel
def combine(team: Team, rows: int, source: Any, gates: Any, inverse: Any, out: Any, sizes: tuple[int, ...]) -> None:
    _combine(team, rows, (source, gates, inverse, out, sizes))


@kernel
def dot(team: Team, entries: int, left: Any, right: Any, inverse: Any, out: Any, sizes: tuple[int, ...]) -> None:
    _dot(team, entries, (left, right, inverse, out, sizes))


@kernel
def sum_runs(team: Team, source: Any, gates: Any, order: Any, offsets: Any, out: Any, sizes: tuple[int, ...]) -> None:
    _sum_runs(team, sizes[0] * ((sizes[1] + STRETCH - 1) // STRETCH), (source, gates, order, offsets, out, sizes))
