"""What the fuzzer may put around a call. Each is `condition(function, tensors, valid)` and gives the call's result."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests.ops.test_conditions import without_memory


def plain(function, tensors, valid):
    return function(*tensors)


def autocast(dtype):
    def under_autocast(function, tensors, valid):
        with torch.autocast("cpu", dtype):
            return function(*tensors)

    return under_autocast


def missing_memory(state):
    def with_missing_memory(function, tensors, valid):
        """The first tensor is one that every function reads, unless damage has taken it away."""
        if not tensors or len(tensors) < len(valid) or not tensors[0].numel() or not tensors[0].is_cpu:
            return function(*tensors)
        function(without_memory(tensors[0].detach(), state), *tensors[1:])
        raise AssertionError(f"a tensor whose storage is {state} was accepted")

    return with_missing_memory


def traced(trace):
    def under_a_tracer(function, tensors, valid):
        """It traces on other values: those of the valid call, as far as they fit."""
        specs = []
        others = []
        for tensor in tensors:
            alike = (other for other in valid if (other.shape, other.dtype) == (tensor.shape, tensor.dtype))
            other = next(alike, tensor) if tensor.is_cpu else tensor
            others.append(other.detach() * 2 if other.dtype == torch.float32 else other.detach().clone())

        def flat(*given):
            leaves, spec = tree_flatten(function(*given))
            specs.append(spec)
            return tuple(leaves)

        return tree_unflatten(trace(flat, tuple(others))(*tensors), specs[0]) if tensors else function()

    return under_a_tracer


CONDITIONS = {
    plain: 160,
    autocast(torch.bfloat16): 12,
    autocast(torch.float16): 12,
    **{missing_memory(state): 2 for state in ("freed", "shrunken", "offset", "strided")},
    traced(lambda function, inputs: make_fx(function)(*inputs)): 3,
    traced(lambda function, inputs: make_fx(function, tracing_mode="fake")(*inputs)): 2,
}
"""With their weights."""

if hasattr(torch.jit, "trace"):
    CONDITIONS[traced(lambda function, inputs: torch.jit.trace(function, inputs, check_trace=False))] = 3
