"""One plan for each kind of call.

A *plan* is a function that takes a call's arguments. It is made at the first call of its kind, which is checked in
full, and holds what follows from the kind: the back end, the config and the bound launcher. It never changes. A kind is

- the Python types of the arguments, and the settings;
- each tensor's dtype, device, rank and dispatch keys, and whether it needs a gradient;
- whatever the op's own `kind` function gives: its options, its feature sizes, and the buckets of its other sizes.

What a kind leaves open, such as the number of rows, the plan checks at each call. A call whose tensors reach beyond
their storages finds no plan, and the making of one refuses it.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from autotune import settings

from .._torch_private import dispatcher
from . import backends
from .storage import is_backed

Plan = Callable[..., Any]

_BACKEND, _TUNE, _RECORD, _CACHE, _HOME = (each.key for each in (backends.SETTING, *settings.VARIABLES))
_MOST_PLANS = 512
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, RuntimeError)  # From the `kind` of a bad call.
_is_compiling = torch.compiler.is_compiling
_is_jit_tracing = dispatcher.is_jit_tracing
_read = settings.read_raw


def _setting(args: Sequence[Any]) -> Hashable:
    return (
        *map(type, args),
        _read(_BACKEND),
        _read(_TUNE),
        _read(_RECORD),
        _read(_CACHE),
        _read(_HOME),
        settings.epoch[0],
        tuple(backends.forced.values()) if backends.forced else None,
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        dispatcher.is_deterministic(),
        dispatcher.is_profiling(),
        dispatcher.has_function_mode(),
        dispatcher.forward_ad._current_level,  # Read in place, since a wrapper would cost each call more.
    )


def buckets(sizes: Iterable[int]) -> tuple[int, ...]:
    """For each size, a number that tells the power of two at or above it. A size of 0 has its own."""
    return tuple([size and (2 * size - 1).bit_length() for size in sizes])


def within(context: Callable[[], Any], run: Plan) -> Plan:
    def call(*args: Any) -> Any:
        with context():
            return run(*args)

    return call


untracked = functools.partial(within, dispatcher.below_autograd)
"""Wraps a plan or launcher whose result may be a view of a temporary, so that users can still edit it in place."""


def unplanned(run: Plan) -> Callable[..., Plan]:
    """Gives `run` for any call: plain torch has nothing to prepare, and checks each call in full."""
    return lambda *args: untracked(run)


class Plans:
    """Runs each call's plan.

    Args:
        make: Checks a call, and gives its plan.
        kind: Sees a call before any check, and may raise.
        otherwise: If given, it gets the calls that are traced or need more of the dispatcher than autograd.
    """

    def __init__(self, make: Callable[..., Plan], kind: Callable[..., Hashable], otherwise: Any = None) -> None:
        self.otherwise = otherwise
        self._make = make
        self._kind = kind
        self._count = 0
        self._table: dict[Hashable, dict[Hashable, tuple[Any, ...]]] = {}

    def __call__(self, *args: Any) -> Any:
        if self.otherwise is not None and (_is_compiling() or _is_jit_tracing()):
            return self.otherwise(*args)
        # The types come first, so that `kind` never sees a symbolic size or a tensor subclass that has no plan.
        setting = _setting(args)
        if (kinds := self._table.get(setting)) is not None:
            try:
                candidates = kinds.get(self._kind(*args), ())
            except _MALFORMED:
                candidates = ()
            for guards, plan in candidates:
                for place, guard in guards:
                    if not (guard(tensor := args[place]) and is_backed(tensor)):
                        break
                else:
                    return plan(*args)
        if self.otherwise is not None and not dispatcher.is_idle(args):
            return self.otherwise(*args)
        return self._plan(setting, args)(*args)

    def _plan(self, setting: Hashable, args: Sequence[Any]) -> Plan:
        plan = self._make(*args)
        if setting != _setting(args):  # Another thread has changed one meanwhile.
            return plan
        if self._count >= _MOST_PLANS:
            self._table = {}
            self._count = 0
        guards = [
            (place, dispatcher.guard([arg], *[[[None] * arg.ndim]] * 2))
            for place, arg in enumerate(args)
            if isinstance(arg, torch.Tensor)
        ]
        with contextlib.suppress(*_MALFORMED):
            kinds = self._table.setdefault(setting, {})
            kind = self._kind(*args)
            kinds[kind] = (*kinds.get(kind, ()), (guards, plan))
        self._count += 1
        return plan


dispatcher.hide_from_dynamo(Plans.__call__)
