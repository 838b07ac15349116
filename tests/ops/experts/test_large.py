"""More than 2**31 elements. Each test needs up to 14 GB."""

import pytest
import torch

import ops

pytestmark = pytest.mark.slow

ROWS = (1 << 21) + 8
FEATURES = 1024


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU: the interpreter would take hours")
    return request.param


def test_switch_rows(device):
    x = torch.zeros(ROWS, FEATURES, dtype=torch.uint8, device=device)
    x[-2:, -1] = 5
    result = ops.switch_rows(torch.arange(ROWS, device=device) % 2, [torch.neg_, lambda rows: rows], (x,))
    assert result[-3:, -1].tolist() == [0, 251, 5]
    assert result.count_nonzero() == 2


def test_switch_linear(device):
    x = torch.zeros(ROWS, FEATURES, dtype=torch.bfloat16, device=device)
    x[-2:, -1] = 5
    weight = torch.arange(1, 3).to(x).view(2, 1, 1).repeat(1, 1, FEATURES).requires_grad_()
    result = ops.switch_linear(torch.arange(ROWS, device=device) % 2, x.requires_grad_(), weight)
    result.sum().backward()
    assert result[-3:, 0].tolist() == [0, 5, 10]
    assert weight.grad[:, 0, -1].tolist() == [5, 5]
    assert x.grad[-2:, -1].tolist() == [1, 2]


@pytest.mark.parametrize("rows", [2, 200], ids=["decoding", "prefill"])
def test_quantized_experts_through_a_route(device, rows):
    experts = ROWS // FEATURES + 1
    codes = torch.zeros(experts, FEATURES, FEATURES, dtype=torch.int8, device=device)
    codes[0, 0, 0] = 3
    codes[-1, -1, -1] = 5
    scale = torch.full((experts, FEATURES, 1), 2.0, device=device)
    weight = ops.QTensor.from_packed(codes, scale, format="int8", block_shape=(1, 1, -1), shape=codes.shape)
    index = torch.arange(rows, device=device) % 2 * (experts - 1)
    x = torch.ones(rows, FEATURES, device=device)
    result = ops.switch_linear(index, x, weight, route=ops.route(index, experts))
    assert result[-2:, [0, -1]].tolist() == [[6, 0], [0, 10]]
    assert result.count_nonzero() == rows
