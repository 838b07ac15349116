"""Every layer and aggregation of PyG, each way forced, against its own values and gradients."""

import copy
import pickle
import re

import pytest
import torch
from torch.nn import Linear
from torch.testing import assert_close

from ops.adapters.pyg import accelerate, report
from tests.support.process import ROOT
from tests.support.pyg import sorting_pays

from .test_pyg import EDGES, NODES, WIDTH, features, graph, nn, ops_of, pyg

pytestmark = pytest.mark.usefixtures("without_kernels")
W = WIDTH
METADATA = (["a"], [("a", "to", "a")])

INPUTS = {
    "x": features,
    "e": graph,
    "w": lambda: (torch.rand(EDGES) + 0.5).requires_grad_(),
    "a": lambda: features(EDGES),
    "p": lambda: features(NODES, 3),
    "r": lambda: torch.randint(3, (EDGES,)),
    "n": lambda: torch.randint(2, (NODES,)),
    "l": lambda: torch.randn(NODES, 2, W, requires_grad=True),
    "0": lambda: None,
    "i": lambda: torch.randint(NODES, (NODES,)),
    "b": lambda: (features(), features(NODES - 1)),
    "X": lambda: {"a": features()},
    "E": lambda: {("a", "to", "a"): graph()},
    "m": lambda: torch.stack([torch.randint(NODES, (4 * NODES,)), torch.arange(NODES).repeat_interleave(4)]),
}

