"""A copy is a value, and a write through a slice lands exactly there or is refused, whatever traces it."""

import copy
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_map

import ops
from tests.ops.test_contract import Module

from .reference import assert_same_bits, dequantize
from .test_stateful import through_a_file

pytestmark = [
    pytest.mark.usefixtures("without_kernels"),
    pytest.mark.filterwarnings("ignore:.*(quantized tensor creation functions|not writable)"),
]

COPIES = {
    "a repeat": lambda q: ops.quantized_repeat(q, 1, 2),
    "a repeat along a new dimension": lambda q: ops.quantized_repeat(q, 2, 1, 1),
    "an interleave": lambda q: ops.quantized_repeat_interleave(q, 2, 0),
    "an interleave by counts": lambda q: ops.quantized_repeat_interleave(q, torch.tensor([2]), 1),
    "a selection": lambda q: ops.quantized_index_select(q, 1, torch.tensor([3, 0])),
    "a concatenation": lambda q: ops.quantized_cat([q, q], 1),
    "empty codes": lambda q: ops.empty_quantized((4, 9), q),
    "the codes": lambda q: ops.QTensor.from_codes(
        q.codes(), q.scale, q.zero_point, format=q.format, block_shape=q.block_shape
    ),
}
READ_ONLY = {
    "windows": lambda q: ops.quantized_unfold(q, 1, 2, 2),
    "half of a block": lambda q: q[:1],
    "a row of a block": lambda q: q[2],
    "a part of the only block": lambda q: q[:, :4],
    "a copy from within a block": lambda q: q[1:],
    "a copy from within a byte": lambda q: q[:, 1:],
    "a column": lambda q: q[:, 0],
    "a view of such a copy": lambda q: q[1:][1:].to("cpu"),
}
ROUND_TRIPS = {
    "as it is": lambda value: value,
    "deepcopy": copy.deepcopy,
    "tree_map": lambda value: tree_map(lambda leaf: leaf, value),
    "a file": through_a_file,
}


def source(symmetric=True):
    return ops.quantize(torch.randn(4, 6), "uint4", block_shape=(2, -1), symmetric=symmetric)


def fill(q, value):
    ops.quantize_into(q, torch.full(q.shape, value), 0, 0)


def through_export(function, *args):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Module(function), args), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


BEAMS = {
    "a repeat": lambda q: ops.quantized_repeat(q, 3, 1, 1),
    "a repeat along a new dimension": lambda q: ops.quantized_repeat(q[0], 3, 1, 1),
    "an interleave": lambda q: ops.quantized_repeat_interleave(q, 3, 0),
    "an interleave of two": lambda q: ops.quantized_repeat_interleave(ops.quantized_cat([q, q], 0), 2, 0)[:3],
    "an interleave by counts": lambda q: ops.quantized_repeat_interleave(q, torch.tensor([3]), 0),
    "a selection": lambda q: ops.quantized_index_select(q, 0, torch.tensor([0, 0, 0])),
    "a concatenation": lambda q: ops.quantized_cat([q, q, q], 0),
}


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("name", BEAMS)
def test_a_nan_or_an_outlier_stays_in_its_own_beam(name, symmetric):
    scheme = {"format": "int4", "block_shape": (1, 1, -1), "symmetric": symmetric}
    beams = BEAMS[name](ops.QTensor.zeros((1, 4, 6), **scheme))
    token = torch.rand(3, 1, 6) * torch.tensor([1.0, 1e6, torch.nan]).view(3, 1, 1)
    ops.quantize_into(beams, token, 1, 2)
    assert_same_bits(dequantize(beams[:2, 2:3]), dequantize(ops.quantize(token[:2], **scheme)))


@pytest.mark.parametrize("name", ["a repeat", "a repeat along a new dimension", "a selection", "a concatenation"])
def test_beams_with_equal_scales_convert_to_one_scale_for_each_channel(name):
    beams = BEAMS[name](ops.quantize(torch.randn(1, 4, 6), block_shape=(1, 1, -1), symmetric=False))
    native = beams.to_torch()
    assert native.q_per_channel_axis() == 1
    assert_same_bits(native.dequantize(), dequantize(beams))
    ops.quantize_into(beams, torch.randn(3, 1, 6), 1, 2)
    with pytest.raises(RuntimeError, match=r"scales have shape \[3, 4, 1\]"):
        beams.to_torch()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_and_its_source_take_writes_apart(name, symmetric):
    for round_trip in ROUND_TRIPS.values():
        q = source(symmetric)
        q, result = round_trip((q, COPIES[name](q)))
        before = dequantize(q)
        fill(result, 100.0)
        assert_same_bits(dequantize(q), before)
        fill(q, -5.0)
        torch.testing.assert_close(dequantize(result), torch.full(result.shape, 100.0))


@pytest.mark.parametrize("name", READ_ONLY)
def test_no_copy_file_or_pytree_makes_a_slice_take_a_write(name):
    for round_trip in ROUND_TRIPS.values():
        q = source()
        q, piece = round_trip((q, READ_ONLY[name](q)))
        before = dequantize(q)
        with pytest.raises(RuntimeError, match=r"write to q\.clone"):
            fill(piece, 50.0)
        for own in (piece.clone(), ops.QBuffer(piece).q):
            fill(own, 50.0)
            torch.testing.assert_close(dequantize(own), torch.full(piece.shape, 50.0))
        assert_same_bits(dequantize(q), before)


