"""`QTensor` as a value: packing, pytrees, files and traces."""

import copy
import dataclasses
import io
import zipfile
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves, tree_map

import ops
from tests.ops.test_contract import Module

from . import reference
from .reference import FORMATS, assert_same_bits, random_codes, random_qtensor

SAVED = Path(__file__).parents[2] / "released/v1/qtensor.pt"


def assert_same(actual, expected):
    assert type(actual) is ops.QTensor
    assert (actual.format, actual.shape, actual.block_shape) == (expected.format, expected.shape, expected.block_shape)
    assert_same_bits(reference.dequantize(actual), reference.dequantize(expected))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("length", [0, 1, 6, 7, 8])
def test_codes_come_back(format, length):
    codes = random_codes(format, (3, length))
    q = ops.QTensor.from_codes(codes, torch.ones(1, 1), format=format, block_shape=[-1, -1])
    assert (q.shape, q.block_shape, q.codes().dtype) == (codes.shape, (-1, -1), codes.dtype)
    assert_same_bits(q.codes().double(), codes.double())
    assert_same_bits(reference.codes_of(q).double(), codes.double())


def test_low_bits_come_first_and_each_row_starts_on_a_byte():
    def data(codes, format):
        return ops.QTensor.from_codes(torch.tensor(codes), torch.ones(1, 1), format=format, block_shape=(-1, -1)).data

    assert data([[1, -2, 3], [-8, 7, -1]], "int4").tolist() == [[0xE1, 0x03], [0x78, 0x0F]]
    assert data([[1, 2, 3, 0, 2]], "uint2").tolist() == [[0b00111001, 0b10]]


def test_from_packed_copies_nothing_and_the_result_is_frozen():
    data = torch.zeros(2, 4, dtype=torch.uint8)[:, ::2]
    scale = torch.ones(2, 1)
    q = ops.QTensor.from_packed(data, scale, format="int4", block_shape=(1, -1), shape=(2, 3))
    assert q.data is data
    assert q.scale is scale
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.scale = scale


@pytest.mark.parametrize("zero_point_dtype", [None, torch.int8])
def test_pytrees_copies_and_files(zero_point_dtype):
    q = random_qtensor("int4", (3, 5), (1, 2), zero_point_dtype=zero_point_dtype)
    assert len(tree_leaves(q)) == (3 if zero_point_dtype else 2)
    assert_same(tree_map(torch.clone, q), q)
    assert_same(copy.deepcopy(q), q)
    assert "int4" in repr(tree_map(lambda leaf: leaf.shape, q))
    file = io.BytesIO()
    torch.save({"cache": q}, file)
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["cache"], q)
    assert b"cops\nQTensor\n" in zipfile.ZipFile(file).read("archive/data.pkl")


def test_a_file_of_the_first_version_loads():
    saved = torch.load(SAVED, weights_only=True)
    assert ops.dequantize(saved["int4"]).tolist() == [[-4.5, 3.0, 2.0], [0.0, 0.25, -12.0]]
    assert ops.dequantize(saved["float8_e4m3fn"]).tolist() == [896.0, -0.5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2, expected 1"),
        ({"shape": (3, 9)}, "data has shape"),
        ({"block_shape": (1, 1)}, "scale"),
    ],
)
def test_a_file_that_is_newer_or_inconsistent_is_refused(change, message, monkeypatch):
    q = random_qtensor("int4", (3, 5), (1, 2))
    state = q.__getstate__() | change
    monkeypatch.setattr(ops.QTensor, "__getstate__", lambda self: state)
    file = io.BytesIO()
    torch.save(q, file)
    with pytest.raises(RuntimeError, match=f"loading a QTensor: .*{message}"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_vmap_over_stacked_qtensors():
    qs = [random_qtensor("int4", (3, 5), (1, 2)) for _ in range(2)]

    def function(q):
        return ops.quantized_cat([q, ops.quantized_repeat(q, 1, 2)], -1)

    result = torch.vmap(function)(tree_map(lambda *leaves: torch.stack(leaves), *qs))
    assert_same(tree_map(lambda leaf: leaf[1], result), function(qs[1]))


def decoding_step(cache, token, beams):
    cache = ops.quantized_cat([cache, ops.quantize(token, "int4", block_shape=(1, 1, 1, 4))], 2)
    cache = ops.quantized_index_select(cache, 0, beams)
    return cache, ops.dequantize_repeat_interleave(cache, 2, 1)


def step_inputs(batch, tokens, features=12):
    cache = random_qtensor("int4", (batch, 3, tokens, features), (1, 1, 1, 4))
    return cache, torch.randn(batch, 3, 1, features), torch.randint(batch, (batch,))


def test_a_growing_cache_goes_in_and_out_of_one_compiled_graph():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(decoding_step, backend=counter, fullgraph=True, dynamic=True)
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        for sizes in ((2, 5, 12), (4, 6, 16), (5, 33, 11)):
            inputs = step_inputs(*sizes)
            (cache, values) = compiled(*inputs)
            expected = decoding_step(*inputs)
            assert_same(cache, expected[0])
            assert_same_bits(values, expected[1])
    assert counter.frame_count == 1


def test_sizes_recompile_only_where_the_block_layout_changes():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda q, n: ops.quantized_repeat(q, n), backend=counter, fullgraph=True, dynamic=True)
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        for length, repeats, frames in ((25, 2, 1), (35, 3, 1), (29, 5, 1), (30, 2, 2), (42, 4, 2), (36, 2, 3)):
            q = random_qtensor("int8", (length,), (12,))
            assert_same(compiled(q, repeats), ops.quantized_repeat(q, repeats))
            assert counter.frame_count == frames


