"""The private parts of torch that branching relies on, each with its reason.

Modules that load Dynamo or sympy are imported where they are used, which is only while something is being traced.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import GraphModule

# Pytrees have no public module that Dynamo, export and `torch.func` all share.
from torch.utils import _pytree as pytree

from .._torch_private import in_transform


def name_for_export(named_tuple: type, name: str) -> None:
    """`torch.export.save` refuses a program that returns a named tuple without a registered name."""
    pytree._register_namedtuple(named_tuple, serialized_type_name=name)


def unknown_size() -> int:
    """In a fake implementation, a size that depends on data.

    The public `new_dynamic_size` breaks the graph unless the user sets `fullgraph` or a flag of Dynamo's.
    """
    context = torch.library.get_ctx()
    if context._shape_env is None:
        return context.new_dynamic_size()  # type: ignore[return-value]  # Raises torch's usual error.
    size = context._shape_env.create_unbacked_symint()
    torch._check(size >= 0)
    return size


def split_for_editing(fresh: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
    """Splits a tensor that nothing else refers to into pieces that may be edited in place, as by `ReLU(inplace=True)`.

    Autograd forbids that for the views of `split`. The undocumented variant shares memory without making views, but has
    no rule for `vmap`. A compiler removes the copies.
    """
    if torch.compiler.is_compiling() or in_transform():
        return [piece.clone() for piece in fresh.split_with_sizes(lengths)]
    return fresh.unsafe_split_with_sizes(lengths)


# Symbolic numbers. Their helpers are documented, but live in `torch.fx.experimental`.


def is_known(condition: bool) -> bool:
    """False for a condition on sizes that depend on data."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def is_constant(index: Any) -> bool:
    """Under Dynamo a SymInt passes for an int."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return isinstance(index, int) and has_static_value(index)


def specialize(number: Any) -> Any:
    """Torch's control flow takes no symbolic float or bool, so a branch is compiled for the value."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number) if isinstance(number, torch.SymFloat | torch.SymBool) else number


def assume_between(number: Any, low: int, high: int) -> None:
    torch._check(number >= low)
    torch._check(number <= high)


# What a tensor is. Torch has no public test for either.


def is_batched(tensor: Tensor) -> bool:
    """Whether any enclosing `vmap` maps over it."""
    functorch = torch._C._functorch
    while not functorch.is_batchedtensor(tensor):
        if not functorch.is_functorch_wrapped_tensor(tensor):
            return False
        tensor = functorch.get_unwrapped(tensor)
    return True


def is_traced(index: Any) -> bool:
    """Whether it is symbolic or fake, or a tracer is at work, so that reading its value would fail or be baked in."""
    if not isinstance(index, Tensor):
        return isinstance(index, torch.SymInt | torch.SymBool)
    if type(index) is Tensor and not torch._C._len_torch_dispatch_stack() and not in_transform():
        return False
    from torch._subclasses.fake_tensor import is_fake
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return is_fake(index) or get_proxy_mode() is not None


# Capturing branches. `torch.cond` and torch's `switch` do that too, but then reject results that alias inputs, strides
# that differ and tensor subclasses, and give wrong gradients for random ops. None of that can be mended from outside,
# where the tensors that a branch closes over are unknown. So the branches are captured here, with Dynamo's own tracer.


class CannotCompileError(RuntimeError):
    """Breaks the graph: an error under `fullgraph=True` and in export, and otherwise a call as in eager mode."""


def capture_branches(run: Callable[..., list[Any]], index: Tensor, branches: Sequence[Callable[[], Any]]) -> Any:
    """Under Dynamo, puts `run(index, graphs, inputs)` in the graph. Returns its pytree in a 1-tuple, or else `None`."""
    from torch._dynamo.comptime import comptime

    leaves, spec = None, None
    comptime(_capture_branches)  # Runs while Dynamo traces this line. It reads the arguments, and sets the two locals.
    del run, index, branches  # Dynamo drops a local that no later line mentions.
    return None if leaves is None else (pytree.tree_unflatten(leaves, spec),)


