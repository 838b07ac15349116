"""Split-K decoding attention (flash decoding) that reads the codes.

The *rows* of a KV head are the queries of all heads that share it. Its tokens are cut into *splits* of one length, and
a thread owns a range of splits, so one sequence fills all cores. A split is walked in tiles that stay in L1: their
codes are read from memory once, and decoded into registers for up to four rows at a time. For each row, a split writes
a *partial result*: the weighted values, then the maximum score and the sum of the weights. A second pass combines these
in a fixed order, so the bits do not depend on the number of threads.

The kernel is compiled for a *source* of tiles, from `qtensors.py` or `cache.py`, whose `fields` it only passes on:

    keys, values                               Their readers
    query_order                                The reader in the order of whose lanes the queries are staged
    queries_first                              Whether the result is `[batch, queries, heads, features]`
    live_tokens(fields, sequence)              The range of positions that a sequence attends to
    attend(source, fields, split, first, last) Calls `attend_tile` for a part of that range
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
from ...._cpu.pointer import allocate, on_stack, release
from ...._cpu.simd import LANES
from ...._cpu.threads import ALONE, Team, parallel
from ...._torch_private.tensors import empty_strided_cpu
from .. import Problem
from ..cache import CacheProblem
from .online_softmax import Split, multiply
from .readers import to_lanes
from .staging import Strided, offset, stage
from .tile_products import MAX_ROWS, TILE

_SHRINK = 2.0**-32  # Of a split whose sums have overflowed.
_LEAST_SHARED = 1 << 15  # Floats of partial results. One thread combines fewer before another has started.


class Config(NamedTuple):
    split_tokens: int = 512


class _Sizes(NamedTuple):
    kv_heads: int
    group: int
    queries: int
    rows: int
    padded_rows: int  # A multiple of the rows in one pass.
    split_tokens: int
    causal: int


class _Options(NamedTuple):
    query: Any  # This and the mask are `Strided`.
    mask: Any
    scale: float
    softcap: float  # 0 for none.


@inline
def _splits(source: Any, fields: Any, sequence: int, sizes: Any) -> int:
    """Of each KV head of a sequence. They start at multiples of `TILE`."""
    first, last = source.live_tokens(fields, sequence)
    return (last - first // TILE * TILE + sizes.split_tokens - 1) // sizes.split_tokens if first < last else 0


@outline
def _start_split(split: Any, source: Any) -> None:
    """Stages the scaled queries, and clears their partial results. Rows that pad the last pass repeat the last row."""
    sequence, kv_head, _, _, sizes, options, partials, queries, _, _, _, shrink = split
    query = options.query
    key_features = source.keys.features
    row_stride = source.values.features + LANES
    for row in range(sizes.padded_rows):
        head, position = divmod(min(row, sizes.rows - 1), sizes.queries)
        start = offset(query, sequence, kv_head * sizes.group + head, position, 0)
        stage(queries + row * key_features, query.address, query.dtype, start, query.strides[3], key_features)
        for index in range(row * key_features, (row + 1) * key_features, LANES):
            scaled = simd.load(queries + index, LANES) * (options.scale * shrink)
            simd.store(queries + index, to_lanes(source.query_order, scaled), LANES)
        for index in range(row * row_stride, (row + 1) * row_stride, LANES):
            simd.store(partials + index, 0, LANES)
        partials[row * row_stride + source.values.features] = -np.inf


@outline
def _is_finite(partials: Any, rows: int, features: int) -> bool:
    """Of the weighted values of a split."""
    zeros = simd.cast(0, partials)
    for row in range(rows):
        for feature in range(0, features, LANES):
            zeros += simd.load(partials + (row * (features + LANES) + feature), LANES) * 0
    return simd.total(zeros) == 0


@parallel
@inline
def _attend_splits(
    first: int, last: int, partials: Any, source: Any, fields: Any, rows: Any, options: Any, sizes: Any
) -> None:
    """Splits are numbered through the live tokens of all sequences, so ragged lengths leave no thread idle.

    A split that a reader may have made overflow is attended to once more, with smaller terms.
    """
    features = source.values.features
    score_floats = (len(rows) + 1) * TILE + LANES  # With a row for the mask, which is staged in whole vectors.
    tile_floats = score_floats + 2 * (source.keys.groups + source.values.groups) * TILE
    scores = allocate(tile_floats + sizes.padded_rows * source.keys.features, np.float32(0))
    key_scales = scores + score_floats
    scratch = (scores + tile_floats, scores, key_scales, key_scales + 2 * source.keys.groups * TILE)
    for index in range(0, tile_floats, LANES):
        simd.store(scores + index, 0, LANES)
    sequence = 0
    earlier_splits = 0
    for number in range(first, last):
        while number >= earlier_splits + sizes.kv_heads * _splits(source, fields, sequence, sizes):
            earlier_splits += sizes.kv_heads * _splits(source, fields, sequence, sizes)
            sequence += 1
        kv_head, index = divmod(number - earlier_splits, _splits(source, fields, sequence, sizes))
        oldest, length = source.live_tokens(fields, sequence)
        start = oldest // TILE * TILE + index * sizes.split_tokens
        target = partials + number * sizes.padded_rows * (features + LANES)
        for attempt in range(2):
            shrink = _SHRINK if source.values.may_overflow and attempt else 1.0
            split = Split(sequence, kv_head, length, rows, sizes, options, target, *scratch, shrink)
            _start_split(split, source)
            source.attend(source, fields, split, max(start, oldest), min(start + sizes.split_tokens, length))
            if shrink != 1:
                for row in range(sizes.rows):
                    multiply(target + row * (features + LANES), features, 1 / shrink)
            if not source.values.may_overflow or _is_finite(target, sizes.rows, features):
                break
    release(scores)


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
def _combine_heads(
    first: int, last: int, result: Any, partials: Any, source: Any, fields: Any, sinks: Any, sizes: Any
) -> None:
    """`sinks` has an address or 0, a dtype and a stride."""
    address, dtype, stride = sinks
    sink = on_stack(LANES, np.float32(0))
    sink[0] = -np.inf
    features = source.values.features
    heads = sizes.kv_heads * sizes.group
    earlier_splits = 0
    for number in range(last):
        sequence, kv_head = divmod(number, sizes.kv_heads)
        splits = _splits(source, fields, sequence, sizes)
        for row in range(sizes.rows * (number >= first)):
            head, position = divmod(kv_head * sizes.rows + row, sizes.queries)
            if address:
                stage(sink, address, dtype, head * stride, 1, 1)
            index = position * heads + head if source.queries_first else head * sizes.queries + position
            target = result + (sequence * heads * sizes.queries + index) * features
            partial = partials + (earlier_splits * sizes.padded_rows + row) * (features + LANES)
            _combine_row(target, partial, splits, sizes.padded_rows * (features + LANES), features, sink[0])
        earlier_splits += splits


@kernel
def _attend(team: Team, result: Any, shape: Any, fields: Any, inputs: Any, constants: Any) -> None:
    source, rows, fixed_sizes = constants
    batch = shape[0]
    sizes = _Sizes(shape[2 if source.queries_first else 1] // fixed_sizes[0], *fixed_sizes)
    query, mask, scale, softcap, sinks = inputs
    options = _Options(Strided(*query), Strided(*mask), scale, softcap)
    splits = 0
    for sequence in range(batch):
        splits += sizes.kv_heads * _splits(source, fields, sequence, sizes)
    partial_floats = splits * sizes.padded_rows * (source.values.features + LANES)
    partials = allocate(partial_floats, np.float32(0))
    _attend_splits(team, splits, (partials, source, fields, rows, options, sizes))
    combining = ALONE if partial_floats < _LEAST_SHARED else team
    _combine_heads(combining, batch * sizes.kv_heads, (result, partials, source, fields, sinks, sizes))
    release(partials)


def _rows_per_pass(rows: int) -> int:
    if rows <= MAX_ROWS:
        return rows
    return 3 if rows % 3 == 0 and rows % MAX_ROWS else MAX_ROWS


def prepare(config: Config, problem: Problem | CacheProblem, source: Any, variant: Any) -> Callable[..., Tensor]:
    """`variant` tells the types of the source's fields, where the source itself does not."""
    rows = problem.rows
    pass_rows = tuple(range(_rows_per_pass(rows)))
    padded_rows = rows + -rows % len(pass_rows)
    split_tokens = max(config.split_tokens, rows * TILE)  # Many tokens for each row keep the partial results small.
    sizes = (problem.group, problem.queries, rows, padded_rows, split_tokens, int(problem.causal))
    constants = (source, pass_rows, sizes)
    key = (source, variant, len(pass_rows))

    @inlined
    def launch(
        run: Run, query: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], fields: Any, inputs: Any, cost: int
    ) -> Tensor:
        """Gives float32 of `shape`. `inputs` has the fields of `_Options`, and then the sinks."""
        result = run(empty_strided_cpu, shape, strides, torch.float32)
        done = _attend.launch(run, key, run(threads.team, cost), result, shape, fields, inputs, constants)
        return run(operator.getitem, (done, result), 1)  # The result, once the kernel has run.

    return launch
