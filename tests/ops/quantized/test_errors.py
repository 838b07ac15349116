"""Bad input gets the error that ATen would raise, which names the op and the argument."""

import dataclasses

import pytest
import torch

import ops
from ops import QTensor
from tests.conftest import HAS_GPU
from tests.support.process import python

from .reference import random_qtensor

CODES = torch.zeros(4, 6, dtype=torch.int8)
ONE = torch.ones(1, 1)
WHOLE = (-1, -1)
tensor = torch.tensor


class Foreign(torch.Tensor):
    """As torchao's quantized tensors, which have a float dtype."""


def from_codes(codes=CODES, scale=ONE, zero_point=None, format="int8", block_shape=WHOLE):
    return QTensor.from_codes(codes, scale, zero_point, format=format, block_shape=block_shape)


def from_packed(data, shape):
    return QTensor.from_packed(data, ONE, format="int4", block_shape=WHOLE, shape=shape)


def interleave(q, repeats, **options):
    return ops.quantized_repeat_interleave(q, repeats, 0, **options)


BAD_CALLS = [
    (lambda q: from_codes(format="int3"), RuntimeError, "unknown format 'int3'; expected one of int8, uint8"),
    (lambda q: from_codes(format=torch.int8), TypeError, "format must be a str"),
    (lambda q: from_codes(block_shape=(1, 4)), RuntimeError, r"scale has shape \[1, 1\], expected \[4, 2\]"),
    (lambda q: from_codes(zero_point=torch.ones(4, 1)), RuntimeError, r"zero_point has shape \[4, 1\], expected"),
    (lambda q: from_codes(block_shape=(-1,)), RuntimeError, "block_shape is .* expected 2 entries"),
    (lambda q: from_codes(block_shape=(0, -1)), RuntimeError, "block_shape is .* expected positive"),
    (lambda q: from_codes(block_shape=(-2, -1)), RuntimeError, "block_shape is .* expected positive"),
    (lambda q: from_codes(block_shape=4), TypeError, "block_shape must be a tuple or list"),
    (lambda q: from_codes(scale=1.0), TypeError, "scale must be a Tensor, got float"),
    (lambda q: from_codes(scale=ONE.long()), RuntimeError, "scale has dtype torch.int64"),
    (lambda q: from_codes(scale=ONE.to("meta")), RuntimeError, "scale is on meta"),
    (lambda q: from_codes(CODES.float()), RuntimeError, "codes has dtype torch.float32"),
    (lambda q: from_codes(CODES.to_sparse()), RuntimeError, "codes must be a dense tensor"),
    (lambda q: from_codes(format="float8_e5m2"), RuntimeError, "expected torch.float8_e5m2"),
    (lambda q: from_codes(CODES + 8, format="int4"), RuntimeError, "holds 8, .* expected -8 to 7"),
    (lambda q: from_codes(CODES - 1, format="uint8"), RuntimeError, "holds -1, .* expected 0 to 255"),
    (lambda q: from_codes(CODES.long() + 2**31, format="int32"), RuntimeError, "outside the range of int32"),
    (lambda q: from_packed(q.data, (4, 7)), RuntimeError, r"data has shape \[4, 3\], expected \[4, 4\]"),
    (lambda q: from_packed(CODES, (4, 12)), RuntimeError, "data has dtype torch.int8, expected torch.uint8"),
    (lambda q: QTensor.from_torch(ONE), TypeError, "native must be a quantized tensor"),
    (lambda q: q.to_torch(), RuntimeError, "PyTorch has no dtype for int4"),
    (lambda q: q.to(torch.float16), TypeError, "device must be a device"),
    (lambda q: ops.quantize(CODES), RuntimeError, "quantize: x has dtype torch.int8"),
    (lambda q: ops.quantize(ONE, "nf4"), RuntimeError, "quantize: unknown format 'nf4'"),
    (lambda q: ops.quantize(ONE, "float8_e5m2", symmetric=False), RuntimeError, "needs an integer format"),
    (lambda q: ops.quantize(ONE, symmetric="no"), TypeError, "symmetric must be a bool"),
    (lambda q: ops.quantize(tensor(1.0), "int4"), RuntimeError, "packed along the last dimension"),
    (lambda q: ops.dequantize(ONE), TypeError, "dequantize: q must be a QTensor"),
    (lambda q: ops.dequantize(q, torch.int32), RuntimeError, "dequantize: dtype is torch.int32"),
    (lambda q: ops.dequantize(q, "float32"), TypeError, "dtype must be a torch.dtype"),
    (lambda q: ops.quantized_repeat(dataclasses.replace(q, scale=ONE), 1, 1), RuntimeError, "scale has shape"),
    (lambda q: ops.quantized_repeat(q, 2), RuntimeError, r"quantized_repeat: repeats is \[2\], expected at least 2"),
    (lambda q: ops.quantized_repeat(q, 2, -1), RuntimeError, "repeats must not be negative, got -1"),
    (lambda q: ops.quantized_repeat(q, 2, 1.5), TypeError, "each entry of repeats must be an int, got float"),
    (lambda q: ops.quantized_repeat(q, 2**62, 1), RuntimeError, r"expected fewer than 2\*\*60"),
    (lambda q: ops.quantized_repeat(q, 2**70, 1), RuntimeError, "repeats .* expected an int64"),
    (lambda q: ops.quantized_repeat(q, 2**40, 2**40), RuntimeError, "overflow"),
    (lambda q: ops.dequantize_repeat(q, 2), RuntimeError, "dequantize_repeat: repeats is"),
    (lambda q: interleave(q, -1), RuntimeError, "repeats must not be negative"),
    (lambda q: interleave(q, [1, 2]), TypeError, "repeats must be an int, got list"),
    (lambda q: interleave(q, 2, output_size=7), RuntimeError, "output_size is 7, expected 8"),
    (lambda q: interleave(q, tensor([1, 2])), RuntimeError, "repeats has 2 counts, expected 1 or .* 4"),
    (lambda q: interleave(q, torch.ones(4)), RuntimeError, "repeats has dtype torch.float32"),
    (lambda q: interleave(q, tensor([900, -899, 0, 1]), output_size=2), RuntimeError, "not be negative, got -899"),
    (lambda q: interleave(q, tensor([1, 1, 1, 1]), output_size=3), RuntimeError, "expected the sum of repeats, 4"),
    (lambda q: interleave(q, tensor([2**62] * 4)), RuntimeError, "the sum of repeats overflows"),
    (lambda q: interleave(q.to("meta"), tensor([1] * 4, device="meta")), RuntimeError, "needs output_size"),
    (lambda q: torch.vmap(lambda r: interleave(q, r).data)(tensor([[1] * 4])), RuntimeError, "needs output_size"),
    (lambda q: ops.dequantize_repeat_interleave(q, 2, 2), IndexError, "dim is 2, expected -2 to 1"),
    (lambda q: ops.quantized_index_select(q, -3, tensor([0])), IndexError, "dim is -3, expected -2 to 1"),
    (lambda q: ops.quantized_index_select(q, 0, [0]), TypeError, "index must be a Tensor"),
    (lambda q: ops.quantized_index_select(q, 0, tensor([[0]])), RuntimeError, "at most one dimension"),
    (lambda q: ops.quantized_index_select(interleave(q, 0), 0, tensor([0])), IndexError, "dimension 0 has size 0"),
    (lambda q: ops.quantized_cat([], 0), RuntimeError, "qs is empty"),
    (lambda q: ops.quantized_cat(q, 0), TypeError, "qs must be a tuple or list"),
    (lambda q: ops.quantized_cat([q, ONE], 0), TypeError, r"qs\[1\] must be a QTensor"),
    (lambda q: ops.quantized_cat([q, from_codes()], 0), RuntimeError, r"qs\[1\] is int8 .* expected int4"),
    (
        lambda q: ops.quantized_cat([q, from_packed(q.data, (4, 5))], 0),
        RuntimeError,
        r"shape \[4, 5\], expected \[4, 6",
    ),
    (
        lambda q: ops.quantized_cat([q, ops.quantize(torch.ones(4), "int4")], 1),
        RuntimeError,
        r"qs\[1\] has shape \[4\]",
    ),
    (lambda q: ops.quantized_cat([q, q.to("meta")], 0), RuntimeError, r"qs\[1\] is on meta"),
    (lambda q: ops.quantized_unfold(q, 1, 7, 1), RuntimeError, "size is 7, expected 0 to 6"),
    (lambda q: ops.quantized_unfold(q, 1, 2, 0), RuntimeError, "step is 0, expected at least 1"),
    (lambda q: ops.quantized_unfold(q, 2, 2, 1), IndexError, "dimension is 2"),
    (lambda q: ops.empty_quantized([4, -1], q), RuntimeError, "size must not be negative"),
    (lambda q: ops.dequantize_repeat(q, *[2**33] * 3), RuntimeError, "dequantize_repeat: .*8589934592"),
    (lambda q: QTensor.from_torch(ONE.as_subclass(Foreign)), TypeError, "got Foreign; .*QTensor.from_codes"),
    (lambda q: ops.dequantize(ONE.as_subclass(Foreign)), TypeError, "dequantize: .*got Foreign; .*QTensor.from_codes"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[message for *_, message in BAD_CALLS])
def test_bad_input(call, error, message):
    q = random_qtensor("int4", (4, 6), (1, 4))
    with pytest.raises(error, match=message):
        call(q)


@pytest.mark.parametrize(("dim", "bad"), [(0, 4), (0, -1), (1, 5), (1, 2**40)])
def test_an_index_out_of_range(dim, bad, device):
    if device.type != "cpu":
        pytest.skip("on a GPU it is an assertion, which ends the process's use of the device")
    q = random_qtensor("int4", (4, 5), (1, 4))  # Column 5 lies in the padding of a byte that exists.
    with pytest.raises(IndexError, match=f"quantized_index_select: index {bad} is out of range for dimension {dim}"):
        ops.quantized_index_select(q, dim, tensor([0, bad]))


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_an_index_out_of_range_is_an_assertion_on_a_gpu():
    select = (
        "ops.quantized_index_select(ops.quantize(torch.ones(4, device='cuda')), 0, torch.tensor([4], device='cuda'))"
    )
    done = python("-c", f"import torch, ops; {select}; torch.cuda.synchronize()", check=False)
    assert done.returncode != 0
    assert "index out of range" in done.stdout + done.stderr
