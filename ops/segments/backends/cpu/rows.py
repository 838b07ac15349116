"""What the inner loops of `wide.py` and `packed.py` share. Each does both passes over a run of one segment's rows."""

from typing import Any

from ...._cpu import simd
from ...._cpu.generic import mapped
from ...._cpu.jit import inline
from ...._cpu.pointer import as_stored
from ...._cpu.simd import cast
from .readers import prefetch_vector

CHAIN = 128  # Hierarchical summation: a sum starts afresh after so many steps, which keeps long ones accurate.

load_each = mapped(
    inline(lambda pointer, offset, count, packing: simd.load_lanes(pointer + offset, count, packing.lanes))
)
prefetch_each = mapped(prefetch_vector)
_as_stored_each = mapped(as_stored)


@inline
def filled(packing: Any, number: Any, like: Any) -> Any:
    return cast(number, cast(simd.lane_numbers(packing.lanes), like))


@inline
def identity(packing: Any, grid: Any, reduction: Any) -> Any:
    zero = filled(packing, 0, reduction.per_row[0])
    return reduction.formula.identity(zero, filled(packing, grid.rows, grid.index_type))


@inline
def vectors_in(packing: Any, tile: Any) -> int:
    return (tile.right - tile.left + packing.lanes - 1) // packing.lanes if packing.is_long else packing.most_vectors


@inline
def of_segments(broadcast: Any) -> Any:
    return _as_stored_each(broadcast.per_segment) if broadcast.formula.reads_bits else broadcast.per_segment
