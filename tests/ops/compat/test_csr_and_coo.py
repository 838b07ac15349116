"""`ops.compat` against a loop with torch_scatter's conventions, and against torch_scatter where installed."""

import inspect
import itertools
import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from ops import compat

REDUCTIONS = ("sum", "add", "mean", "min", "max")
LENGTHS = [[2, 0, 4, 1, 0], [0, 3, 3, 0, 1]]


def loop(src, lengths, reduce, start=None):
    """For `[batch, rows, features]`: the result, the args, and the gradient of the result's sum."""
    result = src.new_zeros(len(src), len(lengths[0]), src.size(2)) if start is None else start.clone()
    args = torch.full(result.shape, src.size(1))
    gradient = torch.zeros(src.shape)
    for batch, segment, feature in itertools.product(*map(range, result.shape)):
        first = sum(lengths[batch][:segment])
        position = (batch, segment, feature)
        rows = slice(first, first + lengths[batch][segment])
        values = src[batch, rows, feature].tolist()
        if not values:
            continue
        if reduce in ("min", "max"):
            candidates = values if start is None else [start[position].item(), *values]
            winner = candidates.index((min if reduce == "min" else max)(candidates)) - (start is not None)
            if winner >= 0:
                result[position] = values[winner]
                args[position] = first + winner
                gradient[batch, first + winner, feature] = 1
        else:
            count = len(values) if reduce == "mean" else 1
            result[position] = (result[position].item() + sum(values)) / count
            gradient[batch, rows, feature] = 1 / count
    return result, args, gradient


def bounds_of(lengths, form):
    lengths = torch.tensor(lengths)
    if form == "csr":
        return torch.nn.functional.pad(lengths.cumsum(1), (1, 0))
    return torch.stack([torch.repeat_interleave(row) for row in lengths])


def check(module, device, reduce, form, dtype, is_shared, with_out):
    lengths = LENGTHS[:1] * 2 if is_shared else LENGTHS
    src, out = (torch.randint(-3, 4, (2, count, 3)).to(dtype) for count in (7, 5))
    expected, args, gradient = loop(src, lengths, reduce, out if with_out and form == "coo" else None)
    bounds = bounds_of(lengths[:1] if is_shared else lengths, form).to(device)
    leaf = src.to(device).detach().requires_grad_(dtype.is_floating_point)

    def options():
        return {"out": out.to(device, copy=True)} if with_out else {"dim_size": 5} if form == "coo" else {}

    named = getattr(module, f"segment_{reduce}_{form}")(leaf, bounds, **options())
    assert_close(named, (expected, args) if reduce in ("min", "max") else expected, check_device=False)
    given = options()
    result = getattr(module, f"segment_{form}")(leaf, bounds, reduce=reduce, **given)
    assert_close([result, given.get("out", result)], [expected] * 2, check_device=False)
    if dtype.is_floating_point:
        assert_close(torch.autograd.grad(result.sum(), leaf)[0].cpu(), gradient)


VARIANTS = list(itertools.product([torch.float32, torch.int64], [False, True], [False, True]))


@pytest.mark.parametrize("form", ["csr", "coo"])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_conventions(device, reduce, form):
    for variant in VARIANTS:
        check(compat, device, reduce, form, *variant)


@pytest.mark.parametrize("form", ["csr", "coo"])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_torch_scatter_has_the_same_conventions(reduce, form):
    torch_scatter = pytest.importorskip("torch_scatter")
    for dtype, is_shared, with_out in VARIANTS:
        if form == "csr" or not (is_shared or with_out):
            check(torch_scatter, "cpu", reduce, form, dtype, is_shared, with_out)
    # With a broadcast index its backward fails, and with `out` its args are stale, so there only values are compared.
    src = torch.randn(2, 7, 3)
    out = torch.randn(2, 5, 3)
    index = bounds_of(LENGTHS[:1], "coo")
    assert_close(*(module.segment_coo(src, index, out.clone(), reduce=reduce) for module in (compat, torch_scatter)))


def test_torch_scatter_has_the_same_signatures_and_gathers():
    torch_scatter = pytest.importorskip("torch_scatter")
    for name in set(compat.__all__) - {"install"}:
        ours, theirs = (
            inspect.signature(getattr(module, name)).parameters.values() for module in (compat, torch_scatter)
        )
        assert [(p.name, p.default, p.kind) for p in ours] == [(p.name, p.default, p.kind) for p in theirs]
    src = torch.randn(2, 5, 3)
    for form in ("csr", "coo"):
        assert_close(
            *(getattr(module, f"gather_{form}")(src, bounds_of(LENGTHS, form)) for module in (compat, torch_scatter))
        )
    assert_close(
        *(module.gather_csr(src[0], torch.arange(1, 7), torch.ones(8, 3)) for module in (compat, torch_scatter))
    )


