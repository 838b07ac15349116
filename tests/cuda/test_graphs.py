"""On a GPU a remembered sort is never used for other edges, and no graph costs a sync."""

import copy
import ctypes

import pytest
import torch
from torch.testing import assert_close

from ops.adapters.pyg import accelerate
from tests.support.compiled import outside_interpreter
from tests.support.driver import stand_in
from tests.support.optional import needs
from tests.support.pyg import sorting_pays

pyg = needs("torch_geometric")
NODES = 30
EDGES = 300
WIDTH = 4


def graph():
    return torch.randint(NODES, (2, EDGES))


class ThreeGraphs(torch.nn.Module):
    """Inductor writes all three into one buffer."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(pyg.nn.SAGEConv(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, edge_index, scores):
        for layer, score in zip(self.layers, scores, strict=True):
            x = layer(x, edge_index[:, score.topk(200).indices])
        return x


@sorting_pays(True)
def three_graphs(device):
    theirs = ThreeGraphs().to(device)
    ours = torch.compile(accelerate(copy.deepcopy(theirs)), fullgraph=True)
    with torch.no_grad():
        for _ in range(2):
            inputs = [each.to(device) for each in (torch.randn(NODES, WIDTH), graph(), torch.randn(3, EDGES))]
            assert_close(ours(*inputs), theirs(*inputs))


def test_compiled_layers_each_get_their_own_graph(run_on_cuda):
    run_on_cuda(three_graphs)


@sorting_pays(True)
def counted_edits(device):
    theirs = pyg.nn.SAGEConv(WIDTH, WIDTH).to(device)
    ours = accelerate(copy.deepcopy(theirs))
    x = torch.randn(NODES, WIDTH, device=device)
    for mode in (torch.no_grad, torch.inference_mode):
        for wrap in (lambda index: index, pyg.EdgeIndex):
            with mode():
                edge_index = wrap(graph().to(device))
                for _ in range(2):
                    assert_close(ours(x, edge_index), theirs(x, edge_index))
                    edge_index.copy_(graph())
    edge_index = graph().to(device)
    for _ in range(2):
        assert_close(ours(x, edge_index), theirs(x, edge_index))
        edge_index.data = graph().to(device)
        assert_close(ours(x, edge_index), theirs(x, edge_index))
        edge_index.data.copy_(graph())
        torch.autograd.graph.increment_version(edge_index)


def test_edits_that_torch_counts_and_those_of_inference_tensors(run_on_cuda):
    run_on_cuda(counted_edits)


WRITES = {
    "data": lambda index, other: index.data.copy_(other),
    "DLPack": lambda index, other: torch.from_dlpack(index).copy_(other),
    "a replay or another library": lambda index, other: ctypes.memmove(index.data_ptr(), other.data_ptr(), 8 * EDGES),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATv2Conv"])
@outside_interpreter
@sorting_pays(True)
def test_a_write_that_torch_does_not_count_is_an_error(name, write):
    """The last layer is not fused, and remembers the route of its aggregation."""
    options = {"add_self_loops": False} if name == "GATv2Conv" else {}
    layer = accelerate(getattr(pyg.nn, name)(WIDTH, WIDTH, flow="target_to_source", **options))
    x = torch.randn(NODES, WIDTH)
    edge_index = graph()
    with stand_in():
        layer(x, edge_index)
        WRITES[write](edge_index, graph())
        with pytest.raises(RuntimeError, match="overwritten without torch counting"):
            layer(x, edge_index)


LAYERS = {
    "GCN": lambda: (pyg.nn.GCN(WIDTH, WIDTH, 2), {}),
    "GCN with weights": lambda: (pyg.nn.GCN(WIDTH, WIDTH, 2), {"edge_weight": torch.rand(EDGES)}),
    "GAT": lambda: (pyg.nn.GAT(WIDTH, WIDTH, 2, heads=2), {}),
    "GAT with attributes": lambda: (
        pyg.nn.GAT(WIDTH, WIDTH, 2, edge_dim=WIDTH),
        {"edge_attr": torch.rand(EDGES, WIDTH)},
    ),
    "GraphSAGE": lambda: (pyg.nn.GraphSAGE(WIDTH, WIDTH, 2), {}),
    "GIN": lambda: (pyg.nn.GIN(WIDTH, WIDTH, 2), {}),
    "GATv2": lambda: (pyg.nn.GAT(WIDTH, WIDTH, 2, heads=2, v2=True), {}),
    "GINE": lambda: (pyg.nn.GINEConv(torch.nn.Linear(WIDTH, WIDTH)), {"edge_attr": torch.rand(EDGES, WIDTH)}),
    "RGCN": lambda: (pyg.nn.RGCNConv(WIDTH, WIDTH, 3), {"edge_type": torch.randint(3, (EDGES,))}),
}


@pytest.mark.parametrize("name", LAYERS)
@outside_interpreter
@sorting_pays(True)
def test_no_graph_costs_a_sync_and_a_known_one_is_not_sorted(name):
    model, options = LAYERS[name]()
    x = torch.randn(NODES, WIDTH)
    edge_index = graph()

    def launches_of_a_step():
        before = device.launches
        model(x, edge_index, **options).sum().backward()
        return device.launches - before

    accelerate(model)
    with stand_in() as device:
        first = launches_of_a_step()
        assert launches_of_a_step() <= first - 2
        with device.capturing():
            assert launches_of_a_step() >= first  # A replay must sort the edges of its own day.
        with torch.inference_mode():
            model(x, graph(), **options)
    assert device.reads == [], device.reads
