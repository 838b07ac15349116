"""The Triton back end: the decoding kernels with their candidate configs, and the kernel that writes a KV cache."""

from typing import Any

import torch
from torch import Tensor

from autotune import Bucket

from ..._core.backends import tuned_by
from ..._core.gpu import attention as kernels
from ..._core.steps import step
from ...quantized.backends.source import plan_bytes
from ...quantized.formats import FORMATS, WHOLE
from . import Cache, Layout, Operands, Problem, broadcast_strides
from .cache import BLOCK, CacheLayout, CacheOperands, CacheProblem, CacheWrite, most_tokens

_ONE_BLOCK = 1 << 30
_INT32_REACH = 1 << 30
_CANDIDATES = (
    kernels.tiles.Config(tile=64, programs=512, num_warps=4),
    kernels.tiles.Config(tile=64, programs=256, num_warps=4),
    kernels.tiles.Config(tile=128, programs=256, num_warps=8),
    kernels.tiles.Config(tile=32, programs=1024, num_warps=4),
    kernels.tiles.Config(tile=32, programs=1024, num_warps=2),
)


def _is_aligned(codes: Tensor, strides: tuple[int, ...] = ()) -> bool:
    """Whether the kernel may load the codes as words."""
    return sum(each % kernels.codes.WORD_BYTES for each in (codes.data_ptr(), *strides)) == 0


def _kernel_layout(layout: Layout, codes: Tensor) -> kernels.decode.Layout:
    return kernels.decode.Layout(
        format=layout.format.name,
        bits=layout.format.bits,
        features=layout.features,
        block_shape=tuple(_ONE_BLOCK if block == WHOLE else min(block, _ONE_BLOCK) for block in layout.block_shape),
        scale_dtypes=tuple(dtype for dtype in (layout.scale_dtype, layout.zero_point_dtype) if dtype is not None),
        is_aligned=_is_aligned(codes, codes.stride()[:3]),
    )


def _cache_layout(layout: CacheLayout) -> kernels.cache_layout.Layout:
    format = FORMATS[layout.encoding]
    sizes = (layout.key_features, layout.value_features, layout.group, layout.symmetric)
    return kernels.cache_layout.Layout(format.name, format.bits, format.mantissa, format.centre, format.highest, *sizes)


def _queries(problem: Problem | CacheProblem) -> kernels.tiles.Queries:
    return kernels.tiles.Queries(problem.device, problem.dtype, problem.rows, problem.mask_dtype, problem.causal)


def _prepare(
    config: kernels.tiles.Config,
    problem: Problem,
    layouts: tuple[kernels.decode.Layout, kernels.decode.Layout],
    has_lengths: bool,
    is_huge: bool,
) -> kernels.decode.Attend:
    return kernels.decode.prepare(config, _queries(problem), *layouts, has_lengths=has_lengths, is_huge=is_huge)


def _prepare_cache(
    config: kernels.tiles.Config, problem: CacheProblem, is_aligned: bool, is_huge: bool
) -> kernels.cache.Attend:
    return kernels.cache.prepare(
        config, _queries(problem), _cache_layout(problem.layout), is_aligned=is_aligned, is_huge=is_huge
    )


_KERNEL = tuned_by("triton", kernels)("quantized_attention", _prepare, _CANDIDATES)
_CACHE_KERNEL = tuned_by("triton", kernels)("cache_attention", _prepare_cache, _CANDIDATES)


def supports(layout: Layout) -> bool:
    return layout.format.bits <= 8 and layout.features <= kernels.tiles.MAX_FEATURES


def supports_cache(layout: CacheLayout) -> bool:
    """Each group of a value must start on a byte."""
    is_aligned = layout.groups == 1 or layout.group % layout.packing == 0
    features = max(layout.key_features, layout.value_features)
    return layout.bits <= 8 and features <= kernels.tiles.MAX_FEATURES and is_aligned


