"""An op's autograd function, its kernel for the Autograd key, and the usual way to save a call for its backward."""

import functools
import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_private import dispatcher
from .schema import FOR_BACKWARD, Arguments, Schema

Gradients = Mapping[str, Tensor | Sequence[Tensor | None] | None]
"""By the names of the arguments, with a list for a `Tensor[]`. Those that are left out get none."""

Save = Callable[[Any, Arguments, Any], None]
Backward = Callable[..., Gradients]


def save_arguments(ctx: Any, args: Arguments, results: Any = None) -> None:
    """Saves a whole call, for `saved_arguments`. Replace the tensors that the backward does not need with `None`."""
    ctx.positions = [position for position, value in enumerate(args) if isinstance(value, Tensor)]
    ctx.save_for_backward(*map(args.__getitem__, ctx.positions))
    ctx.arguments = type(args)
    ctx.options = list(args)
    for position in ctx.positions:
        ctx.options[position] = None


def saved_arguments(ctx: Any) -> Arguments:
    values = list(ctx.options)
    for position, tensor in zip(ctx.positions, ctx.saved_tensors, strict=True):
        values[position] = tensor
    return ctx.arguments(*values)


def function_of(schema: Schema, save: Save, backward: Backward) -> Any:
    """Its `apply` takes the op's arguments, and then a function of none that runs the op below autograd."""
    arguments = schema.arguments
    names = (*schema.names, None)
    count = len(schema.names)
    has_extras = FOR_BACKWARD in names
    lists = [position for position, parameter in enumerate(schema.parameters) if parameter.type == "Tensor[]"]

    def forward(ctx: Any, *values: Any) -> Any:
        results = values[count]()
        args: Arguments = tuple.__new__(arguments, values[:count])
        if lists:
            ctx.list_lengths = list(map(len, map(args.__getitem__, lists)))
        save(ctx, args, results)
        if not has_extras:
            return results
        ctx.set_materialize_grads(False)
        if not args.for_backward:
            return results[:1] + (None,) * (len(results) - 1)
        ctx.mark_non_differentiable(*(extra for extra in results[1:] if extra is not None))
        return results

    def named_backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if has_extras and grads[0] is None:
            return (None,) * len(names)
        found: Any = backward(ctx, arguments(*ctx.needs_input_grad[:-1]), *(grads[:1] if has_extras else grads))
        return tuple(map(found.get, names))

    def backward_with_lists(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        needs = list(ctx.needs_input_grad[:count])
        entries = iter(ctx.needs_input_grad[count + 1 :])
        for position, length in zip(lists, ctx.list_lengths, strict=True):
            needs[position] = list(itertools.islice(entries, length))
        found: Any = dict(backward(ctx, arguments(*needs), *grads))
        listed = [grad for position in lists for grad in found.pop(names[position], [None] * len(needs[position]))]
        return (*map(found.get, names), *listed)

    def jvp(ctx: Any, *tangents: Tensor) -> None:
        raise NotImplementedError(f"{schema.function}: forward-mode differentiation is not supported; use reverse mode")

    dispatcher.hide_from_dynamo(forward)
    chosen = backward_with_lists if lists else named_backward
    dispatcher.hide_from_dynamo(chosen)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(chosen), "jvp": staticmethod(jvp)}
    function: Any = type(schema.name.title().replace("_", ""), (dispatcher.SingleLevelFunction,), methods)

    def apply_with_lists(*values: Any) -> Any:
        """Autograd sees no tensor inside a list, so the entries follow the other arguments."""
        return function.apply(*values, *itertools.chain.from_iterable(map(values.__getitem__, lists)))

    return types.SimpleNamespace(apply=apply_with_lists) if lists else function


def kernel_of(schema: Schema, function: Any, run_on_device: Callable[..., Any]) -> Callable[..., Any]:
    def call_below(keys: Any, *values: Any) -> Any:
        with dispatcher.below_autograd():
            if keys.raw_repr() in dispatcher.ORDINARY_KEYS:
                return run_on_device(*values)
            return schema.op.redispatch(keys & dispatcher.KEYS_BELOW_AUTOGRAD, *values)

    def call_outer_transforms(keys: Any, *values: Any) -> Any:
        # A function's forward runs with gradients off, but the transforms further out must record this call too.
        with torch.enable_grad(), dispatcher.forward_gradients_enabled(True):
            return call_below(keys, *values)

    def kernel(keys: Any, *values: Any) -> Any:
        if not dispatcher.needs_autograd(values):
            return run_on_device(*values) if keys.raw_repr() in dispatcher.ORDINARY_KEYS else call_below(keys, *values)
        args = schema.arguments(*values)
        below = for_backward(args)
        if not dispatcher.in_transform():
            return function.apply(*args, functools.partial(call_below, keys, *below))
        with dispatcher.allow_single_level_functions():
            return function.apply(*args, functools.partial(call_outer_transforms, keys, *below))

    dispatcher.hide_from_dynamo(kernel)
    return kernel


def for_backward(args: Arguments) -> Arguments:
    """The call as autograd makes it."""
    return args._replace(for_backward=True) if FOR_BACKWARD in args._fields else args
