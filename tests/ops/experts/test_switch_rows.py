import io
import math
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import autotune
import ops
from ops.experts import runs

from . import reference

BRANCHES = [
    torch.neg,
    lambda rows: rows * rows,
    lambda rows: rows.flip(-1) if rows.ndim > 1 else rows,
    lambda rows: rows,
]


def check(index, branches, x, gates):
    reference.assert_matches(
        lambda x, gates: ops.switch_rows(index, branches, (x,), gates=gates),
        lambda x, gates: reference.switch_rows(index, branches, x, gates),
        x,
        gates,
    )


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(0, 30)) | st.tuples(st.integers(0, 30), st.integers(0, 3)),
    features=st.sampled_from([(), (1,), (0,), (16,), (3, 7), (600,)]),
    count=st.integers(1, 4),
    gated=st.booleans(),
)
def test_equals_a_loop_over_rows(device, shape, features, count, gated):
    x, gates = (torch.randn(size, device=device, requires_grad=True) for size in ((shape[0], *features), shape))
    check(torch.randint(-1, count + 1, shape).to(device), BRANCHES[:count], x, gates if gated else None)


@pytest.mark.parametrize(
    ("dtype", "gates_dtype"),
    [
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.float32),
        (torch.float64, torch.float64),
        (torch.complex64, torch.float32),
        (torch.complex64, torch.complex64),
    ],
    ids=str,
)
def test_dtypes(device, dtype, gates_dtype):
    x = torch.randn(20, 19, dtype=dtype, device=device)
    gates = torch.rand(20, 2, dtype=gates_dtype, device=device)
    check(torch.randint(-1, 5, (20, 2)).to(device), BRANCHES, x.requires_grad_(), gates.requires_grad_())


def test_conjugate_views(device):
    x, gates = (torch.randn(6, 2, dtype=torch.cfloat, device=device, requires_grad=True) for _ in range(2))
    check(torch.randint(2, (6, 2)).to(device), [torch.conj, torch.neg], x.conj(), gates.conj())


def test_every_cpu_config_on_several_threads():
    index = torch.randint(-1, 4, (300, 2))
    x = torch.randn(300, 300)
    gates = torch.rand(300, 2)
    ops.route(index, 1)
    for name in ("gather_rows", "combine_rows", "dot_rows"):
        kernel = autotune.kernels()[f"{name}.llvmlite"]
        for config in kernel.candidates:
            with kernel.forced(config):
                check(index, BRANCHES, x.requires_grad_(), gates.requires_grad_())


def test_pytrees_of_any_dtype(device):
    ids = torch.tensor([2**62 + 1, 5, 7], device=device)
    flags = torch.tensor([True, True, False], device=device)
    branches = [
        lambda given, flags: {"ids": given["ids"] + 1, "rest": (None, ~flags)},
        lambda given, flags: {"ids": -given["ids"], "rest": (None, flags)},
    ]
    result = ops.switch_rows(torch.tensor([0, 1, 2], device=device), branches, [{"ids": ids}, flags])
    assert result["ids"].tolist() == [2**62 + 2, -5, 0]
    assert result["rest"][0] is None
    assert result["rest"][1].tolist() == [False, True, False]


def test_each_branch_is_called_once_with_its_rows_in_order(device):
    seen = []
    branches = [lambda rows, number=number: seen.append((number, rows.tolist())) or rows for number in range(3)]
    index = torch.tensor([[2, 0], [-1, 2], [2, 2], [0, 3]], device=device)
    ops.switch_rows(index, branches, (torch.arange(4.0, device=device),))
    assert seen == [(0, [0, 3]), (1, []), (2, [0, 1, 2, 2])]


@pytest.mark.parametrize("index", [[0, 0, 0], [-1, -1, -1]])
def test_a_branch_without_rows_gets_zero_gradients(device, index):
    experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(2)).to(device)
    ops.switch_rows(torch.tensor(index, device=device), experts, (torch.ones(3, 2, device=device),)).sum().backward()
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in experts[1].parameters())


def test_rows_of_no_branch_give_zeros_whatever_they_hold(device):
    x, gates = (torch.tensor([math.nan, 2], device=device, requires_grad=True) for _ in range(2))
    result = ops.switch_rows(torch.tensor([-1, 0], device=device), [torch.square], (x,), gates=gates)
    result.backward(torch.tensor([math.inf, 1], device=device))
    assert (result.tolist(), x.grad.tolist(), gates.grad.tolist()) == ([0, 8], [0, 8], [0, 4])


