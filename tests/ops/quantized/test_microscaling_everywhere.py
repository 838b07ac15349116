"""Every function that takes a `QTensor` gives under power-of-two scales what it gives under those scales as float32."""

import copy
import dataclasses
import inspect
import io

import pytest
import torch
from torch._export.serde import serialize
from torch.testing import assert_close

import ops
from autotune import workload_files
from tests.support.keys import keys_of

from .reference import E8M0, FLOAT4

SHAPE = (2, 2, 20, 64)
SCHEMES = [(FLOAT4, True), ("uint4", False), pytest.param("float8_e4m3fn", True, marks=pytest.mark.slow)]


def floats(q, *shape):
    return torch.linspace(-9, 9, torch.Size(shape).numel(), device=q.device).sin().view(shape)


def integers(q, *values):
    return torch.tensor(values, device=q.device)


def attended(q, queries):
    return ops.quantized_attention(floats(q, 2, 4, queries, 64), q, q, causal=True)


def multiplied(q, rows):
    index = torch.arange(rows, device=q.device) % 2
    return ops.switch_linear(index, floats(q, rows, 64), q[0])


def with_gradient(function, x):
    """The upstream gradient does not depend on the result, so both sides of a comparison get the same one."""
    result, backward = torch.func.vjp(function, x)
    return torch.cat([result.flatten(), backward(floats(result, *result.shape))[0].flatten()])


def written(q):
    """Zeros have the same value under either kind of scale."""
    q = q.clone()
    ops.quantize_into(q, torch.zeros(2, 2, 3, 64, device=q.device), 2, 5)
    return q


FUNCTIONS = {
    "dequantize": ops.dequantize,
    "dequantize, bfloat16": lambda q: ops.dequantize(q, torch.bfloat16),
    "dequantize_repeat": lambda q: ops.dequantize_repeat(q, 1, 2, 1, 2),
    "dequantize_repeat_interleave": lambda q: ops.dequantize_repeat_interleave(q, 3, 1),
    "dequantize_repeat_interleave, counts": lambda q: ops.dequantize_repeat_interleave(
        q, integers(q, 2, 1), 0, output_size=3
    ),
    "quantized_repeat": lambda q: ops.quantized_repeat(q[..., :40], 2, 1, 1, 2),
    "quantized_repeat_interleave": lambda q: ops.quantized_repeat_interleave(q, 3, 3),
    "quantized_index_select": lambda q: ops.quantized_index_select(q, 3, integers(q, 63, 0, 33)),
    "quantized_cat": lambda q: ops.quantized_cat([q, q], 2),
    "quantized_cat, other blocks": lambda q: ops.quantized_cat([q[..., 3:], q], 3),
    "quantized_unfold": lambda q: ops.quantized_unfold(q, 3, 24, 8),
    "empty_quantized": lambda q: ops.empty_quantized(q.shape, q).scale.float(),
    "quantize_into": written,
    "quantized_attention": lambda q: attended(q, 1),
    "quantized_attention, prefill": lambda q: attended(q, 20),
    "switch_linear": lambda q: multiplied(q, 2),
    "switch_linear, many rows": lambda q: multiplied(q, 80),
    "switch": lambda q: ops.switch(integers(q, 1)[0], [ops.dequantize, lambda q: -ops.dequantize(q)], (q,)),
}
GRADIENTS = {
    "quantized_attention's": lambda q: with_gradient(
        lambda x: ops.quantized_attention(x, q, q), floats(q, 2, 4, 2, 64)
    ),
    "switch_linear's": lambda q: with_gradient(
        lambda x: ops.switch_linear(integers(q, 1, 0, 1), x, q[0]), floats(q, 3, 64)
    ),
}
# Those whose kernels read or write scales.
KERNELS = ["dequantize", "quantize_into", "quantized_attention", "switch_linear", "switch_linear, many rows"]


def quantized(format=FLOAT4, symmetric=True, device="cpu"):
    torch.manual_seed(0)
    x = torch.randn(SHAPE) * 2.0 ** torch.randint(-3, 2, (*SHAPE[:-1], 1))
    with ops.use_backend("portable"):
        return ops.quantize(x, format, block_shape=(1, 1, 1, 32), symmetric=symmetric, scale_dtype=E8M0).to(device)


def values(result):
    return ops.dequantize(result) if isinstance(result, ops.QTensor) else result


