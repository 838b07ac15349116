"""Two faults in how Inductor compiles any control flow, patched for that of `switch` alone.

Both fixes only take a liberty away from Inductor.
"""

import contextlib
import functools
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
