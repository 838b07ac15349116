"""The workloads that each release recorded, and the caches that it tuned from some of their lines."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ops
import ops._kernels
from autotune import cli, workload_files
from tests.support.keys import keys_of

from . import v1_calls, v2_calls

FOLDER = Path(__file__).parent
CPU = torch.device("cpu")


def read_lines(version):
    path = FOLDER / version / "calls.jsonl"
    lines = workload_files.read([path], 2**30)
    assert len(lines) == len(path.read_text().splitlines())
    return lines


def call_v1():
    v1_calls.EveryOp()(*v1_calls.inputs())


def call_v2():
    for make_inputs, functions in v2_calls.EXPORTED.values():
        v2_calls.with_gradients(v2_calls.Calls(functions), v2_calls.trainable(make_inputs(v2_calls.SIZES[0])))


@pytest.mark.parametrize(("version", "call"), [("v1", call_v1), pytest.param("v2", call_v2, marks=pytest.mark.slow)])
def test_a_workload_reaches_the_kernels_of_its_calls(version, call):
    replayed = set().union(*(keys_of(line.workload.run, CPU) for line in read_lines(version)))
    assert keys_of(call) - replayed == set()


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.filterwarnings("error")
def test_every_line_of_the_second_release_runs():
    for line in read_lines("v2"):
        line.workload.run(CPU)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_tuning_cache_is_listed_and_is_never_an_error(version, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(FOLDER / version / "cache", tmp_path / "cache")
    monkeypatch.setenv("FANOUT_CACHE_DIR", str(folder))
    monkeypatch.setenv("FANOUT_TUNE", "cached")
    assert cli.main(["show", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    entries = [json.loads(path.read_text()) for path in folder.iterdir()]
    assert sorted(map(json.dumps, listed)) == sorted(map(json.dumps, entries))
    x, _, _, lengths, _ = v1_calls.inputs()
    expected = torch.segment_reduce(x, "sum", lengths=lengths)
    for backend, device in (("cpu", "cpu"), ("triton", "cuda" if torch.cuda.is_available() else "cpu")):
        with ops.use_backend(backend):
            result = ops.segment_reduce(x.to(device), "sum", lengths=lengths.to(device))
        torch.testing.assert_close(result.cpu(), expected)
