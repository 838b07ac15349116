"""Kernels that permute rows into expert order and back. `experts/rows.py` explains the terms.

A thread owns a range of each result's rows, which it writes once, and prefetches the scattered rows that it reads.
"""

from typing import Any

from ...._cpu import simd
from ...._cpu.jit import inline, kernel
from ...._cpu.pointer import on_stack
from ...._cpu.simd import LANES
from ...._cpu.sums import compensated_add
from ...._cpu.threads import Team, parallel

_PREFETCH_DISTANCE = 2  # In rows.

# Hierarchical summation keeps long sums accurate: so many terms are added one after another.
_SUM_BLOCK = 32
DOT_BLOCK = _SUM_BLOCK * LANES  # For a dot product that is summed in all SIMD lanes.
_STRIP = 16 * LANES  # The features of a job of `sum_runs`.


@inline
def gated(vector: Any, gates: Any, entry: int) -> Any:
    return vector if gates is None else vector * gates[entry]


@parallel
@inline
def _gather(first: int, last: int, source: Any, gates: Any, order: Any, out: Any, sizes: Any) -> None:
    entries, features, top_k = sizes
    for position in range(first, last):
        entry = order[position]
        target = out + position * features
        if 0 <= entry < entries:
            row = source + entry // top_k * features
            upcoming = source + order[min(position + _PREFETCH_DISTANCE, last - 1)] // top_k * features
            for feature in range(0, features, LANES):
                simd.prefetch(upcoming + feature)
                vector = gated(simd.load(row + feature, features - feature), gates, entry)
                simd.store(target + feature, vector, features - feature)
        else:
            for feature in range(features):
                target[feature] = 0


@parallel
@inline
def _combine(first: int, last: int, source: Any, gates: Any, inverse: Any, out: Any, sizes: Any) -> None:
    positions, features, top_k = sizes
    for row in range(first, last):
        ahead = (min(row + _PREFETCH_DISTANCE, last - 1) - row) * top_k
        for feature in range(0, features, LANES):
            total = simd.cast(0, source)
            for entry in range(row * top_k, row * top_k + top_k):
                position = inverse[entry]
                simd.prefetch(source + (inverse[entry + ahead] * features + feature))
                if 0 <= position < positions:
                    vector = simd.load(source + (position * features + feature), features - feature)
                    total += gated(vector, gates, entry)
            simd.store(out + (row * features + feature), total, features - feature)


@parallel
@inline
def _dot(first: int, last: int, left: Any, right: Any, inverse: Any, out: Any, sizes: Any) -> None:
    positions, features, top_k = sizes
    for entry in range(first, last):
        position = inverse[entry]
        total = simd.cast(0, left)
        if 0 <= position < positions:
            row = left + entry // top_k * features
            other = right + position * features
            upcoming = right + inverse[min(entry + _PREFETCH_DISTANCE, last - 1)] * features
            excess = total
            for start in range(0, features, DOT_BLOCK):
                part = simd.cast(0, left)
                for feature in range(start, min(start + DOT_BLOCK, features), LANES):
                    count = features - feature
                    simd.prefetch(upcoming + feature)
                    products = simd.load(row + feature, count) * simd.load(other + feature, count)
                    part += simd.where(simd.lane_numbers(LANES) < min(count, LANES), products, 0)
                total, excess = compensated_add(total, excess, part)
        out[entry] = simd.total(total)


@parallel
@inline
def _sum_runs(first: int, last: int, source: Any, gates: Any, order: Any, offsets: Any, out: Any, sizes: Any) -> None:
    """A job is a strip of the features of one run. It takes a few rows at a time, which are then in the cache."""
    experts, features, top_k = sizes
    zero = simd.cast(0, source)
    totals = on_stack(_STRIP, simd.lane(zero, 0))
    starts = on_stack(_SUM_BLOCK, first)
    for job in range(first, last):
        expert = job % experts
        left = job // experts * _STRIP
        columns = min(features - left, _STRIP)
        end = offsets[expert + 1]
        for column in range(0, columns, LANES):
            simd.store(totals + column, zero, LANES)
        for top in range(offsets[expert], end, _SUM_BLOCK):
            for row in range(min(end - top, _SUM_BLOCK)):
                starts[row] = order[top + row] // top_k * features + left
            for column in range(0, columns, LANES):
                part = zero
                for row in range(min(end - top, _SUM_BLOCK)):
                    pointer = source + (starts[row] + column)
                    simd.prefetch(pointer + 2 * LANES)
                    part += gated(simd.load(pointer, columns - column), gates, order[top + row])
                simd.store(totals + column, simd.load(totals + column, LANES) + part, LANES)
        for column in range(0, columns, LANES):
            simd.store(out + (expert * features + left + column), simd.load(totals + column, LANES), columns - column)


@kernel
def gather(team: Team, positions: int, source: Any, gates: Any, order: Any, out: Any, sizes: tuple[int, ...]) -> None:
    _gather(team, positions, (source, gates, order, out, sizes))


@kernel
def combine(team: Team, rows: int, source: Any, gates: Any, inverse: Any, out: Any, sizes: tuple[int, ...]) -> None:
    _combine(team, rows, (source, gates, inverse, out, sizes))


@kernel
def dot(team: Team, entries: int, left: Any, right: Any, inverse: Any, out: Any, sizes: tuple[int, ...]) -> None:
    _dot(team, entries, (left, right, inverse, out, sizes))


@kernel
def sum_runs(team: Team, source: Any, gates: Any, order: Any, offsets: Any, out: Any, sizes: tuple[int, ...]) -> None:
    _sum_runs(team, sizes[0] * ((sizes[1] + _STRIP - 1) // _STRIP), (source, gates, order, offsets, out, sizes))
