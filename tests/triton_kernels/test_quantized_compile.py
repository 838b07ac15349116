"""The quantized kernels compiled for GPUs that need not be there."""

import pytest
import torch

import ops
from tests.ops.attention.caches import Cache
from tests.ops.quantized.reference import random_qtensor
from tests.support.compiled import TARGETS, compile_for
from tests.support.keys import kernel

CACHE = (2, 4, 64, 128)


def copies():
    q = random_qtensor("float8_e4m3fn", CACHE, (-1, -1, -1, -1))
    ops.quantized_repeat(q, 1, 4, 1, 1)
    ops.quantized_repeat_interleave(q, 4, 2)


def gather():
    ops.quantized_index_select(random_qtensor("int4", CACHE, (-1, -1, -1, -1)), 0, torch.tensor([1, 0, 1]))


def narrow_and_packed_copies():
    ops.quantized_repeat(random_qtensor("int8", (1024, 3), (-1, -1)), 1, 8)
    ops.quantized_repeat(random_qtensor("int4", (64, 127), (-1, -1)), 1, 3)


def packed_cat():
    q = random_qtensor("uint2", (64, 127), (-1, -1))
    ops.quantized_cat([q, q], 1)


def caches():
    ops.dequantize_repeat_interleave(random_qtensor("int8", CACHE, (1, 1, 1, -1)), 4, 1, dtype=torch.bfloat16)
    q = random_qtensor("int4", CACHE, (1, 1, 32, 1), torch.float16, torch.float16)
    ops.dequantize_repeat_interleave(q, torch.tensor([4, 1, 2, 1]), 1)


def decoding_step(format="int8", block=-1, symmetric=True, dtype=torch.bfloat16):
    cache = ops.QTensor.zeros((1, 8, 4096, 128), format, block_shape=(1, 1, 1, block), symmetric=symmetric)
    ops.quantize_into(cache, torch.ones(1, 8, 1, 128, dtype=dtype), 2, 5)
    ops.quantized_attention(torch.ones(1, 32, 1, 128, dtype=dtype), cache, cache)


def cache_step(format="int4", symmetric=True, dtype=torch.bfloat16):
    token = torch.ones(1, 8, 1, 128, dtype=dtype)
    cache = Cache(token, token, format, 4096, symmetric=symmetric, on_device=True)
    cache.write(token, token).attend(torch.ones(1, 32, 1, 128, dtype=dtype))


def with_config(name, number, function):
    with kernel(name).forced(kernel(name).candidates[number]):
        function()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", [copies, gather])
def test_aligned_copies_move_128_bits_at_a_time(function, target):
    kernels = compile_for(target, function)
    assert kernels
    for each in kernels:
        assert (each.spilled_bytes, each.loads_128_bits, each.stores_128_bits) == (0, True, True)


@pytest.mark.parametrize("target", TARGETS)
def test_dequantization_stores_128_bits_at_a_time(target):
    kernels = compile_for(target, caches)
    assert [(each.spilled_bytes, each.stores_128_bits) for each in kernels] == [(0, True)] * 2


@pytest.mark.parametrize("target", TARGETS)
def test_rows_that_are_not_aligned(target):
    kernels = compile_for(target, narrow_and_packed_copies)
    assert [each.spilled_bytes for each in kernels] == [0, 0]


@pytest.mark.parametrize("target", TARGETS)
def test_the_packed_cat_does_not_spill(target):
    assert [each.spilled_bytes for each in compile_for(target, packed_cat)] == [0, 0]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "scheme",
    [
        (),
        pytest.param(("int4", 32, False, torch.float16), marks=pytest.mark.slow),
        pytest.param(("float8_e4m3fn",), marks=pytest.mark.slow),
        pytest.param(("int8", -1, True, torch.float32), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_decoding_step_does_not_spill_and_loads_codes_128_bits_at_a_time(scheme, target):
    kernels = compile_for(target, decoding_step, *scheme)
    assert [each.spilled_bytes for each in kernels] == [0, 0, 0]
    assert kernels[1].loads_128_bits


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "scheme",
    [
        (),
        pytest.param(("int8",), marks=pytest.mark.slow),
        pytest.param(("uint2", False, torch.float16), marks=pytest.mark.slow),
        pytest.param(("float8_e4m3fn",), marks=pytest.mark.slow),
        pytest.param(("int8", True, torch.float32), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_step_of_a_kv_cache_does_not_spill_and_loads_128_bits_at_a_time(scheme, target):
    kernels = compile_for(target, cache_step, *scheme)
    assert [each.spilled_bytes for each in kernels] == [0, 0, 0]
    assert kernels[1].loads_128_bits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("quantized_copy", copies),
        ("quantized_copy_packed", narrow_and_packed_copies),
        ("quantized_cat_packed", packed_cat),
        ("dequantize", caches),
        ("quantized_attention", decoding_step),
        ("cache_attention", cache_step),
    ],
)
def test_no_candidate_spills(name, function):
    for number in range(len(kernel(f"{name}.triton").candidates)):
        kernels = compile_for("cuda:90", with_config, f"{name}.triton", number, function)
        assert not any(compiled.spilled_bytes for compiled in kernels)
