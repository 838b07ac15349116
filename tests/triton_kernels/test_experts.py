"""The Triton kernels of experts: values at the extremes, memory accesses, and what the permutations compile to."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

import autotune
import ops
import ops._kernels
from ops._core import gpu
from tests.ops.experts import reference
from tests.ops.experts.test_switch_linear import layer, operands
from tests.support import audit
from tests.support.compiled import TARGETS, compile_for

on_triton = pytest.mark.parametrize(
    "backend", [pytest.param("triton", marks=[pytest.mark.gpu] * torch.cuda.is_available())], indirect=True
)
ROW_KERNELS = ("gather_rows", "combine_rows", "dot_rows")
LINEAR_KERNELS = ("switch_linear", "switch_linear_x_grad", "switch_linear_weight_grad", "switch_linear_bias_grad")


def kernel(name):
    return autotune.kernels()[f"{name}.triton"]


@contextlib.contextmanager
def forced(candidate, *names):
    with contextlib.ExitStack() as stack:
        for each in map(kernel, names):
            stack.enter_context(each.forced(each.candidates[candidate % len(each.candidates)]))
        yield


def skewed(rows, branches):
    """Most entries on one branch, one branch with none, and some with no branch."""
    index = torch.randint(-1, branches - 1, (rows, 2))
    index[:, 0] = 0
    return index


def rows_step(index, x, gates):
    result = ops.switch_rows(index, [torch.neg, torch.abs, torch.square], (x,), gates=gates)
    return reference.with_gradients(result, [x, gates], torch.ones_like(result))


def linear_step(index, *floats):
    result = layer(index, *floats)
    return reference.with_gradients(
        result, floats, torch.linspace(-1, 1, result.shape[-1]).to(result).expand_as(result)
    )


def assert_as_portable(step, index, *floats, tolerance):
    with ops.use_backend("portable"):
        expected = step(index.cpu(), *map(reference.wide, floats))
    for actual, wanted in zip(step(index, *floats), expected, strict=True):
        assert_close(reference.wide(actual), wanted, rtol=0, atol=tolerance * float(wanted.detach().abs().max()))


# Values


@on_triton
def test_route_with_several_blocks_for_each_program(device, monkeypatch):
    monkeypatch.setattr(gpu.routing.route, "_MOST_PROGRAMS", 2)
    index = torch.randint(-1, 1025, (1500,))
    assert_close(tuple(ops.route(index.to(device), 1024)), reference.route(index, 1024), check_device=False)


@on_triton
@pytest.mark.parametrize(("rows", "branches"), [(1100, 2), (8, 300)], ids=["runs cut into parts", "many branches"])
def test_linear_at_the_extremes(device, rows, branches):
    index, *floats = operands(rows=rows, branches=branches, widths=(3, 2), bias=branches == 2, device=device)
    index[0] = branches - 1
    floats[1].requires_grad_(branches == 2)
    assert_as_portable(linear_step, index, *floats, tolerance=1e-5)


# Memory


def assert_results_written_once(launches):
    for launch in launches:
        results = [name for name in ("out_ptr", "dots_ptr", "counts_ptr") if launch.arguments.get(name) is not None]
        for name in results or ("order_ptr", "inverse_ptr", "offsets_ptr"):
            assert (audit.writes_by_byte([launch], launch.arguments[name]) == 1).all(), (launch.name, name)


def test_route_moves_little_and_evenly(launches):
    index = skewed(2048, 8)
    with forced(1, "route"):
        ops.route(index, 8)
    assert_results_written_once(launches)
    assert audit.bytes_moved(launches) <= 1.05 * 4 * index.nbytes  # The index twice, and two results.
    assert all(moved.max() <= 1.1 * moved.mean() for moved in map(audit.Launch.bytes_by_program, launches))


def test_a_short_index_is_routed_in_one_launch(launches):
    ops.route(skewed(200, 8), 8)
    assert len(launches) == 1
    assert_results_written_once(launches)


def test_rows_move_once_for_each_entry(launches):
    x = torch.randn(256, 64, requires_grad=True)
    gates = torch.rand(256, 2, requires_grad=True)
    rows_step(skewed(256, 3), x, gates)
    assert_results_written_once(launches)
    assert sorted(launch.name for launch in launches[1:]) == sorted([*ROW_KERNELS, "gather_rows", "combine_rows"])
    for launch in launches[1:]:
        moved = launch.bytes_by_program()
        # A gather reads a row for each of its two entries. The others touch it once.
        assert moved.sum() <= 1.05 * (4 if launch.name == "gather_rows" else 3) * x.nbytes
        assert moved.max() <= 1.5 * moved.mean()


def test_linear_reads_a_weight_once_for_each_tile_of_rows(launches):
    _, x, weight, bias, gates = operands(rows=256, branches=4, widths=(64, 64), dtype=torch.float16)
    index = skewed(256, 4)
    linear_step(index, x, weight, bias, gates)
    assert_results_written_once(launches)
    forward = launches[1]
    tiles = (index[index >= 0].bincount() / forward.arguments["BLOCK_M"]).ceil().sum()
    assert audit.bytes_moved([forward]) <= 1.05 * (4 * x.nbytes + tiles * weight[0].nbytes)
    moved = forward.bytes_by_program()
    assert moved.max() <= 4 * moved.mean()


@pytest.mark.parametrize("step", [linear_step, rows_step])
def test_no_buffer_grows_with_rows_times_branches(launches, step):
    rows = 64
    branches = 40
    width = 8
    index, x, weight, _, gates = operands(rows=rows, branches=branches, widths=(width, width))
    step(index, x, *([weight, None] if step is linear_step else []), gates)
    tensors = [value for launch in launches for value in launch.arguments.values() if isinstance(value, torch.Tensor)]
    assert max(tensor.numel() for tensor in tensors if tensor.numel() != weight.numel()) <= rows * 2 * width


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_linear_replays_from_a_cuda_graph_with_a_new_index():
    index, *floats = operands(rows=300, widths=(64, 48), dtype=torch.bfloat16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        linear_step_on_device = lambda: reference.with_gradients(layer(index, *floats).sum(), floats, None)  # noqa: E731
        linear_step_on_device()
    with torch.cuda.graph(graph, stream=stream):
        results = linear_step_on_device()
    index.copy_(skewed(300, 3))
    graph.replay()
    assert_close(results, linear_step_on_device(), rtol=0, atol=0)


def test_linear_and_route_read_nothing_on_the_host(launches, monkeypatch):
    given = operands()
    for method in ("item", "tolist", "__int__", "__bool__", "__index__", "nonzero"):
        monkeypatch.setattr(torch.Tensor, method, lambda *_, method=method: pytest.fail(f"{method} syncs"))
    linear_step(*given)
    assert len(launches) == 8


# Compilation


def launch_rows_and_route(dtype):
    x = torch.zeros(64, 512, dtype=dtype)
    gates = torch.zeros(64, 2, dtype=dtype)
    order = torch.arange(128)
    by_position = torch.ops.fanout.gather_rows(x, gates, order, order.view(64, 2))
    torch.ops.fanout.combine_rows(by_position, gates, order, order.view(64, 2))
    torch.ops.fanout.dot_rows(x, by_position, order, order.view(64, 2))
    for branches in (8, 1024):
        ops.route(torch.zeros(16384, dtype=torch.int64), branches)


@pytest.mark.parametrize("target", TARGETS)
def test_rows_and_route_do_not_spill(target):
    kernels = compile_for(target, launch_rows_and_route, torch.bfloat16)
    assert {compiled.name: compiled.spilled_bytes for compiled in kernels if compiled.spilled_bytes} == {}
    assert [compiled.name for compiled in kernels] == [*ROW_KERNELS, "scatter_entries", "count_keys", "scatter_entries"]
    assert all(compiled.loads_128_bits for compiled in kernels[:3])
    assert all(compiled.stores_128_bits for compiled in kernels[:2])
