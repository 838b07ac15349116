"""The SDDMM: for each edge, terms of its source's, its target's and its own features, or each head's sum of them."""

from typing import Any

from ...._cpu import simd
from ...._cpu.jit import inline, kernel
from ...._cpu.pointer import per_line
from ...._cpu.sums import compensated_add
from ...._cpu.threads import Team, parallel
from ....segments.backends.cpu.readers import ENTRIES_AHEAD, in_range
from ....segments.backends.cpu.tiles import rows_ahead
from .. import Operands
from .terms import terms

_TARGETS_AHEAD = 4
_CHAIN = 128  # Features, which are 8 additions in each of 16 lanes.


@inline
def _chain(formula: Any, lanes: int, rows: Any, head: int, start: int, features: int) -> Any:
    """The terms of one or more full vectors of features, added lane by lane."""
    sums = terms(formula, lanes, rows, head, start)
    for feature in range(lanes, features, lanes):
        sums += terms(formula, lanes, rows, head, start + feature)
    return sums


@inline
def _lane_sums(formula: Any, rows: Any, head: int, features: int) -> Any:
    """The terms of a head's full vectors, added lane by lane.

    Short chains, joined by compensated summation, keep the error of a long row at that of a short one.
    """
    full = features & -formula.lanes
    sums = _chain(formula, formula.lanes, rows, head, head * features, min(full, _CHAIN))
    excess = simd.cast(0, sums)
    for feature in range(_CHAIN, full, _CHAIN):
        part = _chain(formula, formula.lanes, rows, head, head * features + feature, min(full - feature, _CHAIN))
        sums, excess = compensated_add(sums, excess, part)
    return sums


@inline
def _write_sums(formula: Any, rows: Any, heads: int, features: int, result: Any) -> None:
    if formula.sums_in_fours:
        for head in range(0, heads, 4):
            sums = ()  # type: tuple[Any, ...]
            for offset in (0, 1, 2, 3):
                sums = (*sums, _lane_sums(formula, rows, head + offset, features))
            simd.store(result + head, simd.four_totals(*sums), 4)
    else:
        rest = features & formula.lanes - 1
        for head in range(heads):
            total = simd.total(_lane_sums(formula, rows, head, features))
            if rest:
                total += simd.total(_chain(formula, 1, rows, head, (head + 1) * features - rest, rest))
            result[head] = total


@inline
def _write_terms(formula: Any, rows: Any, heads: int, features: int, streams: bool, result: Any) -> None:
    """A head's last vector overlaps its neighbour rather than take a mask."""
    lanes = formula.lanes
    for head in range(heads):
        for feature in range(0, features, lanes):
            column = head * features + min(feature, features - lanes)
            values = terms(formula, lanes, rows, head, column)
            if streams:
                simd.stream(result + column, values)
            else:
                simd.store(result + column, values, lanes)


@inline
def _advanced(operand: Any, offset: int) -> Any:
    return None if operand is None else operand + offset


@inline
def _prefetch(operand: Any, number: int, features: int) -> None:
    """A row that does not start on a cache line may end in one more."""
    if operand is not None:
        row = operand + number * features
        for feature in range(0, features, per_line(row)):
            simd.prefetch(row + feature)
        simd.prefetch(row + (features - 1))


@inline
def _target_of(offsets: Any, edge: int, num_targets: int) -> int:
    low = 0
    high = num_targets
    while low < high:
        middle = (low + high) >> 1
        if offsets[middle + 1] <= edge:
            low = middle + 1
        else:
            high = middle
    return low


@parallel
@inline
def _dots(first: int, last: int, formula: Any, operands: Any, links: Any, result: Any, sizes: Any) -> None:
    offsets, sources, order = links
    edges, num_sources, num_targets, streams, heads, features, row_bytes, lookahead_bytes = sizes
    heads = formula.heads or heads
    features = formula.features or features
    row = heads * features
    weights_row = row if formula.has_wide_weights else heads
    result_row = heads if formula.sums else row
    ahead = rows_ahead(lookahead_bytes, row_bytes)
    target = _target_of(offsets, first, num_targets)
    for position in range(first, last):
        while target < num_targets and offsets[target + 1] <= position:
            target += 1
            _prefetch(operands.target, target + _TARGETS_AHEAD, row)
            _prefetch(operands.output, target + _TARGETS_AHEAD, row)
        later = min(position + ahead, edges - 1)
        later_edge = in_range(order[later], edges)
        simd.prefetch(sources + (position + ENTRIES_AHEAD))
        simd.prefetch(order + (position + ENTRIES_AHEAD))
        _prefetch(operands.source, in_range(sources[later], num_sources), row)
        _prefetch(operands.weights, later_edge, weights_row)
        _prefetch(operands.addend, later_edge, row)
        if formula.sums:
            simd.prefetch(result + later_edge * heads)
        elif not streams:
            _prefetch(result, later_edge, row)
        edge = in_range(order[position], edges)
        own = result + edge * result_row
        if target >= num_targets:
            for column in range(result_row):
                own[column] = 0
            continue
        rows = Operands(
            operands.source + in_range(sources[position], num_sources) * row,
            operands.target + target * row,
            _advanced(operands.output, target * row),
            _advanced(operands.weights, edge * weights_row),
            _advanced(operands.addend, edge * row),
            operands.vector,
            operands.negative_slope,
        )
        if formula.sums:
            _write_sums(formula, rows, heads, features, own)
        else:
            _write_terms(formula, rows, heads, features, streams, own)
    if streams:
        simd.end_streaming()


@kernel
def dots(team: Team, formula: Any, operands: Any, links: Any, result: Any, sizes: Any) -> None:
    """Each thread owns an equal run of the edges sorted by target, and writes their results in the edges' own order.

    A target's row so stays in L1, and only the source's and the edge's own come from memory. With `streams`, terms
    get non-temporal stores, for which each vector must be aligned.
    """
    _dots(team, sizes[0], (formula, Operands(*operands), links, result, sizes))
