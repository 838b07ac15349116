"""The CPU's three strategies for codes: the GEMV, panels and tiles. A call here has runs for each of them."""

import dataclasses
import importlib
import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import ops
from ops._cpu.compiler import target
from ops.quantized.formats import FORMATS, scale_shape, stored_shape
from tests.ops.quantized.reference import E8M0, by_element, numbers_of
from tests.support.process import python

RUNS = (1, 3, 0, 13, 50)
INDEX = torch.repeat_interleave(torch.tensor(RUNS))
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Out and in features, and the block. They end inside a step, a quarter, a byte, a panel or a block.
LAYOUTS = [
    (1, 1, (1, 1, -1)),
    (37, 301, (1, 1, -1)),
    (150, 333, (1, 128, 128)),
    (21, 1200, (1, 1, 32)),
    (18, 200, (2, 3, 96)),
    (70, 131, (1, 1, 16)),
    (5, 77, (1, 1, 8)),
    (3, 530, (-1, -1, 256)),
]


@pytest.fixture(autouse=True)
def every_run_takes_its_own_strategy(monkeypatch):
    monkeypatch.setattr("ops.experts.backends.cpu._WORTH_A_PASS", 0)
    with ops.use_backend("cpu"):
        yield


def codes(name, N, K, block_shape, scale_dtype=torch.float32, zero_point_dtype=None):
    """Any finite codes, with scales of either sign."""
    format = FORMATS[name]
    shape = (len(RUNS), N, K)
    data = torch.randint(256, stored_shape(shape, format.packing), dtype=torch.uint8)
    if name.startswith("float8"):
        data[~data.view(format.dtype).float().isfinite()] = 0
    data = data.int() * 1001 - 99999 if name == "int32" else data.view(format.stored_dtype)
    sizes = scale_shape(shape, block_shape)
    scale = (torch.rand(sizes) + 0.1) * (torch.randint(2, sizes) * 2 - 1) / min(format.highest, 1e5)
    zero_point = None if zero_point_dtype is None else (torch.rand(sizes) * 9).to(zero_point_dtype)
    scale = (scale.abs() if scale_dtype == E8M0 else scale).to(scale_dtype)
    return ops.QTensor(data, scale, zero_point, name, block_shape, -K % format.packing)


def values_of(q):
    centre = 0 if q.zero_point is None else by_element(q.zero_point.double(), q.shape, q.block_shape)
    return (numbers_of(q).double() - centre) * by_element(q.scale.double(), q.shape, q.block_shape)


def check(x, q, bias=None):
    """Within a rounding to the result's dtype, and a few roundings of the largest terms that a row can have."""
    weights = values_of(q)[INDEX]
    expected = (weights * x.double()[:, None]).sum(2) + (0 if bias is None else bias.double()[INDEX])
    actual = ops.switch_linear(INDEX, x, q, bias).double()
    wide = torch.promote_types(x.dtype, torch.float32)
    is_paired = x.dtype == torch.bfloat16 and target.processor_has("avx512bf16")  # The tiles then round the weight.
    finite = [each.double().nan_to_num(0, 0, 0) for each in (x, weights, expected)]
    offset_formats = ("int4", "float4_e2m1fn") if x.dtype.itemsize == 2 else ("int4",)
    has_offset = q.zero_point is not None or q.format in offset_formats  # Then a weight of 0 is a difference.
    steps = q.scale.double().abs().max() * has_offset
    terms = finite[0].norm(dim=1, keepdim=True) * (finite[1].abs().amax((1, 2)) + steps)[:, None]
    tolerance = (
        torch.finfo(x.dtype).eps * finite[2].abs() + (2**-7 if is_paired else 16 * torch.finfo(wide).eps) * terms
    )
    tolerance += torch.finfo(x.dtype).smallest_normal * torch.finfo(x.dtype).eps
    assert_close(actual / tolerance, expected / tolerance, rtol=0, atol=1, equal_nan=True)


def check_layouts(name, dtype, scale_dtype, zero_point_dtype, layouts=LAYOUTS):
    for N, K, block_shape in layouts:
        x = torch.randn(len(INDEX), K).to(dtype)
        q = codes(name, N, K, block_shape, scale_dtype, zero_point_dtype)
        check(x, q, torch.randn(len(RUNS), N).to(dtype))
        check(x, dataclasses.replace(q, scale=q.scale.mT.contiguous().mT))


def check_each_code(name):
    """Every byte stands alone in a line, so that its value is the result. Other codes of FP8 are 1 or so."""
    q = codes(name, 256, 128, (1, 1, -1))
    data = q.data.view(torch.uint8).fill_(0x38)
    data[:, range(256), [line * 7 % data.shape[2] for line in range(256)]] = torch.arange(256, dtype=torch.uint8)
    q.scale.fill_(1)
    x = torch.randint(1, 4, (len(INDEX), 128)).float()
    expected = (values_of(q)[INDEX] * x[:, None]).sum(2).float()
    assert_close(ops.switch_linear(INDEX, x, q), expected, rtol=2e-7, atol=0, equal_nan=True)


