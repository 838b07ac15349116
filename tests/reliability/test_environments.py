"""The ops in threads, in workers, and where something is missing."""

import os
import shutil
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ops
from tests.support.process import ROOT, python

from .workload import Dataset, all_families

RUN = "from tests.reliability.workload import all_families; all_families()"


def test_eight_threads_at_once_from_the_first_call_on():
    python("-c", f"from {__name__} import in_threads; in_threads()")


def in_threads():
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(all_families, range(64))) == list(range(64))


def test_while_another_thread_is_importing_dtensor(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.distributed.tensor", types.ModuleType("half_imported"))
    assert ops.segment_reduce(torch.ones(2, requires_grad=True), "sum", lengths=torch.tensor([2])).item() == 2


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_workers_after_the_parent_has_used_the_ops(start):
    all_families()
    loader = torch.utils.data.DataLoader(Dataset(), None, num_workers=1, multiprocessing_context=start, timeout=200)
    assert list(loader) == [0, 1]


@pytest.mark.parametrize("threads", [1, 3])
def test_kernels_follow_torchs_thread_count(threads):
    script = f"""
import os, torch, ops
torch.set_num_threads({threads})
data, lengths = torch.from_numpy(__import__("numpy").ones((100_000, 20), "float32")), torch.tensor([100_000])
before = len(os.listdir("/proc/self/task"))
assert ops.segment_reduce(data, "sum", lengths=lengths)[0, 0] == 100_000
print(len(os.listdir("/proc/self/task")) - before)
{RUN}
"""
    assert python("-c", script).stdout.split() == [str(threads - 1)]


@pytest.mark.parametrize(("missing", "backend"), [("llvmlite", "auto"), ("triton", "triton")])
def test_a_missing_compiler_falls_back_with_one_warning(missing, backend):
    script = f"import sys; sys.modules[{missing!r}] = None; {RUN}; all_families()"
    warnings = python("-W", "always", "-c", script, FANOUT_BACKEND=backend).stderr
    assert warnings.count(f"cannot import {missing}") == 1


def test_an_install_and_a_home_that_cannot_be_written(tmp_path):
    """Permissions do not bind root, so a file stands wherever a cache folder would go."""
    for package in ("ops", "autotune", "triton_kernels"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    for folder in [path.parent for path in tmp_path.rglob("__init__.py")]:
        (folder / "__pycache__").touch()
    files = sorted(tmp_path.rglob("*"))
    script = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
import torch, ops
assert ops.__file__.startswith({str(tmp_path)!r})
print(ops.segment_expand(torch.ones(2), lengths=torch.tensor([1, 2])).tolist())
"""
    unset = dict.fromkeys(["FANOUT_CACHE_DIR", "XDG_CACHE_HOME"])
    done = python("-c", script, HOME=os.devnull, FANOUT_TUNE="online", **unset)
    assert done.stdout.strip() == "[1.0, 1.0, 1.0]"
    assert sorted(tmp_path.rglob("*")) == files


def test_import_loads_nothing_heavy_and_patches_nothing():
    script = """
import sys, torch
kernels = lambda: torch._C._dispatch_dump("aten::segment_reduce")
before, modules = kernels(), set(sys.modules)
import ops
assert kernels() == before
print(*set(sys.modules) - modules)
"""
    heavy = {"llvmlite", "triton", "rich", "sympy", "torch._dynamo", "torch.distributed.tensor"}
    heavy |= {"torch_geometric", "transformers"}
    assert not heavy & set(python("-c", script).stdout.split())
