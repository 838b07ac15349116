"""The CPU kernel that copies whole bytes."""

from typing import Any, NamedTuple

import numpy as np

from ...._cpu import simd
from ...._cpu.jit import inline, kernel, outline
from ...._cpu.pointer import on_stack
from ...._cpu.simd import LANES
from ...._cpu.threads import Team, parallel
from .bytes import LOOKAHEAD, SOURCE_BYTES, bytes_at, copy_bytes, replicate, shuffle
from .loop_nest import LINE, assembled, divide, locate_plane, rows_that_fit, source_row

_ROWS_AHEAD = 24


class Shuffle(NamedTuple):
    """How one SIMD vector of the source becomes one of the result."""

    order: Any
    rows: int  # That it covers.
    useful_bytes: int


@inline
def make_shuffle(run: int, copies: int, rows_are_adjacent: bool) -> Shuffle:
    rows = max(LANES // (copies * run), 1) if rows_are_adjacent else 1
    order = on_stack(LANES, np.uint8(0))
    simd.store(order, 0, LANES)
    for lane in range(LANES if run <= LANES else 0):  # Longer runs are not shuffled, and tiny calls feel the divisions.
        order[lane] = lane // (copies * run) % rows * run + lane % run
    return Shuffle(simd.load(order, LANES), rows, LANES // run * run)


@inline
def shuffle_row(target: Any, source: Any, row_bytes: int, pattern: Any) -> None:
    """Writes the copies of a run of up to a vector, or of several. It reads and writes up to a vector too much."""
    simd.prefetch(target + LOOKAHEAD)
    vector = shuffle(simd.load(source, LANES), pattern.order)
    simd.store(target, vector, LANES)
    done = pattern.useful_bytes
    while done < row_bytes:
        simd.store(target + done, vector, LANES)
        done += pattern.useful_bytes


@outline
def _shuffle_vectors(target: Any, target_step: int, source: Any, source_step: int, count: int, order: Any) -> None:
    """As a function of its own, this loop has all the registers."""
    for step in range(count):
        simd.prefetch(target + (step * target_step + LOOKAHEAD))
        simd.store(target + step * target_step, shuffle(simd.load(source + step * source_step, LANES), order), LANES)


@inline
def _offset(source: Any, nest: Any, row: int) -> int:
    """Where a row starts in its plane. The processor cannot foresee a gather, so a later row is prefetched."""
    rows = nest.rows
    if not rows.is_indexed:
        return row * rows.stride
    simd.prefetch(source + nest.index[min(row + _ROWS_AHEAD, rows.size - 1)] * rows.stride)
    return nest.index[row] * rows.stride


@inline
def _full_rows(target: Any, source: Any, span: int, nest: Any, row: int, last: int, pattern: Any, streams: bool) -> int:
    """Writes rows `row` to `last` of a plane, and up to a vector beyond. Gives the row at which it had to stop."""
    run = nest.run.size
    row_bytes = nest.copies * run
    if run > LANES:
        for number in range(row, last):
            start = source + _offset(source, nest, number)
            for copy in range(nest.copies):
                copy_bytes(target + copy * run, start, run, streams)
            target = target + row_bytes
        return last
    if pattern.rows > 1:  # Adjacent rows, several to a vector: a load, a shuffle and a store are all that is left.
        last = row + rows_that_fit(last - row, run, span - LANES - row * run)
        steps = (last - row + pattern.rows - 1) // pattern.rows
        _shuffle_vectors(target, pattern.rows * row_bytes, source + row * run, pattern.rows * run, steps, pattern.order)
        return last
    while row < last:
        offset = _offset(source, nest, row)
        if offset + LANES > span:
            return row
        shuffle_row(target, source + offset, row_bytes, pattern)
        target = target + row_bytes
        row += 1
    return last


@inline
def _part_of_row(target: Any, source: Any, run: int, skipped: int, count: int, streams: bool) -> None:
    """Writes exactly `count` bytes of a run's copies, from byte `skipped` of the run on."""
    is_long = run >= SOURCE_BYTES
    done = 0
    while done < count and (is_long or done < run):
        taken = min(run - skipped, count - done)
        copy_bytes(target + done, source + skipped, taken, streams and is_long)
        done += taken
        skipped = 0
    if done < count:
        replicate(target, run, count, streams)


@parallel
@outline
def _copy_lines(
    first: int, last: int, total: int, target: Any, source: Any, span: int, streams: bool, nest: Any
) -> None:
    rows = nest.rows
    run = nest.run.size
    row_bytes = nest.copies * run
    pattern = make_shuffle(run, nest.copies, rows.stride == run and not rows.is_indexed)
    position = first * LINE
    end = min(last * LINE, total)
    row, within = divide(position, row_bytes)
    plane, row = divide(row, rows.size)
    while position < end:
        base = locate_plane(nest, plane)[0]
        while row < rows.size and position < end:
            stop = row if within else row + rows_that_fit(rows.size - row, row_bytes, end - position - LANES)
            stop = _full_rows(target + position, source + base, span - base, nest, row, stop, pattern, streams)
            count = (stop - row) * row_bytes
            if not count:  # At the ends of the thread's slice, and where a vector would read beyond the source.
                start = source + (base + source_row(nest, row) * rows.stride)
                stop = row + 1
                count = min(row_bytes - within, end - position)
                _part_of_row(target + position, start, run, divide(within, run)[1], count, streams)
            position += count
            row = stop
            within = 0
        plane += 1
        row = 0
    simd.end_streaming()


@kernel
def copy(
    team: Team, total: int, result: int, data: int, span: int, streams: bool, planes: int, index: int, inner: Any
) -> None:
    """Fills the `total` bytes at the address `result` from the `span` bytes at `data`.

    A thread owns a contiguous slice of the result. Runs of up to a SIMD vector are shuffled into position, several rows
    or copies at once. Longer ones are copied, with non-temporal stores if it `streams`.
    """
    operands = (total, bytes_at(result), bytes_at(data), span, streams, assembled(planes, index, inner))
    _copy_lines(team, (total + LINE - 1) // LINE, operands)
