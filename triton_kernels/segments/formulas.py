"""What the passes can compute, by name. The formulas touch no memory, so each serves every tiling.

A reduction's state is a tuple of tiles. `identity` is the state of no rows, `lift` that of one row, `combine` joins
two, and `finish` gives the results. `row` and `segment` are tuples of inputs, `index` is a row's number in its batch,
and `rows` is the number past the last. A minimum is the maximum with a `SIGN` of -1.
"""

# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..numerics import divide, divide_by_count
from .messages import message, rounded_message, score_terms, weighted, where_active
from .products import evaluate, factor, multiply


class ReductionTraits(NamedTuple):
    """What a launcher has to know of a reduction's formula."""

    negates: str | None = None  # The formula that it is, with a `SIGN` of -1.
    is_product: bool = False  # Its state is a float and an int64, which leaves few registers.
    is_plain_sum: bool = False  # Into the rows' own dtype it never spills, and would only waste more registers.


REDUCTIONS = {
    "sum": ReductionTraits(is_plain_sum=True),
    "mean": ReductionTraits(is_plain_sum=True),
    "mean_from_initial": ReductionTraits(),
    "dot": ReductionTraits(),
    "grad_per_tie": ReductionTraits(),
    "chosen": ReductionTraits(),
    "active": ReductionTraits(),
    "score_grad": ReductionTraits(),
    "score_grads": ReductionTraits(),
    "max": ReductionTraits(),
    "max_and_ties": ReductionTraits(),
    "max_and_row": ReductionTraits(),
    "min": ReductionTraits(negates="max"),
    "min_and_ties": ReductionTraits(negates="max_and_ties"),
    "min_and_row": ReductionTraits(negates="max_and_row"),
    "prod": ReductionTraits(is_product=True),
    "factors": ReductionTraits(is_product=True),
    "exp_sum": ReductionTraits(),
    "logsumexp": ReductionTraits(),
}


class BroadcastTraits(NamedTuple):
    """What a launcher has to know of a broadcast's formula."""

    live_vectors: int = 2  # How many a thread holds for each that it stores.
    is_copy: bool = False  # It never spills, and would only waste more registers.


BROADCASTS = {
    "copy": BroadcastTraits(live_vectors=1, is_copy=True),
    "mean_grad": BroadcastTraits(live_vectors=1),
    "marked": BroadcastTraits(live_vectors=1),
    "to_row": BroadcastTraits(),
    "extremum_grad": BroadcastTraits(),
    "prod_grad": BroadcastTraits(live_vectors=4),
    "softmax": BroadcastTraits(),
    "log_softmax": BroadcastTraits(),
    "softmax_grad": BroadcastTraits(),
    "log_softmax_grad": BroadcastTraits(),
    "logsumexp_grad": BroadcastTraits(),
}


@triton.jit
def attains(data: tensor, output: tensor) -> tensor:
    """Whether a row gets a part of the gradient of a maximum or minimum."""
    return (data == output) | (data != data)


@triton.jit
def _larger(a: tensor, b: tensor) -> tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def identity(REDUCTION: constexpr, zeros: tensor, rows: tensor) -> tl.tuple:
    if REDUCTION == "grad_per_tie":
        state = (tl.zeros_like(rows),)
    elif REDUCTION == "max":
        state = (zeros - float("inf"),)
    elif REDUCTION == "max_and_ties":
        state = zeros - float("inf"), tl.zeros_like(rows)
    elif REDUCTION == "max_and_row":
        state = zeros + float("nan"), rows
    elif REDUCTION == "prod" or REDUCTION == "factors":
        state = zeros + 1, tl.zeros(zeros.shape, tl.int64)
    elif REDUCTION == "exp_sum" or REDUCTION == "logsumexp":  # The peak, and the sum of exp(row - peak).
        state = zeros - float("inf"), zeros
    elif REDUCTION == "score_grads":
        state = zeros, zeros
    else:
        state = (zeros,)
    return state


@triton.jit
def chosen(
    data: tensor, weight: tensor, addend: tensor, RELU: constexpr, DTYPE: constexpr, output: tensor, terms: tensor
) -> tensor:
    """The terms of the features whose message has won a maximum or minimum, and has passed the ReLU."""
    wins = attains(rounded_message(data, weight, addend, RELU, DTYPE), output)
    return tl.where(wins, where_active(data, weight, addend, RELU, terms), 0)


@triton.jit
def along_edge(
    REDUCTION: constexpr,
    RELU: constexpr,
    DTYPE: constexpr,
    row: tl.tuple,
    segment: tl.tuple,
    weight: tensor,
    addend: tensor,
    vector: tensor,
    initial: tensor,
) -> tl.tuple:
    """On a graph, the row that is lifted."""
    if REDUCTION == "chosen":
        made = (chosen(segment[0], weight, addend, RELU, DTYPE, row[0], weighted(row[1], weight)),)
    elif REDUCTION == "active":
        made = (where_active(segment[0], weight, addend, RELU, weighted(row[0], weight)),)
    elif REDUCTION == "score_grad" or REDUCTION == "score_grads":
        made = score_terms(row[0], segment[0], weight, addend, vector, initial)
    elif REDUCTION == "max" or REDUCTION == "max_and_ties":
        made = (rounded_message(row[0], weight, addend, RELU, DTYPE),)
    else:
        made = (message(row[0], weight, addend, RELU),)
    return made


