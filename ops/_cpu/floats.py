"""Elementary functions on vectors of float32 or float64. The C library's would take one call for each lane."""

import math
from typing import Any

import numpy as np

from .jit import inline, primitive
from .simd import cast, from_bits, multiply_add, to_bits, where

_SQRT2 = math.sqrt(2)
_LN2 = math.log(2)
_LN2_HIGH = 0.693359375  # So few bits that its product with an exponent is exact.
_LN2_LOW = -2.121944400546905827679e-4
_TANH_SERIES = (-5.70498872745e-3, 2.06390887954e-2, -5.37397155531e-2, 1.33314422036e-1, -3.33332819422e-1, 1.0)


@primitive
def _format(vector: Any) -> Any:
    """The mantissa's bits, the exponent's bias, and as many terms of the series of exp and atanh as the type needs."""
    mantissa_bits, bias, exp_terms, atanh_terms = {32: (23, 127, 8, 5), 64: (52, 1023, 14, 11)}[vector.type.bits]
    exp_series = tuple(1 / math.factorial(power) for power in reversed(range(exp_terms)))
    atanh_series = tuple(1 / (2 * power + 1) for power in reversed(range(atanh_terms)))
    return mantissa_bits, bias, exp_series, atanh_series


@inline
def _polynomial(x: Any, coefficients: Any) -> Any:
    total = cast(coefficients[0], x)
    for coefficient in coefficients[1:]:
        total = multiply_add(total, x, coefficient)
    return total


@inline
def split(x: Any) -> Any:
    """Finite, non-zero `x` as `mantissa * 2**exponent` with `1 <= |mantissa| < 2`. A zero gives ±1."""
    mantissa_bits, bias, _, _ = _format(x)
    field = (2 * bias + 1) << mantissa_bits
    subnormal = (to_bits(x) & field) == 0
    bits = to_bits(where(subnormal, x * 2.0**64, x))
    exponent = ((bits & field) >> mantissa_bits) - bias
    return from_bits((bits & ~field) | (bias << mantissa_bits)), where(subnormal, exponent - 64, exponent)


@inline
def scale(mantissa: Any, exponent: Any) -> Any:
    """`mantissa * 2**exponent` for a mantissa near 1, in two steps so that it under- and overflows only at the end."""
    mantissa_bits, bias, _, _ = _format(mantissa)
    limit = 2 * bias - 8
    clamped = cast(where(exponent > limit, limit, where(exponent < -limit, -limit, exponent)), to_bits(mantissa))
    half = clamped >> 1
    return mantissa * from_bits((half + bias) << mantissa_bits) * from_bits((clamped - half + bias) << mantissa_bits)


@inline
def exp(x: Any) -> Any:
    """For `x <= 0` or NaN, to about an ulp. Results too small to be normal numbers are 0."""
    mantissa_bits, bias, series, _ = _format(x)
    # Adding this rounds to an integer, and leaves that integer plus the bias in the low bits.
    shifter = 1.5 * (1 << mantissa_bits) + bias
    shifted = multiply_add(x, 1 / _LN2, shifter)
    exponent = shifted - shifter
    rest = multiply_add(exponent, -_LN2_LOW, multiply_add(exponent, -_LN2_HIGH, x))
    result = _polynomial(rest, series) * from_bits(to_bits(shifted) << mantissa_bits)
    return where(x < (1 - bias) * _LN2, 0, result)


@inline
def tanh(x: Any) -> Any:
    """For float32. Near 0, where `1 - exp` would cancel, it is a polynomial."""
    decay = exp(-2 * abs(x))
    magnitude = (1 - decay) / (1 + decay)
    return where(abs(x) < 0.625, x * _polynomial(x * x, _TANH_SERIES), where(x < 0, 0 - magnitude, magnitude))


@inline
def log(x: Any) -> Any:
    """For finite `x >= 0` or NaN."""
    mantissa, exponent = split(x)
    high = mantissa > _SQRT2
    mantissa = where(high, mantissa * 0.5, mantissa)
    exponent = where(high, exponent + 1, exponent)
    ratio = (mantissa - 1) / (mantissa + 1)
    result = multiply_add(cast(exponent, x), _LN2, 2 * ratio * _polynomial(ratio * ratio, _format(x)[3]))
    return where(x > 0, result, where(x == 0, -np.inf, x))
