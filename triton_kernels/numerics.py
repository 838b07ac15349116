"""Conversions and arithmetic that give the same bits on a GPU and in Triton's interpreter."""

import triton
import triton.language as tl

from .launch import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """Floats in the type that they accumulate in: float64 stays, the others become float32."""
    if value.dtype == tl.float64:
        wide = value
    elif _INTERPRETED and value.dtype == tl.bfloat16:
        wide = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = value.to(tl.float32)
    return wide


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest `dtype`, ties to even. The interpreter's own cast to bfloat16 truncates."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(dtype)
    return result


@triton.jit
def divide(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Correctly rounded division: on a GPU, `/` on float32 may be two units off, so that 41 / 41 is not 1."""
    dividend, divisor = tl.broadcast(dividend, divisor.to(dividend.dtype))
    return dividend / divisor if dividend.dtype == tl.float64 else tl.div_rn(dividend, divisor)
