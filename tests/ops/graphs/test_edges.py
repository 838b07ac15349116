"""`Edges`, `gather_reduce` and `edge_dot`."""

import copy
import math
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ops
from ops.graphs.gat import gat_weights
from tests.ops.segments.reference import assert_rounded
from tests.ops.test_contract import Module

from . import reference

SOURCES = 11
TARGETS = 7


def some_edges(count):
    """With repeats and padding at either end. Target 2 has half of the edges, and target 5 none."""
    source = torch.randint(-1, SOURCES, (count,))
    target = torch.randint(-1, TARGETS, (count,))
    return source, target.masked_fill((torch.rand(count) < 0.5) | (target == 5), 2)


def assert_with_gradients(ours, exact, inputs, device, steps):
    given, copies = ([each.to(where, copy=True).requires_grad_() for each in inputs] for where in (device, "cpu"))
    result = ours(*given)
    expected = exact(*copies)
    grad = torch.randn_like(expected).to(result.dtype)
    assert_rounded(result, expected.detach(), steps, 4 * math.sqrt(steps))
    found = torch.autograd.grad(result, given, grad.to(device))
    right = torch.autograd.grad(expected, copies, grad)
    for actual, wanted in zip(found, right, strict=True):
        tolerance = 8 * torch.finfo(actual.dtype).eps * float(wanted.abs().max())
        assert_close(actual.cpu(), wanted, rtol=0, atol=tolerance)


def check_gather(reduce, shape, heads, device, count=40, dtype=torch.float32):
    source, target = some_edges(count)
    edges = ops.Edges(source.to(device), target.to(device), SOURCES, TARGETS)
    inputs = [torch.randn(SOURCES, *shape).round(decimals=1)]
    inputs += [] if heads is None else [torch.randint(-3, 4, (count, *heads)) / 3]
    assert_with_gradients(
        lambda data, weights=None: ops.gather_reduce(data, edges, reduce, weights=weights, empty=3),
        lambda data, weights=None: reference.gather_reduce(data, source, target, TARGETS, reduce, weights, 3),
        [each.to(dtype) for each in inputs],
        device,
        count,
    )


def check_dot(shape, device, count=40):
    source, target = some_edges(count)
    edges = ops.Edges(source.to(device), target.to(device), SOURCES, TARGETS)
    assert_with_gradients(
        lambda *data: ops.edge_dot(*data, edges),
        lambda *data: reference.edge_dot(*data, source, target),
        [torch.randn(SOURCES, *shape), torch.randn(TARGETS, *shape)],
        device,
        shape[-1],
    )


def check_gat(heads, device, count=40):
    source, target = some_edges(count)
    edges = ops.Edges(source.to(device), target.to(device), SOURCES, TARGETS)
    assert_with_gradients(
        lambda *scores: gat_weights(*scores, edges, 0.25),
        lambda *scores: reference.gat_weights(*scores, source, target, 0.25),
        [torch.randn(size, heads) for size in (SOURCES, TARGETS, count)],
        device,
        count,
    )


@pytest.mark.parametrize("heads", [1, 12])
def test_gat_weights(heads, device):
    check_gat(heads, device)


@pytest.mark.parametrize(
    ("reduce", "shape", "heads"),
    [
        ("sum", (3,), ()),
        ("sum", (2, 8), (2,)),
        ("mean", (), None),
        ("mean", (3,), ()),
        ("max", (3,), None),
        ("max", (3,), ()),
        ("min", (3, 5), (3,)),
    ],
    ids=str,
)
def test_gather_reduce(reduce, shape, heads, device):
    check_gather(reduce, shape, heads, device)


def test_16_bit_products_tie_where_their_rounded_values_do(device):
    check_gather("max", (20,), (), device, dtype=torch.bfloat16)


@pytest.mark.parametrize("shape", [(3,), (4, 8), (3, 5)], ids=str)
def test_edge_dot(shape, device):
    check_dot(shape, device)


@pytest.mark.parametrize("features", [100, 1039, 16_384, 20_001])
def test_a_long_dot_product_is_as_accurate_as_torchs(features, device):
    """Equal terms round the same way at each step."""
    ids = torch.zeros(1, dtype=torch.int64, device=device)
    data = torch.tensor([[[0.1], [0.7], [1.3]]], device=device).repeat(1, 1, features)
    found = ops.edge_dot(data, torch.ones_like(data), ops.Edges(ids, ids, 1, 1))
    assert_close(found.double(), data.double().sum(-1), rtol=3e-7, atol=0)


