"""The Triton back end: the launchers with their candidate configs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotune import config_first

from ..._core.backends import tuned_by
from ..._core.dtypes import as_integers
from ..._core.gpu import quantized as kernels
from .. import moves
from ..formats import FORMATS, WHOLE, Format, Scheme, empty_parts, largest, stored_shape
from ..moves import Move
from ..parts import Parts, Scales
from . import portable

_ONE_BLOCK = 1 << 30

cat = portable.cat  # torch's own kernel copies all parts in one launch.


def _limit(move: Move) -> int:
    """The size of the dimension that an index points into."""
    return sum([move.source[dim] for _, dim, _, indexed in move.loops if indexed])


def _copy(config: Any, data: Tensor, move: Move, index: Tensor | None) -> Tensor:
    result, axes = data.new_empty(move.result), moves.walk(move, data.stride(), data.itemsize)
    kernels.copy.move(config, as_integers(result), as_integers(data), index, _limit(move), axes)
    return result


def _copy_packed(config: Any, data: Tensor, move: Move, index: Tensor | None, packing: int) -> Tensor:
    data, strides = moves.in_codes(data, packing)
    return kernels.packed.copy(config, data, index, _limit(move), moves.walk(move, strides), move.result, packing)


def _cat_packed(config: Any, first: Tensor, parts: Sequence[Tensor], lengths: Sequence[int], packing: int) -> Tensor:
    shape = stored_shape((*first.shape[:-1], sum(lengths)), packing)
    return kernels.cat.cat(config, *moves.as_rows(parts, lengths), packing).view(shape)


def _by_matrices(axes: list[moves.Axis], matrix: int) -> list[moves.Axis]:
    """A cache that is just full is one contiguous run. Cut into its heads, it takes the kernel of all other lengths."""
    (size, stride, is_indexed, block, scale_stride), *outer = axes
    if outer or is_indexed or not scale_stride or size <= matrix or matrix % block:
        return axes
    heads = (size // matrix, matrix * stride, False, 1, matrix // block * scale_stride)
    return [(matrix, stride, False, block, scale_stride), heads]


def _dequantize(
    config: Any, data: Tensor, scales: Scales, format: Format, move: Move, index: Tensor | None, dtype: torch.dtype
) -> Tensor:
    data, strides = moves.in_codes(as_integers(data), format.packing)
    parts = tuple([part.contiguous() for part in scales[:2] if part is not None])
    result = data.new_empty(move.result, dtype=dtype)
    axes = _by_matrices(moves.walk(move, strides, 1, scales[2]), math.prod(move.result[-2:]))
    kernels.copy.move(config, result, data, index, _limit(move), axes, parts, format.name, format.bits)
    return result


def _takes(x: Tensor, scheme: Scheme) -> bool:
    return scheme.format.bits <= 8 and torch.float64 not in (x.dtype, scheme.scale_dtype)


def rounds_rows(x: Tensor, scheme: Scheme) -> bool:
    """Whether the kernel takes this dtype and format, and finds the ranges of such blocks along a row."""
    run = scheme.run(x.size(-1))
    is_on_bytes = run == x.size(-1) or run % scheme.format.packing == 0
    return _takes(x, scheme) and is_on_bytes and run <= kernels.quantize.LONGEST_RUN


def _round(parts: Sequence[Tensor], x: Tensor, scheme: Scheme, run: int, keeps_rest: bool, **where: Any) -> None:
    format, parts = scheme.format, (as_integers(parts[0]), *parts[1:])
    kernels.quantize.quantize(
        *(x, parts, run),
        **where,
        LOWEST=format.lowest,
        HIGHEST=format.highest,
        CENTRE=format.centre if scheme.symmetric else None,
        LARGEST=largest(x.dtype, scheme.scale_dtype),
        MANTISSA=format.mantissa,
        PACKING=format.packing,
        KEEPS_REST=keeps_rest,
    )


def write(parts: Sequence[Tensor], x: Tensor, scheme: Scheme, dim: int, start: int | Tensor) -> None:
    x, length = x if x.stride(-1) == 1 else x.contiguous(), x.size(-1)
    _round(parts, x, scheme, scheme.run(length), length % scheme.format.packing > 0, dim=dim, start=start)


def quantize(x: Tensor, scheme: Scheme) -> tuple[Tensor, ...]:
    """One launch where the blocks are runs within rows. For other blocks, torch finds their ranges first."""
    if not (_takes(x, scheme) and x.ndim and x.numel()):
        return portable.quantize(x, scheme)
    x, results, length = x.contiguous(), empty_parts(x, scheme), x.size(-1)
    rows, *parts = (part.view(-1, part.size(-1)) for part in (x, *results))
    if rounds_rows(x, scheme) and results[1].shape[:-1] == x.shape[:-1]:
        _round(parts, rows, scheme, scheme.run(length), False)
    else:
        ranges = tuple(part.contiguous() for part in portable.ranges(portable.by_block(x, scheme.block_shape)))
        axes = moves.walk(moves.reshape(x.shape, x.shape), x.stride(), 1, scheme.block_shape)
        _round(parts, rows, scheme, min(length, 1024), False, ranges=ranges, axes=axes)
    return results


def attends_to(cache: Parts) -> bool:
    return FORMATS[cache.format].bits <= 8 and cache.shape[3] <= kernels.attention.MOST_FEATURES


def _side(cache: Parts) -> Any:
    data, _, format, (scale, zero_point, block_shape) = cache
    scales, blocks = (
        (scale,) if zero_point is None else (scale, zero_point),
        [_ONE_BLOCK if block == WHOLE else min(block, _ONE_BLOCK) for block in block_shape],
    )
    return kernels.attention.Side(
        as_integers(data), scales, tuple(blocks), format, FORMATS[format].bits, cache.shape[3]
    )


def _attend(config: Any, query: Tensor, keys: Parts, values: Parts, *args: Any) -> Tensor:
    return kernels.attention.attend(config, query, _side(keys), _side(values), *args)


_FANNING = (
    kernels.tiling.Config(vectors=2, share=8, num_warps=4),
    kernels.tiling.Config(vectors=4, share=8, num_warps=4),
    kernels.tiling.Config(vectors=1, share=8, num_warps=4),
    kernels.tiling.Config(vectors=2, share=8, num_warps=8),
    kernels.tiling.Config(vectors=4, share=2, num_warps=8),
    kernels.tiling.Config(vectors=1, share=32, num_warps=2),
)
_PACKING = (
    kernels.tiling.PackedConfig(block=4096, num_warps=4),  # Too many bytes a thread for the cat.
    kernels.tiling.PackedConfig(block=2048, num_warps=4),
    kernels.tiling.PackedConfig(block=512, num_warps=4),
    kernels.tiling.PackedConfig(block=1024, num_warps=8),
    kernels.tiling.PackedConfig(block=256, num_warps=2),
)
_PARTS = (
    kernels.attention.Config(tile=64, programs=512, num_warps=4),
    kernels.attention.Config(tile=64, programs=256, num_warps=4),
    kernels.attention.Config(tile=128, programs=256, num_warps=8),
    kernels.attention.Config(tile=32, programs=1024, num_warps=4),
    kernels.attention.Config(tile=32, programs=1024, num_warps=2),
)

_tuned = tuned_by("triton", kernels)
bind_copy = _tuned("quantized_copy", config_first(_copy), _FANNING).bind
bind_copy_packed = _tuned("quantized_copy_packed", config_first(_copy_packed), _PACKING).bind
bind_cat_packed = _tuned("quantized_cat_packed", config_first(_cat_packed), _PACKING[1:]).bind
bind_dequantize = _tuned("dequantize", config_first(_dequantize), _FANNING).bind
bind_attention = _tuned("quantized_attention", config_first(_attend), _PARTS).bind
