"""Rules of style that ruff lacks."""

import ast

import pytest

from tests.support.process import ROOT

FOLDERS = ("autotune", "bench", "examples", "ops", "tests", "triton_kernels")


def sets_several_names(node):
    """Unpacking one value is fine. So is a swap, or a recurrence whose order matters, such as Euclid's."""
    if not isinstance(node, ast.Assign):
        return False
    if len(node.targets) > 1:
        return True
    (target,) = node.targets
    if not isinstance(target, ast.Tuple) or not isinstance(node.value, ast.Tuple):
        return False
    names = [ast.unparse(element) for element in target.elts]
    reads = [set(map(ast.unparse, ast.walk(value))) for value in node.value.elts]
    others = [{*names[:position], *names[position + 1 :]} for position in range(len(reads))]
    return not all(read & other for read, other in zip(reads, others, strict=True))


def offending_lines(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if sets_several_names(node)]


def test_the_rule():
    assert offending_lines("a, b = x, y\na = b = x\na, b = b, a\na, b = pair\na = x, y\na, b = a + 1, b + 1") == [
        1,
        2,
        6,
    ]


@pytest.mark.parametrize("folder", FOLDERS)
def test_one_assignment_a_line(folder):
    paths = sorted((ROOT / folder).rglob("*.py"))
    assert paths
    found = [f"{path.relative_to(ROOT)}:{line}" for path in paths for line in offending_lines(path.read_bytes())]
    assert found == []
