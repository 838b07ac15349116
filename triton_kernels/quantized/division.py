"""Division by a size that is known only at run time. A GPU has no instruction for it, and takes about twenty.

The host inverts the size, and the kernel multiplies and shifts (Granlund and Montgomery, 1994).
"""

import triton
import triton.language as tl

Divisor = tuple[int, int | None]


def divisor(size: int, is_huge: bool) -> Divisor:
    """`size` and its reciprocal, which is exact for dividends below 2**31. Huge ones are divided plainly.

    The multiplier and the shift share one odd uint64, so that Triton never compiles anew for the value of either.
    """
    if is_huge or not 1 < size < 2**31:
        return size, None
    shift = (size - 1).bit_length() - 1
    return size, -(-(1 << 32 + shift) // size) << 32 | shift << 1 | 1


@triton.jit
def split(number: tl.tensor, by: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """`divmod` of a number that is not negative, by a `divisor`."""
    size, reciprocal = by
    if reciprocal is None:
        quotient = number // size
    else:
        multiplier, shift = (reciprocal >> 32).to(tl.uint32), reciprocal.to(tl.uint32) >> 1
        quotient = (tl.umulhi(number.to(tl.uint32), multiplier) >> shift).to(tl.int32)
    return quotient, number - quotient * size
