"""A stable counting sort of entries by branch. Entries of no branch get the key `branches`, so they come last.

The entries are cut into chunks, one a thread, and each chunk has counters of its own: `counts[chunk * stride + key]`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from autotune import Bucket

from ..._cpu import threads
from ..._cpu.jit import inline, kernel
from ..._cpu.memory import empty
from ..._cpu.threads import Team, parallel
from . import Sort

_UNROLLED = 8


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


def route(index: Tensor, branches: int) -> tuple[Tensor, Tensor, Tensor]:
    entries = index.numel()
    team = threads.team(24 * entries if entries > 8 * branches else 0)  # Else most of the work is to add up counters.
    chunks = team
    stride = branches + 8  # No two chunks count in one cache line.
    order, inverse = empty((entries,), torch.int64), empty((entries,), torch.int64)
    offsets, counts = empty((branches + 1,), torch.int64), empty((chunks, stride), torch.int64)
    sizes = (entries, branches, -(-entries // chunks), stride)
    _sort[index.dtype](team, chunks, index, counts, order, inverse, offsets, sizes)
    return order, inverse, offsets


def bind(bucket: Bucket) -> Sort:
    return route
