"""Moves `[rows, features]` matrices to and from `[segments, features]` in plain torch. Batches are laid end to end."""

import functools
from collections.abc import Callable

import torch

from .layout import Layout
from .passes import Tensors


class Rows:
    """Which rows belong to which segment."""

    def __init__(self, offsets: torch.Tensor, layout: Layout) -> None:
        offsets = offsets.view(-1, layout.segments + 1).clamp(0, layout.rows).cummax(1).values
        offsets = offsets + torch.arange(layout.batches, device=offsets.device)[:, None] * layout.rows
        self.starts, self.ends = offsets[:, :-1].flatten(), offsets[:, 1:].flatten()
        self.lengths = (self.ends - self.starts)[:, None]
        self.per_batch = layout.rows
        self.numbers = torch.arange(layout.batches * layout.rows, device=offsets.device)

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
        return (self.numbers % self.per_batch)[:, None]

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
            return self.pairwise((data,), lambda a, b: (a[0] + b[0],), (0,))[0]
        return self.scatter(data, "sum", 0)

    def pairwise(
        self, state: Tensors, combine: Callable[[Tensors, Tensors], Tensors], identity: tuple[int, ...]
    ) -> Tensors:
        """Halves every segment until one row is left. Unlike atomic adds, this is repeatable and does not stall."""
        starts, lengths = self.starts, self.lengths[:, 0]
        for _ in range(max(int(lengths.max()) - 1, 0).bit_length()):
            halves = (lengths + 1) // 2
            new_starts = halves.cumsum(0) - halves
            segment = torch.repeat_interleave(halves)
            place = 2 * (torch.arange(len(segment), device=segment.device) - new_starts[segment])
            left, has_right = starts[segment] + place, place + 1 < lengths[segment]
            lefts, rights = (tuple(part.index_select(0, side) for part in state) for side in (left, left + has_right))
            state = tuple(map(torch.where, [has_right[:, None]] * len(state), combine(lefts, rights), lefts))
            starts, lengths = new_starts, halves
        results = tuple(
            part.new_full((len(starts), part.size(1)), value) for part, value in zip(state, identity, strict=True)
        )
        for result, part in zip(results, state, strict=True):
            result[lengths > 0] = part[starts[lengths > 0]]
        return results
