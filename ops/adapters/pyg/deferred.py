"""Runs a layer's `message` on placeholders for its gathered rows, and learns the form of what it returns.

A call that keeps the form of `messages.py` gives another placeholder. Any other use replays the calls so far as PyG
would have made them, and turns each placeholder into its real tensor, in place. So the layer's code runs only once.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autotune.gpus import on_host

from ..._torch_private import deferral
from ..._torch_private.dispatcher import hide_from_dynamo
from ..._torch_private.tensors import are_in_memory, pytree, version_of
from . import messages
from .graphs import Graph
from .memory import plain
from .messages import Message

_EDITED = (
    "accelerate: a tensor that a layer's message was made from has been edited in place by code that Python does not "
    "see, such as TorchScript; edit a copy, or `restore` that layer"
)
_GETTERS = ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "is_sparse")
_READ_NO_VALUES = frozenset(
    [getattr(Tensor, name).__get__ for name in _GETTERS]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, torch.is_floating_point]
    + list(messages.READ_NO_VALUES)
)
_READ_ONLY_THE_FIRST = frozenset([Tensor.expand_as, Tensor.view_as, Tensor.type_as, Tensor.to])
_AUGMENTED = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_EXPOSING = ("numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage")
_MAY_EDIT = frozenset(["__setitem__", "__set__", *(f"__i{name}__" for name in _AUGMENTED), *_EXPOSING])


class Pending(NamedTuple):
    """Messages that are known by their form, and that `make` computes as PyG does."""

    message: Message
    make: Callable[[], Tensor]


def _written_by(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The argument that a call edits in place, or whose memory it hands out, or `None`."""
    name = getattr(function, "__name__", "")
    is_in_place = (name.endswith("_") and not name.endswith("__")) or name in _MAY_EDIT
    if is_in_place or kwargs.get("inplace"):
        return next(iter((*args, *kwargs.values())), None)  # `torch.nn.init` passes its tensor by name.
    return kwargs.get("out")


def are_plain(values: Sequence[Any]) -> bool:
    """Whether the tensors among them are of no subclass, and no compiler or transform is at work."""
    tensors = [each for each in values if isinstance(each, Tensor)]
    return are_in_memory(tensors) and all(type(each) in (Tensor, torch.nn.Parameter) for each in tensors)


def unexposed(operand: Any) -> Any:
    """A copy, if NumPy may share its memory: a write from there is neither seen nor counted.

    torch marks such a storage by forbidding to resize it.
    """
    is_exposed = isinstance(operand, Tensor) and operand.layout == torch.strided and on_host(operand)
    return operand.clone() if is_exposed and not operand.untyped_storage().resizable() else operand


def _reason_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", "a function")
    return "its message looks into its rows" if name in ("__get__", "__set__") else f"its message needs `{name}`"


class _Step(NamedTuple):
    """A call on the result of the step `parent`, which stands between the arguments `before` and `behind`."""

    parent: int
    function: Callable[..., Any]
    before: tuple[Any, ...]
    behind: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Gather:
    """One deferred argument, such as `x_j`, and all that was derived from it. Number 0 is the argument itself."""

    def __init__(self, first: Pending, graph: Graph) -> None:
        self.graph = graph
        self.state = deferral.AutogradState.current()
        self.forms = [first.message]
        self.steps: list[_Step] = []
        self.values: list[Tensor] | None = None
        self.reason = "its message keeps its rows"
        self._make_first = first.make
        self._placeholders: list[weakref.ref[Any]] = []
        self._versions: list[tuple[Tensor, int | None]] = []
        self.watch([plain(graph.edge_index), *first.message.operands()])

    def watch(self, operands: Sequence[Any]) -> None:
        tensors = [each for each in operands if isinstance(each, Tensor)]
        self._versions += [(each, None if each.is_inference() else version_of(each)) for each in tensors]

    def reads(self, tensor: Tensor) -> bool:
        return any(deferral.shares_storage(tensor, each) for each, _ in self._versions)

    def is_edited(self) -> bool:
        return any(version is not None and version != version_of(each) for each, version in self._versions)

    def check_unedited(self) -> None:
        if self.is_edited():
            raise RuntimeError(_EDITED)

    def placeholder(self, number: int) -> Any:
        with deferral.without_torch_functions():
            placeholder = _Standing.apply(self.forms[number], self.graph, *self.forms[number].operands())
        placeholder.origin = self
        placeholder.number = number
        self._placeholders.append(weakref.ref(placeholder))
        return placeholder

    def in_use(self) -> list[Any]:
        alive = (each() for each in self._placeholders)
        return [each for each in alive if each is not None]

    def make(self) -> list[Tensor]:
        """The real tensor of each number, which its placeholder has become."""
        if self.values is not None:
            return self.values
        self.check_unedited()
        placeholders = {each.number: each for each in self.in_use()}
        values: list[Tensor] = []
        with self.state.entered(), deferral.without_torch_functions():
            for number, step in enumerate([None, *self.steps]):
                if step is None:
                    value = self._make_first()
                else:
                    value = step.function(*step.before, values[step.parent], *step.behind, **step.kwargs)
                if number in placeholders:
                    value = placeholders[number].become(value)
                values.append(value)
        self.values = values
        return values


