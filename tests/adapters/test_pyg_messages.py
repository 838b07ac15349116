"""A user's own `message`: what has the form is fused, and whatever else it does gives PyG's result."""

import copy
import gc
import math
import operator
import pickle

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ops.adapters.pyg import accelerate, report, restore
from tests.support.pyg import sorting_pays

from .test_pyg import EDGES, NODES, WIDTH, features, graph, nn, ops_of, outcome, pyg

pytestmark = [
    pytest.mark.usefixtures("without_kernels", "pyg_at_any_size"),
    pytest.mark.filterwarnings("ignore:.*torch.jit"),
]


class Own(nn.MessagePassing):
    """Its formula gets the layer, `x_j`, `[edges, 1]` weights and `[edges, features]` attributes."""

    def __init__(self, formula, **options):
        super().__init__(**options)
        self.formula = formula
        self.scale = torch.nn.Parameter(torch.randn(WIDTH))
        self.lin = torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x, edge_index, w, a):
        return self.propagate(edge_index, x=x * 1, w=w * 1, a=a * 1)

    def message(self, x_j, w, a):
        return self.formula(self, x_j, w, a)

    def update(self, inputs, x):
        return inputs + x


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        ctx.save_for_backward(rows)
        return rows.square()

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        ctx.mark_dirty(rows)
        return rows.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 5 * grad


