"""The two matmuls of attention on one tile of tokens, for up to four rows whose accumulators stay in registers.

They are compiled for a reader. `rows` is the tuple 0, 1 and so on. Each prefetches the `upcoming` tile of codes, which
the other reads next. Where a row of codes is a term of the sums, its scale is multiplied into the few floats on the
other side, so that the inner loop reads plain codes.
"""

from typing import Any, NamedTuple

from ...._cpu import simd
from ...._cpu.generic import mapped
from ...._cpu.jit import inline, outline, processor_has
from ...._cpu.pointer import on_stack
from ...._cpu.simd import LANES
from ..cache import BLOCK
from .readers import from_lanes, read

TILE = 64
MAX_ROWS = 4
_CACHE_LINE = 64
_PRODUCTS = MAX_ROWS * LANES * LANES
_UNROLLED = 4
_PAIRED_ROWS = MAX_ROWS if processor_has("avx512f") else 2  # That have the registers for two vectors each.


class Tile(NamedTuple):
    """The keys or the values of up to `TILE` tokens."""

    reader: Any
    codes: Any  # A pointer to bytes.
    stride: int  # Of a token, in bytes.
    scales: Any  # A factor for each group and token, as `[groups, TILE]`, and behind those the biases.


_load = mapped(inline(lambda row, start, stride: simd.load(start + row * stride, LANES)))
_store = mapped(inline(lambda row, vector, start, stride: simd.store(start + row * stride, vector, LANES)))
_zeros = mapped(inline(lambda row, like: simd.cast(0, like)))
_times = mapped(inline(lambda vector, other: vector * other))
_plus = mapped(inline(lambda vector, other: vector + other))
_total = mapped(inline(lambda vector: simd.cast(simd.total(vector), vector)))
_from_lanes = mapped(from_lanes)
_add_products = mapped(inline(lambda total, left, right: simd.multiply_add(right, left, total)))
_scalars = mapped(inline(lambda row, start, stride: start[row * stride]))


