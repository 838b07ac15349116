"""The sort of a graph, from each form that it can be given in."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import ops
from ops.graphs import sort
from tests.support.compiled import outside_interpreter
from tests.support.driver import stand_in

from . import reference


def assert_sorted(tensors, *graph):
    assert [tensor.tolist() for tensor in tensors] == reference.sorted_edges(*graph)


def check_edges(device, count, sources, targets):
    source = torch.randint(-1, sources, (count,))
    target = torch.randint(-1, targets, (count, 2), dtype=torch.int32)
    edges = ops.Edges(source.to(device), target.to(device)[:, 1], sources, targets)
    assert_sorted(tree_leaves(edges), source.tolist(), target[:, 1].tolist(), sources, targets)


def check_edge_index(device, flips, loops):
    """A self-loop is dropped even if only the larger side has its node."""
    pairs = [*torch.randint(7, (600, 2)).tolist(), *[[8, 8]] * (loops is not None)]
    tensors = sort.from_edge_index(torch.tensor(pairs, device=device).T, 7, 9, flips, loops)
    if loops is not None:
        pairs = [[-1, -1] if a == b else [a, b] for a, b in pairs] + [[node, node] for node in range(loops)]
    assert_sorted(tensors, [pair[flips] for pair in pairs], [pair[not flips] for pair in pairs], 7, 9)


@pytest.mark.parametrize(("count", "sources", "targets"), [(0, 3, 2), (1, 1, 1), (600, 11, 7), (600, 2500, 5)])
def test_edges(device, count, sources, targets):
    check_edges(device, count, sources, targets)


def test_edges_on_several_threads(seven_threads):
    check_edges("cpu", 600, 11, 7)
    check_edges("cpu", 600, 2500, 5)
    check_edge_index("cpu", True, 7)


@pytest.mark.parametrize(("flips", "loops"), [(False, None), (True, 7), (False, 0)])
def test_an_edge_index(device, flips, loops):
    check_edge_index(device, flips, loops)


@pytest.mark.parametrize(
    ("pair", "loops", "message"),
    [
        ((0, -1), None, r"accelerate: edge_index must lie in \[0, 3\), got edge_index\[1, 1\] = -1"),
        ((3, 3), 2, r"accelerate: edge_index must lie in \[0, 3\), got edge_index\[0, 1\] = 3"),
        ((2, 0), 2, r"source must lie in \[-1, 2\), got source\[1\] = 2"),
        ((0, 1), 3, r"source must lie in \[-1, 2\), got source\[4\] = 2"),
    ],
)
@pytest.mark.parametrize("name", ["cpu", "portable"])
def test_an_edge_index_out_of_range(name, pair, loops, message):
    with ops.use_backend(name), pytest.raises(IndexError, match=message):
        sort.from_edge_index(torch.tensor([(1, 0), pair]).T, 2, 3, False, loops)


def outermost_aten_ops(function):
    with torch.profiler.profile() as profile:
        function()
    aten = [event for event in profile.events() if event.name.startswith("aten::")]
    return [event.name for event in aten if not (event.cpu_parent and event.cpu_parent.name.startswith("aten::"))]


@outside_interpreter
def test_a_gpu_sorts_with_eight_torch_ops():
    ids = torch.arange(30)
    with stand_in(counts_syncs=False):
        for nodes in (30, 5000):
            names = outermost_aten_ops(lambda nodes=nodes: ops.Edges(ids, ids, nodes, nodes))
            assert 0 < len(names) <= 8, names
