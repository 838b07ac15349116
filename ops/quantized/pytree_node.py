"""Registers `QTensor` as a pytree node. Its tensors are the leaves, and its other fields, in order, the context."""

import operator
from collections.abc import Iterable
from typing import Any

import torch

from .. import _migrations
from .._torch_private.symbolic import holds_for_all
from .._torch_private.tensors import pytree
from .qtensor import FIELDS, FLAGS, QTensor, leaves_of


def _flatten(q: QTensor) -> tuple[list[Any], tuple[Any, ...]]:
    # In a trace it may depend on sizes. Asking what holds for all of them ties the trace to none.
    read_only = q.read_only is not False and not holds_for_all(torch.sym_not(q.read_only))
    block_shape = tuple(map(operator.index, q.block_shape))
    return leaves_of(q), (q.format, block_shape, operator.index(q.padding), bool(q.is_centred), read_only)


def _flatten_with_keys(q: QTensor) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    leaves, context = _flatten(q)
    return [(pytree.GetAttrKey(name), leaf) for name, leaf in zip(FIELDS, leaves, strict=False)], context


def _unflatten(leaves: Iterable[Any], context: tuple[Any, ...]) -> QTensor:
    data, scale, *zero_point = leaves
    format, block_shape, padding, is_centred, read_only = context
    flags = (is_centred is True, read_only is True)  # A stored program may state neither.
    return QTensor(data, scale, zero_point[0] if zero_point else None, format, block_shape, padding, *flags)


def _dump_context(context: tuple[Any, ...]) -> list[Any]:
    return [field for field in context if not isinstance(field, _migrations.Unstated)]


def _load_context(dumped: list[Any]) -> tuple[Any, ...]:
    format, block_shape, padding, *flags = dumped
    return format, tuple(block_shape), padding, *flags, *[_migrations.Unstated()] * (len(FLAGS) - len(flags))


pytree.register_pytree_node(
    QTensor,
    _flatten,
    _unflatten,
    serialized_type_name="ops.QTensor",
    to_dumpable_context=_dump_context,
    from_dumpable_context=_load_context,
    flatten_with_keys_fn=_flatten_with_keys,
)
