"""The CPU back end: the decoding kernel with its candidate configs, and the kernel that writes a KV cache."""

from typing import Any

import torch
from torch import Tensor

from autotune import Bucket

from ...._core.backends import tuned_by
from ...._core.steps import step
from ...._cpu import threads
from ...._cpu.simd import LANES
from ....quantized.formats import WHOLE
from .. import Cache, Layout, Operands, Problem, broadcast_strides
from ..cache import CacheLayout, CacheOperands, CacheProblem, CacheWrite, most_tokens
from . import cache, decode, qtensors
from .readers import code_reader
from .staging import DTYPE_IDS, ZEROS
from .write import constants_of, write_tokens

_ONE_BLOCK = 1 << 62
_WRITE_COST = 16  # Of an element, in the bytes of a plain copy.
_CANDIDATES = tuple(map(decode.Config, (512, 128, 2048)))
_KERNEL = tuned_by("llvmlite", decode)("quantized_attention", decode.prepare, _CANDIDATES)
_CACHE_KERNEL = tuned_by("llvmlite", decode)("cache_attention", decode.prepare, _CANDIDATES)


def supports(layout: Layout) -> bool:
    """Whether the features fill SIMD vectors, each of which has one scale."""
    block = layout.block_shape[3]
    has_whole_vectors = block == WHOLE or block >= layout.features or block % LANES == 0
    return layout.format.bits <= 8 and layout.features % LANES == 0 and has_whole_vectors


def supports_cache(layout: CacheLayout) -> bool:
    return layout.bits <= 8 and (layout.key_features | layout.value_features | layout.group) % LANES == 0


def _strided(tensor: Tensor) -> tuple[Any, ...]:
    """The fields of a `Strided`."""
    return tensor.data_ptr(), DTYPE_IDS[tensor.dtype], tensor.stride()


def _inputs(operands: Operands | CacheOperands, mask_start: int) -> tuple[Any, ...]:
    """The fields of the kernel's `_Options`, and the sinks. It finds a mask's column by a token's position."""
    mask = operands.mask
    sinks = operands.sinks
    strided_mask: tuple[Any, ...] = ZEROS
    if mask is not None:
        strides = broadcast_strides(mask)
        strided_mask = (mask.data_ptr() - mask_start * strides[3] * mask.itemsize, DTYPE_IDS[mask.dtype], strides)
    return (
        _strided(operands.query),
        strided_mask,
        operands.scale,
        0.0 if operands.softcap is None else operands.softcap,
        (0, 0, 0) if sinks is None else (sinks.data_ptr(), DTYPE_IDS[sinks.dtype], sinks.stride(0)),
    )


def _plan_launch(launch: Any, query: Tensor, shape: tuple[int, ...], fields: Any, inputs: Any, cost: int) -> Tensor:
    strides = (shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1)
    result = step(launch, query, shape, strides, fields, inputs, cost)
    return result if query.dtype == torch.float32 else step(Tensor.to, result, query.dtype)


def _reader(layout: Layout) -> Any:
    block = layout.features if layout.block_shape[3] == WHOLE else min(layout.block_shape[3], layout.features)
    return code_reader(layout.format.name, layout.features, block, layout.zero_point_dtype is not None)


def _fields(operand: Cache, layout: Layout) -> tuple[Any, ...]:
    """Of the keys or the values. What they lack is `None`, which costs a call nothing."""
    codes, scale, zero_point = operand
    block_shape = tuple(_ONE_BLOCK if block == WHOLE else block for block in layout.block_shape[:3])
    return (
        (codes.data_ptr(), 0, codes.stride()),
        _strided(scale),
        None if zero_point is None else _strided(zero_point),
        None if block_shape == (1, 1, 1) else block_shape,
    )


def plan(bucket: Bucket, problem: Problem, operands: Operands) -> Tensor:
    query, keys, values, _, lengths, *_ = operands
    batch, kv_heads, tokens, _ = keys[0].shape
    features = problem.values.features
    fields = (
        _fields(keys, problem.keys),
        _fields(values, problem.values),
        (0, 0, 0, tokens) if lengths is None else (lengths.data_ptr(), lengths.itemsize, lengths.stride(0), tokens),
    )
    source = qtensors.source_for(_reader(problem.keys), _reader(problem.values))
    launch = _KERNEL.bind(bucket, problem, source, (fields[0][3] is None, fields[1][3] is None))
    shape = (batch, query.size(1), problem.queries, features)
    cost = batch * kv_heads * tokens * (features * (problem.rows + 2))
    return _plan_launch(launch, query, shape, fields, _inputs(operands, 0), cost)


def plan_cache_attention(bucket: Bucket, problem: CacheProblem, operands: CacheOperands) -> Tensor:
    query, buffers, _, _, end, span, mask_start, *_ = operands
    batch, kv_heads, slots, _ = buffers.recent.shape
    features = problem.layout.value_features
    fields = (tuple(buffers), buffers.key_scales.size(2), slots, end, span)
    launch = _CACHE_KERNEL.bind(bucket, problem, cache.source_for(problem.layout), None)
    shape = (batch, problem.queries, query.size(1), features)
    cost = batch * kv_heads * most_tokens(end, span) * (features * (problem.rows + 2))
    return _plan_launch(launch, query, shape, fields, _inputs(operands, mask_start), cost)


def plan_cache_write(layout: CacheLayout, write: CacheWrite) -> Any:
    buffers, keys, values, live, _, start, _ = write
    batch, kv_heads, slots, width = buffers.recent.shape
    count = keys.size(2)
    return write_tokens.launch(
        step,
        layout.dtype,
        step(threads.team, batch * kv_heads * count * (width * _WRITE_COST)),
        tuple(buffers),
        _strided(keys),
        _strided(values),
        (0, 0, 0, 0) if live is None else (live.data_ptr(), *live.stride(), live.size(1)),
        (batch, kv_heads, buffers.key_scales.size(2), slots, start, start + count),
        constants_of(layout),
    )
