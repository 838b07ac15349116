"""Evaluates a function's expressions. Python works out what is constant, and the rest leaves instructions."""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from . import access, trees, types
from .control import choose, truth
from .source import CompileError
from .values import Value, absolute, convert, extreme, type_of

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
NUMBER_TYPES: dict[type, types.Type] = {
    bool: types.BOOL,
    int: types.I64,
    float: types.F64,
    np.uint8: types.U8,
    np.int32: types.I32,
    np.int64: types.I64,
    np.uint64: types.U64,
    np.float32: types.F32,
}


def _extreme(name: str, first: Any, second: Any, *others: Any) -> Any:
    return functools.reduce(functools.partial(extreme, name), (first, second, *others))


CALLABLE: dict[Any, Callable[..., Any]] = {
    **{name: functools.partial(convert, new=value_type) for name, value_type in NUMBER_TYPES.items()},
    min: functools.partial(_extreme, "min"),
    max: functools.partial(_extreme, "max"),
    abs: absolute,
    divmod: divmod,
    len: len,
}
"""What a kernel may call, with what stands for it. Any other function would run once, in the trace, and never again."""


def negated(condition: Any) -> Any:
    return condition ^ True


def is_pointer(value: Any) -> bool:
    return isinstance(type_of(value), types.Pointer)


def as_tuple(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        raise TypeError(f"expected a tuple, got {value!r}")
    return value


def _compare(op: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(op, ast.Is | ast.IsNot):
        if left is not None and right is not None:
            raise TypeError("`is` compares only with None")
        return (left is right) == isinstance(op, ast.Is)
    if isinstance(left, tuple) and isinstance(op, ast.Eq | ast.NotEq):
        is_equal = functools.reduce(operator.and_, map(truth, trees.leaves(trees.each(operator.eq, left, right))), True)
        return is_equal if isinstance(op, ast.Eq) else negated(is_equal)
    return OPERATORS[type(op)](left, right)


class Expressions:
    """The names of one call of a function, and a method for each class of expression."""

    def __init__(self, function: FunctionType, args: Sequence[Any]) -> None:
        self.function = function
        code = function.__code__
        self.code = code
        if len(args) != code.co_argcount:
            raise TypeError(f"{code.co_name} takes {code.co_argcount} arguments, got {len(args)}")
        self.names = dict(zip(code.co_varnames, args, strict=False))
        self.names.update(zip(code.co_freevars, [c.cell_contents for c in function.__closure__ or ()], strict=True))

    def visit(self, node: Any) -> Any:
        try:
            return getattr(self, f"visit_{type(node).__name__}")(node)
        except CompileError as error:
            if isinstance(node, ast.Call):
                error.add_note(f"reached from {self.code.co_filename}:{node.lineno}")
            raise
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            NameError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise CompileError(self.code, node.lineno, error) from error

    def visit_all(self, nodes: Sequence[ast.expr]) -> tuple[Any, ...]:
        values: list[Any] = []
        for node in nodes:
            values += as_tuple(self.visit(node.value)) if isinstance(node, ast.Starred) else (self.visit(node),)
        return tuple(values)

    def condition(self, node: ast.expr) -> Any:
        """The truth of an expression. Here the operands of `and` and `or` need no common type."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node.op, node.values, self.condition)
        return truth(self.visit(node))

    def _short_circuit(self, op: ast.boolop, nodes: Sequence[ast.expr], evaluate: Callable[[Any], Any]) -> Any:
        first = evaluate(nodes[0])
        if len(nodes) == 1:
            return first
        is_and = isinstance(op, ast.And)
        decided = (not is_and) if type_of(first) is types.BOOL else first
        sides = (lambda: self._short_circuit(op, nodes[1:], evaluate), lambda: decided)
        return choose(first, *(sides if is_and else reversed(sides)))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._short_circuit(node.op, node.values, self.visit)

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        name = node.id
        if name in self.names:
            return self.names[name]
        if name in self.code.co_varnames:
            raise NameError(f"{name} does not have a value of one type on every path that leads here")
        for scope in (self.function.__globals__, self.function.__builtins__):  # type: ignore[attr-defined]
            if name in scope:
                return scope[name]
        raise NameError(f"{name} is not defined")

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        if type(owner) is Value:
            raise TypeError(f"{owner!r} has no attributes")
        return getattr(owner, node.attr)

    def visit_Tuple(self, node: ast.Tuple) -> Any:
        return self.visit_all(node.elts)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        owner = self.visit(node.value)
        index = self.visit(node.slice)
        if is_pointer(owner):
            return access.read(owner + index)
        if type(index) is Value:
            raise TypeError("only a pointer takes an index that is not constant")
        return as_tuple(owner)[index]

    def visit_Slice(self, node: ast.Slice) -> Any:
        return slice(*[part and self.visit(part) for part in (node.lower, node.upper, node.step)])

    def visit_Call(self, node: ast.Call) -> Any:
        function = self.visit(node.func)
        is_named_tuple = isinstance(function, type) and issubclass(function, tuple) and hasattr(function, "_fields")
        if not is_named_tuple and function not in CALLABLE:
            raise TypeError(f"a kernel cannot call {ast.unparse(node.func)}")
        return CALLABLE.get(function, function)(*self.visit_all(node.args))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return OPERATORS[type(node.op)](self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return negated(self.condition(node.operand))
        return OPERATORS[type(node.op)](self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> Any:
        def from_link(position: int, left: Any) -> Any:
            right = self.visit(node.comparators[position])
            holds = _compare(node.ops[position], left, right)
            if position == len(node.ops) - 1:
                return holds
            return choose(holds, lambda: from_link(position + 1, right), lambda: False)

        return from_link(0, self.visit(node.left))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return choose(self.condition(node.test), lambda: self.visit(node.body), lambda: self.visit(node.orelse))
