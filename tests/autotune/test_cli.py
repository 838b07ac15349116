"""The commands, on a toy kernel."""

import dataclasses
import errno
import json
import os
import sys
import time
from types import ModuleType, SimpleNamespace

import pytest
import torch

import ops
from autotune import cli, store, tuning

from .toys import FAST, MIDDLE, SLOW, Toy


@pytest.fixture
def workload(tmp_path):
    def write(*lines, name="calls"):
        path = tmp_path / f"{name}.jsonl"
        lines = [{"rows": line} if isinstance(line, int) else line for line in lines]
        path.write_text("".join(json.dumps({"op": "toy", **line}) + "\n" for line in lines))
        return path

    return write


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stored_rows(folder):
    return sorted(store.read(path).key.bucket["rows"] for path in store.files(folder))


def copy(entry, folder, **changes):
    """Stores `entry` with some fields of it or of its key changed."""
    key = {name: changes.pop(name) for name in vars(entry.key) if name in changes}
    entry = dataclasses.replace(entry, key=dataclasses.replace(entry.key, **key), **changes)
    store.write(folder, entry, keep=lambda present: False)
    return folder / entry.key.file_name


@pytest.fixture
def entry(toy, folder):
    toy(torch.ones(4))
    return store.read(store.files(folder)[0])


@pytest.mark.parametrize(("count", "others"), [(1, ""), (40, " and 39 more")])
def test_lines_without_a_tuned_kernel_are_named_once(command, workload, count, others):
    path = workload(100, *({"rows": rows, "label": "untuned"} for rows in range(count)))
    done = command("warm", path)
    assert (done.code, done.out.count("no tuned kernel")) == (0, 1)
    assert f"{path}:2{others}: toy launches no tuned kernel here" in done.out


@pytest.mark.parametrize("mode", ["auto", "cached", "off"])
def test_warm_tunes_in_any_mode_and_skips_what_is_stored(command, workload, toy, folder, monkeypatch, mode):
    monkeypatch.setenv("FANOUT_TUNE", mode)
    done = command("warm", workload(100, 101, 1000))
    assert (done.code, stored_rows(folder)) == (0, [128, 1024])
    assert "pause=0: 1,000.0 us, 9.00x the default" in done.out
    assert "2 tuned, 0 already stored" in done.out
    before = contents(folder)
    toy.launched.clear()
    assert "0 tuned, 2 already stored" in command("warm", workload(100, 1000)).out
    assert (toy.launched, contents(folder)) == ([SLOW] * 2, before)


def test_warm_records_nothing_and_leaves_the_random_state(command, workload, tmp_path, monkeypatch):
    monkeypatch.setenv("FANOUT_RECORD", str(tmp_path / "recorded"))
    recording = []
    Toy(compute=lambda data, pause: recording.append("FANOUT_RECORD" in os.environ))
    state = torch.get_rng_state()
    assert command("warm", workload(100)).code == 0
    assert set(recording) == {False}
    assert torch.equal(state, torch.get_rng_state())


def test_warm_keeps_to_its_budget_spends_it_on_new_keys_and_resumes(command, workload, toy, folder, monkeypatch):
    start = time.monotonic()
    path = workload(*range(65, 129), 1000, 10_000)
    clock = SimpleNamespace(perf_counter=tuning.time.perf_counter, monotonic=lambda: start + len(toy.launched))
    monkeypatch.setattr(tuning, "time", clock)  # A launch takes a second, and a key 41.
    done = command("warm", path, "--budget", 100)
    assert (done.code, stored_rows(folder)) == (1, [128, 1024])
    assert "64 of 66 lines left" in done.out
    assert len(toy.launched) <= 102
    done = command("warm", path)
    assert (done.code, stored_rows(folder)) == (0, [128, 1024, 16384])
    assert "1 tuned, 2 already stored" in done.out


def test_an_interrupt_keeps_what_was_finished(command, workload, folder):
    def compute(data, pause):
        if len(data) > 1:
            raise KeyboardInterrupt

    Toy(compute=compute)
    assert (command("warm", workload(1, 2)).code, stored_rows(folder)) == (1, [1])


def test_a_line_that_fails_stops_no_other(command, workload, folder):
    done = command("warm", workload({"rows": 1, "label": "broken"}, 2))
    assert (done.code, stored_rows(folder)) == (1, [2])
    assert "calls.jsonl:1: failed: RuntimeError: this line is broken" in done.out


