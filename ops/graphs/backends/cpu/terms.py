"""The formulas of the SDDMM on SIMD vectors. `rows` are an edge's `Operands`, as pointers to its own rows of them."""

import functools
from typing import Any

from ...._cpu import simd
from ...._cpu.generic import Strategy
from ...._cpu.jit import inline
from ....segments.backends.cpu.formulas import chosen
from ....segments.backends.cpu.messages import Edge, score_terms, where_active
from ....segments.layout import Layout
from .. import Formula

_LONGEST_SHORT_ROW = 128


@inline
def _load(row: Any, column: int, lanes: int, like: Any) -> Any:
    return None if row is None else simd.cast(simd.load_lanes(row + column, lanes, lanes), like)


@inline
def terms(formula: Any, lanes: int, rows: Any, head: int, column: int) -> Any:
    """Those of so many features from `column` on, which all belong to `head` unless each has its own weight."""
    like = rows.source
    weight = None
    if formula.has_wide_weights:
        weight = _load(rows.weights, column, lanes, like)
    elif rows.weights is not None:
        weight = rows.weights[head]
    addend = _load(rows.addend, column, lanes, like)
    edge = Edge(weight, addend, _load(rows.vector, column, lanes, like), formula.relu, rows.negative_slope, like)
    source = _load(rows.source, column, lanes, like)
    return formula.apply(edge, source, _load(rows.target, column, lanes, like), _load(rows.output, column, lanes, like))


@inline
def _where_reached(edge: Any, source: Any, output: Any, values: Any) -> Any:
    return where_active(edge, source, values) if output is None else chosen(edge, source, output, values)


_APPLY = {
    "dot": inline(lambda edge, source, target, output: source * target),
    "add": inline(lambda edge, source, target, output: source + target),
    "weights_grad": inline(lambda edge, source, target, output: _where_reached(edge, source, output, source * target)),
    "addend_grad": inline(lambda edge, source, target, output: _where_reached(edge, source, output, target)),
    "score": inline(lambda edge, source, target, output: score_terms(edge, source, target)[1] * edge.vector),
    "score_grad": inline(lambda edge, source, target, output: score_terms(edge, source, target)[0]),
}


@functools.cache
def _strategy(name: str, **traits: int) -> Any:
    return Strategy.make(__name__, "_".join([name, *map(str, traits.values())]), apply=_APPLY[name], **traits)


def strategy_for(layout: Layout, formula: Formula, heads: int) -> Any:
    """A short row's `heads` and their `features` are constants, which unrolls its loops. Otherwise 0."""
    features = layout.features // heads
    is_short = layout.features <= _LONGEST_SHORT_ROW
    lanes = min(1 << features.bit_length() - 1, simd.LANES)
    return _strategy(
        formula.name,
        heads=heads * is_short,
        features=features * (is_short or lanes == features),
        lanes=lanes,
        sums=formula.sums(layout),
        sums_in_fours=formula.sums(layout) and heads % 4 == 0 and lanes >= 4 and features % lanes == 0,
        relu=formula.message.relu,
        has_wide_weights=layout.has_feature_heads,
    )
