"""The dot products of `edge_dot`. Threads take equal shares of the edges, which are sorted by target.

A target's row so stays in the cache, and only the source's comes from memory.
"""

from typing import Any

from ..._cpu import simd
from ..._cpu.generic import Strategy
from ..._cpu.jit import inline, kernel
from ..._cpu.pointer import per_line
from ..._cpu.sums import compensated_add
from ..._cpu.threads import Team, parallel
from ...segments.backends.cpu.formulas import attains
from ...segments.backends.cpu.readers import ENTRIES_AHEAD, in_range
from ...segments.backends.cpu.tiles import rows_ahead

_WIDTHS = {
    (lanes, is_all): Strategy.make(__name__, f"Lanes{lanes}x{is_all}", lanes=lanes, is_all=is_all)
    for lanes in (1, 2, 4, 8, 16)
    for is_all in (0, 1)
}
_SINGLE = _WIDTHS[1, 1]
_TARGETS_AHEAD = 4
_CHAIN = 128  # Features, which are 8 additions in each of 16 lanes.


def width_for(features: int) -> Any:
    """With `is_all`, one vector holds a head's features, and no loop is compiled."""
    lanes = min(1 << features.bit_length() - 1, 16)
    return _WIDTHS[lanes, lanes == features]


@inline
def _load(width: Any, pointer: Any) -> Any:
    return simd.load_lanes(pointer, width.lanes, width.lanes)


class Plain(Strategy):
    terms = inline(
        lambda width, data, source, target, _: _load(width, data[0] + source) * _load(width, data[1] + target)
    )


class Chosen(Strategy):
    """`data` ends with the output of a maximum or minimum, and its weights. Only the features that won it count."""

    @inline
    def terms(width: Any, data: Any, source: int, target: int, weight: int) -> Any:
        values = _load(width, data[0] + source)
        wins = attains(simd.rounded(values * data[3][weight], data[3]), _load(width, data[2] + target))
        return simd.where(wins, values * _load(width, data[1] + target), 0)


@inline
def _chain(formula: Any, width: Any, data: Any, source: int, target: int, weight: int, features: int) -> Any:
    """The terms of one or more whole vectors of features, added lane by lane."""
    sums = formula.terms(width, data, source, target, weight)
    for feature in range(width.lanes, features, width.lanes):
        sums += formula.terms(width, data, source + feature, target + feature, weight)
    return sums


@inline
def _dot(formula: Any, width: Any, data: Any, source: int, target: int, weight: int, features: int) -> Any:
    """Short chains, joined by compensated summation, keep the error of a long row at that of a short one."""
    if width.is_all:
        return simd.total(formula.terms(width, data, source, target, weight))
    whole = features - features % width.lanes
    sums = _chain(formula, width, data, source, target, weight, min(whole, _CHAIN))
    excess = simd.cast(0, sums)
    for feature in range(_CHAIN, whole, _CHAIN):
        part = _chain(formula, width, data, source + feature, target + feature, weight, min(whole - feature, _CHAIN))
        sums, excess = compensated_add(sums, excess, part)
    total = simd.total(sums)
    if whole < features:
        total += simd.total(_chain(formula, _SINGLE, data, source + whole, target + whole, weight, features - whole))
    return total


@inline
def _prefetch(row: Any, features: int) -> None:
    for feature in range(0, features, per_line(row)):
        simd.prefetch(row + feature)
    simd.prefetch(row + (features - 1))


@parallel
@inline
def _dots(first: int, last: int, formula: Any, width: Any, data: Any, links: Any, result: Any, sizes: Any) -> None:
    offsets, sources, order = links
    edges, num_sources, num_targets, heads, features, row_bytes, lookahead = sizes
    row = heads * features
    ahead = rows_ahead(lookahead, row_bytes)
    target = 0
    high = num_targets
    while target < high:
        middle = (target + high) >> 1
        target, high = (middle + 1, high) if offsets[middle + 1] <= first else (target, middle)
    for edge in range(first, last):
        while target < num_targets and offsets[target + 1] <= edge:
            target += 1
            _prefetch(data[1] + (target + _TARGETS_AHEAD) * row, row)
        later = min(edge + ahead, edges - 1)
        _prefetch(data[0] + in_range(sources[later], num_sources) * row, row)
        simd.prefetch(sources + (edge + ENTRIES_AHEAD))
        simd.prefetch(order + (edge + ENTRIES_AHEAD))
        simd.prefetch(result + in_range(order[later], edges) * heads)
        source = in_range(sources[edge], num_sources) * row
        place = in_range(order[edge], edges) * heads
        for head in range(heads):
            if target < num_targets:
                at = head * features
                result[place + head] = _dot(
                    formula, width, data, source + at, target * row + at, place + head, features
                )
            else:
                result[place + head] = 0


@kernel
def dots(team: Team, formula: Any, width: Any, data: Any, links: Any, result: Any, sizes: Any) -> None:
    _dots(team, sizes[0], (formula, width, data, links, result, sizes))
