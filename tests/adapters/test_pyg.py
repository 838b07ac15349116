"""An accelerated model against its own copy on PyTorch Geometric's path."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from ops.adapters.pyg import accelerate
from tests.support.optional import needs

pyg = needs("torch_geometric")
nn = pyg.nn
pytestmark = pytest.mark.usefixtures("without_kernels", "pyg_at_any_size")
NODES = 12
EDGES = 50
WIDTH = 4

LAYERS = {
    "gcn": lambda **options: nn.GCNConv(WIDTH, 3, **options),
    "light": lambda **options: nn.LGConv(**options),
    "sage": lambda **options: nn.SAGEConv(WIDTH, 3, **options),
    "graph": lambda **options: nn.GraphConv(WIDTH, 3, **options),
    "gin": lambda **options: nn.GINConv(torch.nn.Linear(WIDTH, 3), train_eps=True, **options),
    "gat": lambda **options: nn.GATConv(WIDTH, 3, heads=2, dropout=0.3, **options),
    "gatv2": lambda **options: nn.GATv2Conv(WIDTH, 3, heads=2, dropout=0.3, **options),
    "transformer": lambda **options: nn.TransformerConv(WIDTH, 3, heads=2, dropout=0.3, **options),
    "appnp": lambda **options: nn.APPNP(2, 0.1, **options),
    "cheb": lambda **options: nn.ChebConv(WIDTH, 3, 3, **options),
}


def graph(sources=NODES, targets=NODES):
    """With repeats, self-loops, and a last node that has no edge."""
    edge_index = torch.stack([torch.randint(count - 1, (EDGES,)) for count in (sources, targets)])
    edge_index[:, [3, 9]] = 2
    return edge_index


def features(rows=NODES, width=WIDTH):
    return torch.randn(rows, width, requires_grad=True)


def outcome(model, *args, **kwargs):
    """The results and all gradients."""
    torch.manual_seed(1)
    result = model(*args, **kwargs)
    leaves = torch.utils._pytree.tree_leaves([args, kwargs, list(model.parameters())])
    wanted = [leaf for leaf in leaves if getattr(leaf, "requires_grad", False)]
    loss = (result[0] if isinstance(result, tuple) else result).sin().sum()
    return result, torch.autograd.grad(loss, wanted, materialize_grads=True)


def ops_of(function, *args, **kwargs):
    with torch.profiler.profile() as profile:
        function(*args, **kwargs)
    return [event.name.removeprefix("fanout::") for event in profile.events() if event.name.startswith("fanout::")]


def assert_kept(model, *args, fused=True, **kwargs):
    ours = accelerate(copy.deepcopy(model))
    for _ in range(2):
        assert_close(outcome(ours, *args, **kwargs), outcome(model, *args, **kwargs), rtol=1e-4, atol=1e-4)
    assert any(name.startswith("gather_reduce") for name in ops_of(ours, *args, **kwargs)) == fused
    return ours


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer(name):
    model = LAYERS[name]()
    ours = assert_kept(model, features(), graph())
    assert repr(ours) == repr(model)
    assert_close(ours.state_dict(), model.state_dict())
    assert_kept(model, features(), pyg.EdgeIndex(graph(), sparse_size=(NODES, NODES)))
    assert_kept(model, features(), graph()[:, :0])
    assert_kept(LAYERS[name](flow="target_to_source"), features(), graph(), fused=name != "gatv2")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gcn", {}),
        ("gcn", {"improved": True}),
        ("gcn", {"add_self_loops": False}),
        ("gcn", {"normalize": False}),
        ("light", {}),
        ("graph", {"aggr": "max"}),
        ("graph", {"aggr": "mean"}),
    ],
    ids=str,
)
def test_edge_weights_and_options(name, options):
    for weights in (None, (torch.rand(EDGES) + 0.5).requires_grad_()):
        assert_kept(LAYERS[name](**options), features(), graph(), weights)


@pytest.mark.parametrize("options", [{"concat": False, "bias": False}, {"residual": True}], ids=str)
def test_the_options_of_a_gat(options):
    model = LAYERS["gat"](**options)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    assert_kept(model, features(), graph())


@pytest.mark.parametrize("options", [{"normalize": True}, {"root_weight": False, "bias": False}, {"project": True}])
def test_the_options_of_a_sage(options):
    assert_kept(LAYERS["sage"](**options), features(), graph())


@pytest.mark.parametrize("layer", [nn.SAGEConv, nn.GraphConv])
def test_the_narrower_side_of_the_linear_map_is_gathered(layer):
    def gathered_width(width, needs_grad, aggr="mean", prepare=lambda model: None):
        model = accelerate(layer(WIDTH, width, aggr=aggr))
        prepare(model)
        with torch.profiler.profile(record_shapes=True) as profile:
            model(features().requires_grad_(needs_grad), graph())
        return next(event.input_shapes[0][1] for event in profile.events() if event.name.startswith("GatherReduce"))

    def hook(model):
        list(model.children())[1].register_forward_hook(lambda *args: None)

    assert [gathered_width(3, True), gathered_width(5, True), gathered_width(2, False)] == [3, WIDTH, 2]
    assert [gathered_width(3, True, "max"), gathered_width(3, True, prepare=hook)] == [WIDTH, WIDTH]


def test_a_cached_gcn_keeps_its_first_graph():
    model = LAYERS["gcn"](cached=True)
    ours = accelerate(copy.deepcopy(model))
    x = features()
    for edge_index in (graph(), graph()):
        assert_close(ours(x, edge_index), model(x, edge_index))


@pytest.mark.parametrize("name", ["sage", "graph", "gin", "gat", "gatv2", "transformer"])
def test_bipartite(name):
    assert_kept(LAYERS[name](), (features(), features(7)), graph(NODES, 7))
    if name not in ("gatv2", "transformer"):
        assert_kept(LAYERS[name](), (features(), None), graph(NODES, 7), size=(NODES, 7))


@pytest.mark.parametrize("name", ["gat", "gatv2", "transformer"])
def test_edge_attributes_and_returned_attention(name):
    assert_kept(LAYERS[name](edge_dim=2), features(), graph(), features(EDGES, 2), fused=name != "transformer")
    assert_kept(LAYERS[name](), features(), graph(), return_attention_weights=True)


@pytest.mark.parametrize("aggr", ["add", "mean", "max", "mul", "std", "softmax"])
def test_other_layers_aggregate_through_one_route(aggr):
    x = features()
    edge_index = graph()
    ours = assert_kept(nn.EdgeConv(torch.nn.Linear(2 * WIDTH, 3), aggr=aggr), x, edge_index, fused=False)
    assert set(ops_of(ours, x, edge_index)) == {"segment_reduce"}


class Doubled(nn.GCNConv):
    def message(self, x_j, edge_weight):
        return 2 * edge_weight[:, None] * x_j


class Shifted(nn.GCNConv):
    def forward(self, x, edge_index):
        return super().forward(x + 1, edge_index)


def test_subclasses_batches_sparse_matrices_hooks_and_explainers():
    x = features()
    edge_index = graph()
    assert_kept(Doubled(WIDTH, 3), x, edge_index)
    assert_kept(Shifted(WIDTH, 3), x, edge_index)
    assert_kept(LAYERS["gcn"](), torch.randn(2, NODES, WIDTH), edge_index)
    assert_kept(LAYERS["sage"](), x, pyg.utils.to_torch_coo_tensor(edge_index, size=NODES), fused=False)
    for name in ("gcn", "gat"):
        model = LAYERS[name]().eval()
        ours = accelerate(copy.deepcopy(model))
        plain = model(x, edge_index)
        handles = [each.register_message_forward_hook(lambda *args: 3 * args[-1]) for each in (model, ours)]
        assert_close(ours(x, edge_index), model(x, edge_index))
        handles[0].remove(), handles[1].remove()
        mask = torch.randn(EDGES)
        for each in (model, ours):
            pyg.explain.algorithm.utils.set_masks(each, mask, edge_index)
        assert_close(ours(x, edge_index), model(x, edge_index))
        pyg.explain.algorithm.utils.clear_masks(ours)
        assert_close(ours(x, edge_index), plain)
        assert "gather_reduce" in ops_of(ours, x, edge_index)


@pytest.mark.parametrize("wrong", [-1, NODES])
def test_an_index_out_of_range_is_an_error(wrong):
    edge_index = graph()
    edge_index[0, 0] = wrong
    with pytest.raises(IndexError, match="edge_index must lie in"):
        accelerate(LAYERS["sage"]())(features(), edge_index)


def test_copies_and_files_stay_accelerated_and_other_models_do_not_change():
    ours = accelerate(accelerate(nn.GAT(WIDTH, WIDTH, 2)))
    x = features()
    edge_index = graph()
    for same in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(same(x, edge_index), ours(x, edge_index))
        assert ops_of(same, x, edge_index).count("gather_reduce") == 2
    assert ops_of(nn.GAT(WIDTH, WIDTH, 2), x, edge_index) == []


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", ["gcn", "sage", "gin", "gat", "gatv2", "transformer"])
def test_compiled_as_one_graph_it_still_sorts_once(name):
    model = LAYERS[name]().eval()
    x = features()
    compiled = torch.compile(accelerate(copy.deepcopy(model)), backend="aot_eager", fullgraph=True)
    for edge_index in (graph(), graph()):
        assert_close(outcome(compiled, x, edge_index), outcome(model, x, edge_index), rtol=1e-4, atol=1e-4)
    assert "route" not in ops_of(compiled, x, edge_index)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", ["gcn", "gat"])
def test_compiled_with_values_on_its_edges_it_still_sorts_once(name):
    model = (LAYERS[name](edge_dim=1) if name == "gat" else LAYERS[name]()).eval()
    compiled = torch.compile(accelerate(copy.deepcopy(model)), backend="aot_eager", fullgraph=True)
    args = (features(), graph(), (torch.rand(EDGES) + 0.5).requires_grad_())
    assert_close(outcome(compiled, *args), outcome(model, *args), rtol=1e-4, atol=1e-4)
    assert "route" not in ops_of(compiled, *args)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GAT"])
def test_on_inductor_with_graphs_of_changing_sizes(name):
    model = getattr(nn, name)(WIDTH, WIDTH, 2)
    compiled = torch.compile(accelerate(copy.deepcopy(model)), fullgraph=True, dynamic=True)
    for nodes in (NODES, NODES + 5):
        x = features(nodes)
        edge_index = graph(nodes, nodes)[:, : 2 * nodes].contiguous()
        for _ in range(2):
            assert_close(outcome(compiled, x, edge_index), outcome(model, x, edge_index), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["gine", "rgcn"])
def test_compiled_layers_that_read_their_edges(name):
    model = nn.GINEConv(torch.nn.Linear(WIDTH, 3)) if name == "gine" else nn.RGCNConv(WIDTH, 3, 3)
    torch.compiler.reset()
    ours = torch.compile(accelerate(copy.deepcopy(model)), backend="aot_eager", fullgraph=True, dynamic=True)
    for edges in (EDGES, EDGES - 7):
        of_edges = features(edges) if name == "gine" else torch.randint(3, (edges,))
        args = (features(), graph()[:, :edges].clone(), of_edges)
        assert_close(outcome(ours, *args), outcome(model, *args), rtol=1e-4, atol=1e-4)


def test_export():
    model = LAYERS["gcn"]()
    x = features()
    exported = torch.export.export(accelerate(copy.deepcopy(model)), (x, graph())).module()
    edge_index = graph()
    assert_close(exported(x, edge_index), model(x, edge_index))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["gcn", "sage", "gat"])
def test_a_jit_trace_holds_for_other_graphs(name):
    model = LAYERS[name]().eval()
    traced = torch.jit.trace(accelerate(copy.deepcopy(model)), (features(), graph()))
    x = features(NODES + 5)
    edge_index = graph(NODES + 5, NODES + 5)
    assert_close(traced(x, edge_index), model(x, edge_index))


@pytest.mark.parametrize("name", ["gcn", "gat"])
def test_self_loops_reach_past_the_sizes_of_an_edge_index(name):
    assert_kept(LAYERS[name](), features(), pyg.EdgeIndex(graph(), sparse_size=(NODES - 1, NODES - 1)))
