"""Seeded properties against the float64 loop, and agreement with ATen, on every back end."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import ops

from . import reference

KINDS = ("sum", "mean", "prod", "max", "min")
F32 = torch.float32
BF16 = torch.bfloat16
F16 = torch.float16
F64 = torch.float64

# Each kind in each dtype. The features also vary, as each of 1, 2, 4, 8 and "other" has its own CPU kernel to compile.
CELLS = [(kind, F32, shapes) for kind in KINDS for shapes in ([(), (1,)], [(3,), (2, 8), (37,)])] + [
    (kind, dtype, [[(2,)], [(5,), (3, 7)], [(2, 2)], [(8,)], [(16,), (19,)]][(row + column) % 5])
    for row, kind in enumerate(KINDS)
    for column, dtype in enumerate((BF16, F16, F64))
]


@st.composite
def problems(draw, feature_shapes):
    """Data as `[batches, rows, *features]`, each batch's spans, and how to put them to the public functions."""
    form = draw(st.sampled_from(["lengths", "offsets", "indices"]))
    lengths = draw(st.lists(st.sampled_from([0, 1, 2, 3, 7, 17, 40]), min_size=1, max_size=6))
    before, after = (draw(st.integers(0, 3)) * (form == "offsets") for _ in range(2))
    batch = draw(st.sampled_from([(), (), (2,), (2, 1)]))
    is_shared = not batch or draw(st.booleans())
    orders = [lengths if is_shared else draw(st.permutations(lengths)) for _ in range(math.prod(batch))]
    as_lengths = torch.tensor(orders)
    bounds = {
        "lengths": as_lengths,
        "offsets": before + torch.nn.functional.pad(as_lengths.cumsum(1), (1, 0)),
        "indices": torch.stack([torch.repeat_interleave(row) for row in as_lengths]),
    }[form].to(draw(st.sampled_from([torch.int32, torch.int64])))
    shape = (*batch, before + sum(lengths) + after, *draw(st.sampled_from(feature_shapes)))
    axis = len(batch) - len(shape) * draw(st.booleans())
    torch.manual_seed(draw(st.integers(0, 1000)))
    bounds = bounds[0] if is_shared else bounds.view(*batch, bounds.size(1))
    return shape, len(batch), [reference.spans_of(order, before) for order in orders], form, bounds, axis


def by_batch(function, batch_dims, spans, *tensors):
    flat = [tensor.reshape(len(spans), *tensor.shape[batch_dims:]) for tensor in tensors]
    results = torch.stack([function(own, *(tensor[batch] for tensor in flat)) for batch, own in enumerate(spans)])
    return results.reshape(*tensors[0].shape[:batch_dims], *results.shape[1:])


def examples(backend):
    return settings(max_examples=6 if backend == "triton" else 25)


@pytest.mark.parametrize(("kind", "dtype", "feature_shapes"), CELLS, ids=str)
def test_reduce_and_its_gradient(backend, device, kind, dtype, feature_shapes):
    @examples(backend)
    @given(problems(feature_shapes), st.sampled_from([None, 0.75, -2]), st.booleans())
    def check(problem, initial, with_specials):
        shape, batch_dims, spans, form, bounds, axis = problem
        data = (torch.randn(shape) * 2).round() if kind in ("max", "min") else torch.randn(shape)
        if kind == "prod":
            data = data.sign() * (data / 4).exp()
        if with_specials:
            specials = torch.tensor([0, math.inf, -math.inf, math.nan])[torch.randint(4, shape)]
            data = torch.where(torch.rand(shape) < 0.05, specials, data)
        data = data.to(dtype)
        options = {form: bounds.to(device), "axis": axis, "initial": initial}
        leaf = data.to(device).detach().requires_grad_()
        output = ops.segment_reduce(leaf, kind, num_segments=len(spans[0]), **options)
        grad = torch.randn(output.shape).to(dtype)
        gradients = list(torch.autograd.grad(output, leaf, grad.to(device)))
        if form != "indices":
            gradients.append(ops.segment_reduce_backward(grad.to(device), output, leaf, kind, **options))

        expected = by_batch(lambda own, x: reference.reduce(x, kind, own, initial), batch_dims, spans, data)
        reference.assert_rounded(output, expected, 40, magnitude=4 * (kind in ("sum", "mean")))
        expected = by_batch(
            lambda own, x, g: reference.backward(g, x, kind, own, initial), batch_dims, spans, data, grad
        )
        for gradient in gradients:
            reference.assert_rounded(gradient, expected, 40)

    check()


