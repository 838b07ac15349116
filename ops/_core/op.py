"""Defines a `torch.ops.fanout` op, with all of its registrations, from its schema, declaration and plan."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

import autotune
from autotune.settings import RECORD
from autotune.workloads import CLASSES

from .._torch_private import dispatcher
from .._torch_private.tensors import pytree
from . import autograd, batching
from .plan_cache import PlanCache
from .schema import Arguments, Schema
from .sharding import register_on_first_use
from .steps import Constant, deferred, in_order, step, untracked, within

__all__ = ["LIBRARY", "Arguments", "Op", "Result", "define"]

LIBRARY = torch.library.Library("fanout", "FRAGMENT")

Op = Callable[..., Any]

_Declared = TypeVar("_Declared")


class Result(NamedTuple):
    """A contiguous result, on the device of the call's first tensor."""

    shape: Sequence[int]
    dtype: torch.dtype


def define(
    schema: str,
    *,
    declare: Callable[[Arguments], _Declared],
    plan: Callable[[Arguments, _Declared], Any],
    sharding: str,
    composite: Callable[[_Declared], Any] | None = None,
    save: autograd.Save = autograd.save_arguments,
    backward: autograd.Backward | None = None,
    vmap: Callable[[Any, Arguments, Arguments], tuple[Any, Any]] | None = None,
    syncs: bool = False,
    function: str = "",
    labels: Mapping[str, str] | None = None,
) -> Op:
    """Registers an op. Gives a function that calls it on a user's arguments, past the dispatcher where that is idle.

    Args:
        schema: Literal text, with positional arguments only. It gives the checks of the Python types.
            Saved programs hold it, so it only grows, by trailing arguments with defaults.
        declare: Checks the arguments' dtypes, devices and shapes, and names the call's sizes. It gives a `Result`, or
            an object whose `results` are `None`, a `Result` or a tuple or list of these; only the fake op reads them.
            If that object has a `workload`, the call is recorded as such a line, whose keys are its attributes.
        plan: Gives the results as steps. It and `declare` get the stand-ins of `symbols.py`, once for all calls that
            would answer them alike.
        sharding: The name of its `Rule` in the `sharding.py` beside `declare`, which is slow to import.
        composite: For a plan that chains the steps of other ops: its results by calls of those. It stands for the op
            on DTensors, while calls are recorded unless it has a line of its own, and with the op's argument
            `bool forward_mode`. The caller sets that, as torch does not tell a compiled graph's ops the mode.
        save: `save(ctx, args, results)`.
        backward: `backward(ctx, needs, *grads)`, where `needs` has the fields of `args`. Leave it out only if no
            result is differentiable.
        vmap: See `batching.py`. The default calls the op once for each batch element.
        syncs: Whether it always waits for the device, so that Inductor must keep it out of CUDA graphs.
        function: What errors call the op, if not by its name.
        labels: The same for arguments.
    """
    tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * syncs]
    LIBRARY.define(schema, tags=tags)
    name, _, overload = schema.partition("(")[0].partition(".")
    op = getattr(getattr(torch.ops.fanout, name), overload or "default")
    parsed = Schema(schema, op, function, labels or {})
    family = getattr(declare, "func", declare).__module__.rpartition(".")[0]
    differentiated: Any = backward and autograd.function_of(parsed, save, backward)

    def make_plan(given: Arguments, values: Sequence[Any], skips_dispatcher: bool) -> Any:
        if composite and skips_dispatcher and given.forward_mode:
            return step(composed, *given)
        is_differentiated = skips_dispatcher and differentiated and dispatcher.records_autograd(values)
        args = autograd.for_backward(given) if is_differentiated else given
        declared = declare(args)
        results = plan(args, declared)
        if RECORD.get() and composite and not hasattr(declared, "workload"):
            results = step(untracked(composed), *args)
        elif RECORD.get():
            results = in_order(results, step(_record, family, declare, args), results)
        if dispatcher.is_autocasting() or torch.is_autocast_enabled("mps"):  # It would reach the ops inside a plan.
            results = within(dispatcher.without_autocast, results)
        if skips_dispatcher and dispatcher.is_profiling():
            results = within(functools.partial(dispatcher.profiled_as, f"fanout::{name}"), results)
        if not is_differentiated:
            return results
        inputs = autograd.inputs_of(parsed.arguments(*values))
        call = (Constant(inputs), given, deferred(results))
        results = step(differentiated.apply, call, *inputs.of(given))
        return autograd.with_hidden_extras(parsed, results) if inputs.hides_extras else results

    def declared_for(*values: Any) -> Any:
        return declare(parsed.arguments(*values))

    def composed(*values: Any) -> Any:
        return composite and composite(declared_for(*values))

    def fake(*values: Any) -> Any:
        declared = declared_for(*values)
        like = next(value for value in pytree.tree_leaves(values) if isinstance(value, Tensor))
        return _allocated(declared if isinstance(declared, Result) else declared.results, like)

    def batched(rule: Callable[..., Any], info: Any, dims: Sequence[Any], *values: Any) -> tuple[Any, Any]:
        named_dims = parsed.arguments(*dims, *[None] * (len(parsed.names) - len(dims)))
        return rule(info, named_dims, parsed.arguments(*values))

    eager = PlanCache(parsed, functools.partial(make_plan, skips_dispatcher=True), True)
    dispatcher.put_in_front(op, eager.in_front_of)
    run_on_device = PlanCache(parsed, functools.partial(make_plan, skips_dispatcher=False), False).call
    LIBRARY.impl(op, run_on_device, "CompositeExplicitAutograd")
    if differentiated:
        kernel = autograd.kernel_of(parsed, differentiated, run_on_device, composed if composite else None)
        LIBRARY.impl(op, kernel, "Autograd", with_keyset=True)
    else:
        LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(op, fake, lib=LIBRARY)
    by_loop = functools.partial(batching.by_loop, op)
    torch.library.register_vmap(op, functools.partial(batched, vmap or by_loop), lib=LIBRARY)
    if parsed.results:
        LIBRARY.impl(
            op, functools.partial(dispatcher.under_legacy_vmap, functools.partial(batched, by_loop)), "Batched"
        )
    register_on_first_use(LIBRARY, op, declared_for, fake, family, sharding)
    return eager.call


def _allocated(results: Any, like: Tensor) -> Any:
    if isinstance(results, Result):
        return like.new_empty(results.shape, dtype=results.dtype)
    return None if results is None else type(results)(_allocated(result, like) for result in results)


def _record(family: str, declare: Callable[[Arguments], Any], args: Arguments) -> None:
    """A call that no line can state, such as an empty one, is left out. So are keys that have their defaults."""
    declared = declare(args)
    if (name := getattr(declared, "workload", None)) is None:
        return
    importlib.import_module(f"{family}.workloads")
    fields = dataclasses.fields(CLASSES[name])  # type: ignore[arg-type]
    values = {field.name: getattr(declared, field.name, field.default) for field in fields}
    try:
        CLASSES[name](**values)
    except ValueError:
        return
    autotune.record(name, **{field.name: values[field.name] for field in fields if values[field.name] != field.default})
