"""The workload line of `scatter`'s sums and means. The other functions are recorded as the ops that they chain."""

from typing import Literal

import torch

import autotune

from ..._core.dtypes import INDICES
from ...routing.workloads import check, read_as_scatters_do
from ...segments.workloads import Sizes
from .sums import scatter_sum


@autotune.workload("scatter")
class Scatter(Sizes):
    reduce: Literal["sum", "mean"]
    batch: int = 1
    groups: int = 1  # The ids of a row, each for `features` of its values.
    index_dtype: torch.dtype = torch.int64
    backward: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check(self, "", INDICES, "index_dtype")
        if self.groups < 1:
            raise ValueError(f"groups: expected at least 1, got {self.groups}")

    def nbytes(self) -> int:
        per_feature = 2 * self.rows * self.dtype.itemsize + 40 * self.segments
        return self.groups * (self.batch * self.features * per_feature + 40 * self.rows)

    def run(self, device: torch.device) -> None:
        read_as_scatters_do(device)
        lengths = self.skewed_offsets(self.segments, torch.device("cpu")).diff()
        picks = torch.randint(self.rows, (1, self.rows, self.groups))
        index = torch.repeat_interleave(lengths)[picks].to(device, self.index_dtype)
        src = self.normal((self.batch, self.rows, self.groups, self.features), device).requires_grad_(self.backward)
        with torch.enable_grad():
            output = scatter_sum("scatter", src, index, 1, None, self.segments, self.reduce)[0]
        if self.backward:
            output.backward(output.detach())
