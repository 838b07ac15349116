"""Division by a size that is known only at run time. A GPU has no instruction for it, and takes about twenty.

The host inverts the size, and the kernel multiplies and shifts (Granlund and Montgomery, 1994).
"""

import triton
import triton.language as tl

from ..numerics import IS_INTERPRETED


def divisor(size: int) -> tuple[int, int]:
    """`size` and its reciprocal, which is exact for dividends below 2**31.

    The multiplier and the shift share one odd uint64, so that Triton never compiles anew for the value of either.
    """
    if not 1 < size < 2**31:
        return size, 1
    shift = (size - 1).bit_length() - 1
    multiplier = -(-(1 << 32 + shift) // size)
    return size, (multiplier << 32) + (shift << 1 | 1)


@triton.jit
def split(number: tl.tensor, size: tl.tensor, reciprocal: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`divmod` of a number that is not negative, by a `divisor`. A size of 1 arrives as a constant."""
    if IS_INTERPRETED or number.dtype == tl.int64 or not isinstance(size, tl.tensor):
        quotient = number // size
    else:
        multiplier = (reciprocal >> 32).to(tl.uint32)
        shift = reciprocal.to(tl.uint32) >> 1
        quotient = (tl.umulhi(number.to(tl.uint32), multiplier) >> shift).to(tl.int32)
    return quotient, number - quotient * size
