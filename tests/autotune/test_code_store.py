"""Compiled CPU code in the cache folder: what is loaded, what is compiled again, and what the commands do with it."""

import json
import os
import shutil
import sys

import llvmlite
import pytest
import torch

import ops
from autotune import cli, code_store, store
from ops._cpu.compiler import machine, target
from ops._cpu.jit import kernel
from tests.support.calls import all_calls
from tests.support.process import ROOT, python

LINE = {"op": "route", "rows": 8, "branches": 2}


@pytest.fixture
def compiles(monkeypatch):
    """`compiles(call)` is the number of kernels that a new process would compile for it."""
    texts = []
    object_code = machine.object_code
    monkeypatch.setattr(machine, "object_code", lambda text: texts.append(text) or object_code(text))

    def count(call=lambda: torch.testing.assert_close(ops.route(torch.tensor([1, 0]), 2).order, torch.tensor([1, 0]))):
        for forget in code_store.before_watching:
            forget()
        texts.clear()
        call()
        return len(texts)

    return count


@pytest.fixture
def stored(folder, compiles):
    """The file of the one kernel that `compiles` calls by default."""
    assert compiles() == 1
    (path,) = (folder / "code").iterdir()
    return path


@pytest.fixture
def run(tmp_path, capsys):
    """A command of the real library, in this process. Gives its exit code and output."""
    (tmp_path / "route.jsonl").write_text(json.dumps(LINE))

    def run(command, *args):
        if command in ("warm", "verify"):
            args = (*(args or [tmp_path / "route.jsonl"]), "--device", "cpu")
        return cli.main([command, *map(str, args)]), capsys.readouterr().out

    return run


def test_stored_code_is_used_from_a_moved_and_read_only_folder(stored, folder, compiles, tmp_path, monkeypatch):
    moved = folder.rename(tmp_path / "moved")
    for path in (*moved.rglob("*"), moved):
        path.chmod(0o555)
    monkeypatch.setenv("FANOUT_CACHE_DIR", str(moved))
    monkeypatch.setattr(code_store, "write", None)  # Permissions do not bind root.
    assert compiles() == 0


@pytest.mark.parametrize("change", ["processor", "version"])
def test_code_for_another_processor_or_version_is_a_miss_and_stays(stored, compiles, run, monkeypatch, change):
    if change == "processor":
        monkeypatch.setattr(target, "current", target.current._replace(features=f"{target.current.features},"))
    else:
        monkeypatch.setattr(llvmlite, "__version__", "99")
    assert [compiles(), compiles()] == [1, 0]
    assert run("prune")[0] == 0
    assert len(list(stored.parent.iterdir())) == 2


