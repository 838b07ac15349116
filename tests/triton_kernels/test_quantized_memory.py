"""The quantized kernels in the interpreter: values with every config, and each load and store."""

import numpy as np
import pytest
import torch

import ops
from ops.quantized import gpu
from tests.ops.quantized import reference
from tests.ops.quantized.reference import assert_same_bits, random_qtensor
from tests.support import audit

PER_TOKEN, WHOLE = (1, 1, -1), (-1, -1, -1)
INDEX = torch.tensor([4, 0, 4, 2, 1, 3, 3])


def repeat(*counts):
    return lambda q: ops.quantized_repeat(q, counts), lambda x: x.repeat(counts)


def interleave(count, dim):
    return lambda q: ops.quantized_repeat_interleave(q, count, dim), lambda x: x.repeat_interleave(count, dim)


def select(dim):
    return lambda q: ops.quantized_index_select(q, dim, INDEX.to(q.device)), lambda x: x.index_select(dim, INDEX)


def unfold(*window):
    return lambda q: ops.quantized_unfold(q, *window), lambda x: x.unfold(*window)


def cat(count):
    return lambda q: ops.quantized_cat([q] * count, -1), lambda x: torch.cat([x] * count, -1)


def fused(repeats, dim):
    def ours(q):
        counts = repeats.to(q.device) if isinstance(repeats, torch.Tensor) else repeats
        return ops.dequantize_repeat_interleave(q, counts, dim)

    return ours, lambda x: x.repeat_interleave(repeats, dim)


# The kernel, the operand, the op here and on plain values, and at most how many times the least traffic it may cause.
# The least counts the operand once, also where `cat` is given it several times.
CASES = {
    "wide rows": (gpu.copy, ("int8", (3, 50, 128), WHOLE), *repeat(1, 4, 1), 1),
    "many copies": (gpu.copy, ("int8", (1, 5, 128), WHOLE), *repeat(37, 1, 1), 1.11),
    "short runs": (gpu.copy, ("int8", (3, 50, 64), WHOLE), *interleave(4, 1), 1),
    "narrow rows": (gpu.copy, ("int8", (3, 500, 3), WHOLE), *repeat(1, 1, 8), 1.01),
    "words of 4 bytes": (gpu.copy, ("int32", (3, 150, 5), WHOLE), *interleave(3, 0), 1),
    "whole packed bytes": (gpu.copy, ("int4", (3, 50, 127), WHOLE), *interleave(4, 0), 1),
    "gather": (gpu.copy, ("float8_e4m3fn", (5, 64, 128), WHOLE), *select(0), 1.17),
    "odd packed rows": (gpu.copy_packed, ("int4", (3, 20, 51), WHOLE), *repeat(1, 1, 3), 1.02),
    "packed interleave": (gpu.copy_packed, ("uint2", (3, 20, 51), WHOLE), *interleave(3, 2), 1.01),
    "packed gather": (gpu.copy_packed, ("uint2", (3, 400, 5), WHOLE), *select(2), 1.04),
    "packed windows": (gpu.copy_packed, ("int4", (3, 20, 51), WHOLE), *unfold(1, 5, 3), 1.05),
    "packed cat": (gpu.cat_packed, ("int4", (3, 20, 51), WHOLE), *cat(3), 1.52),
    "a byte from four parts": (gpu.cat_packed, ("uint2", (3, 20, 1), WHOLE), *cat(6), 2.67),
    "int8 heads": (gpu.dequantize, ("int8", (3, 30, 64), PER_TOKEN, torch.bfloat16), *fused(4, 0), 1),
    "int4 groups": (gpu.dequantize, ("int4", (3, 30, 64), (1, 1, 32), torch.float16, torch.int8), *fused(4, 0), 1),
    "uint2 channels": (
        gpu.dequantize,
        ("uint2", (3, 32, 64), (1, 16, 1), torch.float32, torch.float32),
        *fused(9, 0),
        1.06,
    ),
    "odd rows by counts": (gpu.dequantize, ("int4", (7, 9, 33), (2, 1, 5)), *fused(INDEX, 0), 1.15),
}
every_case = pytest.mark.parametrize(("kernel", "operand", "ours", "plain", "traffic"), CASES.values(), ids=list(CASES))


def values(result):
    return reference.dequantize(result) if isinstance(result, ops.QTensor) else result


@every_case
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_values_with_every_config(kernel, operand, ours, plain, traffic, device):
    q = random_qtensor(*operand, device=device)
    expected = plain(reference.dequantize(q))
    for config in kernel.candidates:
        with kernel.forced(config):
            assert_same_bits(values(ours(q)), expected)


@every_case
def test_each_byte_is_written_once_and_little_is_read_twice(kernel, operand, ours, plain, traffic, launches):
    q = random_qtensor(*operand)
    result = ours(q)
    written = result.data if isinstance(result, ops.QTensor) else result
    assert (audit.writes_by_byte(launches, written) == 1).all()
    read = [q.data] if isinstance(result, ops.QTensor) else [q.data, q.scale, q.zero_point]
    least = written.nbytes + sum(part.nbytes for part in read if part is not None)
    assert audit.bytes_moved(launches) <= traffic * least
    for launch in launches:  # Nothing is stored anywhere else, such as in an unpacked temporary.
        addresses = np.concatenate([part for parts in launch.stores.values() for part in parts]) - written.data_ptr()
        assert addresses.max() < written.nbytes


def test_a_small_source_is_spread_over_many_programs(launches):
    ops.quantized_repeat(random_qtensor("int8", (1024,), (-1,)), 400)
    (launch,) = launches
    assert launch.programs >= 50
    assert launch.bytes_by_program().max() == launch.bytes_by_program().min()


@pytest.mark.parametrize("dim", [0, 1])
def test_the_kernels_follow_no_index_that_is_out_of_range(dim, launches, monkeypatch):
    """As on a GPU, where the host does not look. The audit raises on a stray access."""
    monkeypatch.setattr(ops.quantized.checks, "index_values", lambda *args: None)
    q = random_qtensor("int4", (5, 33), (2, 4))
    result = ops.quantized_index_select(q, dim, torch.tensor([-1, 2**40, 33, 1]))
    assert_same_bits(reference.dequantize(result).select(dim, 3), reference.dequantize(q).select(dim, 1))


@every_case
def test_64_bit_offsets_give_the_same_values(kernel, operand, ours, plain, traffic, launches, monkeypatch):
    monkeypatch.setattr(gpu._tiling, "INT32_REACH", 0)
    monkeypatch.setattr(gpu._tiling, "tile", gpu._tiling.tile.__wrapped__)
    q = random_qtensor(*operand)
    assert_same_bits(values(ours(q)), plain(reference.dequantize(q)))
    assert all(launch.arguments["HUGE"] for launch in launches)
