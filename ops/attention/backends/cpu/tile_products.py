"""The two matmuls of attention on one tile of tokens, for up to four rows whose accumulators stay in registers.

They are compiled for a reader. `rows` is the tuple 0, 1 and so on. Each prefetches the `upcoming` tile of codes, which
the other reads next. Where a row of codes is a term of the sums, its scale is multiplied into the few floats on the
other side, so that the inner loop reads plain codes.
"""

from typing import Any, NamedTuple

from ...._cpu import simd
from ...._cpu.compiler.values import Value, shuffled
from ...._cpu.generic import mapped
from ...._cpu.jit import inline, outline, primitive, processor_has
from ...._cpu.pointer import on_stack
from ...._cpu.simd import LANES
from ..cache import BLOCK
from .readers import from_lanes, read

TILE = 64
MAX_ROWS = 4
_CACHE_LINE = 64
_PRODUCTS = MAX_ROWS * LANES * LANES
_UNROLLED = 4
_NARROW = 8  # The lanes of a vector where each row has two accumulators besides.
_PAIRED_ROWS = MAX_ROWS if processor_has("avx512f") else 2  # That have the registers for two vectors each.


class Tile(NamedTuple):
    """The keys or the values of up to `TILE` tokens."""

    reader: Any
    codes: Any  # A pointer to bytes.
    stride: Any  # Of a token, in bytes. `None` if they are adjacent, which is then compiled in.
    scales: Any  # A factor for each group and token, as `[groups, TILE]`, and behind those the biases.


_load = mapped(inline(lambda row, start, stride: simd.load(start + row * stride, LANES)))
_store = mapped(inline(lambda row, vector, start, stride: simd.store(start + row * stride, vector, LANES)))
_zeros = mapped(inline(lambda row, like: simd.cast(0, like)))
_narrow_load = mapped(inline(lambda row, start, stride: simd.load_lanes(start + row * stride, _NARROW, _NARROW)))
_narrow_zeros = mapped(inline(lambda row, like: simd.cast(0 * simd.lane_numbers(_NARROW), like)))
_times = mapped(inline(lambda vector, other: vector * other))
_plus = mapped(inline(lambda vector, other: vector + other))
_add_products = mapped(inline(lambda total, left, right: simd.multiply_add(right, left, total)))
_scalars = mapped(inline(lambda row, start, stride: start[row * stride]))


@primitive
def _constant(rows: tuple[Value, ...]) -> tuple[int, ...]:
    """As they were before they were passed to an `outline` function."""
    return tuple(range(len(rows)))


@primitive
def _totals(vectors: tuple[Value, ...]) -> Value:
    """The sums of up to four narrow vectors, in the first lanes of one. It merges pairs, as `simd.totals` does."""
    halves = [*vectors, *vectors[-1:] * (MAX_ROWS - len(vectors))]
    while len(halves) > 1:
        orders = [[first + lane for lane in (0, 2, 8, 10, 4, 6, 12, 14)] for first in (0, 1)]
        pairs = zip(halves[::2], halves[1::2], strict=True)
        halves = [shuffled(*pair, orders[0]) + shuffled(*pair, orders[1]) for pair in pairs]
    return halves[0] + simd.swap_lanes(halves[0], MAX_ROWS)


@inline
def stride_of(tile: Any) -> int:
    return tile.reader.row_bytes if tile.stride is None else tile.stride


