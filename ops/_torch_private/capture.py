"""Turns the branches of a `switch` into graphs, with Dynamo's own tracer.

`torch.cond` and torch's `switch` do that too, but then reject results that alias inputs, strides that differ and tensor
subclasses, and give wrong gradients for random ops. None of that can be patched from outside, where the tensors that a
branch closes over are unknown.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import GraphModule

from . import assertions
from .dispatcher import in_transform
from .tensors import pytree, unmatched_spec


class CannotCompileError(RuntimeError):
    """Breaks the graph: an error under `fullgraph=True` and in export, and otherwise a call as in eager mode."""


def may_write() -> bool:
    """Whether a branch may edit its inputs. A backward would run it again, and a transform runs all branches."""
    return not (torch.is_grad_enabled() or in_transform())


def capture_branches(run: Callable[..., list[Any]], index: Tensor, branches: Sequence[Callable[[], Any]]) -> Any:
    """Under Dynamo, puts `run(index, graphs, inputs)` in the graph. Returns its pytree in a 1-tuple, or else `None`."""
    from torch._dynamo.comptime import comptime

    leaves = None
    spec = None
    comptime(_capture_branches)  # Runs while Dynamo traces this line. It reads the arguments, and sets the two locals.
    del run, index, branches  # Dynamo drops a local that no later line mentions.
    return None if leaves is None else (pytree.tree_unflatten(leaves, spec),)


def _capture_branches(context: Any) -> None:
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.exc import TorchRuntimeError, Unsupported
    from torch._dynamo.variables import ListVariable
    from torch._dynamo.variables.builder import wrap_fx_proxy
    from torch._dynamo.variables.higher_order_ops import _make_inlined, make_attr, speculate_subgraph
    from torch.fx.experimental.proxy_tensor import _set_make_fx_tracer

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    local = tracer.symbolic_locals
    graphs = []
    inputs = []
    for number, branch in enumerate(local["branches"].items):
        try:
            with assertions.withheld(tracer.fake_mode.shape_env):  # They come up again when `run` traces the graph.
                (leaves, spec), graph, lifted = speculate_subgraph(
                    *(tracer, branch, [], {}, "ops.switch"),
                    source_target=torch.ops.higher_order.cond,
                    restore_side_effects=False,  # Else the objects that a branch returns lose their attributes.
                    should_flatten_outputs=True,
                    remove_consts_from_outputs=False,
                    supports_input_mutation=may_write(),
                    supports_aliasing=True,
                )
        except Unsupported as error:
            context.graph_break(
                f"switch: branch{number} cannot be compiled. A compiled branch must not mutate its inputs unless "
                "gradients are off, must not change Python state, must not break the graph, and must return tensors, "
                f"ints or None. Dynamo says: {error.msg}"
            )
        except (TorchRuntimeError, IndexError) as error:
            context.graph_break(
                f"switch: branch{number} cannot be compiled. PyTorch traces all branches, taken or not, so each must "
                f"accept the sizes of this call. This one says: {error}"
            )
        tracer.fake_mode.epoch += 1  # Sizes that depend on data are not shared between branches.
        if number == 0:
            first_leaves = cast(Any, leaves).items
            first_spec = spec.treespec
        elif _make_inlined(tracer, pytree.TreeSpec.__eq__)(spec.treespec, first_spec).as_python_constant() is not True:
            raise RuntimeError(unmatched_spec("switch", number))
        outside = {inner.node: outer for outer, inner in lifted.items()}
        inputs.append([outside[node] for node in graph.find_nodes(op="placeholder")])
        graphs.append(GraphModule(dict(tracer.output.nn_modules), graph))

    run = local["run"].get_function()
    index = local["index"].as_proxy()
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
    local["leaves"] = ListVariable(merged)
    local["spec"] = first_spec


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
        # Only with this may a branch close over an int that was read from data.
        with getattr(torch.compiler, "_non_strict_tracing_context", contextlib.nullcontext)():
            return utils._hop_compile_and_call(function, args)
    with utils.setup_compilation_env() as backend:  # torch 2.11
        return torch.compile(function, backend=backend, fullgraph=True)(*args)
