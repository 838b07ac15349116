"""What a plan is made of: calls that are noted now, and made at each call of the op."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, NoReturn, ParamSpec, TypeVar, cast

from .._torch_private import dispatcher

_Parameters = ParamSpec("_Parameters")
_Value = TypeVar("_Value")

Run = Callable[..., Any]


class Step:
    """Stands for the value of a call. Without a `function`, that is the last of its arguments."""

    def __init__(self, function: Callable[..., Any] | None, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.function = function
        self.args = args
        self.keywords = keywords

    def __getitem__(self, position: Any) -> "Step":
        return Step(operator.getitem, (self, position), {})

    def __iter__(self) -> NoReturn:
        raise TypeError("a step has no length until it runs; index it")

    def __bool__(self) -> NoReturn:
        raise TypeError("a step has no value until it runs")


def step(function: Callable[_Parameters, _Value], /, *args: _Parameters.args, **keywords: _Parameters.kwargs) -> _Value:
    """`function(*args, **keywords)`, later. It is typed as that call, so that mypy checks the arguments.

    These may be the op's tensors and sizes, other steps, constants, and tuples, named tuples and lists of any of them.
    A step runs once, after its arguments, however often it is used. One that nothing uses does not run.
    """
    if type(function) is _Inlined:
        return function.func(step, *args, **keywords)
    return cast(_Value, Step(function, args, keywords))


class _Inlined(functools.partial[Any]):
    pass


def inlined(launch: Callable[Concatenate[Run, _Parameters], _Value]) -> Callable[_Parameters, _Value]:
    """Makes a launcher of `launch(run, *args)`, which does all its work by `run(function, *args)`.

    As a step it is replaced by those calls, so a plan spends nothing on its frame and its branches. Called as it is,
    as by the tuner, it makes them at once.
    """
    return _Inlined(launch, operator.call)


def after(run: Run, write: Any, result: _Value) -> _Value:
    """`in_order` for an inlined launcher, whose kernel has filled `result`."""
    return run(operator.getitem, (write, result), 1)


def checked(is_valid: bool, value: _Value, error: Callable[..., Exception], *args: Any) -> _Value:
    """`value`, or else it raises `error(*args)`. As a step it is an `if` of the plan, and takes no frame."""
    if not is_valid:
        raise error(*args)
    return value


def in_order(*values: Any) -> Any:
    """The last of the values, once all their steps have run in this order. It is for checks and writes."""
    return Step(None, values, {})


class Block(NamedTuple):
    """Steps that run inside a context, or without one inside a function of their own."""

    value: Any
    context: Callable[[], Any] | None


def within(context: Callable[[], Any], value: Any) -> Any:
    """The value, whose steps run in `with context():`."""
    return Block(value, context)


def deferred(value: Any) -> Any:
    """A function of no arguments that runs the value's steps. No step outside it may be one of them."""
    return Block(value, None)


class Constant(NamedTuple):
    """An argument that is passed as it is, whatever it holds."""

    value: Any


def untracked(function: Callable[_Parameters, _Value]) -> Callable[_Parameters, _Value]:
    """Wraps a launcher whose result may be a view of a temporary, so that users can still edit that in place."""

    def call(*args: _Parameters.args, **keywords: _Parameters.kwargs) -> _Value:
        with dispatcher.below_autograd():
            return function(*args, **keywords)

    return call
