"""Triton's operations, applied to each tensor of a tuple."""

import triton
import triton.language as tl

from ..numerics import narrow, widen


@triton.jit
def advance_each(pointers: tl.tuple, offset: tl.tensor) -> tl.tuple:
    """Constants that are added to these become immediate offsets. In an int32 sum they could wrap, and so do not."""
    moved = ()  # type: tuple
    for i in tl.static_range(len(pointers)):
        moved += (pointers[i] + offset,)
    return moved


@triton.jit
def load_each(pointers: tl.tuple, offset: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Floats arrive widened, and what is masked off as zeros."""
    values = ()  # type: tuple
    for i in tl.static_range(len(pointers)):
        value = tl.load(pointers[i] + offset, mask=mask, other=0)
        values += (widen(value) if value.dtype.is_floating() else value,)
    return values


@triton.jit
def store_each(pointers: tl.tuple, offset: tl.tensor, values: tl.tuple, mask: tl.tensor) -> None:
    for i in tl.static_range(len(pointers)):
        tl.store(pointers[i] + offset, narrow(values[i], pointers[i].dtype.element_ty), mask=mask)


@triton.jit
def where_each(mask: tl.tensor, chosen: tl.tuple, otherwise: tl.tuple) -> tl.tuple:
    values = ()  # type: tuple
    for i in tl.static_range(len(chosen)):
        values += (tl.where(mask, chosen[i], otherwise[i]),)
    return values


@triton.jit
def take_each(tiles: tl.tuple, source: tl.tensor) -> tl.tuple:
    """The rows of each tile that the column `source` names."""
    values = ()  # type: tuple
    for i in tl.static_range(len(tiles)):
        values += (tl.gather(tiles[i], tl.broadcast_to(source, tiles[i].shape), 0),)
    return values
