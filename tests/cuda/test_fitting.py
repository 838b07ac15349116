"""Every default loads within the limits of each GPU, and its tiles fit the registers.

Over so many kernels, ptxas now and then spills a few registers by choice. A tile that is too large spills kilobytes.
"""

import itertools

import pytest
import torch

import ops
from tests.ops.attention import test_cache_kernels
from tests.ops.attention.caches import Cache
from tests.ops.test_contract import CALLS, gradients, inputs_of
from tests.support.compiled import outside_interpreter
from tests.support.driver import LIMITS, stand_in
from tests.support.ptx.cost import usage
from tests.triton_kernels.experts_cases import CASES, tf32

F16 = torch.float16
BF16 = torch.bfloat16
F32 = torch.float32
F64 = torch.float64
FEW_BYTES = 64
every_target = pytest.mark.parametrize("target", LIMITS)


def assert_fits(device):
    spills = [(usage(kernel.asm["cubin"])[1], kernel.name) for kernel in device.kernels]
    assert max(spills)[0] <= FEW_BYTES, max(spills)


def attend(dtype, features, queries, format="int8", block=-1, mask_dtype=None):
    """32 heads over 8."""
    shape = (1, 8, 300, features)
    cache = ops.QTensor.zeros(shape, format, block_shape=(1, 1, 1, block), symmetric=format[0] != "u")
    mask = None if mask_dtype is None else torch.zeros(1, 1, queries, 300, dtype=mask_dtype)
    ops.quantized_attention(torch.ones(1, 32, queries, features, dtype=dtype), cache, cache, mask)


@pytest.mark.parametrize(("target", "queries"), [("cuda:86", 11), ("cuda:120", 11), ("cuda:75", 16)])
@outside_interpreter
def test_float32_attention_of_many_queries(target, queries):
    with stand_in(target) as device:
        attend(F32, 128, queries)
    assert_fits(device)


@pytest.mark.parametrize(
    ("target", "dtype", "features"), [("cuda:75", F32, 48), ("cuda:75", F16, 48), ("cuda:86", F32, 256)], ids=str
)
@outside_interpreter
def test_the_values_of_attention_without_tensor_cores(target, dtype, features):
    shape = (1, 2, 70, features)
    keys, values = (ops.quantize(torch.randn(shape), "uint4", block_shape=(1, 1, 1, 16)) for _ in range(2))
    query = torch.randn(1, 6, 3, features).to(dtype)
    mask = torch.rand(1, 1, 3, 70) < 0.8
    exact = [query.double(), ops.dequantize(keys).double(), ops.dequantize(values).double()]
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, mask, enable_gqa=True)
    with stand_in(target, execute=True) as device:
        result = ops.quantized_attention(query, keys, values, mask)
    assert "mma.sync" not in device.kernels[0].asm["ptx"]
    assert (result - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.slow
@every_target
@outside_interpreter
def test_attention_of_every_size(target):
    """Tiles follow the dtype's size, the power of two above the features, and that above the rows up to 32."""
    schemes = (("int8", -1, False), ("uint4", 32, True), ("uint8", 1, True))
    for format, block, is_masked in schemes:
        with stand_in(target) as device:
            for dtype, features, queries in itertools.product((BF16, F32), (16, 64, 80, 128, 256), (1, 16)):
                attend(dtype, features, queries, format, block, dtype if is_masked else None)
        assert_fits(device)


@outside_interpreter
def test_the_values_of_a_kv_cache_without_tensor_cores():
    """Its tiles are parts of a block."""
    with stand_in("cuda:75", execute=True) as device:
        test_cache_kernels.check_case(torch.device("cpu"), "int4", F16)
    assert not any("mma.sync" in kernel.asm["ptx"] for kernel in device.kernels)


@pytest.mark.slow
@every_target
@outside_interpreter
def test_a_kv_cache_of_every_size(target):
    for scheme, is_masked in ((("int8", None, True), False), (("int4", 16, False), True)):
        with stand_in(target) as device:
            for dtype, features, queries in itertools.product((BF16, F32), (16, 64, 80, 128, 256), (1, 16)):
                tokens = torch.ones(1, 8, 300, features, dtype=dtype)
                cache = Cache(tokens, tokens, scheme[0], 300, *scheme[1:]).write(tokens, tokens)
                mask = torch.zeros(1, 1, queries, 300, dtype=dtype) if is_masked else None
                cache.attend(torch.ones(1, 32, queries, features, dtype=dtype), mask)
        assert_fits(device)


@pytest.mark.slow
@every_target
@outside_interpreter
def test_every_layer_of_experts(target):
    """For one token, and for runs that fill the largest tiles."""
    with stand_in(target) as device:
        for case, rows in itertools.product(CASES.values(), (1, 200)):
            with tf32(case.is_tf32):
                result = case.call(*case.operands(rows, branches=8 if case.is_autocast else 2))
                result.backward(torch.zeros_like(result))
    assert_fits(device)


@pytest.mark.slow
@every_target
@outside_interpreter
def test_every_call_and_the_largest_tiles_of_the_other_kernels(target):
    with stand_in(target) as device:
        for call in CALLS:
            inputs = inputs_of(call, requires_grad=True)
            gradients(call.function(*inputs), inputs)
        for dtype, features in itertools.product((F16, F64), (1, 15, 1000)):
            data = torch.ones(5000, features, dtype=dtype, requires_grad=True)
            for reduce in ("max", "prod"):
                ops.segment_reduce(data, reduce, lengths=torch.full((50,), 100)).sum().backward()
            edges = ops.Edges(torch.arange(50), torch.arange(50), 5000, 5000)
            ops.edge_dot(data, data, edges)
            ops.edge_score(data, data, data[0], edges, addend=data[:50]).sum().backward()
            ops.gather_reduce(
                data, edges, "max", weights=data[:50], addend=data[:50], activation="relu"
            ).sum().backward()
        for entries in (100, 100_000):
            ops.route(torch.zeros(entries, dtype=torch.int64), 2047)
        ops.quantize(torch.ones(3, 4096), "uint2", block_shape=(1, -1), symmetric=False)
    assert_fits(device)
