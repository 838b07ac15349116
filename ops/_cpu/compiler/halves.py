"""Converts float16, bfloat16 and float8_e8m0fnu, held as integers, to and from float32. Scalars or vectors."""

from typing import Any

from .target import processor_has
from .types import E8M0, F16, F32, HALVES, U8, U16, U32
from .values import Value, bitcast, convert, select


def _is_native(element: str) -> bool:
    """Whether the processor has instructions for it. Without, LLVM calls routines that the process may lack."""
    return element == "float16" and (processor_has("f16c") or processor_has("neon"))


def _as_vector(scalar: Value) -> Value:
    """Scalar integers would compute in 64 bits."""
    return bitcast(scalar, scalar.type.of(1))


def widen(stored: Value, element: Any) -> Value:
    if element not in (*HALVES, E8M0):
        return stored
    lanes = stored.type.lanes
    if _is_native(element):
        return convert(bitcast(stored, F16.of(lanes)), F32.of(lanes))
    if not lanes:
        return bitcast(widen(_as_vector(stored), element), F32)
    words = U32.of(lanes)
    bits = convert(stored, words)
    if element == E8M0:  # 0 is a subnormal, and 255 a NaN: both have the mantissa's first bit.
        return bitcast(select(bits + 1 & 0xFE == 0, bits << 23 | 1 << 22, bits << 23, words), F32.of(lanes))
    if element == "bfloat16":
        return bitcast(bits << 16, F32.of(lanes))
    magnitude = bits & 0x7FFF
    finite = bitcast(bitcast(magnitude << 13, F32.of(lanes)) * 2.0**112, words)
    unsigned = select(magnitude < 0x7C00, finite, magnitude << 13 | 0x7F800000, words)
    return bitcast(unsigned | (bits ^ magnitude) << 16, F32.of(lanes))


def narrow(value: Value, element: Any) -> Value:
    """Rounds to nearest, ties to even. float8_e8m0fnu holds scales, whose magnitude is rounded up."""
    if element not in (*HALVES, E8M0):
        return value
    lanes = value.type.lanes
    if _is_native(element):
        return bitcast(convert(value, F16.of(lanes)), U16.of(lanes))
    if not lanes:
        return bitcast(narrow(_as_vector(value), element), U8 if element == E8M0 else U16)
    bits = bitcast(value, U32.of(lanes))
    if element == E8M0:
        magnitude = bits & 0x7FFFFFFF
        exponent = select(magnitude > 254 << 23, 255, magnitude + 0x7FFFFF >> 23, bits.type)
        return convert(select(magnitude > 1 << 22, exponent, 0, bits.type), U8.of(lanes))
    rounded = _drop_bits(bits, 16) if element == "bfloat16" else _float16_bits(bits)
    return convert(select(value != value, 0x7FC0, rounded, bits.type), U16.of(lanes))


def _drop_bits(bits: Value, count: int) -> Value:
    is_odd = bits >> count & 1
    return (bits + is_odd + (2 ** (count - 1) - 1)) >> count


def _float16_bits(bits: Value) -> Value:
    words = bits.type
    magnitude = bits & 0x7FFFFFFF
    normal = _drop_bits(magnitude - (112 << 23), 13)
    # Floats near 0.5 are spaced as float16's subnormals are, so adding it makes the processor do the rounding.
    subnormal = bitcast(bitcast(magnitude, F32.of(words.lanes)) + 0.5, words) - (126 << 23)
    finite = select(magnitude < 113 << 23, subnormal, normal, words)
    return select(magnitude >= 143 << 23, 0x7C00, finite, words) | (bits ^ magnitude) >> 16
