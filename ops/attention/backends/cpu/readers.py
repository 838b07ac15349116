"""Readers: strategies that turn a row of codes or floats into SIMD vectors, and say how those are scaled."""

import functools
from typing import Any

import numpy as np

from ...._cpu import simd
from ...._cpu.compiler import halves
from ...._cpu.compiler.access import load_as
from ...._cpu.compiler.types import F32, I8, I32, U8, U16
from ...._cpu.compiler.values import Value, constant, convert, shuffled
from ...._cpu.generic import Strategy
from ...._cpu.jit import inline, primitive
from ...._cpu.pointer import pointer_to
from ...._cpu.simd import LANES
from ....quantized.backends.cpu.bytes import read_lanes
from ....quantized.backends.cpu.formats import DECODERS

_HALF = LANES // 2
_EVEN_THEN_ODD = [*range(0, LANES, 2), *range(1, LANES, 2)]
_NIBBLE_UNITS = [16**position for position in range(_HALF)]  # Within a word.


@primitive
def _read_bytes_of_nibbles(reader: Any, source: Value) -> Value:
    """The low halves of eight bytes, and then their high halves, which takes no shuffle."""
    whole = convert(load_as(source, (I8 if reader.format == "int4" else U8).of(_HALF)), I32.of(_HALF))
    return convert(shuffled(reader.decode(whole, 4), whole >> 4, range(LANES)), F32.of(LANES))


@primitive
def _read_words_of_nibbles(reader: Any, source: Value) -> Value:
    """Each lane masks its code out of a broadcast word, and leaves it where it is. The last one has the sign bit."""
    masks = constant([15 * unit for unit in _NIBBLE_UNITS[:-1]] + [-_NIBBLE_UNITS[-1]], I32.of(_HALF))
    words = [convert(masks & load_as(source + byte, I32), F32.of(_HALF)) for byte in (0, 4)]
    return shuffled(words[0], words[1], range(LANES))


@primitive
def _read_float8(reader: Any, source: Value) -> Value:
    """By way of float16, in which the exponent and mantissa of e4m3 stand for a 256th."""
    fields = convert(load_as(source, U8.of(LANES)), U16.of(LANES))
    if reader.format == "float8_e5m2":
        return halves.widen(fields << 8, "float16")
    magnitude = fields & 0x7F
    bits = simd.where(magnitude == 0x7F, 0x7E00, magnitude << 7) | (fields ^ magnitude) << 8
    return halves.widen(bits, "float16") * 256


@inline
def _read_codes(reader: Any, source: Any) -> Any:
    return simd.cast(reader.decode(read_lanes(source, reader.bits), reader.bits), np.float32(0))


@inline
def _read_cached_float4(reader: Any, source: Any) -> Any:
    """A cache flips the top bit of each eighth code of 4 bits."""
    return reader.decode(read_lanes(source, 4) ^ (simd.lane_numbers(LANES) & 7) + 1 & 8, 4)


@inline
def _read_floats(reader: Any, source: Any) -> Any:
    return simd.load(pointer_to(source, reader.dtype), LANES)


@inline
def read(reader: Any, row: Any, first: int) -> Any:
    """A vector of a row's elements from `first` on, not yet scaled. `row` points to bytes."""
    return reader.read(reader, row + (first * reader.bits >> 3))


@primitive
def to_lanes(reader: Any, vector: Value) -> Value:
    """Consecutive elements, in the order of the reader's lanes."""
    return shuffled(vector, vector, _EVEN_THEN_ODD) if reader.is_permuted else vector


@primitive
def from_lanes(reader: Any, sums: Value, bias: Any, weight: Any) -> Value:
    """A weighted sum of consecutive elements, from that of the reader's vectors.

    `bias` is the same sum of the biases. `weight` is the sum of the weights, if the reader has `origins`.
    """
    if reader.is_permuted:
        sums = shuffled(sums, sums, list(map(_EVEN_THEN_ODD.index, range(LANES))))
    addend = bias if reader.has_bias else None
    if reader.origins:
        origins = constant(list(reader.origins), sums.type)
        addend = origins * weight if addend is None else simd.multiply_add(origins, weight, addend)
    if reader.read is _read_words_of_nibbles:
        return simd.multiply_add(sums, constant([1 / unit for unit in _NIBBLE_UNITS] * 2, sums.type), addend)
    return sums if addend is None else sums + addend


def _reader(name: str, read_vector: Any, features: int, bits: int, block: int, **members: Any) -> Any:
    sizes = {"features": features, "bits": bits, "row_bytes": features * bits // 8, "block": block}
    plain = {"is_scaled": True, "has_bias": False, "is_permuted": False, "may_overflow": False, "origins": ()}
    return Strategy.make(
        __name__, name, read=staticmethod(read_vector), **sizes, groups=-(-features // block), **plain | members
    )


@functools.cache
def code_reader(format: str, features: int, block: int, has_bias: bool, centre: int | None = None) -> Any:
    """For rows of `features` codes. Each `block` of them has a factor, and perhaps a bias.

    With a `centre` they are a KV cache's, and stand for their distance from it. Its `origins` are what each lane then
    lacks, which is added to a whole sum at once.
    """
    decoder = type(DECODERS[format])
    members = {"format": format, "decode": decoder.decode, "has_bias": has_bias}
    origins = [-(centre or 0)] * _HALF
    read_vector = _read_float8 if format.startswith("float8") else _read_codes
    is_nibble = format in ("int4", "uint4")
    if is_nibble and centre is None:
        read_vector = _read_bytes_of_nibbles
        members["is_permuted"] = True
    elif is_nibble:
        read_vector = _read_words_of_nibbles
        members["may_overflow"] = True  # It reads a code as up to 2 ** 28 times its value.
        origins[-1] += 8
    elif decoder.bits == 4 and centre is not None:
        read_vector = _read_cached_float4
    if any(origins):
        members["origins"] = (*origins, *origins)
    name = f"{format}_{features}_{block}_{has_bias:d}_{centre}"
    return _reader(name, read_vector, features, decoder.bits, block, **members)


@functools.cache
def float_reader(dtype: Any, features: int) -> Any:
    name = str(dtype).removeprefix("torch.")
    return _reader(
        f"{name}_{features}", _read_floats, features, 8 * dtype.itemsize, features, dtype=name, is_scaled=False
    )