@inline
def _decode(tile: Any, token: int, feature: int) -> Any:
    """One vector of a token. A single factor for all features is left out."""
    reader = tile.reader
    values = read(reader, tile.codes + token * tile.stride, feature)
    factor = tile.scales + (feature // reader.block * TILE + token)
    if reader.has_bias:
        return simd.multiply_add(values, factor[0], factor[reader.groups * TILE])
    return values * factor[0] if reader.groups > 1 else values


@outline
def score(scores: Any, rows: Any, queries: Any, tile: Any, count: int, upcoming: Any) -> None:
    """Queries times keys that have a row for each token. The horizontal sums of sixteen tokens are made together."""
    reader = tile.reader
    has_one_factor = reader.is_scaled and reader.groups == 1 and not reader.has_bias
    products = on_stack(_PRODUCTS, scores[0])
    for first in range(0, count, LANES):
        for lane in range(LANES):
            token = min(first + lane, count - 1)
            for byte in range(0, upcoming.reader.row_bytes, _CACHE_LINE):
                simd.prefetch(upcoming.codes + (token * upcoming.stride + byte))
            totals = _times(_load(rows, queries, reader.features), _decode(tile, token, 0))
            for feature in range(LANES, reader.features, LANES):
                key = _decode(tile, token, feature)
                totals = _add_products(totals, _load(rows, queries + feature, reader.features), key)
            _store(rows, totals, products + lane * LANES, LANES * LANES)
        for row in range(len(rows)):
            sums = simd.totals(products + row * LANES * LANES)
            sums = sums * simd.load(tile.scales + first, LANES) if has_one_factor else sums
            simd.store(scores + (row * TILE + first), sums, LANES)


@inline
def _scale_weights(scaled: Any, rows: Any, weights: Any, stride: int, reader: Any, scales: Any, count: int) -> Any:
    """Multiplies the rows of `weights` by the factors of `scales`. Gives their dot products with its biases."""
    factors, biases = scales
    totals = _zeros(rows, weights)
    for index in range(0, count, LANES):
        vectors = _load(rows, weights + index, stride)
        _store(rows, _times(vectors, simd.load(factors + index, LANES)), scaled + index, stride)
        if reader.has_bias:
            totals = _add_products(totals, vectors, simd.load(biases + index, LANES))
    return _total(totals) if reader.has_bias else totals


@inline
def _add_term(totals: Any, rows: Any, weights: Any, stride: int, reader: Any, codes: Any) -> Any:
    scalars = _scalars(rows, weights, stride)
    first = _add_products(totals[0], scalars, read(reader, codes, 0))
    if len(totals) == 1:
        return (first,)
    return first, _add_products(totals[1], scalars, read(reader, codes, LANES))


@inline
def _gemm(totals: Any, rows: Any, weights: Any, stride: int, tile: Any, terms: Any, ahead: Any) -> Any:
    """Adds rows of `weights` times a range of the tile's rows to `totals`: one or two vectors for each row.

    The results are in the order of the reader's lanes.
    """
    first, last = terms
    ahead_codes, ahead_stride = ahead
    rest = last - (last - first) % _UNROLLED
    for start in range(first, rest, _UNROLLED):
        for step in range(_UNROLLED):
            term = start + step
            simd.prefetch(ahead_codes + term * ahead_stride)
            totals = _add_term(totals, rows, weights + term, stride, tile.reader, tile.codes + term * tile.stride)
    for term in range(rest, last):
        totals = _add_term(totals, rows, weights + term, stride, tile.reader, tile.codes + term * tile.stride)
    return totals


@outline
def score_blocks(scores: Any, rows: Any, queries: Any, tile: Any, count: int, upcoming: Any) -> None:
    """Queries times blocks of keys that have a row for each channel, which needs no horizontal sums.

    The tile's `scales` have the factors and the biases of each block in turn.
    """
    reader = tile.reader
    features = reader.features
    row_bytes = BLOCK * reader.bits // 8
    is_paired = len(rows) <= _PAIRED_ROWS
    width = LANES << is_paired
    scaled = on_stack(len(rows) * features, scores[0])
    for first in range(0, count, BLOCK):
        factors = tile.scales + first // BLOCK * 2 * features
        biases = _scale_weights(scaled, rows, queries, features, reader, (factors, factors + features), features)
        for token in range(first, first + BLOCK, width):
            codes = tile.codes + (first * reader.row_bytes + (token - first) * reader.bits // 8)
            part = Tile(reader, codes, row_bytes, factors)
            ahead = (upcoming.codes + token * upcoming.reader.row_bytes, width * upcoming.reader.row_bytes // features)
            totals = (biases, biases) if is_paired else (biases,)
            totals = _gemm(totals, rows, scaled, features, part, (0, features), ahead)
            for vector in range(len(totals)):
                _store(rows, _from_lanes(reader, totals[vector]), scores + (token + vector * LANES), TILE)


@outline
def accumulate(partials: Any, rows: Any, weights: Any, tile: Any, tokens: Any, upcoming: Any) -> None:
    """Adds weights times a range of values to the rows' partial results, which are a vector longer than those."""
    reader = tile.reader
    row_stride = reader.features + LANES
    is_paired = len(rows) <= _PAIRED_ROWS and (reader.features | reader.block) % (2 * LANES) == 0
    scaled = on_stack(MAX_ROWS * TILE, weights[0]) if reader.is_scaled else weights
    for group in range(reader.groups):
        biases = _zeros(rows, weights)
        if reader.is_scaled:
            factors = tile.scales + group * TILE
            scales = (factors, factors + reader.groups * TILE)
            biases = _scale_weights(scaled, rows, weights, TILE, reader, scales, tokens[1])
        first = group * reader.block
        for feature in range(first, min(first + reader.block, reader.features), LANES << is_paired):
            part = Tile(reader, tile.codes + (feature * reader.bits >> 3), tile.stride, tile.scales)
            ahead = (upcoming.codes + feature * upcoming.reader.row_bytes // reader.features, upcoming.stride)
            totals = _gemm((biases, biases) if is_paired else (biases,), rows, scaled, TILE, part, tokens, ahead)
            for vector in range(len(totals)):
                target = partials + (feature + vector * LANES)
                sums = _plus(_load(rows, target, row_stride), _from_lanes(reader, totals[vector]))
                _store(rows, sums, target, row_stride)
