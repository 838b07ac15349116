"""The workload line of attention."""

from dataclasses import dataclass

import torch

import autotune

from ..quantized import checks
from ..quantized.qtensor import QTensor
from ..quantized.workloads import Line
from .attention import quantized_attention
from .backends import MAX_DECODE_QUERIES


class _Values(Line):
    def call(self, device: torch.device) -> QTensor:
        return self.operand(self.shape, device)


@autotune.workload("quantized_attention")
@dataclass(frozen=True, kw_only=True)
class _Attention(Line):
    """The values are like the keys, unless there is a `values_format`."""

    heads: int
    queries: int = 1
    dtype: torch.dtype = torch.float32
    values_format: str | None = None
    values_shape: tuple[int, ...] | None = None
    values_block_shape: tuple[int, ...] | None = None
    values_scale_dtype: torch.dtype = torch.float32
    values_zero_point_dtype: torch.dtype | None = None

    def nbytes(self) -> int:
        return super().nbytes() + self.values(torch.device("meta")).nbytes

    def values(self, device: torch.device) -> QTensor:
        if self.values_format is None:
            return self.operand(self.shape, device)
        line = _Values(
            format=self.values_format,
            shape=self.values_shape or self.shape,
            block_shape=self.values_block_shape,
            scale_dtype=self.values_scale_dtype,
            zero_point_dtype=self.values_zero_point_dtype,
        )
        return line.call(device)

    def call(self, device: torch.device) -> torch.Tensor:
        keys = self.operand(self.shape, device)
        values = self.values(device)
        query = torch.randn(*self.shape[:1], self.heads, self.queries, *self.shape[3:], dtype=self.dtype, device=device)
        # Scores of about 1 keep the softmax smooth, so that candidates agree although they round differently.
        largest = min(checks.known_format("workload", self.format).highest, 1 << 16)
        scale = 1 / (largest * max(query.size(-1), 1) ** 0.5)
        is_prefill = self.queries > MAX_DECODE_QUERIES and len(self.shape) == 4  # It reaches a kernel by its lengths.
        lengths = torch.full(self.shape[:1], self.shape[2], device=device) if is_prefill else None
        return quantized_attention(query, keys, values, scale=scale, lengths=lengths)
