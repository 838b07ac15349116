"""What ran on a model before `accelerate` runs after it, and NaNs go where they went."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch
from torch.nn.utils import parametrize
from torch.testing import assert_close

import ops
from ops.adapters.pyg import accelerate
from tests.support.optional import needs
from tests.support.process import python

from .test_pyg import EDGES, LAYERS, NODES, WIDTH, assert_kept, features, graph, nn, ops_of, outcome

edge_values = needs("ops.adapters.pyg.edge_values")
node_scores = needs("ops.adapters.pyg.node_scores")
pytestmark = [
    pytest.mark.usefixtures("without_kernels", "pyg_at_any_size"),
    pytest.mark.filterwarnings("ignore:.*torch.jit"),
]
needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
RELEASED = Path(__file__).parents[1] / "released/v2/accelerated-layers.pt"

VARIANTS = LAYERS | {
    "gcn-max": lambda: LAYERS["gcn"](aggr="max"),
    "sage-rootless": lambda: LAYERS["sage"](root_weight=False),
    "sage-max": lambda: LAYERS["sage"](root_weight=False, aggr="max"),
    "sage-frozen": lambda: LAYERS["sage"](aggr="max").requires_grad_(False),
    "gin-max": lambda: nn.GINConv(torch.nn.Linear(WIDTH, 3), aggr="max"),
    "edge": lambda: nn.EdgeConv(torch.nn.Linear(2 * WIDTH, 3)),
}


def is_accelerated(model, *args):
    return any("reduce" in name for name in ops_of(model, *args))


def assert_same(model, *args):
    found = outcome(accelerate(copy.deepcopy(model)), *args)
    assert_close(found, outcome(model, *args), rtol=1e-4, atol=1e-4, equal_nan=True)
    return found


@pytest.fixture(params=["readable", "unreadable"])
def on_any_device(request, monkeypatch):
    """Also the branches for values that would cost a sync to read."""
    if request.param == "unreadable":
        for module in (edge_values, node_scores):
            monkeypatch.setattr(module, "is_readable", lambda tensor: False)


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "cheb"])
def test_a_users_own_edges_are_refused(name):
    """They lack the layer's self-loops and norm."""
    with pytest.raises(TypeError, match="edge_index must be a Tensor"):
        accelerate(LAYERS[name]())(features(), ops.Edges(*graph(), NODES, NODES))


@pytest.mark.usefixtures("on_any_device")
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", [*LAYERS, "sage-rootless"])
def test_a_node_that_is_no_source_spoils_what_it_does_in_pyg(name, value):
    x = features().detach()
    x[-1, 1] = value
    model = VARIANTS[name]().eval()
    model.register_forward_hook(lambda module, args, result: result[:-1])  # The node is not in the loss either.
    assert_same(model, x.requires_grad_(), graph())


@pytest.mark.usefixtures("on_any_device")
@pytest.mark.parametrize("name", ["gat", "transformer"])
def test_a_nan_gradient_stays_in_its_head(name):
    model = LAYERS[name]().eval()
    model.register_forward_hook(lambda module, args, result: result * torch.tensor([math.nan, 1, 1, 1, 1, 1]))
    _, grads = assert_same(model, features().detach(), graph())
    assert all(grad.view(2, -1)[1].isfinite().all() for grad in grads)