@pytest.mark.parametrize("compiled", [False, True])
def test_branches_may_edit_their_rows_in_place(compiled):
    def function(index, x):
        return ops.switch_rows(index, [torch.square, torch.relu_, torch.exp_], (x,)).mul_(2)

    index = torch.arange(9) % 3
    x = torch.randn(9, 4, requires_grad=True)
    reference.assert_matches(
        lambda x: (torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function)(index, x),
        lambda x: 2 * reference.switch_rows(index, [torch.square, torch.relu, torch.exp], x),
        x,
    )


def test_second_derivatives():
    index = torch.tensor([[0, 1], [1, -1], [2, 1]])
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 2), (3, 2))]
    assert torch.autograd.gradgradcheck(lambda x, gates: ops.switch_rows(index, BRANCHES, (x,), gates=gates), inputs)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)) for _ in range(3))

    def forward(self, index, x, gates):
        return ops.switch_rows(index, self.experts, (x,), gates=gates)


@pytest.mark.parametrize(
    ("compiler", "fullgraph", "checkpointed"), [("inductor", True, False), ("aot_eager", False, True)]
)
def test_one_graph_for_all_routings(compiler, fullgraph, checkpointed):
    torch.compiler.reset()
    model = Mixture()
    counter = CompileCounterWithBackend(compiler)
    function = (lambda *inputs: checkpoint(model, *inputs, use_reentrant=False)) if checkpointed else model
    compiled = torch.compile(function, backend=counter, fullgraph=fullgraph)
    x = torch.randn(5, 4, requires_grad=True)
    gates = torch.rand(5, 2, requires_grad=True)
    inputs = [x, gates, *model.parameters()]
    upstream = torch.randn(5, 3)
    for index in (
        torch.randint(3, (5, 2)),
        torch.zeros(5, 2).long(),
        torch.full((5, 2), -1),
        torch.arange(10).view(5, 2),
    ):
        assert_close(*(reference.with_gradients(run(index, x, gates), inputs, upstream) for run in (compiled, model)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("compiler", ["inductor", "aot_eager"])
def test_a_trace_cuts_many_runs_in_groups(compiler, monkeypatch):
    """No size is then a sum over all branches, which would make the time to compile grow faster than they do."""
    monkeypatch.setattr(runs, "_GROUP", 2)
    torch.compiler.reset()
    branches = [torch.neg, torch.square, torch.sin, torch.relu_, torch.exp]
    counter = CompileCounterWithBackend(compiler)

    def function(index, x, gates):
        return ops.switch_rows(index, branches, (x,), gates=gates)

    compiled = torch.compile(function, backend=counter, fullgraph=True)
    inputs = [torch.randn(9, size, requires_grad=True) for size in (4, 2)]
    upstream = torch.randn(9, 4)
    for index in (torch.arange(-1, 17).view(9, 2) % 7, torch.full((9, 2), 4), torch.full((9, 2), -1)):
        assert_close(*(reference.with_gradients(run(index, *inputs), inputs, upstream) for run in (compiled, function)))
    (graph,) = counter.graphs
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    sizes = [value.shape[0] for value in values if isinstance(value, torch.Tensor) and value.ndim]
    assert max(len(size.node.expr.free_symbols) for size in sizes if isinstance(size, torch.SymInt)) == 2


def test_compiled_dropout_uses_one_mask_for_values_and_gradients():
    function = torch.compile(
        lambda index, x: ops.switch_rows(index, [nn.functional.dropout, torch.neg], (x,)), fullgraph=True
    )
    x = torch.ones(200, 2, requires_grad=True)
    result = function(torch.arange(200) % 2, x)
    result.sum().backward()
    assert result.unique().tolist() == [-1, 0, 2]
    assert_close(x.grad, result)


def test_export_saves_and_loads():
    model = Mixture()
    file = io.BytesIO()
    x = torch.randn(5, 4)
    gates = torch.rand(5, 2)
    torch.export.save(torch.export.export(model, (torch.zeros(5, 2).long(), x, gates)), file)
    index = torch.randint(-1, 3, (5, 2))
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(index, x, gates), model(index, x, gates))


def test_opcheck_of_the_op_that_only_tracing_calls():
    torch.library.opcheck(torch.ops.fanout.run_markers.default, (torch.tensor([0, 2, 2, 5]),))


def test_vmap_refuses_a_batched_index():
    with pytest.raises(RuntimeError, match="index must not be batched"):
        torch.vmap(lambda index: ops.switch_rows(index, BRANCHES, (torch.ones(2),)))(torch.zeros(3, 2).long())


def test_the_ops_never_follow_a_position_out_of_range(device):
    data = torch.ones(3, 5, device=device)
    wild = torch.tensor([2**60, -1, 3], device=device)
    fanout = torch.ops.fanout
    gates = torch.ones(3, 1, device=device)
    assert not fanout.gather_rows(data, gates, wild, wild[:, None]).any()
    assert not fanout.combine_rows(data, gates, wild, wild[:, None]).any()
    assert not fanout.dot_rows(data, data, wild, wild[:, None]).any()


def native(values):
    with warnings.catch_warnings(action="ignore"):  # Of their deprecation.
        return torch.quantize_per_tensor(values, 1.0, 0, torch.quint8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"index": [0, 1]}, TypeError, "index must be a Tensor, got list"),
        ({"index": torch.ones(2)}, RuntimeError, "index must have an integer or bool dtype"),
        ({"index": torch.tensor(1)}, RuntimeError, r"index must have shape \[rows\] or \[rows, k\], got \[\]"),
        ({"branches": torch.neg}, TypeError, "branches must be a tuple, list or ModuleList"),
        ({"branches": []}, RuntimeError, "branches must hold at least one callable"),
        ({"branches": [torch.neg, 3]}, TypeError, "branches must be callable, got int for branch1"),
        ({"operands": torch.ones(2, 3)}, TypeError, "operands must be a tuple or list, got Tensor"),
        ({"operands": ()}, RuntimeError, "operands must hold at least one tensor"),
        ({"operands": (3,)}, TypeError, "each leaf of operands must be a Tensor, got int"),
        ({"operands": (torch.ones(3, 3),)}, RuntimeError, r"each leaf of operands must have shape \[2, 3\]"),
        (
            {"operands": (torch.ones(2, device="meta"),)},
            RuntimeError,
            "operands is on meta, expected the device of index",
        ),
        ({"gates": torch.ones(2, 1)}, RuntimeError, r"gates must have shape \[2\]"),
        ({"branches": [torch.neg, lambda x: (x,)]}, RuntimeError, "Unmatched output spec from .* branches: branch1"),
        ({"operands": (native(torch.ones(2, 3)),)}, RuntimeError, "each leaf of operands must be a plain .*quint8"),
        ({"branches": [native] * 2}, RuntimeError, "each result of branch0 must be a plain .*quint8"),
        ({"branches": [torch.neg, native]}, RuntimeError, "each result of branch1 must be a plain .*quint8"),
        ({"branches": [torch.neg, lambda x: 1]}, TypeError, "each result of branch1 must be a Tensor, got int"),
        ({"branches": [torch.neg, torch.sum]}, RuntimeError, r"each result of branch1 must have shape \[1, 3\]"),
        (
            {"branches": [lambda x: x.repeat(2, 1)] * 2},
            RuntimeError,
            r"each result of branch0 must have shape \[1, 3\]",
        ),
        ({"branches": [torch.neg, torch.Tensor.double]}, RuntimeError, "each result of branch1 must be torch.float32"),
        ({"branches": [torch.Tensor.long] * 2, "gates": torch.ones(2)}, RuntimeError, "with gates, each result"),
    ],
)
def test_errors(change, error, message):
    arguments = {"index": torch.tensor([0, 1]), "branches": [torch.neg, torch.abs], "operands": (torch.ones(2, 3),)}
    with pytest.raises(error, match=f"switch_rows: {message}"):
        ops.switch_rows(**arguments | change)


def test_the_gradient_of_a_gate_is_accurate_on_long_rows(device):
    """Equal terms round the same way at each step."""
    x = torch.tensor([[0.1], [0.7], [1.3]], device=device).repeat(1, 32_768)
    gates = torch.ones(3, device=device, requires_grad=True)
    ops.switch_rows(torch.zeros(3, dtype=torch.int64, device=device), [torch.clone], (x,), gates=gates).sum().backward()
    torch.testing.assert_close(gates.grad.double(), x.double().sum(1), rtol=5e-7, atol=0)
