"""Learns the form of a message under a compiler or a transform, where a placeholder cannot stand in for a tensor.

The layer's `message` gets real rows, and is watched. If its result has the form, nothing uses the rows, and a compiler
drops them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import messages
from .deferred import Pending, reason_of, written_by
from .graphs import Graph
from .messages import Message

_READ_NO_VALUES = ("size", "dim", "numel", "__len__", "is_floating_point")


def _copied(value: Any) -> Any:
    """A tracer cannot tell whether an edit reaches a tensor, so a form holds copies. A compiler drops those too."""
    return value.clone() if isinstance(value, Tensor) else value


class _Watching(TorchFunctionMode):
    def __init__(self, rows: list[Tensor], forms: list[Message]) -> None:
        super().__init__()
        self.rows = rows
        self.forms = forms
        self.is_grad_enabled = torch.is_grad_enabled()
        self.has_views = False
        self.origins = list(range(len(rows)))  # The argument that each was derived from.
        self.reasons: list[str | None] = [None] * len(rows)  # For each argument that was put to another use.

    def find(self, value: Any) -> int | None:
        if isinstance(value, Tensor):
            for number in reversed(range(len(self.rows))):
                if self.rows[number] is value:
                    return number
        return None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        is_getter = getattr(function, "__name__", "") == "__get__" and not isinstance(result, Tensor)
        if is_getter or getattr(function, "__name__", "") in _READ_NO_VALUES:
            return result
        written = written_by(function, args, kwargs)
        if torch.is_grad_enabled() != self.is_grad_enabled and written is None:
            return result  # Its result has no form. Dynamo allows no side effect here if this is inside a `Function`.
        origin = None
        if written is None or self._is_alone(written):
            origin = self._derive(function, args, kwargs, written, result)
        for argument in (*args, *kwargs.values()):
            for number in map(self.find, argument if isinstance(argument, (list, tuple)) else [argument]):
                if number is not None and self.origins[number] != origin and not self.reasons[self.origins[number]]:
                    self.reasons[self.origins[number]] = reason_of(function)
        return result

    def _is_alone(self, written: Any) -> bool:
        """Whether an edit of it would reach nothing else that has a form."""
        return not self.has_views and torch.is_grad_enabled() == self.is_grad_enabled and self.find(written) is not None

    def _derive(self, function: Any, args: Sequence[Any], kwargs: Any, written: Any, result: Any) -> int | None:
        """Notes the form of the result if it has one, and gives its origin."""
        for position, argument in enumerate(args):
            number = self.find(argument)
            if number is None or self.reasons[self.origins[number]]:
                continue
            if written is not None and (written is not argument or sum(each is argument for each in args) > 1):
                continue
            message = messages.after(self.forms[number], position, function, args, kwargs)
            if message is None or message.dtype != result.dtype:
                continue
            self.forms.append(message.with_operands([_copied(each) for each in message.operands()]))
            self.has_views = self.has_views or function in messages.VIEWS
            self.rows.append(result)
            self.origins.append(self.origins[number])
            return self.origins[number]
        return None


def read(call: Callable[..., Any], arguments: list[Pending], graph: Graph) -> tuple[Any, str | None]:
    """As `deferred.read`."""
    rows = [each.make() for each in arguments]
    forms = [each.message._replace(data=each.message.data.clone()) for each in arguments]
    mode = _Watching(list(rows), forms)
    with mode:
        result = call(*rows)
    number = mode.find(result)
    if number is not None and not mode.reasons[mode.origins[number]]:
        return Pending(mode.forms[number], lambda: result), None
    reasons = [reason for reason in mode.reasons if reason]
    return result, reasons[0] if reasons else "its message is not made of `x_j`"
