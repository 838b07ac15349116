"""`switch` in eager mode and under `vmap`."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ops
from tests.support.optional import needs_script

BRANCHES = [torch.sin, torch.cos, torch.exp]


@pytest.mark.parametrize(
    ("index", "taken"),
    [
        *[(1, 1), (-5, 0), (99, 2), (2**70, 2), (True, 1), (np.int64(2), 2)],
        *[(torch.tensor(-5), 0), (torch.tensor([[99]]), 2), (torch.tensor(True), 1)],
        *[(torch.tensor(200, dtype=torch.uint8), 2), (torch.tensor(2**63, dtype=torch.uint64), 2)],
    ],
    ids=repr,
)
def test_runs_only_the_branch_of_the_clamped_index(index, taken):
    ran = []
    assert ops.switch(index, [lambda number=number: ran.append(number) or number for number in range(3)]) == taken
    assert ran == [taken]


def test_is_a_plain_call():
    x = torch.ones(2)
    result = object()
    assert ops.switch(torch.tensor(0), [lambda given: given["x"][0].add_(1), None.__eq__], [{"x": (x,)}]) is x
    assert x.tolist() == [2, 2]
    assert ops.switch(torch.tensor(1), (torch.neg, lambda: result)) is result


def test_one_branch_is_called_without_reading_the_index():
    assert ops.switch(torch.tensor(3, device="meta"), [torch.neg], (torch.ones(1),)) == -1


def test_untaken_modules_get_no_gradient():
    layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))
    ops.switch(torch.tensor(1), layers, (torch.ones(2),)).sum().backward()
    assert layers[0].weight.grad is None
    assert layers[1].weight.grad.tolist() == [[1, 1], [1, 1]]


def test_transforms_with_one_index():
    x = torch.randn(3)

    def function(x):
        return ops.switch(torch.tensor(1), [pytest.fail, torch.sin], (x,))

    assert_close(torch.vmap(torch.func.grad(function))(x), x.cos())
    assert_close(torch.func.jvp(function, (x,), (torch.ones(3),))[1], x.cos())


@pytest.mark.parametrize("compiled", [False, True])
def test_vmap_gives_each_element_its_own_branch(compiled):
    def function(index, x):
        return ops.switch(index, [lambda x, f=f: {"y": f(x), "rest": (3, None)} for f in BRANCHES], (x,))["y"]

    index = torch.tensor([2, -1, 1, 7])
    x = torch.randn(4, 5)
    mapped = torch.vmap(function)
    result = (torch.compile(mapped, backend="aot_eager", fullgraph=True) if compiled else mapped)(index, x)
    assert_close(result, torch.stack([function(*pair) for pair in zip(index, x, strict=True)]))


def test_vmap_lets_no_nan_out_of_an_untaken_branch():
    def function(x, index):
        return ops.switch(index, [torch.sqrt, torch.neg], (x,))

    x = torch.tensor([4.0, -1, 0], requires_grad=True)
    index = torch.tensor([0, 1, 1])
    assert torch.vmap(torch.func.grad(function))(x, index).tolist() == [0.25, -1, -1]
    assert torch.autograd.grad(torch.vmap(function)(x, index).sum(), x)[0].tolist() == [0.25, -1, -1]


class Root(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, weight):
        return (x * weight).sqrt()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx, grad):
        x, weight, output = ctx.saved_tensors
        return grad * weight / (2 * output), grad * x / (2 * output)


def filled(x, w):
    """It needs a gradient only from its first write on."""
    result = torch.zeros_like(x)
    for position in range(2):
        result[position] = x[position].sqrt() * w[0, position]
    return result


def edited_after_a_transform(x, w):
    result = torch.vmap(torch.neg)((x * w[0]).sqrt())
    result[0] = 1
    return result


def edited_in_a_transform(x, w):
    result = x * w[0]
    torch.vmap(torch.sqrt_)(result)
    return result


CLOSURES = {
    "filled": filled,
    "edited after a transform": edited_after_a_transform,
    "edited in a transform": edited_in_a_transform,
    "product": lambda x, w: (x * w[0]).sqrt(),
    "root first": lambda x, w: x.sqrt() * w[0],
    "linear": lambda x, w: nn.functional.linear(x.log(), w, bias=w[0]),
    "derived weight": lambda x, w: (x @ w.exp().T).sqrt(),
    "convolution": lambda x, w: torch.conv1d(x.sqrt()[None], w[:, None]).view(2),
    "norm": lambda x, w: nn.functional.layer_norm(x.sqrt(), [2], w[0], w[1]),
    "look-up": lambda x, w: w[x.argmax()[None]][0] * x.sqrt(),
    "list": lambda x, w: torch.stack([x, w[0]]).prod(0).sqrt(),
    "in place": lambda x, w: x.sqrt().mul_(w[0].clone().add_(1)),
    "singular at zero": lambda x, w: torch.linalg.inv(torch.diag(x @ w)).sum(0).sqrt(),
    "own function": lambda x, w: Root.apply(x, w[0]),
    "nested": lambda x, w: ops.switch(x[0] > 3, [lambda x: x.sqrt() @ w, lambda x: (x - 3).abs().sqrt() * w[0]], (x,)),
    "an op of ours": lambda x, w: ops.switch_linear(torch.tensor([0]), x.sqrt()[None], w[None])[0],
    "inner vmap": lambda x, w: torch.vmap(lambda y, row: (y.sqrt() * row).sum())(x, w),
    "inner vmap of a product": lambda x, w: torch.vmap(lambda row: row @ x.sqrt())(w),
    "inner transform": lambda x, w: torch.func.grad(lambda y: (y * w[0]).sqrt().sum())(x),
}


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("name", CLOSURES)
def test_vmap_lets_no_nan_into_the_gradient_of_a_closure(name):
    def function(weight, index, x):
        return ops.switch(index, [lambda x: CLOSURES[name](x, weight), lambda x: x * weight[1]], (x,)).square().sum()

    weight = (torch.rand(2, 2) + 1).requires_grad_()
    index = torch.tensor([0, 1, 0])
    x = torch.tensor([[4.0, 1], [-1, -2], [2, 3]])
    each = torch.stack([torch.autograd.grad(function(weight, *pair), weight)[0] for pair in zip(index, x, strict=True)])
    mapped = torch.vmap(function, (None, 0, 0))
    assert_close(torch.autograd.grad(mapped(weight, index, x).sum(), weight)[0], each.sum(0))
    assert_close(torch.func.grad(lambda weight: mapped(weight, index, x).sum())(weight), each.sum(0))
    assert_close(torch.vmap(torch.func.grad(function), (None, 0, 0))(weight, index, x), each)
    assert_close(
        torch.autograd.grad(torch.vmap(function)(weight.expand(3, 2, 2), index, x).sum(), weight)[0], each.sum(0)
    )


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("name", CLOSURES)
def test_vmap_passes_on_the_nan_of_a_taken_branch(name):
    def function(index, x):
        return ops.switch(index, [lambda x: CLOSURES[name](x, weight), torch.neg], (x,)).sum()

    weight = (torch.rand(2, 2) + 1).requires_grad_()
    total = torch.vmap(function)(torch.arange(2), torch.tensor([[-1.0, -2], [1, 2]])).sum()
    assert torch.autograd.grad(total, weight)[0].isnan().any()


def root_of_product(x, w):
    return (x * w).sqrt()


@needs_script
@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_closure_that_torchscript_reads_has_the_right_gradient_or_raises(is_leaf):
    def by_closure(weight, index, x):
        weight = weight if is_leaf else weight * 1
        return ops.switch(index, [lambda x: scripted(x, weight), torch.mul(2, weight).add], (x,))

    def by_operand(weight, index, x):
        return ops.switch(index, [scripted, lambda x, w: x + 2 * w], (x, weight))

    def by_autograd(function, x):
        return torch.autograd.grad(torch.vmap(function, (None, 0, 0))(weight, index, x).sum(), weight)[0]

    def by_element(function, x):
        return torch.vmap(torch.func.grad(function), (None, 0, 0))(weight, index, x).sum()

    def scripted(x, w):
        with torch.jit.optimized_execution(False):  # Torch's optimized graphs raise under `vmap`.
            return torch.jit.script(root_of_product)(x, w)

    weight = torch.tensor(1.0, requires_grad=True)
    index = torch.arange(2)
    for gradient in (by_autograd, by_element):
        assert gradient(by_closure, torch.tensor([4.0, 9])) == 3
        assert gradient(by_operand, torch.tensor([4.0, -9])) == 3
        with pytest.raises(RuntimeError, match=r"branch0 gives a NaN gradient.*TorchScript"):
            gradient(by_closure, torch.tensor([4.0, -9]))


@pytest.mark.parametrize("edit", [torch.Tensor.add_, lambda shared, x: shared.__setitem__(0, x[0])], ids=["add", "set"])
def test_as_in_any_vmap_elements_cannot_be_written_into_what_they_share(edit):
    weight = torch.ones(2, requires_grad=True)

    def branch(x):
        shared = weight * 2
        edit(shared, x)
        return shared

    with pytest.raises(RuntimeError, match=r"vmap: inplace|broadcast shape"):
        torch.vmap(lambda index, x: ops.switch(index, [branch, torch.neg], (x,)))(torch.arange(2), torch.ones(2, 2))


def test_a_branch_that_no_element_takes_gives_its_parameters_zeros():
    weight = torch.tensor([-1.0, 0], requires_grad=True)
    mapped = torch.vmap(lambda index, x: ops.switch(index, [lambda x: x * weight.sqrt(), lambda x: x * weight], (x,)))
    assert torch.autograd.grad(mapped(torch.tensor([1, 1]), torch.ones(2, 2)).sum(), weight)[0].tolist() == [2, 2]


def test_vmap_copies_no_matrix_for_each_element():
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))
    mapped = torch.vmap(lambda index, x: ops.switch(index, layers, (x,)))
    with torch.profiler.profile(profile_memory=True) as profile:
        mapped(torch.arange(32) % 2, torch.ones(32, 64)).sum().backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= layers[0].weight.nbytes


def test_under_vmap_a_branch_edits_only_its_own_copy():
    result = torch.vmap(lambda index, x: ops.switch(index, [torch.neg_, torch.square], (x,)))
    assert result(torch.tensor([0, 1]), torch.tensor([2, 3])).tolist() == [-2, 9]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda x: x, "Unmatched output spec"),
        (lambda x: (x.double(), 1), "must agree in dtype"),
        (lambda x: (x[:1], 1), r"result 0 of branch1 has \[1\], expected \[2\]"),
        (lambda x: (x, 2), "result 1 of branch1 has 2, expected 1"),
    ],
)
def test_vmap_needs_branches_that_agree(other, message):
    with pytest.raises(RuntimeError, match=message):
        torch.vmap(lambda index: ops.switch(index, [lambda x: (x, 1), other], (torch.ones(2),))[0])(torch.arange(2))


ERRORS = [
    ({"index": torch.tensor(1.7)}, "Expected index to be int or single-element tensor.*torch.float32"),
    ({"index": torch.tensor([0, 1])}, r"Expected index to be int or single-element tensor.*\[2\]"),
    ({"index": 1.0}, "Expected index to be int or single-element tensor, but got float"),
    ({"index": None}, "Expected index to be int or single-element tensor, but got NoneType"),
    ({"branches": []}, "Expected branches to be a non-empty tuple or list of callables, but got an empty list"),
    ({"branches": {0: torch.neg}}, "Expected branches to be a non-empty tuple or list of callables, but got dict"),
    ({"branches": [torch.neg, 3]}, "Expected all branches to be callable. branch1 is not callable"),
    ({"operands": torch.ones(2)}, "Expected operands to be a tuple or list, but got Tensor"),
    ({"operands": ({"x": [1]},)}, "All operand leaves must be a Tensor but got int"),
]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("change", "message"), ERRORS)
def test_errors(change, message, compiled):
    torch.compiler.reset()
    function = torch.compile(ops.switch, backend="eager", fullgraph=True) if compiled else ops.switch
    with pytest.raises(RuntimeError, match=message):
        function(**{"index": torch.tensor(0), "branches": BRANCHES, "operands": (torch.ones(2),)} | change)


def test_a_meta_index_is_refused_and_meta_operands_are_not():
    x = torch.ones(2, device="meta")
    assert ops.switch(torch.tensor(1), BRANCHES, (x,)).is_meta
    with pytest.raises(RuntimeError, match="switch: index is a meta tensor"):
        ops.switch(torch.tensor(1, device="meta"), BRANCHES, (x,))
