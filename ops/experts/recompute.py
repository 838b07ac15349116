"""An activation between two `switch_linear`s that is computed again in the backward, so only its input is saved.

`torch.utils.checkpoint` cannot do this in eager mode: it would either save the result for the second projection, or
run that projection again too.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._core.dtypes import autocast_dtype
from .._torch_private import dispatcher


def recomputed(function: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
    """`function(source)`, for a pure function that makes a new tensor.

    Autograd saves `source` alone: nothing from inside `function`, and not the result where it is the `x` of a
    `switch_linear`. Under `torch.func`, or if `function` has trainable tensors of its own, this is a plain call.
    """
    if torch.compiler.is_compiling():  # The partitioner then recomputes the result for any op that needs it.
        return function(source) if dispatcher.is_exporting() else checkpoint(function, source, use_reentrant=False)
    if dispatcher.in_transform() or dispatcher.in_forward_mode() or dispatcher.is_jit_tracing():
        return function(source)
    result = function(source.detach())
    return function(source) if result.requires_grad else _Recomputed.apply(source, (function, result))


def producer_of(x: Tensor) -> Any:
    """What `recompute` makes `x` from, or `None` if `x` has to be saved."""
    node = x.grad_fn
    return node if hasattr(node, "recomputes") else None


def recompute(producer: Any) -> Tensor:
    """The result again. One computation serves all its readers, and then the producer's own backward."""
    graph = producer.pending.get("graph") or _run_again(producer)
    producer.pending["graph"] = graph
    return graph[1]


def _run_again(ctx: Any) -> tuple[Tensor, Tensor]:
    """The source stays attached to its graph, so that the backward can be differentiated in its turn."""
    source = ctx.source()  # Compiled autograd holds the saved tensors itself, and has taken them from the node.
    if source is None:
        (source,) = ctx.saved_tensors
    autocast: Any = contextlib.nullcontext()
    if ctx.autocast_dtype != autocast_dtype(source):
        autocast = torch.autocast(source.device.type, ctx.autocast_dtype, enabled=ctx.autocast_dtype is not None)
    with torch.enable_grad(), autocast:
        return source, ctx.recomputes(source)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, call: tuple[Callable[[Tensor], Tensor], Tensor]) -> Tensor:
        ctx.recomputes, result = call
        ctx.autocast_dtype = autocast_dtype(source)
        ctx.pending = {}
        ctx.source = weakref.ref(source)
        ctx.save_for_backward(source)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        source, result = ctx.pending.pop("graph", None) or _run_again(ctx)
        return torch.autograd.grad(result, source, grad, create_graph=torch.is_grad_enabled())[0], None


dispatcher.hide_from_dynamo(_Recomputed.backward)
