"""The side effects of a compiled branch. Its backward runs it again, so most are refused."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._torch_private import capture, control_flow


def mutated_inputs(number: int, branch: GraphModule, inputs: Sequence[Any]) -> set[int]:
    """The positions of the inputs whose values the branch mutates. Any other effect is refused."""
    positions = set()
    graphs = [module.graph for module in branch.modules() if isinstance(module, GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes if control_flow.is_aten_call(node)):
        if _is_random(node):
            raise capture.CannotCompileError(
                f"switch: branch{number} draws random numbers ({node.target}), which a compiled branch cannot do. "
                "Draw them outside and pass them as an operand, or use switch_rows."
            )
        written = control_flow.written_inputs(node)
        if written and not (
            capture.may_write() and node.graph is branch.graph and control_flow.writes_only_values(node)
        ):
            raise capture.CannotCompileError(
                f"switch: branch{number} cannot be compiled. A compiled branch must not mutate its inputs, as "
                f"{node.target} does, except to write values with gradients off."
            )
        positions |= written
    if any(sum(control_flow.share_memory(inputs[position], other) for other in inputs) > 1 for position in positions):
        raise capture.CannotCompileError(
            f"switch: branch{number} cannot be compiled. It writes into a tensor that shares memory with another one "
            "that the branches read; pass their base, and take the views inside."
        )
    return positions


def _is_random(node: Node) -> bool:
    """Attention, recurrent layers and dropout itself are tagged as random also while dropout is off."""
    arguments = control_flow.arguments_by_name(node)
    is_off = any(arguments.get(name) == 0 for name in ("dropout_p", "dropout", "train", "training"))
    return torch.Tag.nondeterministic_seeded in node.target.tags and not is_off  # type: ignore[union-attr]