@pytest.mark.parametrize("dtype", [F32, BF16, torch.complex64, torch.int16, torch.bool], ids=str)
def test_expand(backend, device, dtype):
    @examples(backend)
    @given(problems([(), (3,), (20,)]), st.booleans())
    def check(problem, with_size):
        shape, batch_dims, spans, form, bounds, axis = problem
        values = (
            torch.randn(
                *shape[:batch_dims], len(spans[0]), *shape[batch_dims + 1 :], dtype=dtype if dtype.is_complex else F32
            )
            * 9
        ).to(dtype)
        size = shape[batch_dims] if with_size else None
        result = ops.segment_expand(values.to(device), axis=axis, size=size, **{form: bounds.to(device)})
        rows = size if with_size else spans[0][-1][1]
        assert_close(
            result.cpu(),
            by_batch(lambda own, x: reference.expand(x, own, rows), batch_dims, spans, values),
            rtol=0,
            atol=0,
        )

    check()


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize(
    ("dtype", "feature_shapes"), [(F32, [()]), (F32, [(3,), (20,)]), (BF16, [(8,)]), (F64, [(3,)])], ids=str
)
def test_softmax_family(backend, device, name, dtype, feature_shapes):
    @examples(backend)
    @given(problems(feature_shapes), st.sampled_from([0, 1e4, -300]))
    def check(problem, shift):
        shape, batch_dims, spans, form, bounds, axis = problem
        data = (torch.randn(shape) * 3 + shift).to(dtype)
        leaf = data.to(device).detach().requires_grad_()
        exact = data.double().detach().requires_grad_()
        output = getattr(ops, f"segment_{name}")(
            leaf, axis=axis, num_segments=len(spans[0]), **{form: bounds.to(device)}
        )
        expected = by_batch(lambda own, x: reference.softmax_family(name, x, own), batch_dims, spans, exact)
        reference.assert_rounded(output, expected.detach(), 40, magnitude=name != "softmax")
        grad = torch.randn(output.shape).to(dtype)
        (gradient,) = torch.autograd.grad(output, leaf, grad.to(device))
        (right,) = torch.autograd.grad(expected, exact, grad.double())
        if dtype == BF16 and name != "logsumexp":  # These two start from the output, which was rounded.
            assert_close(gradient.cpu().double(), right, rtol=2**-7, atol=2**-7 * 8)
        else:
            reference.assert_rounded(
                gradient, right, 40, magnitude=1 + abs(shift) * (name == "logsumexp" and dtype == F64)
            )

    check()


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_softmax_family_treats_infinities_and_nan_as_torch_does(device, name):
    inf = math.inf
    nan = math.nan
    segments = [[-inf, 1, 2], [-inf, -inf], [inf, 1], [inf, inf], [nan, 1], [1, inf, nan], [], [-200, 0], [3e38, -3e38]]
    lengths = [len(segment) for segment in segments]
    data = torch.tensor([value for segment in segments for value in segment])
    output = getattr(ops, f"segment_{name}")(data.to(device), lengths=torch.tensor(lengths, device=device))
    reference.assert_rounded(output, reference.softmax_family(name, data, reference.spans_of(lengths)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["lengths", "offsets"])
@pytest.mark.parametrize("initial", [None, 0.5])
def test_agrees_with_aten(device, kind, form, initial):
    lengths = torch.tensor([[3, 0, 5, 1], [2, 2, 0, 5]])
    bounds = lengths if form == "lengths" else torch.nn.functional.pad(lengths.cumsum(1), (1, 0))
    data = torch.randn(2, 9, 3)
    grad = torch.randn(2, 4, 3)
    options = {"axis": 1, "initial": initial}
    output = torch.segment_reduce(data, kind, **{form: bounds}, **options)
    gradient = torch.ops.aten._segment_reduce_backward(grad, output, data, kind, **{form: bounds}, **options)
    grad = grad.to(device)
    data = data.to(device)
    options[form] = bounds.to(device)
    ours = ops.segment_reduce(data, kind, **options)
    assert_close(ours.cpu(), output, equal_nan=True, check_stride=True)
    assert_close(ops.segment_reduce_backward(grad, ours, data, kind, **options).cpu(), gradient, check_stride=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integers_are_exact_and_wrap(device, dtype):
    low = torch.iinfo(dtype).min
    high = torch.iinfo(dtype).max
    data = torch.tensor([high, 2, low + 1, high - 1, 3], dtype=dtype)
    lengths = torch.tensor([2, 0, 3])
    pieces = data.split(lengths.tolist())
    expected = {
        "sum": [int(piece.sum(dtype=dtype)) for piece in pieces],
        "prod": [int(piece.prod(dtype=dtype)) for piece in pieces],
        "max": [high, low, high - 1],
        "min": [2, high, low + 1],
    }
    for kind, values in expected.items():
        assert_close(
            ops.segment_reduce(data.to(device), kind, lengths=lengths.to(device)).cpu(),
            torch.tensor(values, dtype=dtype),
        )
    assert ops.segment_reduce(data.to(device), "min", lengths=lengths.to(device), initial=high - 2)[1] == high - 2


@pytest.mark.parametrize("kind", ["sum", "mean", "prod"])
@pytest.mark.parametrize("initial", [None, 2, 1 - 2j])
def test_complex(device, kind, initial):
    data = torch.randn(6, 3, dtype=torch.complex64)
    data[1, 0] = 0
    leaf = data.to(device).detach().requires_grad_()
    exact = data.to(torch.complex128).requires_grad_()
    output = ops.segment_reduce(leaf.conj(), kind, offsets=torch.tensor([0, 3, 5], device=device), initial=initial)
    pieces = exact.conj()[:5].split([3, 2])
    if kind == "prod":
        expected = torch.stack([piece.prod(0) * (initial or 1) for piece in pieces])
    else:
        expected = torch.stack(
            [(piece.sum(0) + (initial or 0)) / (len(piece) if kind == "mean" else 1) for piece in pieces]
        )
    grad = torch.randn_like(expected)
    assert_close(output.cpu(), expected.to(data.dtype))
    assert_close(
        torch.autograd.grad(output, leaf, grad.to(output))[0].cpu(),
        torch.autograd.grad(expected, exact, grad)[0].to(data.dtype),
    )
