"""Loops, conversions and arithmetic that do the same on a GPU and in Triton's interpreter."""

from typing import Any

import triton
import triton.language as tl

from .launch import INTERPRETED

IS_INTERPRETED = tl.constexpr(INTERPRETED)  # In the form that a kernel may read.


def _interpreted_steps(*bounds: Any, num_stages: int | None = None) -> range:
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


# Triton 3.6 cannot interpret `range` over a tensor with numpy 2.4, and the compiler does not pipeline a `while`.
steps: Any = _interpreted_steps if INTERPRETED else tl.range


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """Floats in the type that they accumulate in: float64 stays, the others become float32."""
    if value.dtype == tl.float64:
        wide = value
    elif IS_INTERPRETED and value.dtype == tl.bfloat16:
        wide = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = value.to(tl.float32)
    return wide


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest `dtype`, ties to even. The interpreter's own cast to bfloat16 truncates."""
    if IS_INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(dtype)
    return result


@triton.jit
def compensated_add(total: tl.tensor, excess: tl.tensor, term: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """One step of Kahan's summation. `excess` is what rounding has added to `total`, or 0 once that is not finite."""
    term -= excess
    result = total + term
    excess = result - total - term
    return result, tl.where(tl.abs(excess) < float("inf"), excess, 0)


@triton.jit
def divide(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Correctly rounded division: on a GPU, `/` on float32 may be two units off, so that 41 / 41 is not 1."""
    dividend, divisor = tl.broadcast(dividend, divisor.to(dividend.dtype))
    return dividend / divisor if dividend.dtype == tl.float64 else tl.div_rn(dividend, divisor)


@triton.jit
def divide_by_count(dividend: tl.tensor, count: tl.tensor) -> tl.tensor:
    """`divide` for a tile whose rows each have one positive divisor, which is inverted only once.

    One step on the exact remainder corrects the product with a rough reciprocal (Markstein, 1990). For counts below
    2**19 that is the correctly rounded quotient. The interpreter's `fma` rounds twice, and so is of no use.
    """
    if IS_INTERPRETED:
        quotient = divide(dividend, count)
    else:
        divisor = count.to(dividend.dtype)
        reciprocal = 1 / divisor
        quotient = dividend * reciprocal
        remainder = tl.fma(-quotient, divisor, dividend)
        quotient = tl.where(tl.abs(remainder) > 0, tl.fma(remainder, reciprocal, quotient), quotient)  # Keeps inf, -0.
    return quotient


@triton.jit
def count_bits(bits: tl.tensor) -> tl.tensor:
    """How many bits of an int32 are set. LLVM knows this idiom, and makes one instruction of it."""
    bits = bits.to(tl.uint32, bitcast=True)
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + left @ right`. A `total` of None stands for zeros in float32."""
    if IS_INTERPRETED:  # The interpreter multiplies the bit patterns of bfloat16.
        left = widen(left)
        right = widen(right)
    return tl.dot(left, right, total, input_precision=PRECISION, out_dtype=tl.float32 if total is None else total.dtype)
