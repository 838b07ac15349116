"""Which config a call gets, and what makes it a hit or a miss."""

import importlib
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import autotune
from autotune import devices, settings, store
from autotune.entries import Entry
from tests.support.process import python

from .toys import FAST, MIDDLE, SLOW, Pause, Toy, bucket

DATA = torch.arange(100.0)


def test_online_chooses_and_launches_a_config_other_than_the_default(toy, folder):
    assert torch.equal(toy(DATA), 2 * DATA)
    assert toy.launched[-1] == FAST
    assert toy.launches_of(DATA) == [FAST]
    (entry,) = map(store.read, store.files(folder))
    assert (entry.config, entry.time_us, entry.default_time_us) == (FAST, 1000, 9000)


@pytest.mark.parametrize(
    ("mode", "compiler", "tunes"),
    [
        (None, "llvmlite", False),
        ("", "triton", True),
        ("auto", "llvmlite", False),
        ("auto", "triton", True),
        ("ONLINE", "llvmlite", True),
        ("cached", "triton", False),
        ("off", "triton", False),
    ],
)
def test_what_a_miss_does(toy, folder, monkeypatch, mode, compiler, tunes):
    monkeypatch.delenv("FANOUT_TUNE") if mode is None else monkeypatch.setenv("FANOUT_TUNE", mode)
    launched = Toy(compiler=compiler).launches_of(DATA)
    assert launched[-1] == FAST if tunes else launched == [SLOW]
    assert len(list(folder.iterdir())) == tunes


@pytest.mark.parametrize(("mode", "config"), [("auto", FAST), ("online", FAST), ("cached", FAST), ("off", SLOW)])
def test_what_a_stored_config_does(toy, monkeypatch, mode, config):
    toy(DATA)
    monkeypatch.setenv("FANOUT_TUNE", mode)
    assert toy.launches_of(DATA) == Toy().launches_of(DATA) == [config]


def test_an_unknown_mode_lists_the_known_ones(toy, monkeypatch):
    monkeypatch.setenv("FANOUT_TUNE", "yes")
    with pytest.raises(RuntimeError, match=r"FANOUT_TUNE.*'yes'.*auto, online, cached, off"):
        toy(DATA)


@pytest.mark.parametrize("mode", ["auto", "online", "cached"])
def test_the_second_call_of_a_kind_needs_no_file(toy, monkeypatch, mode):
    monkeypatch.setenv("FANOUT_TUNE", mode)
    first = toy.config(DATA)
    monkeypatch.delattr(store, "read")
    assert toy.launches_of(DATA[:70]) == [first]


def test_under_auto_a_gpu_tunes_a_large_call_that_has_nothing_to_borrow(toy, folder, monkeypatch):
    monkeypatch.setenv("FANOUT_TUNE", "auto")
    toy = Toy(compiler="triton")
    assert (toy.launches_of(DATA[:16]), store.files(folder)) == ([SLOW], [])
    assert toy.config(DATA[:17]) == FAST
    assert [toy.launches_of(torch.ones(size)) for size in (1, 8, 16, 128)] == [[SLOW], [FAST], [FAST], [FAST]]
    assert len(store.files(folder)) == 1
    toy(DATA.double())
    toy(torch.ones(129))
    assert len(store.files(folder)) == 3


def test_a_default_may_depend_on_the_call(toy, folder, monkeypatch):
    toy = Toy(default=lambda values: Pause(**(MIDDLE if values["rows"] > 64 else SLOW)))
    for mode in ("off", "cached", "auto"):
        monkeypatch.setenv("FANOUT_TUNE", mode)
        assert (toy.launches_of(DATA[:64]), toy.launches_of(DATA)) == ([SLOW], [MIDDLE])
    monkeypatch.setenv("FANOUT_TUNE", "online")
    assert toy.launches_of(DATA)[0] == MIDDLE
    (entry,) = map(store.read, store.files(folder))
    assert (entry.config, entry.default_time_us) == (FAST, 5000)


