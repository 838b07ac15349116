"""Split-K decoding attention (flash decoding) that reads the codes.

The *rows* of a KV head are the queries of all heads that share it. Its tokens are cut into *splits* of one length, and
a thread owns a range of splits, so one sequence fills all cores. A split is walked in tiles that stay in L1: their
codes are read from memory once, and decoded into registers for up to four rows at a time. For each row, a split writes
a *partial result*: the weighted values, then the maximum score and the sum of the weights. A second pass combines these
in a fixed order, so the bits do not depend on the number of threads.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._core.steps import Run, inlined
from ...._cpu import floats, simd, threads
from ...._cpu.jit import inline, kernel, outline
from ...._cpu.pointer import allocate, on_stack, pointer_to, release
from ...._cpu.simd import LANES
from ...._cpu.threads import Team, parallel
from ...._torch_private.tensors import empty_strided_cpu
from ....quantized.backends.cpu.bytes import bytes_at
from .. import Problem
from .staging import ZEROS, Strided, offset, stage
from .tile_products import MAX_ROWS, TILE, accumulate, score


class Config(NamedTuple):
    split_tokens: int = 512


class _Sizes(NamedTuple):
    kv_heads: int
    group: int
    queries: int
    rows: int
    padded_rows: int  # A multiple of the rows in one pass.
    features: int  # Of the values.
    split_tokens: int
    causal: int


class _Cache(NamedTuple):
    reader: Any
    codes: Any  # Each of these three is a `Strided`. The strides of the codes count bytes.
    scale: Any
    zero_point: Any
    block_shape: tuple[int, ...]  # Without the features.


class _Operands(NamedTuple):
    query: Any
    keys: Any
    values: Any
    mask: Any
    scale: float
    softcap: float  # 0 for none.


@inline
def _cache(fields: Any) -> Any:
    reader, codes, scale, zero_point, block_shape = fields
    zero_point = Strided(*(zero_point if reader.has_zero_point else ZEROS))
    return _Cache(reader, Strided(*codes), Strided(*scale), zero_point, block_shape if reader.is_shared else (1, 1, 1))


@inline
def _length(lengths: Any, sequence: int) -> int:
    """A sequence's live tokens. `lengths` has an address or 0, an item size, a stride, and the number of all tokens."""
    address, itemsize, stride, length = lengths
    if itemsize == 8:
        length = pointer_to(address, "int64")[sequence * stride]
    elif itemsize == 4:
        length = np.int64(pointer_to(address, "int32")[sequence * stride])
    return length


@inline
def _splits(lengths: Any, sequence: int, sizes: Any) -> int:
    """Of each KV head of a sequence."""
    return (_length(lengths, sequence) + sizes.split_tokens - 1) // sizes.split_tokens


