"""Layers that differ in what the grouped GEMM is compiled for."""

import contextlib
from typing import NamedTuple

import torch

import ops
from tests.ops.experts.test_switch_linear import operands

F16 = torch.float16
BF16 = torch.bfloat16
F32 = torch.float32
F64 = torch.float64
PRODUCTS = ("multiply_rows", "sum_outer_products")
# Among the candidates of `switch_linear`.
DEFAULT = 0
PERSISTENT = 5
SPLIT = 6
GEMV = 7
CANDIDATES = 8


class Case(NamedTuple):
    dtype: torch.dtype = BF16
    widths: tuple = (512, 256)
    scheme: tuple = ()  # A format and a block shape. The unsigned formats get zero points.
    scale_dtype: torch.dtype = F32
    is_transposed: bool = False
    is_misaligned: bool = False
    is_tf32: bool = False
    is_autocast: bool = False
    gates_dtype: torch.dtype | None = None

    def operands(self, rows, branches, device=None):
        """The index, `x`, the weight, the bias and the gates."""
        dtype = F32 if self.is_autocast else self.dtype
        index, x, weight, bias, gates = operands(rows=rows, branches=branches, widths=self.widths, dtype=dtype)
        weight = weight.detach().to(device)
        if self.scheme:
            format, block_shape = self.scheme
            with ops.use_backend("portable"):  # Blocks differ in size, so that a wrong scale shows.
                values = weight.float() * 2 ** torch.rand(weight.shape, device=device).mul(2)
                options = {"block_shape": block_shape, "symmetric": format[0] != "u", "scale_dtype": self.scale_dtype}
                q = ops.quantize(values, format, **options)
            weight = ops.QTensor(self._laid_out(q.data), q.scale, q.zero_point, format, block_shape, q.padding)
        else:
            weight = self._laid_out(weight).requires_grad_()
        floats = (x.to(self.dtype), bias.to(self.dtype), gates.to(self.gates_dtype or self.dtype))
        x, bias, gates = (each.detach().to(device) for each in floats)
        x = misaligned(x) if self.is_misaligned else x
        return index.to(device), x.requires_grad_(), weight, bias.requires_grad_(), gates.requires_grad_()

    def _laid_out(self, data):
        lines = data.mT.contiguous() if self.is_transposed else data
        lines = misaligned(lines) if self.is_misaligned else lines
        return lines.mT if self.is_transposed else lines

    def call(self, index, x, weight, bias, gates):
        with torch.autocast(x.device.type, BF16, enabled=self.is_autocast):
            return ops.switch_linear(index, x, weight, bias, gates=gates)


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@contextlib.contextmanager
def tf32(is_allowed=True):
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if is_allowed else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


CASES = {
    "bfloat16": Case(),
    "float16": Case(F16),
    "float32": Case(F32),
    "tf32": Case(F32, is_tf32=True),
    "float64 with bfloat16 gates": Case(F64, gates_dtype=BF16),
    "transposed": Case(is_transposed=True),
    "multiples of 8": Case(widths=(328, 264)),
    "odd widths": Case(widths=(333, 131)),
    "misaligned": Case(is_misaligned=True),
    "autocast": Case(is_autocast=True),
    "int8 per channel": Case(scheme=("int8", (1, 1, -1))),
    "int4 in groups": Case(scheme=("int4", (1, 1, 128))),
    "uint4 in small groups": Case(F16, scheme=("uint4", (1, 1, 32))),
    "uint2 in ragged blocks": Case(widths=(333, 131), scheme=("uint2", (2, 5, 24))),
    "uint8 per element": Case(scheme=("uint8", (1, 1, 1))),
    "float8 in squares": Case(scheme=("float8_e4m3fn", (1, 128, 128))),
    "MXFP4": Case(scheme=("float4_e2m1fn", (1, 1, 32)), scale_dtype=torch.float8_e8m0fnu),
    "transposed float8 per input": Case(scheme=("float8_e5m2", (1, -1, 1)), is_transposed=True),
    "uint4 for float32": Case(F32, scheme=("uint4", (1, 1, 64))),
    "int32 per tensor for float32": Case(F32, scheme=("int32", (-1, -1, -1))),
    "int8 for float64": Case(F64, scheme=("int8", (1, 1, -1))),
}
