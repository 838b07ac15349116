"""`switch` under `torch.compile`, export and the other tracers, against eager mode."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import ops
from tests.ops.test_contract import Module


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def with_gradients(result, inputs):
    leaves = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    if not leaves:
        return [result, *map(torch.zeros_like, wanted)]
    loss = sum((leaf * 1.5).sin().abs().sum() for leaf in leaves)
    return [result, *torch.autograd.grad(loss, wanted, materialize_grads=True)]


def assert_as_eager(function, *inputs, backend="aot_eager", indices=(0, 1, 2, -5, 99), parameters=(), **options):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, **{"fullgraph": True} | options)
    before = [tensor.detach().clone() for tensor in inputs]
    for index in map(torch.tensor, indices):
        assert_close(*(with_gradients(run(index, *inputs), [*inputs, *parameters]) for run in (compiled, function)))
    assert_close(list(inputs), before, rtol=0, atol=0)
    return counter.frame_count


def random(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def needs_gradient_in_one_branch(index, x, w):
    return ops.switch(index, [torch.sin, torch.ones_like, torch.Tensor.detach], (x,))


def same_tensor_twice_and_views(index, x, w):
    return ops.switch(index, [lambda a, b, c: a * b + c, lambda a, b, c: b - c * x[2]], (x, x, x[1]))


def strides_differ(index, x, w):
    return ops.switch(index, [torch.exp, lambda x: x.t() * 2, lambda x: x[0].expand(4, 4)], (x,))


def closes_over_a_transpose(index, x, w):
    transposed = w.t()
    return ops.switch(index, [lambda x: x @ w.t(), lambda x: x @ transposed.tanh() + w, torch.neg], (x,))


def returns_operands_and_views(index, x, w):
    def twice(x):
        doubled = x * 2
        return doubled, doubled, doubled[2]

    return ops.switch(index, [lambda x: (x, w, x[1]), twice, lambda x: (x.t(), x, w[:, 3])], (x,))


def operands_whose_layout_the_compiler_chooses(index, x, w):
    image = F.conv2d(x.view(1, 4, 2, 2), w.view(4, 4, 1, 1))
    operands = (x.t() * 2, image, (w.t() + 1)[1:, ::2], x[0].sin().expand(4, 4), x[:, :1].t().cos())
    branches = [
        lambda a, b, c, d, e: (a @ d + c.sum(), b * 2, e),
        lambda a, b, c, d, e: (a * d, b.sin() * c[0], e.t().view(1, 4)),
    ]
    return ops.switch(index, branches, operands)


def mixed_leaves(index, x, w):
    branches = [
        lambda given: {"y": given["x"].sin(), "size": 2, "same": 7, "none": None, "ids": x.argmax(0), "mask": x > 0},
        lambda given: {"y": given["x"] * w, "size": 3, "same": 7, "none": None, "ids": w.argmin(0), "mask": w < 0},
    ]
    result = ops.switch(index, branches, [{"x": x}])
    return result, x.new_ones(result["size"]).sum()


def nested(index, x, w):
    return ops.switch(
        index, [torch.cos, lambda x: ops.switch(index - 1, [lambda y: y @ w, torch.tanh], (x * 2,))], (x,)
    )


def untaken_branch_gives_nan(index, x, w):
    return ops.switch(index.clamp(max=1), [torch.sin, torch.cos, lambda x: (-w.abs()).sqrt() * x], (x,))


def custom_backward_constants_and_local_edits(index, x, w):
    branches = [
        lambda x: StraightThrough.apply(x),
        lambda x: (x @ w).relu_(),
        lambda x: x * torch.tensor([1.0, 2, 3, 4]),
    ]
    return ops.switch(index, branches, (x,))


def no_operands_and_no_inputs(index, x, w):
    return x * ops.switch(index, [lambda: torch.ones(4), lambda: torch.arange(4.0)])


def reads_torch_state(index, x, w):
    def scaled(x):
        fan = nn.init._calculate_correct_fan(w, "fan_in")
        return x / fan if not torch.is_complex(x) and torch.get_autocast_dtype("cpu") == torch.bfloat16 else x

    return ops.switch(index, [scaled, torch.neg], (x,))


def dropout_that_is_off(index, x, w):
    def attention(x):
        return F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]

    return ops.switch(index, [attention, lambda x: F.dropout(x, training=False)], (x,))


def checkpointed_outside(index, x, w):
    return checkpoint(closes_over_a_transpose, index, x.sin(), w, use_reentrant=False).cos()


def checkpointed_inside(index, x, w):
    return ops.switch(index, [lambda x: checkpoint(torch.mm, x.sin(), w, use_reentrant=False), torch.neg], (x,))


def complex_data(index, x, w):
    z = torch.complex(x, w)
    return ops.switch(index, [torch.conj, lambda z: z @ z, torch.ones_like], (z,))


def our_other_ops(index, x, w):
    choice = (x[:, 0] > 0).long()
    branches = [
        lambda x: ops.switch_linear(choice, x, torch.stack([w, -w])),
        lambda x: ops.switch_rows(choice, [torch.sin, lambda rows: rows @ w], (x,)),
    ]
    return ops.switch(index, branches, (x,))


ON_INDUCTOR = [
    needs_gradient_in_one_branch,
    same_tensor_twice_and_views,
    strides_differ,
    closes_over_a_transpose,
    returns_operands_and_views,
    operands_whose_layout_the_compiler_chooses,
    mixed_leaves,
]
OTHERS = [
    nested,
    untaken_branch_gives_nan,
    custom_backward_constants_and_local_edits,
    no_operands_and_no_inputs,
    reads_torch_state,
    dropout_that_is_off,
    checkpointed_outside,
    checkpointed_inside,
    complex_data,
    our_other_ops,
]


@pytest.mark.parametrize("function", ON_INDUCTOR + OTHERS)
def test_values_and_gradients_in_one_graph(function):
    assert assert_as_eager(function, random(4, 4), random(4, 4)) == 1


@pytest.mark.parametrize("function", [*ON_INDUCTOR, *(pytest.param(other, marks=pytest.mark.slow) for other in OTHERS)])
def test_on_inductor(function):
    assert assert_as_eager(function, random(4, 4), random(4, 4), backend="inductor") == 1


@pytest.mark.parametrize("function", [mixed_leaves, returns_operands_and_views])
def test_on_the_eager_backend(function):
    assert assert_as_eager(function, random(4, 4), random(4, 4), backend="eager") == 1


class Experts(nn.Module):
    def __init__(self, count=3):
        super().__init__()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(count))

    def forward(self, index, x):
        return ops.switch(index, self.experts, (x,))


def test_modules_with_parameters_of_their_own_and_shared_ones():
    model = Experts()
    model.experts[2][0].weight = model.experts[0][2].weight
    model.experts[1][0].bias.requires_grad_(False)
    assert assert_as_eager(model, random(5, 4), parameters=list(model.parameters())) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_inside_and_outside_of_branches(dtype):
    def exact(x, w):
        with torch.autocast("cpu", enabled=False):
            return (x @ w).to(dtype)

    def function(index, x, w):
        with torch.autocast("cpu", dtype):
            return ops.switch(index, [torch.mm, exact], (x, w))

    assert assert_as_eager(function, random(4, 4), random(4, 4)) == 1


RAN = []


@torch.library.custom_op("fanout_tests::note", mutates_args=())
def note(x: torch.Tensor, number: int) -> torch.Tensor:
    RAN.append(number)
    return x + number


note.register_fake(lambda x, number: torch.empty_like(x))


def test_only_the_chosen_branch_runs():
    branches = [lambda x, number=number: note(x, number) for number in range(5)]
    compiled = torch.compile(lambda index, x: ops.switch(index, branches, (x,)), fullgraph=True)
    RAN.clear()
    assert [int(compiled(torch.tensor(index), torch.zeros(1))) for index in (3, 0, 9, 2, 1)] == RAN == [3, 0, 4, 2, 1]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_dynamic_shapes_and_a_symbolic_index(backend):
    def function(index, x, y, scale):
        return ops.switch(index, [lambda x, y: x * scale, lambda x, y: y / x.shape[0], torch.add], (x, y))

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for index, rows in ((2, 5), (0, 7), (1, 9), (-3, 4), (8, 6)):
        inputs = (random(rows, 3), random(rows, 3))
        assert_close(*(with_gradients(run(index, *inputs, 0.5), inputs) for run in (compiled, function)))
        if index == 2:
            compilations = counter.frame_count  # Dynamo may start over once, to specialize the float.
    assert counter.frame_count == compilations


def test_a_constant_index_compiles_one_branch():
    compiled = torch.compile(lambda x: ops.switch(7, [print, torch.neg], (x,)), backend="eager", fullgraph=True)
    assert compiled(torch.ones(1)) == -1


OLD_INDUCTOR = pytest.mark.xfail(
    torch.__version__ < "2.14", reason="it fails on inner sizes that differ", raises=RuntimeError
)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=OLD_INDUCTOR)])
def test_sizes_may_differ_without_gradients(backend):
    def function(index, x):
        return ops.switch(index, [lambda x: x[:2], lambda x: x.repeat(2, 1), lambda x: x[:, 1:]], (x,)) * 2

    assert assert_as_eager(function, torch.randn(3, 4), backend=backend) == 1


def test_func_grad_inside_the_compiled_function():
    def function(index, x, w):
        return torch.func.grad(lambda w: untaken_branch_gives_nan(index, x * w, w).sum())(w)

    assert assert_as_eager(function, torch.randn(4, 4), torch.randn(4, 4)) == 1


def test_fake_tensors_and_make_fx():
    def function(index, x):
        return ops.switch(index, [torch.sin, lambda x: x.t()], (x,))

    with FakeTensorMode():
        assert function(torch.empty((), dtype=torch.int64), torch.empty(3, 3)).shape == (3, 3)
    x = torch.randn(3, 3)
    for mode in ("real", "symbolic"):
        assert_close(make_fx(function, tracing_mode=mode)(torch.tensor(0), x)(torch.tensor(1), x), x.t())


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads_all_branches(strict):
    model, file = Experts(), io.BytesIO()
    shapes = (None, {0: torch.export.Dim("rows")})
    program = torch.export.export(model, (torch.tensor(0), torch.randn(5, 4)), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file)
    loaded, x = torch.export.load(io.BytesIO(file.getvalue())).module(), torch.randn(9, 4)
    for index in map(torch.tensor, (-1, 1, 2, 3)):
        assert_close(loaded(index, x), model(index, x))


@pytest.mark.parametrize("function", [mixed_leaves, returns_operands_and_views, nested])
def test_export_of_closures_aliases_and_ints(function):
    x, w = torch.randn(4, 4), torch.randn(4, 4)
    program = torch.export.export(Module(function), (torch.tensor(0), x, w), strict=False).run_decompositions()
    for index in map(torch.tensor, range(3)):
        assert_close(program.module()(index, x, w), function(index, x, w))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_size_as_the_index(strict):
    model = Module(lambda x: ops.switch(x.shape[0] - 3, [torch.sin, torch.cos, torch.exp], (x,)))
    shapes = {"inputs": ({0: torch.export.Dim("rows")},)}
    program = torch.export.export(model, (torch.ones(4),), dynamic_shapes=shapes, strict=strict)
    for x in map(torch.randn, (2, 4, 9)):
        assert_close(program.module()(x), model(x))


def test_quantized_tensors_in_inference_mode():
    def function(index, q):
        return ops.dequantize(ops.switch(index, [lambda q: q, lambda q: ops.quantize(-ops.dequantize(q))], (q,)))

    q, compiled = ops.quantize(torch.randn(4, 4)), torch.compile(function, backend="aot_eager", fullgraph=True)
    with torch.inference_mode():
        for index in map(torch.tensor, range(2)):
            assert_close(compiled(index, q), function(index, q))


def test_export_warns_that_an_int_keeps_one_branch():
    with pytest.warns(UserWarning, match="Index is a Python constant.*keeps only that"):
        torch.export.export(Experts(), (1, torch.randn(5, 4)), strict=False)


# The limits that docs/branching.md lists.

STATE = torch.zeros(4)
LOG = []

BREAK_THE_GRAPH = {
    "dropout": (F.dropout, "branch1 draws random numbers"),
    "random in a checkpoint": (lambda x: checkpoint(F.dropout, x, use_reentrant=False), "branch1 draws random numbers"),
    "attention dropout": (
        lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5)[0, 0],
        "branch1 draws random numbers",
    ),
    "edits an operand": (lambda x: x[0].add_(1) + x, "branch1 cannot be compiled.*mutate its inputs"),
    "edits a buffer": (lambda x: STATE.add_(1) + x, "branch1 cannot be compiled.*mutate its inputs"),
    "edits through data": (lambda x: STATE.data.add_(1) + x, "branch1 cannot be compiled.*mutate its inputs"),
    "batch norm": (lambda x: F.batch_norm(x, STATE, torch.ones(4), training=True), "branch1 .*mutate its inputs"),
    "edits a list": (lambda x: LOG.append(1) or x, "branch1 cannot be compiled.*Python state"),
    "reads a value": (lambda x: x if x.sum() > 0 else -x, "branch1 cannot be compiled.*break the graph"),
}


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(("branch", "message"), BREAK_THE_GRAPH.values(), ids=BREAK_THE_GRAPH)
def test_fullgraph_refuses(branch, message, needs_gradient):
    compiled = torch.compile(
        lambda i, x: ops.switch(i, [torch.neg, branch], (x * 1,)), backend="aot_eager", fullgraph=True
    )
    with torch.set_grad_enabled(needs_gradient), pytest.raises(RuntimeError, match=message):
        compiled(torch.tensor(0), random(4, 4))


@pytest.mark.parametrize("name", ["dropout", "edits a buffer", "edits a list"])
def test_without_fullgraph_they_run_as_in_eager_mode(name):
    def function(index, x):
        return ops.switch(index, [torch.neg, BREAK_THE_GRAPH[name][0]], (x * 1,)) + 1

    x, outcomes = random(4, 4), []
    for run in (function, torch.compile(function, backend="aot_eager")):
        STATE.zero_(), LOG.clear(), torch.manual_seed(0)
        results = [with_gradients(run(torch.tensor(index), x), [x]) for index in (0, 1, 0, 1)]
        outcomes.append([results, STATE.clone(), len(LOG)])
    assert_close(*outcomes)


def test_without_fullgraph_ints_that_differ_are_right():
    assert_as_eager(mixed_leaves, random(4, 4), random(4, 4), fullgraph=False, indices=(0, 1))


def test_other_tensor_subclasses_are_refused():
    from torch.testing._internal.two_tensor import TwoTensor

    compiled = torch.compile(lambda i, x: ops.switch(i, [torch.neg, torch.abs], (x,)), backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="cannot read a TwoTensor"):
        compiled(torch.tensor(0), TwoTensor(torch.ones(2), torch.ones(2)))


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        (lambda x: x, "Unmatched output spec: branch1 returns another pytree"),
        (lambda x: (x.double(), None), "result 0 of branch1 is a torch.float64 tensor of rank 2"),
        (lambda x: (x[0], None), "result 0 of branch1 is a torch.float32 tensor of rank 1"),
        (lambda x: (x, 1), "result 1 of branch1 is int; expected NoneType"),
        (lambda x: (x[:2], None), r"must agree in size where gradients are needed.*\[2, 4\]; expected \[4, 4\]"),
        (lambda x: (x, "text"), "must return tensors, ints or None"),
    ],
)
def test_branches_that_disagree_are_refused(branch, message):
    compiled = torch.compile(
        lambda i, x: ops.switch(i, [lambda x: (x, None), branch], (x,)), backend="eager", fullgraph=True
    )
    with pytest.raises(RuntimeError, match=message):
        compiled(torch.tensor(0), random(4, 4))
