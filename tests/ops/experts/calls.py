"""The calls of this family that `test_contract.py` checks."""

import torch

import ops
from tests.support.calls import Call


def _index(*shape):
    return torch.randint(-1, 4, shape)


def _layer(index, x, weight, bias=None, gates=None):
    return ops.switch_linear(index, x, weight, bias, gates=gates)


def _routed_layer(index, x, weight, bias, gates):
    return ops.switch_linear(index, x, weight, bias, gates=gates, route=ops.route(index, 3))


def _transposed_inputs(size):
    index, x, weight, *rest = _inputs((2,), (6,), [3, 6, 4], [3, 4], (2,))(size)
    return [index, x, weight.mT, *rest]


def _quantized_layer(index, x, codes, scale, zero_point):
    q = ops.QTensor.from_codes(codes, scale, zero_point, format="uint4", block_shape=(1, 2, 4))
    return ops.switch_linear(index, x, q)


def _quantized_inputs(size):
    index, x, scale, zero_point = _inputs((2,), (7,), [3, 2, 2], [3, 2, 2])(size)
    return [index, x, torch.randint(16, (3, 4, 7), dtype=torch.uint8), scale / 16, zero_point]


def _cast(inputs, dtype):
    """Not the gates."""
    return [inputs[0], *(tensor.to(dtype) for tensor in inputs[1:4]), *inputs[4:]]


def _rows(index, x, other, gates=None):
    branches = [  # The slice refuses an `other` of one dimension, which would broadcast across the rows.
        lambda x, other: x[:, :4] * other[:, :4],
        lambda x, other: x[:, :4].sin(),
        lambda x, other: x[:, 2:] - other[:, :4],
    ]
    return ops.switch_rows(
        index, branches, (x, other), gates=gates, route=ops.route(index, 3) if index.ndim == 1 else None
    )


def _inputs(choices, *shapes):
    """`choices` and each shape follow the number of rows, unless they are lists."""
    return lambda size: [
        _index(size, *choices),
        *(torch.randn(shape if isinstance(shape, list) else (size, *shape)) for shape in shapes),
    ]


CALLS = [
    Call("route", lambda index: tuple(ops.route(index, 3)), _inputs((2,)), differentiable=False),
    Call("switch_linear-gated", _layer, _inputs((2,), (6,), [3, 4, 6], [3, 4], (2,)), cast=_cast),
    Call("switch_linear-choices", _layer, _inputs((2,), (2, 6), [3, 4, 6]), cast=_cast),
    Call(
        "switch_linear-scalar",
        _layer,
        lambda size: [torch.tensor(1), torch.randn(size, 6), torch.randn(3, 4, 6)],
        cast=_cast,
    ),
    Call("switch_linear-routed", _routed_layer, _transposed_inputs, cast=_cast),
    Call(
        "switch_linear-quantized",
        _quantized_layer,
        _quantized_inputs,
        cast=lambda inputs, dtype: [inputs[0], inputs[1].to(dtype), *inputs[2:]],
    ),
    Call("switch_rows-gated", _rows, _inputs((2,), (6,), (4,), (2,)), sizes_by_values=True),
    Call("switch_rows-routed", _rows, _inputs((), (6,), (4,)), sizes_by_values=True),
]
