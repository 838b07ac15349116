"""What is outside the subset is an error that names its file and line."""

import re
import textwrap
from pathlib import Path

import pytest
import torch

from ops._cpu.compiler.source import CompileError
from ops._cpu.jit import kernel

from .programs import module_of

PRELUDE = """
TABLE = [1, 2]
plain = lambda x: x
endless = jit.inline(lambda x: endless(x))
single = jit.inline(lambda x: x)
"""
BODIES = {  # The faulty line is marked.
    "x = [1]  #": "Python's List",
    "x = {i for i in (1, 2)}  #": "Python's SetComp",
    "x = lambda: 1  #": "Python's Lambda",
    "x = f'{n}'  #": "Python's JoinedStr",
    "x = n in (1, 2)  #": "Python's In",
    "x: int = 1  #": "Python's AnnAssign",
    "x = (y := 1)  #": "Python's NamedExpr",
    "assert n  #": "Python's Assert",
    "import os  #": "Python's Import",
    "global TABLE  #": "Python's Global",
    "if False:\n    raise ValueError  #": "Python's Raise",
    "try:  #\n    pass\nfinally:\n    pass": "Python's Try",
    "single(x=1)  #": "Python's keyword",
    "while n:  #\n    pass\nelse:\n    pass": "cannot have an else",
    "print(n)  #": "cannot call print",
    "plain(n)  #": "cannot call plain",
    "TABLE.append(1)  #": "cannot call TABLE.append",
    "x = range(3)  #": "cannot call range",
    "single(1, 2)  #": "takes 1 arguments, got 2",
    "TABLE[0] = n  #": r"cannot assign to TABLE\[0\]",
    "np.x = 1  #": "cannot assign to np.x",
    "x = TABLE\nx[0] += 1  #": "cannot assign to x",
    "x, *y = 1, 2  #": r"cannot assign to \*y",
    "x = TABLE[0]  #": "expected a tuple",
    "x, y = out  #": "expected a tuple",
    "x, y = 1, 2, 3  #": "expected 2 values to unpack",
    "for x in out:  #\n    pass": "expected a tuple",
    "for x in range(n / 2):  #\n    pass": "range takes one to three integers",
    "for x in range(0, n, 0):  #\n    pass": "must not be 0",
    "x = (1, 2)[n]  #": "only a pointer takes an index",
    "x = (1, 2)[2]  #": "out of range",
    "x = out[0.5]  #": "does not take float64",
    "x = out[1:]  #": "expected a number",
    "x = out - 1  #": "does not go with",
    "x = out.type  #": "has no attributes",
    "if out:  #\n    pass": "cannot convert",
    "x = missing  #": "missing is not defined",
    "if n:\n    TABLE = 1\nout[0] = TABLE  #": "TABLE does not have a value",
    "for x in range(n):\n    pass\nout[0] = x  #": "x does not have a value",
    "x = None\nif n:\n    x = 1\nout[0] = x is None  #": "x does not have a value",
    "x = None\nwhile n:\n    out[0] = x is None  #\n    x = 1": "x does not have a value",
    "x = single\nfor i in range(n):\n    x(1)  #\n    x = endless": "x does not have a value",
    "x = out if n else 1  #": "does not go with",
    "x = (1, 2) if n else (1,)  #": "differ in length",
    "x = n is n  #": "only with None",
    "x = n**2  #": "unsupported operand",
    "x = n / 2 // 1  #": "does not take float64",
    "x = n << 64  #": "cannot shift",
    "x = n < 2**63  #": "does not fit",
    "x = np.uint64(n) + n  #": "does not go with",
    "x = (n, 1) < (2, 1)  #": "known only when the kernel runs",
    "x = simd.load(out, 1) * 0.5  #": "does not go with",
    "x = simd.load(out, 1) / 2  #": "does not take int64x16",
    "x = simd.load(out, 1) + simd.lane_numbers(16)  #": "does not go with",
    "if simd.load(out, 1) > 0:  #\n    pass": "cannot convert",
    "x = pointer.on_stack(n, 0)  #": "constant count",
}


def assert_refused(folder, text, cause):
    module = module_of(folder, text)
    path = Path(module.__file__)
    (line,) = [number for number, line in enumerate(path.read_text().splitlines(), 1) if line.endswith("  #")]
    with pytest.raises(CompileError, match=f"^{re.escape(str(path))}:{line}: .*{cause}") as caught:
        kernel(module.run)(torch.zeros(16, dtype=torch.int64), 1)
    assert getattr(module, "TABLE", [1, 2]) == [1, 2]
    return caught.value


@pytest.mark.parametrize("body", BODIES)
def test_a_body(tmp_path, body):
    assert_refused(tmp_path, f"{PRELUDE}def run(out, n):\n{textwrap.indent(body, '    ')}", BODIES[body])


FUNCTIONS = {
    "def run(out, n=1):  #\n    pass": "have no defaults",
    "def run(out, *n):  #\n    pass": "must be positional",
    "def run(out, n):  #\n    return n": "returns a bool or nothing",
    "def run(out, n):  #\n    if n:\n        return True": "its results differ",
    "def run(out, n):  #\n    while True:\n        pass": "never returns",
    "run, other = lambda out, n: True, lambda out, n: False  #": "two functions start on this line",
    "again = jit.inline(lambda: again())  #\nrun = lambda out, n: again()": "recursion",
    "room = jit.outline(lambda: pointer.allocate(1, 0))  #\nrun = lambda out, n: room()": "can neither allocate",
}


@pytest.mark.parametrize("text", FUNCTIONS)
def test_a_function(tmp_path, text):
    assert_refused(tmp_path, text, FUNCTIONS[text])


def test_an_error_names_the_calls_that_led_to_it_and_spoils_no_later_kernel(tmp_path):
    text = "inner = jit.outline(lambda n: n[0])  #\ndef run(out, n):\n    for i in range(n):\n        inner(n)"
    error = assert_refused(tmp_path, text, "expected a tuple")
    assert error.__notes__ == [f"reached from {tmp_path / 'program_0.py'}:5"]
    assert kernel(module_of(tmp_path, "run = lambda n: n > 1").run)(2) is True


def test_a_function_without_a_file():
    with pytest.raises(CompileError, match=r"<string>:1: the source is missing"):
        kernel(eval("lambda n: n > 1"))(2)


def test_a_file_that_is_replaced_after_its_import_is_compiled_as_it_was(tmp_path):
    module = module_of(tmp_path, "run = jit.kernel(lambda n: n > 1)")
    Path(module.__file__).write_text("\nrun = jit.kernel(lambda n: n < 1)")
    assert module.run(2) is True


def test_an_integer_beyond_64_bits_raises_before_the_kernel_runs(tmp_path):
    run = kernel(module_of(tmp_path, "def run(n, out):\n    out[0] = 1").run)
    out = torch.zeros(1)
    with pytest.raises(OverflowError):
        run(2**63, out)
    assert out.item() == 0
