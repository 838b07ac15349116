"""What a fold can compute. The formulas touch no memory, so each serves every tiling.

A state is a tuple of tiles. `identity` is the state of no rows, `lift` that of one row, `combine` joins two, and
`finish` gives the results. `row` and `segment` are tuples of inputs, `index` is a row's number in its batch, and `rows`
is the number past the last. Each minimum is the negated maximum of the negated rows.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor
from triton.language import tuple as State

from ..numerics import divide
from .products import evaluate, factor, multiply


class Formula(NamedTuple):
    identity: Any
    lift: Any
    combine: Any
    finish: Any


@triton.jit
def attains(data: tensor, output: tensor) -> tensor:
    """Whether a row shares the gradient of a maximum or minimum."""
    return (data == output) | (data != data)


@triton.jit
def _larger(a: tensor, b: tensor) -> tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _as_it_is(state: State, segment: State, length: tensor, initial: tensor) -> State:
    return state


# Sums


@triton.jit
def _zero(zeros: tensor, rows: tensor) -> State:
    return (zeros,)


@triton.jit
def _value(row: State, segment: State, index: tensor) -> State:
    return (row[0],)


@triton.jit
def _product_of_two(row: State, segment: State, index: tensor) -> State:
    return (row[0] * row[1],)


@triton.jit
def _no_count(zeros: tensor, rows: tensor) -> State:
    return (tl.zeros_like(rows),)


@triton.jit
def _is_tie(row: State, segment: State, index: tensor) -> State:
    return (attains(row[0], segment[0]).to(index.dtype),)


@triton.jit
def _share_of_ties(state: State, segment: State, length: tensor, initial: tensor) -> State:
    return (divide(segment[1], tl.maximum(state[0], 1)),)


@triton.jit
def _add(a: State, b: State) -> State:
    return (a[0] + b[0],)


@triton.jit
def _sum(state: State, segment: State, length: tensor, initial: tensor) -> State:
    return (state[0] + initial,)


@triton.jit
def _mean(state: State, segment: State, length: tensor, initial: tensor) -> State:
    return (divide(state[0], length),)


@triton.jit
def _mean_from_initial(state: State, segment: State, length: tensor, initial: tensor) -> State:
    return (divide(state[0] + initial, tl.maximum(length, 1)),)


# Maxima: alone, with the number of ties, or with the first row that has them


@triton.jit
def _lowest(zeros: tensor, rows: tensor) -> State:
    return (zeros - float("inf"),)


@triton.jit
def _negated(row: State, segment: State, index: tensor) -> State:
    return (row[0] * -1,)


@triton.jit
def _keep_larger(a: State, b: State) -> State:
    return (_larger(a[0], b[0]),)


@triton.jit
def _max(state: State, segment: State, length: tensor, initial: tensor) -> State:
    return _larger(state[0], initial), state[len(state) - 1]


@triton.jit
def _min(state: State, segment: State, length: tensor, initial: tensor) -> State:
    return _larger(state[0], initial * -1) * -1, state[len(state) - 1]


@triton.jit
def _lowest_never(zeros: tensor, rows: tensor) -> State:
    return zeros - float("inf"), tl.zeros_like(rows)


@triton.jit
def _value_once(row: State, segment: State, index: tensor) -> State:
    return row[0], tl.full(row[0].shape, 1, index.dtype)


@triton.jit
def _negated_once(row: State, segment: State, index: tensor) -> State:
    return row[0] * -1, tl.full(row[0].shape, 1, index.dtype)


@triton.jit
def _keep_larger_and_count(a: State, b: State) -> State:
    peak = _larger(a[0], b[0])
    return peak, tl.where(attains(a[0], peak), a[1], 0) + tl.where(attains(b[0], peak), b[1], 0)


@triton.jit
def _nowhere(zeros: tensor, rows: tensor) -> State:
    return zeros + float("nan"), rows


@triton.jit
def _value_here(row: State, segment: State, index: tensor) -> State:
    return row[0], index


@triton.jit
def _negated_here(row: State, segment: State, index: tensor) -> State:
    return row[0] * -1, index


@triton.jit
def _keep_first_larger(a: State, b: State) -> State:
    a_loses, b_loses = (b[0] > a[0]) | (a[0] != a[0]), (a[0] > b[0]) | (b[0] != b[0])
    take_b = tl.where(a_loses != b_loses, a_loses, b[1] < a[1])
    return tl.where(take_b, b[0], a[0]), tl.where(take_b, b[1], a[1])


@triton.jit
def _max_and_row(state: State, segment: State, length: tensor, initial: tensor) -> State:
    return tl.where(length > 0, state[0], initial), state[1]


@triton.jit
def _min_and_row(state: State, segment: State, length: tensor, initial: tensor) -> State:
    return tl.where(length > 0, state[0] * -1, initial), state[1]


# Products


@triton.jit
def _one(zeros: tensor, rows: tensor) -> State:
    return zeros + 1, tl.zeros(zeros.shape, tl.int64)


@triton.jit
def _factor(row: State, segment: State, index: tensor) -> State:
    return factor(row[0])


@triton.jit
def _factors(state: State, segment: State, length: tensor, initial: tensor) -> State:
    return multiply(state, factor(initial))


@triton.jit
def _prod(state: State, segment: State, length: tensor, initial: tensor) -> State:
    return (evaluate(multiply(state, factor(initial))),)


# Sums of exponentials, as the peak and the sum of exp(row - peak)


@triton.jit
def _no_exp(zeros: tensor, rows: tensor) -> State:
    return zeros - float("inf"), zeros


@triton.jit
def _one_exp(row: State, segment: State, index: tensor) -> State:
    return row[0], tl.zeros_like(row[0]) + 1


@triton.jit
def _add_exps(a: State, b: State) -> State:
    """Only the side with the lower peak needs rescaling, so this takes one exp."""
    rises = b[0] > a[0]
    shrink = tl.exp(tl.where(a[0] == b[0], 0, -tl.abs(a[0] - b[0])))
    return _larger(a[0], b[0]), tl.where(rises, a[1], b[1]) * shrink + tl.where(rises, b[1], a[1])


@triton.jit
def _logsumexp(state: State, segment: State, length: tensor, initial: tensor) -> State:
    return (state[0] + tl.log(state[1]),)


FORMULAS = {
    "sum": Formula(_zero, _value, _add, _sum),
    "mean": Formula(_zero, _value, _add, _mean),
    "mean_from_initial": Formula(_zero, _value, _add, _mean_from_initial),
    "dot": Formula(_zero, _product_of_two, _add, _as_it_is),
    "share_of_ties": Formula(_no_count, _is_tie, _add, _share_of_ties),
    "max": Formula(_lowest, _value, _keep_larger, _max),
    "min": Formula(_lowest, _negated, _keep_larger, _min),
    "max_and_ties": Formula(_lowest_never, _value_once, _keep_larger_and_count, _max),
    "min_and_ties": Formula(_lowest_never, _negated_once, _keep_larger_and_count, _min),
    "max_and_row": Formula(_nowhere, _value_here, _keep_first_larger, _max_and_row),
    "min_and_row": Formula(_nowhere, _negated_here, _keep_first_larger, _min_and_row),
    "prod": Formula(_one, _factor, multiply, _prod),
    "factors": Formula(_one, _factor, multiply, _factors),
    "exp_sum": Formula(_no_exp, _one_exp, _add_exps, _as_it_is),
    "logsumexp": Formula(_no_exp, _one_exp, _add_exps, _logsumexp),
}
