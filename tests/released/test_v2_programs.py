"""The exported programs and traces that `v2_calls.py` made with the second release give that release's results."""

import functools
import json
import re

import pytest
import torch

import ops
from ops._core.jit_trace import AS_RELEASED

from .schemas import released_schemas
from .v2_calls import EXPORTED, FOLDER, SIZES, STATIC, TRACED, Calls, opened, trainable, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*(not writable|deprecated)")
needs_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")

PROGRAMS = [f"{family}-{stage}" for family in EXPORTED for stage in ("forward", "step")]
TRANSFORMS = {
    "eager": lambda program: program.module(),
    "decomposed": lambda program: program.run_decompositions().module(),
    "compiled": lambda program: torch.compile(program.module(), fullgraph=True, dynamic=True, backend="aot_eager"),
    "inductor": lambda program: torch.compile(program.module(), fullgraph=True, dynamic=True),
}


@functools.cache
def stored():
    return torch.load(opened("results.pt"), weights_only=True)


@functools.cache
def exported(name):
    return torch.export.load(opened(f"{name}.pt2"))


def traced(family):
    return torch.jit.load(opened(f"{family}-trace.pt"))


def assert_stored(found, results, one_by_one=True):
    """`results` has the gradients of each result, and those of all together."""
    left_out = r"^all: " if one_by_one else r"\]: gradient"
    expected = {name: value for name, value in results.items() if not re.search(left_out, name)}
    if (name := "scatter std [0]: gradient 0") in expected:  # That release gave NaN where a deviation is zero.
        expected[name] = expected[name].nan_to_num(0)
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-5, equal_nan=True)  # An empty segment's mean.


def check_program(name, transform):
    family, stage = name.split("-")
    program = TRANSFORMS[transform](exported(name))
    one_by_one = stage == "step" or transform in ("eager", "decomposed")  # A compiled backward runs once.
    for size in SIZES[:1] if name in STATIC else SIZES:
        inputs = EXPORTED[family][0](size)
        found = program(*inputs) if stage == "step" else with_gradients(program, trainable(inputs), one_by_one)
        results = stored()["exported"][family][size]
        if transform == "decomposed":  # That drops `detach`, so more results have gradients.
            found = {key: value for key, value in found.items() if key in results}
        assert_stored(found, results, one_by_one)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program(name):
    check_program(name, "eager")


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program_on_the_cpu_kernels(name, transform):
    check_program(name, transform)


@needs_trace
@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("family", TRACED)
def test_a_trace(family):
    trace = traced(family)
    for size in SIZES:
        assert_stored(with_gradients(trace, trainable(TRACED[family][0](size))), stored()["traced"][family][size])


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("family", EXPORTED)
def test_the_same_calls_today(family):
    make_inputs, functions = EXPORTED[family]
    found = with_gradients(Calls(functions), trainable(make_inputs(SIZES[0])))
    assert_stored(found, stored()["exported"][family][SIZES[0]])


def test_the_programs_call_every_op_but_that_of_traces():
    targets = {str(node.target) for name in PROGRAMS for node in exported(name).graph.nodes}
    called = {target.split(".")[1] for target in targets if target.startswith("fanout.")}
    assert called == {schema.name.removeprefix("fanout::") for schema in released_schemas("v2")} - {"traced_call"}


@needs_trace
def test_the_traces_hold_every_name():
    graphs = [traced(family).graph for family in TRACED]
    nodes = [node for graph in graphs for node in graph.findAllNodes("fanout::traced_call")]
    names = {json.loads(node.inputsAt(0).toIValue())[0] for node in nodes}
    assert names == set((FOLDER / "traced-names.txt").read_text().split())


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize(
    ("name", "arguments", "blocks"),
    [
        ("quantized_repeat", lambda q: (q, 2, 3, 2, 1), (-1, -1, 1, 2)),
        ("quantized_repeat", lambda q: (q, [2, 1, 1, 1]), (-1, 1, 1, 2)),
        ("quantized_repeat_interleave", lambda q: (q, 3, -2), (1, 3, 2)),
        ("quantized_repeat_interleave", lambda q: (q, 3, 0), (-1, 1, 2)),
        ("quantized_repeat_interleave", lambda q: (q, torch.tensor([3]), 0), (-1, 1, 2)),
        ("quantized_index_select", lambda q: (q, 0, torch.tensor([0, 0])), (-1, 1, 2)),
        ("quantized_cat", lambda q: ([q, q], 0), (-1, 1, 2)),
    ],
)
def test_a_traced_copy_has_the_blocks_that_the_release_merged(name, arguments, blocks):
    q = ops.quantize(torch.randn(1, 3, 4), "uint4", block_shape=(1, 1, 2), symmetric=False)
    result = AS_RELEASED[name](*arguments(q))
    assert result.block_shape == blocks
    assert torch.equal(ops.dequantize(result), ops.dequantize(getattr(ops, name)(*arguments(q))))
