import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from autotune import cli, code_store, kernel, notices, tuning, workloads

from .toys import Toy, ToyLine


@pytest.fixture(autouse=True)
def no_earlier_warnings(monkeypatch):
    monkeypatch.setattr(notices, "_given", {})


@pytest.fixture
def folder(isolated):
    """The cache, empty: without the compiled code that other tests share."""
    path = Path(os.environ["FANOUT_CACHE_DIR"])
    (path / code_store.FOLDER).unlink()
    return path


@pytest.fixture
def toy(monkeypatch):
    """A toy kernel under `FANOUT_TUNE=online`, alone in the registry.

    Its pauses move a clock that the tuner reads, so the tests take no time and a busy machine cannot upset them.
    """
    clock = SimpleNamespace(now=0.0)

    def sleep(seconds):
        clock.now += seconds

    def read():
        clock.now += 1e-3
        return clock.now

    monkeypatch.setattr("tests.autotune.toys.time", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(tuning, "time", SimpleNamespace(perf_counter=read, monotonic=time.monotonic))
    monkeypatch.setattr(kernel, "_KERNELS", {})
    monkeypatch.setitem(workloads.CLASSES, "toy", ToyLine)
    monkeypatch.setenv("FANOUT_TUNE", "online")
    return Toy()


@pytest.fixture
def command(toy, folder, tmp_path, monkeypatch, capsys):
    """Runs the command line in this process, with the toy for a library and `tmp_path` for its presets."""
    monkeypatch.setattr(cli, "_library", lambda: SimpleNamespace(PRESETS=tmp_path))

    def run(*args):
        device = ["--device", "cpu"] if args[0] in ("warm", "verify") and "--device" not in args else []
        try:
            code = cli.main([*map(str, args), *device])
        except SystemExit as stop:
            code = stop.code
        return SimpleNamespace(code=code, **capsys.readouterr()._asdict())

    return run
