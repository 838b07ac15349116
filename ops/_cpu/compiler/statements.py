"""Walks a function's statements once, and leaves their control flow as basic blocks."""

import ast
import contextlib
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from . import access, control, source, trees
from .builder import Block, builder
from .expressions import OPERATORS, Expressions, as_tuple, is_pointer
from .types import I64, Type
from .values import Value, common_type, convert, emit, select

MOST_UNROLLED = 8


class _Path(NamedTuple):
    """Where one path through the function has got to, with its variables."""

    block: Block
    names: dict[str, Any]


class _Jumps(NamedTuple):
    """The paths that have left one step of a loop early."""

    breaks: list[_Path]
    continues: list[_Path]


def trace(function: FunctionType, args: Sequence[Any]) -> Any:
    """Adds a call of `function` to the current block, inlined. Gives its result."""
    builder.modules.add(function.__module__)
    body = source.body_of(function.__code__)
    return _Call(function, args).result(body)


class _Call(Expressions):
    def __init__(self, function: FunctionType, args: Sequence[Any]) -> None:
        super().__init__(function, args)
        self.is_reachable = True
        self.returns: list[tuple[Block, Any]] = []
        self.loops: list[_Jumps] = []

    def result(self, body: Sequence[ast.stmt]) -> Any:
        self.run(body)
        if self.is_reachable:
            self.returns.append((builder.block, None))
        if not self.returns:
            raise source.CompileError(self.code, self.code.co_firstlineno, "this function never returns")
        blocks, values = zip(*self.returns, strict=True)
        control.join(blocks)
        try:
            return control.merged(blocks, values)
        except TypeError as error:
            raise source.CompileError(self.code, self.code.co_firstlineno, f"its results differ: {error}") from error

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if self.is_reachable:
                self.visit(statement)

    # Paths

    def leave(self) -> list[_Path]:
        """Ends the current path, and gives it, if there is one."""
        paths = [_Path(builder.block, self.names)] if self.is_reachable else []
        self.is_reachable = False
        return paths

    def enter(self, block: Block, names: dict[str, Any]) -> None:
        builder.block = block
        self.names = dict(names)
        self.is_reachable = True

    def meet(self, paths: Sequence[_Path]) -> None:
        """Goes on where `paths` meet. A variable that they cannot agree on is forgotten, so its use is an error."""
        if not paths:
            return
        blocks = [path.block for path in paths]
        control.join(blocks)
        names = {}
        for name, first in paths[0].names.items():
            values = [path.names[name] for path in paths if name in path.names]
            if len(values) < len(paths):
                continue
            if all(value is first for value in values):
                names[name] = first
            else:
                with contextlib.suppress(TypeError):
                    names[name] = control.merged(blocks, values)
        self.enter(builder.block, names)

    # Simple statements

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = value
        elif isinstance(target, ast.Tuple):
            if len(as_tuple(value)) != len(target.elts):
                raise ValueError(f"expected {len(target.elts)} values to unpack, got {len(value)}")
            for part, item in zip(target.elts, value, strict=True):
                self.assign(part, item)
        else:
            access.write(self.address(target), value)

    def address(self, target: ast.expr) -> Value:
        if not isinstance(target, ast.Subscript) or not is_pointer(owner := self.visit(target.value)):
            raise TypeError(f"cannot assign to {ast.unparse(target)}")
        return owner + self.visit(target.slice)

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self.assign(target, value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        operate = OPERATORS[type(node.op)]
        if isinstance(node.target, ast.Name):
            self.assign(node.target, operate(self.visit(node.target), self.visit(node.value)))
        else:
            address = self.address(node.target)
            access.write(address, operate(access.read(address), self.visit(node.value)))

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Return(self, node: ast.Return) -> None:
        value = node.value and self.visit(node.value)
        self.returns.append((builder.block, value))
        self.leave()

    def visit_Break(self, node: ast.Break) -> None:
        self.loops[-1].breaks.extend(self.leave())

    def visit_Continue(self, node: ast.Continue) -> None:
        self.loops[-1].continues.extend(self.leave())

    # Branches and loops

    def visit_If(self, node: ast.If) -> None:
        condition = self.condition(node.test)
        if type(condition) is bool:
            self.run(node.body if condition else node.orelse)
            return
        before = self.names
        ends = []
        for block, body in zip(control.branch(condition), (node.body, node.orelse), strict=True):
            self.enter(block, before)
            self.run(body)
            ends += self.leave()
        self.meet(ends)

    def step(self, body: Sequence[ast.stmt]) -> list[_Path]:
        """One step of a loop. Gives the paths that break out of it."""
        jumps = _Jumps([], [])
        self.loops.append(jumps)
        self.run(body)
        self.loops.pop()
        if jumps.continues:
            self.meet(jumps.continues + self.leave())
        return jumps.breaks

    def visit_While(self, node: ast.While) -> None:
        self.loop(source.assigned_in(node), lambda: self.condition(node.test), lambda: self.step(node.body))

    def visit_For(self, node: ast.For) -> None:
        """A loop over a tuple is unrolled. So is a short constant `range`, unless its body has a loop."""
        if not (isinstance(node.iter, ast.Call) and self.visit(node.iter.func) is range):
            self.unroll(node, as_tuple(self.visit(node.iter)))
            return
        bounds = self.visit_all(node.iter.args)
        if not 1 <= len(bounds) <= 3 or any(common_type(bound, 0) is not I64 for bound in bounds):
            raise TypeError("range takes one to three integers")
        start, stop, stride = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if type(stride) is not Value and not stride:
            raise ValueError("the step of a range must not be 0")
        has_loop = any(isinstance(statement, ast.For | ast.While) for statement in node.body)
        if not has_loop and not trees.values_in(bounds) and len(range(*bounds)) <= MOST_UNROLLED:
            self.unroll(node, range(*bounds))
        else:
            self.count(node, start, stop, stride)

    def unroll(self, node: ast.For, items: Sequence[Any]) -> None:
        breaks = []
        for item in items:
            if self.is_reachable:
                self.assign(node.target, item)
                breaks += self.step(node.body)
        if breaks:
            self.meet(breaks + self.leave())

    def count(self, node: ast.For, start: Any, stop: Any, stride: Any) -> None:
        counter = builder.new_name()  # Apart from the loop's variable, which the body may change.
        if type(stride) is Value:  # Inverting the bits of two numbers reverses their order, which spares a second test.
            inversion = stride >> 63
            limit = select(stride == 0, -(2**63), inversion ^ stop, I64)

        def test() -> Any:
            index = self.names[counter]
            if type(stride) is Value:
                return index ^ inversion < limit
            return index < stop if stride > 0 else index > stop

        def step() -> list[_Path]:
            index = self.names[counter]
            self.assign(node.target, index)
            breaks = self.step(node.body)
            if self.is_reachable:
                self.names[counter] = emit(I64, f"add nsw {index}, {convert(stride, I64).name}")
            return breaks

        self.names[counter] = convert(start, I64)
        self.loop((*source.assigned_in(node), counter), test, step)
        self.names.pop(counter, None)

    def loop(self, assigned: Sequence[str], test: Callable[[], Any], step: Callable[[], list[_Path]]) -> None:
        """The variables that a step assigns are carried round. If it widens the type of one, it is traced again."""
        (entry,) = self.leave()
        steady = {name: value for name, value in entry.names.items() if name not in assigned}
        value_types = {name: trees.types_of(entry.names[name]) for name in assigned if name in entry.names}
        function = builder.function
        records: tuple[list[Any], ...] = (function.blocks, function.stack, function.aborts, self.returns)
        lengths = list(map(len, records))
        while True:
            header = builder.new_block()
            carried = {name: trees.each(_placeholder, value_types[name]) for name in value_types}
            self.enter(header, steady | carried)
            exits = self.test_and_step(test, step)
            repeats = self.leave()
            widened = _widened(value_types, repeats[0].names) if repeats else value_types
            if widened == value_types:
                break
            value_types = widened
            for record, length in zip(records, lengths, strict=True):
                del record[length:]
        _close(header, carried, [entry, *repeats])
        self.meet(exits)

    def test_and_step(self, test: Callable[[], Any], step: Callable[[], list[_Path]]) -> list[_Path]:
        """Gives the paths that leave the loop."""
        condition = test()
        if type(condition) is bool:
            return step() if condition else self.leave()
        body, after = control.branch(condition)
        finished = _Path(after, self.names)
        self.enter(body, self.names)
        return [finished, *step()]


def _placeholder(value_type: Any) -> Any:
    return Value(value_type, builder.new_name()) if isinstance(value_type, Type) else value_type


def _widened(value_types: dict[str, Any], names: dict[str, Any]) -> dict[str, Any]:
    """The types that also hold the variables after a step. One that has none is left out."""
    widened = {}
    for name, value_type in value_types.items():
        with contextlib.suppress(KeyError, TypeError):
            widened[name] = trees.each(control.unified, value_type, trees.types_of(names[name]))
    return widened


def _close(header: Block, carried: dict[str, Any], paths: Sequence[_Path]) -> None:
    """Leads `paths` to the header of a loop, and defines its placeholders by their variables."""
    blocks = [path.block for path in paths]
    for block in blocks:
        block.go_to(header)
    phis = []
    for name, tree in carried.items():
        incoming = [trees.leaves(path.names[name]) for path in paths]
        for placeholder, *values in zip(trees.leaves(tree), *incoming, strict=True):
            if type(placeholder) is Value:
                phis.append(f"{placeholder.name} = {control.phi(blocks, values, placeholder.type)}")
    header.lines[:0] = phis
