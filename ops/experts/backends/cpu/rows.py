"""numba kernels that move rows into branch order and back. `experts/rows.py` explains the terms."""

from typing import Any

from ...._cpu import simd
from ...._cpu.jit import inline, kernel
from ...._cpu.threads import Team, parallel
from ...._cpu.vector import LANES

_AHEAD = 2  # The rows between a prefetch and its use.

# The error of a sum grows with the additions that follow one another, so a long dot product is made of short ones.
CHAIN = 128
LANE_CHAIN = 32 * LANES  # For one that is summed in all lanes of a vector.


@inline
def gated(vector: Any, gates: Any, entry: int) -> Any:
    return vector if gates is None else vector * gates[entry]


@inline
def sum_lanes(vector: Any) -> Any:
    vector += simd.swap_lanes(vector, 8)
    vector += simd.swap_lanes(vector, 4)
    vector += simd.swap_lanes(vector, 2)
    return simd.lane(vector, 0) + simd.lane(vector, 1)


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
            for done in range(0, features, LANE_CHAIN):
                part = simd.cast(0, left)
                for at in range(done, min(done + LANE_CHAIN, features), LANES):
                    simd.prefetch(upcoming + at)
                    products = simd.load(row + at, features - at) * simd.load(other + at, features - at)
                    part += simd.where(simd.lane_numbers(LANES) < min(features - at, LANES), products, 0)
                total += part
        out[entry] = sum_lanes(total)


@kernel
def gather(team: Team, places: int, source: Any, gates: Any, order: Any, out: Any, sizes: tuple[int, ...]) -> None:
    _gather(team, places, (source, gates, order, out, sizes))


@kernel
def combine(team: Team, rows: int, source: Any, gates: Any, inverse: Any, out: Any, sizes: tuple[int, ...]) -> None:
    _combine(team, rows, (source, gates, inverse, out, sizes))


@kernel
def dot(team: Team, entries: int, left: Any, right: Any, inverse: Any, out: Any, sizes: tuple[int, ...]) -> None:
    _dot(team, entries, (left, right, inverse, out, sizes))
