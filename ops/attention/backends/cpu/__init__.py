"""The CPU back end: the decoding kernel with its candidate configs."""

from typing import Any

import torch
from torch import Tensor

from autotune import Bucket

from ...._core.backends import tuned_by
from ...._core.steps import step
from ...._cpu.simd import LANES
from ....quantized.formats import WHOLE
from .. import Cache, Layout, Operands, Problem, portable_cache
from ..cache import CacheLayout
from . import decode
from .staging import DTYPE_IDS, ZEROS
from .tile_products import reader_for

_ONE_BLOCK = 1 << 62
_CANDIDATES = tuple(map(decode.Config, (512, 128, 2048)))
_KERNEL = tuned_by("llvmlite", decode)("quantized_attention", decode.prepare, _CANDIDATES)


def supports(layout: Layout) -> bool:
    """Whether the features fill SIMD vectors, each of which has one scale."""
    block = layout.block_shape[3]
    has_whole_vectors = block == WHOLE or block >= layout.features or block % LANES == 0
    return layout.format.bits <= 8 and layout.features % LANES == 0 and has_whole_vectors


def _strided(tensor: Tensor | None, strides: tuple[int, ...] = ()) -> tuple[Any, ...]:
    """The fields of a `Strided`."""
    return ZEROS if tensor is None else (tensor.data_ptr(), DTYPE_IDS[tensor.dtype], strides or tensor.stride())


def _cache(cache: Cache, layout: Layout) -> tuple[Any, ...]:
    """The fields of the kernel's `_Cache`. Those that its reader implies are `None`, which costs a call nothing."""
    codes, scale, zero_point = cache
    block_shape = tuple(_ONE_BLOCK if block == WHOLE else block for block in layout.block_shape)
    is_shared = block_shape[:3] != (1, 1, 1)
    block = min(block_shape[3], layout.features)
    return (
        reader_for(layout.format.name, layout.features, block, zero_point is not None, is_shared),
        (codes.data_ptr(), 0, codes.stride()),
        _strided(scale),
        None if zero_point is None else _strided(zero_point),
        block_shape[:3] if is_shared else None,
    )


def plan(bucket: Bucket, problem: Problem, operands: Operands) -> Tensor:
    query, keys, values, mask, lengths, scale, softcap, sinks = operands
    batch, kv_heads, tokens, _ = keys[0].shape
    features = problem.values.features
    caches = (_cache(keys, problem.keys), _cache(values, problem.values))
    mask_strides = () if mask is None else operands.mask_strides()
    result = step(
        _KERNEL.bind(bucket, problem, (caches[0][0], caches[1][0])),
        query,
        (batch, query.size(1), problem.queries, features),
        (kv_heads * (problem.rows * features), problem.queries * features, features, 1),
        (0, 0, 0, tokens) if lengths is None else (lengths.data_ptr(), lengths.itemsize, lengths.stride(0), tokens),
        (_strided(query), *caches, _strided(mask, mask_strides), scale, 0.0 if softcap is None else softcap),
        (0, 0, 0) if sinks is None else (sinks.data_ptr(), DTYPE_IDS[sinks.dtype], sinks.stride(0)),
        batch * kv_heads * tokens * (features * (problem.rows + 2)),
    )
    return result if problem.dtype == torch.float32 else step(Tensor.to, result, problem.dtype)


def supports_cache(layout: CacheLayout) -> bool:
    return False


plan_cache_write = portable_cache.plan_cache_write
plan_cache_attention = portable_cache.plan_cache_attention
