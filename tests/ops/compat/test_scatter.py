"""The `scatter` functions against a loop with torch_scatter's conventions, and against it where installed."""

import inspect
import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import ops
from ops import compat
from ops.adapters.torch_scatter.modules import broadcast
from tests.support.optional import needs
from tests.support.process import python

SHAPE = (2, 6, 3)
SEGMENTS = 4
INDEXES = [((6,), 1), ((3,), -1), ((2, 6), 1), ((1, 6, 3), -2), (SHAPE, 0), ((2, 1, 3), 1), ((2, 1, 3), 2)]
REDUCTIONS = {
    "sum": torch.sum,
    "mul": torch.prod,
    "mean": lambda x: x.sum() / max(len(x), 1),
    "min": lambda x: x[x.argmin()] if len(x) else x.sum(),
    "max": lambda x: x[x.argmax()] if len(x) else x.sum(),
    "std": lambda x: x.std() if len(x) > 1 else x.sum() * 0,
    "logsumexp": lambda x: x.logsumexp(0) if len(x) else x.sum(),
}
FUNCTIONS = [*REDUCTIONS, "softmax", "log_softmax"]
every_index = pytest.mark.parametrize(("shape", "dim"), INDEXES, ids=str)


def loop(reduce, src, index, dim, segments):
    """The result and the args."""
    rows, ids = (each.movedim(dim, -1) for each in (src, broadcast(index, src, dim)))
    result = rows.new_zeros(rows.shape if "softmax" in reduce else (*rows.shape[:-1], segments))
    args = torch.full(result.shape, src.size(dim))
    for *at, segment in itertools.product(*map(range, rows.shape[:-1]), range(segments)):
        (own,) = (ids[*at] == segment).nonzero(as_tuple=True)
        if "softmax" in reduce:
            result[*at, own] = getattr(torch, reduce)(rows[*at, own], 0)
        else:
            result[*at, segment] = REDUCTIONS[reduce](rows[*at, own])
        if reduce in ("min", "max") and len(own):
            args[*at, segment] = own[getattr(torch, f"arg{reduce}")(rows[*at, own])]
    return result.movedim(-1, dim), args.movedim(-1, dim)


def check(reduce, shape, dim, device="cpu"):
    src = (torch.randint(1, 5, SHAPE) / 2).requires_grad_()
    index = torch.randint(SEGMENTS - 1, shape)
    expected, args = loop(reduce, src, index, dim, SEGMENTS)
    result = getattr(compat, f"scatter_{reduce}")(src.to(device), index.to(device), dim, dim_size=SEGMENTS)
    assert_close(result, (expected, args) if reduce in ("min", "max") else expected, check_device=False)
    result = result[0] if reduce in ("min", "max") else result
    grad = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(each.cpu(), src, grad) for each in (result, expected)))


@every_index
@pytest.mark.usefixtures("portable")
def test_every_function_with_every_shape_of_index(shape, dim):
    for reduce in FUNCTIONS:
        check(reduce, shape, dim)


def test_the_first_of_tied_rows_wins_on_each_back_end(device):
    check("max", (6,), 1, device)


@pytest.fixture
def portable(monkeypatch):
    """The conventions are the same on all back ends, and this one has nothing to compile."""
    monkeypatch.setenv("FANOUT_BACKEND", "portable")


@every_index
@pytest.mark.usefixtures("portable")
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64], ids=str)
def test_against_torch_scatter(shape, dim, dtype):
    theirs = needs("torch_scatter")
    src = torch.randint(-4, 5, SHAPE).to(dtype)
    index = torch.randint(SEGMENTS - 1, shape)
    if shape == (2, 1, 3) and dim == 1:  # It counts an index that is broadcast along `dim` only once.
        index = index.expand(SHAPE)
    out = torch.randint(1, 4, loop("sum", src, index, dim, SEGMENTS)[0].shape).to(dtype)
    for reduce in FUNCTIONS if dtype.is_floating_point else ["sum", "mul", "mean", "min", "max"]:
        function, peer = (getattr(module, f"scatter_{reduce}") for module in (compat, theirs))
        names = inspect.signature(peer).parameters
        assert [(name, each.default) for name, each in inspect.signature(function).parameters.items()] == [
            (name, each.default) for name, each in names.items()
        ]
        for name, value in ({"dim": dim, "dim_size": SEGMENTS, "out": out, "unbiased": False, "eps": 0.5}).items():
            if name in names and (reduce, name) != ("logsumexp", "out"):  # There an empty segment loses its `out`.
                given = [{"dim": dim, name: value.clone() if name == "out" else value} for _ in range(2)]
                assert_close([function(src, index, **given[0]), given[0]], [peer(src, index, **given[1]), given[1]])


