"""Emits control flow. The public `torch.cond` would start Dynamo again, so the operators are called directly."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from . import inductor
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


def written_inputs(node: Any) -> set[int]:
    """The positions of the inputs of its graph that a call of an ATen op edits. Dynamo misses edits through `.data`."""

    def storages(nodes: Any) -> set[int]:
        values = [each.meta.get("val") for each in pytree.tree_leaves(nodes) if isinstance(each, torch.fx.Node)]
        return {value.untyped_storage()._cdata for value in values if isinstance(value, Tensor)}

    arguments = arguments_by_name(node)
    parameters = node.target._schema.arguments
    written = [arguments[each.name] for each in parameters if each.alias_info and each.alias_info.is_write]
    if arguments.get("training") or arguments.get("use_input_stats"):  # Batch norm's schemas do not declare it.
        written += [arguments.get("running_mean"), arguments.get("running_var")]
    mutated = storages(written)
    if not mutated:
        return set()
    inputs = node.graph.find_nodes(op="placeholder")
    return {position for position, each in enumerate(inputs) if storages(each) & mutated}


def writes_only_values(node: Any) -> bool:
    """Whether an op that writes says so in its schema, and leaves sizes and strides as they are."""
    return bool(node.target._schema.is_mutable) and torch.Tag.inplace_view not in node.target.tags


def share_memory(value: Any, other: Any) -> bool:
    return isinstance(other, Tensor) and value.untyped_storage()._cdata == other.untyped_storage()._cdata


def fresh(tensor: Tensor) -> Tensor:
    """A contiguous copy. Inductor would remove a `clone`, and then reject the alias; this one it fuses."""
    tensor = tensor.clone(memory_format=torch.contiguous_format)  # Also sets the strides of dimensions of size 1.
    return torch.where(tensor.new_ones((), dtype=torch.bool), tensor, tensor.detach())


def without_aliases(inputs: Sequence[Any]) -> list[Any]:
    """Copies each tensor that shares memory with an earlier one, as the operators refuse such inputs."""
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

    seen = set()
    distinct = []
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
        lower = functools.partial(tree, first, middle)
        upper = functools.partial(tree, middle + 1, last)
        return cond_op(index <= middle, lower, upper, (index, *inputs))

    exporting = torch.compiler.is_exporting()
    if exporting:
        graphs = [_without_sym_sum(GraphModule(graph, copy.deepcopy(graph.graph))) for graph in graphs]
        inputs = [*inputs, *_take_literals(graphs)]
    with contextlib.ExitStack() as stack:
        if not exporting:  # The casts of autocast are in the graphs already. Export records autocast itself.
            stack.enter_context(torch._C._DisableAutocast())
        while isinstance(_get_current_dispatch_mode(), _CachingTorchDispatchMode | _CachedTorchDispatchMode):
            stack.enter_context(_pop_mode_temporarily())  # The modes of checkpointing have no rule for control flow.
        stack.enter_context(inductor.patched())
        if exporting or not same_sizes or not hasattr(torch._higher_order_ops, "switch"):
            return tree(0, len(graphs) - 1, index, *inputs)
        return torch.ops.higher_order.switch(index, list(graphs), tuple(inputs))


def _without_sym_sum(module: GraphModule) -> GraphModule:
    """Assertions on sizes use `sym_sum`, which `torch.export.save` fails on."""
    for node in module.graph.find_nodes(op="call_function", target=torch.sym_sum):
        node.target = sum
    return module


def _take_literals(graphs: Sequence[GraphModule]) -> list[Tensor]:
    """Makes each tensor literal a further input of all graphs. `run_decompositions()` fails on one inside a branch."""
    literals = [
        (node, value)
        for graph in graphs
        for node in graph.graph.find_nodes(op="get_attr")
        if isinstance(value := getattr(graph, node.target), Tensor)
    ]
    for module in graphs:
        graph = module.graph
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            placeholders = [graph.placeholder(f"literal_{number}") for number in range(len(literals))]
        for (node, _), placeholder in zip(literals, placeholders, strict=True):
            if node.graph is graph:
                for user in node.users:
                    if user.target is torch.ops.aten.lift_fresh_copy.default:
                        user.target = torch.ops.aten.clone.default
                node.replace_all_uses_with(placeholder)
                graph.erase_node(node)
        module.recompile()
    return [torch.ops.aten.lift_fresh_copy.default(value) for _, value in literals]