def test_gather(device):
    src, indptr, index = (
        torch.tensor(values, device=device) for values in ([[7.0, 8], [1, 2]], [[1, 3, 4]], [[0, 0, 1]])
    )
    assert compat.gather_csr(src, indptr).tolist() == [[0, 7, 7, 8], [0, 1, 1, 2]]
    assert compat.gather_csr(src, indptr, src.new_full((2, 5), 9)).tolist() == [[9, 7, 7, 8, 9], [9, 1, 1, 2, 9]]
    assert compat.gather_coo(src, index).tolist() == [[7, 7, 8], [1, 1, 2]]
    assert compat.gather_coo(src, index[0], src.new_ones(3, 2)).tolist() == [[7, 8], [7, 8], [1, 2]]


def test_bounds_broadcast_in_part(device):
    src = torch.randn(3, 2, 7, device=device)
    bounds = bounds_of(LENGTHS, "csr").to(device)
    assert_close(compat.segment_csr(src, bounds[None]), compat.segment_csr(src, bounds.expand(3, 2, -1)))
    assert_close(compat.segment_coo(src, torch.tensor([1], device=device))[1], src.sum(0))
    assert compat.segment_csr(src[:0], bounds[0, :0]).shape == (0, 2, 7)


def test_nan_loses_and_infinities_are_kept(device):
    nan = math.nan
    inf = math.inf
    src = torch.tensor([nan, 1, nan, -inf, -inf, nan, nan], device=device)
    values, args = compat.segment_max_csr(src, torch.tensor([0, 3, 5, 7], device=device))
    assert_close(values.cpu(), torch.tensor([1, -inf, nan]), equal_nan=True)
    assert args.tolist() == [1, 3, 5]


def test_the_first_of_ties_wins_across_tiles(backend, device):
    rows = 900 if backend == "triton" else 90_000
    for features in (1, 20):
        src = torch.zeros(rows, features, device=device)
        src[rows // 3 :: 7] = 1
        assert compat.segment_max_csr(src, torch.tensor([2, rows], device=device))[1].eq(rows // 3).all()


def test_second_derivatives():
    src = torch.randn(2, 7, 3, dtype=torch.float64, requires_grad=True)
    assert gradcheck(lambda src: compat.segment_csr(src, bounds_of(LENGTHS, "csr"), reduce="max"), src)
    assert gradgradcheck(lambda src: compat.segment_csr(src, bounds_of(LENGTHS, "csr"), reduce="max"), src)


def test_compiles_with_out_and_with_sizes_that_depend_on_values():
    def function(src, indptr, index, out):
        peaks, args = compat.segment_min_coo(src, index)
        return compat.gather_csr(peaks, indptr), args, compat.segment_mean_coo(src, index, out)

    inputs = (torch.randn(2, 7, 3), bounds_of(LENGTHS, "csr"), bounds_of(LENGTHS, "coo"))
    outs = torch.ones(2, 5, 3), torch.ones(2, 5, 3)
    assert_close(
        torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs, outs[0]), function(*inputs, outs[1])
    )
    assert_close(*outs)


@pytest.mark.parametrize(
    ("name", "bounds", "options", "message"),
    [
        ("segment_coo", [1, 0, 1], {}, "index must be sorted, .* sort them"),
        ("gather_coo", [1, 0, 1], {}, "index must be sorted, .* sort them"),
        ("segment_csr", [0, 3], {"reduce": "prod"}, "unknown reduce 'prod'; expected one of sum, add, mean, min, max"),
        ("segment_csr", [[0, 3]], {}, "indptr must have from 1 to the 1 dimensions of src, got 2"),
        ("segment_max_csr", [0, 3], {"out": torch.ones(2)}, r"out must have shape \[1\]"),
        ("gather_csr", [0, 3], {}, "src must have one entry for each of the 1 segments, got 3"),
    ],
)
def test_errors(device, name, bounds, options, message):
    options = {key: value.to(device) if key == "out" else value for key, value in options.items()}
    with pytest.raises(RuntimeError, match=f"^{name}: {message}"):
        getattr(compat, name)(torch.ones(3, device=device), torch.tensor(bounds, device=device), **options)
