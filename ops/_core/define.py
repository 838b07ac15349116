"""Defines a `torch.ops.fanout` op with all of its registrations."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._torch_private import dispatcher
from . import sharding as _sharding

LIBRARY = torch.library.Library("fanout", "FRAGMENT")

Op = Callable[..., Any]

defined = types.SimpleNamespace()
"""What `define` has returned, by name: for the derivatives, which come before the ops that they call."""


def define(
    schema: str,
    run: Callable[..., Any],
    *,
    fake: Callable[..., Any],
    save: Callable[[Any, tuple[Any, ...], Any], None] | None = None,
    backward: Callable[..., Sequence[torch.Tensor | None]] | None = None,
    vmap: Callable[..., Any] | None = None,
    syncs: bool = False,
) -> Op:
    """Registers an op, and returns a function that calls it.

    Args:
        schema: Positional arguments only, with no defaults and no lists of tensors that need gradients. An `int` comes
            before any `str` or `int[]`, because DTensor leaves earlier ones out of the key of its sharding cache.
        run: The implementation, for real tensors on any device.
        fake: Gives the results' shapes and dtypes. It shares its argument checks with `run`.
        save: `save(ctx, inputs, output)`, as `setup_context` of a `torch.autograd.Function`.
        backward: `backward(ctx, *grads)` gives the gradients of the leading arguments; the rest get `None`. Leave it
            out only if no result is differentiable.
        vmap: A rule as for `torch.library.register_vmap`. The default calls the op once for each batch element.
        syncs: Whether `run` always waits for the device, so that Inductor must keep it out of CUDA graphs.
    """
    name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * syncs])
    op = getattr(torch.ops.fanout, name).default
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=LIBRARY)
    torch.library.register_vmap(op, vmap or functools.partial(vmap_by_loop, op), lib=LIBRARY)
    dispatcher.hide_from_dynamo(run)
    _sharding.register_on_first_use(LIBRARY, op, fake)
    function = None if backward is None else _autograd_function(name, op, run, save, backward)
    if function is None:
        LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        LIBRARY.impl(name, _autograd_kernel(op, run, function), "Autograd", with_keyset=True)
    setattr(defined, name, _shortcut(op, run, function))
    return getattr(defined, name)


def _shortcut(op: Any, run: Op, function: Any) -> Op:
    """Does the dispatcher's work where that is only autograd and the call itself, in a fraction of its time."""
    kinds = dispatcher.arguments_of(op).values()
    if "List[Tensor]" in kinds:
        return op
    places = [place for place, kind in enumerate(kinds) if "Tensor" in kind]

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling() or not dispatcher.is_idle(args, places):
            return op(*args)
        if function is not None and dispatcher.needs_autograd(args):
            return function.apply(*args, None)
        with dispatcher.below_autograd():
            return run(*args)

    return call


def _autograd_kernel(op: Any, run: Op, function: Any) -> Op:
    def kernel(keys: Any, *args: Any) -> Any:
        if not dispatcher.needs_autograd(args):
            return _call_below(op, run, keys, args)
        if not dispatcher.in_transform():
            return function.apply(*args, keys)
        with dispatcher.allow_single_level_functions():
            return function.apply(*args, keys)

    dispatcher.hide_from_dynamo(kernel)
    return kernel


def _call_below(op: Any, run: Op, keys: Any, args: Sequence[Any]) -> Any:
    """Passes a call on from the Autograd key. `keys` is `None` for one that took the shortcut."""
    with dispatcher.below_autograd():
        if keys is None or dispatcher.only_device_is_left(keys):
            return run(*args)
        return op.redispatch(keys & dispatcher.KEYS_BELOW_AUTOGRAD, *args)


def _autograd_function(name: str, op: Any, run: Op, save: Op | None, backward: Op) -> Any:
    def forward(ctx: Any, *args_and_keys: Any) -> Any:
        args, keys = args_and_keys[:-1], args_and_keys[-1]
        if keys is not None and dispatcher.in_transform():
            # A function's forward runs with gradients off, but the transforms further out must record this call too.
            with torch.enable_grad(), dispatcher.forward_gradients_enabled(True):
                output = _call_below(op, run, keys, args)
        else:
            output = _call_below(op, run, keys, args)
        if save is not None:
            save(ctx, args, output)
        return output

    def padded_backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        leading = backward(ctx, *grads)
        return (*leading, *[None] * (len(ctx.needs_input_grad) - len(leading)))

    def jvp(ctx: Any, *tangents: torch.Tensor) -> None:
        raise NotImplementedError(f"{name}: forward-mode differentiation is not supported; use reverse mode")

    dispatcher.hide_from_dynamo(forward)
    dispatcher.hide_from_dynamo(padded_backward)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(padded_backward), "jvp": staticmethod(jvp)}
    return type(name.title().replace("_", ""), (dispatcher.SingleLevelFunction,), methods)


def vmap_by_loop(op: Op, info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
    """The batching rule that is right for any op: one call for each batch element."""

    def element(arg: Any, dim: Any, index: int) -> Any:
        if not isinstance(dim, int):
            return arg
        if info.batch_size == 0:  # One call on zeros still tells the results' shapes.
            return arg.new_zeros(arg.shape[:dim] + arg.shape[dim + 1 :])
        return arg.select(dim, index)

    results = [
        op(*(element(arg, dim, index) for arg, dim in zip(args, dims, strict=True)))
        for index in range(max(info.batch_size, 1))
    ]
    if isinstance(results[0], torch.Tensor):
        return torch.stack(results)[: info.batch_size], 0
    stacked = tuple(torch.stack(column)[: info.batch_size] for column in zip(*results, strict=True))
    return stacked, (0,) * len(stacked)
