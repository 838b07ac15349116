"""Turns words of codes into their values."""

import triton
import triton.language as tl

from ..numerics import narrow, widen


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
def decode(fields: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The codes as numbers. Floats are decoded by hand, because not every GPU has their types."""
    if FORMAT == "float8_e5m2":
        codes = (fields << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif FORMAT == "float8_e4m3fn":  # As float16, the same exponent and mantissa are 256 times too small.
        half = ((fields & 0x80) << 8 | (fields & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
        codes = tl.where((fields & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)
    elif FORMAT == "float4_e2m1fn":  # Likewise, by 2**14.
        half = ((fields & 8) << 12 | (fields & 7) << 9).to(tl.int16).to(tl.float16, bitcast=True)
        codes = half.to(tl.float32) * 16384.0
    elif FORMAT == "int8" or FORMAT == "int4":
        codes = fields << (32 - BITS) >> (32 - BITS)
    elif BITS < 8:
        codes = fields & ((1 << BITS) - 1)
    else:
        codes = fields
    return codes


@triton.jit
def widen_scale(scale: tl.tensor) -> tl.tensor:
    """As `widen`. Triton has no float8_e8m0fnu, so such scales come as uint8: 0 is a subnormal, and 255 a NaN."""
    if scale.dtype == tl.uint8:
        bits = scale.to(tl.int32)
        wide = (bits << 23 | tl.where(bits + 1 & 0xFE == 0, 1 << 22, 0)).to(tl.float32, bitcast=True)
    else:
        wide = widen(scale)
    return wide


@triton.jit
def _load_scales(scales: tl.tensor, offset: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return tl.load(scales + (offset[:, None] * LANES + tl.arange(0, LANES)[None, :]))


@triton.jit
def load_values(
    data: tl.tensor,
    scales: tl.tuple,
    offsets: tl.tuple,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
    BITS: tl.constexpr,
    LANES: tl.constexpr,
    SCALE_LANES: tl.constexpr,
) -> tl.tensor:
    """`[positions, LANES]` values. `scales` is the scales and any zero points: one a word, or one for each lane."""
    word, block = offsets
    factor = widen_scale(_load_scales(scales[0], block, SCALE_LANES))
    centred = decode(_load_fields(data, word, BITS, LANES), FORMAT, BITS).to(factor.dtype)
    if len(scales) > 1:
        centre = _load_scales(scales[1], block, SCALE_LANES)
        centred -= (widen(centre) if centre.dtype.is_floating() else centre).to(factor.dtype)
    values = centred * factor  # As in torch, float64 reaches the 16-bit types by way of float32.
    return narrow(values if tl.float64 == DTYPE else values.to(tl.float32), DTYPE)
