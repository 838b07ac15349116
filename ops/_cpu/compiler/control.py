"""Branches, the blocks where they merge, and functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .builder import Block, Function, builder
from .trees import each, held, values_in, with_values
from .types import BOOL, BYTES, Type, common
from .values import Value, call, convert, emit, type_of


def truth(value: Any) -> Any:
    """A bool, or a `Value` of one."""
    return convert(value, BOOL) if type(value) is Value else bool(value)


def branch(condition: Value, *, likely: bool = False) -> tuple[Block, Block]:
    """Ends the block. Gives those for a true and for a false `condition`."""
    taken = builder.new_block()
    other = builder.new_block()
    weights = ', !prof !{!"branch_weights", i32 99, i32 1}' if likely else ""
    builder.block.end = f"br {condition}, label %{taken.label}, label %{other.label}{weights}"
    return taken, other


def unified(left: Any, right: Any) -> Any:
    """For two leaves of `types_of`, the type that holds both, or the constant that both are."""
    if left == right:
        return left
    if isinstance(left, Type) and isinstance(right, Type) and not left.lanes and not right.lanes:
        return common(left, right)
    raise TypeError(f"cannot choose between {left!r} and {right!r} when the kernel runs")


def phi(blocks: Sequence[Block], values: Sequence[Any], result: Type) -> str:
    """The instruction that takes one of `values` from each of `blocks`, where it is converted."""
    here = builder.block
    pairs = []
    for block, value in zip(blocks, values, strict=True):
        builder.block = block
        pairs.append(f"[{convert(value, result).name}, %{block.label}]")
    builder.block = here
    return f"phi {result.text} {', '.join(pairs)}"


def join(blocks: Sequence[Block]) -> None:
    """Goes on where `blocks` meet."""
    if len(blocks) == 1:
        builder.block = blocks[0]
        return
    builder.block = builder.new_block()
    for block in blocks:
        block.go_to(builder.block)


def merged(blocks: Sequence[Block], trees: Sequence[Any]) -> Any:
    """Right after `join(blocks)`: the one of `trees` that belongs to the block which the kernel came from."""

    def merge(*values: Any) -> Any:
        first = values[0]
        if all(value is first or (type(value) is type(first) is int and value == first) for value in values):
            return first
        result = functools.reduce(unified, [type_of(value) or value for value in values])
        return emit(result, phi(blocks, values, result)) if isinstance(result, Type) else first

    return trees[0] if all(tree is trees[0] for tree in trees) else each(merge, *trees)


def choose(
    condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None, *, likely: bool = False
) -> Any:
    """`then() if condition else otherwise()`. Only the side that a constant condition takes is traced."""
    condition = truth(condition)
    if type(condition) is bool:
        return then() if condition else otherwise()
    ends = []
    results = []
    for block, side in zip(branch(condition, likely=likely), (then, otherwise), strict=True):
        builder.block = block
        results.append(side())
        ends.append(builder.block)
    join(ends)
    return merged(ends, results)


def abort_if(condition: Value, before_leaving: Callable[[], Any] = lambda: None) -> None:
    """Returns from the function that is being defined, with zeros for its result."""
    failed, passed = branch(condition)
    builder.block = failed
    before_leaving()
    builder.function.aborts.append(builder.block)
    builder.block = passed


class Definition:
    """Traces `body(*values)` as a function of its own, with one parameter for each of `types`."""

    def __init__(self, name: str, types: Sequence[Type], body: Callable[..., Any], *, is_entry: bool = False) -> None:
        self.name = name if is_entry else builder.new_name(f"{name}.")
        outer = builder.function, builder.block
        function = Function()
        builder.function = function
        builder.block = builder.new_block()
        parameters = [Value(value_type, builder.new_name()) for value_type in types]
        self._result = held(body(*parameters))
        self._returned = self._end(function)
        function.blocks[0].lines[:0] = function.stack
        # An entry is a chain of calls into Python, which would gain nothing from the time spent on optimising it.
        linkage, attributes = ("", "noinline optnone") if is_entry else ("internal", "")
        signature = f"{self._returned} @{self.name}({', '.join(map(str, parameters))})"
        lines = [line for block in function.blocks for line in (f"{block.label}:", *block.lines, block.end)]
        builder.definitions.append("\n".join([f"define {linkage} {signature} nounwind {attributes} {{", *lines, "}"]))
        builder.function, builder.block = outer

    def _end(self, function: Function) -> str:
        """Returns the result's values: none, one, or several in a struct. Gives LLVM's type for that."""
        parts = values_in(self._result)
        if len(parts) == 1:
            returned = parts[0].type.text
            packed = parts[0].name
        else:
            returned = f"{{{', '.join(part.type.text for part in parts)}}}" if parts else "void"
            packed = "poison" if parts else ""
            for position, part in enumerate(parts):
                packed = builder.assign(f"insertvalue {returned} {packed}, {part}, {position}")
        builder.block.end = f"ret {returned} {packed}"
        for block in function.aborts:
            builder.block = block
            for slot in function.scratch:
                call("free", None, emit(BYTES, f"load ptr, {slot}"))
            block.end = f"ret {returned} {'zeroinitializer' if parts else ''}"
        return returned

    def __call__(self, *values: Value) -> Any:
        instruction = f"call {self._returned} @{self.name}({', '.join(map(str, values))})"
        parts = values_in(self._result)
        if not parts:
            builder.add(instruction)
        elif len(parts) == 1:
            parts = [emit(parts[0].type, instruction)]
        else:
            packed = f"{self._returned} {builder.assign(instruction)}"
            parts = [emit(part.type, f"extractvalue {packed}, {position}") for position, part in enumerate(parts)]
        return with_values(self._result, parts)
