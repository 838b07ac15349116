"""What `accelerate` remembers of a graph, and for how long."""

import copy
import gc

import pytest
import torch
from torch.testing import assert_close

from ops.adapters.pyg import accelerate, memory
from tests.support.optional import needs

nn = needs("torch_geometric").nn
pytestmark = pytest.mark.usefixtures("without_kernels", "pyg_at_any_size")
NODES = 12
WIDTH = 4


def held_bytes():
    return sum(entry.nbytes for entry in memory._entries.copy().values())


def graph(edges=50):
    return torch.randint(NODES, (2, edges))


def sorts_in(function, *args):
    with torch.profiler.profile() as profile:
        function(*args)
    return [event.name for event in profile.events()].count("fanout::sort_edge_index")


@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GAT"])
def test_one_sort_serves_all_layers_steps_and_modes_until_the_graph_changes(name):
    model = getattr(nn, name)(WIDTH, WIDTH, 2)
    x = torch.randn(NODES, WIDTH)
    edge_index = graph()
    ours = accelerate(copy.deepcopy(model))
    with torch.inference_mode():
        assert sorts_in(ours, x, edge_index) == 1
    with torch.device("cpu"):
        assert sorts_in(lambda: ours(x, edge_index).sum().backward()) == 0
    for edit in (lambda: edge_index[0, :9].zero_(), lambda: edge_index.numpy()[1].sort()):
        edit()
        assert_close(ours(x, edge_index), model(x, edge_index))
    x = torch.randn(NODES + 1, WIDTH)
    assert_close(ours(x, edge_index), model(x, edge_index))


def test_a_dropped_graph_is_not_held():
    ours = accelerate(nn.GCN(WIDTH, WIDTH, 2))
    edge_index = graph()
    gc.collect()
    before = held_bytes()
    ours(torch.randn(NODES, WIDTH), edge_index).sum().backward()
    assert held_bytes() > before
    del edge_index
    assert held_bytes() == before


def live_bytes():
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.layout == torch.strided]
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors if tensor.is_cpu})


def test_many_graphs_stay_within_the_budget():
    ours = accelerate(nn.GCNConv(WIDTH, WIDTH))
    x = torch.randn(NODES, WIDTH)
    graphs = [graph(20_000) for _ in range(60)]
    gc.collect()
    before = live_bytes()
    for edge_index in graphs:
        ours(x, edge_index)
        with torch.inference_mode():
            ours(x, edge_index)
    assert memory.BUDGET_BYTES / 2 < live_bytes() - before <= memory.BUDGET_BYTES
    assert [sorts_in(ours, x, graphs[number]) for number in (-1, 0)] == [0, 1]


def test_a_graph_beyond_the_budget_is_remembered_with_its_other_edge_types(monkeypatch):
    monkeypatch.setattr(memory, "BUDGET_BYTES", 1000)
    ours = accelerate(nn.SAGEConv(WIDTH, WIDTH))
    x = torch.randn(NODES, WIDTH)
    graphs = [graph(edges) for edges in (900, 300, 800, 20, 700)]
    assert [sorts_in(lambda: [ours(x, each) for each in graphs]) for _ in range(2)] == [5, 0]


def test_a_remembered_buffer_can_be_swapped(request):
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    torch.__future__.set_swap_module_params_on_conversion(True)
    theirs = nn.GCNConv(WIDTH, WIDTH)
    x = torch.randn(NODES, WIDTH)
    ours = accelerate(copy.deepcopy(theirs))
    ours.register_buffer("edges", graph())
    with torch.no_grad():
        ours(x, ours.edges)
    other = graph()
    ours.load_state_dict(theirs.state_dict() | {"edges": other})
    assert_close(ours(x, ours.edges), theirs(x, other))
