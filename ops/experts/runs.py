"""Cuts rows that are in branch order into one run for each branch, and joins them again.

A traced run's length is a symbol, and its start is the sum of all symbols before it, so the time to compile would grow
with the square of the branches or worse. A trace therefore cuts groups of runs first, and gives each group's length a
symbol of its own. That costs one more copy of the rows for each level of groups.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.define import Op
from .._core.dtypes import joined, stops_cat
from .._core.plans import unplanned
from .._torch_private import dispatcher, symbolic
from .._torch_private.tensors import split_for_editing
from .checks import run_lengths
from .rows import gather

Levels = list[list[int]]
"""The lengths of the runs, then those of their groups, and so on."""

_GROUP = 16


def _markers(offsets: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    return [offsets.new_empty((length, 0)) for length in lengths]


def _refuse_batched_index(*_: Any) -> None:
    raise RuntimeError(
        "switch_rows: index must not be batched by vmap, because the number of rows of each branch depends on it; "
        "flatten the batch into the rows instead"
    )


# The length of each branch's run, as the size of an empty tensor: a compiler tracks that without a graph break, and
# unlike a `SymInt[]` it can be saved by `torch.export`.
_run_markers = Op(
    "run_markers(Tensor offsets) -> Tensor[]",
    plan=unplanned(lambda offsets: _markers(offsets, offsets.diff().tolist())),
    fake=lambda offsets: _markers(
        offsets, [0 if offsets.is_meta else symbolic.unknown_size() for _ in range(offsets.shape[0] - 1)]
    ),
    vmap=_refuse_batched_index,
    sharding="GATHERED",
    syncs=True,
)


def measure(offsets: Tensor, entries: int) -> Levels:
    """It syncs once."""
    is_traced = torch.compiler.is_compiling()
    if not (is_traced or dispatcher.in_transform() or type(offsets) is not Tensor or offsets.is_meta):
        return [run_lengths("switch_rows", offsets, entries)]
    counts, edges = [offsets.shape[0] - 1], offsets
    while is_traced and counts[-1] > _GROUP:
        edges = torch.cat([edges[:-1:_GROUP], edges[-1:]])
        counts, offsets = [*counts, edges.shape[0] - 1], torch.cat([offsets, edges[1:] + offsets[-1]])
    lengths = [marker.shape[0] for marker in _run_markers(offsets)]
    return [lengths[sum(counts[:level]) :][:count] for level, count in enumerate(counts)]


def split(by_place: Tensor, levels: Levels) -> Sequence[Tensor]:
    if stops_cat(by_place):  # Which the backward calls.
        return [piece.to(by_place.dtype) for piece in split(by_place.float(), levels)]
    pieces = list(split_for_editing(by_place, levels[-1]))
    for lengths in reversed(levels[:-1]):
        groups, pieces = zip(pieces, _groups(lengths), strict=True), []
        for piece, group in groups:
            pieces += split_for_editing(_sized(piece, torch.sym_sum(group)), group)
    return pieces


def join(runs: list[Tensor], levels: Levels) -> Tensor:
    for lengths in levels[1:]:
        runs = [_sized(joined(group), length) for group, length in zip(_groups(runs), lengths, strict=True)]
    return joined(runs)


def _groups(items: list[Any]) -> list[list[Any]]:
    return [items[first : first + _GROUP] for first in range(0, len(items), _GROUP)]


def _sized(rows: Tensor, length: Any) -> Tensor:
    """A copy whose number of rows, which stays the same, goes by the symbol `length`."""
    order, inverse = (torch.arange(size, device=rows.device) for size in (length, rows.shape[0]))
    return gather(rows, None, order, inverse[:, None])