@outline
def _stage_scales(factors: Any, cache: Any, sequence: int, head: int, first: int, count: int) -> None:
    """For each token and group of a tile, the factor, and behind those the bias, that turn a code into its value."""
    groups = cache.reader.groups
    biases = factors + groups * TILE
    sequence_block = sequence // cache.block_shape[0]
    head_block = head // cache.block_shape[1]
    for is_bias in range(2):
        source = cache.zero_point if is_bias else cache.scale
        target = biases if is_bias else factors
        _, _, token_stride, group_stride = source.strides
        is_flat = cache.block_shape[2] == 1 and (groups == 1 or token_stride == groups * group_stride)
        if not source.address or is_flat:
            start = offset(source, sequence_block, head_block, first, 0)
            stride = token_stride if groups == 1 else group_stride
            stage(target, source.address, source.dtype, start, stride, count * groups)
            continue
        for token in range(count):
            start = offset(source, sequence_block, head_block, (first + token) // cache.block_shape[2], 0)
            stage(target + token * groups, source.address, source.dtype, start, group_stride, groups)
    for index in range(0, count * groups if cache.zero_point.address else 0, LANES):
        simd.store(biases + index, 0 - simd.load(biases + index, LANES) * simd.load(factors + index, LANES), LANES)


@outline
def _start_split(partials: Any, queries: Any, operands: Any, sequence: int, first_head: int, sizes: Any) -> None:
    """Stages the scaled queries, and clears their partial results. Rows that pad the last pass repeat the last row."""
    query = operands.query
    key_features = operands.keys.reader.features
    row_stride = sizes.features + LANES
    for row in range(sizes.padded_rows):
        head, position = divmod(min(row, sizes.rows - 1), sizes.queries)
        start = offset(query, sequence, first_head + head, position, 0)
        stage(queries + row * key_features, query.address, query.dtype, start, query.strides[3], key_features)
        for index in range(row * key_features, (row + 1) * key_features, LANES):
            simd.store(queries + index, simd.load(queries + index, LANES) * operands.scale, LANES)
        for index in range(row * row_stride, (row + 1) * row_stride, LANES):
            simd.store(partials + index, 0, LANES)
        partials[row * row_stride + sizes.features] = -np.inf


@outline
def _cap(scores: Any, count: int, softcap: float) -> None:
    for index in range(0, count, LANES):
        simd.store(scores + index, floats.tanh(simd.load(scores + index, LANES) / softcap) * softcap, LANES)


@inline
def _online_softmax(scores: Any, biases: Any, count: int, visible: int, partial: Any, features: int) -> None:
    """Turns `count` scores, of which a row sees `visible`, into weights, and rescales its partial result."""
    old_maximum = simd.cast(partial[features], scores)
    maximum = old_maximum
    for first in range(0, count, LANES):
        biased = simd.load(scores + first, LANES) + simd.load(biases + first, LANES)
        biased = simd.where(simd.lane_numbers(LANES) < max(visible, 0) - first, biased, -np.inf)
        simd.store(scores + first, biased, LANES)
        maximum = simd.maximum(biased, maximum)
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


@inline
def _attend_split(partials: Any, rows: Any, split: Any, operands: Any, sizes: Any, scratch: Any) -> None:
    """While a tile's keys are multiplied its values are prefetched, and while those are, the next tile's keys."""
    sequence, kv_head, first, length = split
    _, keys, values, mask, _, softcap = operands
    biases = scratch
    scores = biases + TILE
    key_scales = scores + len(rows) * TILE
    value_scales = key_scales + 2 * keys.reader.groups * TILE
    queries = value_scales + 2 * values.reader.groups * TILE
    first_head = kv_head * sizes.group
    key_stride = keys.codes.strides[2]
    value_stride = values.codes.strides[2]
    features = values.reader.features
    row_stride = features + LANES

    _start_split(partials, queries, operands, sequence, first_head, sizes)
    for token in range(first, min(first + sizes.split_tokens, length), TILE):
        count = min(TILE, length - token)
        key_codes = bytes_at(keys.codes.address + offset(keys.codes, sequence, kv_head, token, 0))
        value_codes = bytes_at(values.codes.address + offset(values.codes, sequence, kv_head, token, 0))
        key_tile = (key_codes, key_stride, key_scales, count)
        value_tile = (value_codes, value_stride, value_scales, count)
        next_keys = (key_codes + TILE * key_stride, key_stride)
        _stage_scales(key_scales, keys, sequence, kv_head, token, count)
        _stage_scales(value_scales, values, sequence, kv_head, token, count)
        for top in range(0, sizes.rows, len(rows)):
            pass_queries = queries + top * keys.reader.features
            score(scores, rows, pass_queries, keys.reader, key_tile, value_tile[:2], values.reader)
            if softcap:
                _cap(scores, len(rows) * TILE, softcap)
            for row in range(top, min(top + len(rows), sizes.rows)):
                head, position = divmod(row, sizes.queries) if sizes.queries > 1 else (row, 0)
                if mask.address:
                    start = offset(mask, sequence, first_head + head, position, token)
                    stage(biases, mask.address, mask.dtype, start, mask.strides[3], count)
                visible = min(length - token - sizes.causal * (sizes.queries - 1 - position), count)
                partial = partials + row * row_stride
                _online_softmax(scores + (row - top) * TILE, biases, count, visible, partial, features)
            accumulate(partials + top * row_stride, rows, scores, values.reader, value_tile, next_keys, keys.reader)


@parallel
@inline
def _attend_splits(first: int, last: int, partials: Any, lengths: Any, rows: Any, operands: Any, sizes: Any) -> None:
    """Splits are numbered through the live tokens of all sequences, so ragged lengths leave no thread idle."""
    tile_floats = (len(rows) + 1 + 2 * (operands.keys.reader.groups + operands.values.reader.groups)) * TILE
    scratch = allocate(tile_floats + sizes.padded_rows * operands.keys.reader.features, np.float32(0))
    for index in range(0, tile_floats, LANES):
        simd.store(scratch + index, 0, LANES)
    sequence = 0
    earlier_splits = 0
    for number in range(first, last):
        while number >= earlier_splits + sizes.kv_heads * _splits(lengths, sequence, sizes):
            earlier_splits += sizes.kv_heads * _splits(lengths, sequence, sizes)
            sequence += 1
        kv_head, index = divmod(number - earlier_splits, _splits(lengths, sequence, sizes))
        split = (sequence, kv_head, index * sizes.split_tokens, _length(lengths, sequence))
        target = partials + number * sizes.padded_rows * (sizes.features + LANES)
        _attend_split(target, rows, split, operands, sizes, scratch)
    release(scratch)


@outline
def _combine_row(result: Any, partials: Any, splits: int, stride: int, features: int, sink: Any) -> None:
    """One row's result from its partial results, which are `stride` apart."""
    maximum = sink
    for split in range(splits):
        maximum = max(maximum, partials[split * stride + features])
    shift = simd.cast(0 if maximum == -np.inf else maximum, partials)
    total = simd.lane(floats.exp(sink - shift), 0)
    for split in range(splits):
        statistics = partials + (split * stride + features)
        statistics[0] = simd.lane(floats.exp(statistics[0] - shift), 0)  # The split's weight replaces its maximum.
        total += statistics[0] * statistics[1]
    for feature in range(0, features, LANES):
        values = simd.cast(0, partials)
        for split in range(splits):
            partial = partials + split * stride
            values = simd.multiply_add(simd.load(partial + feature, LANES), partial[features], values)
        simd.store(result + feature, values / (1 if total == 0 else total), LANES)


@parallel
@inline
def _combine_heads(first: int, last: int, result: Any, partials: Any, lengths: Any, sinks: Any, sizes: Any) -> None:
    address, dtype, stride = sinks
    sink = on_stack(LANES, np.float32(0))
    sink[0] = -np.inf
    row_stride = sizes.features + LANES
    earlier_splits = 0
    for kv_head in range(last):
        splits = _splits(lengths, kv_head // sizes.kv_heads, sizes)
        for row in range(sizes.rows * (kv_head >= first)):
            source = partials + (earlier_splits * sizes.padded_rows + row) * row_stride
            target = result + (kv_head * sizes.rows + row) * sizes.features
            if address:
                stage(
                    sink, address, dtype, (kv_head % sizes.kv_heads * sizes.group + row // sizes.queries) * stride, 1, 1
                )
            _combine_row(target, source, splits, sizes.padded_rows * row_stride, sizes.features, sink[0])
        earlier_splits += splits


@kernel
def _attend(
    team: Team, result: Any, shape: Any, lengths: Any, inputs: Any, sinks: Any, rows: Any, constants: Any
) -> None:
    """`rows` is 0, 1 and so on, as many as one pass takes."""
    batch, heads, _, _ = shape
    sizes = _Sizes(heads // constants[0], *constants)
    query, keys, values, mask, scale, softcap = inputs
    operands = _Operands(Strided(*query), _cache(keys), _cache(values), Strided(*mask), scale, softcap)
    splits = 0
    for sequence in range(batch):
        splits += sizes.kv_heads * _splits(lengths, sequence, sizes)
    partials = allocate(splits * sizes.padded_rows * (sizes.features + LANES), np.float32(0))
    _attend_splits(team, splits, (partials, lengths, rows, operands, sizes))
    _combine_heads(team, batch * sizes.kv_heads, (result, partials, lengths, sinks, sizes))
    release(partials)


def _rows_per_pass(rows: int) -> int:
    if rows <= MAX_ROWS:
        return rows
    return 3 if rows % 3 == 0 and rows % MAX_ROWS else MAX_ROWS


def prepare(config: Config, problem: Problem, readers: tuple[Any, Any]) -> Callable[..., Tensor]:
    rows = problem.rows
    pass_rows = tuple(range(_rows_per_pass(rows)))
    padded_rows = rows + -rows % len(pass_rows)
    split_tokens = max(config.split_tokens, rows * TILE)  # Many tokens for each row keep the partial results small.
    sizes = (
        problem.group,
        problem.queries,
        rows,
        padded_rows,
        problem.values.features,
        split_tokens,
        int(problem.causal),
    )
    variant = (*readers, len(pass_rows))

    @inlined
    def launch(
        run: Run,
        query: Tensor,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        lengths: Any,
        inputs: Any,
        sinks: Any,
        cost: int,
    ) -> Tensor:
        """Gives float32 of `shape`. `inputs` has the fields of `_Operands`, with tensors as their addresses."""
        result = run(empty_strided_cpu, shape, strides, torch.float32)
        done = _attend.launch(
            run, variant, run(threads.team, cost), result, shape, lengths, inputs, sinks, pass_rows, sizes
        )
        return run(operator.getitem, (done, result), 1)  # The result, once the kernel has run.

    return launch
