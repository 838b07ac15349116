"""The workload lines of attention, and of the ops of a KV cache."""

from dataclasses import dataclass

import torch

import autotune

from ..quantized import checks
from ..quantized.qtensor import QTensor
from ..quantized.workloads import Checked, Line
from .attention import quantized_attention
from .backends import MAX_DECODE_QUERIES
from .backends.cache import BLOCK, RECENT, Buffers, CacheLayout, coded
from .cache_attention import cache_attention
from .cache_buffers import cache_layout, new_buffers
from .cache_write import cache_write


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


@dataclass(frozen=True, kw_only=True)
class _CacheLine(Checked):
    """A call on a cache of `tokens`, whose values have the features of its keys by default."""

    format: str
    batch: int = 1
    kv_heads: int
    tokens: int
    key_features: int
    value_features: int | None = None
    group_size: int | None = None
    symmetric: bool = True
    dtype: torch.dtype = torch.float32

    def layout(self) -> CacheLayout:
        checks.known_format("workload", self.format)
        features = (self.key_features, self.key_features if self.value_features is None else self.value_features)
        if min(*features, 1 if self.group_size is None else self.group_size) < 1:
            raise RuntimeError("workload: key_features, value_features and group_size must be at least 1")
        return cache_layout(self.format, self.group_size, self.symmetric, *features, self.dtype)

    def buffers(self, device: torch.device) -> Buffers:
        return new_buffers(self.layout(), self.batch, self.kv_heads, coded(self.tokens) // BLOCK, RECENT, device)

    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.buffers(torch.device("meta")))


@autotune.workload("cache_write")
@dataclass(frozen=True, kw_only=True)
class _CacheWrite(_CacheLine):
    """It writes the last `new_tokens`."""

    new_tokens: int = 1

    def nbytes(self) -> int:
        layout = self.layout()
        floats = self.batch * self.kv_heads * self.new_tokens * (layout.key_features + layout.value_features)
        return super().nbytes() + floats * self.dtype.itemsize

    def run(self, device: torch.device) -> None:
        layout = self.layout()
        keys, values = (
            torch.randn(self.batch, self.kv_heads, self.new_tokens, features, dtype=self.dtype, device=device)
            for features in (layout.key_features, layout.value_features)
        )
        cache_write(*self.buffers(device), keys, values, None, None, self.tokens, self.format, layout.group)


@autotune.workload("cache_attention")
@dataclass(frozen=True, kw_only=True)
class _CacheAttention(_CacheLine):
    """The query has the dtype of the cache, unless there is a `query_dtype`."""

    heads: int
    queries: int = 1
    query_dtype: torch.dtype | None = None

    def run(self, device: torch.device) -> None:
        buffers = self.buffers(device)
        for codes in (buffers.key_codes, buffers.value_codes):
            codes.random_(0x78)  # Finite in every format.
        # Scores of about 1 keep the softmax smooth, so that candidates agree although they round differently.
        largest = min(checks.known_format("workload", self.format).highest, 1 << 16)
        for scales in (buffers.key_scales, buffers.value_scales):
            scales.uniform_(0.5 / largest, 1 / largest)
        buffers.recent.normal_()
        shape = (self.batch, self.heads, self.queries, self.key_features)
        query = torch.randn(shape, dtype=self.query_dtype or self.dtype, device=device)
        tokens = self.tokens
        group = self.layout().group
        cache_attention(query, *buffers, None, None, tokens, tokens, 0, True, None, None, None, self.format, group)
