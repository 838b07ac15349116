"""Turns one *step* of a line of codes, `WIDTH` 32-bit words, into vectors of numbers, the *parts*, without rounding.

The codes come out in whatever order is cheapest, and the GEMV permutes and scales its rows to match. A reader has

- `parts(words)`, which yields the vectors, so many `together` from the same registers; and perhaps a `shortcut`;
- `order`, for each part the codes of the step that its lanes hold;
- `offset` and `shifts`: a lane of part `i` is `(code + offset) * 2 ** shifts[i]`;
- `keeps_quarters`, whether each code stays in the four lanes of its *quarter*, the 16 bytes that x86 shuffles as one.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...._cpu import simd
from ...._cpu.compiler import halves
from ...._cpu.compiler.types import BOOL, F32, I32, U8, U16, U32
from ...._cpu.compiler.values import Value, bitcast, call, constant, shuffled
from ...._cpu.generic import Strategy
from ...._cpu.jit import processor_has
from ....quantized.backends.cpu.bytes import shuffle
from ....quantized.formats import FORMATS

WIDTH = 16 if processor_has("avx512f") else 8
STEP_BYTES = 4 * WIDTH
QUARTER = 16  # Bytes.
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))

_BYTES = U8.of(STEP_BYTES)
_SHORTS = U16.of(2 * WIDTH)
_WORDS = U32.of(WIDTH)
_INTEGERS = I32.of(WIDTH)
_SHUFFLES = {64: ("avx512bw", "llvm.x86.avx512.pshuf.b.512"), 32: ("avx2", "llvm.x86.avx2.pshuf.b")}

Parts = Callable[[Value], Iterator[Value]]


class Shortcut(NamedTuple):
    """Quicker `parts`, and the test of whether they are right for the words of several lines."""

    applies: Callable[[Sequence[Value]], Value]
    parts: Parts


def look_up(table: Sequence[int], indices: Value) -> Value:
    """Each byte takes the entry that it names of a table of 16."""
    lanes = indices.type.lanes
    entries = constant(list(table) * (lanes // QUARTER), indices.type)
    if lanes == QUARTER:
        return shuffle(entries, indices)
    feature, instruction = _SHUFFLES[lanes]
    if processor_has(feature):
        return call(instruction, indices.type, entries, indices)
    half = lanes // 2
    low, high = (look_up(table, shuffled(indices, indices, range(first, first + half))) for first in (0, half))
    return shuffled(low, high, range(lanes))


def _reader(name: str, parts: Parts, order: Sequence[Sequence[int]], variant: str = "", **others: Any) -> Any:
    in_quarter = 4 * len(order)
    defaults = {"offset": 0, "shifts": (0,) * len(order), "together": 1, "shortcut": None}
    return Strategy.make(
        __name__,
        f"{name}{variant}",
        bits=FORMATS[name].bits,
        parts=staticmethod(parts),
        order=tuple(map(tuple, order)),
        keeps_quarters=all(code // in_quarter == lane // 4 for codes in order for lane, code in enumerate(codes)),
        **defaults | others,
    )


def _in_place(count: int) -> list[range]:
    """The order in which each of so many codes of a word stays in its lane."""
    return [range(part, WIDTH * count, count) for part in range(count)]


def _masked(name: str) -> Any:
    """A code is masked where it lies. Signed ones become unsigned first, by a flip of their highest bit."""
    bits = FORMATS[name].bits
    offset = -FORMATS[name].lowest
    shifts = range(0, 32 - bits, bits)

    def parts(words: Value) -> Iterator[Value]:
        words ^= sum(offset << shift for shift in range(0, 32, bits))
        for shift in shifts:
            yield bitcast(words & 2**bits - 1 << shift, _INTEGERS)
        yield bitcast(words >> 32 - bits, _INTEGERS)

    return _reader(name, parts, _in_place(32 // bits), shifts=(*shifts, 0), offset=offset)


def _placed(codes: Value, to: int) -> Iterator[Value]:
    """Each of a word's four bytes in turn, as the byte `to` of a word of zeros."""
    for byte in range(4):
        order = [index - to + byte if index % 4 == to else STEP_BYTES for index in range(STEP_BYTES)]
        yield shuffled(bitcast(codes, _BYTES), constant(0, _BYTES), order)


def _int8(words: Value) -> Iterator[Value]:
    """Each byte goes to the top of its word, where its sign counts."""
    return (bitcast(each, _INTEGERS) for each in _placed(words, 3))


def _int32(words: Value) -> Iterator[Value]:
    yield bitcast(words, _INTEGERS)


