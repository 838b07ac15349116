"""Inputs that other implementations get wrong, and how far scales grow."""

import enum
import math

import numpy as np
import pytest
import torch

import ops

from . import reference
from .reference import assert_same_bits, random_qtensor


def test_groups_of_four_in_six_repeated_twice(device):
    q = random_qtensor("int8", (3, 6), (1, 4), device=device)
    result = ops.quantized_repeat(q, 1, 2)
    assert result.block_shape == (1, 2)
    assert_same_bits(ops.dequantize(result), reference.dequantize(q).repeat(1, 2))


def test_a_cache_with_per_token_scales_interleaved_along_the_batch(device):
    q = random_qtensor("int8", (2, 3, 5, 64), (1, 1, 1, -1), device=device)
    result = ops.quantized_repeat_interleave(q, 3, 0)
    assert_same_bits(ops.dequantize(result), reference.dequantize(q).repeat_interleave(3, 0))


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2"])
def test_every_float8_code(format, device):
    codes = torch.arange(256, dtype=torch.uint8).view(reference.FLOAT8[format])
    q = ops.QTensor.from_codes(codes, torch.ones(1), format=format, block_shape=(-1,)).to(device)
    assert_same_bits(ops.dequantize(q), codes.float())


def test_a_tensor_without_dimensions(device):
    q = ops.quantize(torch.tensor(-254.0, device=device))
    assert (q.shape, ops.dequantize(q).item()) == ((), -254)
    assert ops.quantized_repeat(q, ()).shape == ()
    assert ops.quantized_repeat(q, 2, 1).codes().tolist() == [[-127], [-127]]
    assert ops.dequantize_repeat(q, 3).tolist() == [-254] * 3


def test_codes_and_scales_with_stride_zero(device):
    codes = torch.tensor([[3]], dtype=torch.int8, device=device).expand(4, 40)
    scale = torch.tensor([[1.0, 2.0]], device=device).expand(4, 2)
    q = ops.QTensor.from_codes(codes, scale, format="int8", block_shape=(1, 20))
    assert_same_bits(ops.dequantize_repeat(q, 2, 2), reference.dequantize(q).repeat(2, 2))
    assert_same_bits(reference.dequantize(ops.quantized_repeat(q, 2, 2)), reference.dequantize(q).repeat(2, 2))


@pytest.mark.parametrize("repeats", [torch.tensor(2), torch.tensor([2])])
def test_a_tensor_with_one_count_serves_all_slices(repeats):
    q = random_qtensor("int4", (3, 5), (1, 2))
    expected = reference.dequantize(q).repeat_interleave(2, 1)
    assert_same_bits(ops.dequantize(ops.quantized_repeat_interleave(q, repeats, 1)), expected)


@pytest.mark.parametrize("count", [np.int32(3), enum.IntEnum("Beams", {"three": 3}).three], ids=["numpy", "enum"])
def test_any_type_of_integer_is_a_count(count):
    q = random_qtensor("int8", (3, 5), (1, 2))
    assert_same_bits(reference.dequantize(ops.quantized_repeat(q, count, count)), reference.dequantize(q).repeat(3, 3))


def test_an_index_without_dimensions_selects_one_slice():
    q = random_qtensor("int4", (3, 5), (1, 2))
    assert_same_bits(ops.dequantize(ops.quantized_index_select(q, 0, torch.tensor(2))), reference.dequantize(q)[2:])


INDEX = torch.tensor([1, 0, 1])


