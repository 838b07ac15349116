"""Checks of tensors that no op can make, since the call returns views of them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .plan_cache import PlanCache
from .schema import Arguments, Schema

_Sizes = TypeVar("_Sizes")


def guarded(
    parameters: str, declare: Callable[[Arguments], _Sizes], labels: Mapping[str, str] | None = None
) -> Callable[..., _Sizes]:
    """`declare` as a function of `parameters`, which an eager call runs as the guards of a plan that has no steps.

    Args:
        parameters: As in a schema, with the brackets. The first is the `str` that errors start with.
        declare: Checks the arguments as an op's does, and gives sizes and constants in nested tuples. Tracers run it
            as it is.
        labels: What errors call the arguments, if not by their names.
    """

    def run(*values: Any) -> _Sizes:
        return declare(schema.arguments(*values))

    schema = Schema(parameters, run, "", labels or {})
    return PlanCache(schema, lambda args, values: declare(args), skips_dispatcher=True).call