def _interleaved(low: Value, high: Value) -> Iterator[Value]:
    """The first and then the last 8 bytes of each quarter, as the two bytes of 16-bit numbers."""
    order = [byte // QUARTER * QUARTER + byte % QUARTER // 2 + byte % 2 * STEP_BYTES for byte in range(STEP_BYTES)]
    for first in (0, 8):
        yield shuffled(low, high, [byte + first for byte in order])


def _from_bytes(low: Value, high: Value) -> Iterator[Value]:
    """From the two bytes of bfloat16s, in `_BYTES_ORDER`."""
    for pairs in _interleaved(low, high):
        yield bitcast(bitcast(pairs, _WORDS) << 16, F32.of(WIDTH))
        yield bitcast(bitcast(pairs, _WORDS) & 0xFFFF0000, F32.of(WIDTH))


_BYTES_ORDER = [[lane // 4 * QUARTER + lane % 4 * 2 + byte for lane in range(WIDTH)] for byte in (0, 1, 8, 9)]


def _nibbles(words: Value, shift: int) -> Value:
    return bitcast(words >> shift & 0x0F0F0F0F, _BYTES)


def _e2m1(words: Value) -> Iterator[Value]:
    """A table gives twice the value, which is an int8."""
    table = [int(2 * value) & 0xFF for value in E2M1]
    for shift in (0, 4):
        yield from _int8(look_up(table, _nibbles(words, shift)))


def _offset_e2m1(words: Value) -> Iterator[Value]:
    """A table gives the one byte that is not 0 in the float32 `(code + 22) * 2**-130`, which is a normal number."""
    table = [int(8 * (code + 22)) for code in E2M1]
    for shift in (0, 4):
        yield from (bitcast(each, F32.of(WIDTH)) for each in _placed(look_up(table, _nibbles(words, shift)), 2))


# The magnitudes of float8_e4m3fn that are no normal numbers lie in a row: NaN, which is -1, zero, and the subnormals.
# These are their bits in bfloat16.
_RARE = (0x7FC0, 0, 0x3B00, 0x3B80, 0x3BC0, 0x3C00, 0x3C20, 0x3C40, 0x3C60)


def _rank(words: Value) -> Value:
    """The index into `_RARE`, or a higher number."""
    return bitcast(words, _BYTES) + 1 & 0x7F


def _are_normal(lines: Sequence[Value]) -> Value:
    least = functools.reduce(simd.minimum, map(_rank, lines))
    return call(f"llvm.vector.reduce.and.v{STEP_BYTES}i1", BOOL, least >= len(_RARE))


def _e4m3(words: Value, is_normal: bool = False) -> Iterator[Value]:
    """The bits move as those of a normal number do, and two tables then correct the others."""
    low = bitcast(words << 4 & 0xF0F0F0F0, _BYTES)
    high = look_up([nibble >> 3 << 7 | 60 + (nibble & 7) for nibble in range(16)], _nibbles(words, 4))
    if not is_normal:
        rank = simd.minimum(_rank(words), len(_RARE))
        changes = [bits ^ 0x3C00 + ((code & 0x7F) << 4) for code, bits in enumerate(_RARE, -1)] + [0] * 7
        low ^= look_up([change & 0xFF for change in changes], rank)
        high ^= look_up([change >> 8 for change in changes], rank)
    return _from_bytes(low, high)


def _e5m2(words: Value) -> Iterator[Value]:
    """A code is the high byte of a float16."""
    for pairs in _interleaved(constant(0, _BYTES), bitcast(words, _BYTES)):
        bits = bitcast(pairs, _SHORTS)
        for first in (0, WIDTH):
            yield halves.widen(shuffled(bits, bits, range(first, first + WIDTH)), "float16")


_E2M1_ORDER = [*_in_place(8)[::2], *_in_place(8)[1::2]]
_E5M2_ORDER = [
    [lane // 8 * QUARTER + lane % 8 + byte for lane in range(first, first + WIDTH)]
    for byte in (0, 8)
    for first in (0, WIDTH)
]
_NORMAL = Shortcut(_are_normal, functools.partial(_e4m3, is_normal=True))

_READERS = {
    **{name: _masked(name) for name in ("uint8", "int4", "uint4", "uint2")},
    "int8": _reader("int8", _int8, _in_place(4), shifts=(24,) * 4),
    "int32": _reader("int32", _int32, _in_place(1)),
    "float4_e2m1fn": _reader("float4_e2m1fn", _e2m1, _E2M1_ORDER, shifts=(25,) * 8),
    "float8_e4m3fn": _reader("float8_e4m3fn", _e4m3, _BYTES_ORDER, together=4, shortcut=_NORMAL),
    "float8_e5m2": _reader("float8_e5m2", _e5m2, _E5M2_ORDER, together=2),
}
_OFFSET_E2M1 = _reader("float4_e2m1fn", _offset_e2m1, _E2M1_ORDER, "_offset", offset=22, shifts=(-130,) * 8)


def part_reader(format: str, dtype: torch.dtype) -> Any:
    """An offset spares float4 its conversion. It costs the float32 sums four bits, which only 16-bit rows can spare."""
    return _OFFSET_E2M1 if format == "float4_e2m1fn" and dtype.itemsize == 2 else _READERS[format]
