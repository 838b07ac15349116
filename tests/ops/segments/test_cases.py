"""Inputs that other implementations get wrong, with their right values, on every back end."""

import math

import pytest
import torch
from torch.testing import assert_close

import ops

inf = math.inf
nan = math.nan


def one_segment(values, kind, device, upstream=1.0, dtype=torch.float32, **options):
    """The result and the gradient, which must be the same from autograd and from the stand-alone backward."""
    data = torch.tensor(values, dtype=dtype, device=device, requires_grad=True)
    lengths = torch.tensor([len(values)], device=device)
    output = ops.segment_reduce(data, kind, lengths=lengths, **options)
    grad = torch.full_like(output, upstream)
    (gradient,) = torch.autograd.grad(output, data, grad)
    alone = ops.segment_reduce_backward(grad, output.detach(), data.detach(), kind, lengths=lengths, **options)
    assert_close(alone, gradient, rtol=0, atol=0, equal_nan=True)
    return output.item(), gradient.cpu()


@pytest.mark.parametrize(
    ("values", "kind", "upstream", "initial", "output", "gradient"),
    [
        ([1, 1], "max", -1, None, 1, [-0.5, -0.5]),
        ([1, 1], "amin", -1, None, 1, [-0.5, -0.5]),
        ([1, nan, 3, nan], "max", 1, None, nan, [0, 0.5, 0, 0.5]),
        ([nan, -inf], "min", 1, None, nan, [1, 0]),
        ([-inf, -inf], "max", 1, None, -inf, [0.5, 0.5]),
        ([0.0, -0.0], "max", 1, None, 0, [0.5, 0.5]),
        ([2, 1, 2], "max", 1, 2, 2, [0.5, 0, 0.5]),
        ([2, 1], "max", 1, 5, 5, [0, 0]),
        ([2, 1], "min", 1, nan, nan, [0, 0]),
        ([2, 1], "max", inf, None, 2, [inf, 0]),
        ([1, 2], "mean", 1, 10, 6.5, [0.5, 0.5]),
        ([1e-30, 1e-30], "prod", 1, None, 0, [1e-30, 1e-30]),
        ([1e30, 1e30], "prod", 1, None, inf, [1e30, 1e30]),
        ([1e30, 1e30, 1e-30, 1e-30], "prod", 1, None, 1, [1e-30, 1e-30, 1e30, 1e30]),
        ([1e30, 1e30, 2], "prod", 1e-30, None, inf, [2, 2, 1e30]),
        ([2**-140, 2**100], "prod", 1, None, 2**-40, [2**100, 2**-140]),
        ([2, inf], "prod", 1, None, inf, [inf, 2]),
        ([0, inf], "prod", 1, None, nan, [inf, 0]),
        ([-2, inf, inf], "prod", 1, None, -inf, [inf, -inf, -inf]),
        ([2, nan, 3], "prod", 1, None, nan, [nan, 6, nan]),
        ([0, -3, 2], "prod", 1, 0.5, 0, [-3, 0, 0]),
        ([0] * 9 + [5], "prod", 1, None, 0, [0] * 10),
        ([2, 3], "prod", 1, 0, 0, [0, 0]),
    ],
)
def test_values_and_gradients(device, values, kind, upstream, initial, output, gradient):
    result, result_gradient = one_segment(values, kind, device, upstream, initial=initial)
    assert result == pytest.approx(output, rel=1e-6, abs=0, nan_ok=True)
    assert_close(result_gradient, torch.tensor(gradient, dtype=torch.float32), rtol=1e-6, atol=0, equal_nan=True)


def test_16_bit_floats_accumulate_in_float32(device):
    assert one_segment([1] * 1000, "sum", device, dtype=torch.bfloat16)[0] == 1000
    assert one_segment([40000, 40000], "mean", device, dtype=torch.float16)[0] == 40000


def test_a_long_float32_sum_does_not_stall(device, backend):
    rows = 2 * 10**7
    data = torch.ones(rows, device=device)
    if backend == "triton" and device.type == "cpu":
        # The interpreter would take an hour. A running sum stalls as soon as it meets 2**24, so start it there.
        rows = 20_001
        data = data[:20_001].index_fill(0, torch.tensor(0), 2**24)
        assert ops.segment_reduce(data, "sum", lengths=torch.tensor([rows])).item() == pytest.approx(
            2**24 + 20_000, abs=64
        )
    else:
        assert ops.segment_reduce(data, "sum", lengths=torch.tensor([rows], device=device)).item() == rows


def test_a_mean_of_equal_rows_is_exact(device):
    lengths = torch.arange(1, 50, device=device)
    assert ops.segment_reduce(torch.ones(int(lengths.sum()), device=device), "mean", lengths=lengths).eq(1).all()