PUBLISHED = [
    ("int4", torch.bfloat16, torch.float16, None),
    ("uint4", torch.float32, torch.bfloat16, torch.uint8),
    ("float4_e2m1fn", torch.bfloat16, E8M0, None),
    ("float8_e4m3fn", torch.float32, torch.float32, None),
]


@pytest.mark.parametrize("types", PUBLISHED, ids=lambda types: types[0])
def test_published_formats_in_ragged_layouts(types, seven_threads):
    check_layouts(*types)


@pytest.mark.slow
@pytest.mark.parametrize(("format", "dtype"), [*itertools.product(range(len(FORMATS)), range(len(FLOATS)))])
def test_every_format_with_every_dtype(format, dtype):
    """The dtypes of the scales and the zero points take turns."""
    scale_dtype = (*FLOATS[:3], E8M0)[(format + dtype) % 4]
    zero_point_dtype = (None, torch.uint8, torch.float32, torch.int32, None)[(format + 2 * dtype) % 5]
    name = list(FORMATS)[format]
    if name == "int32" or FLOATS[dtype] == torch.float64:  # Narrower scales would round these.
        scale_dtype = torch.promote_types(FLOATS[dtype], torch.float32)
    check_layouts(name, FLOATS[dtype], scale_dtype, zero_point_dtype)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * ("e4m3" not in name)) for name in FORMATS if name != "int32"],
)
def test_each_code_has_its_value(name):
    check_each_code(name)


@pytest.mark.parametrize("types", PUBLISHED, ids=lambda types: types[0])
@pytest.mark.parametrize(("row", "scale"), [(1e37, 1e-30), (1e-36, 1e30), (1e-20, 1e-15), (1e-3, 1e38), (1, 1)])
def test_rows_and_scales_of_any_size(types, row, scale):
    """Sums overflow before their scales, and no float16 holds these numbers. Infinities keep their signs."""
    name, dtype, scale_dtype, zero_point_dtype = types
    q = codes(name, 19, 256, (1, 1, 32), scale_dtype, zero_point_dtype)
    limit = 1e3 if scale_dtype == torch.float16 else math.inf
    q.scale.copy_(q.scale.double() * min(max(scale, 1 / limit), limit))
    x = (torch.randn(len(INDEX), 256) * row).to(dtype)
    if row == 1:
        x[1::4, 7] = math.inf
        x[2::4, 100] = math.nan
    check(x, q)


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float8_e4m3fn"])
def test_a_float_code_of_zero_takes_nothing_from_a_huge_feature(name):
    q = codes(name, 19, 256, (1, 1, 32), E8M0)
    q.data.view(torch.uint8)[:, :, 0] = 0
    x = torch.randn(len(INDEX), 256)
    expected = ops.switch_linear(INDEX, x, q)
    x[:, 0] = 1e6
    assert torch.equal(ops.switch_linear(INDEX, x, q), expected)


def check_this_processor(names):
    importlib.import_module("ops.experts.backends.cpu")._WORTH_A_PASS = 0
    for name in names:
        check_layouts(name, torch.float32, torch.float32, torch.int8 if name[0] == "u" else None, LAYOUTS[1:4])
        if name != "int32":
            check_each_code(name)


def test_float4_in_ragged_layouts_with_float32_rows():
    check_layouts("float4_e2m1fn", torch.float32, E8M0, None)


def test_tiles_of_codes_that_no_panel_takes():
    """Blocks that end inside a panel's step, with an odd K for the pairs of bfloat16."""
    check_layouts("uint4", torch.bfloat16, torch.float32, torch.uint8, [(70, 531, (1, 1, 5))])


@pytest.mark.parametrize(
    "selection",
    [
        "ragged and int4 and not uint4",
        pytest.param("not (emulated or shuffles or every_format) or -1]", marks=pytest.mark.slow),
    ],
    ids=["int4", "every format"],
)
def test_with_emulated_avx512(selection):
    """Of `test_every_format_with_every_dtype` it takes bfloat16, which is then multiplied in pairs."""
    options = ["-p", "tests.support.avx512", "-m", "slow or not slow", "-k", selection]
    python("-m", "pytest", __file__, *options, PYTEST_XDIST_WORKER=None, timeout=1800)


@pytest.mark.slow
def test_without_shuffles_of_bytes_or_float16_instructions():
    python("-c", f"import {__name__} as tests; tests.check_this_processor({[*FORMATS]})", ATEN_CPU_CAPABILITY="default")
