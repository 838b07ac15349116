"""Every function of `ops.compat` in TorchScript, in forward mode, with its results edited, and beside a NaN."""

import io
import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import ops
from autotune import workload_files
from ops import compat
from tests.support.compiled import outside_interpreter
from tests.support.driver import stand_in
from tests.support.keys import keys_of
from tests.support.optional import needs, needs_script
from tests.support.process import python

pytestmark = [pytest.mark.usefixtures("without_kernels"), pytest.mark.filterwarnings("ignore:.*torch.jit")]
every_function = pytest.mark.parametrize("name", [name for name in compat.__all__ if name != "install"])

INDEX = torch.tensor([0, 0, 0, 2, 3, 3])
INDPTR = torch.tensor([0, 3, 3, 4, 6])


def arguments(name):
    src = torch.randn(4 if name.startswith("gather") else 6, 2, requires_grad=True)
    return (src, INDEX, 0) if name.startswith("scatter") else (src, INDPTR if name.endswith("csr") else INDEX)


def outcome(function, src, *args, edit=lambda leaf: leaf, **options):
    leaves = [edit(leaf) for leaf in tree_leaves(function(src, *args, **options))]
    return leaves, torch.autograd.grad(leaves[0].sin().sum(), src)[0]


@needs_script
@every_function
def test_scripted(name):
    function = getattr(compat, name)
    scripted = torch.jit.script(function)
    args = arguments(name)
    expected = outcome(function, *args)
    for _ in range(3):  # The third call runs an optimised graph.
        assert_close(outcome(scripted, *args), expected, rtol=0, atol=0)
    if "softmax" not in name:
        outs = [torch.ones_like(expected[0][0]) for _ in range(2)]
        assert_close(outcome(scripted, *args, out=outs[0]), outcome(function, *args, out=outs[1]), rtol=0, atol=0)
        assert_close(*outs, rtol=0, atol=0)


@needs_script
def test_a_saved_script_keeps_a_call_that_only_writes_out():
    def function(src: torch.Tensor, index: torch.Tensor):
        out = torch.zeros(4)
        before = out + 1
        compat.scatter(src, compat.utils.broadcast(index, src, -1), out=out, reduce="max")
        return before, out + 1

    file = io.BytesIO()
    torch.jit.save(torch.jit.script(function), file)
    file.seek(0)
    scripted = torch.jit.load(file)
    for _ in range(3):
        assert [each.tolist() for each in scripted(torch.arange(6.0), INDEX)] == [[1] * 4, [3, 1, 4, 6]]
    with pytest.raises(RuntimeError, match="must lie in"):
        scripted(torch.arange(6.0), INDEX + 1)


@needs_script
def test_pygs_layers_can_be_scripted_after_install():
    needs("torch_geometric")
    code = """
import torch, ops
ops.compat.install()
from torch_geometric import nn, typing, utils
assert typing.WITH_TORCH_SCATTER
x, edge_index, ptr = torch.randn(4, 2), torch.tensor([[0, 1, 2], [1, 1, 3]]), torch.tensor([0, 1, 4])
for layer in (nn.GCNConv(2, 2), nn.SAGEConv(2, 2, "max"), nn.AGNNConv()):
    torch.testing.assert_close(torch.jit.script(layer)(x, edge_index), layer(x, edge_index))
torch.testing.assert_close(torch.jit.script(utils.softmax)(x, None, ptr), utils.softmax(x, None, ptr))
"""
    python("-c", code, FANOUT_BACKEND="portable")


@every_function
def test_forward_mode(name):
    src, *args = arguments(name)

    def function(src):
        return tree_leaves(getattr(compat, name)(src, *args))[0]

    def loss(src):
        return function(src).sin().sum()

    src = src.detach().double()
    if name == "scatter_mul":
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jacfwd(function)(src)
        return
    assert_close(torch.func.jvp(function, (src,), (src,))[0], function(src))
    assert_close(torch.func.jacfwd(function)(src), torch.func.jacrev(function)(src))
    expected = torch.autograd.functional.hessian(loss, src)
    assert_close(torch.func.hessian(loss)(src), expected)
    assert_close(torch.func.jacfwd(torch.func.jacfwd(loss))(src), expected)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", ["scatter_mean", "segment_max_csr"])
def test_forward_mode_inside_a_compiled_function(name):
    src, *args = arguments(name)
    options = {"dim_size": 4} if name == "scatter_mean" else {}

    def function(src):
        return tree_leaves(getattr(compat, name)(src, *args, **options))[0] + src[:1]

    def tangent(src):
        return torch.func.jvp(function, (src,), (src,))[1]

    assert_close(torch.compile(tangent, backend="aot_eager", fullgraph=True)(src.detach()), tangent(src.detach()))


