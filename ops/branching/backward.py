"""The backward of a compiled `switch`: a second switch, whose branches run a branch again and differentiate it."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_private import control_flow

Branch = Callable[..., Sequence[Tensor]]


def differentiable(
    run: Callable[[Tensor, Sequence[Any]], Sequence[Tensor]],
    branches: Sequence[Branch],
    reads: Sequence[set[int]],
    has_gradient: Sequence[bool],
    index: Tensor,
    inputs: Sequence[Any],
) -> Sequence[Tensor]:
    """`run(index, inputs)`, with the gradients of `branches[index]`, which reads the inputs at `reads[index]`."""
    return _Switch.apply(index, (run, branches, reads, has_gradient), *inputs)


class _Switch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, index: Tensor, parts: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, ...]:
        run, ctx.branches, ctx.reads, ctx.has_gradient = parts
        tensors = [value if isinstance(value, Tensor) else None for value in inputs]
        ctx.save_for_backward(index, *tensors)
        ctx.sizes = [None if isinstance(value, Tensor) else value for value in inputs]
        devices = {tensor.device.type for tensor in tensors if tensor is not None}
        ctx.autocast = {
            device: (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in devices
            if torch.amp.is_autocast_available(device)
        }
        results = tuple(run(index, inputs))
        ctx.mark_non_differentiable(*(result for result, has in zip(results, ctx.has_gradient, strict=True) if not has))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        index, *tensors = ctx.saved_tensors
        inputs = [size if tensor is None else tensor for tensor, size in zip(tensors, ctx.sizes, strict=True)]
        owners = {
            position: [number for number, reads in enumerate(ctx.reads) if position in reads]
            for position, needed in enumerate(ctx.needs_input_grad[2:])
            if needed
        }
        slots = _gradient_slots(inputs, owners)
        given = [grad for grad, has in zip(grads, ctx.has_gradient, strict=True) if has]
        arguments = control_flow.without_aliases([*inputs, *given])
        graphs = [
            control_flow.trace(functools.partial(_gradients, ctx, number, slots), arguments)
            for number in range(len(ctx.branches))
        ]
        results: list[Tensor | None] = [None] * len(inputs)
        for slot, grad in zip(slots, control_flow.run_one_of(graphs, index, arguments), strict=True):
            for position in slot:
                if len(slot) == 1:
                    results[position] = grad
                else:
                    is_taken = (index == owners[position][0]).to(grad.device)
                    results[position] = torch.where(is_taken, grad, 0)
        return None, None, *results


def _gradient_slots(inputs: Sequence[Any], owners: dict[int, list[int]]) -> list[list[int]]:
    """Groups the inputs whose gradients can leave the backward switch through one result.

    Those are inputs of equal shape that each belong to one branch alone, like the weights of experts. With a result for
    each, every branch would write zeros for all others, and the graph would grow with the square of their number.
    """
    slots: dict[Hashable, list[int]] = {}
    taken: Counter[Hashable] = Counter()
    for position, branches in owners.items():
        tensor = inputs[position]
        signature = (str(tensor.shape), tensor.dtype, tensor.device)
        key = (signature, taken[branches[0], signature]) if len(branches) == 1 else position
        taken[branches[0], signature] += len(branches) == 1
        slots.setdefault(key, []).append(position)
    return list(slots.values())


def _autocast(states: dict[str, tuple[torch.dtype, bool]], *, restore: bool) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for device, (dtype, enabled) in states.items():
        stack.enter_context(torch.autocast(device, dtype, enabled and restore, cache_enabled=False))
    return stack


def _gradients(ctx: Any, number: int, slots: list[list[int]], *arguments: Any) -> tuple[Tensor, ...]:
    count = len(ctx.sizes)
    inputs = [value.detach() if isinstance(value, Tensor) else value for value in arguments[:count]]
    # In a slot that holds none of this branch's inputs, any member gives zeros of the right shape.
    wanted = [inputs[next((at for at in slot if at in ctx.reads[number]), slot[0])].requires_grad_() for slot in slots]
    with torch.enable_grad(), _autocast(ctx.autocast, restore=True):
        results = [result for result, has in zip(ctx.branches[number](*inputs), ctx.has_gradient, strict=True) if has]
    pairs = [pair for pair in zip(results, arguments[count:], strict=True) if pair[0].requires_grad]
    grads: Sequence[Tensor | None] = [None] * len(wanted)
    if pairs:
        with _autocast(ctx.autocast, restore=False):
            grads = torch.autograd.grad(
                [pair[0] for pair in pairs], wanted, [pair[1] for pair in pairs], allow_unused=True
            )
    return tuple(
        tensor.new_zeros(tensor.shape) if grad is None else control_flow.fresh(grad)
        for tensor, grad in zip(wanted, grads, strict=True)
    )
