"""The SDDMM: for each edge and head, a sum of terms of its source's and its target's features."""

from typing import Any

from ...._cpu import simd
from ...._cpu.generic import Strategy
from ...._cpu.jit import inline, kernel
from ...._cpu.pointer import per_line
from ...._cpu.sums import compensated_add
from ...._cpu.threads import Team, parallel
from ....segments.backends.cpu.formulas import attains
from ....segments.backends.cpu.readers import ENTRIES_AHEAD, in_range
from ....segments.backends.cpu.tiles import rows_ahead

_VECTORS = {
    (lanes, is_single): Strategy.make(__name__, f"Lanes{lanes}x{is_single}", lanes=lanes, is_single=is_single)
    for lanes in (1, 2, 4, 8, 16)
    for is_single in (0, 1)
}
_SCALAR = _VECTORS[1, 1]
_TARGETS_AHEAD = 4
_CHAIN = 128  # Features, which are 8 additions in each of 16 lanes.


def vector_for(features: int) -> Any:
    """With `is_single`, one vector holds a head's features, and no loop is compiled."""
    lanes = min(1 << features.bit_length() - 1, 16)
    return _VECTORS[lanes, lanes == features]


@inline
def _load(vector: Any, pointer: Any) -> Any:
    return simd.load_lanes(pointer, vector.lanes, vector.lanes)


class Dot(Strategy):
    is_across_heads = False
    terms = inline(
        lambda vector, data, source, target, _: _load(vector, data[0] + source) * _load(vector, data[1] + target)
    )


class Add(Strategy):
    """A head has one feature, so a vector holds several heads."""

    is_across_heads = True
    terms = inline(
        lambda vector, data, source, target, _: _load(vector, data[0] + source) + _load(vector, data[1] + target)
    )


class Chosen(Dot):
    """`data` ends with the output of a maximum or minimum, and its weights. Only the features that won it count."""

    @inline
    def terms(vector: Any, data: Any, source: int, target: int, weight: int) -> Any:
        values = _load(vector, data[0] + source)
        wins = attains(simd.rounded(values * data[3][weight], data[3]), _load(vector, data[2] + target))
        return simd.where(wins, values * _load(vector, data[1] + target), 0)


FORMULAS: dict[str, Dot | Add] = {"dot": Dot(), "chosen": Chosen(), "add": Add()}


@inline
def _chain(formula: Any, vector: Any, data: Any, source: int, target: int, weight: int, features: int) -> Any:
    """The terms of one or more full vectors of features, added lane by lane."""
    sums = formula.terms(vector, data, source, target, weight)
    for feature in range(vector.lanes, features, vector.lanes):
        sums += formula.terms(vector, data, source + feature, target + feature, weight)
    return sums


@inline
def _dot(formula: Any, vector: Any, data: Any, source: int, target: int, weight: int, features: int) -> Any:
    """Short chains, joined by compensated summation, keep the error of a long row at that of a short one."""
    if vector.is_single:
        return simd.total(formula.terms(vector, data, source, target, weight))
    full = features - features % vector.lanes
    sums = _chain(formula, vector, data, source, target, weight, min(full, _CHAIN))
    excess = simd.cast(0, sums)
    for feature in range(_CHAIN, full, _CHAIN):
        part = _chain(formula, vector, data, source + feature, target + feature, weight, min(full - feature, _CHAIN))
        sums, excess = compensated_add(sums, excess, part)
    total = simd.total(sums)
    if full < features:
        total += simd.total(_chain(formula, _SCALAR, data, source + full, target + full, weight, features - full))
    return total


@inline
def _prefetch(row: Any, features: int) -> None:
    for feature in range(0, features, per_line(row)):
        simd.prefetch(row + feature)
    simd.prefetch(row + (features - 1))


@parallel
@inline
def _dots(first: int, last: int, formula: Any, vector: Any, data: Any, links: Any, result: Any, sizes: Any) -> None:
    offsets, sources, order = links
    edges, num_sources, num_targets, heads, features, row_bytes, lookahead = sizes
    row = heads * features
    ahead = rows_ahead(lookahead, row_bytes)
    target = 0
    high = num_targets
    while target < high:
        middle = (target + high) >> 1
        if offsets[middle + 1] <= first:
            target = middle + 1
        else:
            high = middle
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
        output = in_range(order[edge], edges) * heads
        if target >= num_targets:
            for head in range(heads):
                result[output + head] = 0
        elif formula.is_across_heads:
            for head in range(0, heads, vector.lanes):
                terms = formula.terms(vector, data, source + head, target * row + head, 0)
                simd.store(result + (output + head), terms, vector.lanes)
        else:
            for head in range(heads):
                starts = (source + head * features, target * row + head * features, output + head)
                result[output + head] = _dot(formula, vector, data, *starts, features)


@kernel
def dots(team: Team, formula: Any, vector: Any, data: Any, links: Any, result: Any, sizes: Any) -> None:
    """Each thread owns an equal run of the edges sorted by target, and writes their results in the edges' own order.

    A target's row so stays in L1, and only the source's comes from memory.
    """
    _dots(team, sizes[0], (formula, vector, data, links, result, sizes))
