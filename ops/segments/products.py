"""The derivatives of a product that have no kernel: that of complex data, and the second one."""

from typing import Any

import torch
from torch import Tensor

from .._core.dtypes import wide
from .layout import along_axis

_Dual = tuple[Tensor, Tensor]  # A value and its derivative.


def product_of_others(
    data: Tensor, direction: Tensor, ids: Tensor, axis: int, order: Tensor | None, initial: Any
) -> _Dual:
    """For each row the product of its segment's other rows, and that product's derivative along `direction`.

    `ids` has each row's segment plus one, or 0 for a row in none, with the rows as `order` sorts them. It multiplies
    the rows before by those after, in doubling steps. Nothing is divided, so zeros are no special case.
    """
    rows = data.size(axis)
    if order is not None:
        order = order.clamp(0, rows - 1)
        inverse = order.argsort()
        in_order = (data.index_select(axis, order), direction.index_select(axis, order))
        others, slope = product_of_others(*in_order, ids, axis, None, initial)
        return others.index_select(axis, inverse), slope.index_select(axis, inverse)
    segment = along_axis(ids, data, axis)
    row = along_axis(torch.arange(rows, device=data.device), data, axis)

    def neighbour(dual: _Dual, shift: int) -> _Dual:
        same = (segment.roll(shift, axis) == segment) & (row >= shift) & (row < rows + shift) & (segment > 0)
        return torch.where(same, dual[0].roll(shift, axis), 1), torch.where(same, dual[1].roll(shift, axis), 0)

    def multiply(a: _Dual, b: _Dual) -> _Dual:
        return a[0] * b[0], a[0] * b[1] + a[1] * b[0]

    exact = (data.to(wide(data.dtype)), direction.to(wide(data.dtype)))
    before = neighbour(exact, 1)
    after = neighbour(exact, -1)
    distance = 1
    while distance < rows:
        before = multiply(before, neighbour(before, distance))
        after = multiply(after, neighbour(after, -distance))
        distance *= 2
    others, slope = (
        torch.where(segment > 0, part if initial is None else part * initial, 0) for part in multiply(before, after)
    )
    return others.to(data.dtype), slope.to(data.dtype)
