"""The calls of this family that `test_contract.py` checks."""

import torch

import ops
from tests.support.calls import Call


def _index(*shape):
    return torch.randint(-1, 4, shape)


def _layer(index, x, weight, bias=None, gates=None):
    return ops.switch_linear(index, x, weight, bias, gates=gates)


def _rows(index, x, weight, gates=None):
    branches = [lambda rows: rows @ weight, lambda rows: rows[:, :4].sin(), lambda rows: rows[:, 2:] * weight[0]]
    return ops.switch_rows(index, branches, (x,), gates=gates)


CALLS = [
    Call("route", lambda index: tuple(ops.route(index, 3)), lambda size: [_index(size, 2)], differentiable=False),
    Call(
        "switch_linear-gated",
        _layer,
        lambda size: [_index(size, 2), *map(torch.randn, [(size, 6), (3, 4, 6), (3, 4), (size, 2)])],
    ),
    Call(
        "switch_linear-choices", _layer, lambda size: [_index(size, 2), torch.randn(size, 2, 6), torch.randn(3, 4, 6)]
    ),
    Call("switch_linear-scalar", _layer, lambda size: [torch.tensor(1), torch.randn(size, 6), torch.randn(3, 4, 6)]),
    Call("switch_rows-gated", _rows, lambda size: [_index(size, 2), *map(torch.randn, [(size, 6), (6, 4), (size, 2)])]),
    Call("switch_rows-plain", _rows, lambda size: [_index(size), torch.randn(size, 6), torch.randn(6, 4)]),
]
