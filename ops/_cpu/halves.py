"""LLVM code that converts float16 and bfloat16, held as 16-bit integers, to and from float32. Scalars or vectors."""

from typing import Any

from llvmlite import ir

NAMES = ("float16", "bfloat16")

_SHORT, _WORD, _HALF, _FLOAT = ir.IntType(16), ir.IntType(32), ir.HalfType(), ir.FloatType()


def shaped(like: ir.Value, element: ir.Type) -> ir.Type:
    """`element`, in as many lanes as `like` has."""
    return ir.VectorType(element, like.type.count) if isinstance(like.type, ir.VectorType) else element


def constant(like: ir.Value, number: float) -> ir.Constant:
    return ir.Constant(like.type, [number] * like.type.count if isinstance(like.type, ir.VectorType) else number)


def _converts_float16(context: Any) -> bool:
    """Whether the processor has instructions for it. Without, LLVM calls routines that numba does not link."""
    triple, _, features = context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features


def widen(context: Any, builder: ir.IRBuilder, stored: ir.Value, element: str) -> ir.Value:
    if element not in NAMES:
        return stored
    floats = shaped(stored, _FLOAT)
    if element == "float16" and _converts_float16(context):
        return builder.fpext(builder.bitcast(stored, shaped(stored, _HALF)), floats)
    bits = builder.zext(stored, shaped(stored, _WORD))
    if element == "bfloat16":
        return builder.bitcast(builder.shl(bits, constant(bits, 16)), floats)
    magnitude = builder.and_(bits, constant(bits, 0x7FFF))
    moved = builder.shl(magnitude, constant(bits, 13))
    unscaled = builder.bitcast(moved, floats)
    finite = builder.bitcast(builder.fmul(unscaled, constant(unscaled, 2.0**112)), bits.type)
    is_finite = builder.icmp_unsigned("<", magnitude, constant(bits, 0x7C00))
    unsigned = builder.select(is_finite, finite, builder.or_(moved, constant(bits, 0x7F800000)))
    return builder.bitcast(builder.or_(unsigned, builder.shl(builder.xor(bits, magnitude), constant(bits, 16))), floats)


def narrow(context: Any, builder: ir.IRBuilder, value: ir.Value, element: str) -> ir.Value:
    """Rounds to nearest, ties to even."""
    if element not in NAMES:
        return value
    shorts = shaped(value, _SHORT)
    if element == "float16" and _converts_float16(context):
        return builder.bitcast(builder.fptrunc(value, shaped(value, _HALF)), shorts)
    bits = builder.bitcast(value, shaped(value, _WORD))
    rounded = _drop_bits(builder, bits, 16) if element == "bfloat16" else _float16_bits(builder, bits)
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, constant(bits, 0x7FC0), rounded), shorts)


def _drop_bits(builder: ir.IRBuilder, bits: ir.Value, count: int) -> ir.Value:
    odd = builder.and_(builder.lshr(bits, constant(bits, count)), constant(bits, 1))
    raised = builder.add(builder.add(bits, odd), constant(bits, 2 ** (count - 1) - 1))
    return builder.lshr(raised, constant(bits, count))


def _float16_bits(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    magnitude = builder.and_(bits, constant(bits, 0x7FFFFFFF))
    normal = _drop_bits(builder, builder.sub(magnitude, constant(bits, 112 << 23)), 13)
    # Floats near 0.5 are spaced as float16's subnormals are, so adding it makes the processor do the rounding.
    positive = builder.bitcast(magnitude, shaped(bits, _FLOAT))
    biased = builder.bitcast(builder.fadd(positive, constant(positive, 0.5)), bits.type)
    subnormal = builder.sub(biased, constant(bits, 126 << 23))
    finite = builder.select(builder.icmp_unsigned("<", magnitude, constant(bits, 113 << 23)), subnormal, normal)
    overflows = builder.icmp_unsigned(">=", magnitude, constant(bits, 143 << 23))
    sign = builder.lshr(builder.xor(bits, magnitude), constant(bits, 16))
    return builder.or_(builder.select(overflows, constant(bits, 0x7C00), finite), sign)
