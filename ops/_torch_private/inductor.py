"""Faults of Inductor, patched for our ops alone: two in any control flow, and one in writes to float8_e8m0fnu.

The first two fixes only take a liberty away from Inductor.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx import traceback

# A backward graph may overwrite some of its inputs. Their positions are taken to hold for the graph's branches too,
# which then overwrite whatever they have there, such as a parameter.
OVERWRITES_INPUTS = torch.__version__ < "2.16"

# A branch is compiled for the strides of eager mode, but its inputs come in the layout that Inductor likes best.
CHANGES_STRIDES = True  # Every supported torch does.

_MARK = "fanout_switch"


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Marks the control flow that is traced inside. The mark stays on its nodes through all later traces."""
    _wrap_lowerings()
    with traceback.annotate({_MARK: True}):
        yield


@functools.cache
def _wrap_lowerings() -> None:
    from torch._inductor.lowering import lowerings

    for operator, lower in list(lowerings.items()):
        if isinstance(operator, torch._ops.HigherOrderOperator) and operator.name() in ("cond", "switch"):
            lowerings[operator] = functools.partial(_lower, lower)


def _lower(lower: Callable[..., Any], *args: Any) -> Any:
    from torch._inductor import graph, ir, virtualized

    node: Any = virtualized.V.graph.current_node
    *head, inputs = args
    if _MARK not in node.meta.get("custom", ()):
        return lower(*args)
    if CHANGES_STRIDES:
        inputs = [
            ir.ExternKernel.require_exact_strides(value, source.meta["val"].stride())
            if isinstance(value, ir.TensorBox)
            else value
            for value, source in zip(inputs, node.args[-1], strict=True)
        ]
    with mock.patch.object(graph, "get_donated_idxs", list) if OVERWRITES_INPUTS else contextlib.nullcontext():
        return lower(*head, inputs)


def allow_e8m0_writes() -> None:
    """Call it while an op that writes to such a tensor is traced. Inductor has been imported by then, if it is to run.

    Its patterns skip every node with that dtype, also the one that undoes a write's functionalization, and it raises.
    """
    if matcher := sys.modules.get("torch._inductor.pattern_matcher"):
        _wrap_matcher(matcher)


@functools.cache
def _wrap_matcher(matcher: Any) -> None:
    is_unsupported = matcher.fallback_node_due_to_unsupported_type

    def is_skipped(node: Any, **options: Any) -> bool:
        is_our_write = bool(node.args) and node.args[0] is torch.ops.fanout.quantize_into.default
        return not is_our_write and is_unsupported(node, **options)

    matcher.fallback_node_due_to_unsupported_type = is_skipped