def _capture_branches(context: Any) -> None:
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.exc import Unsupported
    from torch._dynamo.variables import ListVariable
    from torch._dynamo.variables.builder import wrap_fx_proxy
    from torch._dynamo.variables.higher_order_ops import _make_inlined, make_attr, speculate_subgraph
    from torch.fx.experimental.proxy_tensor import _set_make_fx_tracer

    from .checks import unmatched_spec

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    local = tracer.symbolic_locals
    graphs, inputs = [], []
    for number, branch in enumerate(local["branches"].items):
        try:
            (leaves, spec), graph, lifted = speculate_subgraph(
                *(tracer, branch, [], {}, "ops.switch"),
                source_target=torch.ops.higher_order.cond,
                restore_side_effects=False,  # Else the objects that a branch returns lose their attributes.
                should_flatten_outputs=True,
                remove_consts_from_outputs=False,
                supports_input_mutation=False,
                supports_aliasing=True,
            )
        except Unsupported as error:
            context.graph_break(
                f"switch: branch{number} cannot be compiled. A compiled branch must not mutate its inputs or Python "
                f"state, must not break the graph, and must return tensors, ints or None. Dynamo says: {error.msg}"
            )
        tracer.fake_mode.epoch += 1  # Sizes that depend on data are not shared between branches.
        if number == 0:
            first_leaves, first_spec = cast(Any, leaves).items, spec.treespec
        elif _make_inlined(tracer, pytree.TreeSpec.__eq__)(spec.treespec, first_spec).as_python_constant() is not True:
            raise RuntimeError(unmatched_spec("switch", number))
        outside = {inner.node: outer for outer, inner in lifted.items()}
        inputs.append([outside[node] for node in graph.find_nodes(op="placeholder")])
        graphs.append(GraphModule(dict(tracer.output.nn_modules), graph))

    run, index = local["run"].get_function(), local["index"].as_proxy()
    fake_index, fake_inputs = pytree.tree_map(lambda proxy: proxy.node.meta["example_value"], (index, inputs))
    try:
        # A `make_fx` that is running further out has fake tensors of its own.
        with tracer.fake_mode, enable_python_dispatcher(), _set_make_fx_tracer(cast(Any, None)):
            example = run(fake_index, graphs, fake_inputs)
    except CannotCompileError as error:
        context.graph_break(str(error))
    except torch._subclasses.fake_tensor.DataDependentOutputException:
        context.graph_break("switch: ints that differ between branches need fullgraph=True or capture_scalar_outputs")
    attributes = [make_attr(tracer, tracer.output.install_subgraph("switch_branch", graph)) for graph in graphs]
    proxy = tracer.output.create_proxy("call_function", _as_operator(run), (index, attributes, inputs), {})
    results = cast(Any, wrap_fx_proxy(tracer, proxy, example_value=example)).items
    merged = [old if value is None else new for value, old, new in zip(example, first_leaves, results, strict=True)]
    local["leaves"], local["spec"] = ListVariable(merged), first_spec


@functools.cache
def _as_operator(function: Callable[..., Any]) -> Callable[..., Any]:
    """Strict export lets only a higher-order operator take graphs. Tracers see through this one."""

    class Operator(torch._ops.HigherOrderOperator):
        def __call__(self, *args: Any) -> Any:
            return function(*args)

    return Operator("fanout_switch")


def call_under_dynamo(function: Callable[..., Any], *args: Any) -> Any:
    """For tracers that do not use Dynamo, such as non-strict export. `torch.cond` does the same."""
    from torch._higher_order_ops import utils

    if hasattr(utils, "_hop_compile_and_call"):
        return utils._hop_compile_and_call(function, args)
    with utils.setup_compilation_env() as backend:  # torch 2.11
        return torch.compile(function, backend=backend, fullgraph=True)(*args)


# Emitting control flow. The public `torch.cond` would start Dynamo again, so the operators are called directly.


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
