"""Checks of the quantized ops on a `QTensor` of DTensors."""

import itertools
from functools import partial

import pytest
import torch

import ops
from ops.attention.cache_attention import cache_attention
from ops.attention.cache_write import cache_write
from tests.ops.attention.caches import Cache
from tests.ops.quantized.reference import E8M0

from .compare import PLAIN, P, R, S, compare

# Each leaves dimensions 0 and 2 as they are.
COPIES = {
    "repeat": lambda q, index: ops.quantized_repeat(q, 1, 3, 1),
    "repeat with a new dimension": lambda q, index: ops.quantized_repeat(q, 2, 1, 2, 1),
    "interleave": lambda q, index: ops.quantized_repeat_interleave(q, 3, 1),
    "interleave by counts": lambda q, index: ops.quantized_repeat_interleave(q, index, 1),
    "select": lambda q, index: ops.quantized_index_select(q, 1, index),
    "cat": lambda q, index: ops.quantized_cat([q, q], 1),
    "dequantize": lambda q, index: ops.dequantize(q),
    "dequantize_repeat": lambda q, index: ops.dequantize_repeat(q, 2, 1, 3, 1),
    "dequantize_repeat_interleave": lambda q, index: ops.dequantize_repeat_interleave(q, 3, 1),
    "dequantize_repeat_interleave by counts": lambda q, index: ops.dequantize_repeat_interleave(q, index, 1),
}
UNFOLD = {"unfold": lambda q, index: ops.quantized_unfold(q, 1, 2, 1)}
INDEX = torch.tensor([2, 0, 1, 2, 4])


def _compare(mesh, name, shape, format, block_shape, codes, scales, index=PLAIN, copies=COPIES | UNFOLD, **options):
    q = ops.quantize(torch.randn(shape, dtype=torch.float64), format, block_shape=block_shape, symmetric=False)

    def function(data, scale, zero_point, index, name):
        given = ops.QTensor.from_packed(data, scale, zero_point, format=format, block_shape=block_shape, shape=shape)
        copy = copies[name](given, index)
        return copy if isinstance(copy, torch.Tensor) else (copy.data, ops.dequantize(copy))

    function.__qualname__ = f"{format} in blocks of {block_shape}"
    inputs = (q.data, q.scale, q.zero_point.double(), INDEX)
    compare(mesh, partial(function, name=name), inputs, (codes, scales, scales, index), **options)


def a_dimension_that_is_not_repeated_needs_no_collective(mesh):
    layouts = [
        ((3, 5, 7), "int8", (-1, -1, -1), S(0), R),
        ((3, 5, 7), "int4", (1, 2, 4), S(0), S(0)),
        ((1, 5, 7), "uint2", (-1, 1, -1), S(0), R),
        ((3, 5, 7), "int4", (1, 2, 4), S(2), S(2)),
        ((3, 5, 7), "int8", (1, 1, -1), S(2), R),
        ((3, 5, 1), "uint4", (1, 1, -1), S(2), R),
    ]
    for name, layout in itertools.product(COPIES, layouts):
        _compare(mesh, name, *layout, collectives=(0, 0))


def a_block_on_two_ranks_moves_no_codes(mesh):
    for name, layout in itertools.product(COPIES, [((3, 5, 12), "int4", (1, 1, 4)), ((3, 5, 9), "int8", (1, 1, 3))]):
        _compare(mesh, name, *layout, S(2), R, collectives=(0, 0))
        _compare(mesh, name, *layout, S(2), S(2))


def sharded_heads_interleave_in_place(mesh):
    for name in ("interleave", "dequantize_repeat_interleave"):
        _compare(mesh, name, (3, 4, 7), "int4", (1, 1, -1), S(1), S(1), gives=S(1), collectives=(0, 0))


def unfolding_needs_no_collective_along_another_dimension(mesh):
    for format in ("int8", "int4"):
        _compare(mesh, "unfold", (3, 5, 7), format, (1, 1, -1), S(0), S(0), gives=S(0), collectives=(0, 0))


