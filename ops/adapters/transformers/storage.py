"""One layer's buffers, and what happens to them between steps: growing, cropping, reordering and unmasking."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...attention.backends.cache import BLOCK, RECENT, Buffers, CacheLayout, coded
from ...attention.backends.portable_cache import encode_keys, read
from ...attention.cache_buffers import new_buffers
from .beams import Prefixes
from .masked_keys import MaskedKeys


def lasting() -> Any:
    """A context for making tensors that later steps write to, which may run outside `inference_mode`."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False)


def writable(tensor: Tensor) -> Tensor:
    """Itself, or a copy if it was made under `inference_mode`."""
    if torch.compiler.is_compiling() or not tensor.is_inference():
        return tensor
    with lasting():
        return tensor.clone()


def _ring_slices(first: int, last: int, size: int) -> list[slice]:
    """Where a ring of `size` has what it still holds of the entries `first` to `last`."""
    count = min(last - first, size)
    if count <= 0:
        return []
    start = (last - count) % size
    wrapped = [slice(0, start + count - size)] if start + count > size else []
    return [slice(start, min(start + count, size)), *wrapped]


class Storage:
    """Holds the positions `first` to `length`. Steps only write to the buffers and raise `length`."""

    version = 0  # It counts the writes of a growing layer, and reorderings.

    def __init__(self, layout: CacheLayout, like: Tensor, blocks: int, slots: int) -> None:
        self.layout = layout
        with lasting():
            self.buffers = new_buffers(layout, like.size(0), like.size(1), blocks, slots, like.device)
        self.clear()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, buffers=Buffers(*map(writable, state["buffers"])))

    def clear(self) -> None:
        self.length = 0
        self.first = 0
        self.masked: MaskedKeys | None = None
        self._first_recent = 0  # No earlier position has its floats in a slot.
        self._restored: list[tuple[int, Tensor]] = []  # Floats that crops have made from codes, with their start.
        self._prefixes: Prefixes | None = None  # What reordering has made the sequences share.

    @property
    def sequences(self) -> int:
        return self.buffers.recent.size(0)

    @property
    def blocks(self) -> int:
        return self.buffers.key_codes.size(2)

    @property
    def slots(self) -> int:
        return self.buffers.recent.size(2)

    @property
    def nbytes(self) -> int:
        masked = 0 if self.masked is None else self.masked.keys.nbytes
        return sum(part.nbytes for part in self.buffers) + sum(floats.nbytes for _, floats in self._restored) + masked

    def move(self, device: torch.device | str) -> None:
        with lasting():
            self.buffers = Buffers(*[part.to(device, non_blocking=True) for part in self.buffers])

    def forget(self, position: int = 0) -> None:
        """Gives up the tokens before `position`, and those whose blocks the ring has used again."""
        self.first = max(self.first, position, coded(self.length) - self.blocks * BLOCK)

    def resize(self, blocks: int, slots: int) -> None:
        """Both have room for what is held."""
        old = self.buffers
        batch, heads, _, _ = old.recent.shape
        with lasting():
            if blocks != self.blocks:
                new = new_buffers(self.layout, batch, heads, blocks, 0, old.recent.device)
                block = self.first // BLOCK
                while block < coded(self.length) // BLOCK:  # A run of blocks that wraps in neither ring.
                    source = block % self.blocks
                    target = block % blocks
                    count = min(coded(self.length) // BLOCK - block, self.blocks - source, blocks - target)
                    for part, old_part in zip(new[:4], old[:4], strict=True):
                        part.narrow(2, target, count).copy_(old_part.narrow(2, source, count))
                    block += count
                self.buffers = Buffers(*new[:4], old.recent)  # Dynamo 2.11 cannot store what `_replace` makes.
            if slots != self.slots:
                recent = torch.constant_pad_nd(old.recent, (0, 0, 0, slots - self.slots))
                self.buffers = Buffers(*self.buffers[:4], recent.contiguous())

    def set_aside(self, keys: Tensor, live: Tensor) -> tuple[Tensor, MaskedKeys | None]:
        """Before `keys` are written. Gives the tokens that count in their blocks' ranges, and the keys of the others.

        A block with no live token has none to spoil, so all of its tokens count.
        """
        first = coded(self.length)
        last = coded(self.length + keys.size(2))
        is_dead = ~live.numpy()[:, first:last].reshape(len(live), (last - first) // BLOCK, BLOCK)
        is_aside = (is_dead & ~is_dead.all(2, keepdims=True)).reshape(len(live), last - first)
        if not is_aside.any():
            return live, None
        older, _ = read(self.layout, self.buffers, first, self.length, self.length, self.layout.dtype)
        rounded = torch.cat([older, keys.detach().to(older.dtype)], 2)[:, :, : last - first]
        masked = MaskedKeys(np.broadcast_to(np.arange(first, last), is_aside.shape), rounded).where(is_aside)
        return torch.from_numpy(np.pad(~is_aside, ((0, 0), (first, 0)))), masked

    def keep(self, masked: MaskedKeys) -> None:
        """What `set_aside` gave, once the write has succeeded."""
        if self.masked is not None:
            masked = self.masked.joined(masked)
        self.masked = masked.where(masked.positions >= self.first)
        self._prefixes = None  # Sequences with the same tokens may have had different masks.

    @torch.compiler.disable
    def unmask(self, live: Tensor | None) -> None:
        """Rounds the keys of each block anew, with all its tokens, in which `live` shows one that was set aside."""
        masked = self.masked
        if masked is None:
            return
        is_held = masked.positions >= self.first
        is_shown = masked.shown_by(live) & is_held
        if is_held.any() and not is_shown.any():
            return
        blocks = masked.positions // BLOCK
        key_codes, key_scales, *_ = self.buffers
        for block in np.unique(blocks[is_shown]).tolist():
            is_changed = (is_shown & (blocks == block)).any(1)
            keys, _ = read(self.layout, self.buffers, block * BLOCK, (block + 1) * BLOCK, self.length, key_scales.dtype)
            masked.write_to(keys, block * BLOCK)
            sequences = np.flatnonzero(is_changed)
            stored = (sequences, slice(None), block % self.blocks)
            key_codes[stored], key_scales[stored] = encode_keys(self.layout, keys[sequences], None)
            is_held &= ~(is_changed[:, None] & (blocks == block))
        self.masked = masked.where(is_held)
        self._prefixes = None

    def crop(self, length: int) -> None:
        """The tokens that are floats at the new length are mostly still in their slots, and then it is exact."""
        start = coded(length)
        self._first_recent = max(self._first_recent, self.length - RECENT)
        end = min(self._first_recent, length)
        if self._restored:
            kept = [(first, floats) for first, floats in self._restored if self.first - RECENT < first < length]
            self._restored = [(first, floats[:, :, : length - first]) for first, floats in kept]
        if start < end:
            self._restore(start, end)
        if self.masked is not None and self.masked.positions.max() >= start:
            self.masked = self.masked.where(self.masked.positions < start)
        if self._prefixes is not None:
            self._prefixes = self._prefixes.cropped(start if start < end else length)
        self._first_recent = min(self._first_recent, start)
        self.length = length

    def _restore(self, start: int, end: int) -> None:
        """Fills slots from the codes, and keeps a copy.

        These tokens are rounded again once their block is complete. A later crop to the same place takes them from the
        copy, so errors do not add up. Two copies are kept: the earliest, as of a reused prompt, and the latest.
        """
        keys, values = read(self.layout, self.buffers, start, end, self.length, self.layout.dtype)
        if self.masked is not None:
            self.masked.write_to(keys, start)
        floats = torch.cat([keys, values], 3)
        for first, earlier in self._restored:
            low = max(first, start)
            high = min(first + earlier.size(2), end)
            if low < high:
                floats[:, :, low - start : high - start] = earlier[:, :, low - first : high - first]
        self.buffers.recent.index_copy_(2, torch.arange(start, end, device=floats.device) % RECENT, floats)
        self._restored = [*(entry for entry in self._restored[:1] if entry[0] < start), (start, floats)]

    def reorder(self, index: Tensor, parents: np.ndarray) -> None:
        """Beams differ in their last few tokens, so only those are copied. `parents` is `index` on the host."""
        prefixes = self._prefixes or Prefixes.unrelated(self.sequences)
        if len(parents) == self.sequences:
            self.version += 1
            shared = prefixes.shared_with(parents, self.length)
            blocks = _ring_slices(max(shared, self.first) // BLOCK, coded(self.length) // BLOCK, self.blocks)
            tails = [part[:, :, each] for each in blocks for part in self.buffers[:4]]
            tails += [self.buffers.recent[:, :, each] for each in _ring_slices(shared, self.length, RECENT)]
            for tail in tails:
                tail.copy_(tail.index_select(0, index))
            self._restored = [(first, floats.index_select(0, index)) for first, floats in self._restored]
            if self.masked is not None and shared <= self.masked.positions.max():
                self.masked = self.masked.selected(index, parents)
        else:
            self.select(index)
        self._prefixes = prefixes.selected(parents, self.length)

    def select(self, index: Tensor) -> None:
        """Copies these sequences to new buffers."""
        with lasting():
            self.buffers = Buffers(*[part.index_select(0, index) for part in self.buffers])
        self._restored = [(first, floats.index_select(0, index)) for first, floats in self._restored]
        if self.masked is not None:
            masked = self.masked.selected(index, index.cpu().numpy())
            self.masked = masked.where(masked.positions >= self.first)
        self._prefixes = None
