"""`switch` under `torch.compile`, against eager mode."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import ops

from .switches import (
    Experts,
    assert_as_eager,
    checkpointed_inside,
    checkpointed_outside,
    closes_over_a_transpose,
    complex_data,
    custom_backward_constants_and_local_edits,
    dropout_that_is_off,
    mixed_leaves,
    needs_gradient_in_one_branch,
    nested,
    no_operands_and_no_inputs,
    operands_whose_layout_the_compiler_chooses,
    our_other_ops,
    random,
    reads_torch_state,
    returns_operands_and_views,
    same_tensor_twice_and_views,
    strides_differ,
    untaken_branch_gives_nan,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("fresh_compiler")


ON_INDUCTOR = [
    needs_gradient_in_one_branch,
    same_tensor_twice_and_views,
    strides_differ,
    closes_over_a_transpose,
    returns_operands_and_views,
    operands_whose_layout_the_compiler_chooses,
    mixed_leaves,
]
OTHERS = [
    nested,
    untaken_branch_gives_nan,
    custom_backward_constants_and_local_edits,
    no_operands_and_no_inputs,
    reads_torch_state,
    dropout_that_is_off,
    checkpointed_outside,
    checkpointed_inside,
    complex_data,
    our_other_ops,
]


@pytest.mark.parametrize("function", ON_INDUCTOR + OTHERS)
def test_values_and_gradients_in_one_graph(function):
    assert assert_as_eager(function, random(4, 4), random(4, 4)) == 1


@pytest.mark.parametrize("function", [*ON_INDUCTOR, *(pytest.param(other, marks=pytest.mark.slow) for other in OTHERS)])
def test_on_inductor(function):
    assert assert_as_eager(function, random(4, 4), random(4, 4), backend="inductor") == 1


@pytest.mark.parametrize("function", [mixed_leaves, returns_operands_and_views])
def test_on_the_eager_backend(function):
    assert assert_as_eager(function, random(4, 4), random(4, 4), backend="eager") == 1


def test_modules_with_parameters_of_their_own_and_shared_ones():
    model = Experts()
    model.experts[2][0].weight = model.experts[0][2].weight
    model.experts[1][0].bias.requires_grad_(False)
    assert assert_as_eager(model, random(5, 4), parameters=list(model.parameters())) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_inside_and_outside_of_branches(dtype):
    def exact(x, w):
        with torch.autocast("cpu", enabled=False):
            return (x @ w).to(dtype)

    def function(index, x, w):
        with torch.autocast("cpu", dtype):
            return ops.switch(index, [torch.mm, exact], (x, w))

    assert assert_as_eager(function, random(4, 4), random(4, 4)) == 1


RAN = []


@torch.library.custom_op("fanout_tests::note", mutates_args=())
def note(x: torch.Tensor, number: int) -> torch.Tensor:
    RAN.append(number)
    return x + number


note.register_fake(lambda x, number: torch.empty_like(x))


def test_only_the_chosen_branch_runs():
    branches = [lambda x, number=number: note(x, number) for number in range(5)]
    compiled = torch.compile(lambda index, x: ops.switch(index, branches, (x,)), fullgraph=True)
    RAN.clear()
    assert [int(compiled(torch.tensor(index), torch.zeros(1))) for index in (3, 0, 9, 2, 1)] == RAN == [3, 0, 4, 2, 1]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_dynamic_shapes_and_a_symbolic_index(backend):
    def function(index, x, y, scale):
        return ops.switch(index, [lambda x, y: x * scale, lambda x, y: y / x.shape[0], torch.add], (x, y))

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for index, rows in ((2, 5), (0, 7), (1, 9), (-3, 4), (8, 6)):
        inputs = (random(rows, 3), random(rows, 3))
        assert_close(*(with_gradients(run(index, *inputs, 0.5), inputs) for run in (compiled, function)))
        if index == 2:
            compilations = counter.frame_count  # Dynamo may start over once, to specialize the float.
    assert counter.frame_count == compilations


def test_a_constant_index_compiles_one_branch():
    compiled = torch.compile(lambda x: ops.switch(7, [print, torch.neg], (x,)), backend="eager", fullgraph=True)
    assert compiled(torch.ones(1)) == -1


OLD_INDUCTOR = pytest.mark.xfail(
    torch.__version__ < "2.14", reason="it fails on inner sizes that differ", raises=RuntimeError
)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=OLD_INDUCTOR)])
def test_sizes_may_differ_without_gradients(backend):
    def function(index, x):
        return ops.switch(index, [lambda x: x[:2], lambda x: x.repeat(2, 1), lambda x: x[:, 1:]], (x,)) * 2

    assert assert_as_eager(function, torch.randn(3, 4), backend=backend) == 1


def test_func_grad_inside_the_compiled_function():
    def function(index, x, w):
        return torch.func.grad(lambda w: untaken_branch_gives_nan(index, x * w, w).sum())(w)

    assert assert_as_eager(function, torch.randn(4, 4), torch.randn(4, 4)) == 1


def test_quantized_tensors_in_inference_mode():
    def function(index, q):
        return ops.dequantize(ops.switch(index, [lambda q: q, lambda q: ops.quantize(-ops.dequantize(q))], (q,)))

    q = ops.quantize(torch.randn(4, 4))
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    with torch.inference_mode():
        for index in map(torch.tensor, range(2)):
            assert_close(compiled(index, q), function(index, q))