# The class, its arguments and options, the letters of its inputs, and the path that it takes.
CASES = [
    ("AGNNConv", (), {}, "xe", "fused"),
    ("AntiSymmetricConv", (W,), {}, "xe", "fused"),
    ("APPNP", (2, 0.1), {}, "xew", "fused"),
    ("APPNP", (2, 0.1), {"dropout": 0.3}, "xe", "fused"),
    ("APPNP", (2, 0.1), {"cached": True}, "xe", "fused"),
    ("ARMAConv", (W, 3, 2, 2), {}, "xew", "fused"),
    ("CGConv", (W, W), {}, "xea", "routed"),
    ("ChebConv", (W, 3, 3), {}, "xew", "fused"),
    ("ClusterGCNConv", (W, 3), {}, "xe", "fused"),
    ("DirGNNConv", (nn.GCNConv(W, 3),), {}, "xe", "fused"),
    ("DNAConv", (W,), {}, "le", "routed"),
    ("EdgeConv", (Linear(2 * W, 3),), {}, "xe", "routed"),
    ("EGConv", (W, 8), {"aggregators": ["sum", "mean"], "num_heads": 2}, "xe", "fused"),
    ("EGConv", (W, 8), {"num_heads": 2}, "xe", "fused"),
    ("EGConv", (W, 8), {"aggregators": ["max", "std"], "num_heads": 2}, "xe", "PyG"),
    ("FAConv", (W,), {"dropout": 0.3}, "xxe", "fused"),
    ("FastRGCNConv", (W, 6, 3), {}, "xer", "fused"),
    ("FastRGCNConv", (W, 6, 3), {"num_blocks": 2, "aggr": "add"}, "xer", "fused"),
    ("FastRGCNConv", (NODES, 6, 3), {"num_bases": 2}, "0er", "fused"),
    ("FeaStConv", (W, 3, 2), {}, "xe", "routed"),
    ("FiLMConv", (W, 3), {}, "xe", "fused"),
    ("GATConv", (W, 3, 2), {"add_self_loops": False, "edge_dim": W}, "xea", "fused"),
    ("GatedGraphConv", (W, 2), {}, "xew", "fused"),
    ("GATv2Conv", (W, 3, 2), {"share_weights": True, "concat": False, "residual": True}, "xe", "fused"),
    ("GATv2Conv", (W, 3, 2), {"add_self_loops": False, "edge_dim": 1, "negative_slope": 0.5}, "bew", "fused"),
    ("GCN2Conv", (W, 0.1), {}, "xxew", "fused"),
    ("GCNConv", (W, 3), {"aggr": "max"}, "xew", "fused"),
    ("GENConv", (W, W), {}, "xea", "routed"),
    ("GeneralConv", (W, 3), {"attention": True}, "xe", "routed"),
    ("GINConv", (Linear(W, 3),), {}, "xe", "fused"),
    ("GINEConv", (Linear(W, 3),), {}, "xea", "fused"),
    ("GINEConv", (Linear(W, 3),), {"edge_dim": W, "aggr": "mean"}, "bea", "fused"),
    ("GMMConv", (W, 3, W, 2), {}, "xea", "routed"),
    ("GPSConv", (W, nn.GINConv(Linear(W, W))), {}, "xe", "fused"),
    ("GraphConv", (W, 8), {}, "xew", "fused"),
    ("HANConv", (W, 4, METADATA, 2), {}, "XE", "fused"),
    ("HEATConv", (W, 3, 2, 3, 2, W, 2), {}, "xenra", "routed"),
    ("HeteroConv", ({METADATA[1][0]: nn.SAGEConv(W, 3)},), {}, "XE", "fused"),
    ("HGTConv", (W, 4, METADATA, 2), {}, "XE", "fused"),
    ("HypergraphConv", (W, 3), {}, "xe", "fused"),
    ("LEConv", (W, 3), {}, "xew", "routed"),
    ("LGConv", (), {}, "xe", "fused"),
    ("MeshCNNConv", (W, 3), {}, "xm", "routed"),
    ("MFConv", (W, 3), {}, "xe", "fused"),
    ("MixHopConv", (W, 3), {}, "xew", "fused"),
    ("NNConv", (W, 3, Linear(W, 3 * W)), {}, "xea", "routed"),
    ("PDNConv", (W, 3, W, 5), {}, "xea", "fused"),
    ("PNAConv", (W, 4, ["mean", "max", "std"], ["amplification"], torch.ones(5)), {}, "xe", "routed"),
    ("PointGNNConv", (Linear(W, 3), Linear(W + 3, 5), Linear(5, W)), {}, "xpe", "routed"),
    ("PointNetConv", (Linear(W + 3, 3),), {}, "xpe", "routed"),
    ("PointTransformerConv", (W, 3), {}, "xpe", "routed"),
    ("PPFConv", (Linear(W + 4, 3),), {}, "xppe", "routed"),
    ("ResGatedGraphConv", (W, 3), {}, "xe", "fused"),
    ("RGATConv", (W, 3, 3), {}, "xer", "routed"),
    ("RGCNConv", (W, 6, 3), {}, "xer", "fused"),
    ("RGCNConv", (W, 6, 5), {"num_bases": 2, "aggr": "max", "root_weight": False}, "ber", "fused"),
    ("RGCNConv", (W, 6, 2), {"num_blocks": 2, "flow": "target_to_source"}, "xer", "fused"),
    ("RGCNConv", (NODES, 6, 3), {}, "0er", "fused"),
    ("RGCNConv", (NODES, 6, 3), {"num_bases": 2, "aggr": "add"}, "ier", "fused"),
    ("SAGEConv", (W, 3), {"aggr": ["sum", "mean", "max", "min", "var", "std"]}, "xe", "fused"),
    ("SAGEConv", (W, 3), {"aggr": ["mean", "softmax", "mul"]}, "xe", "routed"),
    ("SGConv", (W, 3, 2), {}, "xe", "fused"),
    ("SignedConv", (W, 3, True), {}, "xee", "fused"),
    ("SimpleConv", (), {"combine_root": "self_loop"}, "xew", "fused"),
    ("SSGConv", (W, 3, 0.1, 2), {}, "xew", "fused"),
    ("SuperGATConv", (W, 3, 2), {}, "xee", "routed"),
    ("TAGConv", (W, 3), {}, "xew", "fused"),
    ("TransformerConv", (W, 3, 2), {"beta": True}, "be", "fused"),
    ("WLConvContinuous", (), {}, "xew", "fused"),
]
NEED_OTHER_LIBRARIES = {"DynamicEdgeConv", "FusedGATConv", "GravNetConv", "PANConv", "SplineConv", "XConv"}
PASS_NO_MESSAGES = {"MessagePassing", "WLConv"}


