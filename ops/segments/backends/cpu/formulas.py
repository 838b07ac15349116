"""The formulas of `passes.py` on SIMD vectors. They touch no memory, so each serves every tiling.

A reduction's state is a tuple of vectors. `identity` is the state of no rows, `lift` that of one row, `combine` joins
two, and `finish` gives the results. On a graph, `along_edge` makes the row that is lifted, and `join_edge` also joins
it to a state. A broadcast `prepare`s what a segment's rows have in common, and `apply`s it to each. What goes into
`result` unchanged, it encodes just once. `index` is a row's number in its batch, and `rows` is the number past the
last.
"""

from typing import Any

import numpy as np

from ...._cpu import floats
from ...._cpu.generic import Strategy, mapped
from ...._cpu.jit import inline
from ...._cpu.simd import cast, encoded, maximum, may_hold_nan, multiply_add, opaque, swap_lanes, where
from .messages import message, rounded_message, score_terms, weighted, where_active

_swap_each = mapped(swap_lanes)


@inline
def _across(formula: Any, state: Any, packing: Any) -> Any:
    """Combines the rows of a packed vector, and leaves the result in each of them."""
    for distance in (16, 8, 4, 2, 1):
        if distance < packing.rows:
            state = formula.combine(state, _swap_each(state, distance, packing.period))
    return state


@inline
def _larger(a: Any, b: Any) -> Any:
    """The maximum, in which NaN wins. LLVM would merge the two choices into one, and lose the `max` instruction."""
    return where(b != b, b, opaque(maximum(b, a)))


@inline
def attains(data: Any, output: Any) -> Any:
    return (data == output) | (data != data)


@inline
def chosen(edge: Any, data: Any, output: Any, terms: Any) -> Any:
    """The terms of the features whose message has won a maximum or minimum, and has passed the ReLU."""
    return where(attains(rounded_message(edge, data), output), where_active(edge, data, terms), 0)


@inline
def _join_edge(formula: Any, state: Any, edge: Any, row: Any, segment: Any, index: Any) -> Any:
    return formula.combine(state, formula.lift(formula.along_edge(edge, row, segment), segment, index))


class Sum(Strategy):
    identity = inline(lambda zero, rows: (zero,))
    lift = inline(lambda row, segment, index: (row[0],))
    combine = inline(lambda a, b: (a[0] + b[0],))
    finish = inline(lambda state, length, initial: (state[0] + initial,))
    along_edge = inline(lambda edge, row, segment: (message(edge, row[0]),))
    join_edge = _join_edge
    across = _across


class FusedSum(Sum):
    """A message that is just a product joins the sum by a fused multiply-add."""

    @inline
    def join_edge(formula: Any, state: Any, edge: Any, row: Any, segment: Any, index: Any) -> Any:
        if edge.weight is None or edge.addend is not None or edge.relu:
            return _join_edge(formula, state, edge, row, segment, index)
        return (multiply_add(row[0], edge.weight, state[0]),)


class Mean(Sum):
    finish = inline(lambda state, length, initial: (state[0] / length,))


class MeanFromInitial(FusedSum):
    finish = inline(lambda state, length, initial: ((state[0] + initial) / max(length, 1),))


class Dot(Sum):
    lift = inline(lambda row, segment, index: (row[0] * row[1],))


class Ties(Sum):
    """Of a 1 that it can see, LLVM makes a conversion of the mask, which packs that into bytes and back."""

    identity = inline(lambda zero, rows: (cast(0, rows),))
    lift = inline(lambda row, segment, index: (where(attains(row[0], segment[0]), opaque(cast(1, index)), 0),))
    finish = inline(lambda state, length, initial: state)


class Chosen(Sum):
    along_edge = inline(lambda edge, row, segment: (chosen(edge, segment[0], row[0], weighted(edge, row[1])),))


class Active(Sum):
    along_edge = inline(lambda edge, row, segment: (where_active(edge, segment[0], weighted(edge, row[0])),))


class ScoreGrad(Sum):
    along_edge = inline(lambda edge, row, segment: score_terms(edge, row[0], segment[0]))
    finish = inline(lambda state, length, initial: state)


class ScoreGrads(ScoreGrad):
    identity = inline(lambda zero, rows: (zero, zero))
    lift = inline(lambda row, segment, index: row)
    combine = inline(lambda a, b: (a[0] + b[0], a[1] + b[1]))


class _MaxOfNumbers(Strategy):
    combine = inline(lambda a, b: (maximum(b[0], a[0]),))


_MAX_OF_NUMBERS = _MaxOfNumbers()


