"""A check that is remembered still refuses every call that differs from the one that passed."""

import weakref

import pytest
import torch

import ops
from ops._core import checks as _checks


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda grad: grad.resize_(1), "grad must have shape"),
        (torch.Tensor.double, "grad must have shape .* and dtype torch.float32"),
        (lambda grad: grad.to("meta"), "grad is on meta"),
    ],
)
def test_a_changed_tensor_is_checked_again(change, message):
    grad, data, lengths = torch.ones(2), torch.ones(3), torch.tensor([1, 2])
    ops.segment_reduce_backward(grad, torch.ones(2), data, "sum", lengths=lengths)
    with pytest.raises(RuntimeError, match=message):
        ops.segment_reduce_backward(change(grad), torch.ones(2), data, "sum", lengths=lengths)


def test_a_quantized_tensor_whose_parts_were_edited_is_checked_again():
    q = ops.quantize(torch.ones(4, 4), block_shape=(1, -1))
    ops.dequantize(q)
    q.scale.resize_(3, 1)
    with pytest.raises(RuntimeError, match=r"scale has shape \[3, 1\]"):
        ops.dequantize(q)


def test_equal_numbers_of_other_types_are_other_calls_and_no_tensor_is_kept():
    class Subclass(torch.Tensor):
        pass

    seen = []
    check = _checks.remembered(lambda tensor, number: seen.append(number))
    tensor = torch.ones(2).as_subclass(Subclass)
    for number in (1, 1, 1.0, True, 1 + 0j, 1.0):
        check(tensor, number)
    assert list(map(type, seen)) == [int, float, bool, complex]
    reference = weakref.ref(tensor)
    del tensor
    assert reference() is None
