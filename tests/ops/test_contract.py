"""What is true of every op, checked for each `Call` that a family lists."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.calls import all_calls

CALLS = all_calls()
every_call = pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
every_differentiable_call = pytest.mark.parametrize(
    "call", [call for call in CALLS if call.differentiable], ids=lambda call: call.name
)
SIZE = 7


def inputs_of(call, size=SIZE, device="cpu", requires_grad=False):
    inputs = [tensor.to(device) for tensor in call.inputs(size)]
    if requires_grad and call.differentiable:
        inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    return inputs


def assert_same(actual, expected, **tolerance):
    assert_close(tree_leaves(actual), tree_leaves(expected), equal_nan=True, **tolerance)


def layouts(result):
    return [None if leaf is None else (leaf.shape, leaf.dtype, leaf.is_contiguous()) for leaf in tree_leaves(result)]


def loss(result):
    return sum(leaf.nan_to_num(0, 0, 0).sin().sum() for leaf in tree_leaves(result) if leaf.is_floating_point())


def gradients(result, inputs):
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    return torch.autograd.grad(loss(result), wanted, materialize_grads=True) if wanted else ()


def of_floats(call, inputs):
    """The call as a function of its floating-point inputs alone, and those inputs."""

    def function(*floats):
        given = iter(floats)
        return call.function(*(next(given) if tensor.is_floating_point() else tensor for tensor in inputs))

    return function, tuple(tensor for tensor in inputs if tensor.is_floating_point())


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class OurOps(TorchDispatchMode):
    """Lists the `fanout` ops that run, with their arguments."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fanout":
            self.seen.append((op, args))
        return op(*args, **(kwargs or {}))


def ops_behind(call):
    """The ops of a call's forward and backward."""
    inputs = inputs_of(call, requires_grad=True)
    with OurOps() as mode:
        result = call.function(*inputs)
        forward = len(mode.seen)
        gradients(result, inputs)
    return mode.seen[:forward], mode.seen[forward:]


@every_call
def test_opcheck(call):
    forward, backward = ops_behind(call)
    assert forward or call.returns_view
    for op, args in forward:
        torch.library.opcheck(
            op, tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), args)
        )
    for op, args in backward:
        torch.library.opcheck(op, tree_map_only(torch.Tensor, torch.Tensor.detach, args))


@every_call
def test_forward_and_backward_ops_export_on_fake_cuda_tensors(call):
    forward, backward = ops_behind(call)
    for op, args in forward + backward:
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]

        def function(*given, op=op, args=args):
            remaining = iter(given)
            return op(*tree_map_only(torch.Tensor, lambda _: next(remaining), args))

        with FakeTensorMode():
            fakes = tuple(torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda") for tensor in tensors)
        (node,) = torch.export.export(Module(function), fakes).graph.find_nodes(op="call_function", target=op)
        if not op._schema.returns:  # It writes to its arguments.
            continue
        assert {leaf.device.type for leaf in tree_leaves(node.meta["val"]) if leaf is not None} == {"cuda"}
        with torch.no_grad():
            assert layouts(node.meta["val"]) == layouts(op(*args))


@every_call
def test_meta_tensors(call):
    on_meta = inputs_of(call, device="meta", requires_grad=True)
    on_cpu = inputs_of(call, requires_grad=True)
    result = call.function(*on_meta)
    expected = call.function(*on_cpu)
    assert all(leaf.is_meta for leaf in tree_leaves(result))
    assert layouts(result) == layouts(expected)
    assert layouts(gradients(result, on_meta)) == layouts(gradients(expected, on_cpu))


@every_call
def test_inference_mode(call):
    inputs = inputs_of(call)
    with torch.inference_mode():
        result = call.function(*(tensor.clone() for tensor in inputs))
    assert_same(result, call.function(*inputs), rtol=0, atol=0)


@every_call
@pytest.mark.parametrize("strict", [False, True])
def test_export(call, strict):
    exported = torch.export.export(Module(call.function), tuple(inputs_of(call)), strict=strict)
    inputs = inputs_of(call)
    assert_same(exported.module()(*inputs), call.function(*inputs))


@every_call
def test_compiles_once_for_all_sizes(call):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call.function, backend=counter, fullgraph=True, dynamic=True)
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        for size in (SIZE, 12, 29):
            inputs = inputs_of(call, size, requires_grad=True)
            result = compiled(*inputs)
            expected = call.function(*inputs)
            assert_same(result, expected)
            assert_same(gradients(result, inputs), gradients(expected, inputs))
    assert counter.frame_count == 1


