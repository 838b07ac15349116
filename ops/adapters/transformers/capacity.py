"""How much spare room a growing layer of a `QuantizedCache` keeps."""

import sys

from ...attention.backends.cache import BLOCK, FIRST_CODED, RECENT, coded
from .storage import Storage

_SPARE_BYTES = 32 * 1024  # The most by which a short cache grows ahead of its needs, in blocks and in slots each.
_SPARE_FRACTION = 16  # A long one grows by a sixteenth.


def _capacity(current: int, needed: int, spare: int, most: int) -> int:
    """It stays as it is, unless that is too little or has twice the spare room."""
    return current if needed <= current <= needed + 2 * spare else min(needed + spare, most)


def make_room(storage: Storage, length: int, most_blocks: int, is_sliding: bool) -> int:
    """Makes room for `length` tokens, and frees capacity that is out of proportion to them.

    Gives the length up to which the buffers need not change again.
    """
    batch, heads, _, features = storage.buffers.recent.shape
    numbers = max(batch * heads * features, 1)  # Of a token.
    needed = min(max(coded(length) // BLOCK - storage.first // BLOCK, int(length >= FIRST_CODED)), most_blocks)
    affordable = _SPARE_BYTES * 8 // (numbers * BLOCK * (storage.layout.bits + 2))  # Scales add about 2 bits.
    spare = max(needed // _SPARE_FRACTION, min(needed // 4, affordable, 2), int(is_sliding and needed > 0))
    blocks = _capacity(storage.blocks, needed, spare, most_blocks)
    spare = min(length, _SPARE_BYTES // (numbers * storage.layout.dtype.itemsize))
    slots = _capacity(storage.slots, min(length, RECENT), spare, RECENT)
    storage.resize(blocks, slots)
    if slots < RECENT:
        return min(slots, blocks * BLOCK + FIRST_CODED - 1)
    if blocks < most_blocks:
        return (storage.first // BLOCK + blocks) * BLOCK + FIRST_CODED - 1 if blocks else FIRST_CODED - 1
    return sys.maxsize
