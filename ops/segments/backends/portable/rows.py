"""Moves `[rows, features]` matrices to and from `[segments, features]` in plain torch. Batches are laid end to end."""

import functools
import operator
from collections.abc import Callable, Iterable

import torch

from autotune.gpus import on_host

from ...passes import Tensors


class Rows:
    """Which rows belong to which segment."""

    def __init__(self, offsets: torch.Tensor, batches: int, rows: int, order: torch.Tensor | None = None) -> None:
        offsets = offsets.view(-1, offsets.size(-1)).clamp(0, rows).cummax(1).values
        offsets = offsets + torch.arange(batches, device=offsets.device)[:, None] * rows
        self.starts = offsets[:, :-1].flatten()
        self.ends = offsets[:, 1:].flatten()
        self.lengths = (self.ends - self.starts)[:, None]
        self.per_batch = rows
        self.order = order
        self.numbers = torch.arange(batches * rows, device=offsets.device)

    @functools.cached_property
    def segment(self) -> torch.Tensor:
        """Each row's segment, or for a row in none a neighbouring one."""
        return torch.searchsorted(self.ends[:-1], self.numbers, right=True)

    @functools.cached_property
    def is_outside(self) -> torch.Tensor:
        return ((self.numbers < self.starts[self.segment]) | (self.numbers >= self.ends[self.segment]))[:, None]

    @property
    def index(self) -> torch.Tensor:
        """Each row's number in its batch."""
        numbers = self.numbers % self.per_batch
        return (numbers if self.order is None else self.order[numbers])[:, None]

    def expand(self, values: torch.Tensor) -> torch.Tensor:
        return values.index_select(0, self.segment)

    def scatter(self, data: torch.Tensor, reduce: str, identity: float) -> torch.Tensor:
        """A reduction whose result does not depend on the order: any of integers, or a maximum or minimum."""
        result = data.new_full((len(self.starts), data.size(1)), identity)
        source = data.masked_fill(self.is_outside, identity)
        return result.scatter_reduce_(0, self.segment[:, None].expand_as(data), source, reduce)

    def count(self, mask: torch.Tensor) -> torch.Tensor:
        return self.scatter(mask.long(), "sum", 0)

    def sum(self, data: torch.Tensor) -> torch.Tensor:
        if data.is_floating_point() or data.is_complex():
            return self.pairwise((data,), functools.partial(map, torch.add), (0,))[0]
        return self.scatter(data, "sum", 0)

    def pairwise(
        self, state: Tensors, combine: Callable[[Tensors, Tensors], Iterable[torch.Tensor]], identity: tuple[int, ...]
    ) -> Tensors:
        """Halves every segment until one row is left. Unlike atomic adds, this is deterministic and accurate.

        Off the CPU it reads no length: each step has room for the most rows that can be left, and the last are spare.
        """
        starts = self.starts
        lengths = self.lengths[:, 0]
        longest = int(lengths.max()) if on_host(lengths) else self.per_batch
        for _ in range(max(longest - 1, 0).bit_length()):
            halves = (lengths + 1) // 2
            rows = len(state[0])
            new_ends = halves.cumsum(0)
            new_starts = new_ends - halves
            slot = torch.arange(min((rows + len(starts)) // 2, rows), device=starts.device)
            segment = torch.searchsorted(new_ends[:-1], slot, right=True)
            position = 2 * (slot - new_starts[segment])
            left = (starts[segment] + position).clamp(max=rows - 1)
            has_right = position + 1 < lengths[segment]
            lefts = tuple(map(operator.methodcaller("index_select", 0, left), state))
            rights = tuple(map(operator.methodcaller("index_select", 0, left + has_right), state))
            state = tuple(map(torch.where, [has_right[:, None]] * len(state), combine(lefts, rights), lefts))
            starts = new_starts
            lengths = halves
        last = torch.where(lengths > 0, starts, len(state[0]))
        return tuple(
            torch.cat([part, part.new_full((1, part.size(1)), value)]).index_select(0, last)
            for part, value in zip(state, identity, strict=True)
        )
