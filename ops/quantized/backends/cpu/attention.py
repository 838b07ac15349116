"""A few queries attend straight from the codes.

The *rows* of a cached head are the queries of all heads that share it. Each cached head's tokens are cut into *parts*
of one length, which the threads share out, so that one sequence fills them all. A part is walked in tiles that stay in
the first-level cache: their codes are read from memory once, and decoded into registers for up to four rows at a time.
Each part leaves a row's greatest score, total weight and weighted values, and these are joined in order.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._cpu import floats, memory, simd, threads
from ...._cpu.generic import mapped
from ...._cpu.jit import inline, kernel, outline
from ...._cpu.pointer import allocate, release
from ...._cpu.threads import Team, parallel
from ...._cpu.vector import LANES
from ...formats import FORMATS, WHOLE
from ...slices import Parts
from ..portable_attention import in_chunks
from .bytes import bytes_at, read_lanes
from .formats import DECODERS
from .staging import described, stage

_TILE = 64
_LINE = 64
_ONE_BLOCK = 1 << 62


class Config(NamedTuple):
    part_tokens: int = 512


class _Sizes(NamedTuple):
    batch: int
    shared: int  # The heads of the cache.
    queries: int
    rows: int
    padded_rows: int  # Up to whole passes.
    features: int  # Of the values.
    span: int  # The tokens of a part.
    causal: int


@outline
def _stage_scales(factors: Any, terms: Any, layout: Any, sequence: int, head: int, first: int, count: int) -> None:
    """For each group and token of a tile, the two numbers that make a value of a code with one multiply-add."""
    _, _, scale, zero_point, blocks, features = layout
    place = (sequence // blocks[0], head // blocks[1])
    for group in range((features + blocks[3] - 1) // blocks[3]):
        own_factors, own_terms = factors + group * _TILE, terms + group * _TILE
        stage(own_factors, scale, (*place, 0, group), 2, first, count, blocks[2])
        stage(own_terms, zero_point, (*place, 0, group), 2, first, count, blocks[2])
        for token in range(0, count, LANES):
            term = 0 - simd.load(own_terms + token, LANES) * simd.load(own_factors + token, LANES)
            simd.store(own_terms + token, term, LANES)


@inline
def _codes_of(layout: Any, sequence: int, head: int, token: int) -> Any:
    address, strides = layout[:2]
    return bytes_at(address + sequence * strides[0] + head * strides[1] + token * strides[2])


@inline
def _decode(format: Any, codes: Any, factor: Any, term: Any) -> Any:
    return simd.multiply_add(
        simd.cast(format.decode(read_lanes(codes, format.bits), format.bits), factor), factor, term
    )


@inline
def _prefetch(codes: Any, size: int) -> None:
    for byte in range(0, size, _LINE):
        simd.prefetch(codes + byte)


_load_rows = mapped(inline(lambda row, start, stride: simd.load(start + row * stride, LANES)))
_store_rows = mapped(inline(lambda row, vector, start, stride: simd.store(start + row * stride, vector, LANES)))
_zeros = mapped(inline(lambda row, like: simd.cast(0, like)))
_add_products = mapped(
    inline(lambda row, total, key, start, stride: simd.multiply_add(key, simd.load(start + row * stride, LANES), total))
)
_add_weighted = mapped(inline(lambda row, total, value, weights: simd.multiply_add(value, weights[row * _TILE], total)))


@inline
def _score(scores: Any, rows: Any, queries: Any, format: Any, layout: Any, tile: Any, scratch: Any) -> None:
    """The products of some rows with a tile of keys. Their lanes are summed for sixteen tokens together."""
    (codes, count, ahead, ahead_stride, ahead_bytes), (factors, terms, products) = tile, scratch
    stride, block, features = layout[1][2], layout[4][3], layout[5]
    for first in range(0, count, LANES):
        for token in range(first, min(first + LANES, count)):
            _prefetch(ahead + token * ahead_stride, ahead_bytes)
            totals, source, feature, place = _zeros(rows, scores), codes + token * stride, 0, token
            while feature < features:
                factor, term, end = factors[place], terms[place], min(feature + block, features)
                while feature < end:
                    totals = _add_products(
                        rows, totals, _decode(format, source, factor, term), queries + feature, features
                    )
                    feature, source = feature + LANES, source + LANES * format.bits // 8
                place += _TILE
            _store_rows(rows, totals, products + (token - first) * LANES, LANES * LANES)
        for row in range(len(rows)):
            simd.store(scores + (row * _TILE + first), simd.totals(products + row * LANES * LANES), LANES)


@outline
def _weigh(scores: Any, biases: Any, count: int, seen: int, state: Any, features: int) -> None:
    """Turns a row's scores into weights, of which it has `seen`, and rescales its state to the new greatest."""
    earlier = greatest = simd.cast(state[features], scores)
    for first in range(0, count, LANES):
        some = simd.load(scores + first, LANES) + simd.load(biases + first, LANES)
        some = simd.where(simd.lane_numbers(LANES) < seen - first, some, -np.inf)
        simd.store(scores + first, some, LANES)
        greatest = simd.maximum(some, greatest)
    greatest = simd.greatest(greatest)
    shift = simd.where(greatest == -np.inf, 0, greatest)
    total = simd.cast(0, scores)
    for first in range(0, count, LANES):
        weights = floats.exp(simd.load(scores + first, LANES) - shift)
        simd.store(scores + first, weights, LANES)
        total += weights
    if simd.lane(greatest, 0) != state[features]:
        decay = floats.exp(earlier - shift)
        for feature in range(0, features + LANES, LANES):  # The values, and the total behind them.
            simd.store(state + feature, simd.load(state + feature, LANES) * decay, LANES)
    state[features], state[features + 1] = simd.lane(greatest, 0), state[features + 1] + simd.total(total)


