"""The stand-in itself, and the faults of the launch path that only a driver shows."""

import ctypes
import functools
import gc
import os
import re
import subprocess
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

import ops
from autotune import gpus
from ops._core import backends, gpu
from tests.ops.test_contract import CALLS, gradients, inputs_of
from tests.support.compiled import outside_interpreter
from tests.support.driver import libcuda, stand_in
from tests.support.process import ROOT

DATA = torch.arange(80_000.0).view(10_000, 8) % 7
LENGTHS = torch.tensor([3000, 0, 7000])
SUMS = torch.segment_reduce(DATA, "sum", lengths=LENGTHS)


def summed(**options):
    return ops.segment_reduce(DATA, "sum", lengths=LENGTHS, **options)


@triton.jit
def fill(pointer, value):
    tl.store(pointer, value)


def test_the_library_asks_in_one_place_whether_a_tensor_is_on_a_gpu():
    """The others ask whether two tensors share a device, whether one has memory, and which GPU is the current one."""
    question = re.compile(r"\bis_cpu\b|\bis_cuda\b|torch\.cuda\b|type (==|!=|in) .?\"cuda\"")
    sources = [path for folder in ("ops", "autotune", "triton_kernels") for path in (ROOT / folder).rglob("*.py")]
    asking = {str(path.relative_to(ROOT)) for path in sources if question.search(path.read_text())}
    others = {"ops/_core/checks.py", "ops/_torch_private/dispatcher.py"}
    look_alikes = ("_core/symbols", "adapters/torch_scatter/evaluators", "adapters/pyg/deferred")  # These answer it.
    others |= {f"ops/{name}.py" for name in look_alikes}
    assert asking == {"autotune/gpus.py", "triton_kernels/launch.py", "triton_kernels/targets.py", *others}


@outside_interpreter
def test_it_counts_and_gives_values_and_leaves_no_trace():
    with stand_in(execute=True) as device:
        assert_close(summed(), SUMS)
        assert (device.launches, device.compilations, device.syncs) == (2, 2, 1)
        assert_close(summed(unsafe=True), SUMS)
        assert DATA.sum().item()  # The caller's own read.
    with stand_in() as other:
        assert not summed().any()
    assert (device.launches, device.compilations, device.syncs) == (4, 2, 1)
    assert (other.launches, other.compilations, other.executed) == (2, 2, [])
    assert gpus.on_host(DATA)
    assert not {"new_empty", "tolist", "cpu"} & set(vars(torch.Tensor))


@pytest.mark.parametrize(
    "read",
    ["x.sum().item()", "bool(x[0])", "x.tolist()", "x.cpu().tolist()", "x.numpy()", "torch.equal(x, x)", "x[x > 0]"],
)
@outside_interpreter
def test_each_way_to_read_memory_is_one_sync_and_breaks_a_capture(read):
    in_library = compile(read, str(ROOT / "ops/reader.py"), "eval")
    names = {"x": torch.ones(3), "torch": torch}
    with stand_in() as device:
        eval(in_library, names)
        with device.capturing(), pytest.raises(RuntimeError, match="stream is capturing"):
            eval(in_library, names)
    assert device.syncs == 1


@outside_interpreter
def test_it_refuses_an_unloaded_module():
    with stand_in():
        kernel = fill[(1,)](torch.zeros(1), 2.0)
        libcuda.library().cuModuleUnload(kernel.module)
        with pytest.raises(RuntimeError, match="invalid resource handle"):
            fill[(1,)](torch.zeros(1), 2.0)


@triton.jit
def pipelined(pointer, steps):
    """Each stage holds two tiles of 8 KiB."""
    tile = pointer + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        total = tl.dot(tl.load(tile + step * 8192), tl.load(tile + step * 8192 + 4096), total)
    tl.store(tile, total)


@outside_interpreter
def test_it_has_the_shared_memory_of_its_target():
    tiles = torch.zeros(256, 256, dtype=torch.float16)
    with stand_in("cuda:80"):
        pipelined[(1,)](tiles, 8, num_stages=9)
    with stand_in("cuda:86"), pytest.raises(triton.OutOfResources, match="101376"):
        pipelined[(1,)](tiles, 8, num_stages=9)


