"""The codes that `quantize_experts` and `load_quantized` give a weight."""

import pytest
import torch
from torch.testing import assert_close

import ops
from tests.adapters.transformers_models import tiny_model
from tests.support.optional import needs

adapter = needs("ops.adapters.transformers")
peer = needs("bench.rounding")
pytestmark = pytest.mark.usefixtures("without_kernels")

FITTED = ["int4", "uint4", "uint2"]


def rounded(weight, format, group_size=None):
    return adapter.rounding.Rounding("test", format, group_size, True)(weight)


def squared_error(values, weight):
    return (values.double() - weight.double()).square().sum()


@pytest.mark.parametrize(
    ("scheme", "block", "bits"),
    [
        ({"format": "int4"}, 32, 4.5),
        ({"format": "float4_e2m1fn"}, 32, 4.5),
        ({"format": "uint4"}, 32, 4.75),
        ({"format": "uint4", "symmetric": False}, 32, 5.25),
        ({"format": "int4", "group_size": -1}, -1, 4.25),
        ({"format": "int4", "group_size": 16}, 16, 5),
        ({}, -1, 8.5),
    ],
    ids=str,
)
def test_the_defaults(scheme, block, bits):
    model = adapter.quantize_experts(tiny_model("mixtral"), **scheme)
    q = model.model.layers[0].mlp.experts.quantized_gate_up_proj.q
    assert q.block_shape == (1, 1, block)
    assert 8 * q.nbytes == bits * 4 * 64 * 64


@pytest.mark.parametrize("format", FITTED)
def test_all_codes_are_used_and_come_closer_than_those_of_quantize(format):
    torch.manual_seed(0)
    weight = torch.randn(2, 64, 256)
    q = rounded(weight, format)
    assert len(q.codes().unique()) == 2 ** int(format[-1])
    plain = ops.quantize(weight, format, block_shape=(1, 1, 32))
    assert squared_error(ops.dequantize(q, torch.float32), weight) < 0.8 * squared_error(ops.dequantize(plain), weight)


@pytest.mark.parametrize("freedom", [3, 1000], ids=["heavy tails", "normal"])
def test_int4_is_closer_than_ggmls_rule_in_the_error_that_it_fits(freedom):
    torch.manual_seed(0)
    weight = torch.distributions.StudentT(freedom).sample((2, 64, 256))
    ours = ops.dequantize(rounded(weight, "int4"), torch.float32)
    errors = [((values - weight) * weight).square().sum() for values in (ours, peer.q4_0(weight))]
    assert errors[0] < errors[1]


def test_the_peer_is_ggmls_rule():
    weight = torch.zeros(2, 32)
    weight[0, :5] = torch.tensor([4, -4, 1.2, 1.25, -1.25])
    assert peer.q4_0(weight)[:, :5].tolist() == [[4, -3.5, 1, 1, -1.5], [0] * 5]


@pytest.mark.parametrize("format", FITTED)
@pytest.mark.parametrize("group_size", [1, 7, 32, 100, -1])
def test_each_value_is_the_nearest_that_its_scale_allows(format, group_size, monkeypatch):
    monkeypatch.setattr(adapter.rounding, "_THREAD_CHUNK", 100)
    weight = torch.randn(3, 45, 11).mT
    q = rounded(weight, format, group_size)
    half = 2 ** int(format[-1]) // 2
    scales = q.scale.float().repeat_interleave(45 if group_size == -1 else group_size, 2)[..., :45]
    least = (scales[..., None] * torch.arange(-half, half) - weight[..., None]).abs().amin(3)
    assert_close((ops.dequantize(q, torch.float32) - weight).abs(), least)
    assert least.square().mean() < 1 / half


@pytest.mark.parametrize("format", [*FITTED, "float4_e2m1fn"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_zeros_stay_zeros_extremes_stay_finite_and_nan_stays_in_its_group(format, dtype):
    most = torch.finfo(dtype).max if dtype != torch.float64 else 1e35  # Scales have the range of float32.
    ends = torch.tensor([[0, 0], [1, 0], [-1, 0], [1, -1], [1, 1]], dtype=torch.float64)
    small = torch.finfo(dtype).tiny * 1024 if dtype != torch.float64 else 1e-35
    broken = torch.tensor([[1, torch.nan], [torch.inf, 1]], dtype=torch.float64)
    weight = torch.cat([ends * most, ends * small, broken]).to(dtype).view(1, 1, -1)
    values = ops.dequantize(rounded(weight, format, 2), dtype).double().view(-1, 2)
    assert not values[0].any()
    assert_close(values[:5] / most, ends, rtol=0, atol=0.55 if format == "uint2" else 0.15)
    assert_close(values[5:10] / small, ends, rtol=0, atol=0.55 if format == "uint2" else 0.15)
    assert values[10:].isnan().all()
