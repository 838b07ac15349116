"""Loads a tile of codes and dequantizes it in registers, at under four instructions a code."""

import triton
import triton.language as tl

from ..quantized.dequantize import decode

WORD_BYTES = 4


def float_bits(format: str, bits: int) -> int:
    """What `dequantize` takes as its `pattern`: the float32 `2**bits`, with the top bit of a signed code flipped."""
    return 127 + bits << 23 | format.startswith("int") << 22


@triton.jit
def load_fields(
    rows: tl.tensor, word: tl.tensor, in_bounds: tl.tensor, BITS: tl.constexpr, WORD: tl.constexpr
) -> tl.tensor:
    """Those words, of 8 or 32 bits, of each row. A new last dimension has their codes, in the low bits of an int32.

    That dimension is there before the load, so each code stays in the thread that loaded it. Added afterwards, it has
    Triton move the codes through shared memory. With `tl.interleave`, Triton shuffles the operands of the matmul.
    """
    if WORD == 32:
        rows = rows.to(tl.pointer_type(tl.int32))
    words = tl.load(tl.expand_dims(tl.expand_dims(rows, -1) + word, -1), tl.expand_dims(in_bounds, -1), 0)
    return words.to(tl.int32) >> tl.arange(0, WORD // BITS) * BITS


@triton.jit
def dequantize(
    fields: tl.tensor, factor: tl.tensor, bias: tl.tensor, pattern: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """`code * factor + bias`. At the top of the mantissa of `2**BITS`, an integer needs no conversion.

    `pattern` is an argument, since one instruction cannot take both it and the mask as constants.
    """
    if FORMAT == "float8_e4m3fn" or FORMAT == "float8_e5m2" or FORMAT == "float4_e2m1fn":
        values = decode(fields, FORMAT, BITS) * factor + bias
    else:
        ZERO: tl.constexpr = 3 << BITS - 1 if FORMAT == "int8" or FORMAT == "int4" else 1 << BITS
        floats = ((fields & (1 << BITS) - 1) << 23 - BITS ^ pattern).to(tl.float32, bitcast=True)
        values = floats * factor + (bias - factor * ZERO)
    return values
