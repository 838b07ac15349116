"""`quantize_into` writes what `quantize` gives, and nothing else."""

import dataclasses
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

import ops
from tests.support.allocations import largest_allocation

from . import reference
from .reference import assert_same_bits

PER_TOKEN = {"format": "int8", "block_shape": (1, 1, -1)}
# The scheme, the shape, and the dimension, start and length of the write.
WRITES = {
    "a token": (PER_TOKEN, (2, 9, 64), 1, 4, 1),
    "groups": ({"format": "int4", "block_shape": (1, 1, 32), "symmetric": False}, (2, 9, 75), 1, 6, 3),
    "centred": ({"format": "uint2", "block_shape": (1, 1, 8), "scale_dtype": torch.float16}, (4, 3, 21), 0, 1, 2),
    "float8": ({"format": "float8_e4m3fn", "block_shape": (1, 1, 1, -1)}, (2, 3, 9, 16), -2, -3, 2),
    "blocks of tokens": ({"format": "uint8", "block_shape": (1, 4, 1), "symmetric": False}, (2, 10, 5), 1, 4, 6),
    "within bytes": ({"format": "int4", "block_shape": (1, 3)}, (2, 13), 1, 3, 6),
    "one block": ({"format": "int32", "block_shape": (-1, -1)}, (2, 3), 0, 0, 2),
    "nothing": (PER_TOKEN, (2, 9, 64), 1, 9, 0),
}


def check_write(name, device, as_tensor, dtype=torch.float32):
    scheme, shape, dim, start, length = WRITES[name]
    old = torch.randn(shape).to(dtype)
    new = torch.randn(shape).to(dtype)
    with ops.use_backend("portable"):
        q = ops.quantize(old, **scheme).to(device)
        x = new.narrow(dim, start, length)
        old.narrow(dim, start, length).copy_(x)
        expected = ops.quantize(old, **scheme)
    ops.quantize_into(q, x.to(device), dim, torch.tensor(start, device=device) if as_tensor else start)
    assert_same(q, expected)


def assert_same(q, expected):
    assert_same_bits(reference.codes_of(q).double(), reference.codes_of(expected).double())
    for part, right in zip(tree_leaves(q)[1:], tree_leaves(expected)[1:], strict=True):
        assert_same_bits(part, right)


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_equals_quantizing_the_edited_floats(name, as_tensor, device):
    check_write(name, device, as_tensor)


@pytest.mark.parametrize("name", ["a token", "groups", "centred", "float8"])
def test_zeros_have_the_scheme_of_quantize_and_keep_it_through_files_and_copies(name):
    scheme, shape, *_ = WRITES[name]
    file = io.BytesIO()
    zeros = ops.QTensor.zeros(shape, **scheme)
    x = torch.randn(shape)
    assert not ops.dequantize(zeros).any()
    torch.save(zeros, file)
    file.seek(0)
    moved = ops.quantized_index_select(zeros, 0, torch.arange(shape[0]))
    for q in (torch.load(file), zeros.clone(), moved, ops.QBuffer(zeros).q):
        ops.quantize_into(q, x, 0, 0)
        assert_same(q, ops.quantize(x, **scheme))


def test_the_write_shows_in_views_and_not_in_clones(device):
    q = ops.QTensor.zeros((2, 9, 64), **PER_TOKEN, device=device)
    view = q[1:, 2:]
    clone = q.clone()
    x = torch.randn(1, 3, 64, device=device)
    ops.quantize_into(view, x, 1, 1)
    assert_same(q[1:, 3:6], ops.quantize(x, **PER_TOKEN))
    assert int(ops.dequantize(q).any(2).sum()) == 3
    assert not ops.dequantize(clone).any()


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(
    ("shape", "dim", "start", "message"),
    [
        ((2, 4, 6), 1, 8, "do not fit"),
        ((2, 12, 6), 1, 0, "do not fit"),
        ((2, 4, 6), 1, 11, "start is 11"),
        ((2, 4, 6), 1, 2, "cut a block"),
        ((2, 3, 6), 1, 4, "cut a block"),
        ((2, 10, 3), 2, 0, "cut a block"),
        ((1, 4, 6), 1, 0, "x has shape"),
        ((2, 4, 6), 3, 0, "dim is 3"),
    ],
)
def test_a_refused_write_changes_nothing(shape, dim, start, message, as_tensor):
    q = ops.quantize(torch.randn(2, 10, 6), "int4", block_shape=(1, 4, -1), symmetric=False)
    ops.quantize_into(q, torch.randn(2, 4, 6), 1, torch.tensor(0) if as_tensor else 0)
    before = q.clone()
    with pytest.raises((RuntimeError, IndexError), match=message):
        ops.quantize_into(q, torch.randn(shape), dim, torch.tensor(start) if as_tensor else start)
    assert_same(q, before)


def test_a_target_that_cannot_take_a_write_is_refused():
    q = ops.quantize(torch.randn(2, 1, 8), **PER_TOKEN)
    x = torch.randn(2, 1, 8)
    for target, message in (
        (dataclasses.replace(q, data=q.data[:1].expand(2, 1, 8)), "share one place"),
        (dataclasses.replace(q, scale=q.scale.clone().requires_grad_()), "a write has none"),
        (dataclasses.replace(q, format="uint8", data=q.data.view(torch.uint8)), "no zero points"),
    ):
        with pytest.raises(RuntimeError, match=message):
            ops.quantize_into(target, x, 1, 0)


def test_autograd_notices_a_write_to_what_it_has_saved():
    keys = ops.quantize(torch.randn(1, 1, 3, 8), block_shape=(1, 1, 1, -1))
    query = torch.ones(1, 1, 1, 8)
    result = ops.quantized_attention(query.requires_grad_(), keys, keys)
    ops.quantize_into(keys, query, 2, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("as_tensor", "scale_dtype"), [(False, torch.float32), (True, torch.float32), (True, torch.float8_e8m0fnu)], ids=str
)
def test_a_compiled_step_is_one_graph_and_does_not_copy_the_cache(as_tensor, scale_dtype):
    def step(cache, token, start):
        ops.quantize_into(cache, token, 2, start)
        return ops.quantized_attention(token.repeat(1, 4, 1, 1), cache, cache, lengths=(torch.ones(1) + start).long())

    ours = ops.QTensor.zeros((1, 2, 8192, 32), "int8", block_shape=(1, 1, 1, -1), scale_dtype=scale_dtype)
    eager = ours.clone()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    for start in torch.arange(5, 8) if as_tensor else range(5, 8):
        token = torch.randn(1, 2, 1, 32)
        torch.testing.assert_close(compiled(ours, token, start), step(eager, token, start))
    assert_same(ours, eager)
    assert counter.frame_count == 1
    assert 0 < largest_allocation(compiled, ours, token, start) < ours.scale.nbytes


def test_under_vmap_each_cache_gets_its_own_write():
    q = ops.QTensor.zeros((3, 5, 8), **PER_TOKEN)
    x = torch.randn(3, 1, 8)

    def write(data, scale, x, start):
        ops.quantize_into(ops.QTensor(data, scale, None, "int8", (1, -1)), x, 0, start)
        return start

    torch.vmap(write)(q.data, q.scale, x, torch.tensor([4, 0, 2]))
    assert_same_bits(ops.dequantize(q)[[0, 1, 2], [4, 0, 2]], ops.dequantize(ops.quantize(x, **PER_TOKEN))[:, 0])
    with pytest.raises(RuntimeError, match="all parts of q must be mapped"):
        torch.vmap(write, in_dims=(None, None, 0, None))(q.data[0], q.scale[0], x, torch.tensor(0))
