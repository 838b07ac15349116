"""The form `activation(weights * data[source] + addend)`: which calls keep it, and its `gather_reduce`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.dtypes import FLOATS, wide
from ...graphs.edges import Edges
from ...graphs.gather import gather_reduce


class Message(NamedTuple):
    """The messages of all edges, as a formula. The operands broadcast to it as the layer gave them."""

    data: Tensor
    axis: int  # That of the nodes in `data`, and of the edges in the messages.
    shape: tuple[int, ...]
    dtype: torch.dtype
    scales: tuple[Any, ...] = ()  # Factors that all edges share, which may be numbers.
    weights: tuple[Tensor, ...] = ()
    addends: tuple[Tensor, ...] = ()
    activation: str | None = None

    def operands(self) -> list[Any]:
        return [self.data, *self.scales, *self.weights, *self.addends]

    def with_operands(self, operands: Sequence[Any]) -> "Message":
        weights = 1 + len(self.scales)
        addends = weights + len(self.weights)
        return self._replace(
            data=operands[0],
            scales=tuple(operands[1:weights]),
            weights=tuple(operands[weights:addends]),
            addends=tuple(operands[addends:]),
        )


def of_sources(data: Tensor, axis: int, edges: int) -> Message:
    """`x_j`"""
    return Message(data, axis, _resized(data.shape, axis, edges), data.dtype)


def _resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


# The calls that keep the form


def _is_reshaped(message: Message) -> bool:
    """Whether the operands no longer line up with its dimensions."""
    return _resized(message.shape, message.axis, 1) != _resized(message.data.shape, message.axis, 1)


def _lined_up(message: Message, other: Any) -> tuple[int, ...] | None:
    """The shape of an operand in the message's dimensions, if it is one that leaves the message's shape as it is."""
    if not isinstance(other, Tensor) or other.layout != torch.strided or other.device != message.data.device:
        return None
    if other.ndim > len(message.shape) or _promoted(message, other) not in FLOATS:
        return None
    shape = (*[1] * (len(message.shape) - other.ndim), *other.shape)
    return shape if all(size == full or size == 1 for size, full in zip(shape, message.shape, strict=True)) else None


def _promoted(message: Message, other: Tensor) -> torch.dtype:
    keeps_dtype = other.ndim == 0 and not other.is_complex()
    return message.dtype if keeps_dtype else torch.promote_types(message.dtype, other.dtype)


def _can_regroup(message: Message, other: Any) -> bool:
    """Several factors, or addends, are combined in another order. That must not overflow, or round more."""
    if message.dtype == torch.float16:
        return False
    tensors = [each for each in (*message.operands(), other) if isinstance(each, Tensor)]
    return all(each.dtype == message.dtype for each in tensors if each.ndim != 0 and each.is_floating_point())


def _times(message: Message, other: Any) -> Message | None:
    if message.addends or message.activation or _is_reshaped(message):
        return None
    if (message.scales or message.weights) and not _can_regroup(message, other):
        return None
    if isinstance(other, (int, float)):
        return message._replace(scales=(*message.scales, other))
    shape = _lined_up(message, other)
    if shape is None:
        return None
    message = message._replace(dtype=_promoted(message, other))
    if shape[message.axis] == 1:
        return message._replace(scales=(*message.scales, other))
    is_broadcast = False  # The op broadcasts weights along their last dimensions only.
    for size, full in zip(_resized(shape, message.axis, 1), _resized(message.shape, message.axis, 1), strict=True):
        if is_broadcast and size != 1:
            return None
        is_broadcast = is_broadcast or size != full
    return message._replace(weights=(*message.weights, other))


def _over(message: Message, other: Any) -> Message | None:
    """A 16-bit reciprocal would round too much, and one as large as the messages would cost what fusing spares."""
    if isinstance(other, (int, float)):
        return _times(message, 1 / other) if other != 0 else None
    product = _times(message, other)
    if product is None or product.dtype.itemsize == 2 or (other.ndim and other.size(-1) != 1):
        return None
    return _times(message, other.to(product.dtype).reciprocal())


def _plus(message: Message, other: Any) -> Message | None:
    if message.activation or _is_reshaped(message) or _lined_up(message, other) is None:
        return None
    if message.addends and not _can_regroup(message, other):
        return None
    return message._replace(addends=(*message.addends, other), dtype=_promoted(message, other))


def _reshaped(message: Message, shape: Sequence[int]) -> Message | None:
    if message.axis != 0 or len(shape) == 0 or shape[0] != message.shape[0]:
        return None
    is_bare = len(message.operands()) == 1
    data = message.data.reshape(message.data.size(0), *shape[1:]) if is_bare else message.data
    return message._replace(data=data, shape=tuple(shape))


_PRODUCTS = (torch.mul, torch.multiply, Tensor.mul, Tensor.multiply, Tensor.mul_, Tensor.__mul__, Tensor.__rmul__)
_QUOTIENTS = (torch.div, torch.divide, Tensor.div, Tensor.divide, Tensor.div_, Tensor.__truediv__)
_SUMS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__)
_NEGATIONS = (torch.neg, Tensor.neg, Tensor.__neg__)
_RELUS = (torch.relu, torch.relu_, Tensor.relu, Tensor.relu_, functional.relu)
READ_NO_VALUES = (
    *(Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_empty),
    *(torch.zeros_like, torch.ones_like, torch.empty_like),
)
VIEWS = (
    *(Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.unflatten, Tensor.squeeze, Tensor.unsqueeze),
    *(torch.reshape, torch.flatten, torch.unflatten, torch.squeeze, torch.unsqueeze),
)


def after(
    message: Message, position: int, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Message | None:
    """The form of a call's result, if it has one. `args[position]` stands for the message."""
    if function in _RELUS:
        return message._replace(activation="relu")
    if function in VIEWS and position == 0:
        view = function(torch.empty(message.shape, dtype=message.dtype, device="meta"), *args[1:], **kwargs)
        return _reshaped(message, view.shape) if view.dtype == message.dtype else None
    if kwargs:
        return None
    if function in _NEGATIONS:
        return _times(message, -1)
    if len(args) != 2:
        return None
    if function in _PRODUCTS:
        return _times(message, args[1 - position])
    if function in _SUMS:
        return _plus(message, args[1 - position])
    return _over(message, args[1]) if function in _QUOTIENTS and position == 0 else None


