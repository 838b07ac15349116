"""A stable counting sort of entries by branch. Entries of no branch get the key `branches`, so they come last."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher
from ..numerics import steps

MOST_BRANCHES = 2047
"""A program keeps one counter for each key in registers."""

_MOST_PROGRAMS = 1024
_MOST_COUNTERS = 1 << 18
_COUNTED_AT_ONCE = 1 << 15  # Keys times bins: the code of a histogram grows with both.


@triton.jit
def _load_keys(index_ptr: tl.tensor, entry: tl.tensor, mask: tl.tensor, branches: tl.tensor) -> tl.tensor:
    index = tl.load(index_ptr + entry, mask=mask, other=0)
    return tl.where((index >= 0) & (index < branches), index, branches).to(tl.int32)


@triton.jit
def _histogram(
    index_ptr: tl.tensor, start: tl.tensor, end: tl.tensor, branches: tl.tensor, BINS: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    counts = tl.zeros([BINS], tl.int64)
    for first in steps(start, end, CHUNK):
        entry = first + tl.arange(0, CHUNK).to(tl.int64)
        counts += tl.histogram(_load_keys(index_ptr, entry, entry < end, branches), BINS, mask=entry < end)
    return counts


@triton.jit(do_not_specialize=["entries", "tile", "branches"])
def count_keys(
    index_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    entries: tl.tensor,
    tile: tl.tensor,
    branches: tl.tensor,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program reads a tile of the index, and writes its histogram as a column of `counts[key, program]`.

    In that layout one prefix sum over all counts gives each program the first position of each of its keys.
    """
    program = tl.program_id(0).to(tl.int64)
    key = tl.arange(0, BINS)
    start = program * tile
    counts = _histogram(index_ptr, start, tl.minimum(start + tile, entries), branches, BINS, CHUNK)
    tl.store(counts_ptr + key * tl.num_programs(0) + program, counts, mask=key <= branches)


@triton.jit(do_not_specialize=["entries", "tile", "branches"])
def scatter_entries(
    index_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    order_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    entries: tl.tensor,
    tile: tl.tensor,
    branches: tl.tensor,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program reads a tile of the index, and writes its `order` and `inverse`. The first also writes `offsets`.

    The prefix sum of `counts[key, program]` tells where a program's entries of each key begin. Without it, each
    program counts every entry itself, which for a short index costs less than two more launches. Within a block, an
    entry's rank is the number of equal keys before it: comparing all pairs needs no sort and no atomics.
    """
    program = tl.program_id(0).to(tl.int64)
    key = tl.arange(0, BINS)
    start = program * tile
    end = tl.minimum(start + tile, entries)
    if totals_ptr is None:
        before = _histogram(index_ptr, start * 0, start, branches, BINS, CHUNK)
        counts = before + _histogram(index_ptr, start, entries.to(tl.int64), branches, BINS, CHUNK)
        cursors = tl.cumsum(counts, 0) - counts + before
    else:
        cell = key * tl.num_programs(0) + program
        cursors = tl.load(totals_ptr + cell - 1, mask=(cell > 0) & (key <= branches), other=0)
    if program == 0:
        tl.store(offsets_ptr + key, cursors, mask=key <= branches)

    lane = tl.arange(0, BLOCK)
    for first in steps(start, end, BLOCK):
        entry = first + lane.to(tl.int64)
        mask = entry < end
        keys = _load_keys(index_ptr, entry, mask, branches)
        is_earlier = (keys[:, None] == keys[None, :]) & (lane[:, None] < lane[None, :])
        position = tl.gather(cursors, keys, 0) + tl.sum(is_earlier.to(tl.int32), 0)
        tl.store(inverse_ptr + entry, position, mask=mask)
        tl.store(order_ptr + position, entry, mask=mask)
        cursors += tl.histogram(keys, BINS, mask=mask)


class Config(NamedTuple):
    block: int
    one_launch_work: int
    num_warps: int


def prepare(config: Config, most_keys: int) -> Callable[[Tensor, int], tuple[Tensor, Tensor, Tensor]]:
    """The sort of a contiguous int32 or int64 index, for fewer branches than `most_keys`, which is a power of two.

    It takes one launch while entries times bins stay within `one_launch_work`, and three beyond.
    """
    block = config.block
    bins = max(most_keys, 64)  # A histogram has a bin for each lane of a warp.
    most_entries_a_round = block * min(_MOST_PROGRAMS, _MOST_COUNTERS // bins)
    most_entries_of_one_launch = config.one_launch_work // bins
    chunk = max(_COUNTED_AT_ONCE // bins, 32) * config.num_warps
    count = Launcher(count_keys, BINS=bins, CHUNK=chunk, num_warps=config.num_warps)
    scatter = Launcher(scatter_entries, BINS=bins, CHUNK=chunk, BLOCK=block, num_warps=config.num_warps)

    def sort(index: Tensor, branches: int) -> tuple[Tensor, Tensor, Tensor]:
        entries = index.numel()
        tile = block * max(-(-entries // most_entries_a_round), 1)
        programs = max(-(-entries // tile), 1)
        order = index.new_empty(entries, dtype=torch.int64)
        inverse = order.new_empty(entries)
        offsets = order.new_empty(branches + 1)
        totals = None
        if entries > most_entries_of_one_launch:
            counts = order.new_empty((branches + 1) * programs)
            count(programs, index, counts, entries, tile, branches)
            totals = counts.cumsum(0)
        scatter(programs, index, totals, order, inverse, offsets, entries, tile, branches)
        return order, inverse, offsets

    return sort
