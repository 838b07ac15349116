"""What a GPU changes: CUDA graphs, Inductor's Triton code, TensorFloat-32 and PyTorch's own quantized tensors.

Without a GPU, a part of each test is rehearsed in Triton's interpreter.
"""

import functools

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import ops
from autotune import gpus
from ops._core import backends, gpu
from tests.support.calls import Call

from .experts import reference
from .experts.test_switch_linear import layer, operands
from .segments.calls import by_indices, by_lengths
from .test_contract import CALLS, assert_same, gradients, inputs_of, ops_behind

HAS_GPU = torch.cuda.is_available()
on_triton = pytest.mark.parametrize(
    "backend", [pytest.param("triton", marks=[pytest.mark.gpu] * HAS_GPU)], indirect=True
)
every_call = pytest.mark.parametrize(
    "call", [call for call in CALLS if HAS_GPU or call.name == "segment_reduce-max"], ids=lambda call: call.name
)


@on_triton
@every_call
def test_opcheck(call, device):
    with ops.use_backend("auto"):
        forward, backward = ops_behind(call)
    for op, args in forward + backward:
        torch.library.opcheck(op, tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device), args))


@on_triton
@every_call
@pytest.mark.usefixtures("fresh_compiler")
def test_inductor_with_cuda_graphs(call, device):
    compiled = torch.compile(call.function, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # The second is recorded, and the others replay it on new values.
        torch.compiler.cudagraph_mark_step_begin()
        inputs = inputs_of(call, device=device, requires_grad=True)
        result = compiled(*inputs)
        expected = call.function(*inputs)
        assert_same(result, expected, rtol=1e-4, atol=1e-4)
        assert_same(gradients(result, inputs), gradients(expected, inputs), rtol=1e-4, atol=1e-4)


@on_triton
def test_tensorfloat32(device, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    index, *floats = operands(rows=40, widths=(64, 32), device=device)
    expected = reference.switch_linear(index.cpu(), *map(reference.wide, floats)).detach()
    assert_close(reference.wide(layer(index, *floats)), expected, rtol=0, atol=2**-9 * float(expected.abs().max()))


@on_triton
@pytest.mark.filterwarnings("ignore:.*quantized tensor creation functions")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32], ids=str)
def test_native_quantized_tensors(dtype, device):
    x, scales, zero_points = (part.to(device) for part in (torch.rand(3, 40), torch.rand(3) + 0.1, torch.arange(3)))
    for native in (
        torch.quantize_per_tensor(x, 0.1, 1, dtype),
        torch.quantize_per_channel(x, scales.double(), zero_points, 0, dtype),
    ):
        result = ops.quantized_repeat(native, 2, 3)
        assert (result.dtype, result.device) == (dtype, native.device)
        assert_close(result.dequantize(), native.dequantize().repeat(2, 3), rtol=0, atol=0)
        assert_close(ops.dequantize(native), native.dequantize())


def in_plain_torch(dtype, kind):
    def function(data, lengths):
        output = ops.segment_reduce(data.to(dtype), kind, lengths=lengths, initial=2)
        return output.real if dtype.is_complex else output

    return Call(f"{kind} of {dtype}", function, by_lengths, differentiable=dtype.is_complex)


PLAIN = [
    in_plain_torch(torch.complex64, "prod"),
    in_plain_torch(torch.complex64, "sum"),
    in_plain_torch(torch.int32, "max"),
]


@pytest.mark.parametrize("call", CALLS + PLAIN, ids=lambda call: call.name)
def test_in_a_cuda_graph_no_op_reads_values_on_the_host(call, monkeypatch):
    """Runs the real implementations as if in a capture, on meta tensors: those have no values to read."""
    forward, backward = ops_behind(call)
    monkeypatch.setattr(gpus, "is_capturing", lambda tensor: True)
    monkeypatch.setattr(backends, "_triton_takes", lambda tensor: True)
    monkeypatch.setattr(gpu.launch.Launcher, "__call__", lambda *args, **constants: None)
    with ops.use_backend("triton"), torch.no_grad():
        for op, args in forward + backward:
            if torch.Tag.cudagraph_unsafe not in op.tags:
                on_meta = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args)
                op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *on_meta)


@pytest.mark.skipif(HAS_GPU, reason="a failed assertion would end this process's use of the GPU")
def test_in_a_cuda_graph_values_are_asserted_on_the_device(monkeypatch):
    """`tests/cuda/test_stand_in.py` has the same for the kernels."""
    monkeypatch.setattr(gpus, "is_capturing", lambda tensor: True)
    data, indices = by_indices(7)
    with ops.use_backend("portable"):
        with pytest.raises(RuntimeError, match="invalid segment lengths"):
            ops.segment_reduce(data, "sum", lengths=torch.tensor([1, 2]))
        with pytest.raises(RuntimeError, match="invalid segment indices"):
            ops.segment_reduce(data, "sum", indices=indices.flip(0), num_segments=7)
    with pytest.raises(RuntimeError, match="codes must lie in the range of int4"):
        ops.QTensor.from_codes(torch.tensor([8]), torch.ones(1), format="int4", block_shape=(-1,))


def test_the_op_that_always_syncs_is_kept_out_of_cuda_graphs():
    assert torch.Tag.cudagraph_unsafe in torch.ops.fanout.run_markers.default.tags


@pytest.mark.skipif(HAS_GPU, reason="the fixture has already done this")
def test_results_on_a_gpu_are_poisoned():
    from tests.support.poison import poisoned_memory

    with poisoned_memory(on_gpu=True):
        assert torch.ones(1).new_empty(5, dtype=torch.uint8).tolist() == [255] * 5
        assert torch.empty(5, dtype=torch.int32).tolist() == [2**31 - 1] * 5
