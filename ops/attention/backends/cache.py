"""How a KV cache is stored, and what its two ops ask of a back end.

Of `n` tokens, the first `coded(n)` are codes, in blocks of 32. A block of keys has a scale and an offset for each
channel, so a large channel costs the others nothing. Values have scales for each token. The newest 16 to 47 tokens are
floats. Both parts are ring buffers, so a sliding window moves no memory.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from autotune import Bucket

from . import MAX_DECODE_QUERIES

BLOCK = 32
RECENT = 64  # Slots for floats. It has 17 more than attention reads, so that many tokens can be taken back exactly.
FIRST_CODED = MAX_DECODE_QUERIES + BLOCK  # The shortest length that has codes.


def coded(length: Any) -> Any:
    """How many tokens are read from codes. The queries of a decoding step always find their own keys as floats."""
    beyond = length - MAX_DECODE_QUERIES
    return (beyond.clamp(min=0) if isinstance(beyond, Tensor) else max(beyond, 0)) // BLOCK * BLOCK


def most_tokens(end: int, span: int) -> int:
    """That a call of attention reads."""
    return (end + span - abs(end - span)) // 2  # `min` would give a plan two variants.


class Buffers(NamedTuple):
    """One layer's cache. Block `b` is at index `b % blocks`, and the floats of position `p` in slot `p % RECENT`.

    Codes are packed along their last dimension, low bits first. Integer codes are unsigned. A code stands for
    `code * scale + offset`. Symmetric values have no offset, and stand for `(code - centre) * scale`.
    Each eighth code of 4 bits has its top bit flipped. That is a word's sign bit, so the CPU decodes it with no shift.
    """

    key_codes: Tensor  # [batch, kv_heads, blocks, key features, BLOCK / packing]
    key_scales: Tensor  # [batch, kv_heads, blocks, 2, key features]: the scales, then the offsets.
    value_codes: Tensor  # [batch, kv_heads, blocks, BLOCK, value features / packing]
    value_scales: Tensor  # [batch, kv_heads, blocks, 1 or 2, groups, BLOCK]
    recent: Tensor  # [batch, kv_heads, slots, key features + value features], with up to RECENT slots.


class CacheLayout(NamedTuple):
    """All that is fixed about the buffers. The numbers of sequences, heads, blocks and slots are not."""

    encoding: str  # A format of `QTensor`. A signed one of up to 8 bits is stored as its unsigned twin.
    bits: int
    key_features: int
    value_features: int
    group: int  # The features of a value that share a scale.
    symmetric: bool  # Of the values.
    dtype: torch.dtype  # Of the floats.

    @property
    def packing(self) -> int:
        return max(8 // self.bits, 1)

    @property
    def groups(self) -> int:
        return -(-self.value_features // self.group)


class CacheWrite(NamedTuple):
    """The operands of a checked write. A kernel gets contiguous buffers, and tokens that are not empty."""

    buffers: Buffers
    keys: Tensor
    values: Tensor
    live: Tensor | None  # [batch, positions]. The other tokens are left out of the ranges of keys.
    position: Tensor | None  # The start, if only the device knows it.
    start: int
    limit: int  # On the number of tokens after the write.


class CacheProblem(NamedTuple):
    """All that a launcher of attention is specialised for."""

    device: torch.device
    dtype: torch.dtype
    group: int  # The heads that share one KV head.
    queries: int
    layout: CacheLayout
    mask_dtype: torch.dtype | None
    causal: bool

    @property
    def rows(self) -> int:
        """The queries of all heads that share one KV head."""
        return self.group * self.queries


class CacheOperands(NamedTuple):
    """The operands of a checked call of attention. A kernel gets contiguous buffers, and a query that is not empty."""

    query: Tensor
    buffers: Buffers
    mask: Tensor | None  # Broadcasts to [batch, heads, queries, columns].
    length: Tensor | None  # The number of tokens, if only the device knows it.
    end: int  # That number, or with `length` a bound on it.
    span: int  # Only so many of the last tokens are attended to.
    mask_start: int  # The position of the mask's first column.
    scale: float
    softcap: float | None
    sinks: Tensor | None


class CacheBackend(Protocol):
    def supports_cache(self, layout: CacheLayout, /) -> bool: ...

    def plan_cache_write(self, layout: CacheLayout, write: CacheWrite, /) -> Any:
        """The step that writes."""

    def plan_cache_attention(self, bucket: Bucket, problem: CacheProblem, operands: CacheOperands, /) -> Tensor:
        """The step that gives the result, as `[batch, queries, heads, value features]`."""
