"""The Triton back end: the decoding kernel with its candidate configs."""

import torch
from torch import Tensor

from autotune import Bucket

from ..._core.backends import tuned_by
from ..._core.gpu import attention as kernels
from ..._core.steps import step
from ...quantized.formats import WHOLE
from . import Cache, Layout, Operands, Problem, portable_cache
from .cache import CacheLayout

_ONE_BLOCK = 1 << 30
_INT32_REACH = 1 << 30
_CANDIDATES = (
    kernels.decode.Config(tile=64, programs=512, num_warps=4),
    kernels.decode.Config(tile=64, programs=256, num_warps=4),
    kernels.decode.Config(tile=128, programs=256, num_warps=8),
    kernels.decode.Config(tile=32, programs=1024, num_warps=4),
    kernels.decode.Config(tile=32, programs=1024, num_warps=2),
)


def _kernel_layout(layout: Layout) -> kernels.decode.Layout:
    return kernels.decode.Layout(
        format=layout.format.name,
        bits=layout.format.bits,
        features=layout.features,
        block_shape=tuple(_ONE_BLOCK if block == WHOLE else min(block, _ONE_BLOCK) for block in layout.block_shape),
        scale_dtypes=tuple(dtype for dtype in (layout.scale_dtype, layout.zero_point_dtype) if dtype is not None),
    )


def _prepare(
    config: kernels.decode.Config, problem: Problem, has_lengths: bool, is_huge: bool
) -> kernels.decode.Attend:
    return kernels.decode.prepare(
        config,
        device=problem.device,
        dtype=problem.dtype,
        rows=problem.rows,
        key_layout=_kernel_layout(problem.keys),
        value_layout=_kernel_layout(problem.values),
        mask_dtype=problem.mask_dtype,
        causal=problem.causal,
        has_lengths=has_lengths,
        is_huge=is_huge,
    )


_KERNEL = tuned_by("triton", kernels)("quantized_attention", _prepare, _CANDIDATES)


def supports(layout: Layout) -> bool:
    return layout.format.bits <= 8 and layout.features <= kernels.decode.MAX_FEATURES


def _plan_cache(cache: Cache) -> tuple[tuple[Tensor, ...], tuple[tuple[int, ...], ...]]:
    """Its tensors and their strides. Not every GPU has the float8 types, so the kernel decodes their bytes."""
    parts = [part for part in cache if part is not None]
    codes = step(Tensor.view, parts[0], torch.uint8) if parts[0].is_floating_point() else parts[0]
    return (codes, *parts[1:]), tuple(part.stride() for part in parts)


def plan(bucket: Bucket, problem: Problem, operands: Operands) -> Tensor:
    query, keys, values, mask, lengths, scale, softcap, sinks = operands
    _, kv_heads, tokens, _ = keys[0].shape
    key_tensors, key_strides = _plan_cache(keys)
    value_tensors, value_strides = _plan_cache(values)
    mask_strides = (0, 0, 0, 1) if mask is None else operands.mask_strides()
    if mask is None:  # The kernel gets bytes that it does not read, so that a boolean mask needs no new compilation.
        mask_tensor = key_tensors[0]
    elif mask.dtype == torch.bool:
        mask_tensor = step(Tensor.view, mask, torch.int8 if keys[0].dtype == torch.int8 else torch.uint8)
    else:
        mask_tensor = mask
    token_strides = mask_strides[3] + sum(strides[2] for strides in (*key_strides, *value_strides))
    launch: kernels.decode.Attend = _KERNEL.bind(
        bucket, problem, lengths is not None, tokens * token_strides >= _INT32_REACH
    )
    return step(
        launch,
        query,
        (key_tensors, value_tensors, mask_tensor, None if lengths is None else lengths.contiguous()),
        (query.stride(), key_strides, value_strides, mask_strides),
        (*query.shape[:3], kv_heads, tokens),
        int(mask is not None),
        (scale, softcap, None if sinks is None else sinks.contiguous()),
    )


def supports_cache(layout: CacheLayout) -> bool:
    return False


plan_cache_write = portable_cache.plan_cache_write
plan_cache_attention = portable_cache.plan_cache_attention
