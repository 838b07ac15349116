"""A stable counting sort of entries by branch. Entries of no branch get the key `branches`, so they come last.

The entries are cut into chunks, one a thread, and each chunk has counters of its own: `counts[chunk * stride + key]`.
"""

from typing import Any

import torch
from torch import Tensor

from ..._core.plans import unplanned
from ..._cpu import threads
from ..._cpu.jit import inline, kernel
from ..._cpu.memory import empty
from ..._cpu.threads import Team, parallel


@inline
def _key(index: Any, entry: int, branches: int) -> int:
    branch = index[entry]
    return branch if (branch >= 0) & (branch < branches) else branches


@parallel
@inline
def _count(first: int, last: int, index: Any, counts: Any, sizes: Any) -> None:
    entries, branches, chunk_entries, stride = sizes
    for chunk in range(first, last):
        own = counts + chunk * stride
        for key in range(branches + 1):
            own[key] = 0
        for entry in range(chunk * chunk_entries, min((chunk + 1) * chunk_entries, entries)):
            own[_key(index, entry, branches)] += 1


@parallel
@inline
def _place(first: int, last: int, index: Any, next_places: Any, order: Any, inverse: Any, sizes: Any) -> None:
    entries, branches, chunk_entries, stride = sizes
    for chunk in range(first, last):
        own = next_places + chunk * stride
        for entry in range(chunk * chunk_entries, min((chunk + 1) * chunk_entries, entries)):
            key = _key(index, entry, branches)
            place = own[key]
            own[key], order[place], inverse[entry] = place + 1, entry, place


@kernel
def _sort(team: Team, chunks: int, index: Any, counts: Any, order: Any, inverse: Any, offsets: Any, sizes: Any) -> None:
    _, branches, _, stride = sizes
    _count(team, chunks, (index, counts, sizes))
    place = 0
    for key in range(branches + 1):
        offsets[key] = place
        for cell in range(key, chunks * stride, stride):
            counts[cell], place = place, place + counts[cell]
    _place(team, chunks, (index, counts, order, inverse, sizes))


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


bind = unplanned(route)