def every_placement_gives_the_right_result(mesh):
    along_rows = {
        "repeat rows": lambda q, index: ops.quantized_repeat(q, 1, 1, 3),
        "interleave rows": lambda q, index: ops.quantized_repeat_interleave(q, 2, 2),
        "select in rows": lambda q, index: ops.quantized_index_select(q, 2, index),
        "cat rows": lambda q, index: ops.quantized_cat([q, q], 2),
        "dequantize_repeat_interleave rows": lambda q, index: ops.dequantize_repeat_interleave(q, 3, 2),
    }
    copies = COPIES | UNFOLD | along_rows
    placements = (R, S(0), S(1), S(2))
    layouts = [((3, 5, 7), "int4", (2, 1, 3)), ((3, 5, 6), "uint2", (-1, 2, 2)), ((2, 5, 8), "int8", (1, -1, 4))]

    def any_of(options):
        return options[torch.randint(len(options), ())]

    for name, codes in itertools.product(copies, placements):
        scales = any_of((*placements, P))
        index = any_of((PLAIN, R, S(0)))
        grads = any_of((*placements, P))
        _compare(mesh, name, *any_of(layouts), codes, scales, index, copies, grads=grads)


def quantize_and_codes(mesh):
    def there_and_back(x, format, block_shape):
        q = ops.quantize(x, format, block_shape=block_shape)
        again = ops.QTensor.from_codes(q.codes(), q.scale, q.zero_point, format=format, block_shape=block_shape)
        return again.data, q.scale, q.codes()

    for format, block_shape, dim in itertools.product(("int8", "uint2"), ((1, 4), (-1, 3), (2, -1)), (0, 1)):
        function = partial(there_and_back, format=format, block_shape=block_shape)
        for length in (7, 9):
            is_aligned = block_shape[dim] in (1, 2) or (block_shape[dim], length) == (4, 7)
            compare(mesh, function, (torch.randn(3, length),), (S(dim),), collectives=(0, 0) if is_aligned else None)


def attention_by_sequences_or_heads_needs_no_collective(mesh):
    def attend(query, data, scale, mask, lengths):
        cache = ops.QTensor.from_packed(data, scale, format="int4", block_shape=(1, 1, 1, 4), shape=(3, 2, 5, 7))
        return ops.quantized_attention(query, cache, cache, mask, causal=True, lengths=lengths)

    q = ops.quantize(torch.randn(3, 2, 5, 7, dtype=torch.float64), "int4", block_shape=(1, 1, 1, 4))
    query, mask = (torch.randn(3, 4, 2, size, dtype=torch.float64) for size in (7, 5))
    inputs = (query, q.data, q.scale, mask, torch.tensor([5, 1, 3]))
    for where in (S(0), S(1)):
        compare(mesh, attend, inputs, (where,) * 4 + (PLAIN,), gives=where, collectives=(0, 0))
    compare(mesh, attend, inputs, (S(3), S(2), R, R, S(0)))


def attention_sums_the_gradients_of_what_all_ranks_share(mesh):
    def attend(query, data, scale, mask, sinks):
        cache = ops.QTensor.from_packed(data, scale, format="int8", block_shape=(-1, -1, 1, -1), shape=data.shape)
        return ops.quantized_attention(query, cache, cache, mask, softcap=2.0, sinks=sinks)

    q = ops.quantize(torch.randn(4, 2, 5, 3, dtype=torch.float64), block_shape=(-1, -1, 1, -1))
    query = torch.randn(4, 4, 2, 3, dtype=torch.float64)
    for where in (S(0), S(1)):
        for mask_shape in ((2, 5), (4, 1, 5), (4, 1, 1, 5)):
            inputs = (query, q.data, q.scale, *(torch.randn(shape, dtype=torch.float64) for shape in (mask_shape, 4)))
            compare(mesh, attend, inputs, (where, where, R, R, R), gives=where)


def a_kv_cache_by_sequences_or_heads_needs_no_collective(mesh):
    def decode(keys, query, live, mask, sinks, *buffers):
        buffers = [part.detach() for part in buffers]
        cache_write(*buffers, keys.detach(), keys.detach(), live, None, 50, "int4", 6)
        options = (50, 50, 0, True, None, None, sinks.detach(), "int4", 6)
        return cache_attention(query.detach(), *buffers, mask, None, *options), *buffers

    keys, query = (torch.randn(3, heads, count, 6, dtype=torch.float64) for heads, count in ((2, 50), (4, 2)))
    live = torch.rand(3, 50) < 0.8
    inputs = (keys, query, live, live[:, None, None], torch.randn(4), *Cache(keys, keys, "int4", 50).buffers)
    compare(mesh, decode, inputs, (S(0),) * 4 + (R,) + (S(0),) * 5, gives=S(0), collectives=(0, 0))
    compare(mesh, decode, inputs, (S(1), S(1), R, R, S(0)) + (S(1),) * 5, gives=S(2), collectives=(0, 0))
    with pytest.raises(RuntimeError, match="expected all buffers alike"):
        compare(mesh, decode, inputs, (R,) * 9 + (S(0),))


