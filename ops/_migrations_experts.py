"""What releases stored of `switch_linear`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _migrations

_fanout = torch.ops.fanout
_FLOATS = (None, None, 0, None, None)  # No scale, zero point, padding, format or blocks.


def _backward(results: int, grad: Tensor, operands: Sequence[object], wanted: int) -> tuple[Tensor, ...]:
    """Bits 0 to 5 of `wanted` are the output mask, and bit 6 is `transposed`. A missing gradient has shape [0]."""
    *mask, transposed = (bool(wanted >> bit & 1) for bit in range(7))
    grads = _fanout.switch_linear_backward.v3(grad, *operands, mask, transposed)
    return tuple(grad.new_empty(0) if each is None else each for each in grads[:results])


_migrations.register(
    {
        "routed_switch_linear(Tensor index, Tensor x, Tensor weight, Tensor? bias, Tensor? gates, Tensor? order, "
        "Tensor? inverse, Tensor? offsets) -> Tensor": lambda *args: _fanout.switch_linear.default(*args),
        "quantized_switch_linear(Tensor index, Tensor x, Tensor weight, Tensor? bias, Tensor? gates, Tensor? order, "
        "Tensor? inverse, Tensor? offsets, Tensor scale, Tensor? zero_point, SymInt padding, str format, "
        "int[] block_shape) -> Tensor": lambda *args: _fanout.switch_linear.default(*args),
        "switch_linear_backward(Tensor grad, Tensor index, Tensor x, Tensor weight, Tensor? bias, Tensor? gates, "
        "int wanted) -> (Tensor, Tensor, Tensor, Tensor)": (
            lambda grad, *args: _backward(4, grad, (*args[:-1], None, None, None, *_FLOATS), args[-1])
        ),
        "routed_switch_linear_backward(Tensor grad, Tensor index, Tensor x, Tensor weight, Tensor? bias, "
        "Tensor? gates, Tensor? order, Tensor? inverse, Tensor? offsets, int wanted) "
        "-> (Tensor, Tensor, Tensor, Tensor)": (
            lambda grad, *args: _backward(4, grad, (*args[:-1], *_FLOATS), args[-1])
        ),
        "quantized_switch_linear_backward(Tensor grad, Tensor index, Tensor x, Tensor weight, Tensor? bias, "
        "Tensor? gates, Tensor? order, Tensor? inverse, Tensor? offsets, Tensor scale, Tensor? zero_point, "
        "SymInt padding, str format, int[] block_shape, int wanted) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)": (
            lambda grad, *args: _backward(6, grad, args[:-1], args[-1])
        ),
    }
)
