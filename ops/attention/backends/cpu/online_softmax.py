"""One step of attention: a tile of tokens joins the partial results of a split."""

from typing import Any, NamedTuple

import numpy as np

from ...._cpu import floats, simd
from ...._cpu.jit import inline, outline
from ...._cpu.simd import LANES
from .staging import offset, stage
from .tile_products import TILE, Tile, accumulate, stride_of


class Split(NamedTuple):
    """A range of one KV head's tokens, and the scratch memory that its thread attends to them in."""

    sequence: int
    kv_head: int
    length: int  # The position after the sequence's last token.
    rows: tuple[int, ...]  # 0, 1 and so on, as many as one pass takes.
    sizes: Any
    options: Any
    partials: Any
    queries: Any
    scores: Any
    key_scales: Any  # These two are for a `Tile`.
    value_scales: Any
    shrink: float  # A power of two on the queries and on the weights, which keeps their sums with the codes finite.


@outline
def multiply(vectors: Any, count: int, factor: float) -> None:
    for index in range(0, count, LANES):
        simd.store(vectors + index, simd.load(vectors + index, LANES) * factor, LANES)


@outline
def _cap(scores: Any, count: int, softcap: float) -> None:
    for index in range(0, count, LANES):
        simd.store(scores + index, floats.tanh(simd.load(scores + index, LANES) / softcap) * softcap, LANES)


@outline
def _mask(scores: Any, biases: Any, first: int, last: int, count: int) -> None:
    """Adds the biases to the scores `first` to `last`, and hides the others."""
    for index in range(0, count, LANES):
        lanes = simd.lane_numbers(LANES) + index
        biased = simd.load(scores + index, LANES) + simd.load(biases + index, LANES)
        simd.store(scores + index, simd.where((lanes >= first) & (lanes < last), biased, -np.inf), LANES)


@outline
def _weigh(scores: Any, count: int, partial: Any, features: int) -> None:
    """Turns a row's scores into weights, and rescales its partial result."""
    old_maximum = simd.cast(partial[features], scores)
    maximum = old_maximum
    for first in range(0, count, LANES):
        maximum = simd.maximum(simd.load(scores + first, LANES), maximum)
    maximum = simd.greatest(maximum)
    shift = simd.where(maximum == -np.inf, 0, maximum)
    total = simd.cast(0, scores)
    for first in range(0, count, LANES):
        weights = floats.exp(simd.load(scores + first, LANES) - shift)
        simd.store(scores + first, weights, LANES)
        total += weights
    if simd.lane(maximum, 0) != partial[features]:
        correction = floats.exp(old_maximum - shift)
        for index in range(0, features + LANES, LANES):  # The values, and the sum of weights behind them.
            simd.store(partial + index, simd.load(partial + index, LANES) * correction, LANES)
    partial[features] = simd.lane(maximum, 0)
    partial[features + 1] = partial[features + 1] + simd.total(total)


@outline
def _clear_dead(scales: Any, arrays: int, first: int, last: int) -> None:
    """A weight of 0 would not hide a NaN among them."""
    for index in range(0, arrays * TILE, LANES):
        lanes = simd.lane_numbers(LANES) + index % TILE
        kept = simd.where((lanes >= first) & (lanes < last), simd.load(scales + index, LANES), 0)
        simd.store(scales + index, kept, LANES)


@inline
def attend_tile(split: Any, score: Any, keys: Any, values: Any, token: int, live: Any) -> None:
    """Attends to the range `live` of the tile that starts at position `token`.

    While its keys are multiplied its values are prefetched, and while those are, the next tile's keys.
    """
    sequence, kv_head, length, rows, sizes, options, partials, queries, scores, _, _, shrink = split
    mask = options.mask
    first, count = live
    features = values.reader.features
    row_stride = features + LANES
    biases = scores + len(rows) * TILE
    next_keys = Tile(keys.reader, keys.codes + TILE * stride_of(keys), keys.stride, keys.scales)
    if values.reader.is_scaled and count - first < TILE:
        _clear_dead(values.scales, 2 * values.reader.groups, first, count)
    for top in range(0, sizes.rows, len(rows)):
        score(scores, rows, queries + top * keys.reader.features, keys, count, values)
        if shrink != 1:
            multiply(scores, len(rows) * TILE, 1 / shrink)
        if options.softcap:
            _cap(scores, len(rows) * TILE, options.softcap)
        for row in range(top, min(top + len(rows), sizes.rows)):
            head, position = divmod(row, sizes.queries) if sizes.queries > 1 else (row, 0)
            row_scores = scores + (row - top) * TILE
            visible = min(length - token - sizes.causal * (sizes.queries - 1 - position), count)
            if mask.address:
                start = offset(mask, sequence, kv_head * sizes.group + head, position, token + first)
                stage(biases + first, mask.address, mask.dtype, start, mask.strides[3], count - first)
            if mask.address or visible - first < TILE:
                _mask(row_scores, biases, first, visible, count)
            _weigh(row_scores, count, partials + row * row_stride, features)
        if shrink != 1:
            multiply(scores, len(rows) * TILE, shrink)
        accumulate(partials + top * row_stride, rows, scores, values, live, next_keys)
