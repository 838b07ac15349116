"""The CPU kernels at sizes that use their fast loops and threads, wherever the cuts between threads fall."""

import pytest
import torch

import ops
from tests.support.keys import kernel

from . import reference, test_law
from .reference import assert_same_bits, random_qtensor

STREAMING = ("quantized_copy.llvmlite", "dequantize.llvmlite")
SHAPES = [(700, 1), (500, 3), (3, 90, 16), (40, 2, 50), (2, 5, 384), (3, 1201), (2, 2, 70, 32)]


def examples(format, *name):
    for number, draw in enumerate(test_law.examples(format, *name, count=3 * len(SHAPES))):
        yield draw, test_law.draw_qtensor(draw, format, list(SHAPES[number % len(SHAPES)]), torch.float32, "cpu")


@pytest.mark.usefixtures("seven_threads")
@pytest.mark.parametrize("op", test_law.COPIES)
@pytest.mark.parametrize("format", ["int8", "int32", "int4", "uint2"])
def test_copies(format, op):
    for draw, q in examples(format, op.__name__):
        with kernel("quantized_copy.llvmlite").forced(draw.choice(kernel("quantized_copy.llvmlite").candidates)):
            result, expected = op(draw, q)
        assert_same_bits(reference.dequantize(result), expected)


@pytest.mark.usefixtures("seven_threads")
@pytest.mark.parametrize(
    ("format", "dtype"), [("int8", torch.bfloat16), ("int4", torch.float32), ("uint2", torch.float64)], ids=str
)
@pytest.mark.parametrize("reuse_bytes", [0, 1 << 22])
def test_dequantization(format, dtype, reuse_bytes):
    config = kernel("dequantize.llvmlite").candidates[0] | {"reuse_bytes": reuse_bytes, "stream_bytes": 0}
    with kernel("dequantize.llvmlite").forced(config):
        for draw, q in examples(format, reuse_bytes):
            test_law.check_dequantization(draw, q, dtype)


@pytest.mark.usefixtures("seven_threads")
@pytest.mark.parametrize("shape", [(3, 513), (2, 4097), (1, 70_001), (5, 2, 1500)])
def test_streamed_runs_at_any_alignment(shape, monkeypatch):
    monkeypatch.setattr("ops._cpu.memory.is_paged_in", lambda tensor: True)
    q = random_qtensor("int8", shape, (-1,) * len(shape))
    copy, decode = map(kernel, STREAMING)
    values = reference.dequantize(q)
    repeats = [3, *[2] * (len(shape) - 1)]
    with (
        copy.forced(copy.candidates[0] | {"stream_bytes": 0}),
        decode.forced(decode.candidates[0] | {"stream_bytes": 0}),
    ):
        assert torch.equal(ops.quantized_repeat(q, repeats).data, q.data.repeat(repeats))
        assert torch.equal(ops.quantized_repeat_interleave(q, 40, 0).data, q.data.repeat_interleave(40, 0))
        assert_same_bits(ops.dequantize_repeat(q, repeats), values.repeat(repeats))
        assert_same_bits(ops.dequantize_repeat_interleave(q, 3, 0), values.repeat_interleave(3, 0))


@pytest.mark.parametrize(
    "call",
    [
        lambda q: ops.quantized_repeat(q, 1, 3),
        lambda q: ops.quantized_repeat_interleave(q, 3, 1),
        lambda q: ops.quantized_index_select(q, 1, torch.arange(1001)),
        lambda q: ops.quantized_cat([q, q], 1),
        lambda q: ops.quantized_unfold(q, 0, 3, 1),
        lambda q: ops.dequantize_repeat_interleave(q, 2, 0),
    ],
)
def test_nothing_but_the_result_is_allocated(call):
    q = random_qtensor("int4", (4000, 1001), (-1, -1))
    q = ops.QTensor.from_packed(q.data[::2], q.scale, format="int4", block_shape=(-1, -1), shape=(2000, 1001))
    with ops.use_backend("cpu"), torch.profiler.profile(profile_memory=True) as profile:
        result = call(q)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert result.data.nbytes <= allocated < result.data.nbytes + q.data.nbytes / 10


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_more_than_two_billion_elements(format, backend, device):
    if backend == "portable" or (backend == "triton" and device.type == "cpu"):
        pytest.skip("too slow at this size")
    q = random_qtensor(format, (3, 1001), (1, -1), device=device)
    count = 2**32 // 3003 + 1
    large = ops.quantized_repeat(q, 1, count)
    ends = torch.arange(1001, device=device) + 1001 * (count - 1)
    assert_same_bits(ops.dequantize(ops.quantized_index_select(large, 1, ends)), reference.dequantize(q))
    last = ops.quantized_index_select(large, 0, torch.tensor([2], device=device))
    del large
    values = ops.dequantize_repeat(last, 2, 1, dtype=torch.bfloat16)
    assert_same_bits(values[1, -1001:], reference.dequantize(q, torch.bfloat16)[2])
