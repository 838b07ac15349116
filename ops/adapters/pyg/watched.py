"""Learns the form of a message under a compiler or a transform, where a placeholder cannot stand in for a tensor.

The layer's `message` gets real rows, and is watched. If its result has the form, nothing uses the rows, and a compiler
drops them. Dynamo traces this file, so it asks no more of a function than whether it is a known one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import messages
from .deferred import Pending
from .messages import Message

_METADATA = (int, torch.SymInt, torch.Size, torch.dtype, torch.device, torch.layout)


def _with_copies(message: Message) -> Message:
    """A tracer cannot tell whether an edit reaches a tensor, so a form holds copies. A compiler drops those too."""
    return message.with_operands([each.clone() if isinstance(each, Tensor) else each for each in message.operands()])


class _Watching(TorchFunctionMode):
    def __init__(self, rows: list[Tensor], forms: list[Message]) -> None:
        super().__init__()
        self.rows = rows
        self.forms = forms
        self.origins = list(range(len(rows)))  # The argument that each of the rows was derived from.
        self.is_spoiled = [False] * len(rows)  # Whether an argument was put to another use, which may have edited it.
        self.has_views = False
        self.is_grad_enabled = torch.is_grad_enabled()

    def find(self, value: Any) -> int | None:
        """The latest number under which it has a form."""
        if isinstance(value, Tensor):
            for number in reversed(range(len(self.rows))):
                if self.rows[number] is value and not self.is_spoiled[self.origins[number]]:
                    return number
        return None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if isinstance(result, _METADATA):
            return result
        used = []
        for argument in (*args, *kwargs.values()):
            for each in argument if isinstance(argument, (list, tuple)) else [argument]:
                number = self.find(each)
                if number is not None:
                    used.append(self.origins[number])
        if used and torch.is_grad_enabled() == self.is_grad_enabled:
            origin = self._derive(function, args, kwargs, result)
            if origin is not None:
                used.remove(origin)
        for origin in used:
            self.is_spoiled[origin] = True
        return result

    def _derive(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int | None:
        """Notes the form of the result if it has one, and gives its origin."""
        for position, argument in enumerate(args):
            number = self.find(argument)
            if number is None or not isinstance(result, Tensor):
                continue
            if function in messages.READ_NO_VALUES or (function is Tensor.contiguous and result is argument):
                return self.origins[number]
            if result is args[0] and (position != 0 or self.has_views):  # An edit, that reaches more than these rows.
                continue
            message = messages.after(self.forms[number], position, function, args, kwargs)
            if message is not None and message.dtype == result.dtype:
                self.rows.append(result)
                self.forms.append(_with_copies(message))
                self.origins.append(self.origins[number])
                self.has_views = self.has_views or function in messages.VIEWS
                return self.origins[number]
        return None


def read(call: Callable[..., Any], arguments: list[Pending]) -> tuple[Any, str | None]:
    """As `deferred.read`."""
    rows = [each.make() for each in arguments]
    mode = _Watching(list(rows), [_with_copies(each.message) for each in arguments])
    with mode:
        result = call(*rows)
    number = mode.find(result)
    if number is None:
        return result, "its message has another form"
    return Pending(mode.forms[number], lambda: result), None
