"""Turns packed codes into float16s, which hold every code of up to 8 bits exactly, by integer instructions alone.

A *unit* is 16 bits of a line of codes. The readers here take a vector of units, one from each of `LANES` lines.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...._cpu.compiler.types import I16, U8, U16
from ...._cpu.compiler.values import Value, bitcast, convert
from ...._cpu.generic import Strategy
from ...._cpu.jit import primitive
from ...._cpu.simd import LANES
from .parts import E2M1, look_up

_BYTES = U8.of(2 * LANES)
_HALVES = U16.of(LANES)

Decode = Callable[[Value], tuple[Value, ...]]
"""From units to the bits of a float16 for each code in them, in order."""


def _by_table(values: Sequence[float]) -> Decode:
    """For 4-bit codes whose values need only the high byte of a float16."""
    table = (np.array(values, np.float16).view(np.uint16) >> 8).tolist()

    def decode(units: Value) -> tuple[Value, ...]:
        even, odd = (bitcast(look_up(table, bitcast(each & 0x0F0F, _BYTES)), _HALVES) for each in (units, units >> 4))
        return even << 8, odd << 8, even & 0xFF00, odd & 0xFF00

    return decode


def _in_mantissa(bits: int, offset: int) -> Decode:
    """An integer becomes the top of the mantissa of `offset`, and so is added to it."""
    top = 10 - bits
    pattern = int(np.float16(offset).view(np.uint16))

    def decode(units: Value) -> tuple[Value, ...]:
        moved = [units << top - first if first < top else units >> first - top for first in range(0, 16, bits)]
        return tuple(each & (2**bits - 1 << top) ^ pattern for each in moved)

    return decode


def _e4m3(units: Value) -> tuple[Value, ...]:
    """With the same exponent and mantissa, a float16 is 256 times smaller. Only a NaN carries into the spare bit."""
    halves = [convert(convert(each, I16.of(LANES)) >> 1, _HALVES) & 0xBF80 for each in (units << 8, units)]
    return tuple(each | each + 0x80 & 0x4000 for each in halves)


def _e5m2(units: Value) -> tuple[Value, ...]:
    return units << 8, units & 0xFF00


def _reader(name: str, bits: int, decode: Decode, offset: int = 0, gain: int = 1) -> tuple[str, Any]:
    """A code's value is `half * gain - offset`."""
    members = {"bits": bits, "packing": 8 // bits, "halves": staticmethod(primitive(decode))}
    return name, Strategy.make(__name__, name, makes_panels=True, offset=offset, gain=gain, **members)


PANEL_READERS = dict(
    [
        _reader("int8", 8, _in_mantissa(8, 384), offset=384),
        _reader("uint8", 8, _in_mantissa(8, 256), offset=256),
        _reader("int4", 4, _by_table([*range(8), *range(-8, 0)])),
        _reader("uint4", 4, _in_mantissa(4, 16), offset=16),
        _reader("uint2", 2, _in_mantissa(2, 4), offset=4),
        _reader("float4_e2m1fn", 4, _by_table(E2M1)),
        _reader("float8_e4m3fn", 8, _e4m3, gain=256),
        _reader("float8_e5m2", 8, _e5m2),
    ]
)
