"""`scatter`'s sums and means on the CPU, where they need no sort."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

import ops
from ops import compat
from ops.adapters.torch_scatter.modules import broadcast
from ops.routing.backends import cpu as routing


@pytest.fixture(autouse=True)
def never_sorts(monkeypatch):
    monkeypatch.delattr(routing, "_sort")
    with ops.use_backend("cpu"):
        yield


def exact(src, index, dim, segments, reduce):
    index = broadcast(index, src, dim).long()
    zeros = torch.zeros(*src.shape[:dim], segments, *src.shape[dim + 1 :], dtype=torch.float64)
    totals = zeros.scatter_add(dim, index, src.double())
    return totals if reduce == "sum" else totals / zeros.scatter_add(dim, index, torch.ones_like(src).double()).clamp(1)


def check(src, index, dim, segments, reduce):
    src.requires_grad_()
    result = compat.scatter(src, index, dim, dim_size=segments, reduce=reduce)
    expected = exact(src, index, dim, segments, reduce).to(src.dtype)
    grad = torch.randn_like(expected)
    assert_close(*([each, torch.autograd.grad(each, src, grad)] for each in (result, expected)))


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_any_shape_of_data_and_index(reduce):
    draw = random.Random(0)
    for _ in range(150):
        leading = [draw.choice([1, 2, 3]) for _ in range(draw.randrange(3))]
        trailing = draw.choice([[], [1], [2], [3], [8], [17], [2, 3], [3, 1]])
        shape = [*leading, draw.choice([1, 5, 37]), *trailing]
        dim = len(leading)
        sizes = [size if each == dim or draw.random() < 0.4 else 1 for each, size in enumerate(shape)]
        segments = draw.choice([1, 4, 50])
        check(torch.randn(shape), torch.randint(segments, sizes), dim, segments, reduce)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("features", [1, 3])
def test_other_dtypes(dtype, features):
    check(torch.randn(2, 900, features).to(dtype), torch.randint(3, (900,), dtype=torch.int32), 1, 5, "mean")


@pytest.mark.parametrize(("features", "reduce"), [(1, "sum"), (1, "mean"), (3, "mean")])
@pytest.mark.parametrize("segments", [3, 5_001, 300_001])
def test_threads_do_not_change_the_bits(features, reduce, segments):
    src = torch.randn(200_001, features) * 10 ** (12 * torch.rand(200_001, 1))
    index = torch.randint(segments, (200_001,))
    results = []
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(compat.scatter(src, index, 0, dim_size=segments, reduce=reduce))
        check(src, index, 0, segments, reduce)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize(("shape", "ids_shape"), [((300,), (300,)), ((2, 300, 3), (300,)), ((2, 300, 2), (2, 300, 2))])
def test_far_more_segments_than_rows(shape, ids_shape, reduce):
    segments = 5 * 2**14 + 3
    ends = torch.arange(6) * -(-segments // 5)  # Of the five windows.
    ids = torch.cat([ends - 1, ends, torch.randint(segments, (40,))]).clamp(0, segments - 1)
    index = ids[torch.randint(len(ids), ids_shape)]
    dim = min(len(shape) - 1, 1)
    check(torch.randn(shape), index, dim, segments, reduce)
    for stray in (-1, segments):
        index.view(-1)[-1] = stray
        with pytest.raises(IndexError, match="index must lie in"):
            compat.scatter(torch.randn(shape), index, dim, dim_size=segments, reduce=reduce)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_long_sum_does_not_drift(dtype):
    src = torch.full((2_000_000,), 0.1, dtype=dtype)
    total = compat.scatter_sum(src, torch.zeros(len(src), dtype=torch.int64))
    assert math.isclose(total.item(), src[0].item() * len(src), rel_tol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_nan_or_infinity_stays_in_its_own_place(dtype):
    src = torch.tensor([[1, 2, 3], [math.nan, math.inf, 1], [4, 5, 6], [1, 1, 1]], dtype=dtype)
    result = compat.scatter_sum(src, torch.tensor([0, 1, 0, 1]), 0)
    assert_close(result, torch.tensor([[5, 7, 9], [math.nan, math.inf, 2]], dtype=dtype), equal_nan=True)


@pytest.mark.parametrize("stray", [-1, 7, 2**40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_an_id_out_of_range_is_named_in_any_chunk(stray, dtype):
    index = torch.randint(7, (200_000,))
    index[199_998] = stray
    with pytest.raises(IndexError, match=rf"scatter_sum: index must lie in \[0, 7\), got index\[199998\] = {stray}"):
        compat.scatter_sum(torch.ones(200_000, dtype=dtype), index, dim_size=7)


def test_integers_are_exact():
    src = torch.tensor([[2**60, 1], [1, 2], [5, 6]])
    assert compat.scatter_sum(src, torch.tensor([1, 1, 0]), 0).tolist() == [[5, 6], [2**60 + 1, 3]]
    assert compat.scatter_sum(src, torch.tensor([[1, 0], [1, 1], [0, 0]]), 0).tolist() == [[5, 7], [2**60 + 1, 2]]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_one_id_that_differs_among_copies_is_found_anywhere(dtype):
    for shape, dim in (((3, 19, 1), 1), ((2, 3, 7), 1), ((2, 3, 2), 2), ((4, 9, 1), 0)):
        ids = torch.randint(9, shape, dtype=dtype).narrow(dim, 0, 1).expand(shape).contiguous()
        assert routing.are_copies(ids, dim)
        for position in range(ids.numel()):
            other = ids.clone()
            other.view(-1)[position] += torch.iinfo(dtype).min
            assert not routing.are_copies(other, dim)
