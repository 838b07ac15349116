"""The GEMV that a token takes through codes: its values, its accesses, and what it compiles to."""

import dataclasses
import math

import pytest
import torch
from torch.testing import assert_close

import ops
from ops.quantized.formats import FORMATS
from tests.ops.experts.test_cpu_codes import RUNS, codes, values_of
from tests.ops.quantized.reference import E8M0
from tests.support import audit
from tests.support.compiled import TARGETS, compile_for, outside_interpreter
from tests.support.driver import stand_in
from tests.support.settings import default_settings

from .experts_cases import BF16, CASES, F16, F32, GEMV
from .test_experts import assert_results_written_once, forced, on_triton

NAME = "multiply_entry"
SCHEMES = [  # With the dtypes of the rows, the scales and any zero points.
    ("int8", (1, 1, -1), BF16, F32, None),
    ("int4", (1, 1, 32), F16, F16, F32),
    ("uint4", (2, 3, 96), BF16, BF16, torch.uint8),
    ("float4_e2m1fn", (1, 1, 32), BF16, E8M0, None),
    ("float8_e4m3fn", (1, 16, 128), F32, F32, torch.int8),
    ("float8_e5m2", (-1, -1, -1), F32, BF16, None),
    ("uint8", (1, 1, 16), F16, F32, torch.int32),
    ("uint2", (1, 1, 64), F32, F32, torch.int8),
]


def check_token(device, name, block_shape, dtype, *scale_dtypes):
    """One expert is chosen twice, and one choice has none. The last step and the last columns are not full."""
    q = codes(name, 19, 640 * FORMATS[name].packing, block_shape, *scale_dtypes)
    index = torch.tensor([[4, 1], [-1, 4]])
    x = torch.randn(2, q.shape[2]).to(dtype)
    bias = torch.randn(len(RUNS), 19).to(dtype)
    gates = torch.tensor([[0.5, 0.3], [math.nan, 1.1]]).to(dtype)
    products = torch.einsum("nkoi,ni->nko", values_of(q)[index], x.double()) + bias[index]
    expected = (products * gates[:, :, None].nan_to_num()).sum(1)
    index, x, q, bias, gates = (each.to(device) for each in (index, x, q, bias, gates))
    actual = ops.switch_linear(index, x, q, bias, gates=gates).cpu().double()
    assert_close(actual, expected, rtol=0, atol=max(2 * torch.finfo(dtype).eps, 2e-6) * expected.abs().max())


def check_each_code(device, name):
    """Every byte stands in a line of its own. The row is so large that sums would overflow before their scales."""
    q = codes(name, 256, 16 * FORMATS[name].packing, (1, 1, -1))
    data = q.data.view(torch.uint8).fill_(0x38)
    data[:, range(256), [line * 7 % 16 for line in range(256)]] = torch.arange(256, dtype=torch.uint8)
    q = dataclasses.replace(q, scale=torch.full_like(q.scale, 2.0**-100))
    x = torch.randint(1, 4, (1, q.shape[2])) * 2.0**125
    actual = ops.switch_linear(torch.tensor([2], device=device), x.to(device), q.to(device)).cpu()
    assert_close(actual[0], (values_of(q)[2] * x).sum(1).float(), rtol=2e-7, atol=0, equal_nan=True)


def check_hostile_route(device):
    """The numbers mean nothing, but nothing is accessed out of bounds."""
    index, x, q, bias, gates = CASES["MXFP4"].operands(1, branches=2, device=device)
    route = ops.route(index, 2)
    for order, offsets in (([2**62, -5], [-(2**62), 1, 2**62]), ([1, 1], [2, 0, -1]), ([0, 2], [9, 9, 0])):
        order, offsets = (torch.tensor(each, device=device) for each in (order, offsets))
        damaged = route._replace(order=order, offsets=offsets)
        assert ops.switch_linear(index, x, q, bias, gates=gates, route=damaged).shape == (1, q.shape[1])


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme[0])
def test_values_in_the_interpreter(launches, scheme):
    with forced(GEMV, "switch_linear"):
        check_token(torch.device("cpu"), *scheme)
    assert launches[-1].name == NAME
    assert_results_written_once(launches)


@on_triton
@pytest.mark.parametrize("name", ["float4_e2m1fn", "float8_e4m3fn"])
def test_each_float_code_has_its_value(device, name):
    with forced(GEMV, "switch_linear"):
        check_each_code(device, name)


@pytest.mark.parametrize(
    "scheme",
    [
        pytest.param(each, marks=pytest.mark.smoke if each[0] == "float4_e2m1fn" else pytest.mark.slow)
        for each in SCHEMES
    ],
    ids=lambda scheme: scheme[0],
)
def test_values_of_the_compiled_code(run_compiled, scheme):
    run_compiled(check_token, *scheme, target="cuda:90", candidate=GEMV)
    run_compiled(check_each_code, scheme[0], target="cuda:90", candidate=GEMV)


def test_a_hostile_route(run_compiled):
    run_compiled(check_hostile_route, target="cuda:80", candidate=GEMV)


def test_it_reads_the_chosen_codes_once_in_equal_parts(launches):
    _, x, q, bias, gates = CASES["int8 per channel"]._replace(widths=(1024, 64)).operands(1, branches=8)
    with forced(GEMV, "switch_linear"):
        ops.switch_linear(torch.tensor([[6, 1]]), x, q, bias, gates=gates)
    product = launches[-1]
    moved = product.bytes_by_program()
    assert (product.name, product.programs) == (NAME, 2 * 4)
    assert audit.bytes_moved([product]) <= 1.05 * (2 * q[0].nbytes + product.programs * x.nbytes)
    assert moved.max() <= 1.05 * moved.mean()


def launch(name, rows=1):
    case = CASES[name]._replace(widths=(2048, 32))
    case.call(*case.operands(rows, branches=4))


def launch_gemv(name):
    with forced(GEMV, "switch_linear"):
        launch(name)


@pytest.mark.parametrize(
    "name",
    ["MXFP4", *(pytest.param(name, marks=pytest.mark.slow) for name in ("uint4 for float32", "float8 in squares"))],
)
@pytest.mark.parametrize("target", TARGETS)
def test_it_compiles_without_spills_to_wide_loads(target, name):
    kernel = compile_for(target, launch_gemv, name)[-1]
    assert (kernel.name, kernel.spilled_bytes, kernel.loads_128_bits) == (NAME, 0, True)


@outside_interpreter
def test_it_is_the_default_while_there_are_no_more_entries_than_experts():
    with stand_in("cuda:90") as device, default_settings():
        launch("MXFP4", rows=2)
        assert device.kernels[-1].name == NAME
        launch("MXFP4", rows=3)
        assert device.kernels[-1].name == "multiply_rows"