def trained(model, args):
    leaves = torch.utils._pytree.tree_leaves([args, list(model.parameters())])
    return [leaf for leaf in leaves if getattr(leaf, "requires_grad", False)]


def outcome(model, *args, create_graph=False, **kwargs):
    torch.manual_seed(1)
    results = torch.utils._pytree.tree_leaves(model(*args, **kwargs))
    loss = sum(each.sin().sum() for each in results)
    return results, torch.autograd.grad(loss, trained(model, args), create_graph=create_graph, materialize_grads=True)


def test_no_layer_is_left_out():
    others = {name for name in nn.conv.__all__ if not name.startswith("CuGraph")} - {case[0] for case in CASES}
    assert others <= NEED_OTHER_LIBRARIES | PASS_NO_MESSAGES


@pytest.mark.parametrize(("name", "args", "options", "inputs", "path"), CASES, ids=[case[0] for case in CASES])
def test_a_layer(name, args, options, inputs, path):
    theirs = getattr(nn, name)(*copy.deepcopy(args), **options)
    ours = accelerate(copy.deepcopy(theirs))
    inputs = [INPUTS[letter]() for letter in inputs]
    expected = outcome(theirs, *inputs)
    with sorting_pays(True):
        assert_close(outcome(ours, *inputs), expected, rtol=1e-4, atol=1e-4)
    assert {row.path for row in report(ours) if row.layer.endswith("Conv") or row.layer == name} == {path}
    with sorting_pays(False):
        assert_close(outcome(ours, *inputs), expected, rtol=0, atol=0)
    assert {row.path for row in report(ours)} == {"PyG"}


def strided_doubles(tensor):
    if not tensor.is_floating_point():
        return tensor
    return torch.stack([tensor, tensor], -1).detach().double()[..., 0].requires_grad_()


def second_derivatives(model, *args):
    _, gradients = outcome(model, *args, create_graph=True)
    loss = sum(each.square().sum() for each in gradients)
    return torch.autograd.grad(loss, trained(model, args), materialize_grads=True)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "args", "options", "inputs", "path"), CASES, ids=[case[0] for case in CASES])
def test_the_second_derivatives_of_a_pickled_layer_on_strided_doubles(name, args, options, inputs, path):
    if name == "GPSConv":
        pytest.skip("torch's attention has no second derivative")
    theirs = getattr(nn, name)(*copy.deepcopy(args), **options).double()
    ours = pickle.loads(pickle.dumps(accelerate(copy.deepcopy(theirs))))
    inputs = torch.utils._pytree.tree_map_only(torch.Tensor, strided_doubles, [INPUTS[letter]() for letter in inputs])
    expected = second_derivatives(theirs, *inputs)  # Those of a PPFConv are NaN at self-loops.
    with sorting_pays(True):
        assert_close(second_derivatives(ours, *inputs), expected, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("width", [4, 32])
@pytest.mark.parametrize("name", ["SAGEConv", "GINConv", "EdgeConv", "TransformerConv"])
def test_a_small_int32_graph_gives_what_its_int64_twin_does(name, width):
    """PyG's own path does not, on torch 2.14."""
    arguments = {"GINConv": [Linear(width, 3)], "EdgeConv": [Linear(2 * width, width)]}
    theirs = getattr(nn, name)(*arguments.get(name, (width, width)))
    ours = accelerate(copy.deepcopy(theirs))
    x = features(NODES, width)
    edge_index = graph()
    assert_close(outcome(ours, x, edge_index.int()), outcome(theirs, x, edge_index), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "edges", "width", "path"),
    [
        ("SAGEConv", 1600, 64, "PyG"),
        ("SAGEConv", 20_000, 64, "fused"),
        ("SAGEConv", 40_000, 2, "fused"),
        ("SAGEConv", 40_000, 1, "PyG"),
        ("GCNConv", 500, 64, "PyG"),
        ("GCNConv", 1600, 64, "fused"),
        ("GCNConv", 40_000, 1, "fused"),
        ("GATv2Conv", 500, 64, "PyG"),
        ("GATv2Conv", 1600, 64, "fused"),
        ("LEConv", 20_000, 64, "PyG"),
        ("LEConv", 60_000, 64, "routed"),
    ],
)
def test_the_path_follows_the_size(name, edges, width, path):
    layer = accelerate(getattr(nn, name)(width, width))
    layer(features(NODES, width), torch.randint(NODES, (2, edges)))
    assert report(layer)[0].path == path


