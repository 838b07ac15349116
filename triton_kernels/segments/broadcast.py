"""Computes each row from its own inputs and its segment's, with equal work for all programs whatever the lengths."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import Launcher, all_registers, warp_size
from .bounds import bisect, bracket, clamped, entry_of
from .formulas import BROADCASTS, broadcast_row
from .tiling import UNSPECIALISED, Sizes, own_block, tiling
from .tuples import advance_each, load_each, store_each

_GROUP = 16


@triton.jit
def ends_before(segment: tl.tensor, target: tl.tuple) -> tl.tensor:
    offsets, row = target
    return tl.load(offsets + 1 + segment) <= row


@triton.jit
def _ends_before_nearby(segment: tl.tensor, target: tl.tuple) -> tl.tensor:
    offsets, row = target
    return _valid_offset(offsets + 1 + segment, row.dtype) <= row


@triton.jit
def _sample_ends_before(sample: tl.tensor, target: tl.tuple) -> tl.tensor:
    ends, row = target
    return tl.gather(ends, sample, 0) <= row


@triton.jit
def _valid_offset(entry: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """An offset that is known to be in range, so that its low half will do for an int32."""
    return tl.load(entry.to(tl.pointer_type(INDEX)))


@triton.jit
def _search_tile(
    offsets: tl.tensor, top: tl.tensor, first: tl.tensor, last: tl.tensor, ROWS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """The segments of the `ROWS` rows from `top` on, which lie between `first` and `last`.

    That takes no step at all inside a long segment. Where a thread has many rows, the first of each `GROUP` searches
    alone, and leaves the others only the steps up to the next group's. It begins in an even sample of the offsets, so
    that the program waits for memory once, and not at each step.
    """
    found = first + tl.zeros((ROWS,), top.dtype)
    count = last - first
    if GROUP > 1:
        GROUPS: tl.constexpr = ROWS // GROUP
        group = tl.arange(0, GROUPS)
        stride = count // GROUPS + 1
        ends = _valid_offset(offsets + tl.minimum(first + (group + 1) * stride, last), top.dtype)
        row = top + group * GROUP
        passed = bisect(_sample_ends_before, (ends, row), tl.zeros_like(group), (count // stride).to(tl.int32))
        firsts = tl.minimum(first + passed * stride, last - (stride - 1))
        firsts = bisect(_ends_before_nearby, (offsets, row), firsts, stride - 1)
        count = tl.max(tl.where(group + 1 < GROUPS, tl.gather(firsts, (group + 1) % GROUPS, 0), last) - firsts)
        found = tl.reshape(tl.broadcast_to(tl.minimum(firsts, last - count)[:, None], (GROUPS, GROUP)), ROWS)
    return bisect(_ends_before_nearby, (offsets, top + tl.arange(0, ROWS)), found, count)


@triton.jit
def _write_tile(
    operands: tl.tuple,
    top: tl.tensor,
    index: tl.tensor,
    segment: tl.tensor,
    length: tl.tensor,
    is_row: tl.tensor,
    is_inside: tl.tensor,
    BROADCAST: tl.constexpr,
    OUTSIDE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """For the rows from `top` on, takes their numbers in their batch, and the segments of those that are in one."""
    result, per_row, per_segment, links, marks, rows, features, column = operands
    row = tl.arange(0, index.shape[0])[:, None]
    segment = segment[:, None]
    in_row = column < features
    mask = is_inside[:, None] & in_row
    offset = row * features + column
    if len(links) > 0:
        number = entry_of(links[0], index, is_row, rows)
        offset = offset + (number - index)[:, None] * features
        index = number
    if marks is None:
        row_inputs = load_each(advance_each(per_row, top * features), offset, mask)
    else:
        bits = tl.load(marks + column + ((top + row & -CHUNK) // CHUNK + segment) * features, mask)
        row_inputs = (bits & 1 << (top + row & CHUNK - 1) != 0,)
    segment_inputs = load_each(advance_each(per_segment, column), segment * features, mask)
    value = tl.where(
        is_inside[:, None],
        broadcast_row(BROADCAST, row_inputs, segment_inputs, length[:, None], index[:, None]),
        OUTSIDE,
    )
    store_each((result + top * features,), offset, (value,), is_row[:, None] & in_row)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _broadcast_tiles(
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    batches: tl.tensor,
    rows: tl.tensor,
    segments: tl.tensor,
    row_vectors: tl.tensor,
    result: tl.tensor,
    per_row: tl.tuple,
    per_segment: tl.tuple,
    links: tl.tuple,
    marks: tl.tensor,
    BROADCAST: tl.constexpr,
    OUTSIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    FEATURES: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    INDEX: tl.constexpr,
    BATCHED: tl.constexpr,
) -> None:
    """A program owns a tile of `ROWS` rows and one block of features, and writes each element once.

    It searches all offsets only for its first and last row. Then one thread finds each row's segment, and hands it to
    the threads that hold the row. Rows of one segment read the same addresses of its inputs, so those come from memory
    about once. Nearly every tile lies inside the segments of one batch, and has a path without masks.

    `links` is empty, or `(index,)` for rows that are read and written through it.
    `marks`, if given, are those of a reduction with this `CHUNK`, and a row's bit is its only input.
    """
    features, tile, column = own_block(row_vectors, FEATURES, VECTOR, BLOCK_FEATURES, INDEX)
    rows = tl.cast(rows, INDEX)
    segments = tl.cast(segments, INDEX)
    operands = (result, per_row, per_segment, links, marks, rows, features, column)
    row = tile * ROWS + tl.arange(0, ROWS)
    batch = tile * ROWS // rows if BATCHED else tl.zeros_like(tile)
    own = offsets + batch * offsets_stride
    top = tile * ROWS - batch * rows
    start = tl.load(own)
    end = tl.load(own + segments)
    first, last = bracket(ends_before, (own, top), (own, top + ROWS - 1), segments)
    if (start >= 0) & (start <= top) & (top + ROWS <= end) & (end <= rows) & (first <= last) & (last < segments):
        found = _search_tile(own, top, first, last, ROWS, GROUP)
        always = tl.full((ROWS,), True, tl.int1)
        length = _valid_offset(own + found + 1, INDEX) - _valid_offset(own + found, INDEX)
        segment = batch * segments + found
        _write_tile(
            operands, tile * ROWS, row - batch * rows, segment, length, always, always, BROADCAST, OUTSIDE, CHUNK
        )
    else:
        if BATCHED and top + ROWS > rows:
            first = tl.zeros_like(segments)
            last = segments
        is_row = row < batches * rows
        row_batch = tl.where(is_row, row // rows, 0) if BATCHED else batch
        entries = offsets + row_batch * offsets_stride
        index = row - row_batch * rows
        found = bisect(ends_before, (entries, index), first + tl.zeros_like(row), tl.maximum(last - first, 0))
        is_inside = is_row & (found < segments) & (tl.load(entries) <= index)
        length = clamped(tl.load(entries + found + 1, is_inside), rows) - clamped(tl.load(entries + found), rows)
        segment = row_batch * segments + found
        _write_tile(operands, tile * ROWS, index, segment, length, is_row, is_inside, BROADCAST, OUTSIDE, CHUNK)


class Config(NamedTuple):
    vectors: int  # That a thread stores, or fewer if each has several inputs.
    num_warps: int


def prepare(config: Config, sizes: Sizes, formula: str, outside: float, chunk: int | None) -> Callable[..., None]:
    """The launcher that fills `result`, and gives `outside` to rows in no segment. `chunk` is that of any `marks`."""
    lanes, _, blocks, row_vectors, constants = tiling(sizes, sizes.dtype.itemsize, config.num_warps)
    vectors = config.vectors * (2 if constants["VECTOR"] * sizes.dtype.itemsize <= 4 else 1)  # One register, not four.
    traits = BROADCASTS[formula]
    rows = lanes * max(vectors // traits.live_vectors, 1)
    constants |= {"ROWS": rows, "GROUP": _GROUP if rows >= 4 * warp_size() * config.num_warps else 1}
    constants |= {} if traits.is_copy else all_registers()
    start = Launcher(_broadcast_tiles, BROADCAST=formula, OUTSIDE=outside, CHUNK=chunk, **constants)

    def broadcast(bounds: Any, per_row: Any, per_segment: Any, result: torch.Tensor, links: Any, marks: Any) -> None:
        tiles = -(-bounds[2] * bounds[3] // rows)
        start(tiles * blocks, *bounds, row_vectors, result, per_row, per_segment, links, marks)

    return broadcast
