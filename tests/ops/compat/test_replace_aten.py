"""`replace_aten` reaches unmodified code, and leaves no trace."""

import gc
import warnings

import pytest
import torch
from torch.testing import assert_close

import ops
from tests.support.optional import needs


def tied_gradient(device="cpu", function=torch.segment_reduce):
    """ATen gives each of two tied rows all of a negative gradient. We give half."""
    data = torch.ones(2, device=device, requires_grad=True)
    function(data, "max", lengths=torch.tensor([2], device=device)).neg().sum().backward()
    return data.grad.tolist()


def kernels():
    return [torch._C._dispatch_dump(f"aten::{name}") for name in ("segment_reduce", "_segment_reduce_backward")]


def ours_ran(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    return result, {event.name for event in profile.events() if event.name.startswith("fanout::segment_reduce")}


BOTH = {"fanout::segment_reduce", "fanout::segment_reduce_backward"}


def test_forward_and_backward_run_our_kernels(device):
    with warnings.catch_warnings(action="error"), ops.replace_aten():
        assert tied_gradient(device) == [-0.5, -0.5]
        data = torch.ones(1000, dtype=torch.bfloat16, device=device)
        assert torch.segment_reduce(data, "sum", offsets=torch.tensor([0, 1000], device=device)).item() == 1000


def test_handles_nest_in_any_order_and_restore_aten_exactly():
    before = kernels()
    first = ops.replace_aten()
    second = ops.replace_aten()
    first.remove()
    first.remove()
    with ops.replace_aten():
        pass
    gc.collect()
    assert ours_ran(tied_gradient)[1] == BOTH
    second.remove()
    assert kernels() == before
    assert ours_ran(tied_gradient)[1] == set()


def test_an_error_in_the_block_restores_aten():
    before = kernels()
    with pytest.raises(RuntimeError, match="indices are not supported"), ops.replace_aten():
        torch.segment_reduce(torch.ones(2), "sum", indices=torch.tensor([0, 0]))
    assert kernels() == before


def test_reaches_a_graph_that_was_compiled_before():
    compiled = torch.compile(torch.segment_reduce, fullgraph=True)
    assert ours_ran(lambda: tied_gradient(function=compiled))[1] == set()
    with ops.replace_aten():
        assert ours_ran(lambda: tied_gradient(function=compiled)) == ([-0.5, -0.5], BOTH)


@pytest.mark.parametrize("name", ["SumAggregation", "MeanAggregation", "MaxAggregation", "SoftmaxAggregation"])
def test_pytorch_geometric(name, monkeypatch):
    geometric = needs("torch_geometric")
    monkeypatch.setattr(geometric.typing, "WITH_TORCH_SCATTER", False)
    aggregate = getattr(geometric.nn.aggr, name)()
    data = torch.randn(9, 3, requires_grad=True)

    def step():
        output = aggregate(data, ptr=torch.tensor([0, 4, 4, 9]))
        return output, torch.autograd.grad(output.square().sum(), data)

    with ops.replace_aten():
        result, names = ours_ran(step)
    assert names == BOTH
    assert_close(result, step())