def test_counts_without_an_output_size_compile_as_one_graph():
    def function(q, counts):
        return ops.dequantize_repeat(ops.quantized_repeat_interleave(q, counts, 0), 1, 2)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    q = random_qtensor("int4", (3, 5), (2, 2))
    for counts in ([1, 0, 4], [0, 1, 0], [0, 0, 0]):
        assert_same_bits(compiled(q, torch.tensor(counts)), function(q, torch.tensor(counts)))


def test_quantize_repeat_dequantize_through_inductor():
    def function(x):
        return ops.dequantize(ops.quantized_repeat(ops.quantize(x * 2, "int8", block_shape=(1, 4)), 2, 2))

    torch.compiler.reset()
    x = torch.randn(3, 6)
    assert_same_bits(torch.compile(function, fullgraph=True)(x), function(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_save_and_a_load(strict):
    sizes = torch.export.ShapesCollection()
    inputs = step_inputs(2, 5)
    for part in (inputs[0].data, inputs[0].scale):
        sizes[part] = {2: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Module(decoding_step), inputs, dynamic_shapes=sizes, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    inputs = step_inputs(2, 9)
    cache, values = torch.export.load(io.BytesIO(file.getvalue())).module()(*inputs)
    assert_same(cache, decoding_step(*inputs)[0])
    assert_same_bits(values, decoding_step(*inputs)[1])


def test_an_exported_copy_keeps_its_blocks_where_a_dimension_shrinks_to_one():
    """An eager call would then keep one scale, but the program's result has the blocks that it was traced with."""

    def function(q, index):
        return ops.quantized_index_select(q, 0, index), ops.quantized_repeat(q, 2, 1)

    index = torch.zeros(3, dtype=torch.int64)
    sizes = torch.export.ShapesCollection()
    q = random_qtensor("int8", (5, 4), (1, -1))
    sizes[q.data] = {0: torch.export.Dim.DYNAMIC}
    sizes[q.scale] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Module(function), (q, index), dynamic_shapes=sizes).module()
    one = random_qtensor("int8", (1, 4), (1, -1))
    for result, rows in zip(program(one, index), (3, 2), strict=True):
        assert result.block_shape == (1, -1)
        assert_same_bits(reference.dequantize(result), reference.dequantize(one).expand(rows, 4))


def test_all_of_its_state_is_its_fields():
    q = ops.quantize(torch.ones(2, 5), "uint4", block_shape=(1, 4))[:, :3]
    assert list(vars(q)) == [field.name for field in dataclasses.fields(q)]
    for same in (dataclasses.replace(q), copy.copy(q), tree_map(torch.clone, q)):
        assert (same.padding, same.is_centred, same.read_only) == (1, True, True)


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_autocast_changes_nothing(scale_dtype):
    parts = [random_qtensor("int4", (3, 5), (1, 2), scale_dtype, scale_dtype) for _ in range(2)]
    with torch.autocast("cpu", torch.bfloat16):
        values = ops.dequantize(ops.quantized_cat(parts, 1), torch.float32)
    assert_same_bits(values, torch.cat([reference.dequantize(part, torch.float32) for part in parts], 1))


def test_through_a_compiled_switch():
    def function(index, q):
        branches = [lambda q: ops.dequantize(q), lambda q: ops.dequantize(ops.quantized_index_select(q, 0, order))]
        return ops.switch(index, branches, (q,))

    torch.compiler.reset()
    q = random_qtensor("int4", (3, 5), (1, 2))
    order = torch.tensor([2, 0, 1])
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(torch.tensor(0), q), reference.dequantize(q))
    assert_same_bits(compiled(torch.tensor(1), q), reference.dequantize(q)[order])


def test_compiled_repeat_of_padded_rows_takes_a_count_of_zero():
    q = ops.quantize(torch.randn(3, 2), "uint2")
    compiled = torch.compile(lambda q, n: ops.dequantize_repeat(q, 2, n), backend="aot_eager", dynamic=True)
    assert compiled(q, 0).shape == (6, 0)
