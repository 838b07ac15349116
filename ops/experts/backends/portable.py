"""The back end in plain torch. `switch_linear` and its backward read the offsets on the host."""

import functools
import itertools

import torch
from torch import Tensor

from ..._core.dtypes import wide
from . import Combine, Dot, Gather
from .in_order import Gemm, Launchers, Outer, Runs, multiply_with_torch
from .problems import Rows
from .weight import WeightTensors


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(wide(tensor.dtype))


def _select(source: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of `source`, and a column that marks the positions out of range, whose rows are arbitrary."""
    clamped = positions.clamp(0, len(source) - 1)
    return source.index_select(0, clamped), (clamped != positions).unsqueeze(1)


def _gather(top_k: int, source: Tensor, gates: Tensor | None, order: Tensor) -> Tensor:
    rows, is_missing = _select(source, order // top_k)
    if gates is not None:
        rows = _wide(rows).mul_(_select(gates.view(-1, 1), order)[0]).to(source.dtype)
    return rows.masked_fill_(is_missing, 0)


def _combine(top_k: int, source: Tensor, gates: Tensor | None, inverse: Tensor) -> Tensor:
    total = _wide(source.new_zeros((inverse.numel() // top_k, source.shape[1])))
    for choice in range(top_k if len(source) else 0):
        rows, is_missing = _select(source, inverse.view(-1, top_k)[:, choice])
        if gates is not None:
            rows = _wide(rows).mul_(gates.view(-1, top_k)[:, choice, None])
        total += rows.masked_fill_(is_missing, 0)
    return total.to(source.dtype)


def _dot(top_k: int, left: Tensor, right: Tensor, inverse: Tensor) -> Tensor:
    dots = _wide(left.new_zeros(inverse.shape))
    for choice in range(top_k if len(right) else 0):
        rows, is_missing = _select(right, inverse.view(-1, top_k)[:, choice])
        dots.view(-1, top_k)[:, choice, None] = _wide(rows).mul_(left).sum(1, keepdim=True).masked_fill_(is_missing, 0)
    return dots


def _multiply(gemm: Gemm, source: Tensor, weight: WeightTensors, bias: Tensor | None, runs: Runs) -> Tensor:
    order, _, bounds = runs
    routed = order[: bounds[-1]]
    rows = _gather(gemm.top_k, source.flatten(0, -2), None, routed)
    out = source.new_empty((len(routed), gemm.weight.N))
    multiply_with_torch(gemm, rows, weight, bias, None, bounds, 1, out)
    return out.new_zeros((len(order), gemm.weight.N)).index_copy_(0, routed, out) if gemm.by_entry else out


def _sum_outer(outer: Outer, left: Tensor, right: Tensor, gates: Tensor | None, runs: Runs) -> Tensor:
    order, _, bounds = runs
    out = left.new_empty((outer.experts, outer.M, outer.N))
    routed = order[bounds[0] : bounds[-1]]
    lengths = [end - start for start, end in itertools.pairwise(bounds)]
    lefts = _gather(outer.left_top_k, left, gates, routed).split(lengths)
    rights = _gather(outer.right_top_k, right, None, routed).split(lengths)
    for total, left_run, right_run in zip(out, lefts, rights, strict=True):
        torch.mm(left_run.T, right_run, out=total)
    return out


def _sum_runs(top_k: int, source: Tensor, gates: Tensor | None, runs: Runs) -> Tensor:
    order, _, bounds = runs
    experts = len(bounds) - 1
    features = source.shape[1]
    outer = Outer(source.dtype, experts, 1, features, top_k, top_k, len(order))
    return _sum_outer(outer, source.new_ones((len(source), 1)), source, gates, runs).resize_(experts, features)


def bind_gather(rows: Rows) -> Gather:
    return functools.partial(_gather, rows.top_k)


def bind_combine(rows: Rows) -> Combine:
    return functools.partial(_combine, rows.top_k)


def bind_dot(rows: Rows) -> Dot:
    return functools.partial(_dot, rows.top_k)


_LAUNCHERS = Launchers(
    bind_combine,
    bind_dot,
    forward=lambda bucket, gemm: functools.partial(_multiply, gemm),
    x_grad=lambda bucket, gemm: functools.partial(_multiply, gemm),
    weight_grad=lambda bucket, outer: functools.partial(_sum_outer, outer),
    bias_grad=lambda rows: functools.partial(_sum_runs, rows.top_k),
)
bind_linear = _LAUNCHERS.bind_linear
bind_linear_backward = _LAUNCHERS.bind_linear_backward