@inline
def _accumulate(states: Any, rows: Any, weights: Any, format: Any, layout: Any, tile: Any, scratch: Any) -> None:
    """Adds a tile of weighted values to the states of some rows."""
    (codes, count, ahead, ahead_stride, ahead_bytes), (factors, terms) = tile, scratch
    stride, block, features = layout[1][2], layout[4][3], layout[5]
    for feature in range(0, features, LANES):
        totals, source = _load_rows(rows, states + feature, features + LANES), codes + feature * format.bits // 8
        own_factors, own_terms = factors + feature // block * _TILE, terms + feature // block * _TILE
        upcoming = ahead + feature * ahead_bytes // features
        for token in range(count):
            simd.prefetch(upcoming + token * ahead_stride)
            value = _decode(format, source + token * stride, own_factors[token], own_terms[token])
            totals = _add_weighted(rows, totals, value, weights + token)
        _store_rows(rows, totals, states + feature, features + LANES)


@inline
def _attend_part(
    states: Any, rows: Any, place: Any, keys: Any, values: Any, query: Any, mask: Any, sizes: Any, scratch: Any
) -> None:
    (sequence, head, first, live), (key_format, key_layout), (value_format, value_layout) = place, keys, values
    (query_source, factor), depth, width = query, key_layout[5], sizes.features + LANES
    scores, biases, products = scratch, scratch + len(rows) * _TILE, scratch + (len(rows) + 1) * _TILE
    queries = products + len(rows) * LANES * LANES
    key_factors = queries + sizes.padded_rows * depth
    key_terms = key_factors + depth // LANES * _TILE
    value_factors = key_terms + depth // LANES * _TILE
    value_terms = value_factors + sizes.features // LANES * _TILE
    heads = head * (sizes.rows // sizes.queries)
    for row in range(sizes.padded_rows):
        real = min(row, sizes.rows - 1)
        stage(
            queries + row * depth,
            query_source,
            (sequence, heads + real // sizes.queries, real % sizes.queries, 0),
            3,
            0,
            depth,
            1,
        )
        for feature in range(row * depth, (row + 1) * depth, LANES):
            simd.store(queries + feature, simd.load(queries + feature, LANES) * factor, LANES)
        for feature in range(row * width, (row + 1) * width, LANES):
            simd.store(states + feature, 0, LANES)
        states[row * width + sizes.features] = -np.inf
    stage(biases, mask, (sequence, heads, 0, 0), 3, first, min(_TILE, live - first), 1)
    for token in range(first, min(first + sizes.span, live), _TILE):
        count = min(_TILE, live - token)
        key_codes, value_codes = (
            _codes_of(key_layout, sequence, head, token),
            _codes_of(value_layout, sequence, head, token),
        )
        key_stride, value_stride = key_layout[1][2], value_layout[1][2]
        key_tile = (key_codes, count, value_codes, value_stride, sizes.features * value_format.bits // 8)
        value_tile = (value_codes, count, key_codes + _TILE * key_stride, key_stride, depth * key_format.bits // 8)
        _stage_scales(key_factors, key_terms, key_layout, sequence, head, token, count)
        _stage_scales(value_factors, value_terms, value_layout, sequence, head, token, count)
        for top in range(0, sizes.rows, len(rows)):
            _score(
                scores,
                rows,
                queries + top * depth,
                key_format,
                key_layout,
                key_tile,
                (key_factors, key_terms, products),
            )
            for row in range(top, min(top + len(rows), sizes.rows)):
                member, turn = row // sizes.queries, row % sizes.queries
                if mask[0]:
                    stage(biases, mask, (sequence, heads + member, turn, 0), 3, token, count, 1)
                seen = min(live - token - sizes.causal * (sizes.queries - 1 - turn), count)
                _weigh(scores + (row - top) * _TILE, biases, count, seen, states + row * width, sizes.features)
            _accumulate(
                states + top * width, rows, scores, value_format, value_layout, value_tile, (value_factors, value_terms)
            )


@parallel
@inline
def _attend_share(first: int, last: int, states: Any, lengths: Any, rows: Any, operands: Any, sizes: Any) -> None:
    """Parts are numbered through the live tokens of all sequences, so ragged lengths leave no thread idle."""
    keys, values, query, mask = operands
    depth, sequence, earlier = keys[1][5], 0, 0
    room = (len(rows) + 1 + (depth + sizes.features) // LANES * 2) * _TILE + len(rows) * LANES * LANES
    scratch = allocate(room + sizes.padded_rows * depth, np.float32(0))
    for place in range(0, room, LANES):  # Unused lanes are computed on too, and must hold nothing slow.
        simd.store(scratch + place, 0, LANES)
    for part in range(first, last):
        while part >= earlier + sizes.shared * _parts(lengths[sequence], sizes):
            sequence, earlier = sequence + 1, earlier + sizes.shared * _parts(lengths[sequence], sizes)
        head, number = divmod(part - earlier, _parts(lengths[sequence], sizes))
        own = states + part * sizes.padded_rows * (sizes.features + LANES)
        where = (sequence, head, number * sizes.span, lengths[sequence])
        _attend_part(own, rows, where, keys, values, query, mask, sizes, scratch)
    release(scratch)


@inline
def _parts(length: int, sizes: Any) -> int:
    return (length + sizes.span - 1) // sizes.span


@inline
def _join(result: Any, states: Any, parts: int, stride: int, features: int) -> None:
    """One row's result from its states, which are `stride` apart."""
    greatest, total = np.float32(-np.inf), np.float32(0)
    for part in range(parts):
        greatest = max(greatest, states[part * stride + features])
    shift = simd.cast(0 if greatest == -np.inf else greatest, states)
    for part in range(parts):
        own = states + (part * stride + features)
        own[0] = simd.lane(floats.exp(own[0] - shift), 0)
        total += own[0] * own[1]
    for feature in range(0, features, LANES):
        values = simd.cast(0, states)
        for part in range(parts):
            own = states + part * stride
            values = simd.multiply_add(simd.load(own + feature, LANES), own[features], values)
        simd.store(result + feature, values / (1 if total == 0 else total), LANES)


@parallel
@inline
def _join_share(first: int, last: int, result: Any, states: Any, lengths: Any, sizes: Any) -> None:
    width, earlier = sizes.features + LANES, 0
    for head in range(last):
        parts = _parts(lengths[head // sizes.shared], sizes)
        for row in range(sizes.rows * (head >= first)):
            own = states + (earlier * sizes.padded_rows + row) * width
            target = result + (head * sizes.rows + row) * sizes.features
            _join(target, own, parts, sizes.padded_rows * width, sizes.features)
        earlier += parts


@kernel
def _attend(
    team: Team, result: Any, states: Any, lengths: Any, tokens: int, rows: Any, operands: Any, given: Any
) -> None:
    """`rows` is 0, 1 and so on, as many as a pass takes. If `tokens` is not negative, `lengths` is filled with it."""
    sizes, parts = _Sizes(*given), 0
    for sequence in range(sizes.batch):
        lengths[sequence] = lengths[sequence] if tokens < 0 else tokens
        parts += sizes.shared * _parts(lengths[sequence], sizes)
    _attend_share(team, parts, (states, lengths, rows, operands, sizes))
    _join_share(team, sizes.batch * sizes.shared, (result, states, lengths, sizes))


def attends_to(cache: Parts) -> bool:
    """Whether each vector of features has one scale."""
    block, features = cache.scales.block_shape[3], cache.shape[3]
    return features % LANES == 0 and (block == WHOLE or block >= features or block % LANES == 0)


def _side(cache: Parts) -> tuple[Any, ...]:
    data, _, format, (scale, zero_point, block_shape) = cache
    (*strides, _), blocks = data.stride(), tuple([_ONE_BLOCK if block == WHOLE else block for block in block_shape])
    codes = (data.data_ptr(), tuple([stride * data.itemsize for stride in strides]))
    features = data.size(3) * FORMATS[format].packing
    return DECODERS[format], (
        *codes,
        described(scale),
        described(zero_point),
        (*blocks[:3], min(blocks[3], features)),
        features,
    )


def attend(
    config: Config, query: Tensor, keys: Parts, values: Parts, mask: Any, lengths: Any, causal: bool, factor: float
) -> Tensor:
    if keys.data.stride(3) != 1 or values.data.stride(3) != 1:
        return in_chunks(query, keys, values, mask, lengths, causal, factor)
    (batch, heads, queries, _), (_, shared, tokens, features) = query.shape, values.shape
    rows = heads // shared * queries
    at_once = rows if rows <= 4 else 3 if rows % 3 == 0 and rows % 4 else 4
    padded_rows, span = -(-rows // at_once) * at_once, max(config.part_tokens, rows * _TILE)  # Keeps the states small.
    result = memory.empty((batch, heads, queries, features), torch.float32)
    states = memory.empty((batch * shared * -(-tokens // span), padded_rows, features + LANES), torch.float32)
    live = (memory.empty((batch,), torch.int64), tokens) if lengths is None else (lengths.long().clone(), -1)
    operands = (_side(keys), _side(values), (described(query), factor), described(mask))
    sizes = (batch, shared, queries, rows, padded_rows, features, span, int(causal))
    team = threads.team(batch * shared * tokens * features * (rows + 2))
    _attend[keys.format, values.format, at_once](team, result, states, *live, (*range(at_once),), operands, sizes)
    return result if query.dtype == torch.float32 else result.to(query.dtype)
