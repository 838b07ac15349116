"""Slow loops in float64 that are plainly right. `spans` is each segment's `(start, end)` along dimension 0."""

import itertools
import math

import torch

EMPTY = {"sum": 0.0, "mean": math.nan, "prod": 1.0, "max": -math.inf, "min": math.inf}


def spans_of(lengths, first=0):
    return list(itertools.pairwise(itertools.accumulate(lengths, initial=first)))


def reduce(data, kind, spans, initial=None, empty=None):
    data = data.double()
    output = data.new_empty((len(spans), *data.shape[1:]))
    for segment, (start, end) in enumerate(spans):
        rows = data[start:end]
        if initial is not None:
            rows = torch.cat([rows, data.new_full((1, *data.shape[1:]), initial)])
        if start == end and empty is not None:
            output[segment] = empty
        elif len(rows) == 0:
            output[segment] = EMPTY[kind]
        elif kind == "mean":
            output[segment] = rows.sum(0) / max(end - start, 1)
        else:
            output[segment] = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}[kind](
                rows, 0
            )
    return output


def backward(grad, data, kind, spans, initial=None):
    grad = grad.double()
    data = data.double()
    output = reduce(data, kind, spans, initial)
    result = torch.zeros_like(data)
    for segment, (start, end) in enumerate(spans):
        rows = data[start:end]
        if kind in ("sum", "mean"):
            result[start:end] = grad[segment] / (end - start if kind == "mean" else 1)
        elif kind == "prod":
            for row in range(end - start):
                others = torch.cat([rows[:row], rows[row + 1 :]]).prod(0)
                result[start + row] = grad[segment] * others * (1 if initial is None else initial)
        else:
            wins = (rows == output[segment]) | rows.isnan()
            result[start:end] = torch.where(wins, grad[segment] / wins.sum(0), 0)
    return result


def expand(values, spans, rows):
    result = values.new_zeros((rows, *values.shape[1:]))
    for segment, (start, end) in enumerate(spans):
        result[start:end] = values[segment]
    return result


def softmax_family(name, data, spans):
    """torch's own function on each segment. Autograd gives its gradient."""
    pieces = [getattr(torch, name)(data[start:end].double(), 0) for start, end in spans]
    if name == "logsumexp":
        return torch.stack(pieces)
    result = torch.full(data.shape, 0.0 if name == "softmax" else -math.inf, dtype=torch.float64)
    for (start, end), piece in zip(spans, pieces, strict=True):
        result[start:end] = piece
    return result


def assert_rounded(actual, expected, steps=1, magnitude=0.0):
    """`actual` is `expected` rounded once to its dtype, after `steps` operations on values of `magnitude`."""
    arithmetic = (
        torch.finfo(torch.float64 if actual.dtype == torch.float64 else torch.float32).eps * 4 * math.sqrt(steps)
    )
    own = torch.finfo(actual.dtype)
    rounded = expected.to(actual.dtype).double()
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        torch.where(rounded.isinf(), rounded, expected),
        rtol=own.eps / 2 + arithmetic,
        atol=arithmetic * magnitude + own.tiny * own.eps,
        equal_nan=True,
    )
