"""The exact keys of masked tokens that share a block with live ones. Their codes are clamped to the others' range."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

NONE = -1  # The position of an unused entry.


@dataclass(frozen=True)
class MaskedKeys:
    positions: np.ndarray  # [batch, entries], on the host.
    keys: Tensor  # [batch, kv_heads, entries, features]

    def where(self, is_kept: np.ndarray) -> "MaskedKeys | None":
        """With as few entries as possible, and `None` for none."""
        is_kept = is_kept & (self.positions != NONE)
        entries = is_kept.sum(1).max(initial=0)
        if not entries:
            return None
        order = np.argsort(~is_kept, 1, kind="stable")[:, :entries]
        positions = np.take_along_axis(np.where(is_kept, self.positions, NONE), order, 1)
        index = torch.as_tensor(order, device=self.keys.device)
        return MaskedKeys(positions, self.keys.take_along_dim(index[:, None, :, None], 2))

    def joined(self, other: "MaskedKeys") -> "MaskedKeys":
        return MaskedKeys(np.hstack([self.positions, other.positions]), torch.cat([self.keys, other.keys], 2))

    def selected(self, index: Tensor, parents: np.ndarray) -> "MaskedKeys":
        """`parents` is `index` on the host."""
        return MaskedKeys(self.positions[parents], self.keys.index_select(0, index))

    def shown_by(self, live: Tensor | None) -> np.ndarray:
        """The entries that `live`, which is on the host, is not known to hide."""
        is_used = self.positions != NONE
        if live is None or live.size(0) != len(self.positions) or live.size(1) <= self.positions.max():
            return is_used
        return is_used & live.numpy()[np.arange(live.size(0))[:, None], self.positions]

    def write_to(self, keys: Tensor, start: int) -> None:
        """Over the dequantized `keys` of the positions from `start` on."""
        sequences, entries = np.nonzero((self.positions >= start) & (self.positions < start + keys.size(2)))
        keys[sequences, :, self.positions[sequences, entries] - start] = self.keys[sequences, :, entries].to(keys)
