"""What a user stored with the first release, which wrote the files in `v1/`, opens and gives the same results."""

import importlib
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import ops
import ops._kernels
from autotune import workload_files
from tests.support.keys import keys_of
from tests.support.process import python

from .programs import EveryOp, inputs

FOLDER = Path(__file__).parent / "v1"


@pytest.fixture(scope="module")
def saved():
    return torch.load(FOLDER / "tensors.pt", weights_only=True)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_the_schemas_stand(version):
    importlib.import_module("ops.adapters.pyg.graphs")  # It defines one of them.
    for schema in (FOLDER.parent / version / "schemas.txt").read_text().splitlines():
        assert (
            str(getattr(torch.ops.fanout, schema.removeprefix("fanout::").partition("(")[0]).default._schema) == schema
        )


@pytest.mark.filterwarnings("ignore:.*not writable")
def test_an_exported_program_that_calls_every_op(saved):
    loaded = torch.export.load(FOLDER / "every-op.pt2").module()
    for program in (loaded, EveryOp()):
        torch.testing.assert_close(list(program(*inputs())), saved["results"])


def test_quantized_tensors(saved):
    for format, q in saved["qtensors"].items():
        again = ops.quantize(inputs()[0][:, :5], format, block_shape=(2, 3), symmetric=format.startswith("float"))
        assert torch.equal(ops.dequantize(q), saved["values"][format])
        assert torch.equal(again.data.view(torch.uint8), q.data.view(torch.uint8))


def test_a_pickled_route_names_a_class_that_is_still_there():
    assert pickle.loads(b"cops.branching.api\nRoute\n.") is ops.Route


def test_a_recorded_workload_reaches_the_kernels_of_its_calls():
    lines = workload_files.read([FOLDER / "calls.jsonl"], 2**30)
    assert len(lines) == len((FOLDER / "calls.jsonl").read_text().splitlines())
    replayed = set().union(*(keys_of(line.workload.run, torch.device("cpu")) for line in lines))
    assert keys_of(EveryOp(), *inputs()) - replayed == set()


@pytest.mark.filterwarnings("error")
def test_a_tuning_cache_is_listed_and_is_never_an_error(saved, tmp_path, monkeypatch):
    folder = shutil.copytree(FOLDER / "cache", tmp_path / "cache")
    monkeypatch.setenv("FANOUT_CACHE_DIR", str(folder))
    monkeypatch.setenv("FANOUT_TUNE", "cached")
    listed = json.loads(python("-m", "autotune", "show", "--json").stdout)
    assert sorted(map(json.dumps, listed)) == sorted(
        json.dumps(json.loads(path.read_text())) for path in folder.iterdir()
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, _, _, lengths, _ = inputs()
    for name, where in (("cpu", "cpu"), ("triton", device)):
        with ops.use_backend(name):
            result = ops.segment_reduce(x.to(where), "sum", lengths=lengths.to(where), initial=1.0)
        torch.testing.assert_close(result.cpu(), saved["results"][0])
