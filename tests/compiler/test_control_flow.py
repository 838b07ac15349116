"""Statements and calls do what Python does with them."""

import itertools
import random

import pytest
import torch

from .programs import compiled_and_plain


def assert_as_python(folder, text, arguments, dtype=torch.int64):
    """`run(out, a, b)` writes up to eight numbers."""
    compiled, plain = compiled_and_plain(folder, text)
    for a, b in arguments:
        out = torch.zeros(8, dtype=dtype)
        expected = out.tolist()
        assert (compiled(out, a, b), out.tolist()) == (plain(expected, a, b), expected), (a, b, text)


CONSTRUCTS = {
    "ranges in both directions": """
        def run(out, a, b):
            for i in range(a, b):
                out[0] += i
            for i in range(a, b, -2):
                out[1] = 3 * out[1] + i
            if b:
                for i in range(a, -a, b):
                    out[2] = 3 * out[2] + i
            for i in range(40, 0, -3):
                out[3] += i * a
        """,
    "the variable of a loop": """
        def run(out, a, b):
            i = -9
            for i in range(a):
                out[0] += i
                i += 100
                a += 1
            out[1] = i
        """,
    "while True": """
        def run(out, a, b):
            while True:
                a += 2
                if a > b:
                    break
            out[0] = a
            while False:
                out[0] = 0
        """,
    "break and continue in an unrolled loop": """
        def run(out, a, b):
            total = 0
            for i in (1, 2, a, 4):
                if i == b:
                    break
                if i + 1 == b:
                    continue
                total += i
            out[0] = total
        """,
    "a body that always leaves": """
        def run(out, a, b):
            for i in range(a):
                out[0] = 7
                break
            while b > 0:
                return True
            return a > b
        """,
    "short circuits": """
        @inline
        def noted(out, value):
            out[0] = 10 * out[0] + 1
            return value
        def run(out, a, b):
            out[1] = noted(out, a) and noted(out, b) or noted(out, 5)
            out[2] = noted(out, a) < noted(out, b) <= noted(out, 2)
            out[3] = noted(out, 1) if a and not b else 2
        """,
    "the order of evaluation": """
        @inline
        def counted(out):
            out[0] += 1
            return out[0]
        def run(out, a, b):
            out[counted(out)] += a
            out[counted(out)] = counted(out) * b
            a, b = b, a
            out[5] = out[6] = a - b
        """,
    "tuples": """
        from typing import NamedTuple
        class Pair(NamedTuple):
            low: int
            high: int
        def run(out, a, b):
            pair = Pair(a, b) if a < b else Pair(*(b, a))
            joined = (*pair, 5, (a, None))
            low, high, _, (first, nothing) = joined
            out[0], out[1], out[2] = pair.high - low, len(joined[1:]), joined[-2] + first
            out[3], out[4] = pair == (a, b), (a, 1) != (b, 1)
            out[5], out[6] = nothing is None, pair is not None
            for i in range(b):
                pair = Pair(pair.high, pair.low + 1)
            out[7] = pair.low
        """,
    "calls": """
        SCALE = 3
        def adder(step):
            return inline(lambda x: x + step * SCALE)
        add = adder(2)
        @outline
        def search(out, limit, unused):
            for i in range(limit):
                for j in range(i):
                    if i * j > 5:
                        return i, (j, None)
            out[3] += 1
            return -1, (limit, None)
        def run(out, a, b):
            "A docstring."
            out[0], (out[1], _) = search(out, add(a), None)
            out[2] = search(out, b, (a, 2.5))[0] + search(out, 9, None)[0]
            pass
        """,
    "a branch that constants rule out": """
        def run(out, a, b):
            nothing = None
            if nothing is not None or len((a, b)) > 2:
                out[0] = nothing[3]
            out[1] = 2**5 + a
        """,
}


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_a_construct(tmp_path, name):
    assert_as_python(tmp_path, CONSTRUCTS[name], itertools.product(range(-4, 7), repeat=2))


def test_a_variable_takes_the_widest_type_that_it_is_given(tmp_path):
    text = """
        def run(out, a, b):
            count, total, later, sign = False, 0, 0, 0.0
            for i in range(a):
                for j in range(b):
                    later = total
                    total += 0.25
                    count += 1
            if a > 2:
                sign = -0.0
            out[0], out[1], out[2], out[3] = count, total, later, 1 if b else 0.5
            out[4] = sign
        """
    assert_as_python(tmp_path, text, itertools.product(range(4), repeat=2), torch.float64)
    compiled, _ = compiled_and_plain(tmp_path, text)
    compiled(out := torch.zeros(8, dtype=torch.float64), 3, 0)
    assert out[4].signbit()


class RandomProgram:
    """Nested branches and loops over four variables, which stay small."""

    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.counters = itertools.count()

    def expression(self, depth=2):
        choose = self.draw.choice
        if depth == 0 or self.draw.random() < 0.2:
            return choose(["a", "b", "c", "d", f"out[{choose(range(4))}]", str(choose(range(-3, 6)))])
        x, y, z = (self.expression(depth - 1) for _ in range(3))
        symbol = choose(["+", "-", "*", "&", "^", "<", "==", "and", "or"])
        others = [f"({x} if {y} else {z})", f"(not {x})", f"min({x}, {y})", f"({x} <= {y} < {z})", f"({x} // 3)"]
        return choose([f"({x} {symbol} {y})"] * 5 + others)

    def block(self, depth, in_loop):
        count = self.draw.randint(1, 3)
        return [f"    {line}" for _ in range(count) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        choose = self.draw.choice
        name, other = self.draw.sample("abcd", 2)
        value = self.expression()
        form = choose(["assign", "assign", "swap", "write", "jump", *["if", "if", "for", "for", "while"] * bool(depth)])
        if form == "assign":
            return [f"{name} = {value} % 11 - 3"]
        if form == "swap":
            return [f"{name}, {other} = {other}, {name}"]
        if form == "write":
            return [f"out[{name} & 3] ^= {value} & 63"]
        if form == "jump":
            return [f"if {value} % 3 == 0:", f"    {choose(['break', 'continue']) if in_loop else 'return False'}"]
        if form == "if":
            otherwise = choose([[], ["else:", *self.block(depth - 1, in_loop)]])
            return [f"if {value}:", *self.block(depth - 1, in_loop), *otherwise]
        body = self.block(depth - 1, True) + choose([[], [], [f"    if {other} == 7:", "        return False"]])
        if form == "for":
            items = choose(["range(2)", "range(9)", f"range({other})", f"range({other}, -2, -2)", f"(1, {other})"])
            return [f"for {name} in {items}:", *body]
        fuel = f"fuel{next(self.counters)}"
        return [f"{fuel} = 4", f"while {fuel} and {value}:", f"    {fuel} -= 1", *body]

    def text(self):
        body = [line for _ in range(2) for line in self.block(3, False)]
        ending = ["    out[4], out[5], out[6], out[7] = a, b, c, d", "    return True"]
        return "\n".join(["def run(out, a, b):", "    c, d = 1, a - b", *body, *ending])


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program(tmp_path, seed):
    assert_as_python(tmp_path, RandomProgram(seed).text(), itertools.product(range(-2, 5), repeat=2))
