import json

import pytest
import torch

import autotune
from autotune import recording, workload_files
from tests.support.process import python

from .toys import ToyLine


@pytest.fixture
def path(tmp_path, monkeypatch):
    path = tmp_path / "logs" / "calls.jsonl"
    monkeypatch.setenv("FANOUT_RECORD", str(path))
    return path


def rows_in(path):
    return [json.loads(line)["rows"] for line in path.read_text().splitlines()]


def record(*sizes):
    for rows in sizes:
        autotune.record("toy", rows=rows)


def test_an_empty_variable_records_nothing(path, monkeypatch):
    monkeypatch.setenv("FANOUT_RECORD", "")
    record(1)
    assert not path.parent.exists()


def test_a_recorded_line_reads_back(toy, path):
    fields = {"rows": 3, "dtype": torch.bfloat16, "shape": torch.Size([2, 3]), "limit": None, "backward": True}
    autotune.record("toy", **fields)
    expected = '{"op": "toy", "rows": 3, "dtype": "bfloat16", "shape": [2, 3], "limit": null, "backward": true}\n'
    assert path.read_text() == expected
    assert [line.workload for line in workload_files.read([path], 100)] == [ToyLine(**fields)]


def test_each_distinct_call_is_written_once_after_what_was_there(path):
    path.parent.mkdir()
    path.write_bytes(b'{"op": "toy", "rows": 1}\r\n{"op": "toy", "rows": 2}')
    record(2, 1, 3, 3, 4, 1)
    assert rows_in(path) == [1, 2, 3, 4]


@pytest.mark.parametrize("clear", [lambda path: path.unlink(), lambda path: path.write_text("")])
def test_a_cleared_file_starts_again(path, clear):
    record(1, 2)
    clear(path)
    record(2)
    assert rows_in(path) == [2]


def test_recording_stops_at_the_size_that_can_be_read(path, monkeypatch):
    monkeypatch.setattr(recording, "MOST_FILE_BYTES", 60)
    with pytest.warns(UserWarning, match="reached the limit") as caught:
        record(1, 2, 3, 4)
    assert (rows_in(path), len(caught)) == ([1, 2], 1)


def test_an_unwritable_file_gives_one_warning(path):
    path.mkdir(parents=True)
    with pytest.warns(UserWarning, match="cannot record calls in .*calls.jsonl") as caught:
        record(1, 2)
    assert len(caught) == 1


MANY_RECORDERS = """
import multiprocessing, resource, signal
from concurrent.futures import ThreadPoolExecutor
import autotune

def work(rank):
    barrier.wait()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda rows: autotune.record("toy", rows=rows), range(rank * 50, rank * 50 + 200)))

context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
workers = [context.Process(target=work, args=[rank]) for rank in range(8)]
[worker.start() for worker in workers]
[worker.join() for worker in workers]

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
room = len(open(autotune.settings.RECORD.get()).read()) + 10
resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
autotune.record("toy", rows=-1)
"""


def test_processes_and_threads_share_a_file_and_a_full_disk_leaves_no_half_line(path):
    assert "the disk is full" in python("-c", MANY_RECORDERS).stderr
    assert sorted(rows_in(path)) == list(range(550))
