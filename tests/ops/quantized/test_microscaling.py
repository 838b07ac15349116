"""float4 codes, and scales that are powers of two. The tests of every format cover float4 under other scales."""

import pytest
import torch
from safetensors.torch import load, save

import ops

from . import reference
from .reference import E8M0, FLOAT4, FLOAT4_VALUES, assert_same_bits

MXFP4 = {"format": FLOAT4, "block_shape": (1, 32), "scale_dtype": E8M0}
SCHEMES = [(FLOAT4, True), ("float8_e4m3fn", True), ("int8", True), ("uint4", True), ("uint8", False), ("int32", True)]
every_scheme = pytest.mark.parametrize(("format", "symmetric"), SCHEMES)


def test_every_code_under_every_scale(backend, device):
    data = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8).repeat(256, 2)
    scale = torch.arange(256, dtype=torch.uint8)[:, None].view(E8M0)
    q = ops.QTensor.from_packed(data, scale, format=FLOAT4, block_shape=(1, 32), shape=(256, 32)).to(device)
    powers = torch.tensor([2.0**exponent for exponent in range(-127, 128)] + [torch.nan], dtype=torch.float64)
    assert_same_bits(ops.dequantize(q), (powers[:, None] * FLOAT4_VALUES.repeat(2)).float())


def test_float4_ties_round_to_even(backend, device):
    x = torch.tensor([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -0.26, -5, -5.01]], device=device)
    expected = torch.tensor([[6, 0, 1, 1, 2, 2, 4, 4, -0.0, -0.5, -4, -6]])
    assert_same_bits(reference.dequantize(ops.quantize(x * 8, **MXFP4)), expected * 8)


@every_scheme
def test_a_scale_is_the_next_power_of_two(format, symmetric, backend, device):
    x = torch.randn(70, 75) * torch.logspace(-42, 36, 70, dtype=torch.float64)[:, None].float()
    x[0] = 0
    for block_shape in ((1, 32), (2, 32)):
        scheme = {"format": format, "block_shape": block_shape, "symmetric": symmetric}
        q = ops.quantize(x.to(device), **scheme, scale_dtype=E8M0).to("cpu")
        exact = ops.quantize(x.to(device), **scheme).scale.cpu().double()
        assert torch.equal(q.scale.double(), 2 ** exact.log2().ceil().clamp(min=-127))
        steps = x / reference.by_element(q.scale.float(), x.shape, block_shape)
        if format == FLOAT4:
            codes = reference.nearest_float4(steps)
        elif format in reference.FLOAT8:
            codes = steps.to(q.data.dtype)
        else:
            centre = 0 if q.zero_point is None else reference.by_element(q.zero_point, x.shape, block_shape)
            codes = (steps.round().double() + centre).clamp(*reference.RANGES[format][:2])
        assert torch.equal(reference.codes_of(q).double(), codes.double())


@every_scheme
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_largest_floats_stay_finite_and_near(format, symmetric, dtype, backend, device):
    ends = torch.tensor([[-1, 0], [1, 0], [-1, 1], [1, -0.3], [0.51, -0.51], [-0.97, 0.5], [0, 0]]).repeat(1, 2)
    most = torch.finfo(dtype).max
    x = torch.cat([ends * most, torch.tensor([[1, 1, 1, torch.nan], [1, 1, 1, -torch.inf]])]).to(device, dtype)
    q = ops.quantize(x, format, block_shape=(1, -1), symmetric=symmetric, scale_dtype=E8M0)
    values = reference.dequantize(q, dtype).float()
    torch.testing.assert_close(values[:-2] / most, ends, rtol=0, atol=0.25 if "4" in format else 0.02)
    assert values[-2:].isnan().all()


@every_scheme
def test_zeros_and_writes(format, symmetric, backend, device):
    x = torch.randn(2, 64, device=device)
    scheme = {"format": format, "block_shape": (1, 32), "symmetric": symmetric, "scale_dtype": E8M0}
    q = ops.QTensor.zeros((5, 64), **scheme, device=device)
    ops.quantize_into(q, x, 0, torch.tensor(1, device=device))
    ops.quantize_into(q[3:], x[:, :32], 1, torch.tensor(32, device=device))
    values = reference.dequantize(ops.quantize(x, **scheme))
    expected = torch.zeros(5, 64)
    expected[1:3] = values
    expected[3:, 32:] = values[:, :32]
    assert torch.equal(reference.dequantize(q), expected)


def test_a_buffer_outlasts_casts_and_files():
    q = ops.quantize(torch.randn(3, 64), **MXFP4)
    buffer = ops.QBuffer(ops.QTensor.zeros((3, 64), FLOAT4, block_shape=(1, 32)))
    buffer.load_state_dict(load(save(ops.QBuffer(q).half().state_dict())))
    assert buffer.q.scale.dtype == E8M0
    assert_same_bits(ops.dequantize(buffer.q), reference.dequantize(q))


def test_powers_of_two_reach_torch_as_floats():
    q = ops.quantize(torch.randn(3, 8), block_shape=(1, -1), scale_dtype=E8M0)
    assert torch.equal(q.to_torch().dequantize(), reference.dequantize(q))


def test_a_zero_point_has_a_gradient_and_a_power_of_two_has_none():
    scale = torch.tensor([4.0]).to(E8M0)
    zero_point = torch.ones(1, requires_grad=True)
    q = ops.QTensor.from_codes(torch.arange(3), scale, zero_point, format=FLOAT4, block_shape=(-1,))
    ops.dequantize(q).sum().backward()
    assert zero_point.grad == -12
    q.scale.requires_grad_()
    with pytest.raises(RuntimeError, match="cannot hold a gradient"):
        ops.dequantize(ops.quantized_repeat(q, 2)).sum().backward()


def test_what_float4_refuses():
    with pytest.raises(RuntimeError, match="symmetric=False needs an integer format"):
        ops.quantize(torch.ones(4), FLOAT4, symmetric=False)
    with pytest.raises(RuntimeError, match=r"holds -1.*expected 0 to 15"):
        ops.QTensor.from_codes(torch.tensor([15, -1]), torch.ones(1), format=FLOAT4, block_shape=(-1,))