@pytest.mark.slow
@pytest.mark.parametrize("name", [call.name for call in CALLS])
@outside_interpreter
def test_no_call_fails_on_unwritten_results(name):
    (call,) = [each for each in CALLS if each.name == name]
    inputs = inputs_of(call, requires_grad=True)
    with stand_in():
        assert len(gradients(call.function(*inputs), inputs)) == sum(each.requires_grad for each in inputs)


@outside_interpreter
def test_first_calls_in_two_threads():
    compile_kernel = triton.compiler.compile

    def slowly(*args, **options):
        time.sleep(0.1)  # Both threads would have missed Triton's cache by now, whatever is on the disk.
        return compile_kernel(*args, **options)

    together = threading.Barrier(2)

    def call(delay):
        together.wait()
        time.sleep(delay)
        return summed()

    with stand_in(execute=True), mock.patch.object(triton.compiler, "compile", slowly):
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(call, (0, 0.05)))
        gc.collect()
        assert_close([*results, summed()], [SUMS] * 3)


@triton.jit
def mixed(pointer, one, small, large, others, value, FLAG: tl.constexpr):
    tl.store(pointer + one + small + large + others[1], tl.load(others[0]) + value + FLAG)


@outside_interpreter
def test_the_driver_gets_what_tritons_own_launcher_gives_it():
    data = torch.zeros(8)
    args = (data, 1, 7, 2**40, (data[3:], 9), 0.5)
    widths = (64, 32, 64, 64, 32, 32, 64, 64)  # A 1 is compiled in. The last two point to scratch memory.

    def received(launch):
        parameters = libcuda.library().keep_parameters(len(widths))
        ctypes.memset(parameters, 0xFF, 8 * len(widths))
        launch(*args, FLAG=2)
        return [parameters[position] % 2**bits for position, bits in enumerate(widths)]

    with stand_in():
        ours = received(functools.partial(gpu.launch.Launcher(mixed), 1))
        assert ours == received(functools.partial(mixed[(1,)], enable_fp_fusion=True))
    assert ours[:5] == [data.data_ptr(), 7, 2**40, data[3:].data_ptr(), 9]


@outside_interpreter
def test_a_kept_kernel_outlives_tritons_cache():
    start = gpu.launch.Launcher(fill)
    cell = torch.zeros(1)
    with stand_in(execute=True):
        start(1, cell, 2.0)
        fill.device_caches.clear()
        gc.collect()
        start(1, cell, 3.0)
    assert cell == 3


@pytest.mark.parametrize("environment", [{"PATH": ""}, {"CC": "/no/such/cc"}], ids=["none on the path", "a wrong CC"])
@outside_interpreter
def test_without_a_c_compiler_the_portable_back_end_serves(environment):
    backends._warn_once.cache_clear()
    with stand_in() as device, mock.patch.dict(os.environ), warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        os.environ.pop("CC", None)
        os.environ.update(environment)
        assert_close(summed(), SUMS)
        assert ops.route(LENGTHS, 7001).order.tolist() == [1, 0, 2]
    assert ["needs a C compiler" in str(each.message) for each in given] == [True]
    assert device.launches == 0


@outside_interpreter
def test_a_compiler_that_cannot_build_the_launcher():
    """Triton builds it when its driver is first asked for, and lets the compiler's failure through."""
    failing = property(lambda _: subprocess.check_call(["false"]))
    backends._warn_once.cache_clear()
    with (
        stand_in() as device,
        mock.patch.object(type(triton.runtime.driver), "active", failing),
        pytest.warns(UserWarning, match="Python's headers.*false has failed"),
    ):
        assert_close(summed(), SUMS)
    assert device.launches == 0


@outside_interpreter
def test_in_a_cuda_graph_the_kernels_assert_bad_bounds_on_the_device():
    data = torch.ones(4, 2)
    with stand_in(execute=True) as device, device.capturing():
        with pytest.raises(RuntimeError, match="invalid segment lengths"):
            ops.segment_reduce(data, "sum", lengths=torch.tensor([1, 2]))
        with pytest.raises(RuntimeError, match="invalid segment indices"):
            ops.segment_reduce(data, "sum", indices=torch.tensor([1, 1, 0, 0]), num_segments=2)