def test_a_long_dot_product_keeps_its_infinities(device):
    ids = torch.zeros(1, dtype=torch.int64, device=device)
    data = torch.ones(1, 4, 5000, device=device)
    data[0, 0, 0] = math.inf
    data[0, 1] = -3e38
    data[0, 2, 4000] = math.nan
    found = ops.edge_dot(data, torch.ones_like(data), ops.Edges(ids, ids, 1, 1))
    assert str(found.tolist()) == "[[inf, -inf, nan, 5000.0]]"


def test_a_hub_that_crosses_tiles_and_rows_that_cross_panels(seven_threads):
    check_gather("sum", (3,), (), "cpu", 20_000)
    check_gather("sum", (3, 400), (3,), "cpu", 300)
    check_dot((4, 400), "cpu", 300)


def test_the_bits_do_not_depend_on_the_threads():
    edges = ops.Edges(*some_edges(50_000), SOURCES, TARGETS)
    data = torch.randn(SOURCES, 3)
    weights = torch.randn(50_000)
    threads = torch.get_num_threads()
    results = []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(ops.gather_reduce(data, edges, "sum", weights=weights))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)


def test_nan_wins_and_padding_reads_none(device):
    edges = ops.Edges(
        torch.tensor([0, 1, 1, -1, 0], device=device), torch.tensor([0, 0, 1, 1, -1], device=device), 2, 3
    )
    data = torch.tensor([[math.nan] * 3, [-math.inf] * 3], device=device, requires_grad=True)
    result = ops.gather_reduce(data, edges, "max")
    assert str(result[:, 0].tolist()) == "[nan, -inf, 0.0]"
    assert torch.autograd.grad(result.sum(), data)[0][:, 0].tolist() == [1, 1]
    assert ops.edge_dot(data, torch.ones(3, 3, device=device), edges)[3:].tolist() == [0, 0]


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "dot"])
def test_second_derivatives(reduce):
    edges = ops.Edges(*some_edges(12), SOURCES, TARGETS)
    data = torch.randn(SOURCES, 2, 2).double().requires_grad_()
    other = torch.randn((TARGETS, 2, 2) if reduce == "dot" else (12, 2)).double().requires_grad_()

    def function(data, other):
        return (
            ops.edge_dot(data, other, edges)
            if reduce == "dot"
            else ops.gather_reduce(data, edges, reduce, weights=other)
        )

    with ops.use_backend("portable"):
        assert torch.autograd.gradgradcheck(function, (data, other), fast_mode=True)


def test_second_derivatives_of_gat_weights(without_kernels):
    edges = ops.Edges(*some_edges(12), SOURCES, TARGETS)
    scores = [torch.randn(size, 2).double().requires_grad_() for size in (SOURCES, TARGETS, 12)]
    assert torch.autograd.gradgradcheck(lambda *given: gat_weights(*given, edges, 0.25), scores, fast_mode=True)


