"""For each format, how the CPU turns a vector of bit fields, as `read_lanes` gives them, into numbers."""

from typing import Any

import numpy as np

from ...._cpu import simd
from ...._cpu.generic import Strategy
from ...._cpu.jit import inline
from ...formats import FORMATS


@inline
def _signed(fields: Any, bits: int) -> Any:
    return fields << (32 - bits) >> (32 - bits)


@inline
def _unsigned(fields: Any, bits: int) -> Any:
    return fields & ((1 << bits) - 1)


@inline
def _float8(fields: Any, mantissa: int, bias: int, first_special: int, infinity: int) -> Any:
    """Subnormals are converted as integers, so that the processor never sees one."""
    magnitude = fields & 0x7F
    normal = (magnitude << (23 - mantissa)) + ((127 - bias) << 23)
    subnormal = simd.to_bits(simd.cast(magnitude, np.float32(0)) * (1.0 / (1 << (bias + mantissa - 1))))
    finite = simd.where(magnitude < (1 << mantissa), subnormal, normal)
    special = simd.where(magnitude == infinity, simd.cast(0x7F800000, magnitude), 0x7FC00000)
    return simd.from_bits(simd.where(magnitude >= first_special, special, finite) | (fields & 0x80) << 24)


@inline
def _float4(fields: Any, bits: int) -> Any:
    magnitude = fields & 7
    unsigned = simd.where(magnitude < 2, (0 - magnitude) & 126 << 23, (magnitude << 22) + (126 << 23))
    return simd.from_bits(unsigned | (fields & 8) << 28)


_DECODE = {
    "int": _signed,
    "uint": _unsigned,
    "float8_e4m3fn": inline(lambda fields, bits: _float8(fields, 3, 7, 0x7F, -1)),
    "float8_e5m2": inline(lambda fields, bits: _float8(fields, 2, 15, 0x7C, 0x7C)),
    "float4_e2m1fn": _float4,
}
DECODERS = {
    name: Strategy.make(__name__, name, bits=bits, decode=_DECODE.get(name) or _DECODE[name.removesuffix(str(bits))])
    for name, bits, *_ in FORMATS.values()
}
