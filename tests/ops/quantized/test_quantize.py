"""`quantize` against a loop over blocks."""

import pytest
import torch

import ops

from . import reference
from .reference import FLOAT4, FLOAT8, FORMATS, RANGES, assert_same_bits

SCHEMES = [(format, True) for format in FORMATS] + [(format, False) for format in RANGES]
every_scheme = pytest.mark.parametrize(("format", "symmetric"), SCHEMES)


def quantize_block(values, format, symmetric):
    """The codes, scale and zero point of one block, in the dtype of `values`."""
    if format in FLOAT8:
        scale = values.abs().max() / torch.finfo(FLOAT8[format]).max
        return (values / scale).to(FLOAT8[format]).double(), scale, 0
    if format == FLOAT4:
        scale = values.abs().max() / 6
        return reference.nearest_float4(values / scale).double(), scale, 0
    low, high, _ = RANGES[format]
    if symmetric:
        zero_point = 0 if low else (high + 1) // 2
        scale = values.abs().max() / (high - zero_point)
    else:
        least = values.min().clamp(max=0)
        most = values.max().clamp(min=0)
        scale = (most - least) / (high - low)
        zero_point = min(low - int((least / scale).round()), high)
    return ((values / scale).round().double() + zero_point).clamp(low, high), scale, zero_point


@every_scheme
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_codes_scales_and_zero_points(format, symmetric, dtype, device):
    for shape, block_shape in (((3, 5, 7), None), ((3, 5, 7), (1, 2, -1)), ((5, 37), (-1, 1)), ((4, 75), (1, 32))):
        x = (torch.randn(shape, dtype=torch.float64) + 0.7).to(dtype)
        q = ops.quantize(x.to(device), format, block_shape=block_shape, symmetric=symmetric).to("cpu")
        assert q.scale.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
        assert (q.zero_point is None) == (symmetric and not format.startswith("u"))
        assert q.zero_point is None or not q.zero_point.is_floating_point()
        found = reference.codes_of(q).double()
        for index, block in reference.each_block(shape, q.block_shape):
            codes, scale, zero_point = quantize_block(x[block].to(q.scale.dtype), format, symmetric)
            assert torch.equal(found[block], codes)
            assert q.scale[index] == scale
            assert q.zero_point is None or q.zero_point[index] == zero_point


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_narrow_scale_is_rounded_up_so_that_no_value_is_clipped(scale_dtype, device):
    x = torch.randn(40, 64) * torch.logspace(-9, 3, 40)[:, None]
    q = ops.quantize(x.to(device), block_shape=(1, -1), scale_dtype=scale_dtype).to("cpu")
    exact = x.abs().amax(1, keepdim=True) / 127
    below = q.scale.nextafter(torch.zeros_like(q.scale))
    assert q.scale.dtype == scale_dtype
    assert ((below < exact) & (exact <= q.scale)).all()
    assert torch.equal(q.codes(), (x / q.scale).round().char())


@pytest.mark.parametrize(("format", "symmetric"), [("int8", True), ("uint4", False), ("float8_e4m3fn", True)])
def test_a_block_whose_scale_overflows_its_dtype_becomes_nan(format, symmetric, device):
    x = torch.tensor([[1e8, 1, 0, 0], [-1e30, 0, 0, 0], [9e5, 0, 0, 0]], device=device)
    scheme = {"format": format, "block_shape": (1, -1), "symmetric": symmetric, "scale_dtype": torch.float16}
    written = ops.QTensor.zeros(x.shape, **scheme, device=device)
    ops.quantize_into(written, x, 0, 0)
    for q in (ops.quantize(x, **scheme), written):
        values = reference.dequantize(q, torch.float32)
        assert values[:2].isnan().all()
        torch.testing.assert_close(values[2], x[2].cpu(), rtol=2e-3, atol=0)


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_float64_beyond_the_range_of_the_scales_becomes_nan(scale_dtype):
    x = torch.tensor([1e100, 1], dtype=torch.float64)
    assert ops.dequantize(ops.quantize(x, scale_dtype=scale_dtype), torch.float64).isnan().all()


@pytest.mark.parametrize("symmetric", [True, False])
def test_int32_keeps_the_smallest_normal_floats(symmetric):
    x = torch.logspace(-37.9, -28, 50)[:, None] * torch.tensor([1, -1])
    q = ops.quantize(x, "int32", block_shape=(1, -1), symmetric=symmetric)
    # As float32, a code and a zero point are each within 64 of themselves, and the least scale is 2 ** -149.
    torch.testing.assert_close(ops.dequantize(q), x, rtol=1e-6, atol=128 * 2.0**-149)


def test_ties_round_to_even(device):
    x = torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -1.5], device=device)
    assert ops.quantize(x).codes().tolist() == [127, 0, 2, 2, 0, -2]


@every_scheme
def test_zeros_stay_zero_and_a_block_that_is_not_finite_becomes_nan(format, symmetric, device):
    x = torch.tensor(
        [[0, 0], [1, torch.nan], [1, torch.inf], [-torch.inf, 0], [0, 1e-45], [3e38, -3e38]], device=device
    )
    values = reference.dequantize(ops.quantize(x, format, block_shape=(1, -1), symmetric=symmetric), torch.float32)
    assert_same_bits(values[0], torch.zeros(2))
    assert values[1:4].isnan().all()
    assert values[4].abs().max() <= 1.5e-45
    assert 1e38 < values[5, 0] < torch.inf
    assert -torch.inf < values[5, 1] < -1e38


@every_scheme
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_finite_input_stays_finite_in_its_own_dtype_too(format, symmetric, dtype, device):
    ends = torch.tensor(
        [[-1, 0], [1, 0], [-1, 1], [1, -0.3], [-1, 0.7], [0.99, -0.98], [-0.97, 0.5]], dtype=torch.float64
    )
    x = (ends * torch.finfo(dtype).max).to(device, dtype)
    for block_shape in ((1, -1), None):
        q = ops.quantize(x, format, block_shape=block_shape, symmetric=symmetric)
        for values in (ops.dequantize(q), ops.dequantize(q, dtype)):
            assert values.isfinite().all()
            largest = values[:, 0].cpu().double() / torch.finfo(dtype).max
            assert (largest / ends[:, 0] > 0.45).all()


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0,)])
@pytest.mark.parametrize("block", [-1, 2])
def test_no_elements(shape, block, device):
    q = ops.quantize(torch.ones(shape, device=device), "int4", block_shape=[block] * len(shape), symmetric=False)
    assert ops.dequantize(q).shape == shape
    assert q.scale.isfinite().all()


def test_no_gradient_reaches_the_input():
    assert not ops.quantize(torch.ones(3, requires_grad=True)).scale.requires_grad