class Max(Sum):
    along_edge = inline(lambda edge, row, segment: (rounded_message(edge, row[0]),))
    identity = inline(lambda zero, rows: (zero - np.inf,))
    combine = inline(lambda a, b: (_larger(a[0], b[0]),))
    finish = inline(lambda state, length, initial: (_larger(state[0], initial),))

    @inline
    def across(formula: Any, state: Any, packing: Any) -> Any:
        """One look for NaNs takes a third of the work of letting them win at each step."""
        if may_hold_nan(state[0]):
            return _across(formula, state, packing)
        return _across(_MAX_OF_NUMBERS, state, packing)


class Min(Max):
    """Each minimum is the negated maximum of the negated rows."""

    lift = inline(lambda row, segment, index: (row[0] * -1,))
    finish = inline(lambda state, length, initial: (_larger(state[0], initial * -1) * -1,))


class MaxAndTies(Max):
    identity = inline(lambda zero, rows: (zero - np.inf, cast(0, rows)))
    lift = inline(lambda row, segment, index: (row[0], opaque(cast(1, index))))
    finish = inline(lambda state, length, initial: (_larger(state[0], initial), state[1]))
    across = _across

    @inline
    def combine(a: Any, b: Any) -> Any:
        peak = _larger(a[0], b[0])
        return peak, where(attains(a[0], peak), a[1], 0) + where(attains(b[0], peak), b[1], 0)


class MinAndTies(MaxAndTies):
    lift = inline(lambda row, segment, index: (row[0] * -1, opaque(cast(1, index))))
    finish = inline(lambda state, length, initial: (_larger(state[0], initial * -1) * -1, state[1]))


class MaxAndRow(Sum):
    identity = inline(lambda zero, rows: (zero + np.nan, rows))
    lift = inline(lambda row, segment, index: (row[0], index))
    finish = inline(lambda state, length, initial: (state[0] if length else initial, state[1]))

    @inline
    def combine(a: Any, b: Any) -> Any:
        a_loses = (b[0] > a[0]) | (a[0] != a[0])
        b_loses = (a[0] > b[0]) | (b[0] != b[0])
        take_b = where(a_loses ^ b_loses, a_loses, b[1] < a[1])
        return where(take_b, b[0], a[0]), where(take_b, b[1], a[1])


class MinAndRow(MaxAndRow):
    lift = inline(lambda row, segment, index: (row[0] * -1, index))
    finish = inline(lambda state, length, initial: (state[0] * -1 if length else initial, state[1]))


# A product is a mantissa and a tally. The tally's low bits count zeros, infinities and NaNs, each as 0, 1 or "more"
# with a spare bit to add into, and the rest is the exponent. So a factor can be taken out again, whatever it is.
_ZERO = 0o1
_INFINITY = 0o10
_NAN = 0o100
_EXPONENT_SHIFT = 9
_SPARE_BITS = 0o444


@inline
def _factor(x: Any) -> Any:
    mantissa, exponent = floats.split(x)
    tally = cast(exponent, 0) << _EXPONENT_SHIFT
    tally = where(x == 0, _ZERO, where(x != x, _NAN, where(x - x != 0, _INFINITY, tally)))
    return where(x != x, 1, mantissa), tally


@inline
def _multiply(a: Any, b: Any) -> Any:
    mantissa = a[0] * b[0]
    tally = a[1] + b[1]
    carried = tally & _SPARE_BITS
    tally = (tally ^ carried) | (carried >> 1)
    large = (mantissa >= 2) | (mantissa <= -2)
    return where(large, mantissa * 0.5, mantissa), where(large, tally + (1 << _EXPONENT_SHIFT), tally)


@inline
def _evaluate(product: Any) -> Any:
    mantissa, tally = product
    zero = (tally & 3 * _ZERO) != 0
    infinite = (tally & 3 * _INFINITY) != 0
    value = where(
        zero, mantissa * 0, where(infinite, mantissa * np.inf, floats.scale(mantissa, tally >> _EXPONENT_SHIFT))
    )
    return where((zero & infinite) | ((tally & 3 * _NAN) != 0), np.nan, value)


class Factors(Sum):
    identity = inline(lambda zero, rows: (zero + 1, cast(cast(0, rows), 0)))
    lift = inline(lambda row, segment, index: _factor(row[0]))
    combine = _multiply
    finish = inline(lambda state, length, initial: _multiply(state, _factor(initial)))


class Prod(Factors):
    finish = inline(lambda state, length, initial: (_evaluate(_multiply(state, _factor(initial))),))


_SUM = Sum()
_MAX = Max()