def assert_right(result, function, q):
    assert not isinstance(result, ops.QTensor) or result.scale.dtype == E8M0
    actual = values(result).cpu()
    with ops.use_backend("portable"):
        expected = values(function(dataclasses.replace(q, scale=q.scale.float()).to("cpu")))
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_no_function_is_left_out():
    signatures = {name: inspect.signature(each) for name in ops.__all__ if inspect.isfunction(each := vars(ops)[name])}
    parameters = {name: str(list(signature.parameters.values())) for name, signature in signatures.items()}
    takers = {name for name, text in parameters.items() if "QTensor" in text or "Quantized" in text}
    assert {"dequantize", "quantized_cat", "switch_linear"} <= takers <= FUNCTIONS.keys()


@pytest.mark.parametrize(("format", "symmetric"), SCHEMES)
@pytest.mark.parametrize("name", FUNCTIONS | GRADIENTS)
def test_on_each_back_end(name, format, symmetric, backend, device):
    function = (FUNCTIONS | GRADIENTS)[name]
    q = quantized(format, symmetric, device)
    assert_right(function(q), function, q)


def check_kernels(device):
    q = quantized(device=device)
    for function in map(FUNCTIONS.get, KERNELS):
        assert_right(function(q), function, q)


@pytest.mark.slow
def test_in_compiled_kernels(run_compiled):
    run_compiled(check_kernels)


class Everything(torch.nn.Module):
    def forward(self, q):
        return {name: function(q) for name, function in FUNCTIONS.items()}


@pytest.mark.parametrize("tracer", ["export", pytest.param("inductor", marks=pytest.mark.slow)])
def test_traced(tracer, without_kernels, fresh_compiler):
    q = quantized()
    if tracer == "export":
        program = torch.export.export(Everything(), (q,))
        if E8M0 in serialize._TORCH_TO_SERIALIZE_DTYPE:  # torch 2.11 cannot save it.
            torch.export.save(program, file := io.BytesIO())
            program = torch.export.load(io.BytesIO(file.getvalue()))
        traced = program.module()
    else:
        traced = torch.compile(Everything(), fullgraph=True)
    for name, result in traced(q).items():
        assert_right(result, FUNCTIONS[name], q)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_mapped(name, without_kernels):
    q = quantized()

    def mapped(data, scale):
        return values(FUNCTIONS[name](dataclasses.replace(q, data=data, scale=scale)))

    scales = torch.stack([q.scale.float(), 2 * q.scale.float()]).to(E8M0)
    results = torch.vmap(mapped)(q.data.expand(2, *q.data.shape), scales)
    assert_right(results[1], FUNCTIONS[name], dataclasses.replace(q, scale=scales[1]))


def test_saved_and_copied(without_kernels):
    q = quantized()
    torch.save({"tensor": q, "state": ops.QBuffer(q).state_dict()}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    buffer = ops.QBuffer(q.to("meta")).to_empty(device="cpu")
    buffer.load_state_dict(loaded["state"])
    for each in (loaded["tensor"], buffer.q, copy.deepcopy(q), q.clone()):
        assert_right(each, lambda q: q, q)


@pytest.mark.parametrize("name", ["quantized_attention", "switch_linear"])
def test_a_power_of_two_has_no_gradient_and_a_zero_point_has_one(name, without_kernels):
    q = quantized("uint4", symmetric=False)

    def gradient(q):
        zero_point = q.zero_point.float().requires_grad_()
        return torch.autograd.grad(FUNCTIONS[name](dataclasses.replace(q, zero_point=zero_point)).sum(), zero_point)[0]

    assert_right(gradient(q), gradient, q)
    q.scale.requires_grad_()
    with pytest.raises(RuntimeError, match=f"{name}: .*cannot hold a gradient"):
        FUNCTIONS[name](q).sum().backward()


@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)
def test_recorded_lines_reach_the_same_keys(device, tmp_path, monkeypatch):
    q = quantized(device=device)

    def model():
        for name in (*KERNELS, "quantized_repeat_interleave", "quantized_cat"):
            FUNCTIONS[name](q)
        GRADIENTS["switch_linear's"](q)

    monkeypatch.setenv("FANOUT_RECORD", str(tmp_path / "lines"))
    recorded = keys_of(model)
    monkeypatch.delenv("FANOUT_RECORD")
    lines = workload_files.read([tmp_path / "lines"], 2**30)
    assert len(recorded) >= 4
    assert recorded <= set().union(*(keys_of(line.workload.run, device) for line in lines))
