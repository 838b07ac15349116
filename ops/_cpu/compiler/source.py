"""Finds a function's syntax tree, and checks that it keeps to the subset."""

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType

_SUBSET = frozenset(
    getattr(ast, name)
    for names in (
        "Assign AugAssign Expr Pass Return If While For Break Continue",
        "Constant Name Attribute Tuple Starred Subscript Slice Call BinOp UnaryOp Compare BoolOp IfExp Load Store",
        "Add Sub Mult Div FloorDiv Mod Pow LShift RShift BitAnd BitOr BitXor USub Invert Not And Or",
        "Eq NotEq Lt LtE Gt GtE Is IsNot",
    )
    for name in names.split()
)

_texts: dict[str, str] = {}


class CompileError(Exception):
    """A kernel is outside the subset. The message starts with the file and line."""

    def __init__(self, code: CodeType, line: int, cause: object) -> None:
        super().__init__(f"{code.co_filename}:{line}: {cause}")


def remember(function: FunctionType) -> None:
    """Reads its file while that is being imported. By the time of a trace, an upgrade may have replaced it."""
    path = function.__code__.co_filename
    if path not in _texts:
        _texts[path] = "".join(linecache.getlines(path, function.__globals__))


@functools.cache
def _parsed(path: str) -> ast.Module:
    return ast.parse(_texts[path], path)


def _first_line(node: ast.AST) -> int:
    return min(getattr(each, "lineno", 0) for each in (node, *getattr(node, "decorator_list", ())))


def _functions_at(parent: ast.AST, line: int) -> Iterator[ast.FunctionDef | ast.Lambda]:
    for node in ast.iter_child_nodes(parent):
        if _first_line(node) <= line <= getattr(node, "end_lineno", line):
            if isinstance(node, ast.FunctionDef | ast.Lambda) and _first_line(node) == line:
                yield node
            yield from _functions_at(node, line)


def body_of(code: CodeType) -> list[ast.stmt]:
    return _body_of(code, code.co_filename)  # Code objects of two files may compare as equal.


@functools.cache
def _body_of(code: CodeType, path: str) -> list[ast.stmt]:
    line = code.co_firstlineno
    found = list(_functions_at(_parsed(path), line))
    if len(found) != 1:
        raise CompileError(code, line, "two functions start on this line" if found else "the source is missing")
    (function,) = found
    parameters = function.args
    if parameters.vararg or parameters.kwarg or parameters.kwonlyargs or parameters.defaults:
        raise CompileError(code, line, "parameters must be positional, and have no defaults")
    if isinstance(function, ast.Lambda):
        body: list[ast.stmt] = [ast.copy_location(ast.Return(function.body), function.body)]
    else:
        body = function.body
    for statement in body:
        _check(code, statement, line)
    return body


def _check(code: CodeType, node: ast.AST, line: int) -> None:
    """Also of branches that no trace has taken yet."""
    line = getattr(node, "lineno", line)
    if type(node) not in _SUBSET:
        raise CompileError(code, line, f"a kernel cannot use Python's {type(node).__name__}")
    if isinstance(node, ast.For | ast.While) and node.orelse:
        raise CompileError(code, line, "a loop cannot have an else")
    for child in ast.iter_child_nodes(node):
        _check(code, child, line)


@functools.cache
def assigned_in(loop: ast.stmt) -> tuple[str, ...]:
    stores = (node for node in ast.walk(loop) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return tuple(dict.fromkeys(node.id for node in stores))