def scripted(source):
    if not hasattr(torch.jit, "CompilationUnit"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.CompilationUnit(f"def f(x):\n    return {source}\n").f


def edits_its_weights_afterwards(layer, x, w, a):
    w = w.detach().clone()
    rows = x + w
    w[:5] = 7
    return rows


def edits_a_factor(edit, dtype=torch.float32):
    def formula(layer, x, w, a):
        factor = (w > 0).to(dtype)
        rows = x * factor
        edit(factor)
        return rows

    return formula


def edits_the_rows_through_a_view(layer, x, w, a):
    x.view(-1, 2, 2).relu_()
    return x


def edits_the_rows_after_a_sum(layer, x, w, a):
    rows = x + a
    x[:, 0] = 0
    return rows * x


def hooks_the_rows_after_a_product(layer, x, w, a):
    rows = x * w
    x.register_hook(lambda grad: 2 * grad)
    return rows


def first_uses_the_rows_without_gradients(layer, x, w, a):
    with torch.no_grad():
        norm = x.norm(dim=1, keepdim=True)
    return x * norm


def multiplies_without_gradients(layer, x, w, a):
    with torch.no_grad():
        return x * w


def differentiates_inside(layer, x, w, a):
    rows = x * w
    return torch.autograd.grad(rows.square().sum(), x, create_graph=True)[0]


def accumulates(layer, x, w, a):
    x *= w.detach()
    x += a
    return functional.relu(x, inplace=True)


FUSED = {
    "row": lambda layer, x, w, a: x,
    "weights first": lambda layer, x, w, a: w * x,
    "functions": lambda layer, x, w, a: torch.relu(torch.add(torch.mul(x, w), a)),
    "all features": lambda layer, x, w, a: x * layer.lin(a) * w,
    "numbers": lambda layer, x, w, a: -(2 * x) / 4,
    "quotient": lambda layer, x, w, a: x / (w.abs() + 1),
    "parameter": lambda layer, x, w, a: layer.scale * x * layer.scale[0] + layer.scale + a,
    "mask": lambda layer, x, w, a: x * (w > 0),
    "module": lambda layer, x, w, a: torch.nn.ReLU(inplace=True)(a + x),
    "relu alone": lambda layer, x, w, a: x.relu(),
    "heads": lambda layer, x, w, a: (x.view(-1, 2, 2) * a[:, :2, None]).flatten(1),
    "sizes": lambda layer, x, w, a: x.contiguous() * w.to(x.device).view(len(x), 1) * x.shape[1] * x.new_ones(1),
    "doubles": lambda layer, x, w, a: x * w.double(),
    "in place": accumulates,
}
MADE = {
    "weight after the relu": lambda layer, x, w, a: w * (x + a).relu(),
    "square": lambda layer, x, w, a: x * x,
    "difference": lambda layer, x, w, a: a - x,
    "alpha": lambda layer, x, w, a: torch.add(x, a, alpha=2),
    "rounding": lambda layer, x, w, a: torch.div(x, 0.3, rounding_mode="floor") * w,
    "inner broadcast": lambda layer, x, w, a: (x.view(-1, 2, 2) * a[:, None, :2]).flatten(1),
    "other rows": lambda layer, x, w, a: (x.view(-1, 2) * a.view(-1, 2)).view(-1, WIDTH),
    "linear": lambda layer, x, w, a: layer.lin(x * w),
    "gather": lambda layer, x, w, a: x.gather(1, a.argsort(1)),
    "list": lambda layer, x, w, a: torch.stack([x, x * w]).sum(0),
    "keyword": lambda layer, x, w, a: torch.mul(a, other=x),
    "dropout": lambda layer, x, w, a: functional.dropout(x * w, 0.5),
    "unused": lambda layer, x, w, a: a,
    "edit of the weights": edits_its_weights_afterwards,
    "edit through a view": edits_the_rows_through_a_view,
    "edit of the rows": edits_the_rows_after_a_sum,
    "product without gradients": multiplies_without_gradients,
    "Function": lambda layer, x, w, a: Tripled.apply(x * w + a),
    "Function of a view": lambda layer, x, w, a: Reversed.apply(x) * w,
    "checkpoint": lambda layer, x, w, a: checkpoint(lambda rows: layer.lin(rows * w), x, use_reentrant=False),
}
EAGER_ONLY = {
    "use without gradients": first_uses_the_rows_without_gradients,
    "hook": hooks_the_rows_after_a_product,
    "inner gradient": differentiates_inside,
    "numpy": lambda layer, x, w, a: x * torch.from_numpy(x.detach().numpy()),
    "values": lambda layer, x, w, a: x * x.tolist()[0][0] * len(repr(x)[:9]),
    "copy": lambda layer, x, w, a: x * pickle.loads(pickle.dumps(x.data)),
    "Function in place": lambda layer, x, w, a: Doubling.apply(x + a),
    "Function after an edit": lambda layer, x, w, a: Tripled.apply(x.clamp_(min=0.1)),
    "script": lambda layer, x, w, a: scripted("x.sin()")(x * w + a),
    "script in place": lambda layer, x, w, a: scripted("x.mul_(2)")(x) * w,
    "vmap": lambda layer, x, w, a: torch.vmap(torch.sin)(x * w),
}


def inputs():
    return features(), graph(), features(EDGES, 1), features(EDGES)


def assert_as_pyg(model, wrap=lambda model: model):
    ours = accelerate(copy.deepcopy(model))
    args = inputs()
    assert_close(outcome(wrap(ours), *args), outcome(model, *args), rtol=1e-4, atol=1e-4)
    return report(ours)[0]


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
@pytest.mark.parametrize("name", FUSED)
def test_a_message_of_the_form_is_one_op(name, aggr):
    formula = FUSED[name]
    if aggr == "max" and name in ("mask", "relu alone"):  # torch gives a part of the gradient of 0 to its own zeros.
        formula = FUSED["row"]
    assert assert_as_pyg(Own(formula, aggr=aggr)).path == "fused"


def test_no_rows_are_gathered():
    ours = accelerate(Own(FUSED["weights first"]))
    args = inputs()
    with torch.profiler.profile() as profile:
        ours(*args)
    top = [event.name for event in profile.events() if event.cpu_parent is None]
    assert not {"aten::index_select", "aten::scatter_add_"} & set(top)
    assert ops_of(ours, *args) == ["gather_reduce"]


@pytest.mark.parametrize("name", MADE | EAGER_ONLY)
def test_any_other_message_is_made(name):
    assert assert_as_pyg(Own((MADE | EAGER_ONLY)[name])).path == "routed"


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


QUICK = ("functions", "heads", "in place", "linear", "edit through a view", "Function")


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.slow] * (each not in QUICK)) for each in FUSED | MADE]
)
def test_compiled_as_one_graph(name):
    is_fused = name in FUSED or name == "edit of the weights"  # There the form holds a copy.
    assert assert_as_pyg(Own((FUSED | MADE)[name]), compiled).path == ("fused" if is_fused else "routed")


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_gathers_no_rows(strict):
    model = nn.GINConv(torch.nn.Linear(WIDTH, WIDTH))
    args = inputs()[:2]
    exported = torch.export.export(accelerate(copy.deepcopy(model)), args, strict=strict)
    assert "index_select" not in str(exported.graph)
    assert_close(exported.module()(*args), model(*args))


def test_the_decompositions_of_an_export_drop_the_rows_that_were_watched():
    model = Own(FUSED["functions"])
    args = inputs()
    exported = torch.export.export(accelerate(copy.deepcopy(model)), args).run_decompositions({})
    assert "index_select" not in str(exported.graph)
    assert_close(exported.module()(*args), model(*args))


