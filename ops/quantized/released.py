"""Opens files and exported programs from before `QTensor` had the field `read_only`."""

import math
import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .formats import WHOLE


class Unstated:
    """A field that a stored program says nothing of. The program takes tensors with any value there."""

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return hash(False)

    def __repr__(self) -> str:
        return "any"


# For the storage of each loaded part, those of all parts of the first tensor that it was loaded in.
_FAMILIES = WeakIdKeyDictionary()


def needs_own_memory(parts: Sequence[Tensor], shape: Sequence[int], block_shape: Sequence[int]) -> bool:
    """Whether a write to a tensor that has just been loaded, or to another of its file, could spoil the other's values.

    Such a file may hold copies that share only scales with their source, and slices that cut a block, with no mark.
    """
    if any(type(part) is not Tensor or part.requires_grad or part.is_meta for part in parts):
        return False
    if _may_cut_a_block(parts[0], parts[1], shape, block_shape):
        return True
    storages = [part.untyped_storage() for part in parts]
    family = [weakref.ref(storage) for storage in storages]
    if any(_FAMILIES.get(storage, family) != family for storage in storages):
        return True
    for storage in storages:
        _FAMILIES[storage] = family
    return False


def _may_cut_a_block(data: Tensor, scale: Tensor, shape: Sequence[int], block_shape: Sequence[int]) -> bool:
    """A view of whole blocks holds the same fraction of its source's codes as of its scales."""
    rooms = [part.untyped_storage().nbytes() for part in (data, scale)]
    if [data.nbytes, scale.nbytes] == rooms or not math.prod(shape):
        return False
    is_ragged = any(block != WHOLE and size % block for size, block in zip(shape, block_shape, strict=True))
    return is_ragged or data.nbytes * rooms[1] != scale.nbytes * rooms[0]