@pytest.mark.parametrize("mode", ["auto", "cached"])
def test_other_sizes_borrow_the_nearest_stored_config_on_a_gpu_alone(toy, folder, monkeypatch, mode):
    for compiler in ("triton", "llvmlite"):
        for rows, config in ((32, MIDDLE), (4096, FAST)):
            store.write(folder, Entry(Toy(compiler=compiler).key(bucket(torch.ones(rows))), config, 1, 2), keep=bool)
    monkeypatch.setenv("FANOUT_TUNE", mode)
    sizes = (4, 5, 128, 1000, 16_384)
    assert [Toy(compiler="triton").config(torch.ones(size)) for size in sizes] == [SLOW, MIDDLE, MIDDLE, FAST, FAST]
    monkeypatch.setenv("FANOUT_TUNE", "cached")
    assert [Toy(compiler="triton").config(torch.ones(size)) for size in (129, 512, 16_385)] == [SLOW] * 3
    assert Toy().config(torch.ones(100)) == Toy(compiler="triton").config(DATA[:9].double()) == SLOW
    monkeypatch.setenv("FANOUT_TUNE", "online")
    assert (Toy(compiler="triton").config(torch.ones(100)), len(store.files(folder))) == (FAST, 5)


def test_a_change_of_mode_or_folder_takes_effect(toy, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("FANOUT_TUNE", "cached")
    assert toy.config(DATA) == SLOW
    monkeypatch.setenv("FANOUT_TUNE", "online")
    assert toy.config(DATA) == FAST
    monkeypatch.setenv("FANOUT_TUNE", "cached")
    assert toy.launches_of(DATA) == [FAST]
    monkeypatch.setenv("FANOUT_CACHE_DIR", str(tmp_path))
    assert toy.launches_of(DATA) == [SLOW]
    monkeypatch.setenv("FANOUT_TUNE", "online")
    toy(DATA)
    assert len(store.files(tmp_path)) == len(store.files(folder)) == 1


def test_the_default_folder(monkeypatch):
    monkeypatch.setenv("FANOUT_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "/var/cache")
    assert settings.cache_dir() == Path("/var/cache/fanout-ops")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert settings.cache_dir() == Path.home() / ".cache/fanout-ops"
    monkeypatch.setenv("FANOUT_CACHE_DIR", "~/tuned")
    assert settings.cache_dir() == Path.home() / "tuned"


@pytest.mark.parametrize("change", ["source", "candidates", "name", "device", "threads", "compiler", "dtype", "size"])
def test_a_changed_kernel_device_or_call_misses(toy, tmp_path, monkeypatch, change):
    source = tmp_path / "source.py"
    source.write_bytes(b"BLOCK = 1\n")
    options = {"source": tmp_path}
    data = DATA
    Toy(**options)(data)
    monkeypatch.setenv("FANOUT_TUNE", "cached")
    source.write_bytes(b"BLOCK = 1\r\n")
    assert Toy(**options).config(data) == FAST
    match change:
        case "source":
            source.write_bytes(b"BLOCK = 2\n")
        case "candidates":
            options["candidates"] = (SLOW, FAST)
        case "name":
            options["name"] = "other"
        case "device":
            monkeypatch.setattr(devices, "processor", lambda: "another processor")
        case "threads":
            monkeypatch.setattr(torch, "get_num_threads", lambda: 1000)
        case "compiler":
            monkeypatch.setattr(importlib.import_module("llvmlite"), "__version__", "99")
        case "dtype":
            data = DATA.double()
        case "size":
            data = DATA[:64]
    assert Toy(**options).config(data) == SLOW


def test_a_change_of_thread_count_takes_effect(toy, folder, monkeypatch):
    toy(DATA)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1000)
    toy(DATA)
    assert len(store.files(folder)) == 2


def test_size_buckets():
    assert [autotune.size_bucket(size) for size in (0, 1, 2, 3, 4, 5, 1024, 1025)] == [0, 1, 2, 4, 4, 8, 1024, 2048]


def test_the_interpreter_has_a_device_name_of_its_own(toy, folder):
    Toy(compiler="triton")(DATA)
    assert json.loads(store.files(folder)[0].read_text())["device"] == "Triton interpreter"


def test_the_interpreter_is_not_taken_for_the_gpu_that_holds_its_tensors(toy, monkeypatch):
    monkeypatch.setattr(devices, "name", str)
    on_gpu = bucket(DATA)._replace(device=torch.device("cuda", 1))
    assert Toy(compiler="triton").key(on_gpu).device == "cuda:1"
    assert Toy(compiler="triton", interpreted=True).key(on_gpu).device == "Triton interpreter"


def test_deterministic_algorithms_get_the_default(toy):
    toy(DATA)
    torch.use_deterministic_algorithms(True)
    try:
        assert toy.launches_of(DATA) == toy.launches_of(DATA[:3]) == [SLOW]
    finally:
        torch.use_deterministic_algorithms(False)
    assert toy.launches_of(DATA) == [FAST]


def test_nothing_is_tuned_while_tracing_but_a_later_call_is(toy, folder):
    library = torch.library.Library("autotune_test", "FRAGMENT")
    library.define("toy(Tensor data) -> Tensor")
    library.impl("toy", toy, "CompositeExplicitAutograd")
    make_fx(lambda data: torch.ops.autotune_test.toy(data))(DATA)
    assert (toy.launched, store.files(folder)) == ([SLOW], [])
    torch.ops.autotune_test.toy(DATA)
    assert toy.launched[-1] == FAST


def test_a_forced_config_beats_all_else(toy, folder):
    with toy.forced(MIDDLE):
        assert toy.launches_of(DATA) == [MIDDLE]
    assert store.files(folder) == []
    assert toy.config(DATA) == FAST
    assert autotune.kernels() == {"toy.llvmlite": toy}


def test_threads_that_miss_together_tune_once(toy, tmp_path, monkeypatch):
    toy.config(DATA)
    alone = len(toy.launched)
    monkeypatch.setenv("FANOUT_CACHE_DIR", str(tmp_path))
    together = Toy()
    barrier = threading.Barrier(8)

    def call(_):
        barrier.wait()
        return together(DATA)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(8)))
    assert together.launched[-8:] == [FAST] * 8
    assert len(together.launched) == alone + 7


