"""The gradients of a quantized weight's scales and zero points."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.dtypes import wide
from ..quantized.api import dequantize
from ..quantized.formats import WHOLE
from ..quantized.gradients import block_sum
from ..quantized.qtensor import QTensor


def gradients(q: QTensor, of_values: Callable[[int], Tensor], of_scale: bool, of_zero_point: bool) -> list[Tensor]:
    """`of_values(branch)` is the gradient of one branch's matrix, so that those of all never exist at once."""
    dtype, (together, *blocks) = wide(q.scale.dtype), q.block_shape
    totals = [torch.zeros(q.scale.shape, dtype=dtype, device=q.device) for _ in range(2)]
    for branch in range(q.shape[0]):
        grad, block = of_values(branch).to(dtype), 0 if together == WHOLE else branch // together
        if of_scale:
            ones, zero_point = torch.ones_like(totals[0][0]), None if q.zero_point is None else q.zero_point[block]
            centred = dequantize(QTensor(q.data[branch], ones, zero_point, q.format, tuple(blocks), q.padding))
            totals[0][block] += block_sum(centred.mul_(grad), blocks)
        if of_zero_point:
            totals[1][block] -= block_sum(grad, blocks) * q.scale[block]
    return totals
