"""The compiled grouped GEMM with the tiles of real layers: in the PTX executor, and on a GPU if there is one."""

from functools import partial

import pytest
import torch

import ops
from tests.ops.experts import reference
from tests.ops.experts.test_switch_linear import operands
from tests.ops.quantized import reference as quantized
from tests.support.compiled import run_in_executor

from .experts_cases import BF16, CANDIDATES, CASES, DEFAULT, F32, GEMV, PERSISTENT, PRODUCTS, SPLIT, tf32

TARGET = "cuda:80"  # The executor knows its matrix instructions.
BRANCHES = 2


def dense(index, x, weight, bias, gates):
    weights = [(gates * (index.cpu() == number)).sum(1, keepdim=True) for number in range(len(weight))]
    return sum(gate * (x @ weight[number].T + bias[number]) for number, gate in enumerate(weights))


def layer(device, name, rows):
    """Branch 0 has more than half of the entries, so with 128 rows a whole tile and a part of another."""
    case = CASES[name]
    index, x, weight, bias, gates = case.operands(rows, BRANCHES, device)
    index[:, 0] = 0
    index[0, 1] = 1
    if case.scheme:
        values = quantized.dequantize(weight, F32).cpu().double()
        reference.assert_matches(
            lambda x, *rest: case.call(index, x, weight, *rest),
            lambda x, *rest: dense(index, x, values, *rest),
            *(x, bias, gates),
        )
    else:
        reference.assert_matches(partial(case.call, index), partial(dense, index), x, weight, bias, gates)


def rounded_to_tf32(tensor):
    """To 11 significant bits, with ties away from zero."""
    mantissa, exponent = torch.frexp(tensor.detach().double())
    return torch.ldexp((mantissa.abs() * 2**11 + 0.5).floor() * mantissa.sign(), exponent - 11)


def tf32_products(device):
    """Operands are positive, so dropping their low bits would lose 7e-4 of each sum. Every other one is a tie."""

    def numbers(*shape):
        bits = (torch.rand(shape) + 1).view(torch.int32)
        bits[..., ::2] = bits[..., ::2] & ~0x1FFF | 0x1000
        return bits.view(F32).to(device).requires_grad_()

    x = numbers(64, 64)
    weight = numbers(1, 64, 64)
    grad = numbers(64, 64)
    index = torch.zeros(64, dtype=torch.int64, device=device)
    (rows, lines, grads) = map(rounded_to_tf32, (x, weight[0], grad))
    with tf32():
        actual = reference.with_gradients(ops.switch_linear(index, x, weight), [x, weight], grad)
        x.detach()[:2, 0] = torch.tensor([0x7F800001, -1], dtype=torch.int32).view(F32)  # NaNs that a carry would end.
        x.detach()[2, 0] = torch.inf
        special = ops.switch_linear(index, x, weight)
    expected = [rows @ lines.T, grads @ lines, (grads.T @ rows)[None]]
    torch.testing.assert_close([each.double() for each in actual], expected, rtol=1e-5, atol=0)
    assert special[:2].isnan().all()
    assert special[2].isposinf().all()


def hostile_route(device):
    """The numbers mean nothing, but nothing is accessed out of bounds."""
    index, *floats = operands(rows=128, branches=BRANCHES, widths=CASES["bfloat16"].widths, dtype=BF16, device=device)
    route = ops.route(index, BRANCHES)
    order = torch.randint(-(2**62), 2**62, (256,), device=device) >> torch.arange(256, device=device) % 64
    for offsets in ([-(2**62), 100, 2**62], [200, 30, 256]):
        damaged = route._replace(order=order, offsets=torch.tensor(offsets, device=device))
        result = ops.switch_linear(index, *floats[:3], gates=floats[3], route=damaged)
        results = reference.with_gradients(result, floats, torch.ones_like(result))
        assert [each.shape for each in results[1:]] == [each.shape for each in floats]


def test_the_default_runs_with_whole_tiles_and_pipelined_loads():
    products = [each for each in run_in_executor(layer, "bfloat16", 128, target=TARGET) if each.name in PRODUCTS]
    tiles = [[size for name, size in each.constants.items() if name.startswith("BLOCK_")] for each in products]
    assert tiles == [[128, 128, 64], [128, 128, 64], [32, 128, 128]]
    assert all("cp.async" in each.assembly and "mma.sync" in each.assembly for each in products)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("name", "rows", "candidate"),
    [("int8 per channel", 128, PERSISTENT), ("uint4 in small groups", 1, SPLIT), ("MXFP4", 1, GEMV)],
    ids=["persistent", "split", "GEMV"],
)
def test_codes(run_compiled, name, rows, candidate):
    run_compiled(layer, name, rows, target=TARGET, candidate=candidate)


@pytest.mark.smoke
def test_tf32_rounds_its_operands_to_nearest(run_compiled):
    run_compiled(tf32_products, target=TARGET)


@pytest.mark.parametrize(
    "candidate", [DEFAULT, *(pytest.param(n, marks=pytest.mark.slow) for n in (PERSISTENT, SPLIT))]
)
def test_a_hostile_route(run_compiled, candidate):
    run_compiled(hostile_route, target=TARGET, candidate=candidate)


@pytest.mark.slow
@pytest.mark.parametrize("candidate", range(CANDIDATES))
@pytest.mark.parametrize("name", ["bfloat16", "int4 in groups"])
def test_every_candidate(run_compiled, name, candidate):
    run_compiled(layer, name, 128, target=TARGET, candidate=candidate)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "candidate"), [(60, DEFAULT), (1, SPLIT), (1, GEMV)])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.is_tf32])
def test_every_layer(run_compiled, name, rows, candidate):
    run_compiled(layer, name, rows, target=TARGET, candidate=candidate)