class _Placeholder(Tensor):
    """It has no storage. Code that goes round `__torch_function__` gets values and gradients from the form."""

    origin: _Gather
    number: int
    opened: Tensor | None = None  # The values, once such code has asked for them.

    def become(self, value: Tensor) -> Tensor:
        if self.opened is not None:  # That code may have edited them.
            value = _Opened.apply(self)
        self.opened = value.detach()  # For whatever torch's C++ still holds.
        deferral.swap(self, value)
        return self

    def open(self) -> Tensor:
        if self.opened is None:
            self.origin.check_unedited()
            with torch.no_grad():
                self.opened = messages.evaluate(self.origin.forms[self.number], self.origin.graph.sources())
        return self.opened

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in pytree.tree_leaves((args, kwargs)):
            if type(each) is _Placeholder and each.origin.values is None:
                each.origin.reason = _reason_of(function)
                each.origin.make()
        with deferral.without_subclass_functions():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.tree_map_only(_Placeholder, _Placeholder.open, (args, kwargs or {}))
        return function(*args, **kwargs)


class _Standing(torch.autograd.Function):
    """Makes a placeholder. Its backward runs only if a `Function` or TorchScript has taken that for a real tensor."""

    @staticmethod
    def forward(ctx: Any, message: Message, graph: Graph, *operands: Any) -> Tensor:
        ctx.message = message
        ctx.graph = graph
        return deferral.without_storage(_Placeholder, message.shape, message.dtype, message.data.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that an operand that was computed from another gets its own part only.
            operands = pytree.tree_map_only(Tensor, lambda each: each.view_as(each), ctx.message.operands())
            rows = messages.evaluate(ctx.message.with_operands(operands), ctx.graph.sources())
        wanted = [each for each, is_needed in zip(operands, needs, strict=True) if is_needed]
        grads = iter(torch.autograd.grad(rows, wanted, grad, create_graph=keeps_graph))
        return None, None, *[next(grads) if is_needed else None for is_needed in needs]


class _Opened(torch.autograd.Function):
    """A real tensor with the values and the history of a placeholder."""

    @staticmethod
    def forward(ctx: Any, placeholder: _Placeholder) -> Tensor:
        return placeholder.open().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def is_deferred(value: Any) -> bool:
    return type(value) is _Placeholder and value.opened is None


def _form_of(placeholder: Any) -> Message:
    return placeholder.origin.forms[placeholder.number]


def _without_values(value: Any) -> Any:
    if not is_deferred(value):
        return value
    message = _form_of(value)
    return message.data.new_empty((), dtype=message.dtype).expand(message.shape)


class _Deferring(TorchFunctionMode):
    """A mode, so that it also sees an edit of a tensor that a placeholder has yet to read."""

    def __init__(self, gathers: list[_Gather], is_users: bool) -> None:
        super().__init__()
        self.gathers = gathers
        self.is_users = is_users
        self.has_summed = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = _written_by(function, args, kwargs)
        for tensor in () if written is None else pytree.tree_leaves(written):
            for gather in self.gathers:
                is_read = isinstance(tensor, Tensor) and type(tensor) is not _Placeholder and gather.reads(tensor)
                if is_read and not gather.is_edited():  # That error comes later, as TorchScript would garble it here.
                    gather.reason = "its message edits what it has read"
                    gather.make()
        if not any(map(is_deferred, args)):
            return function(*args, **kwargs)
        if function in _READ_NO_VALUES or (function in _READ_ONLY_THE_FIRST and not is_deferred(args[0])):
            return function(*map(_without_values, args), **kwargs)
        if function is Tensor.contiguous and len(args) == 1 and not kwargs:
            return args[0]
        result = self._summed(function, args, kwargs)
        result = _derived(function, args, kwargs, written, self.is_users) if result is None else result
        return function(*args, **kwargs) if result is None else result

    def _summed(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """A sum of the messages by target, as a layer's own `aggregate` writes it, also through PyG's `scatter`."""
        if function not in (Tensor.scatter_add_, Tensor.index_add_) or len(args) != 4 or kwargs:
            return None
        out, axis, index, rows = args
        if not (is_deferred(rows) and type(out) is Tensor and type(index) is Tensor and isinstance(axis, int)):
            return None
        message = _form_of(rows)
        graph = rows.origin.graph
        is_by_row = function is Tensor.index_add_
        shape = message.shape[: message.axis] + message.shape[message.axis + 1 :]
        fits = axis in (message.axis, message.axis - out.ndim) and out.ndim == len(message.shape)
        fits = (
            fits and out.dtype == message.dtype and out.shape[: message.axis] + out.shape[message.axis + 1 :] == shape
        )
        fits = fits and index.shape == ((message.shape[message.axis],) if is_by_row else message.shape)
        if not (fits and graph.is_targets(index, 0 if is_by_row else message.axis)):
            return None
        rows.origin.check_unedited()
        self.has_summed = True
        return out.add_(messages.reduce(message, graph._replace(num_targets=out.size(axis)).sorted(), "sum"))


def _derived(function: Any, args: Sequence[Any], kwargs: dict[str, Any], written: Any, is_users: bool) -> Tensor | None:
    """The placeholder for a call's result. Of two placeholders, as in `x_j * norm_j`, the narrower one is made."""
    positions = [position for position, each in enumerate(args) if is_deferred(each)]
    position = max(positions, key=lambda each: torch.Size(_form_of(args[each]).shape).numel())
    rows = args[position]
    gather = rows.origin
    others = [*args[:position], *args[position + 1 :]]
    if deferral.AutogradState.current() != gather.state:
        return None
    if written is not None and (written is not rows or any(step.function in messages.VIEWS for step in gather.steps)):
        return None
    for other in filter(is_deferred, others):
        other.origin.reason = _reason_of(function)
        other.origin.make()
    if gather.values is not None or not are_plain(others):
        return None
    if is_users:
        others = [unexposed(each) for each in others]
        args = [*others[:position], rows, *others[position:]]
    message = messages.after(_form_of(rows), position, function, args, kwargs)
    if message is None or (written is not None and message.dtype != _form_of(rows).dtype):
        return None
    if on_host(message.data) and messages.may_overflow(message, function):
        return None
    gather.forms.append(message)
    gather.steps.append(_Step(rows.number, function, tuple(others[:position]), tuple(others[position:]), kwargs))
    gather.watch(others)
    if written is None:
        return gather.placeholder(len(gather.steps))
    deferral.swap(rows, gather.placeholder(len(gather.steps)))
    return rows


hide_from_dynamo(_Deferring.__torch_function__)
hide_from_dynamo(_Placeholder.__torch_function__.__func__)  # type: ignore[attr-defined]


def read(call: Callable[..., Any], arguments: list[Pending], graph: Graph, is_users: bool) -> tuple[Any, str | None]:
    """`call` of a placeholder for each argument.

    Args:
        is_users: Whether the code is a user's, which may write through NumPy. PyG's own does not.

    Returns:
        Its result, which is `Pending` if it has the form; and if the messages had to be made, the reason.
    """
    gathers = [_Gather(each, graph) for each in arguments]
    placeholders = [gather.placeholder(0) for gather in gathers]
    with _Deferring(gathers, is_users) as mode:
        result = call(*placeholders)
    del placeholders
    last = (result.origin, result.number) if is_deferred(result) else None
    result = None if last else result
    for gather in gathers:
        if gather.in_use():  # The layer has kept one, or returns it among other things.
            gather.make()
    if last is not None:
        gather, number = last
        if gather.values is not None:
            return gather.values[number], gather.reason
        gather.check_unedited()
        return Pending(gather.forms[number], lambda: gather.make()[number]), None
    reasons = [gather.reason for gather in gathers if gather.values is not None]
    return result, reasons[0] if reasons else None if mode.has_summed else "its message is not made of `x_j`"