@pytest.mark.usefixtures("portable")
def test_conventions():
    src = torch.tensor([-3, -4, 5])
    index = torch.tensor([2, 2, 0])
    start = torch.tensor([7, 8, -9])
    assert compat.scatter_mean(src, index).tolist() == [5, 0, -4]
    assert compat.scatter(src, index, reduce="mul").tolist() == [5, 1, 12]
    joined = {"add": [12, 8, -16], "mul": [35, 8, -108], "mean": [12, 8, -8], "max": [7, 8, -3]}
    for reduce, expected in joined.items():
        out = start.clone()
        assert compat.scatter(src, index, 0, out, reduce=reduce) is out
        assert out.tolist() == expected
    assert compat.scatter_max(src, index, out=start.clone())[1].tolist() == [3, 3, 0]
    assert_close(compat.scatter_std(src, index, unbiased=False), torch.tensor([0, 0, 0.5]))
    zeros = torch.zeros(3)
    assert_close(compat.scatter_logsumexp(zeros, index, out=zeros.clone()).exp(), torch.tensor([2.0, 1, 3]))
    assert_close(compat.scatter_log_softmax(zeros, index, eps=1).exp(), 1 / torch.tensor([3.0, 3, 2]))
    assert compat.scatter_logsumexp(zeros - math.inf, index).tolist() == [0, 0, 0]
    assert compat.scatter_sum(zeros[:0], index[:0]).shape == (0,)


def test_an_expanded_index_is_sorted_as_a_vector():
    src = torch.randn(6, 3)
    index = torch.tensor([1, 0, 1, 2, 2, 0])
    order = torch.ops.fanout.scatter("scatter_max", src, index[:, None].expand_as(src), 0, None, None, "max")[2]
    assert order.tolist() == [1, 5, 0, 2, 3, 4]


@pytest.mark.usefixtures("portable")
@pytest.mark.parametrize("reduce", FUNCTIONS)
def test_an_index_of_copies_is_sorted_once(reduce, monkeypatch):
    sorted_entries = []
    sort = torch.Tensor.sort
    monkeypatch.setattr(torch.Tensor, "sort", lambda ids, **how: sorted_entries.append(len(ids)) or sort(ids, **how))
    src = (torch.randint(1, 5, SHAPE) / 2).requires_grad_()
    vector = torch.tensor([1, 0, 1, 2, 2, 0])
    nearly = vector[None, :, None].repeat(2, 1, 3)
    nearly[1, 5, 2] = 1
    indexes = {6: vector[None, :, None], 12: torch.stack([vector, vector.flip(0)])[..., None], 36: nearly}
    for entries, index in indexes.items():
        index = index.expand(SHAPE).contiguous()
        result = getattr(compat, f"scatter_{reduce}")(src, index, 1, dim_size=SEGMENTS)
        assert sorted_entries.pop() == entries
        result = result[0] if reduce in ("min", "max") else result
        expected = loop(reduce, src, index, 1, SEGMENTS)[0]
        grad = torch.randn_like(expected)
        assert_close(*([each, torch.autograd.grad(each, src, grad)] for each in (result, expected)))


@pytest.mark.usefixtures("portable")
@pytest.mark.parametrize("shape", [(6,), (1, 6, 3)], ids=str)
@pytest.mark.parametrize(
    ("name", "options"),
    [("sum", {}), ("mean", {}), ("std", {}), ("max", {}), ("logsumexp", {"eps": 0.5}), ("log_softmax", {"eps": 0.5})],
    ids=str,
)
def test_first_and_second_derivatives(name, options, shape):
    src = torch.randn(SHAPE, dtype=torch.float64, requires_grad=True)
    index = torch.randint(2, shape)

    def function(src):
        return getattr(compat, f"scatter_{name}")(src, index, 1, dim_size=3, **options)

    assert torch.autograd.gradcheck(function, src, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, src, fast_mode=True)


@pytest.mark.parametrize("name", ["portable", "auto"])
def test_the_index_may_be_edited_before_the_backward(name):
    src = torch.ones(3, requires_grad=True)
    index = torch.tensor([1, 0, 1])
    with ops.use_backend(name):
        result = compat.scatter_sum(src, index)
    index.zero_()
    assert torch.autograd.grad(result, src, torch.tensor([2.0, 3.0]))[0].tolist() == [3, 2, 3]


