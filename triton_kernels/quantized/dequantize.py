"""Dequantizes while it repeats or gathers."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ..launch import VECTOR_BYTES, Launcher
from ..numerics import narrow, widen
from . import tiling
from .tiling import Axis, locate, own_tile, store_copies


@triton.jit
def _load_fields(data: tl.tensor, word: tl.tensor, BITS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """`[positions, LANES]` codes, each in the low bits of an int32, under whatever followed it."""
    lane = tl.arange(0, LANES)[None, :]
    if BITS >= 8:
        fields = tl.load(data + (word[:, None] * LANES + lane)).to(tl.int32)
    elif LANES == 1:
        PACKING: tl.constexpr = 8 // BITS
        byte = tl.load(data + (word >> (PACKING // 2))).to(tl.int32)
        fields = (byte >> ((word & (PACKING - 1)).to(tl.int32) * BITS))[:, None]
    else:
        WORD: tl.constexpr = tl.uint8 if LANES * BITS == 8 else tl.uint16 if LANES * BITS == 16 else tl.uint32
        fields = tl.load(data.to(tl.pointer_type(WORD)) + word).to(tl.int32)[:, None] >> (lane * BITS)
    return fields


@triton.jit
def _decode(fields: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The codes as numbers. float8 is decoded by hand, because not every GPU has these two types."""
    if FORMAT == "float8_e5m2":
        codes = (fields << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif FORMAT == "float8_e4m3fn":  # As float16, the same exponent and mantissa are 256 times too small.
        half = ((fields & 0x80) << 8 | (fields & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
        codes = tl.where((fields & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)
    elif FORMAT == "int8" or FORMAT == "int4":
        codes = fields << (32 - BITS) >> (32 - BITS)
    elif BITS < 8:
        codes = fields & ((1 << BITS) - 1)
    else:
        codes = fields
    return codes


@triton.jit
def _load_scales(scales: tl.tensor, place: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return tl.load(scales + (place[:, None] * LANES + tl.arange(0, LANES)[None, :]))


@triton.jit
def _dequantize_words(
    result: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    index: tl.tensor,
    limit: tl.tensor,
    positions: tl.tensor,
    fan: tl.tuple,
    steps: tl.tuple,
    FORMAT: tl.constexpr,
    BITS: tl.constexpr,
    LANES: tl.constexpr,
    SCALE_LANES: tl.constexpr,
    INDEXED: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARE: tl.constexpr,
    FANS: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """A program dequantizes `BLOCK` words in registers, and stores each to its share of the copies.

    A word is the `LANES` codes that make one vector of the result. It has one scale, or one for each lane.
    """
    top, copy = own_tile(fan[2], BLOCK, SHARE, FANS, HUGE)
    position = top + tl.arange(0, BLOCK)
    word, block = locate(tl.minimum(position, positions - 1), index, limit, steps, INDEXED)
    factor = widen(_load_scales(scale, block, SCALE_LANES))
    centred = _decode(_load_fields(data, word, BITS, LANES), FORMAT, BITS).to(factor.dtype)
    if zero_point is not None:
        centre = _load_scales(zero_point, block, SCALE_LANES)
        if centre.dtype.is_floating():
            centre = widen(centre)
        centred -= centre.to(factor.dtype)
    values = centred * factor
    if result.dtype.element_ty != tl.float64:  # As torch does, float64 reaches the 16-bit types by way of float32.
        values = values.to(tl.float32)
    store_copies(result, narrow(values, result.dtype.element_ty), position, positions, copy, fan, SHARE, FANS)


_start = Launcher(_dequantize_words)


def dequantize(
    config: tiling.Config,
    parts: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None],
    format: str,
    bits: int,
    index: torch.Tensor | None,
    limit: int,
    axes: Sequence[Axis],
    shape: Sequence[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    """The values of `shape` that `axes`, which count codes, visit in `data`. It is uint8, or int32 for that format."""
    data, scale, zero_point = parts
    result, packing = data.new_empty(shape, dtype=dtype), max(8 // bits, 1)
    (vectors, share, num_warps), most = config, max(VECTOR_BYTES // dtype.itemsize, packing)
    lanes = tiling.widest_word(axes, math.gcd(data.data_ptr() * 8 // bits, most))
    if lanes < packing:
        lanes = 1
    word_bytes = lanes * dtype.itemsize
    tiles = tiling.tile(axes, limit, lanes, word_bytes)
    block = tiling.positions_per_program(word_bytes, vectors, num_warps)
    *_, last_block, last_scale_stride = axes[0]
    _start(
        tiles.programs(block, share),
        *(result, data, scale, zero_point, index, limit, *tiles[:3]),
        FORMAT=format,
        BITS=bits,
        LANES=lanes,
        SCALE_LANES=lanes if last_scale_stride and last_block == 1 else 1,
        INDEXED=tiles.indexed,
        BLOCK=block,
        SHARE=share,
        FANS=tiles.fan[2] > 1,
        HUGE=tiles.is_huge,
        num_warps=num_warps,
        **tiling.assertions(index),
    )
    return result