@inline
def _prefetch(tile: Any, first: int, count: int) -> None:
    """A constant `count` of its bytes, which are numbered as if its tokens were adjacent."""
    row_bytes = tile.reader.row_bytes
    for line in range(0, count, _CACHE_LINE):
        byte = first + line
        simd.prefetch(
            tile.codes + (byte if tile.stride is None else byte // row_bytes * tile.stride + byte % row_bytes)
        )


@inline
def _decode(tile: Any, token: int, feature: int) -> Any:
    """One vector of a token. A single factor for all features is left out."""
    reader = tile.reader
    values = read(reader, tile.codes + token * stride_of(tile), feature)
    factor = tile.scales + (feature // reader.block * TILE + token)
    if reader.has_bias:
        return simd.multiply_add(values, factor[0], factor[reader.groups * TILE])
    return values * factor[0] if reader.groups > 1 else values


@outline
def score(scores: Any, rows: Any, queries: Any, tile: Any, count: int, upcoming: Any) -> None:
    """Queries times keys that have a row for each token. The horizontal sums of sixteen tokens are made together."""
    rows = _constant(rows)
    reader = tile.reader
    has_one_factor = reader.is_scaled and reader.groups == 1 and not reader.has_bias
    products = on_stack(_PRODUCTS, scores[0])
    for first in range(0, count, LANES):
        for lane in range(LANES):
            token = min(first + lane, count - 1)
            for byte in range(0, upcoming.reader.row_bytes, _CACHE_LINE):
                simd.prefetch(upcoming.codes + (token * stride_of(upcoming) + byte))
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
def _scale_weights(scaled: Any, rows: Any, weights: Any, stride: int, reader: Any, scales: Any, count: int) -> None:
    """Multiplies rows of `weights` by the factors of `scales`.

    Behind them go what `_finished` needs: the rows' dot products with the biases, and then the sums of the products.
    """
    factors, biases = scales
    dots = _narrow_zeros(rows, weights)
    sums = dots
    index = 0
    while index < count:  # Unrolled, it would spill.
        vectors = _narrow_load(rows, weights + index, stride)
        products = _times(vectors, simd.load_lanes(factors + index, _NARROW, _NARROW))
        _store(rows, products, scaled + index, stride)
        if reader.has_bias:
            dots = _add_products(dots, vectors, simd.load_lanes(biases + index, _NARROW, _NARROW))
        if reader.origins:
            sums = _plus(sums, products)
        index += _NARROW
    if reader.has_bias:
        simd.store_first(scaled + len(rows) * stride, _totals(dots), MAX_ROWS)
    if reader.origins:
        simd.store_first(scaled + (len(rows) * stride + MAX_ROWS), _totals(sums), MAX_ROWS)


@inline
def _finished(totals: Any, row: int, reader: Any, behind: Any) -> Any:
    """A row's vector from `_gemm`, as a sum of what the codes stand for."""
    if not reader.is_scaled:
        return totals[row]
    return from_lanes(reader, totals[row], behind[row], behind[MAX_ROWS + row])


@inline
def _add_term(totals: Any, rows: Any, weights: Any, stride: int, reader: Any, codes: Any) -> Any:
    scalars = _scalars(rows, weights, stride)
    first = _add_products(totals[0], scalars, read(reader, codes, 0))
    if len(totals) == 1:
        return (first,)
    return first, _add_products(totals[1], scalars, read(reader, codes, LANES))


@inline
def _gemm(is_paired: bool, rows: Any, weights: Any, stride: int, tile: Any, terms: Any, ahead: Any) -> Any:
    """Rows of `weights` times a range of the tile's rows: one vector for each row, or two if it `is_paired`.

    `ahead` has a tile, its first byte to prefetch, and the bytes for each term. Few totals would each wait for their
    last multiply-add, so then the terms alternate between two sets of them.
    """
    first, last = terms
    upcoming, first_byte, term_bytes = ahead
    alternates = not is_paired and len(rows) < MAX_ROWS
    others = (_zeros(rows, weights),)
    totals = (others[0], others[0]) if is_paired else others
    rest = last - (last - first) % _UNROLLED
    for start in range(first, rest, _UNROLLED):
        _prefetch(upcoming, first_byte + start * term_bytes, _UNROLLED * term_bytes)
        for step in range(_UNROLLED):
            term = start + step
            totals = _add_term(totals, rows, weights + term, stride, tile.reader, tile.codes + term * stride_of(tile))
            if alternates:
                totals, others = others, totals
    for term in range(rest, last):
        totals = _add_term(totals, rows, weights + term, stride, tile.reader, tile.codes + term * stride_of(tile))
    return (_plus(totals[0], others[0]),) if alternates else totals


@outline
def score_blocks(scores: Any, rows: Any, queries: Any, tile: Any, count: int, upcoming: Any) -> None:
    """Queries times blocks of keys that have a row for each channel, which needs no horizontal sums.

    The tile's `scales` have the factors and the biases of each block in turn.
    """
    rows = _constant(rows)
    reader = tile.reader
    features = reader.features
    is_paired = len(rows) <= _PAIRED_ROWS
    width = LANES << is_paired
    scaled = on_stack(len(rows) * features + 2 * MAX_ROWS, scores[0])
    for first in range(0, count, BLOCK):
        factors = tile.scales + first // BLOCK * 2 * features
        _scale_weights(scaled, rows, queries, features, reader, (factors, factors + features), features)
        for token in range(first, first + BLOCK, width):
            for index in range(0, 2 * features * width // BLOCK, LANES):
                simd.prefetch(tile.scales + ((TILE + token) * 2 * features // BLOCK + index))
            codes = tile.codes + (first * reader.row_bytes + (token - first) * reader.bits // 8)
            channels = Tile(reader, codes, BLOCK * reader.bits // 8, factors)
            ahead = (upcoming, token * upcoming.reader.row_bytes, -(-width * upcoming.reader.row_bytes // features))
            totals = _gemm(is_paired, rows, scaled, features, channels, (0, features), ahead)
            for vector in (0, 1)[: len(totals)]:
                for row in rows:
                    sums = _finished(totals[vector], row, reader, scaled + len(rows) * features)
                    if reader.may_overflow:  # A score of -inf would pass for a masked one, so it becomes NaN.
                        sums = simd.multiply_add(sums, 0, sums)
                    simd.store(scores + (row * TILE + token + vector * LANES), sums, LANES)


@outline
def accumulate(partials: Any, rows: Any, weights: Any, tile: Any, tokens: Any, upcoming: Any) -> None:
    """Adds weights times a range of values to the rows' partial results, which are a vector longer than those."""
    rows = _constant(rows)
    reader = tile.reader
    row_stride = reader.features + LANES
    is_paired = len(rows) <= _PAIRED_ROWS and (reader.features | reader.block) % (2 * LANES) == 0
    width = LANES << is_paired
    term_bytes = -(-width * upcoming.reader.row_bytes // reader.features)
    scaled = on_stack(MAX_ROWS * TILE + 2 * MAX_ROWS, weights[0]) if reader.is_scaled else weights
    for group in range(reader.groups):
        if reader.is_scaled:
            factors = tile.scales + group * TILE
            scales = (factors, factors + reader.groups * TILE)
            _scale_weights(scaled, rows, weights, TILE, reader, scales, tokens[1])
        first = group * reader.block
        for feature in range(first, min(first + reader.block, reader.features), width):
            columns = Tile(reader, tile.codes + (feature * reader.bits >> 3), tile.stride, tile.scales)
            ahead = (upcoming, feature // width * TILE * term_bytes, term_bytes)
            totals = _gemm(is_paired, rows, scaled, TILE, columns, tokens, ahead)
            for vector in (0, 1)[: len(totals)]:
                for row in rows:
                    target = partials + (row * row_stride + feature + vector * LANES)
                    sums = _finished(totals[vector], row, reader, scaled + len(rows) * TILE)
                    simd.store(target, simd.load(target, LANES) + sums, LANES)
