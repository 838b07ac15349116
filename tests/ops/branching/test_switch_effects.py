"""What a compiled branch writes, asserts and holds takes effect only if that branch is taken."""

import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ops
from tests.ops.test_contract import Module

from .switches import assert_as_eager, with_gradients

pytestmark = pytest.mark.usefixtures("fresh_compiler")

BACKENDS = ["eager", "aot_eager", "inductor"]
NEGATIVE = torch.tensor([-1.0, -2, -3])
MIXED = torch.tensor([-1.0, 2, 3])


def exported(module, inputs, strict, saved=True):
    program = torch.export.export(module, inputs, strict=strict)
    file = io.BytesIO()
    if saved:
        torch.export.save(program, file)
        program = torch.export.load(io.BytesIO(file.getvalue()))
    return program.run_decompositions().module()


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(2))

    def forward(self, index, x, cache, position):
        def append(x, cache):
            cache.index_copy_(0, position, x[None])
            return cache.sum(0)

        def count(x, cache):
            self.calls[1:].add_(1)
            cache[0] = -x
            return cache[0]

        return ops.switch(index, [append, count, lambda x, cache: x * self.calls[1]], (x, cache)) + cache[1]


@pytest.mark.parametrize("how", [*BACKENDS, "export", "strict export"])
@torch.no_grad()
def test_a_branch_writes_into_an_operand_and_a_buffer_with_gradients_off(how):
    example = torch.tensor(0), torch.ones(3), torch.zeros(4, 3), torch.tensor([0])
    if how in BACKENDS:
        traced = torch.compile(Cached(), backend=how, fullgraph=True)
    else:
        traced = exported(Cached(), example, how != "export")
    outcomes = []
    for model in (traced, Cached()):
        cache = torch.zeros(4, 3)
        steps = []
        for step, index in enumerate([0, 2, 0, 1, 2, 1]):
            result = model(torch.tensor(index), torch.arange(3.0) + step, cache, torch.tensor([step // 2]))
            steps.append([result, cache.clone(), model.calls.clone()])
        outcomes.append(steps)
    assert_close(*outcomes)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_into_views_through_data_and_with_no_result(mode):
    def function(index, cache, other):
        def write(rows):
            rows.add_(1)

        def write_through_data(rows):
            other.data.mul_(2)

        ops.switch(index, [write, write_through_data, lambda rows: None], (cache.t()[1:],))

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    with mode():
        for index in map(torch.tensor, range(3)):
            found, expected = ([torch.zeros(2, 3), torch.ones(2)] for _ in range(2))
            compiled(index, *found)
            function(index, *expected)
            assert_close(found, expected)


@torch.no_grad()
def test_batch_norms_statistics():
    norm = nn.BatchNorm1d(2)
    compiled = torch.compile(lambda i, x: ops.switch(i, [torch.neg, norm], (x,)), backend="aot_eager", fullgraph=True)
    for index, mean in ((0, 0), (1, 0.1), (0, 0.1)):
        compiled(torch.tensor(index), torch.ones(3, 2))
        assert_close(norm.running_mean, torch.full((2,), float(mean)))


@torch.no_grad()
def test_a_write_into_one_of_two_aliases_is_refused():
    def function(index, x):
        return ops.switch(index, [lambda a, b: a.add_(1) + b, torch.add], (x, x[0]))

    with pytest.raises(RuntimeError, match="writes into a tensor that shares memory"):
        torch.compile(function, backend="aot_eager", fullgraph=True)(torch.tensor(0), torch.zeros(2, 2))
    assert torch.compile(function, backend="aot_eager")(torch.tensor(0), torch.zeros(2, 2)).tolist() == [[2, 2]] * 2


def first_positive(x):
    return ops.switch((x > 0).any(), [lambda rows: rows.new_zeros(()), lambda rows: rows[0]], (x[x > 0],))


def closes_over_a_count(x):
    count = (x > 0).sum().item()
    return ops.switch((x > 0).any(), [lambda x: x.sum() + count, lambda x: x.narrow(0, count - 1, 1).sum()], (x,))


def masks_inside(x):
    return ops.switch((x > 0).any(), [torch.sum, lambda x: x[x > 0][1]], (x,))


def asserts_on_values(x):
    def checked(x):
        torch._assert_async((x > 0).any(), "nothing is positive")
        return x.max()

    return ops.switch((x > 0).any(), [torch.sum, checked], (x,))


ASSERTING = [first_positive, closes_over_a_count, masks_inside, asserts_on_values]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("function", ASSERTING)
def test_an_untaken_branch_asserts_nothing(function, backend):
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for x in (NEGATIVE, MIXED):
        assert_close(compiled(x), function(x))


@pytest.mark.parametrize("function", ASSERTING)
def test_an_untaken_branch_asserts_nothing_in_the_backward(function):
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for x in (NEGATIVE.clone().requires_grad_(), MIXED.clone().requires_grad_()):
        assert_close(*(with_gradients(run(x), [x]) for run in (compiled, function)))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("function", ASSERTING)
def test_an_untaken_branch_asserts_nothing_in_an_exported_program(function, strict, request):
    if not strict and function in (first_positive, closes_over_a_count) and torch.__version__ < "2.12":
        request.applymarker(pytest.mark.xfail(reason="Dynamo takes no size that was read from data", strict=True))
    program = exported(Module(function), (MIXED,), strict, saved=function is not closes_over_a_count)
    for x in (NEGATIVE, MIXED):
        assert_close(program(x), function(x))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_taken_branch_still_asserts(backend):
    def function(index, x):
        return ops.switch(index, [torch.sum, lambda rows: rows[2]], (x[x > 0],))

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    assert compiled(torch.tensor(0), MIXED) == 5
    with pytest.raises((RuntimeError, IndexError, AssertionError)):
        compiled(torch.tensor(1), MIXED)


def test_a_branch_that_cannot_take_the_sizes_of_the_call():
    def function(index, x):
        return ops.switch(index, [torch.sum, lambda x: x[5]], (x,))

    with pytest.raises(RuntimeError, match=r"branch1 cannot be compiled\. PyTorch traces all branches, taken or not"):
        torch.compile(function, backend="aot_eager", fullgraph=True)(torch.tensor(0), MIXED)
    assert_as_eager(function, MIXED, indices=(0,), fullgraph=False)


@pytest.mark.parametrize("strict", [False, True])
def test_tensor_literals_in_an_exported_program(strict):
    def function(index, x):
        def inner(x):
            return ops.switch(index - 1, [lambda x: x + torch.tensor([5.0, 7.0]), torch.neg], (x,))

        return ops.switch(index, [lambda x: x * torch.tensor([2.0, 3.0]).add_(1), inner], (x,))

    program = exported(Module(function), (torch.tensor(0), torch.ones(2)), strict)
    x = torch.randn(2)
    for index in map(torch.tensor, (0, 1, 2, 0)):
        assert_close(program(index, x), function(index, x))
