"""How many leading tokens the sequences of a batch have in common, kept on the host in two integers a sequence."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Prefixes:
    """The sequences as the leaves of a prefix tree.

    Sequence `i` is leaf `rank[i]`. Leaves `r` and `r + 1` agree on at least `common[r]` tokens, and so any two agree on
    the least of the numbers between them. The last number is a filler.
    """

    rank: np.ndarray
    common: np.ndarray

    @staticmethod
    def unrelated(batch: int) -> "Prefixes":
        return Prefixes(np.arange(batch), np.zeros(batch, dtype=np.int64))

    def cropped(self, length: int) -> "Prefixes":
        return Prefixes(self.rank, np.minimum(self.common, length))

    def shared_with(self, parents: np.ndarray, length: int) -> int:
        """The number of tokens on which every sequence `i` agrees with `parents[i]`."""
        size = len(self.rank)
        starts = np.bincount(np.minimum(self.rank, self.rank[parents]), minlength=size)
        ends = np.bincount(np.maximum(self.rank, self.rank[parents]), minlength=size)
        is_between = np.cumsum(starts - ends) > 0
        return int(self.common[is_between].min(initial=length))

    def selected(self, parents: np.ndarray, length: int) -> "Prefixes":
        """After sequence `i` has become a copy of `parents[i]`."""
        order = np.argsort(self.rank[parents], kind="stable")
        leaves = self.rank[parents[order]]
        common = np.minimum.reduceat(self.common, leaves)
        common[:-1][leaves[:-1] == leaves[1:]] = length
        return Prefixes(np.argsort(order), common)
