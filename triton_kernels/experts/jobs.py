"""Cuts the grouped matrix multiply into jobs, whose number the host bounds without reading the route.

A *slot* holds a tile of places, all of one branch. The tiles of all runs fill the first slots, with no gaps, and the
other slots are empty. The entries of no branch form a last run.
"""

import triton
import triton.language as tl

from ..numerics import steps
from .matmul import load_within

_SEARCHED_AT_ONCE = tl.constexpr(256)
_BAND = tl.constexpr(8)


def count_slots(entries: int, branches: int, block_rows: int) -> int:
    """The most tiles that a route can have: a run's first entry opens one, and so does each `block_rows` more."""
    runs = min(entries, branches + 1)
    return runs + (entries - runs) // block_rows


@triton.jit
def _load_runs(route: tl.tuple, run: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where each run begins and ends, and how many tiles it has. `route` is order, offsets, entries and branches."""
    _, offsets_ptr, entries, branches = route
    begin = tl.where(run <= branches, load_within(offsets_ptr + run, run <= branches, entries), entries)
    end = tl.where(run < branches, load_within(offsets_ptr + run + 1, run < branches, entries), entries)
    return begin, end, tl.cdiv(tl.maximum(end - begin, 0), BLOCK_ROWS)


@triton.jit
def count_tiles(route: tl.tuple, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    tiles = tl.full([], 0, tl.int64)
    for first in steps(0, route[3] + 1, _SEARCHED_AT_ONCE):
        tiles += tl.sum(_load_runs(route, first + tl.arange(0, _SEARCHED_AT_ONCE), BLOCK_ROWS)[2])
    return tiles


@triton.jit
def find_job(job: tl.tensor, grid: tl.tuple, route: tl.tuple, BLOCK_ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Which of its slot's jobs this is; and the slot's branch, its first place, and how many places it has.

    Neighbouring jobs go down a band of slots and then across, so that those which run at once share rows and weights
    in L2. Whatever the route holds, and also beyond the last job, the places lie inside the route.
    """
    slots, jobs_a_slot = grid
    top, within = job // jobs_a_slot // _BAND * _BAND, job % (jobs_a_slot * _BAND)
    height = tl.minimum(tl.maximum(slots - top, 1), _BAND)
    slot = (top + within % height).to(tl.int64)

    branch, start, count = tl.full([], 0, tl.int32), tl.full([], 0, tl.int64), tl.full([], 0, tl.int32)
    for first in steps(0, route[3] + 1, _SEARCHED_AT_ONCE):
        run = first + tl.arange(0, _SEARCHED_AT_ONCE)
        begin, end, tiles = _load_runs(route, run, BLOCK_ROWS)
        place = begin + (slot + tiles - tl.cumsum(tiles, 0)) * BLOCK_ROWS
        is_here = (begin <= place) & (place < end)
        branch += tl.sum(tl.where(is_here, run, 0))
        start += tl.sum(tl.where(is_here, place, 0))
        count += tl.sum(tl.where(is_here, tl.minimum(end - place, BLOCK_ROWS), 0).to(tl.int32))
        slot -= tl.sum(tiles)
    return within // height, branch.to(tl.int64), start, count


@triton.jit
def load_entries(route: tl.tuple, start: tl.tensor, count: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """Not yet in range, so that nothing waits for the load before `in_range` is called."""
    order_ptr, entries, row = route[0], route[2], tl.arange(0, BLOCK_ROWS)
    return tl.load(order_ptr + start + row, mask=row < count, other=0).to(entries.dtype)


@triton.jit
def in_range(entry: tl.tensor, entries: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(entry, 0), entries - 1)