class Largest(TorchDispatchMode):
    """Notes the most elements that a result has."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.size = max([self.size, *(leaf.numel() for leaf in tree_leaves(result) if leaf is not None)])
        return result


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_no_pass_makes_a_tensor_of_edges_by_features(reduce):
    edges = ops.Edges(*some_edges(500), SOURCES, TARGETS)
    data = torch.randn(SOURCES, 3, requires_grad=True)
    with Largest() as largest:
        weights = ops.edge_dot(data, data[:TARGETS], edges)
        ops.gather_reduce(data, edges, reduce, weights=weights).sum().backward()
    assert largest.size == 500


def test_no_sources_no_targets_or_no_features():
    padding = torch.tensor([-1, -1])
    assert ops.gather_reduce(torch.ones(0, 1), ops.Edges(padding, padding + 1, 0, 1), "max", empty=2).tolist() == [[2]]
    assert ops.edge_dot(torch.ones(1, 2), torch.ones(0, 2), ops.Edges(padding, padding, 1, 0)).tolist() == [0, 0]
    assert ops.edge_dot(torch.ones(1, 0), torch.ones(1, 0), ops.Edges(padding + 1, padding + 1, 1, 1)).tolist() == [
        0,
        0,
    ]


def test_from_offsets_leaves_out_what_is_in_no_bag():
    bags = ops.Edges.from_offsets(torch.tensor([0, 1, 2, -1, 2, 0]).int(), torch.tensor([1, 1, 4, 5]), 3)
    assert ops.gather_reduce(torch.tensor([1.0, 2.0, 4.0]), bags, "mean").tolist() == [0, 3, 4]


def test_edges_outlast_edits_and_pass_through_copies_and_export(tmp_path):
    source, target = some_edges(30)
    data = torch.randn(SOURCES, 3)
    edges = ops.Edges(source, target, SOURCES, TARGETS)
    expected = reference.gather_reduce(data, source, target, 7, "sum")
    source.zero_()
    target.zero_()
    module = Module(lambda data, edges: ops.gather_reduce(data, edges, "sum"))
    torch.export.save(torch.export.export(module, (data, edges)), tmp_path / "graph.pt2")
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    for function in (module, compiled, torch.export.load(tmp_path / "graph.pt2").module()):
        for same in (copy.deepcopy(edges), pickle.loads(pickle.dumps(edges)), edges.to("cpu")):
            assert_close(function(data, same), expected.float())
    assert repr(edges.to("meta")) == "Edges(30 edges, num_sources=11, num_targets=7)"


@pytest.mark.parametrize("reduce", ["sum", "amax"])
@pytest.mark.parametrize(
    ("data_dtype", "weights_dtype"), [(torch.bfloat16, torch.float32), (torch.float64, torch.half)]
)
def test_gradients_reach_inputs_that_promote_and_broadcast(reduce, data_dtype, weights_dtype):
    edges = ops.Edges(*some_edges(30), SOURCES, TARGETS)
    data = torch.randn(SOURCES, 2, 3, dtype=data_dtype, requires_grad=True)
    weights = torch.randn(30, 2, 1, dtype=weights_dtype, requires_grad=True)
    dtype = torch.promote_types(data_dtype, weights_dtype)
    grad = torch.randn(TARGETS, 2, 3, dtype=dtype)

    def outcome(given, by_edge):
        result = ops.gather_reduce(given, edges, reduce, weights=by_edge)
        return result, torch.autograd.grad(result, (data, weights), grad)

    assert_close(outcome(data, weights), outcome(data.to(dtype), weights.to(dtype)[..., 0]), rtol=0, atol=0)


def test_dtypes_promote():
    edges = ops.Edges(torch.tensor([0]), torch.tensor([0]), 1, 1)
    result = ops.gather_reduce(torch.ones(1, 3).bfloat16(), edges, "sum", weights=torch.tensor([1.001]))
    assert torch.equal(result, torch.full((1, 3), 1.001))


IDS = torch.tensor([0, 1])


@pytest.mark.parametrize("shape", [(2, 1, 1), (2, 3, 1), (2, 1)])
def test_weights_broadcast_along_their_last_dimensions(shape):
    data = torch.randn(2, 3, 4)[..., 0 if len(shape) == 2 else slice(None)]
    weights = torch.randn(shape)
    assert_close(ops.gather_reduce(data, ops.Edges(IDS, IDS, 2, 2), "sum", weights=weights), weights * data)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: ops.Edges(IDS, IDS, 1, 2), IndexError, r"source must lie in \[-1, 1\), got source\[1\] = 1"),
        (lambda _: ops.Edges(IDS, IDS - 2, 2, 2), IndexError, r"target\[0\] = -2"),
        (lambda _: ops.Edges(IDS, IDS[:1], 2, 2), RuntimeError, "the 2 entries of source"),
        (lambda _: ops.Edges(IDS[None], IDS, 2, 2), RuntimeError, "source must be 1-D"),
        (lambda _: ops.Edges(IDS, IDS.float(), 2, 2), RuntimeError, "target has dtype"),
        (lambda _: ops.Edges(IDS, IDS, None, 2), TypeError, "num_sources must be an int"),
        (lambda _: ops.Edges.from_offsets(IDS, IDS + 2, 2), RuntimeError, "must not exceed the 2 rows"),
        (lambda _: ops.Edges.from_offsets(IDS, None, 2), TypeError, "offsets must be a Tensor"),
        (lambda _: ops.gather_reduce(torch.ones(2), IDS, "sum"), TypeError, "edges must be Edges"),
        (lambda edges: ops.gather_reduce(torch.ones(3), edges, "sum"), RuntimeError, "each of the 2 sources"),
        (lambda edges: ops.gather_reduce(torch.ones(2), edges, "prod"), RuntimeError, "unknown reduce"),
        (lambda edges: ops.gather_reduce(IDS, edges, "sum"), RuntimeError, "data has dtype"),
        (lambda edges: ops.gather_reduce(torch.ones(2), edges, "sum", empty=None), TypeError, "empty must be"),
        (lambda edges: ops.gather_reduce(torch.ones(2), edges, "sum", weights=torch.ones(3)), RuntimeError, "weights"),
        (lambda edges: ops.edge_dot(torch.ones(2, 3), torch.ones(2, 4), edges), RuntimeError, "target_data must have"),
        (
            lambda edges: torch.vmap(lambda data: ops.edge_dot(data, data, edges))(torch.ones(3, 2)),
            RuntimeError,
            "heads, features",
        ),
        (lambda edges: ops.edge_dot(torch.ones(2), torch.ones(2), edges), RuntimeError, "heads, features"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(ops.Edges(IDS, IDS, 2, 2))
