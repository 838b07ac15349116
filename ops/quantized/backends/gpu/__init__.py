"""The Triton back end: the launchers with their candidate configs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotune import config_first

from ...._core.backends import tuned_by
from ...._core.dtypes import as_integers
from ...._core.gpu import quantized as kernels
from ... import index_map as moves
from ...formats import Format, stored_shape
from ...index_map import Move
from ...parts import Scales
from .. import portable
from . import quantize  # noqa: F401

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

_tuned = tuned_by("triton", kernels)
bind_copy = _tuned("quantized_copy", config_first(_copy), _FANNING).bind
bind_copy_packed = _tuned("quantized_copy_packed", config_first(_copy_packed), _PACKING).bind
bind_cat_packed = _tuned("quantized_cat_packed", config_first(_cat_packed), _PACKING[1:]).bind
bind_dequantize = _tuned("dequantize", config_first(_dequantize), _FANNING).bind