def may_overflow(message: Message, function: Callable[..., Any]) -> bool:
    """Whether the call that gave this form regroups factors so large that a partial product may leave the range.

    Below the root of the largest float, no order overflows, nor does a reciprocal's gradient. It reads the factors.
    """
    factors = (*message.scales, *message.weights)
    is_regrouped = function in _QUOTIENTS or (function in _PRODUCTS and len(factors) > 1)
    if not is_regrouped:
        return False
    limit = math.sqrt(torch.finfo(wide(message.dtype)).max)
    return math.prod(max(_magnitude(each), 1) for each in (message.data, *factors)) > limit


def _magnitude(factor: Any) -> float:
    """A NaN may hide anything."""
    if not isinstance(factor, Tensor):
        return abs(factor)
    if factor.numel() == 0:
        return 0
    least, greatest = map(float, factor.detach().aminmax())
    return math.inf if math.isnan(least) else max(-least, greatest)


# Its values


def evaluate(message: Message, sources: Tensor) -> Tensor:
    """The messages themselves, in plain torch."""
    rows = message.data.index_select(message.axis, sources).to(message.dtype)
    rows = functools.reduce(operator.mul, (*message.scales, *message.weights), rows)
    rows = functools.reduce(operator.add, message.addends, rows)
    return (rows.relu() if message.activation else rows).reshape(message.shape)


def can_square(message: Message) -> bool:
    return len(message.addends) == 0 and message.activation is None


def reduce(message: Message, edges: Edges, reduction: str, squares: bool = False, is_private: bool = False) -> Tensor:
    """One `gather_reduce` of the messages, or of their squares. `is_private` is as for `gathered`."""
    data = _edges_first(message, message.data)
    weights = None
    addend = None
    if message.weights:
        weights = functools.reduce(operator.mul, [_edges_first(message, each) for each in message.weights])
    if message.addends:
        addend = functools.reduce(operator.add, [_edges_first(message, each) for each in message.addends])
        addend = addend.expand(message.shape[message.axis], *data.shape[1:])
    if any(_is_trained(scale) for scale in message.scales):  # Its gradient must not see a NaN that no edge reads.
        data = data.masked_fill(edges.by_source.offsets.diff().view(-1, *[1] * (data.ndim - 1)) == 0, 0)
    for scale in message.scales:
        data = data * (_edges_first(message, scale) if isinstance(scale, Tensor) else scale)
    if squares:
        data = data.clone().square()
        weights = None if weights is None else weights.clone().square()
    is_private = is_private or squares or bool(message.scales)
    result = gathered(data, edges, reduction, weights, is_private, addend, message.activation)
    if message.axis != 0:
        return result.movedim(0, message.axis).contiguous()
    return result.reshape(result.size(0), *message.shape[1:]) if _is_reshaped(message) else result


def gathered(
    data: Tensor,
    edges: Edges,
    reduction: str,
    weights: Tensor | None,
    is_private: bool,
    addend: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """A `gather_reduce` that saves nothing which the caller may edit before the backward of PyG's own layer.

    Args:
        is_private: Whether nobody can edit the data before the backward. Otherwise the op saves a copy, because PyG
            saves only the gathered rows, which allows `x += layer(x, edge_index)`.
    """
    if _is_trained(data) or _is_trained(weights) or _is_trained(addend):
        if not is_private and (_is_trained(weights) or reduction in ("max", "min") or activation is not None):
            data = data.clone()
        if weights is not None and not data.requires_grad:  # PyG would not save them.
            weights = weights.clone()
    return gather_reduce(data, edges, reduction, weights=weights, addend=addend, activation=activation)


def _is_trained(operand: Any) -> bool:
    return isinstance(operand, Tensor) and operand.requires_grad and torch.is_grad_enabled()


def _edges_first(message: Message, operand: Tensor) -> Tensor:
    if operand.ndim == 0 or not operand.is_floating_point():  # The op promotes the others as torch does.
        operand = operand.to(message.dtype)
    if operand.ndim < message.data.ndim:
        operand = operand.view(*[1] * (message.data.ndim - operand.ndim), *operand.shape)
    return operand.movedim(message.axis, 0) if message.axis else operand
