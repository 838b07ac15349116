"""Starts the processes that run the checks in this folder, and the example."""

import importlib

import pytest
import torch

from examples.spmd import LAYOUTS
from tests.support.optional import needs
from tests.support.process import python

from . import ranks

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="torch was built without distributed")


def assert_all_pass(folder, modules, count):
    """One test for all checks: as separate tests they would make a launch on every worker of xdist."""
    modules = [f"{__package__}.{module}" for module in modules]
    failures = ranks.launch(folder, modules, count)
    assert list(failures) == [name for module in modules for name in importlib.import_module(module).CHECKS]
    failed = {name: failure for name, failure in failures.items() if failure}
    if failed:
        pytest.fail("\n".join([*failed, *(f"\n{name}\n{failure}" for name, failure in failed.items())]), pytrace=False)


@(pytest.mark.gpu if torch.cuda.device_count() >= 2 else lambda test: test)
def test_two_ranks(tmp_path):
    assert_all_pass(tmp_path, ["segments", "quantized", "branching", "meshes", "training"], 2)


@(pytest.mark.gpu if torch.cuda.device_count() >= 2 else lambda test: test)
def test_quantized_experts_on_two_ranks(tmp_path):
    needs("peft")
    assert_all_pass(tmp_path, ["experts"], 2)


@pytest.mark.slow
@pytest.mark.parametrize("module", ["mixtures", "trainer"])
def test_every_mixture_and_trainer_on_two_ranks(module, tmp_path):
    needs("peft")
    assert_all_pass(tmp_path, [module], 2)


@pytest.mark.slow
def test_published_experts_load_in_shards(tmp_path):
    needs("peft")
    needs("compressed_tensors")
    assert_all_pass(tmp_path, ["loading"], 2)


@pytest.mark.slow
def test_four_ranks(tmp_path):
    assert_all_pass(tmp_path, ["meshes"], 4)


def losses_of_example(processes, *options, **environment):
    """A row for each layout and optimiser, with the losses of two steps."""
    lines = ranks.torchrun(processes, "examples/spmd.py", "--steps", 2, *options, **environment).stdout.splitlines()
    return torch.tensor(
        [[float(word) for word in line.split()[-2:]] for line in lines if "foreach" in line or "fused" in line]
    )


def test_the_example_prints_the_same_losses_in_every_layout():
    losses = losses_of_example(2, "--compiler", "none", FANOUT_BACKEND="portable")
    torch.testing.assert_close(losses, losses[0].expand(10, 2), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "gpus",
    [pytest.param(0, marks=pytest.mark.slow, id="rehearsed")]
    + [pytest.param(count, marks=pytest.mark.gpu) for count in (1, 2)],
)
def test_a_compiled_training_step_over_nccl(gpus):
    """One GPU makes a group of one. Without any, gloo stands in."""
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    options = ("--adam", "fused", "--layout", *list(LAYOUTS)[::2])
    expected = losses_of_example(max(gpus, 1), *options, "--compiler", "none", FANOUT_BACKEND="portable")
    assert len(expected) == 3
    torch.testing.assert_close(losses_of_example(max(gpus, 1), *options), expected, rtol=0, atol=1e-3)


FIRST_CALL = """
import sys, torch
{imports}
from torch.testing._internal.distributed.fake_pg import FakeStore
torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
mesh = dtensor.init_device_mesh("cpu", (2,))

def total(data):
    return ops.segment_reduce(data, "sum", lengths=torch.tensor([1, 2, 1]))

with torch.inference_mode({inference}):
    result = {call}(dtensor.DTensor.from_local(torch.tensor([1.0, 2.0]), mesh, [dtensor.Shard(0)]))
assert result.placements == (dtensor.Partial(),) and result.to_local().tolist() == [0, 1, 2]
"""
OPS_FIRST = (
    "import ops; assert 'torch.distributed.tensor' not in sys.modules; import torch.distributed.tensor as dtensor"
)
OPS_LAST = "import torch.distributed.tensor as dtensor; import ops"


@pytest.mark.parametrize(
    ("imports", "inference", "call"),
    [(OPS_FIRST, True, "total"), (OPS_LAST, False, "torch.compile(total, backend='aot_eager', fullgraph=True)")],
    ids=["ops first, inference mode", "ops last, compiled"],
)
def test_the_first_call_of_a_process_has_its_rule(imports, inference, call):
    python("-c", FIRST_CALL.format(imports=imports, inference=inference, call=call), FANOUT_BACKEND="portable")
