"""A NaN or an overflow in one branch, or in one row, changes nothing of the others, forward or backward."""

import pytest
import torch

import ops

BRANCHES = 3
OUT = 21
IN = 48


def operands(rows, format, device):
    shapes = {"x": (rows, IN), "weight": (BRANCHES, OUT, IN), "bias": (BRANCHES, OUT), "gates": (rows,)}
    given = {name: torch.randn(shape) for name, shape in (shapes | {"grad": (rows, OUT)}).items()}
    if format:
        with ops.use_backend("portable"):
            q = ops.quantize(given["weight"], format, block_shape=(1, 1, 16))
        given |= {"data": q.data, "weight": q.scale}
    return {name: tensor.to(device) for name, tensor in given.items()}


def run(index, given, format):
    """By row, the result and the gradients of `x` and the gates. By branch, the other gradients."""
    leaves = [given[name].clone().requires_grad_() for name in ("x", "gates", "weight", "bias")]
    x, gates, weight, bias = leaves
    if format:
        layout = {"format": format, "block_shape": (1, 1, 16), "shape": (BRANCHES, OUT, IN)}
        weight = ops.QTensor.from_packed(given["data"], weight, **layout)
    result = ops.switch_linear(index, x, weight, bias, gates=gates)
    grads = torch.autograd.grad(result, leaves, given["grad"])
    return (result, *grads[:2]), grads[2:]


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("rows", [5, 70])
def test_it_stays_in_its_branch(rows, format, device):
    index = torch.arange(rows, device=device) % (BRANCHES + 1)
    clean = operands(rows, format, device)
    by_row, by_branch = run(index, clean, format)
    for poison in (torch.nan, 3e38):
        given = {name: tensor.clone() for name, tensor in clean.items()}
        given["weight"][1] = poison
        given["bias"][1] = poison
        for name in ("x", "gates", "grad"):
            given[name][index % 2 == 1] = poison  # Those of branch 1, and those without a branch.
        found = run(index, given, format)
        assert not found[0][0][index == 1].isfinite().any()
        for actual, expected in zip(found[0], by_row, strict=True):
            assert torch.equal(actual[index != 1], expected[index != 1])
        for actual, expected in zip(found[1], by_branch, strict=True):
            assert torch.equal(actual[::2], expected[::2])
