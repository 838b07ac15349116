"""The CPU kernel that copies whole bytes."""

from typing import Any

import numpy as np

from ...._cpu import simd
from ...._cpu.jit import inline, kernel, outline
from ...._cpu.pointer import on_stack
from ...._cpu.simd import LANES
from ...._cpu.threads import Team, parallel
from .bytes import LOOKAHEAD, SOURCE_BYTES, bytes_at, copy_bytes, replicate, shuffle
from .loop_nest import LINE, divide, locate_plane, named, rows_that_fit

_ROWS_AHEAD = 24


@inline
def plan_shuffle(run: int, copies: int, rows_are_adjacent: bool) -> tuple[Any, int, int]:
    """How one vector of the source becomes one of the result: its order, the rows it covers, and its useful bytes."""
    rows = max(LANES // (copies * run), 1) if rows_are_adjacent else 1
    order = on_stack(LANES, np.uint8(0))
    for lane in range(LANES):
        order[lane] = lane // (copies * run) % rows * run + lane % run
    return simd.load(order, LANES), rows, LANES // run * run


@inline
def shuffle_row(target: Any, source: Any, row_bytes: int, plan: Any) -> None:
    """Writes the copies of a run of up to a vector, or of several. It reads and writes up to a vector too much."""
    order, _, step = plan
    simd.prefetch(target + LOOKAHEAD)
    pattern = shuffle(simd.load(source, LANES), order)
    simd.store(target, pattern, LANES)
    done = step
    while done < row_bytes:
        simd.store(target + done, pattern, LANES)
        done += step


@outline
def _shuffle_vectors(target: Any, target_step: int, source: Any, source_step: int, count: int, order: Any) -> None:
    """As a function of its own, this loop has all the registers."""
    for step in range(count):
        simd.prefetch(target + (step * target_step + LOOKAHEAD))
        simd.store(target + step * target_step, shuffle(simd.load(source + step * source_step, LANES), order), LANES)


@inline
def _offset(source: Any, index: Any, rows: Any, row: int) -> int:
    """Where a row starts in its plane. The processor cannot foresee a gather, so a later row is fetched now."""
    if not rows.indexed:
        return row * rows.stride
    simd.prefetch(source + index[min(row + _ROWS_AHEAD, rows.size - 1)] * rows.stride)
    return index[row] * rows.stride


@inline
def _whole_rows(
    target: Any, source: Any, span: int, index: Any, loops: Any, row: int, last: int, plan: Any, streams: bool
) -> int:
    """Writes rows `row` to `last` of a plane, and up to a vector beyond. Gives the row at which it had to stop."""
    rows, run, together = loops.rows, loops.run.size, plan[1]
    row_bytes = loops.copies * run
    if run > LANES:
        for number in range(row, last):
            start = source + _offset(source, index, rows, number)
            for copy in range(loops.copies):
                copy_bytes(target + copy * run, start, run, streams)
            target = target + row_bytes
        return last
    if together > 1:  # Adjacent rows, several to a vector: a load, a shuffle and a store are all that is left to do.
        last = row + rows_that_fit(last - row, run, span - LANES - row * run)
        steps = (last - row + together - 1) // together
        _shuffle_vectors(target, together * row_bytes, source + row * run, together * run, steps, plan[0])
        return last
    while row < last:
        offset = _offset(source, index, rows, row)
        if offset + LANES > span:
            return row
        shuffle_row(target, source + offset, row_bytes, plan)
        target, row = target + row_bytes, row + 1
    return last


@inline
def _part_of_row(target: Any, source: Any, run: int, skipped: int, count: int, streams: bool) -> None:
    """Writes exactly `count` bytes of a run's copies, from byte `skipped` of the run on."""
    done, is_long = 0, run >= SOURCE_BYTES
    while done < count and (is_long or done < run):
        taken = min(run - skipped, count - done)
        copy_bytes(target + done, source + skipped, taken, streams and is_long)
        done, skipped = done + taken, 0
    if done < count:
        replicate(target, run, count, streams)


@parallel
@outline
def _copy_share(first: int, last: int, total: int, operands: Any, planes: Any, loops: Any) -> None:
    """Runs of up to a vector are shuffled into place, several rows or copies at once. Longer ones are copied."""
    result, data, span, index, streams = operands
    target, source, rows, run = bytes_at(result), bytes_at(data), loops.rows, loops.run.size
    row_bytes = loops.copies * run
    plan = plan_shuffle(run, loops.copies, rows.stride == run and not rows.indexed)
    position, end = first * LINE, min(last * LINE, total)
    row, within = divide(position, row_bytes)
    plane, row = divide(row, rows.size)
    while position < end:
        base = locate_plane(loops, planes, index, plane)[0]
        while row < rows.size and position < end:
            stop = row if within else row + rows_that_fit(rows.size - row, row_bytes, end - position - LANES)
            stop = _whole_rows(target + position, source + base, span - base, index, loops, row, stop, plan, streams)
            count = (stop - row) * row_bytes
            if not count:  # At the ends of the share, and where a vector would read beyond the source.
                start = source + (base + (index[row] if rows.indexed else row) * rows.stride)
                stop, count = row + 1, min(row_bytes - within, end - position)
                _part_of_row(target + position, start, run, divide(within, run)[1], count, streams)
            position, row, within = position + count, stop, 0
        plane, row = plane + 1, 0
    simd.end_streaming()


@kernel
def copy(team: Team, total: int, operands: Any, planes: Any, loops: Any) -> None:
    """Fills the `total` bytes at the address `result` from the `span` bytes at `data`."""
    _copy_share(team, (total + LINE - 1) // LINE, (total, operands, planes, named(loops)))