@pytest.mark.parametrize("name", ["functions", "parameter", "linear"])
def test_transforms_checkpoints_and_second_derivatives(name):
    def derivatives(model):
        def loss(x):
            return model(x, *args).sin().sum()

        (first,) = torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), x, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), [x, args[1]], materialize_grads=True)
        return first, second, torch.vmap(torch.func.grad(loss))(torch.stack([x, 2 * x]))

    x, *args = inputs()
    model = Own((FUSED | MADE)[name])
    assert_close(derivatives(accelerate(copy.deepcopy(model))), derivatives(model), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("name", ["all features", "in place", "linear", "edit of the weights"])
def test_modes(name, mode):
    model = Own((FUSED | MADE)[name])
    args = inputs()
    with mode():
        assert_close(accelerate(copy.deepcopy(model))(*args), model(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("keeps", ["rows", "message"])
def test_what_a_layer_keeps_is_a_plain_tensor_in_the_graph(keeps):
    def formula(layer, x, w, a):
        rows = x * w
        layer.kept = x if keeps == "rows" else rows
        return rows

    def kept(model):
        result = model(*args)
        assert type(model.kept) is torch.Tensor
        return model.kept, torch.autograd.grad(result.sin().sum(), model.kept)

    args = inputs()
    assert_close(kept(accelerate(Own(formula))), kept(Own(formula)))


def test_placeholders_leave_nothing_behind():
    def formula(layer, x, w, a):
        return Tripled.apply(x * w) + x.sin() + x.view(-1, WIDTH)

    def tensors():
        return sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())

    ours = accelerate(Own(formula))
    args = inputs()
    outcome(ours, *args)
    gc.collect()
    gc.disable()
    try:
        before = tensors()
        for _ in range(3):
            outcome(ours, *args)
        assert tensors() == before
    finally:
        gc.enable()


def test_an_edit_that_python_does_not_see_is_refused():
    def formula(layer, x, w, a):
        rows = x + a
        scripted("x.zero_()")(a)
        return rows

    with pytest.raises(RuntimeError, match="edited in place by code that Python does not see"):
        accelerate(Own(formula))(*inputs())


EDITS = {
    "data": edits_a_factor(lambda factor: setattr(factor, "data", factor + 2)),
    "numpy": edits_a_factor(lambda factor: factor.numpy().fill(3)),
    "DLPack": edits_a_factor(lambda factor: torch.from_dlpack(factor).fill_(3)),
    "init": edits_a_factor(lambda factor: torch.nn.init.constant_(factor, 2)),
    "and": edits_a_factor(lambda factor: operator.iand(factor, factor.flip(0)), torch.bool),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_of_a_factor_does_not_reach_its_product(name):
    model = Own(EDITS[name])
    args = inputs()
    with torch.no_grad():
        assert_close(accelerate(copy.deepcopy(model))(*args), model(*args))


REGROUPED = {
    "float16": lambda layer, x, w, a: x * w.half() * 1000,
    "float16 rows": lambda layer, x, w, a: x * w * 1000,
    "float16 weights": lambda layer, x, w, a: x * w.float() * (1e6 * w).half() * (1e6 * w).half(),
    "float16 addends": lambda layer, x, w, a: x * w + (a + 6e4).half() + (a + 6e4).half(),
}


@pytest.mark.parametrize("name", REGROUPED)
def test_no_other_order_overflows(name):
    model = Own(REGROUPED[name])
    args = ((features() + 100).half(), graph(), torch.full((EDGES, 1), 1e-3), features(EDGES))
    assert_close(accelerate(copy.deepcopy(model))(*args), model(*args), rtol=1e-2, atol=0)


EXTREME = {  # The formula, and the sizes of `x` and of `w`.
    "a number after the weights": (lambda layer, x, w, a: x * w * 1e30, 1e10, 1e-30),
    "large weights": (lambda layer, x, w, a: x * w * w, 1e-30, 1e25),
    "small weights": (lambda layer, x, w, a: x * w * w, 1e30, 1e-25),
    "a subnormal divisor": (lambda layer, x, w, a: x / w, 1e-30, 1e-40),
    "a small divisor": (lambda layer, x, w, a: x / w, 1e-30, 1e-25),
}


@pytest.mark.parametrize("name", EXTREME)
def test_extreme_factors_keep_their_order(name):
    class Bare(Own):
        def update(self, inputs):
            return inputs

    def derivatives(model):
        result = model(x, edge_index, w, w)
        return result, torch.autograd.grad(result.sum(), w)

    formula, of_x, of_w = EXTREME[name]
    model = Bare(formula)
    x = (torch.rand(NODES, WIDTH) + 1) * of_x
    w = torch.full((EDGES, 1), of_w, requires_grad=True)
    edge_index = graph()
    assert_close(derivatives(accelerate(copy.deepcopy(model))), derivatives(model), rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["x", "w", "a"])
def test_a_write_through_an_earlier_numpy_view_does_not_reach_the_message(name):
    class Overwriting(Own):
        def forward(self, x, edge_index, w, a):
            given = {"x": x.clone(), "w": w.clone(), "a": a.clone()}
            self.array = given[name].numpy()
            return self.propagate(edge_index, **given)

    def formula(layer, x, w, a):
        rows = x * w + a
        layer.array.fill(3)
        return rows

    model = Overwriting(formula)
    ours = accelerate(copy.deepcopy(model))
    args = inputs()
    with torch.no_grad():
        assert_close(ours(*args), model(*args))
    assert report(ours)[0].path == "fused"


@pytest.mark.parametrize(("aggr", "other"), [("max", -1.0), ("min", 1.0)])
def test_an_extremum_of_zero_gets_its_whole_gradient(aggr, other):
    """PyG's is half of it: the backward of `scatter_reduce` counts the zero that it started from as a tie."""
    layer = accelerate(nn.SimpleConv(aggr))
    x = torch.tensor([[2.0], [2.0]], dtype=torch.float64)
    weights = torch.tensor([0.0, other], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda each: layer(x, torch.tensor([[0, 1], [0, 0]]), each), weights)


def test_a_nan_that_no_edge_reads_reaches_no_parameter():
    x, *args = inputs()
    x.data[-1] = math.nan
    ours = accelerate(Own(lambda layer, x, w, a: layer.scale * x + a))
    assert torch.autograd.grad(ours(x, *args)[:-1].sum(), ours.scale)[0].isfinite().all()
    assert report(ours)[0].path == "fused"


def with_aggregate(function):
    class OwnAggregate(Own):
        def aggregate(self, inputs, index, dim_size):
            return function(self, inputs, index, dim_size)

    return OwnAggregate(FUSED["weights first"])


AGGREGATES = {
    "scatter": (lambda layer, rows, index, size: pyg.utils.scatter(rows, index, 0, size, "mean"), "fused"),
    "index_add_": (lambda layer, rows, index, size: rows.new_ones(size, WIDTH).index_add_(0, index, rows), "fused"),
    "module": (lambda layer, rows, index, size: 2 * layer.aggr_module(rows, index, dim_size=size), "fused"),
    "maximum": (lambda layer, rows, index, size: pyg.utils.scatter(rows, index, 0, size, "max"), "PyG"),
    "other ids": (lambda layer, rows, index, size: pyg.utils.scatter(rows, index.flip(0), 0, size), "PyG"),
    "other rows": (lambda layer, rows, index, size: layer.aggr_module(rows.sin(), index, dim_size=size), "routed"),
    "first rows": (lambda layer, rows, index, size: rows[:size], "PyG"),
}


@pytest.mark.parametrize("name", AGGREGATES)
def test_a_layers_own_aggregate(name):
    function, path = AGGREGATES[name]
    assert assert_as_pyg(with_aggregate(function)).path == path


class Propagating(Own):
    def propagate(self, edge_index, **values):
        return 2 * super().propagate(edge_index, **values)


def test_the_report_says_what_the_last_call_did_and_why():
    model = torch.nn.ModuleDict(
        {"fast": Own(FUSED["row"]), "slow": Own(MADE["linear"]), "own": Propagating(FUSED["row"])}
    )
    assert {row.reason for row in report(model)} == {"it is not accelerated"}
    assert {row.path for row in report(accelerate(model))} == {"-"}
    for layer in model.values():
        layer(*inputs())
    assert str(report(model)).splitlines() == [
        "Name  Layer        Path    Why",
        "fast  Own          fused   its message is one `gather_reduce`",
        "slow  Own          routed  its message needs `linear`",
        "own   Propagating  routed  it has its own `propagate`",
    ]
    with sorting_pays(False):
        assert ops_of(model["slow"], *inputs()) == []
    assert report(model)[1][2:] == ("PyG", "too few edges × features to repay a sort")
    model["fast"].decomposed_layers = 2
    model["fast"](*inputs())
    assert "decomposed_layers" in report(model)[0].reason


@pytest.mark.parametrize("options", [{}, {"decomposed_layers": 2}], ids=str)
def test_restore_leaves_nothing_of_ours(options):
    model = nn.GCN(WIDTH, WIDTH, 2, **options)
    ours = accelerate(copy.deepcopy(model))
    args = (features(), graph())
    assert ops_of(ours, *args)
    torch.nn.utils.parametrize.register_parametrization(ours.convs[0], "bias", torch.nn.Identity())
    assert restore(restore(ours)) is ours
    torch.nn.utils.parametrize.remove_parametrizations(ours.convs[0], "bias")
    assert [type(each) for each in ours.modules()] == [type(each) for each in model.modules()]
    assert b"ops.adapters" not in pickle.dumps(ours)
    assert ops_of(ours, *args) == []
    assert torch.equal(ours(*args), model(*args))
