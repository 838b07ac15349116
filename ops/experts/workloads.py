"""The workload lines of this family."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

import autotune

from .._core.dtypes import FLOATS, INDICES, INEXACT, INTEGERS, SCALES
from ..quantized import checks as quantized_checks
from ..quantized.formats import WHOLE
from ..quantized.qtensor import QTensor
from ..quantized.quantize import quantize
from ..routing.workloads import Route, check, skewed_index
from . import rows as row_ops
from .switch_linear import linear, switch_linear


@autotune.workload("switch_rows")
class SwitchRows:
    """One leaf of the operands or results, forward and backward. With `branches`, also the routing."""

    dtype: torch.dtype
    rows: int
    features: int
    k: int = 1
    branches: int | None = None
    gates_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        check(self, "rows features k branches", FLOATS, "gates_dtype")

    def nbytes(self) -> int:
        return self.rows * (self.k + 1) * (4 * self.features * self.dtype.itemsize + 64) + 16 * (self.branches or 0)

    def run(self, device: torch.device) -> None:
        rows = self.rows
        k = self.k
        if self.branches is not None:
            Route(rows=rows, k=k, branches=self.branches).run(device)
        order = skewed_index(rows, k, self.branches or 8, device).flatten().argsort(stable=True)
        inverse = order.argsort().view(rows, k)
        by_row = torch.rand(rows, self.features, device=device).to(self.dtype)
        by_position = row_ops.gather(by_row, None, order, inverse)
        row_ops.gather(by_position, None, inverse.flatten(), order.unsqueeze(1))
        if self.dtype in INEXACT:
            gates = torch.rand(rows, k, device=device).to(self.gates_dtype or self.dtype.to_real())
            row_ops.gather(by_row, gates, order, inverse)
            row_ops.combine(by_position, gates, order, inverse)
            row_ops.combine(by_position, None, order, inverse)
            row_ops.combine(by_position, None, inverse.flatten(), order.unsqueeze(1))
            row_ops.dot(by_row, by_position, order, inverse)


@contextlib.contextmanager
def _tf32(is_allowed: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if is_allowed else before
    try:
        yield
    finally:
        matmul.fp32_precision = before


@autotune.workload("switch_linear")
class SwitchLinear:
    """`shared_x` tells `[N, in]` from `[N, k, in]`. Where it or `gates` is left out, the line stands for both forms.

    The weight holds codes if there is a `format`, and otherwise floats of `weight_dtype`, as under autocast.
    """

    dtype: torch.dtype
    rows: int
    branches: int
    in_features: int
    out_features: int
    k: int = 1
    shared_x: bool | None = None
    gates: bool | None = None
    bias: bool = True
    backward: bool = True
    gates_dtype: torch.dtype | None = None
    index_dtype: torch.dtype = torch.int64
    transposed: bool = False
    misaligned: bool = False
    tf32: bool = False
    weight_dtype: torch.dtype | None = None
    format: str | None = None
    block_shape: tuple[int, ...] = (1, 1, WHOLE)
    scale_dtype: torch.dtype = torch.float32
    zero_point_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        check(self, "rows branches k in_features out_features", FLOATS, "dtype gates_dtype weight_dtype")
        check(self, "", SCALES, "scale_dtype")
        check(self, "", INDICES, "index_dtype")
        check(self, "", INTEGERS + FLOATS, "zero_point_dtype")
        if self.format is None:
            return
        try:
            format = quantized_checks.scheme("switch_linear", 3, True, self.format, self.block_shape, self.scale_dtype)
        except RuntimeError as error:
            raise ValueError(str(error)) from error
        if self.weight_dtype is not None:
            raise ValueError("weight_dtype is for floats, and cannot go with a format")
        if self.transposed and format.packing > 1:
            raise ValueError(f"{self.format} is packed along in_features, and cannot be transposed")

    def nbytes(self) -> int:
        by_entry = self.rows * self.k * (self.in_features + self.out_features + 16)
        weight = self.branches * (self.in_features + 1) * (self.out_features + 1)
        return 4 * (self.dtype.itemsize * by_entry + (self.weight_dtype or self.dtype).itemsize * weight)

    def _laid_out(self, data: Tensor) -> Tensor:
        lines = data.mT if self.transposed else data
        skipped = int(self.misaligned)
        lines = data.new_empty(skipped + data.numel())[skipped:].view(lines.shape).copy_(lines)
        return lines.mT if self.transposed else lines

    def _weight(self, device: torch.device) -> Tensor | QTensor:
        shape = (self.branches, self.out_features, self.in_features)
        floats = torch.randn(shape, dtype=self.weight_dtype or self.dtype, device=device)
        if self.format is None:
            return self._laid_out(floats).requires_grad_(self.backward)
        q = quantize(floats, self.format, block_shape=self.block_shape, scale_dtype=self.scale_dtype)
        zero_point = None if self.zero_point_dtype is None else torch.ones_like(q.scale, dtype=self.zero_point_dtype)
        q.scale.requires_grad_(self.backward and self.scale_dtype in FLOATS)
        return dataclasses.replace(q, data=self._laid_out(q.data), zero_point=zero_point)

    def run(self, device: torch.device) -> None:
        def random(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
            return torch.randn(shape, dtype=dtype or self.dtype, device=device, requires_grad=self.backward)

        rows = self.rows
        k = self.k
        index = skewed_index(rows, k, self.branches, device).to(self.index_dtype)
        weight = self._weight(device)
        bias = random(self.branches, self.out_features) if self.bias else None
        forms = ((True, False) if choice is None else (choice,) for choice in (self.shared_x, self.gates))
        for shared_x, gated in itertools.product(*forms):
            x = random(rows, self.in_features) if shared_x else random(rows, k, self.in_features)
            gates = random(rows, k, dtype=self.gates_dtype) if gated else None
            with torch.set_grad_enabled(self.backward), _tf32(self.tf32):
                if isinstance(weight, Tensor):  # The op itself, which takes floats of any dtype without autocast.
                    result = linear(index, x, weight, bias, gates)
                else:
                    result = switch_linear(index, x, weight, bias, gates=gates)
                if self.backward:
                    result.backward(torch.randn_like(result))
