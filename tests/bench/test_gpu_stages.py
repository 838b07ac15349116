"""Each stage of `make gpu`, rehearsed without a GPU."""

import json
import os
import time
import zipfile

import pytest

from bench import gpu
from tests.support.process import python

SLOW = pytest.mark.slow


def rehearse(stage, folder, *args, check=True, **environment):
    return python(
        "-m", "bench.gpu", stage, "--rehearse", "--shards=1", "--out", folder, *args, check=check, **environment
    )


def outcomes(journal):
    return {test.rpartition("::")[2]: entry["outcome"] for test, entry in gpu._outcomes(journal).items()}


def rows_of(path):
    results = json.loads(path.read_text())
    assert all(family["machine"]["gpu"].startswith("Stand-in") for family in results.values())
    return {family: len(found["rows"]) for family, found in results.items()}


def test_the_benchmark_rehearses_a_gpus_own_case(tmp_path):
    options = ["--rehearse", "--quick", "--heap=default", "--only", "experts", "--match", "gated experts"]
    python("bench/run.py", *options, "--json", tmp_path / "rows.json")
    (row,) = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert (row["fastest_peer"], row["wrong"]) == ("grouped_mm", {})


@SLOW
def test_first(tmp_path):
    rehearse("first", tmp_path, "--seconds=3000")
    assert [set(outcomes(tmp_path / f"{part}.jsonl").values()) for part in ("smoke", "jobs")] == [{"passed"}] * 2
    assert rows_of(tmp_path / "headlines.json") == dict.fromkeys(gpu._FAMILIES, 1)


def test_the_stages_that_matter_most_fit_in_25_minutes_and_each_in_ten():
    start = 10
    seconds = [start + limit + gpu._GRACE_SECONDS for _, limit in gpu.STAGES.values()]
    assert (sum(seconds[:3]) <= 25 * 60, max(seconds) < 10 * 60) == (True, True)


LIST_GPU_TESTS = """
import json, sys, pytest, torch

class Listing:
    def pytest_collection_finish(self, session):
        print(json.dumps({item.nodeid: [mark.name for mark in item.iter_markers()] for item in session.items}))

torch.cuda.is_available = lambda: "conftest" in (name := sys._getframe(1).f_code.co_filename) or "/test_" in name
sys.exit(pytest.main(["--collect-only", "-qqq", "-m", "gpu"], plugins=[Listing()]))
"""


def test_every_gpu_test_belongs_to_one_stage():
    listing = python("-c", LIST_GPU_TESTS).stdout
    (tests,) = [json.loads(line) for line in listing.splitlines() if line.startswith("{")]
    selections = [selection for stage in gpu.TESTS.values() for selection in stage]
    for test, markers in tests.items():
        values = {name: name in markers for name in ("gpu", "smoke", "slow")}
        assert sum(test.startswith(folder) and eval(rule, values) for folder, rule in selections) == 1, test
    for subject in ("a_gat_trains", "beams", "layer_of_experts", "nccl", "tests/examples", "test_experts_execution"):
        assert any(subject in test for test in tests), subject


@pytest.mark.parametrize("stage", ["suite", pytest.param("smoke", marks=SLOW), pytest.param("slow", marks=SLOW)])
def test_a_stage_of_tests(stage, tmp_path):
    rehearse(stage, tmp_path)
    assert set(outcomes(tmp_path / f"{stage}.jsonl").values()) == {"passed"}


@SLOW
def test_bench_with_every_quick_row(tmp_path):
    rehearse("bench", tmp_path, "--seconds=3000", "--match=", timeout=3000)
    assert min(rows_of(tmp_path / "bench.json").values()) >= 2


def test_tune_keeps_what_it_tuned(tmp_path):
    rehearse("tune", tmp_path)
    assert any("segment_broadcast" in name for name in zipfile.ZipFile(tmp_path / "tuned.zip").namelist())


@SLOW
def test_sanitize_fails_on_a_finding(tmp_path):
    program = tmp_path / "compute-sanitizer"
    program.write_text(
        '#!/bin/sh\ntool=$2\nshift 4\n"$@"\ncode=$?\n[ $tool = memcheck ] && exit $code\necho hazard\nexit 1\n'
    )
    program.chmod(0o755)
    done = rehearse("sanitize", tmp_path, check=False, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert (done.returncode, "hazard" in (tmp_path / "log.txt").read_text()) == (1, True)
    assert set(outcomes(tmp_path / "memcheck.jsonl").values()) == {"passed"}


def test_a_crash_or_a_time_out_loses_no_other_result(tmp_path, capsys):
    (tmp_path / "test_trouble.py").write_text(
        "import os\n"
        "def test_passes(): pass\n"
        "def test_crashes(): os._exit(1)\n"
        "def test_fails(): assert 1 == 2\n"
        "def test_is_killed(): os.kill(os.getpid(), 9)\n"
        "def test_comes_last(): pass\n"
    )
    stage = gpu.Stage("suite", tmp_path, time.monotonic() + 600, 1, False, True, [])
    selection = [tmp_path / "test_trouble.py", "-p", "tests.support.shards"]
    journal = tmp_path / "suite.jsonl"
    assert not gpu._tests(stage, selection, journal)
    assert list(outcomes(journal).values()) == ["passed", "unfinished", "failed", "unfinished", "passed"]
    assert "test_crashes" in capsys.readouterr().out
    assert stage.run("-c", "import time; time.sleep(600)", seconds=0.5) == 124
