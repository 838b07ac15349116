"""Cuts rows that are in expert order into one run for each branch, and joins them again.

A traced run's length is a symbol, and its start is the sum of all symbols before it, so the time to compile would grow
with the square of the branches or worse. A trace therefore cuts groups of runs first, and gives each group's length a
symbol of its own. That costs one more copy of the rows for each level of groups.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import may_size_by_values
from .._core.op import Arguments, Result, define
from .._core.steps import step
from .._torch_private import dispatcher, symbolic
from .._torch_private.tensors import split_for_editing
from .checks import read_offsets
from .rows import gather

SIZED_BY_VALUES = "the number of rows that each branch has now"

_GROUP = 16

_Levels = list[list[int]]
"""The lengths of the runs, then those of their groups, and so on."""


class Runs(NamedTuple):
    """`split` gives pieces that a branch may edit in place, as `ReLU(inplace=True)` does."""

    lengths: list[int]
    total: Any
    split: Callable[[Tensor], Sequence[Tensor]]
    join: Callable[[Any], Tensor]


def measure(offsets: Tensor, entries: int) -> Runs:
    """It syncs once."""
    is_traced = torch.compiler.is_compiling()
    is_readable = not (is_traced or dispatcher.in_transform() or type(offsets) is not Tensor or offsets.is_meta)
    if not is_readable or dispatcher.count_dispatch_modes():
        may_size_by_values("switch_rows", offsets, SIZED_BY_VALUES)
    if is_readable:
        bounds = read_offsets("switch_rows", offsets, entries)
        lengths = list(map(operator.sub, bounds[1:], bounds))
        return Runs(lengths, sum(lengths), functools.partial(split_for_editing, split_sizes=lengths), torch.cat)

    counts = [offsets.shape[0] - 1]
    edges = offsets
    while is_traced and counts[-1] > _GROUP:
        edges = torch.cat([edges[:-1:_GROUP], edges[-1:]])
        counts.append(edges.shape[0] - 1)
        offsets = torch.cat([offsets, edges[1:] + offsets[-1]])
    lengths = [marker.shape[0] for marker in _run_markers(offsets)]
    levels = [lengths[sum(counts[:level]) :][:count] for level, count in enumerate(counts)]
    return Runs(
        levels[0], torch.sym_sum(levels[-1]), functools.partial(_split, levels), functools.partial(_join, levels)
    )


def _copied_pieces(rows: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    """A compiler removes the copies."""
    return [piece.clone() for piece in rows.split_with_sizes(lengths)]


def _split(levels: _Levels, by_position: Tensor) -> list[Tensor]:
    pieces = _copied_pieces(by_position, levels[-1])
    for lengths in reversed(levels[:-1]):
        groups = zip(pieces, _groups(lengths), strict=True)
        pieces = [run for piece, group in groups for run in _copied_pieces(_sized(piece, torch.sym_sum(group)), group)]
    return pieces


def _join(levels: _Levels, runs: Sequence[Tensor]) -> Tensor:
    for lengths in levels[1:]:
        runs = [_sized(torch.cat(group), length) for group, length in zip(_groups(runs), lengths, strict=True)]
    return torch.cat(list(runs))


def _groups(items: Sequence[Any]) -> list[list[Any]]:
    return [list(items[first : first + _GROUP]) for first in range(0, len(items), _GROUP)]


def _sized(rows: Tensor, length: Any) -> Tensor:
    """A copy whose number of rows, which stays the same, goes by the symbol `length`."""
    order = torch.arange(length, device=rows.device)
    inverse = torch.arange(rows.shape[0], device=rows.device)
    return gather(rows, None, order, inverse[:, None])


class _Markers(NamedTuple):
    offsets: Tensor

    @property
    def results(self) -> list[Result]:
        count = self.offsets.shape[0] - 1
        lengths = [0 if self.offsets.is_meta else symbolic.unknown_size() for _ in range(count)]
        return [Result((length, 0), self.offsets.dtype) for length in lengths]


def _declare_markers(args: Arguments) -> _Markers:
    return _Markers(args.offsets)


def _markers(offsets: Tensor) -> list[Tensor]:
    return [offsets.new_empty((length, 0)) for length in offsets.diff().tolist()]


def _refuse_batched_index(info: Any, dims: Arguments, args: Arguments) -> Any:
    raise RuntimeError(
        "switch_rows: index must not be batched by vmap, because the number of rows of each branch depends on it; "
        "flatten the batch into the rows instead"
    )


# The length of each branch's run, as the size of an empty tensor: a compiler tracks that without a graph break, and
# unlike a `SymInt[]` it can be saved by `torch.export`.
_run_markers = define(
    "run_markers(Tensor offsets) -> Tensor[]",
    declare=_declare_markers,
    plan=lambda args, call: step(_markers, args.offsets),
    vmap=_refuse_batched_index,
    sharding="GATHERED",
    syncs=True,
)
