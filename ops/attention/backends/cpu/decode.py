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
from ...._cpu.jit import inline, kernel, outline
from ...._cpu.pointer import allocate, release
from ...._cpu.simd import LANES
from ...._cpu.threads import Team, parallel
from ....quantized.backends.cpu.bytes import bytes_at
from ....quantized.formats import FORMATS, WHOLE
from ....quantized.parts import Parts
from .staging import described, offset, stage
from .tile_products import TILE, accumulate, score, side_for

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
def _stage_scales(target: Any, layout: Any, groups: int, sequence: int, head: int, first: int, count: int) -> None:
    """For each token and group of a tile, the factor, and further on the term, that make a value of a code."""
    _, scale, zero_point, blocks = layout
    sequence, head, terms = sequence // blocks[0], head // blocks[1], target + groups * TILE
    for part in range(2):
        source, own = (zero_point, terms) if part else (scale, target)
        start = offset(source, sequence, head, first, 0)
        if not source[0] or (blocks[2] == 1 and (groups == 1 or source[4] == groups * source[5])):
            stage(own, source[0], source[1], start, source[4] if groups == 1 else source[5], count * groups)
            continue
        for token in range(count):
            start = offset(source, sequence, head, (first + token) // blocks[2], 0)
            stage(own + token * groups, source[0], source[1], start, source[5], groups)
    for place in range(0, count * groups if zero_point[0] else 0, LANES):
        simd.store(terms + place, 0 - simd.load(terms + place, LANES) * simd.load(target + place, LANES), LANES)


@outline
def _start(states: Any, queries: Any, query: Any, factor: float, place: Any, depth: int, sizes: Any) -> None:
    """Stages the scaled queries, and empties their states. The rows that fill the last pass repeat the last one."""
    (sequence, heads), width = place, sizes.features + LANES
    for row in range(sizes.padded_rows):
        member, turn = divmod(min(row, sizes.rows - 1), sizes.queries)
        stage(
            queries + row * depth, query[0], query[1], offset(query, sequence, heads + member, turn, 0), query[5], depth
        )
        for feature in range(row * depth, (row + 1) * depth, LANES):
            simd.store(queries + feature, simd.load(queries + feature, LANES) * factor, LANES)
        for feature in range(row * width, (row + 1) * width, LANES):
            simd.store(states + feature, 0, LANES)
        states[row * width + sizes.features] = -np.inf


@inline
def _weigh(scores: Any, biases: Any, seen: int, state: Any, features: int) -> None:
    """Turns a row's scores into weights, of which it has `seen`, and rescales its state to the new greatest."""
    earlier = greatest = simd.cast(state[features], scores)
    for first in range(0, TILE, LANES):
        some = simd.load(scores + first, LANES) + simd.load(biases + first, LANES)
        some = simd.where(simd.lane_numbers(LANES) < max(seen, 0) - first, some, -np.inf)
        simd.store(scores + first, some, LANES)
        greatest = simd.maximum(some, greatest)
    greatest = simd.greatest(greatest)
    shift, total = simd.where(greatest == -np.inf, 0, greatest), simd.cast(0, scores)
    for first in range(0, TILE, LANES):
        weights = floats.exp(simd.load(scores + first, LANES) - shift)
        simd.store(scores + first, weights, LANES)
        total += weights
    if simd.lane(greatest, 0) != state[features]:
        decay = floats.exp(earlier - shift)
        for feature in range(0, features + LANES, LANES):  # The values, and the total behind them.
            simd.store(state + feature, simd.load(state + feature, LANES) * decay, LANES)
    state[features], state[features + 1] = simd.lane(greatest, 0), state[features + 1] + simd.total(total)


@inline
def _attend_part(states: Any, rows: Any, place: Any, operands: Any, sizes: Any, scratch: Any) -> None:
    """While one side of a tile is multiplied, the side that comes next is fetched."""
    (sequence, head, first, live), (key_side, keys, value_side, values, query, factor, mask) = place, operands
    biases, scores, key_scales = scratch, scratch + TILE, scratch + (len(rows) + 1) * TILE
    value_scales = key_scales + 2 * key_side.groups * TILE
    queries, heads = value_scales + 2 * value_side.groups * TILE, head * (sizes.rows // sizes.queries)
    _start(states, queries, query, factor, (sequence, heads), key_side.features, sizes)
    key_stride, value_stride, width = keys[0][4], values[0][4], value_side.features + LANES
    for token in range(first, min(first + sizes.span, live), TILE):
        count = min(TILE, live - token)
        key_codes = bytes_at(keys[0][0] + offset(keys[0], sequence, head, token, 0))
        value_codes = bytes_at(values[0][0] + offset(values[0], sequence, head, token, 0))
        key_tile, next_keys = (key_codes, key_stride, key_scales, count), (key_codes + TILE * key_stride, key_stride)
        value_tile = (value_codes, value_stride, value_scales, count)
        _stage_scales(key_scales, keys, key_side.groups, sequence, head, token, count)
        _stage_scales(value_scales, values, value_side.groups, sequence, head, token, count)
        for top in range(0, sizes.rows, len(rows)):
            score(scores, rows, queries + top * key_side.features, key_side, key_tile, value_tile[:2], value_side)
            for row in range(top, min(top + len(rows), sizes.rows)):
                member, turn = divmod(row, sizes.queries) if sizes.queries > 1 else (row, 0)
                if mask[0]:
                    stage(biases, mask[0], mask[1], offset(mask, sequence, heads + member, turn, token), mask[5], count)
                seen = min(live - token - sizes.causal * (sizes.queries - 1 - turn), count)
                _weigh(scores + (row - top) * TILE, biases, seen, states + row * width, value_side.features)
            accumulate(states + top * width, rows, scores, value_side, value_tile, next_keys, key_side)


@parallel
@inline
def _attend_share(first: int, last: int, states: Any, lengths: Any, rows: Any, operands: Any, sizes: Any) -> None:
    """Parts are numbered through the live tokens of all sequences, so ragged lengths leave no thread idle."""
    room, sequence, earlier = (len(rows) + 1 + 2 * (operands[0].groups + operands[2].groups)) * TILE, 0, 0
    scratch = allocate(room + sizes.padded_rows * operands[0].features, np.float32(0))
    for place in range(0, room, LANES):
        simd.store(scratch + place, 0, LANES)
    for part in range(first, last):
        while part >= earlier + sizes.shared * _parts(lengths[sequence], sizes):
            sequence, earlier = sequence + 1, earlier + sizes.shared * _parts(lengths[sequence], sizes)
        head, number = divmod(part - earlier, _parts(lengths[sequence], sizes))
        own = states + part * sizes.padded_rows * (sizes.features + LANES)
        _attend_part(own, rows, (sequence, head, number * sizes.span, lengths[sequence]), operands, sizes, scratch)
    release(scratch)


@inline
def _parts(length: int, sizes: Any) -> int:
    return (length + sizes.span - 1) // sizes.span


@outline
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
    is_small = FORMATS[cache.format].bits <= 8 and not cache.padding
    return is_small and features % LANES == 0 and (block == WHOLE or block >= features or block % LANES == 0)


def _side(cache: Parts) -> tuple[Any, ...]:
    """What the kernel is compiled for, and where the cache lies. The strides of the codes count bytes."""
    data, _, format, (scale, zero_point, block_shape) = cache
    blocks, features = [_ONE_BLOCK if block == WHOLE else block for block in block_shape], data.size(3)
    features *= FORMATS[format].packing
    side = side_for(format, features, min(blocks[3], features), zero_point is not None)
    return side, ((data.data_ptr(), 0, *data.stride()), described(scale), described(zero_point), tuple(blocks))


def attend(
    config: Config, query: Tensor, keys: Parts, values: Parts, mask: Any, lengths: Any, causal: bool, factor: float
) -> Tensor:
    (batch, heads, queries, _), (_, shared, tokens, features) = query.shape, values.shape
    rows = heads // shared * queries
    at_once = rows if rows <= 4 else 3 if rows % 3 == 0 and rows % 4 else 4
    padded_rows, span = -(-rows // at_once) * at_once, max(config.part_tokens, rows * TILE)  # Keeps the states small.
    result = memory.empty((batch, heads, queries, features), torch.float32)
    states = memory.empty((batch * shared * -(-tokens // span), padded_rows, features + LANES), torch.float32)
    live = (memory.empty((batch,), torch.int64), tokens) if lengths is None else (lengths.long().clone(), -1)
    operands = (*_side(keys), *_side(values), described(query), factor, described(mask))
    sizes = (batch, shared, queries, rows, padded_rows, features, span, int(causal))
    team = threads.team(batch * shared * tokens * features * (rows + 2))
    _attend[operands[0], operands[2], at_once](team, result, states, *live, (*range(at_once),), operands, sizes)
    return result if query.dtype == torch.float32 else result.to(query.dtype)
