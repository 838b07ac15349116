"""What a spread can compute: a row's result from its own inputs, its segment's, the length and its number."""

import triton
import triton.language as tl
from triton.language import tensor
from triton.language import tuple as Inputs

from ..numerics import divide, divide_by_count
from .fold_formulas import attains
from .products import evaluate, factor, multiply


@triton.jit
def _copy(row: Inputs, segment: Inputs, length: tensor, index: tensor) -> tensor:
    return segment[0]


@triton.jit
def _share(row: Inputs, segment: Inputs, length: tensor, index: tensor) -> tensor:
    return divide_by_count(segment[0], length)


@triton.jit
def _place(row: Inputs, segment: Inputs, length: tensor, index: tensor) -> tensor:
    values, chosen = segment
    return tl.where(chosen == index, values, 0)


@triton.jit
def _extremum_grad(row: Inputs, segment: Inputs, length: tensor, index: tensor) -> tensor:
    output, grad, ties = segment
    return tl.where(attains(row[0], output), divide(grad, ties), 0)


@triton.jit
def _marked(row: Inputs, segment: Inputs, length: tensor, index: tensor) -> tensor:
    return tl.where(row[0], segment[0], 0)


@triton.jit
def _prod_grad(row: Inputs, segment: Inputs, length: tensor, index: tensor) -> tensor:
    grad, mantissa, tally = segment
    own_mantissa, own_tally = factor(row[0])
    return evaluate(multiply((divide(mantissa, own_mantissa), tally - own_tally), factor(grad)))


@triton.jit
def _softmax(row: Inputs, segment: Inputs, length: tensor, index: tensor) -> tensor:
    """`peak - peak` makes a segment with an infinite peak NaN throughout, as `torch.softmax` does."""
    peak, total = segment
    return divide(tl.exp(row[0] - peak), total + (peak - peak))


@triton.jit
def _log_softmax(row: Inputs, segment: Inputs, length: tensor, index: tensor) -> tensor:
    peak, total = segment
    return row[0] - peak - (tl.log(total) + (peak - peak))


@triton.jit
def _softmax_grad(row: Inputs, segment: Inputs, length: tensor, index: tensor) -> tensor:
    grad, output = row
    return output * (grad - segment[0])


@triton.jit
def _log_softmax_grad(row: Inputs, segment: Inputs, length: tensor, index: tensor) -> tensor:
    grad, output = row
    return grad - tl.exp(output) * segment[0]


@triton.jit
def _logsumexp_grad(row: Inputs, segment: Inputs, length: tensor, index: tensor) -> tensor:
    grad, peak, total = segment
    return tl.exp(row[0] - peak) * divide(grad, total)


FORMULAS = {
    "copy": _copy,
    "share": _share,
    "place": _place,
    "extremum_grad": _extremum_grad,
    "marked": _marked,
    "prod_grad": _prod_grad,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "softmax_grad": _softmax_grad,
    "log_softmax_grad": _log_softmax_grad,
    "logsumexp_grad": _logsumexp_grad,
}