DAMAGES = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[:-1],
    "a flipped bit": lambda content: content[:-999] + bytes([content[-999] ^ 1]) + content[-998:],
    "zeros": lambda content: bytes(len(content)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_compiled_once_more_or_pruned(stored, compiles, run, damage):
    stored.write_bytes(DAMAGES[damage](stored.read_bytes()))
    assert [compiles(), compiles()] == [1, 0]
    stored.write_bytes(DAMAGES[damage](stored.read_bytes()))
    assert "damaged: it fails its checksum" in run("prune")[1]
    assert not stored.exists()


def test_the_file_of_another_kernel_or_a_pipe_is_not_loaded(stored, compiles):
    assert compiles(lambda: ops.route(torch.tensor([0], dtype=torch.int32), 1)) == 1
    (other,) = set(stored.parent.iterdir()) - {stored}
    other.replace(stored)
    assert compiles() == 1
    stored.unlink()
    os.mkfifo(stored)
    assert [compiles(), compiles()] == [1, 0]


@pytest.mark.parametrize("mode", [0o020, 0o002, "owner"])
@pytest.mark.parametrize("what", ["file", "folder"])
def test_code_that_another_user_could_have_written_is_not_loaded(stored, compiles, run, what, mode):
    if mode == "owner" and os.geteuid():
        pytest.skip("only root can give a file away")
    path = stored if what == "file" else stored.parent
    os.chown(path, 12345, -1) if mode == "owner" else path.chmod(path.stat().st_mode | mode)
    code, output = run("verify")
    assert (code, f"another user can write to {path}" in output) == (1, True)
    with pytest.warns(UserWarning, match="not loading compiled code") as caught:
        assert [compiles(), compiles()] == [1, what == "folder"]
    assert len(caught) == 1


def test_on_windows_only_code_in_the_users_profile_is_loaded(stored, folder, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setenv("HOME", str(folder))
    assert code_store.read(stored).name == stored.name
    monkeypatch.setenv("HOME", str(folder / "elsewhere"))
    with pytest.raises(code_store.UntrustedError):
        code_store.read(stored)


def test_a_generous_umask_does_not_spoil_new_code(folder, compiles):
    before = os.umask(0)
    try:
        assert [compiles(), compiles()] == [1, 0]
    finally:
        os.umask(before)


def test_the_mode_cached_writes_nothing(folder, compiles, monkeypatch):
    monkeypatch.setenv("FANOUT_TUNE", "cached")
    assert (compiles(), list(folder.iterdir())) == (1, [])


def test_verify_misses_code_until_warm_has_stored_it(folder, run, monkeypatch):
    """The kernels are the sort, the range check, and the search for copies in int32 and in int64."""
    monkeypatch.setenv("FANOUT_TUNE", "cached")
    for _ in range(2):
        code, output = run("verify")
        assert (code, "CPU code: 0 stored, 4 missing" in output) == (1, True)
    assert "CPU code: 4 compiled, 0 already stored" in run("warm")[1]
    assert run("verify")[0] == 0


def test_merge_copies_no_code(stored, folder, run, tmp_path, monkeypatch):
    shutil.copy(next((ROOT / "tests/released/v1/cache").iterdir()), folder)
    monkeypatch.setenv("FANOUT_CACHE_DIR", str(tmp_path / "merged"))
    assert run("merge", folder)[0] == 0
    assert [path.suffix for path in (tmp_path / "merged").iterdir()] == [".json"]


def test_prune_removes_old_drafts_and_the_configs_of_numbas_kernels(stored, folder, run):
    shutil.copytree(ROOT / "tests/released/v1/cache", folder, dirs_exist_ok=True)
    draft = stored.with_name(f".{stored.name}.{'0' * 32}.tmp")
    draft.touch()
    os.utime(draft, (0, 0))
    assert run("prune")[0] == 0
    assert list(stored.parent.iterdir()) == [stored]
    assert [store.read(path).key.kernel for path in store.files(folder)] == ["segment_fold.triton"]  # It is unknown.


def test_kernels_of_one_name_outside_the_package_do_not_share_code(folder):
    def above(limit):
        return kernel(lambda n: n > limit)

    assert [above(limit)(2) for limit in (1, 3)] == [True, False]


COUNT = """
import sys; sys.path.insert(0, sys.argv[1])
import torch, ops
from autotune import cli, code_store
if sys.argv[2:]:
    cli.main(["prune"])
with code_store.watching(writes=True) as code:
    ops.route(torch.tensor([1, 0]), 2)
    ops.segment_reduce(torch.ones(2), "sum", lengths=torch.tensor([2]))
    ops.quantize(torch.ones(8))
print("compiled:", *sorted(name.partition("-")[0] for name, miss in code.misses.items() if miss))
"""


def test_an_edit_discards_only_the_kernels_that_it_touches(folder, tmp_path):
    shutil.copytree(ROOT / "ops", tmp_path / "ops")

    def after(file, old, new, *prune):
        path = tmp_path / "ops" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
        return python("-c", COUNT, tmp_path, *prune).stdout

    assert after("__init__.py", "", "").endswith("compiled: quantize reduce sort\n")
    with (tmp_path / "ops/_cpu/simd.py").open("a") as file:
        file.write("# A comment changes no code.\n")
    assert after("segments/backends/cpu/tiles.py", "_LEAST_TILES = 32", "_LEAST_TILES = 8").endswith(
        "compiled: reduce\n"
    )
    output = after("routing/backends/cpu.py", "_UNROLLED = 8", "_UNROLLED = 4", "prune")
    assert ("Removed 1 and kept 2" in output, output.endswith("compiled: sort\n")) == (True, True)


def serve(dtype, rows_of_first):
    """Forms of bounds and lengths of runs are not in a workload line."""
    data = torch.ones(8, 3, requires_grad=True)
    ids = torch.tensor([0, 0, 0, 1, 1, 1, 1, 1], dtype=dtype)
    for bounds in ({"lengths": ids.bincount().to(dtype)}, {"indices": ids}):
        ops.segment_reduce(data.detach(), "mean", **bounds)
        ops.segment_softmax(data, **bounds).sum().backward()
    index = (torch.arange(12) >= rows_of_first).long()
    ops.switch_linear(index, torch.ones(12, 16), torch.ones(2, 4, 16, requires_grad=True)).sum().backward()
    keys = ops.quantize(torch.ones(1, 1, 4, 32), "int8", block_shape=(1, 1, 1, -1))
    values = ops.quantize(torch.ones(1, 1, 4, 64), "uint4", block_shape=(1, 1, 1, 32), symmetric=False)
    ops.quantized_attention(torch.ones(1, 2, 1, 32), keys, values)


def every_call():
    for call in all_calls():
        results = call.function(*[x.requires_grad_(x.is_floating_point()) for x in call.inputs(6)])
        for result in torch.utils._pytree.tree_leaves(results):
            if result.requires_grad and call.differentiable:
                result.backward(torch.ones_like(result), retain_graph=True)


@pytest.mark.parametrize(
    ("recorded", "served"),
    [
        (lambda: serve(torch.int64, 6), lambda: serve(torch.int32, 12)),
        pytest.param(every_call, every_call, marks=pytest.mark.slow),
    ],
    ids=["other bounds and routes", "every call"],
)
def test_after_warm_a_server_compiles_nothing(folder, compiles, run, tmp_path, monkeypatch, recorded, served):
    monkeypatch.setattr("autotune.tuning._wall_time", lambda call: 1.0)
    with monkeypatch.context() as recording:
        recording.setenv("FANOUT_RECORD", str(tmp_path / "calls.jsonl"))
        recording.setenv("FANOUT_TUNE", "cached")
        recorded()
    assert [run(command, tmp_path / "calls.jsonl")[0] for command in ("warm", "verify")] == [0, 0]
    monkeypatch.setenv("FANOUT_TUNE", "cached")
    with code_store.watching(writes=False) as code:
        served()
    assert (len(code.misses) > 3, {name for name, miss in code.misses.items() if miss}) == (True, set())
    assert compiles(recorded) == 0
