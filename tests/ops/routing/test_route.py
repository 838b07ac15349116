import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import ops

from ..experts import reference


@settings(max_examples=25)
@given(data=st.data(), branches=st.sampled_from([0, 1, 2, 7, 63, 64, 200]), rows=st.integers(0, 400))
def test_equals_a_stable_sort(device, data, branches, rows):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    index = torch.randint(-2, branches + 2, (rows, data.draw(st.integers(1, 2))))
    assert_close(tuple(ops.route(index.to(device), branches)), reference.route(index, branches), check_device=False)


@pytest.mark.parametrize("branches", [1024, 2047, 5000])
def test_many_branches(device, branches):
    index = torch.randint(-1, branches + 1, (700,))
    assert_close(tuple(ops.route(index.to(device), branches)), reference.route(index, branches), check_device=False)


@pytest.mark.usefixtures("seven_threads")
@pytest.mark.parametrize("rows", [0, 3, 1001])
def test_threads_keep_the_order_stable(rows):
    index = torch.randint(-1, 6, (rows,))
    assert_close(tuple(ops.route(index, 5)), reference.route(index, 5))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint32])
def test_index_dtypes_too_narrow_for_the_number_of_branches(device, dtype):
    index = torch.tensor([1, 0, 127, 1, 0]).to(dtype)
    assert_close(tuple(ops.route(index.to(device), 300)), reference.route(index, 300), check_device=False)


def test_values_that_would_wrap_into_range_have_no_branch(device):
    index = torch.tensor([2**32, 1, -(2**63), 2**63 - 1, 1 - 2**32, 0], device=device)
    assert ops.route(index, 2).order.tolist() == [5, 1, 0, 2, 3, 4]


def test_a_scalar_is_one_entry(device):
    route = ops.route(torch.tensor(1, device=device), 2)
    assert (route.order.tolist(), route.inverse.tolist(), route.offsets.tolist()) == ([0], [0], [0, 0, 1])


@pytest.mark.parametrize(
    ("index", "branches", "error", "message"),
    [
        ([0], 2, TypeError, "route: index must be a Tensor, got list"),
        (torch.tensor([1.7]), 2, RuntimeError, "route: index must have an integer or bool dtype, got torch.float32"),
        (torch.tensor([1]).to_sparse(), 2, RuntimeError, "route: index must be a dense tensor"),
        (torch.tensor([1]), 2.0, TypeError, "route: num_branches must be an int, got float"),
        (torch.tensor([1]), -1, RuntimeError, r"route: num_branches must lie in \[0, 2\*\*62\), got -1"),
        (torch.tensor([1]), 2**70, RuntimeError, "route: num_branches is .*, expected an int64"),
    ],
)
def test_errors(index, branches, error, message):
    with pytest.raises(error, match=message):
        ops.route(index, branches)
