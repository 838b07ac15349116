"""An op's autograd function, its kernel for the Autograd key, and the usual way to save a call for its backward."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_private import dispatcher, symbolic
from .schema import FOR_BACKWARD, Arguments, Schema
from .sharding import is_sharded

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


class Inputs(NamedTuple):
    """Which of a call's tensors autograd gets. It takes a tenth of a microsecond for each argument, so no others."""

    needs: Arguments  # For each argument whether it is among them, or for a list that for each entry.
    names: tuple[str, ...]
    positions: tuple[int | None, ...]  # In a list.
    hides_extras: bool  # Whether the op's further results are only for its backward, and the caller gets `None`s.

    def of(self, args: Arguments) -> list[Tensor]:
        return _picked(args._asdict(), self)


def _picked(by_name: Mapping[str, Any], inputs: Inputs) -> list[Any]:
    values = map(by_name.get, inputs.names)
    return [
        value if at is None or value is None else value[at] for value, at in zip(values, inputs.positions, strict=True)
    ]


def inputs_of(args: Arguments) -> Inputs:
    """In forward mode any tensor may carry a tangent, which `requires_grad` does not tell."""
    takes_all = dispatcher.in_forward_mode()
    needs = []
    taken: list[tuple[str, int | None]] = []
    for name, value in args._asdict().items():
        is_list = isinstance(value, tuple | list)
        entries = value if is_list else [value]
        flags = [isinstance(entry, Tensor) and entry.requires_grad for entry in entries]
        needs.append(flags if is_list and any(isinstance(entry, Tensor) for entry in entries) else any(flags))
        for position, entry in enumerate(entries):
            if flags[position] or (takes_all and isinstance(entry, Tensor)):
                taken.append((name, position if is_list else None))
    names = tuple(name for name, _ in taken)
    positions = tuple(position for _, position in taken)
    return Inputs(type(args)(*needs), names, positions, getattr(args, FOR_BACKWARD, True) is False)


def function_of(schema: Schema, save: Save, backward: Backward) -> Any:
    """Its `apply` takes `(inputs, args, run)` as one tuple, and then those inputs. `run()` is the op below autograd."""
    has_extras = FOR_BACKWARD in schema.names
    has_lists = any(parameter.type in ("Tensor[]", "Tensor?[]") for parameter in schema.parameters)

    def forward(ctx: Any, call: tuple[Inputs, Arguments, Callable[[], Any]], *tensors: Tensor) -> Any:
        inputs, args, run = call
        results = run()
        ctx.inputs = inputs
        save(ctx, args, results)
        if not has_extras:
            return results
        ctx.set_materialize_grads(False)
        if inputs.hides_extras:
            return results[0]
        ctx.mark_non_differentiable(*(extra for extra in results[1:] if extra is not None))
        return results

    def named_backward(ctx: Any, grad: Any, *others: Any) -> tuple[Tensor | None, ...]:
        inputs = ctx.inputs
        if has_extras:
            found: Any = {} if grad is None else backward(ctx, inputs.needs, grad)
        else:
            found = backward(ctx, inputs.needs, grad, *others)
        return None, *(_picked(found, inputs) if has_lists else map(found.get, inputs.names))

    def jvp(ctx: Any, *tangents: Tensor) -> None:
        raise NotImplementedError(f"{schema.function}: forward-mode differentiation is not supported; use reverse mode")

    dispatcher.hide_from_dynamo(forward)
    dispatcher.hide_from_dynamo(named_backward)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(named_backward), "jvp": staticmethod(jvp)}
    return type(schema.name.title().replace("_", ""), (dispatcher.SingleLevelFunction,), methods)


def kernel_of(
    schema: Schema, function: Any, run_on_device: Callable[..., Any], composed: Callable[..., Any] | None
) -> Callable[..., Any]:
    def call_below(keys: Any, *values: Any) -> Any:
        with dispatcher.below_autograd():
            if dispatcher.only_device_is_left(keys):
                return run_on_device(*values)
            return schema.op.redispatch(keys & dispatcher.KEYS_BELOW_AUTOGRAD, *values)

    def call_outer_transforms(keys: Any, *values: Any) -> Any:
        # A function's forward runs with gradients off, but the transforms further out must record this call too.
        with torch.enable_grad(), dispatcher.forward_gradients_enabled(True):
            return call_below(keys, *values)

    def kernel(keys: Any, *values: Any) -> Any:
        if composed and (schema.arguments(*values).forward_mode or any(map(is_sharded, values))):
            return symbolic.with_hidden_sizes(functools.partial(composed, *values), values)
        if not dispatcher.needs_autograd(values):
            return call_below(keys, *values)
        args = schema.arguments(*values)
        inputs = inputs_of(args)
        is_transformed = dispatcher.in_transform()
        run = functools.partial(call_outer_transforms if is_transformed else call_below, keys, *for_backward(args))
        tensors = inputs.of(args)
        apply = functools.partial(function.apply, (inputs, args, run), *tensors)
        with dispatcher.allow_single_level_functions() if is_transformed else contextlib.nullcontext():
            if not inputs.hides_extras:
                return apply()
            return with_hidden_extras(schema, symbolic.with_hidden_sizes(apply, tensors))

    dispatcher.hide_from_dynamo(kernel)
    return kernel


def for_backward(args: Arguments) -> Arguments:
    """The call as autograd makes it."""
    return args._replace(for_backward=True) if FOR_BACKWARD in args._fields else args


def with_hidden_extras(schema: Schema, result: Any) -> tuple[Any, ...]:
    return result, *[None] * (schema.results - 1)
