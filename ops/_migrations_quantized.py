"""What releases stored of quantized tensors."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ._core.dtypes import wide
from ._migrations import register

_fanout = torch.ops.fanout

# The copy ops of the first two releases each moved one plain tensor: codes, scales or zero points.

_FORMATS = {(1, getattr(torch, name)): name for name in ("int8", "uint8", "int32", "float8_e4m3fn", "float8_e5m2")}
_FORMATS |= {(2, torch.uint8): "uint4", (4, torch.uint8): "uint2"}


def _unit_scale(data: Tensor) -> Tensor:
    return data.new_ones([1] * data.ndim, dtype=torch.float32)


def _copy(name: str, by_torch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Codes go through today's op with one scale. Scales and wide zero points go through `by_torch(part, *how)`."""

    def copy(data: Tensor, packing: int, padding: int, *how: Any) -> Tensor:
        format = _FORMATS.get((packing, data.dtype))
        if format is None:
            return by_torch(data.to(wide(data.dtype)), *how).to(data.dtype).contiguous()
        if name == "quantized_repeat_interleave":
            how = (*how, None)
        result_blocks = [-1] * (len(how[0]) if name == "quantized_repeat" else data.ndim)
        op = getattr(_fanout, name).v3
        return op(data, _unit_scale(data), None, padding, format, [-1] * data.ndim, *how, result_blocks)[0]

    return copy


def _cat(parts: Sequence[Tensor], packing: int, paddings: Sequence[int], dim: int) -> Tensor:
    scales = [_unit_scale(parts[0])] * len(parts)
    blocks = [-1] * parts[0].ndim
    format = _FORMATS[packing, parts[0].dtype]
    return _fanout.quantized_cat.v3(parts, scales, [], [], paddings, format, blocks * len(parts), dim, blocks)[0]


register(
    {
        "quantized_repeat(Tensor data, int packing, SymInt padding, SymInt[] repeats) -> Tensor": _copy(
            "quantized_repeat", Tensor.repeat
        ),
        "quantized_repeat_interleave(Tensor data, int packing, SymInt padding, int dim, SymInt repeats) -> Tensor": (
            _copy("quantized_repeat_interleave", lambda part, dim, repeats: part.repeat_interleave(repeats, dim))
        ),
        "quantized_index_select(Tensor data, int packing, SymInt padding, int dim, Tensor index) -> Tensor": _copy(
            "quantized_index_select", torch.index_select
        ),
        "quantized_cat(Tensor[] parts, int packing, SymInt[] paddings, int dim) -> Tensor": _cat,
    }
)

# Files and exported programs from before `QTensor` had the fields `is_centred` and `read_only`.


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
    is_ragged = any(block > 0 and size % block for size, block in zip(shape, block_shape, strict=True))
    return is_ragged or data.nbytes * rooms[1] != scale.nbytes * rooms[0]
