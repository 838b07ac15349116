"""The workload lines of this family."""

import itertools

import torch
from torch import Tensor

import autotune

from .._core.dtypes import FLOATS, INDICES, INEXACT
from ..routing.workloads import Route, check, skewed_index
from . import api
from . import rows as row_ops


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
        rows, k = self.rows, self.k
        if self.branches is not None:
            Route(rows=rows, k=k, branches=self.branches).run(device)
        order = skewed_index(rows, k, self.branches or 8, device).flatten().argsort(stable=True)
        inverse = order.argsort().view(rows, k)
        by_row = torch.rand(rows, self.features, device=device).to(self.dtype)
        by_place = row_ops.gather(by_row, None, order, inverse)
        row_ops.gather(by_place, None, inverse.flatten(), order.unsqueeze(1))
        if self.dtype in INEXACT:
            gates = torch.rand(rows, k, device=device).to(self.gates_dtype or self.dtype.to_real())
            row_ops.gather(by_row, gates, order, inverse)
            row_ops.combine(by_place, gates, order, inverse)
            row_ops.combine(by_place, None, order, inverse)
            row_ops.combine(by_place, None, inverse.flatten(), order.unsqueeze(1))
            row_ops.dot(by_row, by_place, order, inverse)


@autotune.workload("switch_linear")
class SwitchLinear:
    """`shared_x` tells `[N, in]` from `[N, k, in]`. Where it or `gates` is left out, the line stands for both forms."""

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

    def __post_init__(self) -> None:
        check(self, "rows branches k in_features out_features", FLOATS, "dtype gates_dtype")
        check(self, "", INDICES, "index_dtype")

    def nbytes(self) -> int:
        by_entry = self.rows * self.k * (self.in_features + self.out_features + 16)
        return 4 * self.dtype.itemsize * (by_entry + self.branches * (self.in_features + 1) * (self.out_features + 1))

    def run(self, device: torch.device) -> None:
        def random(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
            return torch.randn(shape, dtype=dtype or self.dtype, device=device, requires_grad=self.backward)

        rows, k = self.rows, self.k
        index = skewed_index(rows, k, self.branches, device).to(self.index_dtype)
        weight = random(self.branches, self.out_features, self.in_features)
        bias = random(self.branches, self.out_features) if self.bias else None
        forms = ((True, False) if choice is None else (choice,) for choice in (self.shared_x, self.gates))
        for shared_x, gated in itertools.product(*forms):
            x = random(rows, self.in_features) if shared_x else random(rows, k, self.in_features)
            gates = random(rows, k, dtype=self.gates_dtype) if gated else None
            with torch.set_grad_enabled(self.backward):
                result = api.switch_linear(index, x, weight, bias, gates=gates)
            if self.backward:
                result.backward(torch.randn_like(result))
