"""`route=` on `switch_linear` and `switch_rows`."""

import contextlib

import pytest
import torch
from torch.profiler import ProfilerActivity
from torch.testing import assert_close

import ops

from . import reference
from .test_switch_linear import FORMS, operands

BRANCHES = [torch.sin, torch.cos, torch.neg]


def linear(index, x, weight, bias, gates, route):
    return ops.switch_linear(index, x, weight, bias, gates=gates, route=route)


def rows(index, x, weight, bias, gates, route):
    return ops.switch_rows(index, BRANCHES, (x,), gates=gates, route=route)


both = pytest.mark.parametrize("function", [linear, rows])


def sorts_in(function):
    with ops.use_backend("portable"), torch.profiler.profile(activities=[ProfilerActivity.CPU]) as profile:
        function()
    return sum(event.name == "aten::searchsorted" for event in profile.events())  # `route` makes one for its offsets.


def results(function, index, floats, route):
    result = function(index, *floats, route)
    return reference.with_gradients(result, floats, torch.arange(result.numel()).sin().view(result.shape).to(result))


@both
@pytest.mark.parametrize("form", ["rows", "choices", "gated choices", "gated choices of own x"])
def test_a_route_gives_the_bits_of_none(device, function, form):
    index, *floats = operands(form, rows=30, device=device)
    routed, sorting = (results(function, index, floats, route) for route in (ops.route(index, 3), None))
    assert_close(routed, sorting, rtol=0, atol=0)


@both
def test_neither_pass_sorts(function):
    index, *floats = operands()
    route = ops.route(index, 3)
    assert sorts_in(lambda: results(function, index, floats, route)) == 0
    assert sorts_in(lambda: results(function, index, floats, None)) > 0


@pytest.mark.parametrize("form", FORMS)
def test_no_rows(form):
    index, *floats = operands(form, rows=0)
    assert_close(results(linear, index, floats, ops.route(index, 3)), results(linear, index, floats, None))


def test_one_branch_for_all_rows():
    index = torch.tensor(1)
    (_, *floats) = operands("rows")
    assert_close(results(linear, index, floats, ops.route(index, 3)), results(linear, index, floats, None))


def test_second_derivatives():
    index, *floats = operands(rows=4, widths=(2, 3), dtype=torch.float64)
    route = ops.route(index, 3)
    with ops.use_backend("portable"):
        assert torch.autograd.gradgradcheck(lambda *given: linear(index, *given, route), floats, fast_mode=True)


@both
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (tuple, TypeError, "route must be a Route, got tuple"),
        (lambda route: route._replace(order=None), TypeError, "the route's order must be a Tensor"),
        (lambda route: route._replace(order=route.order[1:]), RuntimeError, r"order must have shape \[18\]"),
        (lambda route: route._replace(inverse=route.inverse.int()), RuntimeError, "inverse .*int64"),
        (lambda route: route._replace(offsets=route.offsets[1:]), RuntimeError, r"offsets must have shape \[4\]"),
        (lambda route: route._replace(offsets=route.offsets.to("meta")), RuntimeError, "offsets is on meta"),
    ],
)
def test_a_route_that_does_not_fit_is_an_error(function, change, error, message):
    index, *floats = operands()
    route = ops.route(index, 3)
    function(index, *floats, route)  # Its plan must not serve the bad call.
    with pytest.raises(error, match=f"switch_{function.__name__}: .*{message}"):
        function(index, *floats, change(route))


@both
@pytest.mark.parametrize("form", ["choices", "gated choices"])
def test_wrong_values_stay_in_bounds(device, function, form):
    """The interpreter's accesses are audited. On the CPU, ones so far out would end the process."""
    index, *floats = operands(form, rows=20, device=device)
    route = ops.route(index, 3)
    far = 1 << 40
    damaged = [
        route._replace(order=route.order * far),
        route._replace(order=route.order - far),
        route._replace(inverse=route.inverse * far - far),
        *(
            route._replace(offsets=torch.tensor(offsets, device=device))
            for offsets in ([0, 1, 2, far], [-far, 0, 1, 2], [0, 30, 2, 40], [38, 38, 39, 40])
        ),
    ]
    expected = results(function, index, floats, route)
    for each in damaged:
        with contextlib.suppress(RuntimeError):
            assert [got.shape for got in results(function, index, floats, each)] == [one.shape for one in expected]
    assert_close(results(function, index, floats, route), expected, rtol=0, atol=0)


@both
@pytest.mark.parametrize("offsets", [[0, 1, 2, 19], [0, 5, 2, 9], [-1, 4, 5, 9]], ids=str)
def test_the_cpu_refuses_offsets_that_no_sort_gives(function, offsets):
    index, *floats = operands()
    with pytest.raises(RuntimeError, match=r"the route's offsets must never decrease, and lie in \[0, 18\]"):
        function(index, *floats, ops.route(index, 3)._replace(offsets=torch.tensor(offsets)))