@pytest.mark.parametrize(
    ("block_shape", "op", "new_blocks", "scales"),
    [
        ((-1, -1), lambda q: ops.quantized_repeat(q, 2, 3, 4), (-1, -1, -1), (1, 1, 1)),
        ((4, 16), lambda q: ops.quantized_repeat(q, 3, 5), (-1, -1), (1, 1)),
        ((1, -1), lambda q: ops.quantized_repeat(q, 1, 5), (1, -1), (4, 1)),
        ((1, 4), lambda q: ops.quantized_repeat(q, 1, 2), (1, 4), (4, 6)),
        ((3, 8), lambda q: ops.quantized_repeat(q, 1, 2), (3, 4), (2, 6)),
        ((1, 4), lambda q: ops.quantized_repeat_interleave(q, 5, 0), (1, 4), (20, 3)),
        ((2, 4), lambda q: ops.quantized_repeat_interleave(q, 5, 0), (10, 4), (2, 3)),
        ((1, 4), lambda q: ops.quantized_repeat(q, 2, 1, 1), (1, 1, 4), (2, 4, 3)),
        ((2, 4), lambda q: ops.quantized_repeat(q, 2, 1, 1), (-1, 2, 4), (1, 2, 3)),
        ((4, 4), lambda q: ops.quantized_index_select(q, 0, INDEX), (-1, 4), (1, 3)),
        ((2, 4), lambda q: ops.quantized_index_select(q, 0, INDEX), (1, 4), (3, 3)),
        ((-1, -1), lambda q: ops.quantized_cat([q, q], 0), (-1, -1), (1, 1)),
        ((-1, -1), lambda q: ops.quantized_cat([q, random_qtensor("int4", (3, 12), (-1, -1))], 0), (4, -1), (2, 1)),
        ((1, 4), lambda q: ops.quantized_cat([q, random_qtensor("int4", (4, 1), (1, 4))], 1), (1, 4), (4, 4)),
        ((1, -1), lambda q: ops.quantized_unfold(q, 1, 5, 1), (1, -1, -1), (4, 1, 1)),
        ((1, 4), lambda q: ops.quantized_unfold(q, 1, 2, 2), (1, 2, -1), (4, 3, 1)),
        ((1, 4), lambda q: ops.quantized_unfold(q, 1, 8, 4), (1, 1, 4), (4, 2, 2)),
    ],
)
def test_scales_grow_only_as_far_as_the_values_need(block_shape, op, new_blocks, scales):
    result = op(random_qtensor("int4", (4, 12), block_shape))
    assert (result.block_shape, result.scale.shape) == (new_blocks, scales)


@pytest.mark.parametrize(("dim", "size", "step", "is_view"), [(0, 3, 1, True), (1, 8, 4, True), (1, 5, 2, False)])
def test_windows_are_a_view_unless_they_need_smaller_blocks(dim, size, step, is_view):
    q = random_qtensor("int8", (4, 12), (1, 4))
    windows = ops.quantized_unfold(q, dim, size, step)
    assert (windows.data.data_ptr() == q.data.data_ptr()) == is_view
    assert (windows.scale.data_ptr() == q.scale.data_ptr()) == is_view
    assert windows.data.untyped_storage().nbytes() == q.data.nbytes


def test_empty_quantized_keeps_the_quantizer():
    q = random_qtensor("int4", (4, 12), (1, -1), zero_point_dtype=torch.int8)
    empty = ops.empty_quantized([4, 7], q)
    assert (empty.format, empty.shape, empty.data.shape, empty.block_shape) == ("int4", (4, 7), (4, 4), (1, -1))
    assert_same_bits(empty.scale, q.scale)
    assert torch.equal(empty.zero_point, q.zero_point)
    assert ops.empty_quantized([4, 2, 3], q).block_shape == (1, -1, -1)
    assert ops.empty_quantized([4], q).scale.shape == (4,)
    for size in ([5, 3], []):
        with pytest.raises(RuntimeError, match="empty_quantized: "):
            ops.empty_quantized(size, q)


@pytest.mark.parametrize("format", ["int8", "uint2"])
@pytest.mark.parametrize("block", [1, 2, 4, 6, 32])
def test_the_blocks_of_a_copy_do_not_depend_on_the_calls_before(format, block):
    """Whether a size is one block decides them, and an empty one is not."""
    for size in (*range(10), 0, 32, 33):
        q = random_qtensor(format, (3, size), (1, block))
        values = reference.dequantize(q)
        is_one_block = block > 1 and 0 < size <= block
        repeated = ops.quantized_repeat(q, 1, 2)
        assert repeated.block_shape == (1, -1 if is_one_block else math.gcd(block, size))
        assert_same_bits(reference.dequantize(repeated), values.repeat(1, 2))
        interleaved = ops.quantized_repeat_interleave(q, 2, 1)
        assert interleaved.block_shape == (1, -1 if is_one_block else 2 * block if block > 1 else 1)
        assert_same_bits(reference.dequantize(interleaved), values.repeat_interleave(2, 1))
        assert_same_bits(
            reference.dequantize(ops.quantized_repeat(q[:, : size // 2], 4, 1)), values[:, : size // 2].repeat(4, 1)
        )