@every_differentiable_call
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_autograd(call):
    inputs = inputs_of(call, requires_grad=True)
    expected = gradients(call.function(*inputs), inputs)
    total = loss(call.function(*inputs))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        total.backward()
    assert_same([torch.zeros_like(t) if t.grad is None else t.grad for t in inputs if t.requires_grad], expected)


@every_call
@pytest.mark.parametrize("dim", [0, -1])
def test_vmap(call, dim):
    inputs = inputs_of(call)
    function, floats = of_floats(call, inputs)
    if not floats:
        function = call.function
        floats = inputs
    elements = [
        [tensor / (1 + index) if tensor.is_floating_point() else tensor for tensor in floats] for index in range(3)
    ]
    result = torch.vmap(function, in_dims=dim)(*(torch.stack(column, dim) for column in zip(*elements, strict=True)))
    for index, element in enumerate(elements):
        assert_same([leaf[index] for leaf in tree_leaves(result)], function(*element))


@every_differentiable_call
def test_func_grad_alone_and_under_vmap(call):
    inputs = inputs_of(call, requires_grad=True)
    expected = gradients(call.function(*inputs), inputs)
    function, floats = of_floats(call, [tensor.detach() for tensor in inputs])
    gradient = torch.func.grad(lambda *given: loss(function(*given)), argnums=tuple(range(len(floats))))
    assert_same(gradient(*floats), expected)
    batched = torch.vmap(gradient)(*(torch.stack([tensor * 2, tensor]) for tensor in floats))
    assert_same([grad[1] for grad in batched], expected)


@every_differentiable_call
def test_forward_mode_is_right_or_raises(call):
    inputs = inputs_of(call, requires_grad=True)
    expected = sum(grad.sum() for grad in gradients(call.function(*inputs), inputs))
    function, floats = of_floats(call, [tensor.detach() for tensor in inputs])
    try:
        _, tangent = torch.func.jvp(lambda *given: loss(function(*given)), floats, tuple(map(torch.ones_like, floats)))
    except NotImplementedError as error:
        refusal = str(error)
    else:
        refusal = None
        assert_close(tangent, expected, check_dtype=False)
    assert refusal is None or "forward-mode" in refusal


def scattered(tensor):
    """The same values with gaps between them, an odd start, and the dimensions in reverse order in memory."""
    storage = tensor.new_zeros((*reversed(tensor.shape), 3))[..., 1]
    return (
        storage.permute(tuple(reversed(range(tensor.ndim)))).copy_(tensor.detach()).requires_grad_(tensor.requires_grad)
    )


@every_call
def test_any_strides_give_the_same_bits_and_inputs_stay_as_they_are(call, device):
    inputs = inputs_of(call, device=device, requires_grad=True)
    strided = [scattered(tensor) for tensor in inputs]
    copies = [tensor.detach().clone() for tensor in inputs]
    result = call.function(*strided)
    expected = call.function(*inputs)
    assert_same(call.function(*inputs), expected, rtol=0, atol=0)
    assert_same(result, expected)
    assert_same(gradients(result, strided), gradients(expected, inputs))
    assert call.returns_view or all(leaf.is_contiguous() for leaf in tree_leaves(result))
    assert_same([inputs, strided], [copies, copies], rtol=0, atol=0)


@every_call
def test_size_zero(call, device):
    inputs = inputs_of(call, 0, device, requires_grad=True)
    on_meta = inputs_of(call, 0, "meta")
    result = call.function(*inputs)
    assert layouts(result) == layouts(call.function(*on_meta))
    assert [grad.shape for grad in gradients(result, inputs)] == [t.shape for t in inputs if t.requires_grad]
