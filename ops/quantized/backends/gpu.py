"""The Triton back end: the launchers with their candidate configs."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core import gpu as _triton
from ..._core.dtypes import as_integers
from ..._core.tuning import tuned
from .. import moves
from ..formats import Format, stored_shape
from ..moves import Move
from . import portable, tuning

_division, _tiling, _copying, _packed, _joining, _dequantizing = (
    _triton.load(f"quantized.{name}") for name in ("division", "tiling", "copy", "packed", "cat", "dequantize")
)

cat = portable.cat  # torch's own kernel copies all parts in one launch.


def _limit(move: Move) -> int:
    """The size of the dimension that an index points into."""
    return sum([move.source[loop.dim] for loop in move.loops if loop.indexed])


def _copy(data: Tensor, move: Move, index: Tensor | None, **config: int) -> Tensor:
    axes = moves.walk(move, data.stride(), data.element_size())
    return _copying.copy(as_integers(data), index, _limit(move), axes, move.result, **config).view(data.dtype)


def _copy_packed(data: Tensor, move: Move, index: Tensor | None, packing: int, **config: int) -> Tensor:
    data, strides = moves.in_codes(data, packing)
    return _packed.copy(data, index, _limit(move), moves.walk(move, strides), move.result, packing, **config)


def _cat_packed(first: Tensor, parts: Sequence[Tensor], lengths: Sequence[int], packing: int, **config: int) -> Tensor:
    shape = stored_shape((*first.shape[:-1], sum(lengths)), packing)
    return _joining.cat(*moves.as_rows(parts, lengths), packing, **config).view(shape)


def _dequantize(
    data: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    format: Format,
    block_shape: tuple[int, ...],
    move: Move,
    index: Tensor | None,
    dtype: torch.dtype,
    **config: int,
) -> Tensor:
    data, strides = moves.in_codes(as_integers(data), format.packing)
    scales = (scale.contiguous(), None if zero_point is None else zero_point.contiguous())
    walk = (index, _limit(move), moves.walk(move, strides, 1, block_shape), move.result)
    return _dequantizing.dequantize(data, *scales, format.name, format.bits, *walk, dtype, **config)


_tuned = functools.partial(tuned, "triton", (_division, _tiling, _copying, _packed, _joining, _dequantizing, moves))

_FANNING = ("vectors share num_warps", (2, 8, 4), (4, 8, 4), (1, 8, 4), (2, 8, 8), (4, 2, 8), (1, 32, 2))
_BY_BYTE = ((2048, 4), (512, 4), (1024, 8), (256, 2))
copy = _tuned("quantized_copy", _copy, tuning.copy, *_FANNING)
copy_packed = _tuned("quantized_copy_packed", _copy_packed, tuning.copy_packed, "block num_warps", (4096, 4), *_BY_BYTE)
cat_packed = _tuned("quantized_cat_packed", _cat_packed, tuning.cat_packed, "block num_warps", *_BY_BYTE)
dequantize = _tuned("dequantize", _dequantize, tuning.dequantize, *_FANNING)
