"""The back end in plain torch. `linear` and its backward read the runs' lengths on the host."""

from torch import Tensor

from ..._core.dtypes import wide
from ..._core.plans import unplanned
from . import in_order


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


def multiply(source: Tensor, weight: Tensor, bias: Tensor | None, k: int, order: Tensor, offsets: Tensor) -> Tensor:
    order = in_order.routed(order, offsets)
    out = source.new_empty((len(order), weight.shape[1]))
    return in_order.multiply_runs(gather(source, None, order, k), weight, bias, offsets, out)


def outer(grad: Tensor, x: Tensor, gates: Tensor | None, ks: tuple[int, int], order: Tensor, offsets: Tensor) -> Tensor:
    order = in_order.routed(order, offsets)
    out = x.new_empty((len(offsets) - 1, grad.shape[1], x.shape[1]))
    return in_order.outer_runs(gather(grad, gates, order, ks[0]), gather(x, None, order, ks[1]), offsets, out)


bind_gather, bind_combine, bind_dot = unplanned(gather), unplanned(combine), unplanned(dot)
_PARTS = in_order.Parts(bind_combine, bind_dot, unplanned(multiply), unplanned(multiply), unplanned(outer))
bind_linear, bind_linear_backward = _PARTS.bind_forward, _PARTS.bind_backward
