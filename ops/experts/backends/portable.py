"""The back end in plain torch. `linear` and its backward read the runs' lengths on the host."""

import torch
from torch import Tensor

from ..._core.dtypes import wide
from ..._core.plans import unplanned
from . import in_order
from .in_order import Runs
from .weight import Weight


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(wide(tensor.dtype))


def _select(source: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of `source`, and a column that marks the positions out of range, whose rows are arbitrary."""
    clamped = positions.clamp(0, len(source) - 1)
    return source.index_select(0, clamped), (clamped != positions).unsqueeze(1)


def gather(source: Tensor, gates: Tensor | None, order: Tensor, k: int) -> Tensor:
    rows, is_missing = _select(source, order // k)
    if gates is not None:
        rows = _wide(rows).mul_(_select(gates.view(-1, 1), order)[0]).to(source.dtype)
    return rows.masked_fill_(is_missing, 0)


def combine(source: Tensor, gates: Tensor | None, inverse: Tensor) -> Tensor:
    total = _wide(source.new_zeros((len(inverse), source.shape[1])))
    for choice, places in enumerate(inverse.unbind(1) if len(source) else ()):
        rows, is_missing = _select(source, places)
        if gates is not None:
            rows = _wide(rows).mul_(gates.view(inverse.shape)[:, choice, None])
        total += rows.masked_fill_(is_missing, 0)
    return total.to(source.dtype)


def dot(left: Tensor, right: Tensor, inverse: Tensor) -> Tensor:
    dots = _wide(left.new_zeros(inverse.shape))
    for choice, places in enumerate(inverse.unbind(1) if len(right) else ()):
        rows, is_missing = _select(right, places)
        dots[:, choice, None] = _wide(rows).mul_(left).sum(1, keepdim=True).masked_fill_(is_missing, 0)
    return dots


def multiply(source: Tensor, weight: Weight, bias: Tensor | None, k: int, runs: Runs, by_entry: bool) -> Tensor:
    rows = gather(source, None, runs.routed(), k)
    out = source.new_empty((len(rows), weight.shape[1]))
    for branch, (run, product) in enumerate(zip(rows.split(runs.lengths), out.split(runs.lengths), strict=True)):
        if len(run):
            in_order.multiply_run(run, weight, bias, branch, product)
    return combine(out, None, runs.inverse.view(-1, 1)) if by_entry else out


def outer(left: Tensor, right: Tensor, gates: Tensor | None, ks: tuple[int, int], runs: Runs) -> Tensor:
    out, order = left.new_empty((len(runs.lengths), left.shape[1], right.shape[1])), runs.routed()
    lefts, rights = gather(left, gates, order, ks[0]), gather(right, None, order, ks[1])
    for columns, rows, total in zip(lefts.T.split(runs.lengths, 1), rights.split(runs.lengths), out, strict=True):
        torch.mm(columns, rows, out=total)
    return out


def sum_runs(source: Tensor, gates: Tensor | None, k: int, runs: Runs) -> Tensor:
    return outer(source.new_ones((len(source), 1)), source, gates, (k, k), runs).squeeze(1)


bind_gather, bind_combine, bind_dot = unplanned(gather), unplanned(combine), unplanned(dot)
_bind_multiply = unplanned(multiply)
_PARTS = in_order.Parts(bind_combine, bind_dot, _bind_multiply, _bind_multiply, unplanned(outer), unplanned(sum_runs))
bind_linear, bind_linear_backward = _PARTS.bind_forward, _PARTS.bind_backward
