"""What a declaration asks of its stand-ins is all that its plan relies on."""

import operator
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import size_bucket
from ops._core.plan_cache import PlanCache
from ops._core.schema import Schema
from ops._core.steps import in_order, inlined, step

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
PINS = [int, size_bucket, abs, bool, lambda size: size.bit_length()]

operands = st.integers(0, 30)
instructions = st.tuples(st.sampled_from([*ARITHMETIC, *COMPARISONS * 2, *PINS, "is_contiguous"]), operands, operands)
layouts = st.tuples(st.integers(0, 4), st.integers(0, 4), st.booleans())
calls = st.tuples(layouts, layouts, st.integers(-2, 5), st.lists(st.integers(0, 2), min_size=1, max_size=2))


def planning(parameters, declare):
    """`declare` as a function that always runs a plan."""
    return PlanCache(Schema(parameters, None, "", {}), lambda args, values: declare(args), skips_dispatcher=True).call


def interpret(program, x, y, count, sizes):
    """Each instruction adds a value. Which ones it reads depends on the comparisons before it."""
    values = [*x.shape, *y.shape, x.stride(0), count, *sizes, 0, 1, 2]
    turns = 0
    for function, left, right in program:
        pair = values[(left + turns) % len(values)], values[right % len(values)]
        if function == "is_contiguous":
            turns += (x, y)[left % 2].is_contiguous()
        elif function in COMPARISONS:
            turns += function(*pair)
        elif function in PINS:
            values.append(function(pair[0]) + 0)
        elif function not in (operator.floordiv, operator.mod) or pair[1] != 0:
            values.append(function(*pair))
    return turns, *values[-4:]


def matrix(rows, columns, is_transposed):
    return torch.empty(columns, rows).T if is_transposed else torch.empty(rows, columns)


@settings(max_examples=150)
@given(st.lists(instructions, max_size=8), st.lists(calls, min_size=8, max_size=14))
def test_a_plan_computes_what_its_declaration_would(program, calls):
    planned = planning(
        "(str op, Tensor x, Tensor y, SymInt count, SymInt[] sizes)", lambda args: interpret(program, *args[1:])
    )
    for first, second, count, sizes in calls:
        # Each call is followed by its neighbours, which are the likeliest to pass its guards.
        for x in (first, (first[0] + 1, *first[1:]), (first[0], first[1] + 1, first[2])):
            for values in ((matrix(*x), matrix(*second), count, sizes), (matrix(*x), matrix(*x), count + 1, sizes)):
                assert planned("op", *values) == interpret(program, *values)


def count_templates(planned):
    functions = [function for functions in planned.__globals__["_plans"].values() for function in functions]
    return sum(function.__doc__.count("while True:") for function in functions)


def test_sizes_in_one_bucket_share_a_plan_and_all_buckets_a_template():
    declared = []

    def declare(args):
        declared.append(size_bucket(args.x.shape[0]))
        return args.x.shape[0] * 2, declared[-1]

    planned = planning("(str op, Tensor x)", declare)
    assert [planned("op", torch.empty(rows, 3)) for rows in (5, 8, 7, 9)] == [(10, 8), (16, 8), (14, 8), (18, 16)]
    assert declared == [8, 16]
    assert count_templates(planned) == 1


def test_many_widths_do_not_make_a_long_search():
    planned = planning("(str op, Tensor x)", lambda args: int(args.x.shape[1]))
    assert [planned("op", torch.empty(2, width)) for width in range(2, 60)] == list(range(2, 60))
    assert count_templates(planned) < 10


def test_a_float_that_is_pinned_keeps_its_sign():
    planned = planning("(str op, Tensor x, float value)", lambda args: float(args.value))
    assert [str(planned("op", torch.ones(1), value)) for value in (0.0, -0.0, torch.nan, 0.0)] == [
        "0.0",
        "-0.0",
        "nan",
        "0.0",
    ]


def test_text_never_becomes_code():
    planned = planning("(str op, Tensor x, str text)", lambda args: (args.text, args.x.numel()))
    text = "')\nraise SystemExit #"
    assert [planned("op", torch.ones(2), text) for _ in range(2)] == [(text, 2)] * 2


def test_a_size_that_a_launcher_keeps_is_an_error():
    def declare(args):
        rows = args.x.shape[0]
        return step(lambda x: x.new_zeros(int(rows)), args.x)

    with pytest.raises(RuntimeError, match="a plan kept a symbolic size"):
        planning("(str op, Tensor x)", declare)("op", torch.ones(3))


def test_a_temporary_is_freed_after_its_last_use():
    references = []

    def make(*_):
        tensor = torch.ones(1)
        references.append(weakref.ref(tensor))
        return tensor

    def declare(args):
        third = step(make, step(make, step(make)))
        return step(lambda _: [reference() is not None for reference in references], third)

    assert planning("(str op, Tensor x)", declare)("op", torch.ones(1)) == [False, False, True]


def test_steps_run_once_and_in_order_also_inlined():
    log = []

    def note(name, *_):
        log.append(name)
        return name

    launch = inlined(lambda run, value: run(note, "last", run(note, "inner", value)))

    def declare(args):
        first = step(note, "first")
        step(note, "unused")
        return in_order(first, step(note, "second", first), step(launch, first))

    planned = planning("(str op, Tensor x)", declare)
    assert [planned("op", torch.ones(1)) for _ in range(2)] == ["last"] * 2
    assert log == ["first", "second", "inner", "last"] * 2
    assert launch(None) == "last"
