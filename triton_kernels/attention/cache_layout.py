"""How the kernels see a KV cache: five contiguous buffers, as `ops.attention.backends.cache.Buffers` describes them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .tiles import padded

BLOCK = tl.constexpr(32)
RECENT = tl.constexpr(64)
_LEAST_FLOATS = tl.constexpr(16)


class Layout(NamedTuple):
    format: str
    bits: int
    mantissa: int  # Its bits in a float8 code, and 0 for integers.
    centre: int  # The code of a symmetric zero.
    highest: int
    key_features: int
    value_features: int
    group: int  # The features of a value that share a scale.
    symmetric: bool  # Of the values.

    def constants(self) -> dict[str, Any]:
        """For a `Launcher`."""
        return {
            "CODES": (self.format, self.bits, self.mantissa, self.centre, self.highest),
            "KEYS": (self.key_features, padded(self.key_features)),
            "VALUES": (self.value_features, padded(self.value_features), self.group, 1 if self.symmetric else 2),
        }


@triton.jit
def coded(length: tl.tensor) -> tl.tensor:
    """How many of so many tokens are read from codes."""
    return tl.maximum(length - _LEAST_FLOATS, 0) // BLOCK * BLOCK


@triton.jit
def flip_signs(fields: tl.tensor, index: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Turns the codes at `index` of a row into their stored form, or back: each eighth of 4 bits is signed."""
    return fields ^ tl.where(index % 8 == 7, 8, 0) if BITS == 4 else fields
