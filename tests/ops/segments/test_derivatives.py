"""First and second derivatives against finite differences, and what autograd keeps."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import ops
from ops._core.backends import backend_for

OFFSETS = [[1, 4, 4, 6], [0, 1, 5, 7]]  # Batched, with an empty segment and rows in none.


def check_twice(function, *inputs):
    # The formulas are the same on all back ends. The quickest gets whole Jacobians, the others one random direction.
    fast = backend_for(inputs[0].device) != "cpu" or inputs[0].is_complex()
    assert gradcheck(function, inputs, fast_mode=fast)
    assert gradgradcheck(function, inputs, fast_mode=fast)


def random(*shape, device, dtype=torch.float64):
    return torch.randn(*shape, 3, dtype=dtype, device=device, requires_grad=True)


@pytest.mark.parametrize("kind", ["sum", "mean", "prod", "max", "min"])
def test_reduce_and_its_backward(device, kind):
    options = {"offsets": torch.tensor(OFFSETS, device=device), "axis": 1, "initial": 0.3}

    def backward(grad, data):
        return ops.segment_reduce_backward(grad, ops.segment_reduce(data, kind, **options), data, kind, **options)

    check_twice(lambda data: ops.segment_reduce(data, kind, **options), random(2, 7, device=device))
    check_twice(backward, random(2, 3, device=device), random(2, 7, device=device))


def test_prod_at_zeros(device):
    data = torch.tensor([0, 2, 3, 0, 0, 5, 0, 0, 0.0], dtype=torch.float64, device=device)[:, None].repeat(1, 3)
    lengths = torch.tensor([3, 3, 3], device=device)
    check_twice(lambda data: ops.segment_reduce(data, "prod", lengths=lengths), data.requires_grad_())


@pytest.mark.parametrize("kind", ["sum", "mean", "prod"])
def test_complex(kind):
    options = {"offsets": torch.tensor(OFFSETS[0]), "initial": 1 + 2j}
    check_twice(lambda data: ops.segment_reduce(data, kind, **options), random(7, device="cpu", dtype=torch.complex128))


def test_expand(device):
    offsets = torch.tensor(OFFSETS, device=device)
    check_twice(lambda values: ops.segment_expand(values, offsets=offsets, axis=1), random(2, 3, device=device))


@pytest.mark.parametrize("function", [ops.segment_softmax, ops.segment_log_softmax, ops.segment_logsumexp])
def test_softmax_family(device, function):
    offsets = torch.tensor(OFFSETS, device=device)
    check_twice(lambda data: function(data, offsets=offsets, axis=1).clamp(min=-50), random(2, 7, device=device))


def saved_floats(function, data):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = function(data, lengths=torch.tensor([4, 3]))
    return [tensor.data_ptr() for tensor in saved if tensor.is_floating_point()], output


@pytest.mark.parametrize("function", [ops.segment_softmax, ops.segment_log_softmax])
def test_softmax_saves_only_its_output(function):
    saved, output = saved_floats(function, random(7, device="cpu"))
    assert saved == [output.data_ptr()]


@pytest.mark.parametrize("kind", ["sum", "mean"])
def test_sum_and_mean_save_no_data(kind):
    assert (
        saved_floats(lambda data, lengths: ops.segment_reduce(data, kind, lengths=lengths), random(7, device="cpu"))[0]
        == []
    )
