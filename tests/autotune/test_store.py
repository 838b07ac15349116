"""Whatever happens to the folder, the op runs and no other entry is lost."""

import dataclasses
import errno
import json
import os
import signal
import stat
import warnings
from pathlib import Path

import pytest
import torch

from autotune import store
from autotune.entries import Entry, Key
from tests.support.process import python

from .toys import FAST, MIDDLE, SLOW, Toy, bucket

SIZES = [torch.ones(rows) for rows in (1, 2, 4)]


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def configs_and_warnings(toy):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return [toy.config(data) for data in SIZES], [str(warning.message) for warning in caught]


@pytest.fixture
def paths(toy, folder):
    """The files of three tuned calls."""
    assert configs_and_warnings(toy) == ([FAST] * 3, [])
    return [folder / toy.key(bucket(data)).file_name for data in SIZES]


def test_format_1_stays_readable(tmp_path):
    fields = {
        "format": 1,
        "kernel": "toy",
        "source": "0123456789ab",
        "candidates": "ba9876543210",
        "device": "a device",
        "compiler": "numba 0.61.0",
        "bucket": {"dtype": "float32", "rows": 128},
        "config": {"pause": 0},
        "time_us": 10.5,
        "default_time_us": 21,
        "dropped": {},
    }
    path = tmp_path / "toy-c148a8051902b03786f3f728.json"
    path.write_text(json.dumps(fields))
    assert store.read(path).as_dict() == fields


def test_others_can_read_an_entry(paths, tmp_path):
    (tmp_path / "plain").touch()
    assert stat.S_IMODE(paths[0].stat().st_mode) == stat.S_IMODE((tmp_path / "plain").stat().st_mode)


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:60]),
    "empty": lambda path: path.write_bytes(b""),
    "garbage": lambda path: path.write_bytes(bytes(range(255, 0, -1))),
    "deeply nested": lambda path: path.write_text("[" * 100_000),
    "a list": lambda path: path.write_text("[1]"),
    "no format": lambda path: edit(path, format="1"),
    "code for a config": lambda path: edit(path, config="dict(pause=0)"),
    "no time": lambda path: edit(path, time_us=float("nan")),
    "another key": lambda path: edit(path, device="another device"),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_costs_its_own_entry_and_one_warning(paths, monkeypatch, damage):
    for path in paths[:2]:
        DAMAGE[damage](path)
    monkeypatch.setenv("FANOUT_TUNE", "cached")
    configs, messages = configs_and_warnings(Toy())
    assert configs == [SLOW, SLOW, FAST]
    assert [paths[0].name in message for message in messages] == [True]
    monkeypatch.setenv("FANOUT_TUNE", "online")
    assert configs_and_warnings(Toy()) == ([FAST] * 3, [])
    assert [store.read(path).config for path in paths] == [FAST] * 3


@pytest.mark.parametrize("config", [{"pause": 3}, {"pause": 0, "more": 1}, {"pause": "0"}, {}])
def test_a_config_that_is_not_a_candidate_is_a_miss(paths, monkeypatch, config):
    edit(paths[0], config=config)
    monkeypatch.setenv("FANOUT_TUNE", "cached")
    assert Toy().launches_of(SIZES[0]) == [SLOW]
    monkeypatch.setenv("FANOUT_TUNE", "online")
    assert Toy().config(SIZES[0]) == store.read(paths[0]).config == FAST


def test_a_launch_gets_the_kernels_own_config_and_never_the_stored_one(paths):
    edit(paths[0], config={"pause": 4.0})
    assert repr(Toy().config(SIZES[0])) == repr(MIDDLE)


def test_a_newer_format_is_a_miss_and_is_left_untouched(paths):
    paths[0].write_text('{"format": 2, "anything": 1}')
    configs, messages = configs_and_warnings(Toy())
    assert configs == [FAST] * 3
    assert ["format 2" in message for message in messages] == [True]
    assert paths[0].read_text() == '{"format": 2, "anything": 1}'