def test_a_dimension_of_size_one_may_have_any_stride(device):
    data = torch.arange(1.0, 5, device=device).as_strided((2, 1, 2), (2, 1, 1))
    assert_close(ops.segment_reduce(data, "sum", lengths=torch.tensor([[1], [1]], device=device), axis=1), data)


def test_rows_in_no_segment_get_no_gradient(device):
    data = torch.randn(8, device=device, requires_grad=True)
    ops.segment_reduce(data, "mean", offsets=torch.tensor([0, 3, 7], device=device)).sum().backward()
    assert_close(data.grad.cpu(), torch.tensor([1 / 3] * 3 + [1 / 4] * 4 + [0]))


def test_hessian(device):
    def function(data):
        return ops.segment_reduce(data, "sum", offsets=torch.tensor([0, 2, 3], device=device)).square().sum()

    data = torch.randn(3, device=device)
    expected = torch.tensor([[2.0, 2, 0], [2, 2, 0], [0, 0, 2]])
    assert_close(torch.autograd.functional.hessian(function, data).cpu(), expected)
    assert_close(torch.func.jacrev(torch.func.grad(function))(data).cpu(), expected)


@pytest.mark.parametrize(("kind", "empty"), [("sum", 0), ("mean", nan), ("prod", 1), ("max", -inf), ("min", inf)])
def test_no_rows_or_no_segments(device, kind, empty):
    data = torch.empty(0, 3, device=device)
    lengths = torch.zeros(2, dtype=torch.int64, device=device)
    assert ops.segment_reduce(data, kind, lengths=lengths[:0]).shape == (0, 3)
    assert ops.segment_reduce(data, kind, indices=lengths[:0]).shape == (0, 3)
    assert_close(ops.segment_reduce(data, kind, lengths=lengths), data.new_full((2, 3), empty), equal_nan=True)
    assert_close(ops.segment_reduce(data, kind, lengths=lengths, initial=7), data.new_full((2, 3), 7))
    data = torch.ones(4, 3, device=device, requires_grad=True)
    ops.segment_reduce(data, kind, offsets=lengths[:1]).sum().backward()
    assert_close(data.grad, torch.zeros_like(data))


@pytest.mark.parametrize("form", ["lengths", "offsets"])
def test_bounds_edited_before_the_backward_do_not_matter(device, form):
    data = torch.ones(3, device=device, requires_grad=True)
    bounds = torch.tensor([1, 2] if form == "lengths" else [0, 1, 3], device=device)
    output = ops.segment_reduce(data, "mean", **{form: bounds})
    bounds.data.fill_(10**9)
    output.sum().backward()
    assert data.grad.tolist() == [1, 0.5, 0.5]


@pytest.mark.parametrize("kind", ["sum", "mean"])
def test_the_output_of_sum_and_mean_may_be_edited(device, kind):
    data = torch.ones(2, device=device, requires_grad=True)
    ops.segment_reduce(data, kind, lengths=torch.tensor([1, 1], device=device)).mul_(3).sum().backward()
    assert data.grad.tolist() == [3, 3]


def test_compiled_negative_axis_and_offsets_that_win(device):
    def function(data, lengths, offsets):
        return ops.segment_reduce(data, "sum", lengths=lengths, offsets=offsets, axis=-1)

    inputs = [torch.tensor(values, device=device) for values in ([[1.0, 2, 3]], [[1, 1, 1]], [[0, 2, 3]])]
    assert function(*inputs).tolist() == [[3, 3]]
    assert torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs).tolist() == [[3, 3]]


@pytest.mark.parametrize("kind", ["sum", "max", "prod"])
def test_the_backward_on_meta_tensors_has_the_real_layout(device, kind):
    def backward(device):
        data = torch.ones(16, 2, device=device)[:, 1]
        lengths = torch.tensor([9, 7], device=device)
        output = ops.segment_reduce(data, kind, lengths=lengths)
        result = ops.segment_reduce_backward(output, output, data, kind, lengths=lengths)
        return result.shape, result.dtype, result.stride()

    assert backward("meta") == backward(device) == ((16,), torch.float32, (1,))


def test_autocast_keeps_the_dtype(device):
    lengths = torch.tensor([2, 1], device=device)
    with torch.autocast(device.type, torch.bfloat16):
        for dtype in (torch.float32, torch.bfloat16):
            data = torch.ones(3, dtype=dtype, device=device)
            assert ops.segment_reduce(data, "sum", lengths=lengths).dtype == dtype
            assert ops.segment_expand(data[:2], lengths=lengths).dtype == dtype


def test_the_manuals_recipe_for_a_jagged_tensor_with_holes():
    padded = torch.arange(12.0).view(3, 4, 1)
    starts = torch.tensor([1, 0, 2])
    lengths = torch.tensor([2, 1, 2])
    nested = torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged).contiguous()
    assert ops.segment_reduce(nested.values(), "sum", offsets=nested.offsets()).flatten().tolist() == [3, 4, 21]
