"""The Triton back end: the launchers with their candidate configs."""

from collections.abc import Sequence

import torch

import autotune

from .. import _triton
from . import moves, portable, tuning
from .formats import Format, as_integers, stored_shape
from .moves import Move

Tensor = torch.Tensor

_tiling, _copying, _packed, _dequantizing = (
    _triton.load(f"quantized.{name}") for name in ("tiling", "copy", "packed", "dequantize")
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
    return _packed.cat(*moves.as_rows(parts, lengths), packing, **config).view(shape)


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


_FANNING = [
    {"vectors": vectors, "share": share, "num_warps": num_warps}
    for vectors, share, num_warps in ((2, 8, 4), (4, 8, 4), (1, 8, 4), (2, 8, 8), (4, 2, 8), (1, 32, 2))
]
_BY_BYTE = [{"block": block, "num_warps": num_warps} for block, num_warps in ((2048, 4), (512, 4), (1024, 8), (256, 2))]

copy = autotune.Kernel(
    "quantized_copy.triton",
    _copy,
    compiler="triton",
    candidates=_FANNING,
    bucket=tuning.copy,
    sources=(_copying, _tiling, moves),
)
copy_packed = autotune.Kernel(
    "quantized_copy_packed.triton",
    _copy_packed,
    compiler="triton",
    candidates=_BY_BYTE,
    bucket=tuning.copy_packed,
    sources=(_packed, _tiling, moves),
)
cat_packed = autotune.Kernel(
    "quantized_cat_packed.triton",
    _cat_packed,
    compiler="triton",
    candidates=_BY_BYTE,
    bucket=tuning.cat_packed,
    sources=(_packed,),
)
dequantize = autotune.Kernel(
    "dequantize.triton",
    _dequantize,
    compiler="triton",
    candidates=_FANNING,
    bucket=tuning.dequantize,
    sources=(_dequantizing, _tiling, moves),
)
