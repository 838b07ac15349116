"""Every `Call` under each tracer: right on new values and sizes, or refused with the tracer's name."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import ops

from .test_contract import CALLS, SIZE, Module, assert_same, every_call, gradients, inputs_of

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")


def assert_holds(traced, call, sizes):
    for size in sizes:
        inputs = inputs_of(call, size)
        assert_same(traced(*inputs), call.function(*inputs))


def all_sizes_free(inputs):
    return {"inputs": tuple(dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO) for tensor in inputs)}


@every_call
@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx(call, mode):
    trace = make_fx(lambda *inputs: call.function(*inputs), tracing_mode=mode)
    if mode == "real" and call.sizes_by_values:
        with pytest.raises(RuntimeError, match='make_fx with tracing_mode="real" would keep'):
            trace(*inputs_of(call))
        return
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        traced = trace(*inputs_of(call))
    assert_holds(traced, call, (SIZE, SIZE, 12) if mode == "symbolic" else (SIZE, SIZE))


@needs_jit_trace
@every_call
def test_jit_trace_saved_and_loaded(call):
    if call.sizes_by_values or call.refuses_jit_trace:
        with pytest.raises(RuntimeError, match=r"torch\.jit\.trace would keep"):
            torch.jit.trace(Module(call.function), tuple(inputs_of(call)))
        return
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(Module(call.function), tuple(inputs_of(call))), file)
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    assert_holds(traced, call, (SIZE, 11, 15))  # They fill the last byte of a packed row alike.
    inputs = inputs_of(call, 11, requires_grad=True)
    assert_same(gradients(traced(*inputs), inputs), gradients(call.function(*inputs), inputs))


@needs_jit_trace
def test_a_jit_trace_refuses_sizes_that_change_the_layout_of_a_quantized_tensor():
    traced = torch.jit.trace(lambda x: ops.dequantize(ops.quantize(x, "int4")), torch.ones(3))
    assert traced(torch.ones(5)).shape == (5,)
    with pytest.raises(RuntimeError, match="holds for one layout of a QTensor"):
        traced(torch.ones(4))


@needs_jit_trace
def test_a_jit_trace_writes_out_once_and_keeps_its_options():
    def function(src, index, out):
        ops.compat.segment_coo(src, index, out)
        values = ops.dequantize(ops.quantize(src), torch.float64)
        return values, ops.segment_reduce(src * 1j, "sum", indices=index, num_segments=out.size(0), initial=2j)

    out = torch.zeros(2)
    traced = torch.jit.trace(function, (torch.ones(3), torch.tensor([0, 1, 1]), out), check_trace=False)
    assert out.tolist() == [1, 2]
    values, sums = traced(torch.ones(2), torch.tensor([2, 2]), out := torch.zeros(3))
    assert (values.dtype, sums.tolist(), out.tolist()) == (torch.float64, [2j, 2j, 4j], [0, 0, 2])


@needs_jit_trace
def test_a_jit_trace_keeps_no_branch():
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match=r"switch: torch\.jit\.trace would keep the branch"):
        torch.jit.trace(lambda index: ops.switch(index, [torch.neg, torch.exp], (x,)), torch.tensor(0))


def test_make_fx_keeps_no_size_that_it_has_read():
    q = ops.quantize(torch.ones(2), "int4")
    with pytest.raises(RuntimeError, match="quantized_repeat_interleave: make_fx"):
        make_fx(lambda counts: ops.quantized_repeat_interleave(q, counts, 0).codes())(torch.tensor([1, 2]))
    mean = make_fx(lambda src, index: ops.compat.segment_mean_coo(src, index))(torch.ones(3).long(), torch.arange(3))
    assert mean(torch.tensor([2, 4, 9]), torch.tensor([0, 0, 4])).tolist() == [3, 0, 0, 0, 9]


@every_call
def test_export_with_decompositions(call):
    inputs = tuple(inputs_of(call))
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        program = torch.export.export(Module(call.function), inputs, dynamic_shapes=all_sizes_free(inputs))
    assert_holds(program.run_decompositions().module(), call, (SIZE, 11))


def switch(index, x):
    return ops.switch(index, [torch.sin, lambda x: x * torch.tensor([2.0, 3.0]), torch.neg], (x,))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "inputs_at"),
    [
        *(pytest.param(call.function, call.inputs, id=call.name) for call in CALLS),
        pytest.param(switch, lambda size: (torch.tensor(size % 3), torch.randn(size, 2)), id="switch"),
    ],
)
def test_an_aot_inductor_package(function, inputs_at, tmp_path):
    inputs = tuple(inputs_at(SIZE))
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        program = torch.export.export(Module(function), inputs, dynamic_shapes=all_sizes_free(inputs))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    package = torch._inductor.aoti_load_package(path)
    for inputs in map(inputs_at, (SIZE, 11, 15)):
        assert_same(package(*inputs), function(*inputs))
