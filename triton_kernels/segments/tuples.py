"""Triton's operations, applied to each tensor of a tuple."""

import triton
import triton.language as tl

from ..numerics import narrow, widen


@triton.jit
def load_each(pointers: tl.tuple, place: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Floats arrive widened."""
    values = ()  # type: tuple
    for i in tl.static_range(len(pointers)):
        value = tl.load(pointers[i] + place, mask=mask)
        values += (widen(value) if value.dtype.is_floating() else value,)
    return values


@triton.jit
def store_each(pointers: tl.tuple, place: tl.tensor, values: tl.tuple, mask: tl.tensor) -> None:
    for i in tl.static_range(len(pointers)):
        tl.store(pointers[i] + place, narrow(values[i], pointers[i].dtype.element_ty), mask=mask)


@triton.jit
def where_each(mask: tl.tensor, chosen: tl.tuple, otherwise: tl.tuple) -> tl.tuple:
    values = ()  # type: tuple
    for i in tl.static_range(len(chosen)):
        values += (tl.where(mask, chosen[i], otherwise[i]),)
    return values


@triton.jit
def shift_each(tiles: tl.tuple, distance: tl.constexpr) -> tl.tuple:
    """Moves each tile down by `distance` rows. The rows at the top repeat the first."""
    values = ()  # type: tuple
    for i in tl.static_range(len(tiles)):
        source = tl.maximum(tl.arange(0, tiles[i].shape[0])[:, None] - distance, 0)
        values += (tl.gather(tiles[i], tl.broadcast_to(source, tiles[i].shape), 0),)
    return values


@triton.jit
def lane_numbers(pointer: tl.tensor, features: tl.tensor, column: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """`arange(LANES)[:, None]`, held by the threads that load those rows of a tile of `pointer`.

    Left to itself, the compiler spreads such a column over the threads in its own way, and moves everything derived
    from it through shared memory at each use, with two barriers. It does keep the layout of a load, so this adds zeros
    that come from one. The load is masked off and touches no memory.
    """
    lane = tl.arange(0, LANES)[:, None]
    never = column < tl.minimum(tl.program_id(0), 0) * 16  # The compiler cannot tell, yet sees whole vectors.
    zeros = tl.load(pointer + lane * features + column, mask=never, other=0) != 0
    return lane + tl.max(zeros.to(tl.int32), 1, keep_dims=True)
