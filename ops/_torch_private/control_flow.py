"""Emits control flow. The public `torch.cond` would start Dynamo again, so the operators are called directly."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from .capture import CannotCompileError
from .tensors import pytree


def trace(function: Callable[..., Any], inputs: Sequence[Any]) -> GraphModule:
    """The ATen graph of `function`, traced beside whatever is being traced now."""
    from torch._higher_order_ops.utils import materialize_as_graph

    graph = materialize_as_graph(function, tuple(inputs))
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def is_aten_call(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def arguments_by_name(node: Any) -> dict[str, Any]:
    """The arguments of a call of an ATen op, defaults included."""
    parameters = node.target._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def writes_input(node: Any) -> bool:
    """Whether a call of an ATen op edits an input of its graph. Dynamo misses `.data` and batch norm's statistics."""

    def storages(nodes: Any) -> set[int]:
        values = [each.meta.get("val") for each in pytree.tree_leaves(nodes) if isinstance(each, torch.fx.Node)]
        return {value.untyped_storage()._cdata for value in values if isinstance(value, Tensor)}

    arguments, parameters = arguments_by_name(node), node.target._schema.arguments
    written = [arguments[each.name] for each in parameters if each.alias_info and each.alias_info.is_write]
    if arguments.get("training") or arguments.get("use_input_stats"):  # These schemas do not declare it.
        written.append(arguments.get("running_mean"))
    return bool(written) and bool(storages(written) & storages(node.graph.find_nodes(op="placeholder")))


def fresh(tensor: Tensor) -> Tensor:
    """A contiguous copy. Inductor would remove a `clone`, and then reject the alias; this one it fuses."""
    tensor = tensor.clone(memory_format=torch.contiguous_format)  # Also sets the strides of dimensions of size 1.
    return torch.where(tensor.new_ones((), dtype=torch.bool), tensor, tensor.detach())


def without_aliases(inputs: Sequence[Any]) -> list[Any]:
    """Copies each tensor that shares memory with an earlier one, as the operators refuse such inputs."""
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

    seen, distinct = set(), []
    for value in inputs:
        if is_traceable_wrapper_subclass(value):
            raise CannotCompileError(f"switch: a compiled branch cannot read a {type(value).__name__} tensor subclass")
        storage = value.untyped_storage()._cdata if isinstance(value, Tensor) else None
        distinct.append(value.clone() if storage is not None and storage in seen else value)
        seen.add(storage)
    return distinct


def run_one_of(
    graphs: Sequence[GraphModule], index: Tensor, inputs: Sequence[Any], *, same_sizes: bool = True
) -> Sequence[Tensor]:
    """`graphs[index](*inputs)`, by torch's `switch` where that works, and else by a tree of `cond`s.

    torch 2.11 has no `switch`, export cannot save it, and it fails on three results of different sizes.
    """
    from torch._higher_order_ops.cond import cond_op
    from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily
    from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

    def tree(first: int, last: int, index: Tensor, *inputs: Any) -> Any:
        if first == last:
            return graphs[first](*inputs)
        middle = (first + last) // 2
        halves = functools.partial(tree, first, middle), functools.partial(tree, middle + 1, last)
        return cond_op(index <= middle, *halves, (index, *inputs))

    _mend_inductor()
    exporting = torch.compiler.is_exporting()
    with contextlib.ExitStack() as stack:
        if not exporting:  # The casts of autocast are in the graphs already. Export records autocast itself.
            stack.enter_context(torch._C._DisableAutocast())
        while isinstance(_get_current_dispatch_mode(), _CachingTorchDispatchMode | _CachedTorchDispatchMode):
            stack.enter_context(_pop_mode_temporarily())  # The modes of checkpointing have no rule for control flow.
        if exporting or not same_sizes or not hasattr(torch._higher_order_ops, "switch"):
            return tree(0, len(graphs) - 1, index, *inputs)
        return torch.ops.higher_order.switch(index, list(graphs), tuple(inputs))


@functools.cache
def _mend_inductor() -> None:
    """Two faults in how Inductor compiles any control flow. Both fixes only take a liberty away from it."""
    from torch._inductor import graph, ir, lowering, virtualized

    # A backward graph may overwrite some of its inputs. Before torch 2.16, their positions are taken to hold for the
    # graph's branches too, which then overwrite whatever they have there, such as a parameter.
    if torch.__version__ < "2.16":
        setattr(graph.SubgraphLowering, "bw_donated_idxs", property(lambda _: None, lambda *_: None))  # noqa: B010

    # A branch is compiled for the strides of eager mode, but its inputs come in the layout that Inductor likes best.
    def with_eager_strides(lower: Callable[..., Any], *args: Any) -> Any:
        nodes: Any = virtualized.V.graph.current_node.args[-1]
        inputs = [
            ir.ExternKernel.require_exact_strides(value, node.meta["val"].stride())
            if isinstance(value, ir.TensorBox)
            else value
            for value, node in zip(args[-1], nodes, strict=True)
        ]
        return lower(*args[:-1], inputs)

    for operator, lower in list(lowering.lowerings.items()):
        if isinstance(operator, torch._ops.HigherOrderOperator) and operator.name() in ("cond", "switch"):
            lowering.lowerings[operator] = functools.partial(with_eager_strides, lower)
