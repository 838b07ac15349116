"""The formulas of `passes.py` in plain torch, on matrices. A broadcast gets its segment inputs expanded to the rows."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...passes import Tensors
from .messages import Edge
from .rows import Rows


def attains(data: Tensor, output: Tensor) -> Tensor:
    return (data == output) | data.isnan()


def _extremum(reduce: str) -> Callable[..., Tensors]:
    return lambda rows, initial, data: (rows.scatter(data, reduce, initial),)


def _extremum_and_ties(reduce: str) -> Callable[..., Tensors]:
    def formula(rows: Rows, initial: float, data: Tensor) -> Tensors:
        peak = rows.scatter(data, reduce, -math.inf if reduce == "amax" else math.inf)
        joined = (torch.maximum if reduce == "amax" else torch.minimum)(peak, peak.new_tensor(initial))
        return joined, rows.count(attains(data, rows.expand(peak)))

    return formula


def _extremum_and_row(reduce: str) -> Callable[..., Tensors]:
    def formula(rows: Rows, initial: float, data: Tensor) -> Tensors:
        highest = math.inf if data.is_floating_point() else torch.iinfo(data.dtype).max
        worst = highest if reduce == "amin" else -highest - 1 if data.is_signed() else 0
        is_nan = data.isnan()
        peak = rows.scatter(data.masked_fill(is_nan, worst), reduce, worst)
        wins = data == rows.expand(peak)
        if data.is_floating_point():
            all_nan = rows.count(~is_nan) == 0
            wins |= rows.expand(all_nan)
            peak = peak.masked_fill(all_nan, math.nan)
        row = rows.scatter(torch.where(wins, rows.index, rows.per_batch), "amin", rows.per_batch)
        return peak.masked_fill(rows.lengths == 0, 0), row

    return formula


def _factor(x: Tensor) -> Tensors:
    """A product that never overflows: a mantissa, an exponent, and the numbers of zeros, infinities and NaNs."""
    is_special = (x == 0) | ~x.isfinite()
    mantissa, exponent = torch.frexp(torch.where(is_special, torch.ones_like(x).copysign(x), x))
    return mantissa, exponent.long(), (x == 0).long(), x.isinf().long(), x.isnan().long()


def _multiply(a: Tensors, b: Tensors) -> Tensors:
    mantissa, carry = torch.frexp(a[0] * b[0])
    return mantissa, a[1] + b[1] + carry, *map(torch.add, a[2:], b[2:])


def _evaluate(mantissa: Tensor, exponent: Tensor, zeros: Tensor, infinities: Tensor, nans: Tensor) -> Tensor:
    limit = 2 * int(math.log2(torch.finfo(mantissa.dtype).max)) - 8
    exponent = exponent.clamp(-limit, limit)
    half = exponent // 2
    two = mantissa.new_tensor(2)
    value = torch.where(zeros > 0, mantissa * 0, mantissa * two**half * two ** (exponent - half))
    value = torch.where(infinities > 0, torch.where(zeros > 0, 0, mantissa) * math.inf, value)
    return value.masked_fill(nans > 0, math.nan)


def _factors(rows: Rows, initial: float, data: Tensor) -> Tensors:
    mantissa, exponent, *specials = _factor(data)
    product = (*rows.pairwise((mantissa, exponent), _multiply, (1, 0)), *map(rows.count, specials))
    return _multiply(product, _factor(data.new_tensor(initial)))


def _prod(rows: Rows, initial: float, data: Tensor) -> Tensors:
    if data.is_floating_point():
        return (_evaluate(*_factors(rows, initial, data)),)
    if data.is_complex():
        (product,) = rows.pairwise((data,), functools.partial(map, torch.mul), (1,))
    else:
        product = rows.scatter(data, "prod", 1)
    return (product if initial == 1 else product * initial,)


def _prod_grad(rows: Rows, data: Tensor, grad: Tensor, *product: Tensor) -> Tensor:
    own = _factor(data)
    return _evaluate(*_multiply((product[0] / own[0], *map(torch.sub, product[1:], own[1:])), _factor(grad)))


def _exp_sum(rows: Rows, initial: float, data: Tensor) -> Tensors:
    peak = rows.scatter(data, "amax", -math.inf)
    peaks = rows.expand(peak)
    return peak, rows.sum((data - peaks).masked_fill(data == peaks, 0).exp())


def _logsumexp(rows: Rows, initial: float, data: Tensor) -> Tensors:
    peak, total = _exp_sum(rows, initial, data)
    return (peak + total.log(),)


def chosen(edge: Edge, data: Tensor, output: Tensor, terms: Tensor) -> Tensor:
    """The terms of the features whose message has won a maximum or minimum, and has passed the ReLU."""
    return torch.where(attains(edge.rounded_message(data), output), edge.where_active(data, terms), 0)


def along_edges(formula: str, rows: Rows, edge: Edge, initial: float, *inputs: Tensor) -> Tensors:
    """What a reduction with a message reduces."""
    if formula in ("sum", "mean_from_initial"):
        return (edge.message(inputs[0]),)
    if formula in ("max", "min", "max_and_ties", "min_and_ties"):
        return (edge.rounded_message(inputs[0]),)
    own = rows.expand(inputs[-1])
    if formula == "chosen":
        return (chosen(edge, own, inputs[0], edge.weighted(inputs[1])),)
    if formula == "active":
        return (edge.where_active(own, edge.weighted(inputs[0])),)
    return edge.score_terms(inputs[0], own, initial)[: 1 + (formula == "score_grads")]


def _sums(rows: Rows, _: float, *terms: Tensor) -> Tensors:
    return tuple(map(rows.sum, terms))


REDUCTIONS: dict[str, Callable[..., Tensors]] = {
    "sum": lambda rows, initial, data: (rows.sum(data) + initial,),
    "mean": lambda rows, initial, data: (rows.sum(data) / rows.lengths,),
    "mean_from_initial": lambda rows, initial, data: ((rows.sum(data) + initial) / rows.lengths.clamp(min=1),),
    "dot": lambda rows, initial, a, b: (rows.sum(a * b),),
    "ties": lambda rows, initial, data, output: (rows.count(attains(data, rows.expand(output))),),
    **dict.fromkeys(("chosen", "active", "score_grad", "score_grads"), _sums),
    "max": _extremum("amax"),
    "min": _extremum("amin"),
    "max_and_ties": _extremum_and_ties("amax"),
    "min_and_ties": _extremum_and_ties("amin"),
    "max_and_row": _extremum_and_row("amax"),
    "min_and_row": _extremum_and_row("amin"),
    "prod": _prod,
    "factors": _factors,
    "exp_sum": _exp_sum,
    "logsumexp": _logsumexp,
}

# `peak - peak` makes a segment with an infinite peak NaN throughout, as `torch.softmax` does.
BROADCASTS: dict[str, Callable[..., Tensor]] = {
    "copy": lambda rows, values: values,
    "mean_grad": lambda rows, values: values / rows.expand(rows.lengths),
    "to_row": lambda rows, values, chosen: values.masked_fill(chosen != rows.index, 0),
    "extremum_grad": lambda rows, data, output, grad, ties: torch.where(attains(data, output), grad / ties, 0),
    "prod_grad": _prod_grad,
    "softmax": lambda rows, data, peak, total: (data - peak).exp() / (total + (peak - peak)),
    "log_softmax": lambda rows, data, peak, total: data - peak - (total.log() + (peak - peak)),
    "softmax_grad": lambda rows, grad, output, dot: output * (grad - dot),
    "log_softmax_grad": lambda rows, grad, output, total: grad - output.exp() * total,
    "logsumexp_grad": lambda rows, data, grad, peak, total: (data - peak).exp() * (grad / total),
}
