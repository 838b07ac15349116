"""What reads an edge's own features: `gather_reduce`'s addend, activation and wide weights, and `edge_score`."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import ops
from tests.support.allocations import allocations

from . import reference
from .test_edges import SOURCES, TARGETS, assert_with_gradients, some_edges

REDUCTIONS = ("sum", "mean", "max", "min")


def quarters(*shape, dtype=torch.float32):
    """Their products and sums are exact, so many messages tie or are 0 in any precision."""
    return (torch.randint(-8, 9, shape) / 4).to(dtype)


def check_message(reduce, shape, heads, has_addend, activation, device, count=40, dtype=torch.float32):
    source, target = some_edges(count)
    edges = ops.Edges(source.to(device), target.to(device), SOURCES, TARGETS)
    inputs = {"data": quarters(SOURCES, *shape, dtype=dtype)}
    if heads is not None:
        inputs["weights"] = quarters(count, *heads, dtype=dtype)
    if has_addend:
        inputs["addend"] = quarters(count, *shape, dtype=dtype)

    def named(tensors):
        return dict(zip(inputs, tensors, strict=True), reduce=reduce, empty=3, activation=activation)

    assert_with_gradients(
        lambda *given: ops.gather_reduce(edges=edges, **named(given)),
        lambda *given: reference.gather_reduce(source=source, target=target, num_targets=TARGETS, **named(given)),
        list(inputs.values()),
        device,
        count,
    )


def check_score(shape, has_addend, device, count=40, dtype=torch.float32):
    source, target = some_edges(count)
    edges = ops.Edges(source.to(device), target.to(device), SOURCES, TARGETS)
    shapes = [(SOURCES, *shape), (TARGETS, *shape), shape, (count, *shape)][: 3 + has_addend]
    assert_with_gradients(
        lambda a, b, vector, addend=None: ops.edge_score(a, b, vector, edges, negative_slope=0.1, addend=addend),
        lambda a, b, vector, addend=None: reference.edge_score(a, b, vector, source, target, 0.1, addend),
        [quarters(*each, dtype=dtype) for each in shapes],
        device,
        max(shape[-1], 4),
    )


@pytest.mark.parametrize(
    "case",
    [
        ("sum", (20,), None, True, "relu"),
        ("sum", (3,), (3,), False, None),
        ("mean", (2, 8), (2,), True, None),
        ("mean", (), (), False, "relu"),
        ("max", (2, 3), (2,), True, "relu"),
        ("min", (5,), (5,), True, None),
    ],
    ids=str,
)
def test_messages(case, device):
    check_message(*case, device)


@pytest.mark.parametrize(
    ("shape", "has_addend"), [((4, 8), False), ((3, 5), True), ((3,), True), ((2, 1), False)], ids=str
)
def test_edge_score(shape, has_addend, device):
    check_score(shape, has_addend, device)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("shape", [(4, 1), (1, 7), (4, 4), (4, 6), (8, 16), (3, 50), (4, 320)], ids=str)
def test_every_form(shape, backend):
    dtypes = itertools.cycle((torch.float32, torch.bfloat16, torch.float64, torch.float16, torch.float32))
    forms = itertools.product(("sum", "max"), (None, (), shape[:1], shape), (False, True), (None, "relu"))
    with ops.use_backend(backend):
        for reduce, *form in forms:
            check_message(reduce, shape, *form, "cpu", dtype=next(dtypes))
        for has_addend in (False, True) * 2:
            check_score(shape, has_addend, "cpu", dtype=next(dtypes))


def test_a_hub_that_crosses_tiles_and_rows_that_cross_panels(seven_threads):
    check_message("sum", (20,), None, True, "relu", "cpu", 5000)
    check_score((3, 400), True, "cpu", 300)


def test_a_result_with_non_temporal_stores(monkeypatch):
    monkeypatch.setattr("ops._cpu.memory.is_paged_in", lambda _: True)
    count = 100_000
    source = torch.randint(SOURCES, (count,))
    target = torch.randint(-1, TARGETS, (count,))
    data = torch.randn(SOURCES, 64)
    grad = torch.randn(TARGETS, 64)
    weights = torch.ones(count, 64, requires_grad=True)
    ops.gather_reduce(data, ops.Edges(source, target, SOURCES, TARGETS), "sum", weights=weights).backward(grad)
    assert torch.equal(weights.grad, data[source] * grad[target] * (target >= 0)[:, None])


@pytest.mark.parametrize(("wide", "narrow"), [(torch.float32, torch.bfloat16), (torch.float64, torch.float32)])
def test_an_edges_own_features_may_have_a_narrower_dtype(wide, narrow, device):
    edges = ops.Edges(*(ids.to(device) for ids in some_edges(30)), SOURCES, TARGETS)
    data = torch.randn(SOURCES, 3, dtype=wide, device=device, requires_grad=True)
    own = torch.randn(30, 3, dtype=narrow, device=device, requires_grad=True)

    def outcome(own_features):
        result = ops.gather_reduce(data, edges, "max", weights=own_features, addend=own_features.flip(0))
        scores = ops.edge_score(data, result, data[0], edges, addend=own_features)
        return scores, torch.autograd.grad(scores.sum(), data)

    assert_close(outcome(own), outcome(own.to(wide)), rtol=0, atol=0)


def test_nan_passes_the_relu_and_padding_reads_none(device):
    edges = ops.Edges(torch.tensor([0, 0, -1], device=device), torch.tensor([0, 1, 1], device=device), 2, 3)
    data = torch.tensor([[1.0] * 20, [math.nan] * 20], device=device, requires_grad=True)
    addend = torch.tensor([[math.nan], [-math.inf], [math.nan]], device=device).repeat(1, 20).requires_grad_()
    result = ops.gather_reduce(data, edges, "sum", addend=addend, activation="relu")
    assert str(result[:, 0].tolist()) == "[nan, 0.0, 0.0]"
    assert [grad[:, 0].tolist() for grad in torch.autograd.grad(result.sum(), (data, addend))] == [[1, 0], [1, 0, 0]]


def test_nan_in_padding_or_in_a_node_without_edges_reaches_no_score_or_gradient(device):
    edges = ops.Edges(torch.tensor([0, -1], device=device), torch.tensor([0, 1], device=device), 2, 2)
    rows = torch.tensor([[1.0] * 3, [math.nan] * 3], device=device, requires_grad=True)
    vector = torch.full((3,), 2.0, device=device, requires_grad=True)
    scores = ops.edge_score(rows, rows, vector, edges, addend=rows)
    assert scores.tolist() == [18, 0]
    of_rows, of_vector = torch.autograd.grad(scores, (rows, vector), rows[:, 0].detach(), create_graph=True)
    assert of_rows.tolist() == [[6] * 3, [0] * 3]
    assert of_vector.tolist() == [3] * 3
    of_rows, of_vector = torch.autograd.grad(of_rows.sum() + of_vector.sum(), (rows, vector))
    assert of_rows.tolist() == [[3] * 3, [0] * 3]
    assert of_vector.tolist() == [3] * 3


def subsets(inputs):
    """The inputs, with each alone needing a gradient, and with all."""
    for chosen in [*([each] for each in range(len(inputs))), range(len(inputs))]:
        yield [each.detach().requires_grad_(position in chosen) for position, each in enumerate(inputs)]


@pytest.mark.parametrize("heads", [(2, 1), (2, 3)], ids=str)
@pytest.mark.parametrize(("reduce", "activation"), [("mean", "relu"), ("sum", None), ("max", "relu"), ("min", None)])
def test_both_derivatives_of_messages(reduce, activation, heads, without_kernels):
    edges = ops.Edges(*some_edges(12), SOURCES, TARGETS)

    def function(data, weights, addend):
        return ops.gather_reduce(data, edges, reduce, weights=weights, addend=addend, activation=activation)

    for inputs in subsets([torch.randn(shape).double() for shape in ((SOURCES, 2, 3), (12, *heads), (12, 2, 3))]):
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_both_derivatives_of_edge_score(without_kernels):
    edges = ops.Edges(*some_edges(12), SOURCES, TARGETS)

    def function(source_data, target_data, vector, addend):
        return ops.edge_score(source_data, target_data, vector, edges, negative_slope=-0.3, addend=addend)

    for inputs in subsets([torch.randn(*rows, 2, 3).double() for rows in ([SOURCES], [TARGETS], [], [12])]):
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("reduce", [*REDUCTIONS, "edge_score"])
def test_only_gradients_are_of_edges_by_features(reduce, is_trained):
    edges = ops.Edges(*some_edges(500), SOURCES, TARGETS)
    data = torch.randn(SOURCES, 20, requires_grad=True)
    weights, addend = (torch.randn(500, 20, requires_grad=is_trained) for _ in range(2))

    def step(activation):
        if reduce == "edge_score":
            result = ops.edge_score(data, data[:TARGETS], data[0], edges, addend=addend)
        else:
            result = ops.gather_reduce(data, edges, reduce, weights=weights, addend=addend, activation=activation)
        torch.autograd.grad(result.sum(), [data, weights, addend] if is_trained else data, allow_unused=True)

    gradients = is_trained * (1 if reduce == "edge_score" else 2)
    for activation in (None, "relu"):
        assert [size for size in allocations(step, activation) if size >= addend.numel()] == [addend.nbytes] * gradients


def test_no_edges_or_no_features():
    none = torch.zeros(0, dtype=torch.int64)
    data = torch.ones(2, 3, requires_grad=True)
    vector = torch.ones(3, requires_grad=True)
    scores = ops.edge_score(data, data, vector, ops.Edges(none, none, 2, 2))
    assert [grad.abs().sum() for grad in torch.autograd.grad(scores.sum(), (data, vector))] == [0, 0]
    assert ops.edge_score(data[:, :0], data[:, :0], vector[:0], ops.Edges(IDS, IDS, 2, 2)).tolist() == [0, 0]


IDS = torch.tensor([0, 1])
ONES = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"addend": torch.ones(2)}, RuntimeError, r"addend must have shape \[2, 3\], got \[2\]"),
        ({"addend": ONES.long()}, RuntimeError, "addend has dtype"),
        ({"addend": ONES.to("meta")}, RuntimeError, "addend is on meta"),
        ({"addend": 1.0}, TypeError, "addend must be a Tensor"),
        ({"activation": "gelu"}, RuntimeError, "unknown activation 'gelu'; expected one of relu"),
        ({"activation": torch.relu}, TypeError, "activation must be a str"),
        ({"weights": torch.ones(2, 4)}, RuntimeError, r"weights must have shape \[2, 3\]"),
    ],
)
def test_errors_of_messages(options, error, message):
    with pytest.raises(error, match=message):
        ops.gather_reduce(ONES, ops.Edges(IDS, IDS, 2, 2), "sum", **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"source_data": torch.ones(2)}, RuntimeError, r"must be \[sources, \*heads, features\]"),
        ({"target_data": torch.ones(3, 3)}, RuntimeError, r"target_data must have shape \[2, 3\]"),
        ({"vector": torch.ones(1, 3)}, RuntimeError, r"vector must have shape \[3\], got \[1, 3\]"),
        ({"addend": torch.ones(3, 3)}, RuntimeError, r"addend must have shape \[2, 3\]"),
        ({"negative_slope": None}, TypeError, "negative_slope must be a float"),
        ({"edges": IDS}, TypeError, "edges must be Edges"),
    ],
)
def test_errors_of_edge_score(options, error, message):
    given = {"source_data": ONES, "target_data": ONES, "vector": ONES[0], "edges": ops.Edges(IDS, IDS, 2, 2)}
    with pytest.raises(error, match=message):
        ops.edge_score(**given | options)
