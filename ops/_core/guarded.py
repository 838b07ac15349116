"""Checks of tensors that no op can make, since the call returns views of them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from .plan_cache import MOST_PLANS, PlanCache
from .schema import Arguments, Schema

_Sizes = TypeVar("_Sizes")


class _Checks(PlanCache):
    """Making a plan takes as long as a hundred plain checks, so a layout gets one only when it comes again."""

    def __init__(self, schema: Schema, declare: Callable[[Arguments], Any]) -> None:
        super().__init__(schema, lambda args, values: declare(args), skips_dispatcher=True)
        self._seen: set[Hashable] = set()

    def _new_plan(self, values: Sequence[Any]) -> Callable[..., Any]:
        layout = [self._key(*values)]
        for parameter, value in zip(self._schema.parameters, values, strict=True):
            if isinstance(value, Tensor):
                layout.append((value.dtype, value.ndim))
            elif parameter.type == "int[]" and value is not None:
                layout.append(tuple(value))
        if tuple(layout) in self._seen:
            return super()._new_plan(values)
        if len(self._seen) >= MOST_PLANS:
            self._seen.clear()
        self._seen.add(tuple(layout))
        return self._schema.op


def guarded(
    parameters: str, declare: Callable[[Arguments], _Sizes], labels: Mapping[str, str] | None = None
) -> Callable[..., _Sizes]:
    """`declare` as a function of `parameters`, which an eager call runs as the guards of a plan that has no steps.

    Args:
        parameters: As in a schema, with the brackets. The first is the `str` that errors start with.
        declare: Checks the arguments as an op's does, and gives sizes and constants in nested tuples. Tracers run it
            as it is, and so does the first call with a layout.
        labels: What errors call the arguments, if not by their names.
    """

    def run(*values: Any) -> _Sizes:
        return declare(schema.arguments(*values))

    schema = Schema(parameters, run, "", labels or {})
    return _Checks(schema, declare).call