def test_schnet_on_forces():
    def neighbours(positions, batch):
        return edge_index, (positions[edge_index[0]] - positions[edge_index[1]] + 0.1).norm(dim=-1)

    def gradients(model):
        (forces,) = torch.autograd.grad(model(atoms, positions).sum(), positions, create_graph=True)
        return torch.autograd.grad(forces.square().sum(), [*model.parameters()], materialize_grads=True)

    edge_index = graph()
    atoms = torch.randint(1, 9, (NODES,))
    positions = features(NODES, 3)
    theirs = nn.SchNet(8, 8, 2, 5, interaction_graph=neighbours)
    ours = accelerate(copy.deepcopy(theirs))
    with sorting_pays(True):
        assert_close(gradients(ours), gradients(theirs), rtol=1e-3, atol=1e-4)
    assert [row.path for row in report(ours) if row.layer == "CFConv"] == ["fused"] * 2


AGGREGATIONS = ["sum", "mean", "max", "min", "var", "std", "softmax", "powermean"]


def aggregation(name):
    return nn.MultiAggregation(name) if isinstance(name, list) else nn.resolver.aggregation_resolver(name)


@pytest.mark.parametrize("bounds", ["index", "ptr", "index ptr", "Index"])
@pytest.mark.parametrize("name", [*AGGREGATIONS, AGGREGATIONS], ids=str)
def test_an_aggregation(name, bounds):
    index = torch.tensor([0, 0, 0, 2, 3, 3, 3, 3])
    given = {"index": index, "ptr": torch.tensor([0, 3, 3, 4, 8, 8]), "Index": pyg.Index(index, dim_size=5)}
    options = {key.lower(): given[key] for key in bounds.split()} | {"dim_size": 5}
    theirs = aggregation(name)
    ours = accelerate(copy.deepcopy(theirs))
    x = features(8)
    for pays in (True, False):
        with sorting_pays(pays):
            assert_close(outcome(ours, x, **options), outcome(theirs, x, **options), rtol=1e-4, atol=1e-4)
        assert [row.path for row in report(ours)] == ["routed" if pays or bounds == "ptr" else "PyG"]
    if "ptr" in bounds:
        with sorting_pays(True):
            assert set(ops_of(ours, x, **options)) == {"segment_reduce"}


def test_a_maximum_by_ptr_treats_infinity_as_pyg_does():
    x = torch.tensor([[torch.inf], [1.0], [2.0]])
    ptr = torch.tensor([0, 2, 2, 3])
    assert_close(accelerate(nn.MaxAggregation())(x, ptr=ptr), nn.MaxAggregation()(x, ptr=ptr))


@pytest.mark.parametrize("name", ["GraphConv", "GINConv", "GATv2Conv", "EdgeConv"])
def test_a_sorted_edge_index(name):
    theirs = getattr(nn, name)(*{"GINConv": [Linear(W, 3)], "EdgeConv": [Linear(2 * W, 3)]}.get(name, (W, 8)))
    ours = accelerate(copy.deepcopy(theirs))
    edge_index, _ = pyg.EdgeIndex(graph(), sparse_size=(NODES, NODES)).sort_by("col")
    x = features()
    with sorting_pays(True):
        assert_close(outcome(ours, x, edge_index), outcome(theirs, x, edge_index.as_tensor()), rtol=1e-4, atol=1e-4)
    assert report(ours)[0].path == ("routed" if name == "EdgeConv" else "fused")


def test_the_manuals_snippet_prints_the_manuals_report(capsys):
    """Neither way is forced. Its block is marked `py`, as the other blocks must also run without PyG."""
    page = (ROOT / "docs/graphs.md").read_text(encoding="utf-8")
    ((code, printed),) = re.findall(r"```py\n(.*?)```\s+```text\n(.*?)```", page, re.DOTALL)
    exec(code, {"__name__": __name__})
    assert capsys.readouterr().out == printed
