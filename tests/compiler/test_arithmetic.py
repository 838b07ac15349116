"""Operators and conversions give Python's results, within 64 bits, and on vectors numpy's."""

import itertools
import math
import operator
import random
import struct

import numpy as np
import pytest
import torch

from ops._cpu.jit import kernel

from .programs import module_of

COMPARISONS = ["a == b", "a != b", "a < b", "a <= b", "a > b", "a >= b", "0 <= a < b"]
LOGIC = ["not a", "a and b", "a or b", "a if a < b else b", "bool(a)", "min(a, b)", "max(a, b, 1)", "abs(a)", "-a"]
ON_ANY = ["a + b", "a - b", "a * b", "a + 0", "0 - a", "a * 1", "(a < b) + (a < 3)", "-(a < b)", *COMPARISONS, *LOGIC]
ON_INTEGERS = ["a & b", "a | b", "a ^ b", "~a", "~(a < b)", "(a < b) ^ (a < 0)", "a << 7", "a >> 63", "(a < b) << 3"]
CONSTANTS = (1, 2, 3, 7, 64, -1, -2, -5, 2**62)
DIVISIONS = ["a // b", "a % b", "divmod(a, b)[0]", "divmod(a, b)[1]", "100 // b", "-100 % b"]
DIVISIONS += [f"a {symbol} {divisor}" for symbol in ("//", "%") for divisor in CONSTANTS]


def integers(count=40):
    draw = random.Random(0)
    edges = [0, 1, -1, 2, -2, 3, -7, 63, 64, 65, 2**31, 2**63 - 1, -(2**63)]
    return edges + [draw.choice([1, -1]) * draw.getrandbits(draw.randrange(1, 64)) for _ in range(count)]


def floats(count=40):
    draw = random.Random(0)
    edges = [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, 5e-324, 1.7e308, math.inf, -math.inf, math.nan]
    return edges + [draw.gauss(0, 1) * 10 ** draw.randint(-20, 20) for _ in range(count)]


def wrapped(number):
    return (int(number) + 2**63) % 2**64 - 2**63


def evaluated(folder, expressions, pairs, dtypes):
    """For each pair `(a, b)`, each expression's value in a kernel. `dtypes` are those of `a`, `b` and the results."""
    lines = ["def run(left, right, out, count):", "  for i in range(count):", "    a, b = left[i], right[i]"]
    lines += [f"    out[i * {len(expressions)} + {column}] = {text}" for column, text in enumerate(expressions)]
    sides = [torch.tensor([pair[side] for pair in pairs], dtype=dtypes[side]) for side in (0, 1)]
    out = torch.empty(len(pairs), len(expressions), dtype=dtypes[2])
    kernel(module_of(folder, "\n".join(lines)).run)(*sides, out, len(pairs))
    return out.tolist()


def assert_as_python(folder, expressions, pairs, dtypes, stored):
    """`stored` makes of Python's value what a tensor holds. Results are compared as text, which tells -0.0 and NaN."""
    pairs = list(pairs)
    functions = [eval(f"lambda a, b: {text}") for text in expressions]
    for (a, b), results in zip(pairs, evaluated(folder, expressions, pairs, dtypes), strict=True):
        for text, function, result in zip(expressions, functions, results, strict=True):
            assert repr(result) == repr(stored(function(a, b))), (text, a, b)


def test_integers(tmp_path):
    pairs = itertools.product(integers(), repeat=2)
    assert_as_python(tmp_path, ON_ANY + ON_INTEGERS, pairs, [torch.int64] * 3, wrapped)


def test_division_rounds_down(tmp_path):
    pairs = itertools.product(integers(), filter(None, integers()))
    assert_as_python(tmp_path, DIVISIONS, pairs, [torch.int64] * 3, wrapped)


def test_shifts_up_to_and_beyond_the_width(tmp_path):
    pairs = itertools.product(integers(), [*range(70), 128, 1000])
    assert_as_python(tmp_path, ["a << b", "a >> b", "1 << b", "-9 >> b"], pairs, [torch.int64] * 3, wrapped)


def test_a_divisor_of_zero_gives_numpys_results(tmp_path):
    pairs = [(a, 0) for a in (5, 0, -(2**63))]
    assert evaluated(tmp_path, ["a // b", "a % b", "a // 0"], pairs, [torch.int64] * 3) == [[0, 0, 0]] * 3
    assert evaluated(tmp_path, ["a / b"], [(-1.0, 0.0)], [torch.float64] * 3) == [[-math.inf]]


