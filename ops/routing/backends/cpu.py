"""A stable counting sort of entries by branch. Entries of no branch get the key `branches`, so they come last.

The entries are cut into chunks, one a thread, and each chunk has counters of its own: `counts[chunk * stride + key]`.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autotune import Bucket

from ..._cpu import simd, threads
from ..._cpu.jit import inline, kernel
from ..._cpu.memory import allocation_for
from ..._cpu.pointer import on_stack
from ..._cpu.threads import Team, parallel
from . import RangeCheck, Sort, portable

_UNROLLED = 8
_ENTRIES_AHEAD = 512
_BYTES_PER_ENTRY = 24


@inline
def _key(index: Any, entry: int, branches: int) -> int:
    """Unsigned, one comparison finds both negative and large entries."""
    return int(min(np.uint64(index[entry]), np.uint64(branches)))


@inline
def _for_entries(step: Any, start: int, end: int, args: Any) -> None:
    """Unrolled, since the processor predicts for each instruction whether its counter is one that is being written."""
    unrolled_end = start + (max(end - start, 0) & -_UNROLLED)
    for first in range(start, unrolled_end, _UNROLLED):
        for offset in range(_UNROLLED):
            step(first + offset, *args)
    for entry in range(unrolled_end, end):
        step(entry, *args)


@inline
def _count_entry(entry: int, index: Any, branches: int, counts: Any) -> None:
    counts[_key(index, entry, branches)] += 1


@inline
def _scatter_entry(entry: int, index: Any, branches: int, cursors: Any, order: Any, inverse: Any) -> None:
    key = _key(index, entry, branches)
    position = cursors[key]
    cursors[key] = position + 1
    order[position] = entry
    inverse[entry] = position


@parallel
@inline
def _count(first: int, last: int, index: Any, counts: Any, sizes: Any) -> None:
    entries, branches, chunk_entries, stride = sizes
    for chunk in range(first, last):
        own = counts + chunk * stride
        for key in range(branches + 1):
            own[key] = 0
        end = min((chunk + 1) * chunk_entries, entries)
        _for_entries(_count_entry, chunk * chunk_entries, end, (index, branches, own))


@parallel
@inline
def _scatter(first: int, last: int, index: Any, cursors: Any, order: Any, inverse: Any, sizes: Any) -> None:
    entries, branches, chunk_entries, stride = sizes
    for chunk in range(first, last):
        own = cursors + chunk * stride
        end = min((chunk + 1) * chunk_entries, entries)
        _for_entries(_scatter_entry, chunk * chunk_entries, end, (index, branches, own, order, inverse))


@kernel
def _sort(team: Team, chunks: int, index: Any, counts: Any, order: Any, inverse: Any, offsets: Any, sizes: Any) -> None:
    """Counts each chunk's keys, turns the counts into cursors by an exclusive scan, and scatters the entries."""
    _, branches, _, stride = sizes
    _count(team, chunks, (index, counts, sizes))
    position = 0
    for key in range(branches + 1):
        offsets[key] = position
        for cell in range(key, chunks * stride, stride):
            count = counts[cell]
            counts[cell] = position
            position += count
    _scatter(team, chunks, (index, counts, order, inverse, sizes))


def bind(bucket: Bucket) -> Sort:
    new = allocation_for(8 * max(bucket.sizes["entries"], bucket.exact["branches"]))
    team_for = threads.team_for(_BYTES_PER_ENTRY * bucket.sizes["entries"])

    def sort(index: Tensor, branches: int) -> tuple[Tensor, Tensor, Tensor]:
        entries = index.numel()
        # With fewer entries, most of the work is to add up counters.
        team = team_for(_BYTES_PER_ENTRY * entries if entries > 8 * branches else 0)
        stride = branches + 8  # No two chunks count in one cache line.
        order = new((entries,), (1,), torch.int64)
        inverse = new((entries,), (1,), torch.int64)
        offsets = new((branches + 1,), (1,), torch.int64)
        counts = new((team * stride,), (1,), torch.int64)
        sizes = (entries, branches, -(-entries // team), stride)
        _sort[index.dtype](team, team, index, counts, order, inverse, offsets, sizes)
        return order, inverse, offsets

    return sort


@parallel
@inline
def _flag_strays(first: int, last: int, ids: Any, lowest: int, end: int, error_flag: Any) -> None:
    for entry in range(first, last):
        if not lowest <= ids[entry] < end:
            error_flag[0] = 1
            break


@kernel
def are_in_range(team: Team, ids: Any, entries: int, lowest: int, end: int) -> bool:
    error_flag = on_stack(1, entries)
    error_flag[0] = 0
    _flag_strays(team, entries, (ids, lowest, end, error_flag))
    return error_flag[0] == 0


def bind_range_check(most_entries: int) -> RangeCheck:
    team_for = threads.team_for(8 * most_entries)

    def check_range(ids: Tensor, lowest: int, end: int, op: str, name: str) -> None:
        if not are_in_range[torch.int64](team_for(ids.nbytes), ids, ids.numel(), lowest, end):
            portable.check_range(ids, lowest, end, op, name)  # It finds the entry to name in the error.

    return check_range


@parallel
@inline
def _flag_differences(first: int, last: int, ids: Any, total: int, size: int, inner: int, error_flag: Any) -> None:
    """Compares each id of a block of `size` with the one that lies `inner` before it."""
    for block in range(first, last):
        end = (block + 1) * size
        differences = simd.cast(0, ids)
        for entry in range(block * size + inner, end, simd.LANES):
            simd.prefetch(ids + (entry + _ENTRIES_AHEAD))
            simd.prefetch(ids + (entry + _ENTRIES_AHEAD + simd.LANES // 2))
            bits = simd.load(ids + entry, total - entry) ^ simd.load(ids + (entry - inner), total - entry)
            differences = differences | simd.where(
                simd.lane_numbers(simd.LANES) < min(end - entry, simd.LANES), bits, 0
            )
        if simd.total(simd.where(differences == 0, differences, 1)):
            error_flag[0] = 1
            break


@kernel
def _are_copies(team: Team, ids: Any, blocks: int, size: int, inner: int) -> bool:
    error_flag = on_stack(1, blocks)
    error_flag[0] = 0
    _flag_differences(team, blocks, (ids, blocks * size, size, inner, error_flag))
    return error_flag[0] == 0


def are_copies(ids: Tensor, dim: int) -> bool:
    """It takes half the time of `torch.equal`, which compares one id at a time."""
    if not (ids.is_contiguous() and ids.numel()):
        return portable.are_copies(ids, dim)
    inner = math.prod(ids.shape[dim + 1 :])
    size = ids.size(dim) * inner
    return _are_copies[ids.dtype](threads.team(ids.nbytes), ids, ids.numel() // size, size, inner)