@pytest.mark.parametrize("name", ["sum", "mean", "std", "logsumexp", "softmax", "log_softmax"])
def test_src_may_be_edited_before_the_backward(name):
    function = getattr(compat, f"scatter_{name}")
    leaf = torch.tensor([1.0, 2.0, 4.0, 7.0], requires_grad=True)
    index = torch.tensor([1, 0, 1, 0])
    src = leaf.clone()
    result = function(src, index)
    src.zero_()
    assert_close(torch.autograd.grad(result[1], leaf), torch.autograd.grad(function(leaf, index)[1], leaf))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiles_as_one_graph_without_dim_size():
    compiled = torch.compile(compat.scatter_mean, backend="aot_eager", fullgraph=True)
    for index in (torch.tensor([1, 0, 1]), torch.tensor([4, 4, 2])):
        src = torch.randn(3, 3)
        assert_close(compiled(src, index, 0), compat.scatter_mean(src, index, 0))
    with pytest.raises(IndexError, match="must lie in"):
        compiled(src, index - 3, 0)
    compiled = torch.compile(compat.scatter_max, backend="eager", fullgraph=True)
    index = torch.randint(2, (3, 3))
    with ops.use_backend("portable"):
        assert_close(compiled(src, index, 0, dim_size=2), compat.scatter_max(src, index, 0, dim_size=2))


@pytest.mark.usefixtures("fresh_compiler", "portable")
def test_a_softmax_compiles_without_dim_size():
    src = torch.randn(3, 2, requires_grad=True)
    index = torch.tensor([4, 0, 4])
    compiled = torch.compile(compat.scatter_softmax, backend="aot_eager", fullgraph=True)
    results = [run(src, index, 0) for run in (compiled, compat.scatter_softmax)]
    assert_close(*([result, torch.autograd.grad(result.square().sum(), src)] for result in results))


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_inductor_keeps_an_expanded_index_expanded():
    def function(src, index):
        return compat.scatter_max(src, (index + 1)[:, None].expand_as(src), 0, dim_size=4)[0]

    src = torch.randn(6, 3, requires_grad=True)
    index = torch.tensor([1, 0, 1, 2, 2, 0])
    results = [run(src, index) for run in (torch.compile(function, fullgraph=True), function)]
    assert_close(*([result, torch.autograd.grad(result.square().sum(), src)] for result in results))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"index": torch.tensor([0, -1])}, IndexError, r"index must lie in \[0, 1\), got index\[1\] = -1"),
        ({"dim_size": 1}, IndexError, r"index\[1\] = 1"),
        ({"src": torch.ones(2, 3), "dim": 0, "dim_size": 1}, IndexError, r"got index\[1\] = 1"),
        ({"index": [0, 1]}, TypeError, "^scatter: index must be a Tensor, got list"),
        ({"index": torch.tensor([0, 2**62])}, IndexError, "must lie in"),
        ({"index": torch.tensor([0, 1, 1])}, RuntimeError, "must broadcast"),
        ({"index": torch.zeros(2, 1).long()}, RuntimeError, "must broadcast"),
        ({"index": torch.zeros(2)}, RuntimeError, "index has dtype"),
        ({"src": torch.ones(2).to(torch.float8_e5m2), "reduce": "mean"}, RuntimeError, "src has dtype"),
        ({"dim": 1}, IndexError, "dim is 1"),
        ({"out": torch.zeros(2, 1)}, RuntimeError, "out must have the 1 dimensions of src"),
        ({"out": torch.zeros(2).double()}, RuntimeError, "out must have shape"),
        ({"src": torch.ones(2) * 1j, "reduce": "max"}, RuntimeError, "^scatter: src has dtype"),
        ({"dim_size": torch.tensor(2.0)}, TypeError, "dim_size must be an int"),
        ({"reduce": "prod"}, RuntimeError, "unknown reduce"),
    ],
)
def test_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        compat.scatter(**{"src": torch.ones(2), "index": torch.tensor([0, 1])} | arguments)


def test_the_submodules_that_scripts_reach_as_attributes():
    assert compat.composite.scatter_softmax is compat.scatter_softmax
    assert compat.utils.broadcast(torch.arange(2), torch.ones(2, 3), 0).tolist() == [[0] * 3, [1] * 3]


def test_install():
    code = """
import importlib.util, sys, ops
assert "torch_scatter" not in sys.modules and "torch_geometric" not in sys.modules
ops.compat.install()
import torch_scatter.scatter
from torch_scatter import scatter, segment_csr
from torch_scatter.composite import scatter_softmax
from torch_scatter.scatter import scatter_max
from torch_scatter.utils import broadcast
assert (scatter, segment_csr, scatter_max) == (ops.compat.scatter, ops.compat.segment_csr, ops.compat.scatter_max)
assert torch_scatter.composite.scatter_std is ops.compat.scatter_std and importlib.util.find_spec("torch_scatter")

from ops.adapters.pyg import accelerate
sys.modules["torch_geometric"] = None
accelerate(sys.modules["torch"].nn.ReLU())
"""
    assert "install the extra `fanout-ops[pyg]`" in python("-c", code, check=False).stderr.splitlines()[-1]