@pytest.mark.usefixtures("on_any_device")
def test_the_derivatives_of_node_scores():
    values = torch.randn(5, 3, 4, dtype=torch.float64, requires_grad=True)
    vectors = torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True)
    assert_close(node_scores.node_scores(values, vectors), (values[:, None] * vectors).sum(-1).unbind(1))
    assert torch.autograd.gradcheck(node_scores.node_scores, (values, vectors), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(node_scores.node_scores, (values, vectors), fast_mode=True)
    assert [side.shape for side in node_scores.node_scores(values[:0], vectors)] == [(0, 3)] * 2


@pytest.mark.usefixtures("on_any_device")
@pytest.mark.parametrize("name", ["gat", "transformer"])
def test_an_overflow_stays_in_its_head(name):
    model = LAYERS[name]().eval()
    with torch.no_grad():
        (model.lin if name == "gat" else model.lin_key).weight[0] = 3e38
    result, _ = assert_same(model, (features().detach().abs() + 1).requires_grad_(), graph())
    assert result[:, :3].isnan().any()
    assert result[:, 3:].isfinite().all()


@pytest.mark.parametrize("fill_value", ["mean", "max", "add", 0.5, torch.tensor([1.0, 2.0])], ids=str)
def test_the_attributes_of_replaced_self_loops_count_for_nothing(fill_value):
    attributes = torch.randn(EDGES, 2)
    attributes[3] = math.nan
    assert_kept(LAYERS["gat"](edge_dim=2, fill_value=fill_value), features(), graph(), attributes.requires_grad_())


@pytest.mark.parametrize("options", [{}, {"add_self_loops": False}, {"flow": "target_to_source"}], ids=str)
def test_weights_that_sum_to_zero(options):
    edge_index = graph()
    weights = (torch.rand(EDGES) + 0.5).masked_fill((edge_index == 2).any(0), 0)
    assert_same(LAYERS["gcn"](**options), features(), edge_index, weights.requires_grad_())


@pytest.mark.parametrize("name", VARIANTS)
def test_inputs_and_results_may_be_edited_where_pygs_may(name):
    def edited(model, what):
        x = start * 1
        result = model(x, edge_index, *weights)
        (x if what == "input" else result).mul_(2)
        return torch.autograd.grad(result.sin().sum(), start)

    model = VARIANTS[name]().eval()
    ours = accelerate(copy.deepcopy(model))
    start = features()
    edge_index = graph()
    weights = [torch.rand(EDGES, requires_grad=True)] if name in ("light", "gcn", "graph") else []
    for what in ("input", "result"):
        try:
            expected = edited(model, what)
        except RuntimeError:
            assert what == "input" or name == "edge"
        else:
            assert_close(edited(ours, what), expected)


@pytest.mark.parametrize("aggr", ["sum", "max"])
@pytest.mark.parametrize("is_trained", [False, True])
def test_edge_weights_may_be_edited_if_the_features_need_no_gradient(aggr, is_trained):
    def edited(model):
        weights = start * 1
        result = model(x, edge_index, weights)
        weights.mul_(2)
        return torch.autograd.grad(result.sin().sum(), [model.lin_rel.weight, *[start] * is_trained])

    model = nn.GraphConv(WIDTH, 1, aggr)
    x = features().detach()
    edge_index = graph()
    start = torch.rand(EDGES, requires_grad=is_trained)
    assert_close(edited(accelerate(copy.deepcopy(model))), edited(model), rtol=1e-4, atol=1e-4)


def test_the_attributes_of_no_edges_may_be_edited():
    model = accelerate(LAYERS["gat"](edge_dim=2, add_self_loops=False))
    attributes = torch.randn(0, 2)
    result = model(features(), graph()[:, :0], attributes)
    attributes += 1
    result.sum().backward()
    assert model.lin_edge.weight.grad is None


def test_computed_edge_attributes_may_be_edited():
    def edited(model):
        attributes = start * 1
        result = model(x, edge_index, attributes)
        attributes += 1
        return torch.autograd.grad(result.sin().sum(), [x, start])

    model = nn.GINEConv(torch.nn.Linear(WIDTH, 3))
    x = features()
    edge_index = graph()
    start = features(EDGES)
    assert_close(edited(accelerate(copy.deepcopy(model))), edited(model), rtol=1e-4, atol=1e-4)


def test_returned_attention_may_be_edited_under_dropout():
    x = features()
    result, (_, attention) = accelerate(LAYERS["transformer"]())(x, graph(), None, True)
    attention.zero_()
    assert torch.autograd.grad(result.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("name", [*LAYERS, "edge"])
def test_forward_mode(name):
    model = VARIANTS[name]().eval()
    edge_index = graph()
    point = (features().detach(),), (torch.randn(NODES, WIDTH),)
    ours = accelerate(copy.deepcopy(model))
    assert_close(*(torch.func.jvp(lambda x, each=each: each(x, edge_index), *point) for each in (ours, model)))


@pytest.mark.parametrize("accelerates_first", [False, True])
def test_parametrizations_come_and_go(accelerates_first):
    layer = LAYERS["gat"]().eval()
    args = (features(), graph())
    expected = copy.deepcopy(layer)
    expected.att_src.data.tanh_()
    parametrize.register_parametrization(accelerate(layer) if accelerates_first else layer, "att_src", torch.nn.Tanh())
    same = copy.deepcopy(accelerate(layer))
    assert_close(same(*args), expected(*args))
    assert is_accelerated(same, *args)
    parametrize.remove_parametrizations(layer, "att_src")
    for each in (layer, pickle.loads(pickle.dumps(layer))):
        assert_close(each(*args), expected(*args))
        assert is_accelerated(each, *args)


def test_parameters_may_be_swapped():
    model = nn.GAT(WIDTH, WIDTH, 2)
    ours = accelerate(nn.GAT(WIDTH, WIDTH, 2))
    args = (features(), graph())
    ours(*args).sum().backward()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        ours.load_state_dict(model.state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_close(ours(*args), model(*args))


class Wrapper(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        return self.layer(x, edge_index)


@needs_script
@pytest.mark.parametrize("name", [*LAYERS, "edge"])
def test_a_script_is_pygs_own_and_leaves_the_model_accelerated(name):
    model = Wrapper(VARIANTS[name]()).eval()
    ours = accelerate(copy.deepcopy(model))
    args = (features(), graph())
    try:
        torch.jit.script(model)
    except RuntimeError:
        pytest.skip("this PyG cannot script the layer itself")
    scripted = torch.jit.script(ours)
    assert "fanout" not in str(scripted.inlined_graph)
    assert_close(outcome(scripted, *args), outcome(model, *args))
    assert is_accelerated(ours, *args)


def test_a_released_pickle_opens_in_a_new_process():
    """There PyG has not yet generated the layers' `propagate`, without which they cannot be scripted."""
    code = f"""
import torch
from tests.support.pyg import sorting_pays
layers, x, edge_index, results = torch.load({str(RELEASED)!r}, weights_only=False)
for layer, expected in zip(layers, results, strict=True):
    with sorting_pays(True), torch.profiler.profile() as profile:
        torch.testing.assert_close(layer(x, edge_index), expected)
    assert any(event.name.startswith("fanout::") for event in profile.events())
if hasattr(torch.jit, "script"):
    torch.testing.assert_close(torch.jit.script(layers[0])(x, edge_index), results[0])
"""
    python("-c", code, FANOUT_BACKEND="portable")