def test_floats(tmp_path):
    exact = [text for text in ON_ANY if text != "-(a < b)"]
    assert_as_python(tmp_path, exact, itertools.product(floats(), repeat=2), [torch.float64] * 3, float)
    pairs = itertools.product(floats(), filter(None, floats()))
    assert_as_python(tmp_path, ["a / b", "1 / b", "a / 3"], pairs, [torch.float64] * 3, float)


def test_an_integer_that_meets_a_float(tmp_path):
    exact = [number for number in integers() if 0 < abs(number) < 2**53]
    expressions = ["a + b", "b - a", "a * b", "b / a", "a / 7", "7 / a", "a + 0.5", "float(a)", *COMPARISONS]
    dtypes = (torch.int64, torch.float64, torch.float64)
    assert_as_python(tmp_path, expressions, itertools.product(exact, floats()), dtypes, float)


def test_two_float32s_compute_in_float32_and_with_a_constant_in_float64(tmp_path):
    def single(number):
        return struct.unpack("f", struct.pack("f", number))[0]

    pairs = list(itertools.product([single(each) for each in floats() if 1e-15 < abs(each) < 1e15], repeat=2))
    dtypes = (torch.float32, torch.float32, torch.float64)
    assert_as_python(tmp_path, ["a + b", "a - b", "a * b", "a / b"], pairs, dtypes, single)
    assert_as_python(tmp_path, ["a * 0.1", "a + 3"], pairs, dtypes, float)


def test_conversions(tmp_path):
    finite = [(each, 0) for each in floats() if abs(each) < 2**63]
    assert_as_python(tmp_path, ["int(a)", "bool(a)"], finite, (torch.float64, torch.int64, torch.int64), int)
    names = ["uint8", "int32", "int64", "uint64", "float32"]
    pairs = [(each, 0) for each in integers()]
    dtypes = (torch.int64, torch.int64, torch.float64)
    results = evaluated(tmp_path, [f"np.{name}(a)" for name in names], pairs, dtypes)
    assert results == [[float(np.int64(a).astype(name)) for name in names] for a, _ in pairs]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.bool])
def test_a_narrow_integer_is_read_as_an_int64_and_truncated_when_written(tmp_path, dtype):
    narrow = torch.tensor(integers()).to(dtype).tolist()
    assert_as_python(tmp_path, ["a * b - 1"], itertools.product(narrow, repeat=2), (dtype, dtype, torch.int64), wrapped)
    if dtype != torch.bool:
        pairs = [(each, 0) for each in integers()]
        assert evaluated(tmp_path, ["a"], pairs, (torch.int64, torch.int64, dtype)) == [[each] for each in narrow]


VECTOR_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "<": operator.lt, ">=": operator.ge}
VECTOR_OPERATORS |= {"==": operator.eq, "!=": operator.ne}
BITWISE = {"&": operator.and_, "|": operator.or_, "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift}


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64", "float32", "float64"])
def test_vectors_work_lane_by_lane(tmp_path, dtype):
    is_float = dtype.startswith("float")
    operators = VECTOR_OPERATORS | ({"/": operator.truediv} if is_float else BITWISE)
    draw = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        left = draw.choice(floats() if is_float else integers(), 1024).astype(dtype)
        right = draw.choice(floats() if is_float else range(70), 1024).astype(dtype)
        sides = (right, np.repeat(right[::16], 16), np.full_like(right, 3))
        expected = np.stack([apply(left, side).astype(dtype) for apply in operators.values() for side in sides])
    texts = [f"a {symbol} {side}" for symbol in operators for side in ("b", "right[i]", "3")]
    lines = ["def run(left, right, out):", "  for i in range(0, 1024, 16):"]
    lines += ["    a, b = simd.load(left + i, 16), simd.load(right + i, 16)"]
    lines += [f"    simd.store(out + ({row} * 1024 + i), {text}, 16)" for row, text in enumerate(texts)]
    out = torch.from_numpy(np.empty_like(expected))
    kernel(module_of(tmp_path, "\n".join(lines)).run)(torch.from_numpy(left), torch.from_numpy(right), out)
    np.testing.assert_array_equal(out.numpy(), expected)
