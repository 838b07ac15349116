"""Defines a `torch.ops.fanout` op with all of its registrations."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

import autotune
from autotune.settings import RECORD, TUNE

from .._torch_private import dispatcher
from . import checks
from .dtypes import joined
from .op import LIBRARY
from .plans import Plan, Plans, within
from .sharding import register_on_first_use


class Op(Plans):
    """Registers an op. Calling this calls it, past the dispatcher where that has nothing to do.

    Args:
        schema: Positional arguments only, with no defaults and no lists of tensors that need gradients. An `int` comes
            before any `str` or `int[]`, because DTensor leaves earlier ones out of the key of its sharding cache.
        plan: Checks a call on real tensors, and gives the plan for its `kind`; see `plans.py`.
        fake: Gives the results' shapes and dtypes. It shares its checks with `plan`.
        sharding: The name of its `Rule` in the family's `sharding.py`, which is slow to import.
        line: The workload line of a call that has run, if it has one.
        save: `save(ctx, inputs, output)`, as `setup_context` of a `torch.autograd.Function`.
        backward: `backward(ctx, *grads)` gives the gradients of the leading arguments; the rest get `None`. Leave it
            out only if no result is differentiable.
        vmap: A rule as for `torch.library.register_vmap`. The default calls the op once for each batch element.
        syncs: Whether it always waits for the device, so that Inductor must keep it out of CUDA graphs.
    """

    def __init__(
        self,
        schema: str,
        *,
        plan: Callable[..., Plan],
        kind: Callable[..., Hashable] = lambda *args: None,
        fake: Callable[..., Any],
        sharding: str,
        line: Callable[..., Mapping[str, Any] | None] | None = None,
        save: Callable[[Any, tuple[Any, ...], Any], None] | None = None,
        backward: Callable[..., Sequence[torch.Tensor | None]] | None = None,
        vmap: Callable[..., Any] | None = None,
        syncs: bool = False,
    ) -> None:
        name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * syncs])
        op = getattr(torch.ops.fanout, name).default
        self._name = f"fanout::{name}"
        self._unrecorded = plan
        self._line = line
        self._function = backward and _autograd_function(name, save, backward)
        self._arguments = dispatcher.argument_names(op)
        run = dispatcher.with_empty_lists(op, Plans(self._recorded, kind).__call__)
        super().__init__(self.eager_plan, kind, op)
        LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(op, fake, lib=LIBRARY)
        torch.library.register_vmap(op, vmap or functools.partial(vmap_by_loop, op), lib=LIBRARY)
        register_on_first_use(LIBRARY, op, None, fake, fake.__module__.rpartition(".")[0], sharding)
        if self._function is None:
            LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        else:
            LIBRARY.impl(name, _autograd_kernel(op, run, self._function), "Autograd", with_keyset=True)

    def eager_plan(self, *args: Any) -> Plan:
        """The plan, together with what the dispatcher would do for the profiler and for autograd."""
        plan = self._recorded(*args)
        profiled = functools.partial(dispatcher.profiled_as, self._name)
        below = within(profiled, plan) if dispatcher.is_profiling() else plan
        if self._function is None or not dispatcher.needs_autograd(args):
            return below
        apply = self._function.apply
        return lambda *args: apply(*args, below)

    @staticmethod
    def is_watched(args: Sequence[Any]) -> bool:
        """Whether `eager_plan` would add anything, or tune. If not, a public function may go straight to a kernel."""
        return any((dispatcher.needs_autograd(args), dispatcher.is_profiling(), RECORD.get(), TUNE.get() == "online"))

    def _recorded(self, *args: Any) -> Plan:
        for name, arg in zip(self._arguments, args, strict=True):
            if isinstance(arg, torch.Tensor):
                checks.tensor(self._name.removeprefix("fanout::"), name, arg)
        plan = self._unrecorded(*args)
        line = self._line
        if dispatcher.is_autocasting():  # It would reach the torch ops inside a plan.
            plan = within(dispatcher.without_autocast, plan)
        if line is None or not RECORD.get():
            return plan

        def run_and_record(*args: Any) -> Any:
            result = plan(*args)
            if fields := line(*args):
                autotune.record(**fields)
            return result

        return run_and_record


def _autograd_kernel(op: Any, run: Plan, function: Any) -> Plan:
    def call_below(keys: Any, *args: Any) -> Any:
        with dispatcher.below_autograd():
            if dispatcher.only_device_is_left(keys):
                return run(*args)
            return op.redispatch(keys & dispatcher.KEYS_BELOW_AUTOGRAD, *args)

    def call_outer_transforms(keys: Any, *args: Any) -> Any:
        # A function's forward runs with gradients off, but the transforms further out must record this call too.
        with torch.enable_grad(), dispatcher.forward_gradients_enabled(True):
            return call_below(keys, *args)

    def kernel(keys: Any, *args: Any) -> Any:
        if not dispatcher.needs_autograd(args):
            return call_below(keys, *args)
        if not dispatcher.in_transform():
            return function.apply(*args, functools.partial(call_below, keys))
        with dispatcher.allow_single_level_functions():
            return function.apply(*args, functools.partial(call_outer_transforms, keys))

    dispatcher.hide_from_dynamo(kernel)
    return kernel


def _autograd_function(name: str, save: Plan | None, backward: Plan) -> Any:
    def forward(ctx: Any, *args_and_run: Any) -> Any:
        args = args_and_run[:-1]
        output = args_and_run[-1](*args)
        if save is not None:
            save(ctx, args, output)
        return output

    def padded_backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        leading = backward(ctx, *grads)
        return (*leading, *[None] * (len(ctx.needs_input_grad) - len(leading)))

    def jvp(ctx: Any, *tangents: torch.Tensor) -> None:
        op = name.removeprefix("routed_")
        raise NotImplementedError(f"{op}: forward-mode differentiation is not supported; use reverse mode")

    dispatcher.hide_from_dynamo(forward)
    dispatcher.hide_from_dynamo(padded_backward)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(padded_backward), "jvp": staticmethod(jvp)}
    return type(name.title().replace("_", ""), (dispatcher.SingleLevelFunction,), methods)


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """The `save` of an op whose tensors come first. The other arguments become `ctx.options`."""
    count = sum(value is None or isinstance(value, torch.Tensor) for value in inputs)
    ctx.save_for_backward(*inputs[:count])
    ctx.options = inputs[count:]


def vmap_by_loop(op: Plan, info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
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

    def stack(column: Sequence[torch.Tensor]) -> torch.Tensor:
        return joined([result.unsqueeze(0) for result in column])[: info.batch_size]

    if isinstance(results[0], torch.Tensor):
        return stack(results), 0
    return tuple(map(stack, zip(*results, strict=True))), (0,) * len(results[0])
