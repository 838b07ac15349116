"""What stands for `switch` in a compiled graph.

Dynamo turns each branch into a graph whose inputs are the operands and whatever else the branch reads. `run_branch`
hands those graphs to torch's own control flow, in the only form that it gets right: inputs that share no memory,
results that are fresh contiguous tensors, and no autograd, since `backward.py` supplies the backward.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from .._torch_private import assertions, control_flow, dispatcher, symbolic
from .._torch_private.tensors import is_traced
from . import backward, checks, effects, sharding, vmap


def run_branch(index: Tensor, graphs: Sequence[GraphModule], inputs: Sequence[Sequence[Any]]) -> list[Any]:
    """The leaves of `graphs[index](*inputs[index])`, with `None` for a constant that all branches return."""
    columns = list(zip(*(graph.graph.find_nodes(op="output")[0].args[0] for graph in graphs), strict=True))
    varying = [position for position, column in enumerate(columns) if not _is_one_constant(column)]
    if dispatcher.in_transform():
        results = vmap.run_all_and_select(index, graphs, inputs)
        results = [results[position] for position in varying]
    elif is_traced(index):
        results = _trace(checks.clamped(sharding.gathered(index), len(graphs)), graphs, inputs, varying)
    else:  # The compiler's back end runs the graph as it is.
        number = int(checks.clamped(index, len(graphs)))
        results = graphs[number](*inputs[number])
        results = [results[position] for position in varying]
        results = [_fresh(leaf) if isinstance(leaf, Tensor) else leaf for leaf in results]
    by_position = dict(zip(varying, results, strict=True))
    return [by_position.get(position) for position in range(len(columns))]


def _is_one_constant(column: Sequence[Any]) -> bool:
    return not isinstance(column[0], Node) and all(
        type(leaf) is type(column[0]) and leaf == column[0] for leaf in column
    )


def _fresh(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return control_flow.fresh(leaf)
    dtype = torch.bool if isinstance(leaf, bool | torch.SymBool) else torch.int64
    return torch.full((), 0 if leaf is None else leaf, dtype=dtype, device="cpu")


class _Branch:
    """A branch as a function from the plain inputs of all branches to fresh plain tensors.

    Attributes:
        reads: The positions of the inputs that it reads.
        results: What the branch itself returned when it last ran.
        placements: For each result, where to put it if it is a DTensor; `None` leaves it as it is.
        writes: The positions of the inputs that any branch mutates. It mutates copies, which follow its results.
        asserts_on: The symbols of the sizes, read from data outside, that it makes assertions about.
    """

    def __init__(self, graph: GraphModule, given: Sequence[Any], positions: dict[int, int], varying: list[int]) -> None:
        self._graph = graph
        self._given = given
        self._positions = positions
        self._varying = varying
        self.reads = {positions[id(value)] for value in given if id(value) in positions}
        self.results: list[Any] = []
        self.placements: list[Any] = [None] * len(varying)
        self.writes: list[int] = []
        self.asserts_on: set[Any] = set()

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        leaves = assertions.with_own_sizes(self._run, self.asserts_on, inputs)
        self.results = leaves[: len(self._varying)]
        written = leaves[len(self._varying) :]
        results = [sharding.local(*pair) for pair in zip(self.results, self.placements, strict=True)]
        return tuple(map(_fresh, results + written))

    def trace(self, inputs: Sequence[Any], shape_env: Any) -> GraphModule:
        with assertions.withheld(shape_env) as symbols:
            graph = control_flow.trace(self, inputs)
        if symbols <= self.asserts_on:
            return graph
        self.asserts_on |= symbols
        return self.trace(inputs, shape_env)

    def _run(self, *given: Any) -> list[Any]:
        inputs = [value.clone() if position in self.writes else value for position, value in enumerate(given)]
        results = self._graph(*(self._input(value, inputs) for value in self._given))
        return [results[position] for position in self._varying] + [inputs[position] for position in self.writes]

    def _input(self, value: Any, inputs: Sequence[Any]) -> Any:
        if id(value) in self._positions:
            return sharding.from_local_like(inputs[self._positions[id(value)]], value)
        return symbolic.specialize(value)


def _trace(
    index: Tensor, graphs: Sequence[GraphModule], given: Sequence[Sequence[Any]], varying: list[int]
) -> list[Any]:
    distinct = {id(value): value for values in given for value in values if isinstance(value, Tensor | torch.SymInt)}
    positions = {key: position for position, key in enumerate(distinct)}
    plain = [sharding.local(value) for value in distinct.values()]
    inputs = control_flow.without_aliases(plain)
    shape_env = assertions.shape_env_of(index)
    branches = [_Branch(graph, values, positions, varying) for graph, values in zip(graphs, given, strict=True)]
    traced = [branch.trace(inputs, shape_env) for branch in branches]
    writes = sorted({position for each in enumerate(traced) for position in effects.mutated_inputs(*each, plain)})
    columns = list(zip(*(branch.results for branch in branches), strict=True))
    differentiable = [any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in column) for column in columns]
    if torch.compiler.is_exporting():  # An exported program has no backward of its own.
        differentiable = [False] * len(columns)
    same_sizes = [checks.branches_agree(*each) for each in zip(varying, columns, differentiable, strict=True)]
    if not varying and not writes:
        return []

    placements = [sharding.common_placements(column) for column in columns]
    if any(placements) or writes:
        for branch in branches:
            branch.placements = placements
            branch.writes = writes
        traced = [branch.trace(inputs, shape_env) for branch in branches]
    run: Callable[..., Sequence[Tensor]] = functools.partial(
        control_flow.run_one_of, traced, same_sizes=all(same_sizes)
    )
    if any(differentiable) and torch.is_grad_enabled():
        reads = [branch.reads for branch in branches]
        run = functools.partial(backward.differentiable, run, branches, reads, differentiable)
    results = run(index, inputs)
    for position, mutated in zip(writes, results[len(columns) :], strict=True):
        target = list(distinct.values())[position]
        target.copy_(sharding.from_local_like(mutated, target))  # type: ignore[union-attr]
    return [_restore(*each) for each in zip(results[: len(columns)], columns, placements, strict=True)]


def _restore(result: Tensor, column: Sequence[Any], placements: Any) -> Any:
    """Turns a result back into what the branches returned: a tensor, a DTensor or an int."""
    if isinstance(column[0], Tensor):
        return sharding.from_local_like(result, column[0], placements)
    number = result.item()
    if all(type(leaf) is int for leaf in column):
        symbolic.assume_between(number, min(column), max(column))
    return number