def a_write_reaches_each_ranks_own_shard(mesh):
    def write(old, x, dim=1):
        cache = ops.quantize(old, "uint4", block_shape=(1, 1, 4), symmetric=False)
        ops.quantize_into(cache, x, dim, 2)
        return cache.data, cache.scale, cache.zero_point

    inputs = (torch.randn(3, 5, 8), torch.randn(3, 2, 8))
    for where in (R, S(0), S(2)):
        compare(mesh, write, inputs, (where, where), collectives=(0, 0))
    compare(mesh, write, inputs, (S(0), S(1)))
    with pytest.raises(RuntimeError, match="expected all parts of q alike"):
        compare(mesh, write, inputs, (S(1), R))


def a_write_leaves_the_copies_of_shards_alone(mesh):
    def write(old, x):
        q = ops.quantize(old, "int4", block_shape=(1, 1, 3))
        copies = ops.quantized_repeat_interleave(q, 2, 1), ops.quantized_unfold(q, 1, 2, 1)
        ops.quantize_into(q[..., :3], x, 1, 2)
        return tuple(map(ops.dequantize, (q, *copies)))

    compare(mesh, write, (torch.randn(3, 5, 6), torch.randn(3, 2, 3)), (S(0), S(0)), collectives=(0, 0))


def slices_of_shards(mesh):
    copies = {"view": lambda q, index: q[:, 2:], "copy": lambda q, index: q[:, 1:4]}
    copies["column"] = lambda q, index: q[..., 3]
    copies["cat of other blocks"] = lambda q, index: ops.quantized_cat([q, q[:, 1:]], 1)
    for name in copies:
        for scales in (S(0), R):
            _compare(mesh, name, (3, 5, 7), "int4", (1, 2, 4), S(0), scales, copies=copies, collectives=(0, 0))
    copies = {"cat": lambda q, index: ops.quantized_cat([q[:, 1:], q[:, :4]], 0)}
    _compare(mesh, "cat", (3, 5, 7), "int4", (1, 2, 4), S(1), R, copies=copies)


def float_codes_under_powers_of_two(mesh):
    for format in ("float4_e2m1fn", "float8_e4m3fn"):
        _compare_microscaled(mesh, format)


def _compare_microscaled(mesh, format):
    """The parts go in as bytes, since they hold no gradient."""
    layout = {"format": format, "block_shape": (1, 1, 4)}
    q = ops.quantize(torch.randn(4, 5, 16), **layout, scale_dtype=E8M0)
    others = {
        "slice": lambda q, index: q[:, 1:, 3:],
        "again": lambda q, index: ops.quantize(ops.dequantize(q), **layout, scale_dtype=E8M0),
        "experts": lambda q, index: ops.switch_linear(index % 4, ops.dequantize(q)[0], q),
    }
    for copy in (COPIES | UNFOLD | others).values():

        def function(data, scale, index, copy=copy):
            parts = (data.view(q.data.dtype), scale.view(E8M0))
            result = copy(ops.QTensor.from_packed(*parts, **layout, shape=q.shape), index)
            return result if isinstance(result, torch.Tensor) else ops.dequantize(result)

        for codes, scales in ((S(0), S(0)), (S(1), R), (S(2), S(2))):
            compare(mesh, function, (q.data.view(torch.uint8), q.scale.view(torch.uint8), INDEX), (codes, scales, R))


CHECKS = {
    f"quantized: {check.__name__}": check
    for check in (
        a_dimension_that_is_not_repeated_needs_no_collective,
        a_block_on_two_ranks_moves_no_codes,
        sharded_heads_interleave_in_place,
        unfolding_needs_no_collective_along_another_dimension,
        every_placement_gives_the_right_result,
        quantize_and_codes,
        attention_by_sequences_or_heads_needs_no_collective,
        attention_sums_the_gradients_of_what_all_ranks_share,
        a_kv_cache_by_sequences_or_heads_needs_no_collective,
        a_write_reaches_each_ranks_own_shard,
        a_write_leaves_the_copies_of_shards_alone,
        slices_of_shards,
        float_codes_under_powers_of_two,
    )
}
