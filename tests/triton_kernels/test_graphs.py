"""The kernels on graphs compile without spills and with 128-bit loads, and their programs are balanced."""

from unittest import mock

import pytest
import torch

import ops
from tests.support.audit import writes_by_byte
from tests.support.compiled import TARGETS, compile_for, run_in_executor
from tests.support.ptx import Fault

from .test_segments_memory import FEATURES, assert_sound


def on_edges(reduce, dtype):
    ids = torch.arange(4096)
    data = torch.zeros(256, 64, dtype=dtype, requires_grad=True)
    graph = (torch.arange(0, 4097, 16), ids, ids // 16) * 2
    weights = torch.ops.fanout.edge_dot(data, data, *graph, 0)
    torch.ops.fanout.gather_reduce.v3(data, weights, *graph, reduce, 0)[0].sum().backward()


@pytest.mark.parametrize(
    "target", [pytest.param(each, marks=[pytest.mark.slow] * (each != "cuda:90")) for each in TARGETS]
)
def test_the_kernels_on_edges_do_not_spill_and_load_128_bits(target):
    kernels = compile_for(target, on_edges, "max", torch.float32)
    assert {kernel.name for kernel in kernels} == {"_dot_tiles", "_reduce_tiles", "_fix_up_tiles"}
    for kernel in kernels:
        assert kernel.spilled_bytes == 0, kernel.name
        assert kernel.loads_128_bits or kernel.name == "_fix_up_tiles", kernel.name


def on_edge_features(dtype):
    ids = torch.arange(4096)
    data = torch.zeros(256, 4, 16, dtype=dtype, requires_grad=True)
    own = torch.zeros(4096, 4, 16, dtype=dtype, requires_grad=True)
    graph = (torch.arange(0, 4097, 16), ids, ids // 16) * 2
    for addend in (None, own):
        torch.ops.fanout.edge_score(data, data, data[0], addend, *graph, 0.2).sum().backward()
    for reduce, weights, *options in (("sum", own, None, None), ("sum", None, own, "relu"), ("max", own, own, "relu")):
        torch.ops.fanout.gather_reduce.v3(data, weights, *graph, reduce, 0, False, *options)[0].sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_the_kernels_on_edge_features_do_not_spill_and_load_128_bits(target, dtype):
    kernels = [kernel for kernel in compile_for(target, on_edge_features, dtype) if kernel.name != "_fix_up_tiles"]
    assert [(kernel.spilled_bytes, kernel.loads_128_bits) for kernel in kernels] == [(0, True)] * 16


def long_dots():
    ids = torch.arange(256)
    data = torch.zeros(256, 8192)
    torch.ops.fanout.edge_dot(data, data, *(torch.arange(257), ids, ids) * 2, 0)


def test_compensated_dot_products_do_not_spill():
    assert [kernel.spilled_bytes for kernel in compile_for("cuda:90", long_dots)] == [0]


def test_a_hub_with_half_of_all_edges_is_split_evenly(launches):
    source = torch.randperm(2000)  # The audit counts a program's repeats once.
    target = torch.randint(100, (2000,))
    with ops.use_backend("portable"):
        edges = ops.Edges(source, target.masked_fill(torch.rand(2000) < 0.5, 7), 2000, 100)
    data = torch.randn(2000, FEATURES)
    values = torch.randn(100, FEATURES)
    assert_sound(launches, ops.gather_reduce(data, edges, "sum"), data.nbytes + values.nbytes, 1.25)
    launches.clear()
    assert_sound(launches, ops.segment_expand(values, route=edges.by_target), data.nbytes + values.nbytes, 1.25)
    launches.clear()
    assert (writes_by_byte(launches, ops.edge_dot(data, values, edges)) == 1).all()
    moved = launches[0].bytes_by_program()
    assert moved.max() <= 1.5 * moved.mean()
    launches.clear()
    own = torch.randn(2000, FEATURES, requires_grad=True)
    result = ops.gather_reduce(data, edges, "sum", addend=own, activation="relu")
    assert_sound(launches, result, data.nbytes + own.nbytes + values.nbytes, 1.25)
    launches.clear()
    (grad,) = torch.autograd.grad(result, own, values)
    assert_sound(launches, grad, data.nbytes + 2 * own.nbytes + values.nbytes, 1.25)
    launches.clear()
    assert (writes_by_byte(launches, ops.edge_score(data, values, values[0], edges)) == 1).all()


def sorts():
    ids = torch.arange(4096)
    ops.Edges(ids, ids, 4096, 4096)


@pytest.mark.parametrize(
    "target", [pytest.param(each, marks=[pytest.mark.slow] * (each != "cuda:90")) for each in TARGETS]
)
def test_the_kernels_of_a_sort_do_not_spill(target):
    spills = {kernel.name: kernel.spilled_bytes for kernel in compile_for(target, sorts)}
    assert spills == dict.fromkeys(["_write_keys", "_clamp_keys", "_invert_order", "_write_neighbours"], 0)


def sort_unchecked(device, source, target):
    """With the kernel's own check alone, as on a GPU."""
    with mock.patch("ops.graphs.backends.gpu.on_host", return_value=False):
        ops.Edges(torch.tensor([0, source], device=device), torch.tensor([0, target], device=device), 2, 3)


@pytest.mark.parametrize(("source", "target"), [(2, 0), (0, 3), (-2, 0), (-1, 3)])
def test_an_id_out_of_range_is_asserted(source, target):
    with pytest.raises(Fault, match="device assertion: Edges: an id is out of range"):
        run_in_executor(sort_unchecked, source, target)
