"""The derivatives of a product that have no kernel: that of complex data, and the second one."""

from typing import Any

import torch
from torch import Tensor

from .._core.dtypes import wide
from .layout import Segments, along_axis


def product_of_others(data: Tensor, direction: Tensor, segments: Segments, initial: Any) -> tuple[Tensor, Tensor]:
    """For each row the product of its segment's other rows, and that product's derivative along `direction`.

    It multiplies the rows before by those after, in doubling steps. Nothing is divided, so zeros are no special case.
    """
    axis, offsets, order = segments
    rows = data.size(axis)
    if order is not None:
        order = order.clamp(0, rows - 1)
        inverse = order.argsort()
        in_order = (data.index_select(axis, order), direction.index_select(axis, order))
        others, slope = product_of_others(*in_order, Segments(axis, offsets), initial)
        return others.index_select(axis, inverse), slope.index_select(axis, inverse)
    row = torch.arange(rows, device=data.device)
    passed = torch.searchsorted(offsets.contiguous(), row.expand(*offsets.shape[:-1], -1).contiguous(), right=True)
    segment = along_axis(passed % offsets.size(-1), data, axis)  # From 1 on, and 0 for a row in none.
    row = along_axis(row, data, axis)
    dtype = wide(data.dtype)
    distances = [1, *[1 << power for power in range(max(rows - 1, 0).bit_length())]]
    sides = []
    for sign in (1, -1):
        value = data.to(dtype)
        slope = direction.to(dtype)
        for number, distance in enumerate(distances):
            shift = sign * distance
            same = (segment.roll(shift, axis - data.ndim) == segment) & (row >= shift) & (row < rows + shift)
            same = same & (segment > 0)
            shifted = torch.where(same, value.roll(shift, axis), 1)
            shifted_slope = torch.where(same, slope.roll(shift, axis), 0)
            # The first step leaves the row itself out.
            slope = value * shifted_slope + slope * shifted if number else shifted_slope
            value = value * shifted if number else shifted
        sides.append((value, slope))
    (before, before_slope), (after, after_slope) = sides
    others = before * after
    slope = before * after_slope + before_slope * after
    if initial is not None:
        others = others * initial
        slope = slope * initial
    return torch.where(segment > 0, others, 0).to(data.dtype), torch.where(segment > 0, slope, 0).to(data.dtype)
