"""The quantized kernels in the interpreter: each load and store."""

import numpy as np
import pytest
import torch

import ops
from tests.ops.attention.caches import Cache
from tests.ops.quantized import reference
from tests.ops.quantized.reference import assert_same_bits, random_qtensor
from tests.support import audit

from .quantized_cases import CASES

every_case = pytest.mark.parametrize(("operand", "ours", "plain", "traffic"), CASES.values(), ids=list(CASES))


@every_case
def test_each_byte_is_written_once_and_little_is_read_twice(operand, ours, plain, traffic, launches):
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


def test_a_small_source_is_divided_among_many_programs(launches):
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


def test_attention_reads_each_code_once_in_equal_parts_and_no_dead_token(launches):
    keys, values = (random_qtensor("int8", (1, 2, 2048, 64), (1, 1, 1, -1)) for _ in range(2))
    result = ops.quantized_attention(torch.randn(1, 8, 1, 64), keys, values, lengths=torch.tensor([1024]))
    assert (audit.writes_by_byte(launches, result) == 1).all()
    moved = launches[0].bytes_by_program()
    live = (keys.nbytes + values.nbytes) // 2
    assert len(moved) >= 16
    assert moved.max() == moved.min()
    assert live < audit.bytes_moved(launches) < 1.5 * live


def kv_cache(length, **options):
    tokens = torch.randn(1, 1, length, 64)
    with ops.use_backend("portable"):
        return Cache(tokens, tokens, "int4", 2048, **options).write(tokens, tokens)


def test_one_pass_reads_a_kv_caches_live_blocks_and_floats_once(launches):
    cache = kv_cache(512 + 20, on_device=True)
    result = cache.attend(torch.randn(1, 1, 1, 64))
    assert len(launches) == 2
    assert (audit.writes_by_byte(launches, result) == 1).all()
    for part, live in zip(cache.buffers, (16, 16, 16, 16, 20), strict=True):
        counts = audit.reads_by_byte(launches, part).reshape(part.size(2), -1)
        assert (counts[:live] == 1).all()
        assert not counts[live:].any()


@pytest.mark.parametrize(("length", "blocks"), [(46, 0), (47, 1)])
def test_one_launch_appends_a_token_and_encodes_the_block_that_it_completes(length, blocks, launches):
    cache = kv_cache(length)
    cache.write(*torch.randn(2, 1, 1, 1, 64))
    assert len(launches) == 1
    written = [slice(blocks)] * 4 + [slice(length, length + 1)]
    for part, where in zip(cache.buffers, written, strict=True):
        counts = audit.writes_by_byte(launches, part).reshape(part.size(2), -1)
        assert (counts[where] == 1).all()
        assert counts.sum() == counts[where].size


@pytest.mark.parametrize("length", [-1, 2048, 2**40])
def test_a_token_beyond_a_kv_caches_limit_stores_nothing(length, launches):
    cache = kv_cache(0, on_device=True)
    cache.length = length
    cache.write(*torch.randn(2, 1, 1, 1, 64))
    assert len(launches) == 1
    assert not any(part.any() for part in cache.buffers)


def test_a_write_is_one_launch_that_touches_only_its_own_tokens(launches):
    q = ops.QTensor.zeros((2, 9, 64), "int4", block_shape=(1, 1, 32), symmetric=False)
    x = torch.randn(2, 2, 64)
    ops.quantize_into(q, x, 1, 3)
    assert len(launches) == 1
    assert audit.bytes_moved(launches) == x.nbytes + q[:, 3:5].nbytes
    for part in (q.data, q.scale, q.zero_point):
        assert (audit.writes_by_byte(launches, part).reshape(2, 9, -1)[:, 3:5] == 1).all()


@pytest.mark.parametrize("start", [-10, 8, 2**40])
def test_a_write_that_does_not_fit_stores_nothing(start, launches):
    """On a GPU the host does not look, and the kernel's assertion reports it."""
    q = ops.QTensor.zeros((2, 9, 64), "int8", block_shape=(1, 1, -1))
    ops.quantize_into(q, torch.randn(2, 2, 64), 1, torch.tensor(start))
    assert not ops.dequantize(q).any()