def test_warm_reports_a_dropped_candidate(command, workload):
    Toy(compute=lambda data, pause: data + (pause == 0))
    done = command("warm", workload(4))
    assert done.code == 0
    assert "dropped pause=0: result 0 differs" in done.out


def test_a_bad_line_stops_warm_before_any_launch(command, workload, toy):
    done = command("warm", workload(1), workload(2, {"rows": "many"}, name="second"))
    assert (done.code, toy.launched) == (2, [])
    assert "second.jsonl, line 2: rows: expected an integer" in done.err


def test_an_unusable_folder_stops_warm_before_any_launch(command, workload, toy, monkeypatch):
    monkeypatch.setenv("FANOUT_CACHE_DIR", __file__)
    done = command("warm", workload(1))
    assert (done.code, toy.launched) == (1, [])
    assert __file__ in done.err


def test_presets_join_files(command, workload, folder):
    workload(8, name="small")
    assert (command("warm", workload(2), "--preset", "Small").code, stored_rows(folder)) == (0, [2, 8])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("warm", "needs a workload file, or --preset with one of calls"),
        ("warm absent.jsonl", "absent.jsonl: No such file"),
        ("warm .", "Is a directory"),
        ("warm --preset ../calls", "expected one of calls"),
        ("warm --preset calls --device tpu", "--device tpu: expected one of this machine's devices: cpu"),
        ("verify --preset calls --device cuda:99", "--device cuda:99"),
        ("warm --preset calls --budget -1", "not negative"),
        ("warm --preset calls --budget nan", "not negative"),
        ("warm --preset calls --max-memory 1e-6", "line 1: it needs"),
        ("precompile --preset calls", "required: --target"),
        ("precompile --preset calls --target sm_90", "cuda:89, cuda:90"),
        ("precompile --preset calls --target cuda:99", "got 'cuda:99'"),
        ("merge absent", "absent: expected a folder"),
        ("tune", "invalid choice"),
    ],
)
def test_bad_usage(command, workload, args, message):
    workload(1000)
    done = command(*args.split())
    assert done.code == 2
    assert message in done.err


def test_an_unknown_mode_is_bad_usage(command, monkeypatch):
    monkeypatch.setenv("FANOUT_TUNE", "yes")
    done = command("show")
    assert (done.code, "auto, online, cached, off" in done.err) == (2, True)


def test_env_reports_even_bad_settings_as_they_are(monkeypatch, capsys, folder):
    assert cli.main(["env"]) == 0
    lines = capsys.readouterr().out.splitlines()
    facts = (f"fanout-ops: {ops.__version__}", f"torch: {torch.__version__}", "cpu: cpu", f"cache: {folder} (writable)")
    assert {f"  {fact}" for fact in facts} <= set(lines)
    monkeypatch.setenv("FANOUT_BACKEND", "[bold]gpu")
    monkeypatch.setenv("FANOUT_TUNE", "yes")
    assert cli.main(["env"]) == 0
    report = capsys.readouterr().out
    assert "cpu: none: FANOUT_BACKEND: unknown value '[bold]gpu'" in report
    assert "FANOUT_TUNE: yes" in report


def test_another_package_named_ops_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ops", ModuleType("ops"))
    monkeypatch.delitem(sys.modules, "ops._kernels", raising=False)
    assert cli.main(["prune"]) == 2
    assert "hides the `ops` of fanout-ops" in capsys.readouterr().err


def test_a_full_disk_stops_warm_at_once(command, workload, monkeypatch):
    attempts = []

    def fsync(descriptor):
        attempts.append(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fsync)
    done = command("warm", workload(1, 2))
    assert (done.code, len(attempts), "No space left" in done.err) == (1, 1, True)


def test_a_line_beyond_the_machines_memory_is_refused(command, workload):
    done = command("warm", workload(10**15))
    assert done.code == 2
    assert "GiB of memory" in done.err


@pytest.mark.parametrize("name", ["warm", "verify", "precompile", "show", "merge", "prune", "env"])
def test_help(command, name):
    assert name in command("--help").out
    assert f"{name} [-h]" in command(name, "--help").out