def raising(number):
    def fail(*args, **options):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("fault", ["read-only", "full", "not a folder"])
def test_an_unusable_folder_gives_one_warning_and_tunes_once(toy, folder, monkeypatch, fault):
    if fault == "read-only":  # Permissions would not stop root.
        monkeypatch.setattr(Path, "open", raising(errno.EROFS))
    elif fault == "full":
        monkeypatch.setattr(os, "fsync", raising(errno.ENOSPC))
    else:
        monkeypatch.setenv("FANOUT_CACHE_DIR", __file__)
    configs, messages = configs_and_warnings(toy)
    assert configs == [FAST] * 3
    assert ["cannot use the cache" in message for message in messages] == [True]
    assert toy.launches_of(SIZES[0]) == [FAST]
    assert list(folder.iterdir()) == []


def test_a_file_system_without_links(toy, folder, monkeypatch):
    monkeypatch.setattr(os, "link", raising(errno.EPERM))
    assert configs_and_warnings(toy) == ([FAST] * 3, [])
    assert sorted(folder.iterdir()) == store.files(folder)
    assert len(store.files(folder)) == 3


def test_a_process_adopts_the_config_that_another_stored_while_it_tuned(toy, folder):
    def compute(data, pause):
        store.write(folder, Entry(toy.key(bucket(data)), MIDDLE, 1.0, 2.0), keep=lambda present: True)

    assert Toy(compute=compute).config(SIZES[0]) == MIDDLE


def test_a_kernels_name_cannot_lead_out_of_the_folder(folder):
    entry = Entry(Key("../up", "", "", "", "", {}), {}, 1.0, 1.0)
    store.write(folder, entry, keep=bool)
    assert [dataclasses.asdict(store.read(path)) for path in store.files(folder)] == [dataclasses.asdict(entry)]


EIGHT_WRITERS = """
import multiprocessing, warnings, torch
from tests.autotune.toys import Toy

def work(rank):
    warnings.simplefilter("error")
    barrier.wait()
    for step in range(10):
        for name in ("shared", f"rank{rank}"):
            config = Toy(name, candidates=[{"pause": pause} for pause in (0, 1e-3)]).config(torch.ones(2**step))
            print(f"{name}.llvmlite {2**step} {config['pause']}\\n", end="", flush=True)

context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
workers = [context.Process(target=work, args=[rank]) for rank in range(8)]
[worker.start() for worker in workers]
[worker.join() for worker in workers]
assert [worker.exitcode for worker in workers] == [0] * 8
"""


def test_eight_processes_lose_no_entry_and_use_what_is_stored(tmp_path):
    folder = tmp_path / "not" / "there"
    used = python("-c", EIGHT_WRITERS, FANOUT_TUNE="online", FANOUT_CACHE_DIR=folder).stdout.splitlines()
    entries = [store.read(path) for path in folder.iterdir()]
    assert (len(used), len(entries)) == (160, 90)
    assert set(used) == {f"{one.key.kernel} {one.key.bucket['rows']} {one.config['pause']}" for one in entries}


KILLED_WRITER = """
import os, signal, torch
from tests.autotune.toys import Toy

def die_halfway(descriptor):
    os.ftruncate(descriptor, 40)
    os.kill(os.getpid(), signal.SIGKILL)

os.fsync = die_halfway
Toy()(torch.ones(8))
"""


def test_a_kill_during_a_write_loses_no_entry(paths, folder, command):
    assert python("-c", KILLED_WRITER, check=False).returncode == -signal.SIGKILL
    (draft,) = set(folder.iterdir()) - set(paths)
    assert [store.read(path).config for path in store.files(folder)] == [FAST] * 3
    assert Toy().config(torch.ones(8)) == FAST
    assert (command("prune").code, draft.exists()) == (0, True)
    os.utime(draft, (0, 0))
    assert (command("prune").code, draft.exists(), len(store.files(folder))) == (0, False, 4)