FORK_WHILE_TUNING = """
import os, signal, threading, torch
from tests.autotune.toys import Toy, bucket

torch.set_num_threads(2)
large = torch.ones(1 << 20) + 1  # Starts OpenMP's threads.
inside, go_on = threading.Event(), threading.Event()
stuck = Toy("stuck", compute=lambda data, pause: (inside.set(), go_on.wait(), data)[-1])
thread = threading.Thread(target=stuck, args=[torch.ones(1)])
thread.start()
inside.wait()
if (child := os.fork()) == 0:
    signal.alarm(60)
    toy = Toy(compute=lambda data, pause: torch.from_numpy(data.numpy() + 1e-6 * pause))
    toy(large)
    print(toy.key(bucket(large)).device, torch.get_num_threads(), flush=True)
    os._exit(0)
go_on.set()
assert os.waitpid(child, 0)[1] == 0
"""


def test_a_forked_child_tunes_for_one_thread_even_if_its_parent_was_tuning(folder):
    assert python("-c", FORK_WHILE_TUNING, FANOUT_TUNE="online").stdout.endswith(", 1 thread 2\n")
    assert len(store.files(folder)) == 2


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError])
@pytest.mark.parametrize("step", ["autotune.store.read", "autotune.agreement.difference", "a candidate"])
def test_what_a_signal_handler_raises_is_not_taken_for_a_fault(toy, folder, monkeypatch, step, error):
    def handler(*_):
        raise error("time is up")

    def interrupt(*_):
        signal.raise_signal(signal.SIGUSR1)

    if step == "a candidate":
        toy = Toy(compute=lambda data, pause: data + data if pause else interrupt())
    else:
        monkeypatch.setattr(step, interrupt)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(error, match="time is up"):
            toy(DATA)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert store.files(folder) == []