def test_verify_names_each_miss_and_neither_measures_nor_writes(command, workload, entry, toy, folder):
    assert command("verify", workload(3, 4)).code == 0
    copy(entry, folder, bucket={"dtype": "float32", "rows": 8}, config={"pause": 99})
    copy(entry, folder, bucket={"dtype": "float32", "rows": 16}).write_text("{")
    copy(entry, folder, bucket={"dtype": "float32", "rows": 32}).write_text('{"format": 2}')
    before = contents(folder)
    toy.launched.clear()
    done = command("verify", workload(4, 8, 16, 32, 64))
    assert (done.code, toy.launched, contents(folder)) == (1, [SLOW] * 5, before)
    *misses, total = done.out.splitlines()
    for line, (miss, cause) in enumerate(zip(misses, ["candidate", "damaged", "format 2", "not stored"], strict=True)):
        assert f"calls.jsonl:{line + 2}: miss: toy.llvmlite dtype=float32" in miss
        assert cause in miss
    assert total.startswith("1 stored, 4 missing")


def test_show(command, entry, folder):
    broken = copy(entry, folder, kernel="broken")
    broken.write_text("{")
    done = command("show", "--json")
    (shown,) = json.loads(done.out)
    assert (shown["kernel"], shown["device"], shown["config"]) == ("toy.llvmlite", entry.key.device, FAST)
    assert (shown["bucket"], shown["time_us"], shown["default_time_us"]) == ({"dtype": "float32", "rows": 4}, 1e3, 9e3)
    assert broken.name in done.err
    assert "toy.llvmlite dtype=float32 rows=4 pause=0 1,000.0 9.00x" in " ".join(command("show").out.split())


def test_a_folder_that_is_not_there_is_empty_and_stays_away(command, tmp_path, monkeypatch):
    monkeypatch.setenv("FANOUT_CACHE_DIR", str(tmp_path / "absent"))
    assert json.loads(command("show", "--json").out) == []
    assert command("show").code == command("prune").code == 0
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize("order", [1, -1])
def test_merge_keeps_every_key_and_the_faster_entry(command, entry, folder, tmp_path, order):
    sources = [tmp_path / "one", tmp_path / "two"]
    copy(entry, sources[0], config=MIDDLE, time_us=1.0)
    copy(entry, sources[1], config=SLOW, time_us=2.0)
    copy(entry, sources[0], device="a GPU")
    copy(entry, sources[1], kernel="unknown here")
    before = list(map(contents, sources))
    assert command("merge", *sources[::order], folder).code == 0
    assert len(store.files(folder)) == 3
    assert store.read(folder / entry.key.file_name).config == MIDDLE
    assert list(map(contents, sources)) == before


def test_merge_skips_a_damaged_entry_and_spares_a_newer_one(command, entry, folder, tmp_path):
    copy(entry, tmp_path, kernel="damaged").write_text("{")
    copy(entry, tmp_path, kernel="sound")
    copy(entry, tmp_path, time_us=1.0)
    (folder / entry.key.file_name).write_text('{"format": 2}')
    done = command("merge", tmp_path)
    assert (done.code, len(store.files(folder))) == (1, 2)
    assert "1 copied, 1 already stored, 1 skipped" in done.out
    assert (folder / entry.key.file_name).read_text() == '{"format": 2}'


def test_prune_removes_only_what_is_stale_or_damaged(command, entry, folder):
    copy(entry, folder, device="a GPU")
    copy(entry, folder, compiler="llvmlite 0.1")
    copy(entry, folder, kernel="unknown")
    copy(entry, folder, device="another CPU", candidates="its own", config={"pause": 99})
    copy(entry, folder, device="newer").write_text('{"format": 2}')
    (folder / "notes.json").write_text("{")
    (folder / "triton").mkdir()
    live = set(folder.iterdir())
    copy(entry, folder, source="older", device="a GPU")
    copy(entry, folder, candidates="older")
    copy(entry, folder, device="edited", config={"pause": 99})
    copy(entry, folder, device="damaged").write_text("{")
    done = command("prune", "--dry-run")
    assert (done.code, len(set(folder.iterdir()) - live)) == (0, 4)
    assert "Would remove 4 and kept 6" in done.out
    assert command("prune").code == 0
    assert set(folder.iterdir()) == live