class ExpSum(Sum):
    identity = inline(lambda zero, rows: (zero - np.inf, zero))
    lift = inline(lambda row, segment, index: (row[0], cast(1, row[0])))
    finish = inline(lambda state, length, initial: state)

    @inline
    def combine(a: Any, b: Any) -> Any:
        """Only the side with the lower peak needs rescaling, so this takes one exp."""
        rises = b[0] > a[0]
        shrink = floats.exp(where(a[0] == b[0], 0, where(rises, a[0] - b[0], b[0] - a[0])))
        return _larger(a[0], b[0]), where(rises, a[1], b[1]) * shrink + where(rises, b[1], a[1])

    @inline
    def across(formula: Any, state: Any, packing: Any) -> Any:
        """Finds the peak first, to spare the four exps in a row that combining would take."""
        (peak,) = _across(_MAX, state[:1], packing)
        (total,) = _across(_SUM, (state[1] * floats.exp(where(state[0] == peak, 0, state[0] - peak)),), packing)
        return peak, total


class Logsumexp(ExpSum):
    finish = inline(lambda state, length, initial: (state[0] + floats.log(state[1]),))


class _Broadcast(Strategy):
    reads_bits = 0  # Whether 16-bit floats of the segments come as they are stored, and not widened.
    apply = inline(lambda row, prepared, index: prepared[0])


class Copy(_Broadcast):
    reads_bits = 1
    prepare = inline(lambda segment, length, result: segment)


class MeanGrad(_Broadcast):
    prepare = inline(lambda segment, length, result: (encoded(segment[0] / length, result),))


class ToRow(_Broadcast):
    prepare = inline(lambda segment, length, result: (encoded(segment[0], result), segment[1]))
    apply = inline(lambda row, prepared, index: where(cast(prepared[1], index) == index, prepared[0], 0))


class ExtremumGrad(_Broadcast):
    prepare = inline(lambda segment, length, result: (segment[0], encoded(segment[1] / segment[2], result)))
    apply = inline(lambda row, prepared, index: where(attains(row[0], prepared[0]), prepared[1], 0))


class ProdGrad(_Broadcast):
    prepare = inline(lambda segment, length, result: _multiply(segment[1:], _factor(segment[0])))

    @inline
    def apply(row: Any, product: Any, index: Any) -> Any:
        mantissa, tally = _factor(row[0])
        return _evaluate((product[0] / mantissa, product[1] - tally))


class Softmax(_Broadcast):
    """`peak - peak` makes a segment with an infinite peak NaN throughout, as `torch.softmax` does."""

    prepare = inline(lambda segment, length, result: (segment[0], 1 / segment[1] + (segment[0] - segment[0])))
    apply = inline(lambda row, prepared, index: floats.exp(row[0] - prepared[0]) * prepared[1])


class LogSoftmax(_Broadcast):
    prepare = inline(lambda segment, length, result: (segment[0], floats.log(segment[1]) + (segment[0] - segment[0])))
    apply = inline(lambda row, prepared, index: row[0] - prepared[0] - prepared[1])


class SoftmaxGrad(_Broadcast):
    prepare = inline(lambda segment, length, result: segment)
    apply = inline(lambda row, prepared, index: row[1] * (row[0] - prepared[0]))


class LogSoftmaxGrad(SoftmaxGrad):
    apply = inline(lambda row, prepared, index: row[0] - floats.exp(row[1]) * prepared[0])


class LogsumexpGrad(Softmax):
    prepare = inline(lambda segment, length, result: (segment[1], segment[0] / segment[2]))


_BY_NAME: dict[str, type[Strategy]] = {
    "sum": FusedSum,
    "mean": Mean,
    "mean_from_initial": MeanFromInitial,
    "dot": Dot,
    "ties": Ties,
    "chosen": Chosen,
    "active": Active,
    "score_grad": ScoreGrad,
    "score_grads": ScoreGrads,
    "max": Max,
    "min": Min,
    "max_and_ties": MaxAndTies,
    "min_and_ties": MinAndTies,
    "max_and_row": MaxAndRow,
    "min_and_row": MinAndRow,
    "prod": Prod,
    "factors": Factors,
    "exp_sum": ExpSum,
    "logsumexp": Logsumexp,
    "copy": Copy,
    "mean_grad": MeanGrad,
    "to_row": ToRow,
    "extremum_grad": ExtremumGrad,
    "prod_grad": ProdGrad,
    "softmax": Softmax,
    "log_softmax": LogSoftmax,
    "softmax_grad": SoftmaxGrad,
    "log_softmax_grad": LogSoftmaxGrad,
    "logsumexp_grad": LogsumexpGrad,
}


def named(name: str) -> Strategy:
    """The formula that `passes.py` calls so."""
    return _BY_NAME[name]()
