"""The CPU kernel that copies whole bytes."""

from typing import Any

import numpy as np

from .._cpu import simd
from .._cpu.jit import inline, kernel, outline
from .._cpu.pointer import on_stack
from .._cpu.simd import LANES
from .._cpu.threads import Team, parallel
from .cpu_bytes import bytes_at, copy_bytes, replicate, shuffle
from .cpu_nest import LINE, divide, locate_plane


@inline
def _shuffle_plan(loops: Any) -> tuple[Any, int, int]:
    """How one vector of the source becomes one of the result: its order, the rows it covers, and its useful bytes."""
    run = loops.run.size
    row_bytes = loops.copies * run
    adjacent = loops.rows.stride == run and not loops.rows.indexed
    rows = max(LANES // row_bytes, 1) if adjacent else 1
    order = on_stack(LANES, np.uint8(0))
    for lane in range(LANES):
        order[lane] = lane // row_bytes % rows * run + lane % run
    return simd.load(order, LANES), rows, LANES // run * run


@outline
def _copy_share(
    first: int,
    last: int,
    result: int,
    total: int,
    data: int,
    span: int,
    index: Any,
    planes: Any,
    loops: Any,
    memcpy_bytes: int,
) -> None:
    """Runs of up to a vector are shuffled into place, several rows or copies at once. Longer ones are copied."""
    target, source, rows, run = bytes_at(result), bytes_at(data), loops.rows, loops.run.size
    row_bytes, is_narrow = loops.copies * run, run <= LANES
    order, together, step = _shuffle_plan(loops)
    position, end = first * LINE, min(last * LINE, total)
    row, within = divide(position, row_bytes)
    plane, row = divide(row, rows.size)
    while position < end:
        base = locate_plane(loops, planes, index, plane)[0]
        while row < rows.size and position < end:
            start = base + (index[row] if rows.indexed else row) * rows.stride
            if is_narrow and not within and start + LANES <= span and position + row_bytes + LANES <= end:
                pattern = shuffle(simd.load(source + start, LANES), order)
                simd.store(target + position, pattern, LANES)
                done = step
                while done < row_bytes:
                    simd.store(target + (position + done), pattern, LANES)
                    done += step
                count = min(together, rows.size - row)
                row, position = row + count, position + count * row_bytes
                continue
            stop, skipped = min(position - within + row_bytes, end), divide(within, run)[1]
            while position < stop:
                count = min(run - skipped, stop - position)
                copy_bytes(target + position, source + (start + skipped), count, memcpy_bytes)
                if is_narrow and not skipped:
                    count = stop - position
                    replicate(target + position, run, count, memcpy_bytes)
                position, skipped = position + count, 0
            row, within = row + 1, 0
        plane, row = plane + 1, 0


_run = parallel(_copy_share)


@kernel
def copy(
    team: Team, result: int, total: int, data: int, span: int, index: Any, planes: Any, loops: Any, memcpy_bytes: int
) -> None:
    """Fills the `total` bytes at the address `result` from the `span` bytes at `data`."""
    _run(team, (total + LINE - 1) // LINE, (result, total, data, span, index, planes, loops, memcpy_bytes))