@pytest.mark.parametrize("start", [0, torch.tensor(0)], ids=["int", "tensor"])
@pytest.mark.parametrize(("format", "length"), [("int4", 3), ("uint2", 1), ("uint2", 2), ("uint2", 3)])
def test_a_write_through_a_view_that_ends_inside_a_byte(format, length, start):
    q = ops.quantize(torch.ones(2, 2 * length), format, block_shape=(2, length))
    ops.quantize_into(q[:, :length], torch.full((2, length), 7.0), 0, start)
    assert dequantize(q).tolist() == [[7] * length + [1] * length] * 2


def test_conversions_from_and_to_torch_share_nothing():
    q = ops.quantize(torch.ones(2, 2))
    native = q.to_torch()
    fill(q, -5.0)
    fill(ops.QTensor.from_torch(native), -5.0)
    assert native.dequantize().tolist() == [[1, 1]] * 2


def test_from_codes_follows_a_scale_that_is_learned():
    scale = torch.ones(1, requires_grad=True)
    assert ops.QTensor.from_codes(torch.tensor([1, 2]), scale, format="int4", block_shape=(-1,)).scale is scale


def test_a_concatenation_is_symmetric_only_if_all_parts_are():
    assert ops.quantized_cat([source(), source()], 0).is_centred
    assert not ops.quantized_cat([source(), source(symmetric=False)], 0).is_centred


def test_vmap_and_switch_keep_the_refusal():
    def write(q):
        fill(q, 1.0)
        return q.scale

    with pytest.raises(RuntimeError, match="read-only"):
        torch.vmap(write)(tree_map(lambda leaf: leaf[None], source()[:1]))
    with pytest.raises(RuntimeError, match="read-only"):
        ops.switch(torch.tensor(0), [write, write], (source()[:1],))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("block", [16, -1])
def test_a_compiled_write_through_a_slice_of_any_length(block):
    def write(q, x):
        ops.quantize_into(q[..., : x.size(1)], x, 0, 0)

    compiled = torch.compile(write, backend="aot_eager", dynamic=True)
    q = ops.quantize(torch.ones(2, 32), block_shape=(1, block))
    whole = 32 if block == -1 else 16
    compiled(q, torch.full((2, whole), 127.0))
    with pytest.raises(RuntimeError, match="read-only"):
        compiled(q, torch.full((2, 5), 9.0))
    assert dequantize(q).tolist() == [[127] * whole + [1] * (32 - whole)] * 2


@pytest.mark.usefixtures("fresh_compiler")
def test_a_slice_that_is_only_read_ties_a_trace_to_no_length():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda q, length: q[:, :length], backend=counter, dynamic=True, fullgraph=True)
    q = ops.quantize(torch.randn(2, 64), block_shape=(1, 4))
    assert [compiled(q, length).read_only for length in (9, 12, 14, 16)] == [True, False, True, False]
    assert counter.frame_count == 1


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_copies_own_their_scales(compiler):
    def copy_and_write(q, x):
        copies = [ops.quantized_repeat(q, 1, 2), ops.quantized_repeat(q, 1, 3)]
        ops.quantize_into(q, x, 0, 0)
        return copies

    q = source()
    before = dequantize(q)
    first, second = torch.compile(copy_and_write, backend=compiler, fullgraph=True)(q, torch.full((4, 6), 7.0))
    assert_same_bits(dequantize(first), before.repeat(1, 2))
    fill(first, 100.0)
    assert_same_bits(dequantize(second), before.repeat(1, 3))
    assert (dequantize(q) == 7).all()


def test_an_exported_write_takes_only_what_it_was_traced_for():
    def write(q, x):
        ops.quantize_into(q, x, 0, 0)
        return ops.dequantize(q)

    def zeros(size, symmetric=True):
        return ops.QTensor.zeros((size,), "uint4", block_shape=(-1,), symmetric=symmetric)

    x = torch.tensor([1.0, 2, 3, 7])
    program = through_export(write, zeros(4), x)
    assert torch.equal(program(zeros(4), x), x)
    for other in (zeros(4, symmetric=False), zeros(8)[:4]):
        with pytest.raises(ValueError, match="tree spec"):
            program(other, x)
        assert not dequantize(other).any()


def test_an_exported_slice_of_any_length_is_read_only():
    q = ops.quantize(torch.randn(64), block_shape=(4,))
    free = torch.export.ShapesCollection()
    like = torch.ones(9)
    free[like] = {0: torch.export.Dim.DYNAMIC}
    module = Module(lambda q, like: q.narrow(0, 0, like.size(0)))
    program = torch.export.export(module, (q, like), dynamic_shapes=free).module()
    for length in (12, 13):
        piece = program(q, torch.ones(length))
        assert piece.read_only
        assert_same_bits(dequantize(piece), dequantize(q)[:length])
