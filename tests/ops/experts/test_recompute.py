"""An activation that is recomputed in the backward has the plain call's derivatives, however they are asked for."""

import contextlib
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ops
from ops.experts.recompute import recomputed

pytestmark = pytest.mark.usefixtures("without_kernels")

INDEX = torch.tensor([[0, 1], [2, 0], [1, 3]])


def swiglu(up):
    gate, value = up.chunk(2, -1)
    return torch.nn.functional.silu(gate) * value


def plainly(function, source):
    return function(source)


def layer(activate, x, up_weight, down_weight, gates, function=swiglu):
    """Two projections read the activation, as with an adapter."""
    hidden = activate(function, ops.switch_linear(INDEX, x, up_weight))
    return sum(ops.switch_linear(INDEX, hidden, weight, gates=gates) for weight in (down_weight, down_weight.sin()))


def operands():
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in [(3, 4), (3, 6, 4), (3, 4, 3), (3, 2)]]


def first(loss, inputs):
    return torch.autograd.grad(loss(*inputs), inputs)


def twice(loss, inputs):
    value = loss(*inputs)
    return torch.autograd.grad(value, inputs[2], retain_graph=True), torch.autograd.grad(value, inputs)


def second(loss, inputs):
    grads = torch.autograd.grad(loss(*inputs), inputs, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)


def batched(loss, inputs):
    return torch.autograd.functional.jacobian(loss, tuple(inputs), vectorize=True)


def functional(loss, inputs):
    return torch.func.grad(loss, (0, 1, 2, 3))(*inputs)


def checkpointed(loss, inputs):
    return torch.autograd.grad(checkpoint(loss, *inputs, use_reentrant=False), inputs)


def reentrant(loss, inputs):
    checkpoint(loss, *inputs, use_reentrant=True).backward()
    return [each.grad for each in inputs]


def compiled(loss, inputs):
    return first(torch.compile(loss, backend="aot_eager", fullgraph=True), inputs)


def compiled_and_checkpointed(loss, inputs):
    return compiled(lambda *args: checkpoint(loss, *args, use_reentrant=False), inputs)


def compiled_backward(loss, inputs):
    value = loss(*inputs)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        value.backward()
    return [each.grad for each in inputs]


@pytest.mark.parametrize(
    "way",
    [
        first,
        twice,
        second,
        batched,
        functional,
        checkpointed,
        reentrant,
        compiled,
        compiled_and_checkpointed,
        compiled_backward,
    ],
)
def test_derivatives(way, fresh_compiler):
    actual = way(lambda *inputs: layer(recomputed, *inputs).sin().sum(), operands())
    assert_close(actual, way(lambda *inputs: layer(plainly, *inputs).sin().sum(), operands()))


@pytest.mark.parametrize("in_forward", [True, False])
def test_the_forwards_autocast_holds_for_the_recomputation(in_forward):
    def gradients(activate):
        inputs = operands()
        mixing = torch.randn(6, 3)
        with torch.autocast("cpu", torch.bfloat16, enabled=in_forward):
            result = layer(activate, *inputs, function=lambda up: up.tanh().sum(-1, keepdim=True) * (up @ mixing))
        with contextlib.nullcontext() if in_forward else torch.autocast("cpu", torch.bfloat16):
            return torch.autograd.grad(result.sum(), inputs[2:])

    assert_close(gradients(recomputed), gradients(plainly), rtol=0, atol=0)


def test_a_trainable_tensor_in_the_function_gets_its_gradient():
    slope = torch.tensor(2.0, requires_grad=True)
    results = [layer(each, *operands(), function=lambda up: swiglu(up) * slope) for each in (recomputed, plainly)]
    assert_close(*(torch.autograd.grad(result.sum(), slope) for result in results))


def test_it_runs_once_more_and_keeps_no_result():
    results = []

    def function(up):
        result = swiglu(up)
        results.append(weakref.ref(result))
        return result

    loss = layer(recomputed, *operands(), function=function).sum()
    assert [result() for result in results] == [None]
    loss.backward()
    assert [result() for result in results] == [None, None]
