"""Each stage of `make gpu`, rehearsed without a GPU."""

import json
import os
import time
import zipfile

import pytest

from bench import gpu
from tests.support.process import python


def rehearse(stage, folder, *args, check=True, **environment):
    return python(
        "-m", "bench.gpu", stage, "--rehearse", "--shards=1", "--out", folder, *args, check=check, **environment
    )


def outcomes(journal):
    return {test.rpartition("::")[2]: entry["outcome"] for test, entry in gpu._outcomes(journal).items()}


@pytest.mark.parametrize("stage", ["smoke", "suite"])
def test_a_stage_of_tests(stage, tmp_path):
    rehearse(stage, tmp_path)
    assert set(outcomes(tmp_path / f"{stage}.jsonl").values()) == {"passed"}


def test_bench(tmp_path):
    rehearse("bench", tmp_path, TRITON_INTERPRET=None)
    results = json.loads((tmp_path / "bench.json").read_text())
    assert [len(family["rows"]) for family in results.values()] == [1] * 5


def test_tune_keeps_what_it_tuned(tmp_path):
    rehearse("tune", tmp_path)
    assert any("segment_spread" in name for name in zipfile.ZipFile(tmp_path / "tuned.zip").namelist())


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
    selection, journal = [tmp_path / "test_trouble.py", "-p", "tests.support.shards"], tmp_path / "suite.jsonl"
    assert not gpu._tests(stage, selection, journal)
    assert list(outcomes(journal).values()) == ["passed", "unfinished", "failed", "unfinished", "passed"]
    assert "test_crashes" in capsys.readouterr().out
    assert stage.run("-c", "import time; time.sleep(600)", seconds=0.5) == 124
