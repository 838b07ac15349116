"""What the ops take of the process's memory, measured in a process of its own."""

import re
from pathlib import Path

import pytest
import torch

import ops
from tests.support.optional import needs
from tests.support.process import python
from tests.support.pyg import sorting_pays

from .workload import all_families

pytestmark = pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads Linux's memory counters")


def resident(field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def segment_ops_need_little_beyond_their_result():
    data = torch.randn(2_000_000, 20)
    lengths = torch.tensor([1_000_000] + [100] * 10_000)
    output = torch.zeros(len(lengths), 20)
    calls = [lambda x, n: ops.segment_softmax(x, lengths=n)]
    for reduce in ("sum", "max", "prod"):
        calls.append(lambda x, n, reduce=reduce: ops.segment_reduce(x, reduce, lengths=n))
        calls.append(
            lambda x, n, reduce=reduce: ops.segment_reduce_backward(*[output[: len(n)]] * 2, x, reduce, lengths=n)
        )
    for call in calls:
        call(data[:100], lengths[1:2])
        Path("/proc/self/clear_refs").write_text("5")
        before = resident()
        result = call(data, lengths)
        assert resident("VmHWM") - before - result.nbytes < data.nbytes / 16
        del result


def memory_stays_flat(rounds):
    for number in range(rounds):
        if number == 500:  # Each size has come once, so the bounded caches of plans are full.
            before = resident()
        all_families(number, rows=2 + number * 7919 % 500)
    assert resident() - before < 1 << 20


@sorting_pays(True)
def memory_stays_flat_over_graphs():
    from torch_geometric import nn

    from ops.adapters.pyg import accelerate

    models = [accelerate(model_type(16, 16, 2)) for model_type in (nn.GCN, nn.GAT)]
    for number in range(1200):
        if number == 200:
            before = resident()
        nodes = 2 + number * 7919 % 200
        edge_index = torch.randint(nodes, (2, 5 * nodes))
        for model in models:
            model(torch.ones(nodes, 16), edge_index).sum().backward()
    assert resident() - before < 1 << 20  # One graph in ten, if it were kept, would take more.


@pytest.mark.slow
def test_memory_stays_flat_over_a_thousand_graphs():
    needs("torch_geometric")
    python("-c", f"import {__name__} as module; module.memory_stays_flat_over_graphs()", FANOUT_TUNE="auto")


def test_segment_ops_make_no_temporary_of_the_datas_size():
    python("-c", f"import {__name__} as module; module.segment_ops_need_little_beyond_their_result()")


@pytest.mark.parametrize("rounds", [1000, pytest.param(13_000, marks=pytest.mark.slow)])
def test_memory_stays_flat_over_calls_of_varying_sizes(rounds):
    """A round is eight calls and more."""
    python("-c", f"import {__name__} as module; module.memory_stays_flat({rounds})", FANOUT_TUNE="auto")


def test_a_result_too_large_to_allocate_is_an_error(device):
    values = torch.ones(1, 4, device=device)
    q = ops.quantize(values)
    for call in (
        lambda: ops.segment_expand(values, lengths=torch.tensor([2**50], device=device)),
        lambda: ops.quantized_repeat(q, 2**50, 1),
        lambda: ops.dequantize_repeat_interleave(q, 2**50, 0),
        lambda: ops.route(torch.tensor([0], device=device), 2**50),
    ):
        with pytest.raises(RuntimeError, match=r"allocate|num_branches"):
            call()
