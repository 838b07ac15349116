"""Products that neither overflow nor underflow, and from which any factor can be taken out again.

A product is a mantissa and an int64 tally. The tally's low bits count zeros, infinities and NaNs, each as 0, 1 or
"more" with a spare bit to add into. The rest of it is the exponent.
"""

import triton
import triton.language as tl

_ZERO = tl.constexpr(0o1)
_INFINITY = tl.constexpr(0o10)
_NAN = tl.constexpr(0o100)
_SPARE_BITS = tl.constexpr(0o444)
_EXPONENT_SHIFT = tl.constexpr(9)


@triton.jit
def factor(x: tl.tensor) -> tl.tuple:
    """`x` as a product, with a mantissa of magnitude in [1, 2)."""
    BITS: tl.constexpr = tl.int64 if x.dtype == tl.float64 else tl.int32
    SHIFT: tl.constexpr = x.dtype.fp_mantissa_width
    BIAS: tl.constexpr = x.dtype.exponent_bias
    subnormal = (x.to(BITS, bitcast=True) >> SHIFT) & (2 * BIAS + 1) == 0
    bits = tl.where(subnormal, x * 2.0**64, x).to(BITS, bitcast=True)
    exponent = ((bits >> SHIFT) & (2 * BIAS + 1)) - BIAS
    mantissa = (bits - (exponent << SHIFT)).to(x.dtype, bitcast=True)
    tally = tl.where(subnormal, exponent - 64, exponent) << _EXPONENT_SHIFT
    tally = tl.where(x == 0, _ZERO, tl.where(x != x, _NAN, tl.where(exponent > BIAS, _INFINITY, tally)))
    return mantissa, tally.to(tl.int64)


@triton.jit
def multiply(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    mantissa = a[0] * b[0]
    tally = a[1] + b[1]
    carried = tally & _SPARE_BITS
    tally = (tally ^ carried) | (carried >> 1)
    large = tl.abs(mantissa) >= 2
    return tl.where(large, mantissa * 0.5, mantissa), tally + (large.to(tl.int64) << _EXPONENT_SHIFT)


@triton.jit
def evaluate(product: tl.tuple) -> tl.tensor:
    """The product as a float. It is scaled in two steps, so that only the last can leave the range."""
    mantissa, tally = product
    BITS: tl.constexpr = tl.int64 if mantissa.dtype == tl.float64 else tl.int32
    SHIFT: tl.constexpr = mantissa.dtype.fp_mantissa_width
    BIAS: tl.constexpr = mantissa.dtype.exponent_bias
    exponent = tl.minimum(tl.maximum(tally >> _EXPONENT_SHIFT, 8 - 2 * BIAS), 2 * BIAS - 8).to(BITS)
    half = exponent >> 1
    value = mantissa * ((half + BIAS) << SHIFT).to(mantissa.dtype, bitcast=True)
    value *= ((exponent - half + BIAS) << SHIFT).to(mantissa.dtype, bitcast=True)
    counts = tally.to(tl.int32)
    value = tl.where(counts & (3 * _ZERO) != 0, mantissa * 0, value)
    value = tl.where(
        counts & (3 * _INFINITY) != 0, tl.where(counts & (3 * _ZERO) != 0, 0, mantissa) * float("inf"), value
    )
    return tl.where(counts & (3 * _NAN) != 0, float("nan"), value)
