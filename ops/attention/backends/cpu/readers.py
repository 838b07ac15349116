"""Readers: strategies that turn a row of codes or floats into SIMD vectors, and say how those are scaled."""

import functools
from typing import Any

import numpy as np

from ...._cpu import simd
from ...._cpu.compiler.access import load_as
from ...._cpu.compiler.types import F32, I8, I32, U8
from ...._cpu.compiler.values import Value, constant, convert, shuffled
from ...._cpu.generic import Strategy
from ...._cpu.jit import inline, primitive
from ...._cpu.pointer import pointer_to
from ...._cpu.simd import LANES
from ....quantized.backends.cpu.bytes import read_lanes
from ....quantized.backends.cpu.formats import DECODERS

_EVEN_THEN_ODD = [*range(0, LANES, 2), *range(1, LANES, 2)]


@primitive
def _read_nibbles(reader: Any, source: Value) -> Value:
    """The low halves of eight bytes, and then their high halves, which takes no shuffle."""
    whole = convert(load_as(source, (I8 if reader.is_signed else U8).of(LANES // 2)), I32.of(LANES // 2))
    return shuffled(reader.decode(whole, 4), whole if reader.keeps_bytes else whole >> 4, range(LANES))


@primitive
def to_lanes(reader: Any, vector: Value) -> Value:
    """Consecutive elements, in the order of the reader's lanes."""
    return shuffled(vector, vector, _EVEN_THEN_ODD) if reader.bits == 4 else vector


@primitive
def ones(reader: Any) -> Value:
    """The vector that the reader gives for elements that are all 1."""
    return constant([1] * 8 + [17 if reader.keeps_bytes else 1] * 8, F32.of(LANES))


@primitive
def from_lanes(reader: Any, sums: Value) -> Value:
    """Consecutive elements, from a weighted sum of the reader's vectors."""
    if reader.bits != 4:
        return sums
    even, odd = (shuffled(sums, sums, range(first, first + LANES // 2)) for first in (0, LANES // 2))
    return shuffled(
        even, (odd - even) * (1 / 16) if reader.keeps_bytes else odd, list(map(_EVEN_THEN_ODD.index, range(LANES)))
    )


@inline
def _read_codes(reader: Any, source: Any) -> Any:
    codes = (
        _read_nibbles(reader, source)
        if reader.bits == 4
        else reader.decode(read_lanes(source, reader.bits), reader.bits)
    )
    return simd.cast(codes, np.float32(0))


@inline
def _read_floats(reader: Any, source: Any) -> Any:
    return simd.load(pointer_to(source, reader.dtype), LANES)


@inline
def read(reader: Any, row: Any, first: int) -> Any:
    """A vector of a row's elements from `first` on, not yet scaled. `row` points to bytes."""
    return reader.read(reader, row + (first * reader.bits >> 3))


@functools.cache
def code_reader(format: str, features: int, block: int, has_bias: bool, is_summed: bool) -> Any:
    """For rows of `features` codes. Each `block` of them has a factor, and perhaps a bias.

    If its vectors are only weighted and summed, one of uint4 `keeps_bytes`: it gives each byte in place of the high
    code. That is 16 times this code plus the low one, which `from_lanes` undoes once for the whole sum.
    """
    decoder = type(DECODERS[format])
    return Strategy.make(
        __name__,
        f"{format}_{features}_{block}_{has_bias:d}_{is_summed:d}",
        read=_read_codes,
        decode=decoder.decode,
        bits=decoder.bits,
        is_signed=format.startswith("int"),
        keeps_bytes=is_summed and format == "uint4",
        features=features,
        row_bytes=features * decoder.bits // 8,
        block=block,
        groups=-(-features // block),
        is_scaled=True,
        has_bias=has_bias,
    )


@functools.cache
def float_reader(dtype: Any, features: int) -> Any:
    name = str(dtype).removeprefix("torch.")
    return Strategy.make(
        __name__,
        f"{name}_{features}",
        read=_read_floats,
        dtype=name,
        bits=8 * dtype.itemsize,
        keeps_bytes=False,
        features=features,
        row_bytes=features * dtype.itemsize,
        block=features,
        groups=1,
        is_scaled=False,
        has_bias=False,
    )