def _plan_cache(cache: Cache) -> tuple[tuple[Tensor, ...], tuple[tuple[int, ...], ...]]:
    """Its tensors and their strides. Not every GPU has the float8 types, so the kernel decodes their bytes."""
    parts = [part for part in cache if part is not None]
    return tuple(plan_bytes(part, part.dtype) for part in parts), tuple(part.stride() for part in parts)


def _plan_mask(mask: Tensor | None, codes: Tensor, byte_dtype: torch.dtype) -> Tensor:
    """Without a mask the kernel gets `codes`, and does not read them. So a boolean mask needs no new compilation."""
    if mask is None:
        return codes
    return step(Tensor.view, mask, byte_dtype) if mask.dtype == torch.bool else mask


def _softmax(operands: Operands | CacheOperands) -> kernels.split_k.Softmax:
    return operands.scale, operands.softcap, None if operands.sinks is None else operands.sinks.contiguous()


def plan(bucket: Bucket, problem: Problem, operands: Operands) -> Tensor:
    query, keys, values, mask, lengths, *_ = operands
    _, kv_heads, tokens, _ = keys[0].shape
    key_tensors, key_strides = _plan_cache(keys)
    value_tensors, value_strides = _plan_cache(values)
    mask_tensor = _plan_mask(mask, key_tensors[0], torch.int8 if keys[0].dtype == torch.int8 else torch.uint8)
    mask_strides = (0, 0, 0, 1) if mask is None else broadcast_strides(mask)
    token_strides = mask_strides[3] + sum(strides[2] for strides in (*key_strides, *value_strides))
    layouts = (_kernel_layout(problem.keys, keys[0]), _kernel_layout(problem.values, values[0]))
    launch: kernels.decode.Attend = _KERNEL.bind(
        bucket, problem, layouts, lengths is not None, tokens * token_strides >= _INT32_REACH
    )
    return step(
        launch,
        query,
        (key_tensors, value_tensors, mask_tensor, None if lengths is None else lengths.contiguous()),
        (query.stride(), key_strides, value_strides, mask_strides),
        (*query.shape[:3], kv_heads, tokens),
        int(mask is not None),
        _softmax(operands),
    )


def plan_cache_attention(bucket: Bucket, problem: CacheProblem, operands: CacheOperands) -> Tensor:
    query, buffers, mask, length, end, span, mask_start, *_ = operands
    _, kv_heads, slots, width = buffers.recent.shape
    blocks = buffers.key_scales.size(2)
    mask_strides = (0, 0, 0, 1) if mask is None else broadcast_strides(mask)
    reach = blocks * (2 * BLOCK * width) + end * (mask_strides[3] + 1)
    is_aligned = _is_aligned(buffers.key_codes) and _is_aligned(buffers.value_codes)
    launch: kernels.cache.Attend = _CACHE_KERNEL.bind(bucket, problem, is_aligned, reach >= _INT32_REACH)
    return step(
        launch,
        query,
        (*buffers, _plan_mask(mask, buffers.key_codes, torch.uint8), length, query.stride(), mask_strides),
        (blocks, slots, end, span, mask_start, int(mask is not None)),
        (*query.shape[:3], kv_heads, most_tokens(end, span)),
        _softmax(operands),
    )


def plan_cache_write(layout: CacheLayout, write: CacheWrite) -> Any:
    buffers, keys, values, live, position, start, limit = write
    batch, kv_heads, slots, _ = buffers.recent.shape
    count = keys.size(2)
    launcher = kernels.write.prepare(_cache_layout(layout), asserts_start=position is not None)
    return step(
        launcher,
        batch * kv_heads * (count // BLOCK + 1),
        *buffers,
        keys,
        values,
        _plan_mask(live, buffers.key_codes, torch.uint8),
        keys.stride(),
        values.stride(),
        (0, 1, 0) if live is None else (*live.stride(), live.size(1)),
        kv_heads,
        buffers.key_scales.size(2),
        slots,
        start if position is None else position,
        count,
        limit,
    )
