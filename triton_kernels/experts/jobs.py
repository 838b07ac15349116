"""The tile scheduler of the grouped GEMM. The host only bounds the number of jobs, so it never reads the route.

The entries of one expert are a *run*, and those of no expert form a last one. Each run is cut into M-tiles of `BLOCK_M`
entries, which are numbered without gaps. `route` is `(order_ptr, offsets_ptr, entries, experts)`.
"""

import triton
import triton.language as tl

from ..numerics import steps
from .matmul import load_clamped

_RUNS_PER_STEP = tl.constexpr(256)
_GROUP_M = tl.constexpr(8)


@triton.jit
def _load_runs(route: tl.tuple, run: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where each run begins and ends, and how many M-tiles it has."""
    _, offsets_ptr, entries, experts = route
    begin = tl.where(run <= experts, load_clamped(offsets_ptr + run, run <= experts, entries), entries)
    end = tl.where(run < experts, load_clamped(offsets_ptr + run + 1, run < experts, entries), entries)
    return begin, end, tl.cdiv(tl.maximum(end - begin, 0), BLOCK_M)


@triton.jit
def count_m_tiles(route: tl.tuple, BLOCK_M: tl.constexpr) -> tl.tensor:
    tiles = tl.full([], 0, tl.int64)
    for first in steps(0, route[3] + 1, _RUNS_PER_STEP):
        tiles += tl.sum(_load_runs(route, first + tl.arange(0, _RUNS_PER_STEP), BLOCK_M)[2])
    return tiles


@triton.jit
def find_job(job: tl.tensor, grid: tl.tuple, route: tl.tuple, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Which of its M-tile's jobs this is; and the tile's expert, its first position, and its number of entries.

    Jobs are swizzled in groups of M-tiles, so that those which run at once share rows and weights in L2. Whatever the
    route holds, and also beyond the last job, the positions lie inside the route.
    """
    m_tiles, jobs_per_tile = grid
    group_start = job // jobs_per_tile // _GROUP_M * _GROUP_M
    in_group = job % (jobs_per_tile * _GROUP_M)
    group_size = tl.minimum(tl.maximum(m_tiles - group_start, 1), _GROUP_M)
    m_tile = (group_start + in_group % group_size).to(tl.int64)

    expert = tl.full([], 0, tl.int32)
    start = tl.full([], 0, tl.int64)
    count = tl.full([], 0, tl.int32)
    for first in steps(0, route[3] + 1, _RUNS_PER_STEP):
        run = first + tl.arange(0, _RUNS_PER_STEP)
        begin, end, tiles = _load_runs(route, run, BLOCK_M)
        position = begin + (m_tile + tiles - tl.cumsum(tiles, 0)) * BLOCK_M
        is_here = (begin <= position) & (position < end)
        expert += tl.sum(tl.where(is_here, run, 0))
        start += tl.sum(tl.where(is_here, position, 0))
        count += tl.sum(tl.where(is_here, tl.minimum(end - position, BLOCK_M), 0).to(tl.int32))
        m_tile -= tl.sum(tiles)
    return in_group // group_size, expert.to(tl.int64), start, count


@triton.jit
def find_expert(position: tl.tensor, offsets_ptr: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """The number of runs that end at or before a position, and so `experts` for an entry with no expert."""
    expert = tl.full([], 0, tl.int32)
    for first in steps(0, experts, _RUNS_PER_STEP):
        run = first + tl.arange(0, _RUNS_PER_STEP)
        has_ended = tl.load(offsets_ptr + run + 1, mask=run < experts, other=0) <= position
        expert += tl.sum(tl.where(has_ended & (run < experts), 1, 0))
    return expert.to(tl.int64)


@triton.jit
def load_entries(route: tl.tuple, start: tl.tensor, count: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Not yet clamped, so that nothing waits for the load before `clamp_entries` is called."""
    order_ptr, _, entries, _ = route
    row = tl.arange(0, BLOCK_M)
    return tl.load(order_ptr + start + row, mask=row < count, other=0).to(entries.dtype)


@triton.jit
def clamp_entries(entry: tl.tensor, entries: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(entry, 0), entries - 1)
