"""The two matmuls of attention on one tile of tokens, for up to four rows whose accumulators stay in registers.

They are compiled for a `reader`: a format, a number of features and a block size. `rows` is the tuple 0, 1 and so on.
Each prefetches the `upcoming` tile of codes, which the other reads next.
"""

import functools
from typing import Any

from ...._cpu import simd
from ...._cpu.generic import Strategy, mapped
from ...._cpu.jit import inline, outline, processor_has
from ...._cpu.pointer import on_stack
from ...._cpu.simd import LANES
from ....quantized.backends.cpu.bytes import read_lanes
from ....quantized.backends.cpu.formats import DECODERS

TILE = 64
MAX_ROWS = 4
_CACHE_LINE = 64
_PRODUCTS = MAX_ROWS * LANES * LANES


@functools.cache
def reader_for(format: str, features: int, block: int, has_zero_point: bool, is_shared: bool) -> Any:
    """One that `is_per_token` has a scale for each token and no zero point, and applies it outside the inner loops.

    If it `is_shared`, a block spans several sequences, heads or tokens.
    """
    decoder = type(DECODERS[format])
    is_per_token = int(block == features and not has_zero_point)
    return Strategy.make(
        __name__,
        f"{format}_{features}_{block}_{has_zero_point:d}_{is_shared:d}",
        has_zero_point=has_zero_point,
        is_shared=is_shared,
        decode=decoder.decode,
        bits=decoder.bits,
        features=features,
        block=block,
        groups=-(-features // block),
        is_per_token=is_per_token,
        in_pairs=int(processor_has("avx512f") and features % (2 * LANES) == 0),  # It has the registers for two vectors.
    )


@inline
def _decode(reader: Any, codes: Any, feature: int, scales: Any) -> Any:
    """One SIMD vector of a token, whose `scales` are a factor and a bias for each group."""
    fields = read_lanes(codes + (feature * reader.bits >> 3), reader.bits)
    values = simd.cast(reader.decode(fields, reader.bits), scales)
    if reader.is_per_token:
        return values
    group = feature // reader.block
    return simd.multiply_add(values, scales[group], scales[group + reader.groups * TILE])


_load = mapped(inline(lambda row, start, stride: simd.load(start + row * stride, LANES)))
_store = mapped(inline(lambda row, vector, start, stride: simd.store(start + row * stride, vector, LANES)))
_times = mapped(inline(lambda vector, other: vector * other))
_add_products = mapped(inline(lambda total, query, key: simd.multiply_add(key, query, total)))
_add_weighted = mapped(inline(lambda row, total, value, weights: simd.multiply_add(value, weights[row * TILE], total)))


@outline
def score(scores: Any, rows: Any, queries: Any, reader: Any, tile: Any, upcoming: Any, upcoming_reader: Any) -> None:
    """Queries times keys. The horizontal sums of sixteen tokens are made together."""
    codes, stride, scales, count = tile
    upcoming_codes, upcoming_stride = upcoming
    products = on_stack(_PRODUCTS, scores[0])
    for first in range(0, count, LANES):
        for lane in range(LANES):
            token = min(first + lane, count - 1)
            for byte in range(0, upcoming_reader.features * upcoming_reader.bits >> 3, _CACHE_LINE):
                simd.prefetch(upcoming_codes + (token * upcoming_stride + byte))
            token_codes = codes + token * stride
            token_scales = scales + token * reader.groups
            totals = _times(_load(rows, queries, reader.features), _decode(reader, token_codes, 0, token_scales))
            for vector in range(1, reader.features // LANES):
                key = _decode(reader, token_codes, vector * LANES, token_scales)
                totals = _add_products(totals, _load(rows, queries + vector * LANES, reader.features), key)
            _store(rows, totals, products + lane * LANES, LANES * LANES)
        for row in range(len(rows)):
            sums = simd.totals(products + row * LANES * LANES)
            sums = sums * simd.load(scales + first, LANES) if reader.is_per_token else sums
            simd.store(scores + (row * TILE + first), sums, LANES)


@outline
def accumulate(
    partials: Any, rows: Any, weights: Any, reader: Any, tile: Any, upcoming: Any, upcoming_reader: Any
) -> None:
    """Adds weights times values to the rows' partial results, each of which is one vector longer than the features."""
    codes, stride, scales, count = tile
    upcoming_codes, upcoming_stride = upcoming
    row_stride = reader.features + LANES
    for first in range(0, count if reader.is_per_token else 0, LANES):
        scaled = _times(_load(rows, weights + first, TILE), simd.load(scales + first, LANES))
        _store(rows, scaled, weights + first, TILE)
    for feature in range(0, reader.features, LANES << reader.in_pairs):
        second = feature + LANES * reader.in_pairs
        totals = _load(rows, partials + feature, row_stride)
        second_totals = _load(rows, partials + second, row_stride)
        ahead = upcoming_codes + (feature * upcoming_reader.features * upcoming_reader.bits >> 3) // reader.features
        for token in range(count):
            simd.prefetch(ahead + token * upcoming_stride)
            token_codes = codes + token * stride
            token_scales = scales + token * reader.groups
            totals = _add_weighted(rows, totals, _decode(reader, token_codes, feature, token_scales), weights + token)
            if reader.in_pairs:
                value = _decode(reader, token_codes, second, token_scales)
                second_totals = _add_weighted(rows, second_totals, value, weights + token)
        _store(rows, second_totals, partials + second, row_stride)
        _store(rows, totals, partials + feature, row_stride)
