"""Cuts the grouped matrix multiply into jobs, whose number the host knows without reading the route.

A *slot* holds a tile of places, all of one branch, or nothing. The tiles of branch `b` start at slot
`offsets[b] // BLOCK_ROWS + b`, which leaves room for them all and wastes at most one slot a branch. Where the entries
are no more than the branches, as in decoding, most slots would be wasted, so a tile's slot is its first place.
"""

import triton
import triton.language as tl

from ..numerics import steps
from .matmul import load_within

_SEARCHED_AT_ONCE = tl.constexpr(256)
_BAND = tl.constexpr(8)


def count_slots(entries: int, branches: int, block_rows: int) -> int:
    return entries if entries <= branches else entries // block_rows + branches + 1


@triton.jit
def find_job(job: tl.tensor, grid: tl.tuple, route: tl.tuple, BLOCK_ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Which of its slot's jobs this is; and the slot's branch, its first place, and how many places it has.

    Neighbouring jobs go down a band of slots and then across, so that those which run at once share rows and weights
    in L2. Whatever the route holds, and also beyond the last job, the places lie inside the route.
    """
    slots, jobs_a_slot = grid
    _, offsets_ptr, entries, branches = route
    top, within = job // jobs_a_slot // _BAND * _BAND, job % (jobs_a_slot * _BAND)
    height = tl.minimum(tl.maximum(slots - top, 1), _BAND)
    slot, is_by_place = top + within % height, entries <= branches

    branch = tl.full([], 0, tl.int64)
    stride, gap = tl.where(is_by_place, 1, BLOCK_ROWS), tl.where(is_by_place, 0, 1)
    for first in steps(1, branches + 1, _SEARCHED_AT_ONCE):
        candidate = first + tl.arange(0, _SEARCHED_AT_ONCE)
        starts = load_within(offsets_ptr + candidate, candidate <= branches, entries)
        has_begun = starts < (slot + 1 - candidate * gap).to(tl.int64) * stride
        branch += tl.sum(((candidate <= branches) & has_begun).to(tl.int32))
    begin = load_within(offsets_ptr + branch, True, entries)
    end = tl.where(branch < branches, load_within(offsets_ptr + branch + 1, branch < branches, entries), entries)
    skipped = tl.where(is_by_place, slot - begin, (slot - branch - begin // BLOCK_ROWS) * BLOCK_ROWS)
    is_tile = (skipped >= 0) & (skipped % BLOCK_ROWS == 0)
    count = tl.where(is_tile, tl.minimum(tl.maximum(end - begin - skipped, 0), BLOCK_ROWS), 0).to(tl.int32)
    return within // height, branch, begin + skipped, count


@triton.jit
def load_entries(route: tl.tuple, start: tl.tensor, count: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    order_ptr, entries, row = route[0], route[2], tl.arange(0, BLOCK_ROWS)
    return load_within(order_ptr + start + row, row < count, entries - 1).to(entries.dtype)
