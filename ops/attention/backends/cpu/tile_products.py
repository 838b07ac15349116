"""The two products of attention on one tile of tokens, for up to four rows whose sums stay in registers.

They are compiled for a `side`: a format, a number of features and of features in a block. `rows` is 0, 1 and so on.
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
_LINE = 64
_PRODUCTS = 4 * LANES * LANES


@functools.cache
def side_for(format: str, features: int, block: int, has_zero_point: bool) -> Any:
    """One that `is_plain` has a scale for each token and nothing else, which is then applied outside the products."""
    decoder = type(DECODERS[format])
    sizes = {"bits": decoder.bits, "features": features, "block": block, "groups": -(-features // block)}
    sizes["is_plain"] = int(block == features and not has_zero_point)
    sizes["in_pairs"] = int(processor_has("avx512f") and features % (2 * LANES) == 0)  # With the registers for it.
    return Strategy.make(__name__, f"{format}_{features}_{block}_{sizes['is_plain']}", decode=decoder.decode, **sizes)


@inline
def _decode(side: Any, codes: Any, feature: int, scales: Any) -> Any:
    """One vector of a token, whose `scales` are a factor and a term for each group."""
    values = simd.cast(side.decode(read_lanes(codes + (feature * side.bits >> 3), side.bits), side.bits), scales)
    if side.is_plain:
        return values
    return simd.multiply_add(values, scales[feature // side.block], scales[feature // side.block + side.groups * TILE])


_load = mapped(inline(lambda row, start, stride: simd.load(start + row * stride, LANES)))
_store = mapped(inline(lambda row, vector, start, stride: simd.store(start + row * stride, vector, LANES)))
_times = mapped(inline(lambda vector, other: vector * other))
_add_products = mapped(inline(lambda total, query, key: simd.multiply_add(key, query, total)))
_add_weighted = mapped(inline(lambda row, total, value, weights: simd.multiply_add(value, weights[row * TILE], total)))


@outline
def score(scores: Any, rows: Any, queries: Any, side: Any, tile: Any, upcoming: Any, upcoming_side: Any) -> None:
    """The products of rows with keys. Their lanes are summed for sixteen tokens together."""
    (codes, stride, scales, count), (ahead, ahead_stride) = tile, upcoming
    products = on_stack(_PRODUCTS, scores[0])
    for first in range(0, count, LANES):
        for lane in range(LANES):
            token = min(first + lane, count - 1)
            for byte in range(0, upcoming_side.features * upcoming_side.bits >> 3, _LINE):
                simd.prefetch(ahead + (token * ahead_stride + byte))
            own_codes, own_scales = codes + token * stride, scales + token * side.groups
            totals = _times(_load(rows, queries, side.features), _decode(side, own_codes, 0, own_scales))
            for vector in range(1, side.features // LANES):
                key = _decode(side, own_codes, vector * LANES, own_scales)
                totals = _add_products(totals, _load(rows, queries + vector * LANES, side.features), key)
            _store(rows, totals, products + lane * LANES, LANES * LANES)
        for row in range(len(rows)):
            sums = simd.totals(products + row * LANES * LANES)
            sums = sums * simd.load(scales + first, LANES) if side.is_plain else sums
            simd.store(scores + (row * TILE + first), sums, LANES)


@outline
def accumulate(states: Any, rows: Any, weights: Any, side: Any, tile: Any, upcoming: Any, upcoming_side: Any) -> None:
    """Adds weighted values to the rows' states, which are a vector more than the features apart."""
    (codes, stride, scales, count), (ahead, ahead_stride), width = tile, upcoming, side.features + LANES
    for first in range(0, count if side.is_plain else 0, LANES):
        scaled = _times(_load(rows, weights + first, TILE), simd.load(scales + first, LANES))
        _store(rows, scaled, weights + first, TILE)
    for feature in range(0, side.features, LANES << side.in_pairs):
        second = feature + LANES * side.in_pairs
        totals, second_totals = _load(rows, states + feature, width), _load(rows, states + second, width)
        hint = ahead + (feature * upcoming_side.features * upcoming_side.bits >> 3) // side.features
        for token in range(count):
            simd.prefetch(hint + token * ahead_stride)
            own_codes, own_scales = codes + token * stride, scales + token * side.groups
            totals = _add_weighted(rows, totals, _decode(side, own_codes, feature, own_scales), weights + token)
            if side.in_pairs:
                value = _decode(side, own_codes, second, own_scales)
                second_totals = _add_weighted(rows, second_totals, value, weights + token)
        _store(rows, second_totals, states + second, width)
        _store(rows, totals, states + feature, width)
