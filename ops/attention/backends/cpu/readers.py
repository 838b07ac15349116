"""Readers: strategies that turn a row of codes or floats into SIMD vectors, and say how those are scaled."""

import functools
from typing import Any

import numpy as np

from ...._cpu import simd
from ...._cpu.compiler.access import load_as
from ...._cpu.compiler.types import I32, U8
from ...._cpu.compiler.values import Value, convert, shuffled
from ...._cpu.generic import Strategy
from ...._cpu.jit import inline, primitive
from ...._cpu.pointer import pointer_to
from ...._cpu.simd import LANES
from ....quantized.backends.cpu.bytes import read_lanes
from ....quantized.backends.cpu.formats import DECODERS

_EVEN_THEN_ODD = [*range(0, LANES, 2), *range(1, LANES, 2)]


@primitive
def _read_nibbles(source: Value) -> Value:
    """As `read_lanes`, but the low halves of all bytes come first. That takes two instructions fewer."""
    fields = convert(load_as(source, U8.of(LANES // 2)), I32.of(LANES // 2))
    return shuffled(fields, fields >> 4, range(LANES))


@primitive
def to_lanes(reader: Any, vector: Value) -> Value:
    """Consecutive elements, in the order of the reader's lanes."""
    return shuffled(vector, vector, _EVEN_THEN_ODD) if reader.bits == 4 else vector


@primitive
def from_lanes(reader: Any, vector: Value) -> Value:
    return shuffled(vector, vector, list(map(_EVEN_THEN_ODD.index, range(LANES)))) if reader.bits == 4 else vector


@inline
def _read_codes(reader: Any, source: Any) -> Any:
    fields = _read_nibbles(source) if reader.bits == 4 else read_lanes(source, reader.bits)
    return simd.cast(reader.decode(fields, reader.bits), np.float32(0))


@inline
def _read_floats(reader: Any, source: Any) -> Any:
    return simd.load(pointer_to(source, reader.dtype), LANES)


@inline
def read(reader: Any, row: Any, first: int) -> Any:
    """A vector of a row's elements from `first` on, not yet scaled. `row` points to bytes."""
    return reader.read(reader, row + (first * reader.bits >> 3))


@functools.cache
def code_reader(format: str, features: int, block: int, has_bias: bool) -> Any:
    """For rows of `features` codes. Each `block` of them has a factor, and perhaps a bias."""
    decoder = type(DECODERS[format])
    return Strategy.make(
        __name__,
        f"{format}_{features}_{block}_{has_bias:d}",
        read=_read_codes,
        decode=decoder.decode,
        bits=decoder.bits,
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
        features=features,
        row_bytes=features * dtype.itemsize,
        block=features,
        groups=1,
        is_scaled=False,
        has_bias=False,
    )
