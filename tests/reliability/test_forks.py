"""A forked process uses torch's number of threads, unless the fork has cost it OpenMP's workers. It never hangs."""

import json

import pytest

from tests.support.process import python

WORK = """
import json, os, signal

def start_openmp():
    import torch
    torch.ones(100_000, 20).sum()

def work():
    import numpy, torch, ops
    from autotune import devices
    from ops._cpu import threads
    data, lengths = torch.from_numpy(numpy.ones((100_000, 20), "float32")), torch.tensor([100_000])
    assert ops.segment_reduce(data, "sum", lengths=lengths)[0, 0] == 100_000
    return [threads.team(1 << 30), devices.name(torch.device("cpu")).rpartition(", ")[2]]

def in_a_child(*steps):
    if not (child := os.fork()):
        signal.alarm(200)
        print(json.dumps([step() for step in steps][-1]), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""
ALL = [2, "2 threads"]
ONE = [1, "1 thread"]


def outcomes(*args):
    done = python(*args, OMP_NUM_THREADS=2, MKL_DYNAMIC="false")
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_child_of_a_process_at_each_stage():
    script = f"""{WORK}
in_a_child(start_openmp, work)
import torch
torch.set_num_threads(2)
in_a_child(work)
import ops
in_a_child(start_openmp, work)
work()
in_a_child(work)
in_a_child(lambda: in_a_child(work))
"""
    assert outcomes("-c", script) == [ALL, ALL, ALL, ONE, ONE, None]


def test_a_child_that_first_imports_the_ops_after_its_parent_has_started_openmp():
    assert outcomes("-c", f"{WORK}\nstart_openmp()\nin_a_child(work)") == [ONE]


@pytest.mark.parametrize("imports", ["", "import ops"])
def test_a_worker_under_forkserver(tmp_path, imports):
    (tmp_path / "train.py").write_text(f"""{WORK}
{imports}
if __name__ == "__main__":
    import multiprocessing
    with multiprocessing.get_context("forkserver").Pool(1, start_openmp) as pool:
        print(json.dumps(pool.apply_async(work).get(200)))
""")
    assert outcomes(tmp_path / "train.py") == [ALL]