def test_forward_mode_with_batches_rows_in_no_segment_and_out():
    indptr = torch.tensor([[1, 1, 3], [0, 2, 4]])
    index = torch.randint(3, (2, 4, 3))
    functions = [
        lambda src: compat.segment_csr(src, indptr, reduce="mean"),
        lambda src: compat.gather_csr(src[:, :2], indptr),
        lambda src: compat.scatter_max(src, index, 1, dim_size=4)[0],
        lambda src: compat.scatter_mean(src, index, 1, out=src * 2),
    ]
    src = torch.randn(2, 4, 3, dtype=torch.float64, requires_grad=True)
    for function in functions:
        assert torch.autograd.gradcheck(function, src, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("indptr", [[0, 3, 7], [-1, 3, 6], [0, 4, 3], [[0, 3, 6], [0, 4, 3]]], ids=str)
@outside_interpreter
def test_a_gpu_asserts_indptr_with_no_sync(indptr):
    src = torch.ones(2, 6) if isinstance(indptr[0], list) else torch.ones(6)
    with stand_in() as device:
        compat.segment_csr(torch.ones(6), INDPTR)
        with pytest.raises(RuntimeError, match="segment_csr: indptr is out of range"):
            compat.segment_csr(src, torch.tensor(indptr))
    assert device.syncs == 0


@pytest.mark.parametrize("name", ["scatter_std", "scatter_max", "segment_mean_coo", "gather_csr"])
def test_a_recorded_call_gives_the_same_bits_and_lines_that_reach_its_kernels(name, monkeypatch, tmp_path):
    function = partial(outcome, getattr(compat, name), *arguments(name), edit=lambda leaf: leaf.mul_(2))
    with ops.use_backend("cpu"):
        expected = function()
        keys = keys_of(function)
        with monkeypatch.context() as patch:
            patch.setenv("FANOUT_RECORD", str(tmp_path / "calls.jsonl"))
            assert_close(function(), expected, rtol=0, atol=0)
        lines = workload_files.read([tmp_path / "calls.jsonl"], 2**30)
        assert keys == set().union(*(keys_of(line.workload.run, torch.device("cpu")) for line in lines)) != set()


@every_function
def test_vmap_over_the_data_and_over_the_bounds(name):
    src, bounds, *dim = arguments(name)
    options = {} if "csr" in name or "gather" in name else {"dim_size": 5}

    def loss(src, bounds):
        if name == "gather_csr":
            options["out"] = src.new_zeros(6, 2) * src.sum()
        leaves = tree_leaves(getattr(compat, name)(src, bounds, *dim, **options))
        return leaves[0].sin().sum(), leaves

    function = torch.func.grad(loss, has_aux=True)
    sources = torch.stack([src, src.flip(0)]).detach()
    for dims, other in (((0, None), bounds), ((0, 0), bounds // 2)):
        found = torch.vmap(function, dims)(sources, bounds if dims[1] is None else torch.stack([bounds, other]))
        assert_close([leaf[1] for leaf in tree_leaves(found)], tree_leaves(function(sources[1], other)))


@every_function
def test_results_may_be_edited_in_place(name):
    function = getattr(compat, name)
    args = arguments(name)
    assert_close(
        outcome(function, *args, edit=lambda leaf: leaf.mul_(2)), outcome(function, *args, edit=lambda leaf: leaf * 2)
    )


@every_function
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38])
def test_a_nan_or_an_overflow_stays_in_its_segment_and_feature(name, value):
    function = getattr(compat, name)
    src, *args = arguments(name)
    spoiled = src.detach().clone()
    spoiled[: 1 if name.startswith("gather") else 3, 0] = value
    (found, *_), found_grad = outcome(function, spoiled.requires_grad_(), *args)
    (expected, *_), expected_grad = outcome(function, src, *args)
    for one, other in ((found, expected), (found_grad, expected_grad)):
        first = 3 if len(one) == len(INDEX) else 1
        assert_close((one[first:], one[:, 1]), (other[first:], other[:, 1]))


def test_the_deviation_of_one_row_or_of_equal_rows_has_the_gradient_zero():
    src = torch.tensor([2.0, 2, 2, 5, 1, 3], requires_grad=True)
    (grad,) = torch.autograd.grad(compat.scatter_std(src, INDEX).sum(), src, create_graph=True)
    assert_close(grad, torch.tensor([0, 0, 0, 0, -(0.5**0.5), 0.5**0.5]))
    assert torch.autograd.grad(grad.square().sum(), src)[0].isfinite().all()


@pytest.mark.parametrize("eps", [1e-12, 0.5])
def test_the_logsumexp_of_a_masked_segment_is_a_constant(eps):
    src = torch.tensor([-math.inf, -math.inf, 0], requires_grad=True)
    result = compat.scatter_logsumexp(src, torch.tensor([0, 0, 1]), eps=eps)
    assert_close(result, torch.tensor([0, math.log1p(eps)]))
    assert_close(torch.autograd.grad(result.sum(), src)[0], torch.tensor([0.0, 0, 1]))
