"""`route=` and `empty=`: rows in any order give what the same rows give when sorted."""

import math

import pytest
import torch
from torch.testing import assert_close

import ops

from . import reference

SEGMENTS = 9
FUNCTIONS = {
    **{name: lambda x, name=name, **how: ops.segment_reduce(x, name, **how) for name in reference.EMPTY},
    "softmax": ops.segment_softmax,
    "log_softmax": ops.segment_log_softmax,
    "logsumexp": ops.segment_logsumexp,
}


def some_ids(rows):
    """Segment 2 has half of the rows and segment 5 none, and some rows are in no segment."""
    ids = torch.randint(-1, SEGMENTS + 1, (rows,))
    return ids.masked_fill((torch.rand(rows) < 0.5) | (ids == 5), 2)


def assert_as_sorted(name, data, ids, device, axis=0):
    order, inverse, offsets = (part.cpu() for part in ops.route(ids, SEGMENTS))
    exact = data.double().requires_grad_()
    given = data.to(device).requires_grad_()
    with ops.use_backend("portable"):
        expected = FUNCTIONS[name](exact.index_select(axis, order), offsets=offsets, axis=axis)
        expected = expected.index_select(axis, inverse) if "softmax" in name else expected
        grad = torch.randn_like(expected).to(data.dtype)
        expected.backward(grad.double())
    result = FUNCTIONS[name](given, route=ops.route(ids.to(device), SEGMENTS), axis=axis)
    result.backward(grad.to(device))
    tolerance = {"rtol": 100 * torch.finfo(data.dtype).eps, "atol": 100 * torch.finfo(data.dtype).eps}
    assert_close(
        [result.cpu().double(), given.grad.cpu().double()], [expected, exact.grad], **tolerance, equal_nan=True
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_and_its_gradient(name, device):
    assert_as_sorted(name, (torch.randn(2, 40, 3) / 2).exp().round(decimals=1), some_ids(40), device, axis=1)


@pytest.mark.parametrize("features", [1, 8, 40, 1100])
def test_any_width_with_a_hub_that_crosses_tiles(features, seven_threads):
    rows = 40_000 // features + 70
    assert_as_sorted("max", torch.randn(rows, features).round(decimals=1), some_ids(rows), "cpu")


def test_expand(device):
    ids = some_ids(30).to(device)
    values = torch.randn(SEGMENTS, 3, device=device)
    is_inside = (ids >= 0) & (ids < SEGMENTS)
    expected = torch.where(is_inside[:, None], values[ids.clamp(0, SEGMENTS - 1)], 0)
    assert torch.equal(ops.segment_expand(values, route=ops.route(ids, SEGMENTS)), expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives(name):
    route = ops.route(torch.tensor([1, 0, -1, 1, 2, 0, 1]), 3)
    data = torch.randn(7, 2).double().requires_grad_()
    with ops.use_backend("portable"):
        assert torch.autograd.gradgradcheck(lambda x: FUNCTIONS[name](x, route=route).nan_to_num(0, 0, 0), data)


def test_integers_and_complex_numbers():
    route = ops.route(torch.tensor([1, 0, 1]), 3)
    assert ops.segment_reduce(torch.tensor([2**60, 5, 1]), "sum", route=route).tolist() == [5, 2**60 + 1, 0]
    assert ops.segment_reduce(torch.tensor([1j, 5, 2]), "sum", route=route).tolist() == [5, 2 + 1j, 0]
    assert ops.segment_reduce(torch.tensor([1j, 5, 2]), "prod", route=route).tolist() == [5, 2j, 1]


@pytest.mark.parametrize("bounds", [{"lengths": torch.tensor([2, 0, 1])}, {"route": None}])
def test_empty_touches_no_other_segment(bounds):
    bounds = bounds if "lengths" in bounds else {"route": ops.route(torch.tensor([0, 0, 2]), 3)}
    data = torch.tensor([-1.0, -2.0, -math.inf], requires_grad=True)
    result = ops.segment_reduce(data, "max", **bounds, empty=0)
    assert result.tolist() == [-1, 0, -math.inf]
    assert torch.autograd.grad(result.sum(), data)[0].tolist() == [1, 0, 1]
    assert ops.segment_reduce(data, "sum", **bounds, initial=10, empty=7).tolist() == [7, 7, -math.inf]
    with pytest.raises(RuntimeError, match="empty must be a value"):
        ops.segment_reduce(torch.arange(3), "max", **bounds, empty=0.5)


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "max", "min"])
@pytest.mark.parametrize(("features", "dtype"), [(1, torch.float32), (3, torch.bfloat16), (40, torch.float64)])
def test_empty_changes_no_other_bit(device, reduce, features, dtype):
    lengths = torch.tensor([0, 3, 0, 0, 9, 1, 0], device=device)
    data = torch.randn(2, 13, features, dtype=dtype, device=device, requires_grad=True)
    expected = ops.segment_reduce(data, reduce, lengths=lengths, axis=1).masked_fill(lengths[:, None] == 0, -2.5)
    result = ops.segment_reduce(data, reduce, lengths=lengths, axis=1, empty=-2.5)
    assert torch.equal(result, expected)
    assert torch.equal(*(torch.autograd.grad(each.mul_(2).sum(), data)[0] for each in (result, expected)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda route: {"route": tuple(route)}, TypeError, "route must be a Route"),
        (lambda route: {"route": route._replace(order=None)}, TypeError, "order must be a Tensor"),
        (lambda route: {"route": route._replace(order=route.order.int())}, RuntimeError, "order must be an int64"),
        (lambda route: {"route": route._replace(inverse=route.order[1:])}, RuntimeError, "inverse .* of 4 entries"),
        (lambda route: {"route": route._replace(offsets=route.offsets[:0])}, RuntimeError, "offsets .* 1 or more"),
        (lambda route: {"route": ops.route(torch.arange(3), 2)}, RuntimeError, "each of the 4 rows, got 3"),
        (lambda route: {"route": route, "num_segments": 3}, RuntimeError, "route has 2 segments"),
        (lambda route: {"route": route, "offsets": route.offsets}, RuntimeError, "expected route alone"),
    ],
)
def test_errors(change, error, message):
    route = ops.route(torch.tensor([1, 0, 1, 1]), 2)
    ops.segment_reduce(torch.ones(4), "sum", route=route)
    with pytest.raises(error, match=message):
        ops.segment_reduce(torch.ones(4), "sum", **change(route))


def test_wrong_values_make_no_stray_access(device):
    """The interpreter audits each access, and these are far enough to kill a process that makes them."""
    wild = torch.tensor([2**40, -(2**40), 3, 2**31, -1, 2**63 - 1], device=device)
    data = torch.randn(2, 6, 3, device=device, requires_grad=True)
    for offsets in (wild, torch.tensor([0, 2, 5], device=device)):
        for name in ("max", "softmax"):
            FUNCTIONS[name](data, route=ops.Route(wild, wild, offsets), axis=1).sum().backward()
    assert data.grad.shape == data.shape