@triton.jit
def lift(REDUCTION: constexpr, SIGN: constexpr, row: tl.tuple, segment: tl.tuple, index: tensor) -> tl.tuple:
    if REDUCTION == "grad_per_tie":
        state = (attains(row[0], segment[0]).to(index.dtype),)
    elif REDUCTION == "score_grads":
        state = row
    elif REDUCTION == "max_and_ties":
        state = row[0] * SIGN, tl.full(index.shape, 1, index.dtype)
    elif REDUCTION == "max_and_row":
        state = row[0] * SIGN, index
    elif REDUCTION == "prod" or REDUCTION == "factors":
        state = factor(row[0])
    elif REDUCTION == "exp_sum" or REDUCTION == "logsumexp":
        state = row[0], tl.zeros_like(row[0]) + 1
    else:
        state = (row[0] * (row[1] if REDUCTION == "dot" else SIGN),)
    return state


@triton.jit
def combine(REDUCTION: constexpr, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    if REDUCTION == "max":
        state = (_larger(a[0], b[0]),)
    elif REDUCTION == "max_and_ties":
        peak = _larger(a[0], b[0])
        state = peak, tl.where(attains(a[0], peak), a[1], 0) + tl.where(attains(b[0], peak), b[1], 0)
    elif REDUCTION == "max_and_row":
        a_loses = (b[0] > a[0]) | (a[0] != a[0])
        b_loses = (a[0] > b[0]) | (b[0] != b[0])
        take_b = tl.where(a_loses != b_loses, a_loses, b[1] < a[1])
        state = tl.where(take_b, b[0], a[0]), tl.where(take_b, b[1], a[1])
    elif REDUCTION == "prod" or REDUCTION == "factors":
        state = multiply(a, b)
    elif (
        REDUCTION == "exp_sum" or REDUCTION == "logsumexp"
    ):  # Only the side with the lower peak needs rescaling: one exp.
        rises = b[0] > a[0]
        shrink = tl.exp(tl.where(a[0] == b[0], 0, -tl.abs(a[0] - b[0])))
        state = _larger(a[0], b[0]), tl.where(rises, a[1], b[1]) * shrink + tl.where(rises, b[1], a[1])
    elif REDUCTION == "score_grads":
        state = a[0] + b[0], a[1] + b[1]
    else:
        state = (a[0] + b[0],)
    return state


@triton.jit
def finish(
    REDUCTION: constexpr,
    SIGN: constexpr,
    NEUTRAL: constexpr,
    state: tl.tuple,
    segment: tl.tuple,
    length: tensor,
    initial: tensor,
) -> tl.tuple:
    """`NEUTRAL`, if given, replaces `initial` in each segment that has rows."""
    if NEUTRAL is not None:
        initial = tl.where(length > 0, NEUTRAL, initial)
    if REDUCTION == "sum":
        results = (state[0] + initial,)
    elif REDUCTION == "mean":
        results = (divide(state[0], length),)
    elif REDUCTION == "mean_from_initial":
        results = (divide(state[0] + initial, tl.maximum(length, 1)),)
    elif REDUCTION == "grad_per_tie":
        results = (divide(segment[1], tl.maximum(state[0], 1)),)
    elif REDUCTION == "max" or REDUCTION == "max_and_ties":
        results = _larger(state[0], initial * SIGN) * SIGN, state[len(state) - 1]
    elif REDUCTION == "max_and_row":
        results = tl.where(length > 0, state[0] * SIGN, initial), state[1]
    elif REDUCTION == "factors":
        results = multiply(state, factor(initial))
    elif REDUCTION == "prod":
        results = (evaluate(multiply(state, factor(initial))),)
    else:
        results = (state[0] + tl.log(state[1]),) if REDUCTION == "logsumexp" else state
    return results


@triton.jit
def broadcast_row(BROADCAST: constexpr, row: tl.tuple, segment: tl.tuple, length: tensor, index: tensor) -> tensor:
    """`passes.py` lists the inputs. `peak - peak` makes a segment with an infinite peak NaN, as in `torch.softmax`."""
    if BROADCAST == "copy":
        value = segment[0]
    elif BROADCAST == "mean_grad":
        value = divide_by_count(segment[0], length)
    elif BROADCAST == "to_row":
        value = tl.where(segment[1] == index, segment[0], 0)
    elif BROADCAST == "marked":
        value = tl.where(row[0], segment[0], 0)
    elif BROADCAST == "extremum_grad":
        output, grad, ties = segment
        value = tl.where(attains(row[0], output), divide(grad, ties), 0)
    elif BROADCAST == "prod_grad":
        grad, mantissa, tally = segment
        own = factor(row[0])
        value = evaluate(multiply((divide(mantissa, own[0]), tally - own[1]), factor(grad)))
    elif BROADCAST == "softmax" or BROADCAST == "log_softmax":
        shifted = row[0] - segment[0]
        total = segment[1] + (segment[0] - segment[0])
        value = divide(tl.exp(shifted), total) if BROADCAST == "softmax" else shifted - tl.log(total)
    elif BROADCAST == "logsumexp_grad":
        grad, peak, total = segment
        value = tl.exp(row[0] - peak) * divide(grad, total)
    else:
        grad, output = row
        value = output * (grad - segment[0]) if BROADCAST == "softmax_grad" else grad - tl.exp(output) * segment[0]
    return value
