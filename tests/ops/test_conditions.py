"""Every `Call` with damaged storage, PyTorch's own quantized tensors, autocast and batched gradients."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from .test_contract import (
    assert_same,
    every_call,
    every_differentiable_call,
    gradients,
    inputs_of,
    of_floats,
    ops_behind,
    scattered,
)

HALVES = (torch.float16, torch.bfloat16)
ON_GPU = [pytest.mark.gpu] * torch.cuda.is_available()


def without_memory(tensor, state):
    """A tensor like `tensor`, whose storage is freed or lacks the last element."""
    if state == "offset":
        tensor = torch.stack([tensor, tensor])[1]
    else:
        tensor = scattered(tensor) if state == "strided" else tensor.clone()
    storage = tensor.untyped_storage()
    spare = {"freed": storage.nbytes(), "strided": 2 * tensor.itemsize}.get(state, tensor.itemsize)
    storage.resize_(storage.nbytes() - spare)
    return tensor


def one_replaced(values, replace):
    """The values, once for each of their tensors, with that replaced."""
    for place, value in enumerate(values):
        if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
            yield from ([*values[:place], inner, *values[place + 1 :]] for inner in one_replaced(value, replace))
        elif isinstance(value, torch.Tensor) and value.numel():
            yield [*values[:place], replace(value.detach()), *values[place + 1 :]]


def refusal(function, arguments):
    """The message. No tensor is left in a failure's traceback, as printing one would read it."""
    try:
        function(*arguments)
    except RuntimeError as error:
        return str(error)
    return "no error"


@every_call
def test_freed_and_shrunken_storage_is_refused_although_the_call_has_a_plan(call, device):
    inputs = inputs_of(call, device=device)
    call.function(*inputs)
    for state in ("freed", "shrunken", "offset", "strided"):
        damaged = one_replaced(inputs, lambda tensor, state=state: without_memory(tensor, state))
        messages = [refusal(call.function, arguments) for arguments in damaged]
        assert all("freed or shrunk" in message for message in messages), messages


@every_call
@pytest.mark.filterwarnings("ignore:.*quantized")
def test_the_ops_themselves_refuse_freed_storage_and_quantized_tensors(call):
    """As compiled code and the backward call them."""
    forward, backward = ops_behind(call)

    def native(tensor):
        return torch.quantize_per_tensor(torch.zeros(tensor.shape), 1.0, 0, torch.quint8)

    for op, args in forward + backward:
        for replace, cause in ((lambda tensor: without_memory(tensor, "freed"), "freed"), (native, "quint8")):
            messages = [refusal(op, arguments) for arguments in one_replaced(args, replace)]
            assert all(cause in message for message in messages), (op, messages)


@every_call
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        *(("portable", dtype) for dtype in HALVES),
        ("cpu", torch.bfloat16),
        pytest.param("triton", torch.float16, marks=ON_GPU),
    ],
    indirect=["backend"],
    ids=str,
)
def test_either_16_bit_float_under_either_autocast(call, dtype, device):
    """Autocast changes nothing, unless the call follows it; then it is the same as casting first."""
    inputs = [
        tensor.detach().to(dtype).requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor
        for tensor in inputs_of(call, device=device, requires_grad=True)
    ]
    for autocast in HALVES:
        expected = call.function(*call.cast(inputs, autocast))
        with torch.autocast(device.type, autocast):
            result = call.function(*inputs)
            found = gradients(result, inputs)
            function, floats = of_floats(call, [tensor.detach() for tensor in inputs])
            mapped = torch.vmap(function)(*(tensor.expand(2, *tensor.shape) for tensor in floats)) if floats else None
        assert_same([result, found], [expected, gradients(expected, inputs)], rtol=0, atol=0)
        if floats:
            assert_same([leaf[1] for leaf in tree_leaves(mapped)], expected)


@every_differentiable_call
def test_vectorized_jacobians_and_hessians(call):
    function, floats = of_floats(call, inputs_of(call, 5))

    def flat(*given):
        return torch.cat([leaf.flatten()[:12] for leaf in tree_leaves(function(*given)) if leaf.is_floating_point()])

    def total(*given):
        return flat(*given).nan_to_num(0, 0, 0).sin().sum()

    functional = torch.autograd.functional
    assert_same(functional.jacobian(flat, floats, vectorize=True), functional.jacobian(flat, floats))
    if call.twice_differentiable:
        assert_same(functional.hessian(total, floats, vectorize=True), functional.hessian(total, floats))
    else:
        with pytest.raises(NotImplementedError, match="no second derivative"):
            functional.hessian(total, floats)
