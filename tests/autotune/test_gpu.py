"""What only a real GPU can show."""

import contextlib

import pytest
import torch

import ops
from autotune import store, tuning
from tests.support.process import python

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(autouse=True)
def default_mode(monkeypatch):
    monkeypatch.delenv("FANOUT_TUNE")


def summing(device="cuda"):
    """A call that is large enough to tune and makes no sync of its own, and its result."""
    data = torch.ones(2_000_000, 64, device=device)
    offsets = torch.arange(0, 2_000_001, 20, device=device)
    return lambda: ops.segment_reduce(data, "sum", offsets=offsets, unsafe=True), torch.full((100_000, 64), 20.0)


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_first_call_tunes_and_later_ones_neither_measure_nor_sync(folder, monkeypatch):
    call, expected = summing()
    state = torch.cuda.get_rng_state()
    assert torch.equal(call().cpu(), expected)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    (entry,) = map(store.read, store.files(folder))
    assert entry.key.device.startswith(torch.cuda.get_device_name())
    assert (entry.dropped, 1 < entry.time_us <= entry.default_time_us < 1e5) == ({}, True)
    monkeypatch.delattr(tuning, "tune")
    with no_sync():
        result = call()
    assert torch.equal(result.cpu(), expected)


def test_a_miss_under_cached_does_not_sync(folder, monkeypatch):
    call, expected = summing()
    monkeypatch.setenv("FANOUT_TUNE", "cached")
    with no_sync():
        result = call()
    assert torch.equal(result.cpu(), expected)
    assert store.files(folder) == []


def test_nothing_is_tuned_during_capture_but_a_later_call_is(folder, monkeypatch):
    call, expected = summing()
    with monkeypatch.context() as patch:
        patch.setenv("FANOUT_TUNE", "off")
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    graph.replay()
    assert torch.equal(result.cpu(), expected)
    assert store.files(folder) == []
    call()
    assert len(store.files(folder)) == 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(folder):
    call, expected = summing("cuda:1")
    assert torch.equal(call().cpu(), expected)
    assert (torch.cuda.current_device(), len(store.files(folder))) == (0, 1)


def test_after_precompile_warming_compiles_no_kernel(tmp_path):
    from triton.runtime import driver

    gpu = driver.active.get_current_target()
    workload = tmp_path / "calls.jsonl"
    cache = tmp_path / "triton"
    workload.write_text(
        '{"op": "segment_reduce_backward", "reduce": "sum", "dtype": "float32", "rows": 1e5, "segments": 6000, '
        '"features": 64}'
    )

    def binaries_after(*args, **environment):
        python("-m", "autotune", *args, workload, TRITON_CACHE_DIR=cache, **environment)
        return {path for path in cache.rglob("*") if path.suffix in (".cubin", ".hsaco")}

    precompiled = binaries_after("precompile", "--target", f"{gpu.backend}:{gpu.arch}", CUDA_VISIBLE_DEVICES="")
    assert precompiled
    assert binaries_after("warm") == binaries_after("verify") == precompiled
