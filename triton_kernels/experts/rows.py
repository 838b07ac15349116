"""Moves rows into branch order and back. Each of the three kernels is a gradient of the other two.

Entry `n * k + j` is choice `j` of row `n`. `order[place]` is the entry at a place in branch order, and `inverse[n, j]`
is an entry's place. An entry or a place that is out of range stands for zeros, whatever its gate. All tensors are
contiguous, and the data has two dimensions.
"""

import math

import torch
import triton
import triton.language as tl

from ..launch import ceil_div, launch, power_of_two
from ..loops import steps
from ..numerics import narrow, widen


def alignment(dtype: torch.dtype, *sizes: int) -> int:
    """How many elements one access can take: 16 bytes of them, if that divides all the sizes and strides."""
    return math.gcd(16 // dtype.itemsize, *sizes)


@triton.jit
def aligned(size: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """`size`, which the compiler now knows to be a multiple. By itself it notices only multiples of 16."""
    return size // ALIGNMENT * ALIGNMENT


@triton.jit
def _tile(features: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_FEATURES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(features, BLOCK_FEATURES)
    row = program // across * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    return row, program % across * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)


@triton.jit
def load_rows(
    data_ptr: tl.tensor, row: tl.tensor, mask: tl.tensor, feature: tl.tensor, features: tl.tensor
) -> tl.tensor:
    """A tile of a contiguous matrix, with zeros outside `mask` and beyond the last feature."""
    pointers = data_ptr + row[:, None] * features + feature[None, :]
    return tl.load(pointers, mask=mask[:, None] & (feature < features)[None, :], other=0.0)


@triton.jit
def store_rows(
    data_ptr: tl.tensor, row: tl.tensor, mask: tl.tensor, feature: tl.tensor, features: tl.tensor, tile: tl.tensor
) -> None:
    pointers = data_ptr + row[:, None] * features + feature[None, :]
    tl.store(pointers, narrow(tile, data_ptr.dtype.element_ty), mask=mask[:, None] & (feature < features)[None, :])


@triton.jit
def apply_gates(tile: tl.tensor, gates_ptr: tl.tensor, entry: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each row of `tile` times the gate of its entry, in the type that the tile accumulates in."""
    wide = widen(tile)
    if gates_ptr is not None:
        wide *= widen(tl.load(gates_ptr + entry, mask=mask, other=0.0)).to(wide.dtype)[:, None]
    return wide


@triton.jit(do_not_specialize=["places", "entries"])
def gather_rows(
    source_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    order_ptr: tl.tensor,
    out_ptr: tl.tensor,
    places: tl.tensor,
    entries: tl.tensor,
    features: tl.tensor,
    K: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    """One program fills a tile of the result from the rows that its places name. Without gates it copies bits."""
    features = aligned(features, ALIGNMENT)
    place, feature = _tile(features, BLOCK_ROWS, BLOCK_FEATURES)
    entry = tl.load(order_ptr + place, mask=place < places, other=-1)
    is_routed = (entry >= 0) & (entry < entries)
    tile = load_rows(source_ptr, entry // K, is_routed, feature, features)
    if gates_ptr is not None:
        tile = apply_gates(tile, gates_ptr, entry, is_routed)
    store_rows(out_ptr, place, place < places, feature, features, tile)


@triton.jit(do_not_specialize=["places", "rows"])
def combine_rows(
    source_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    features: tl.tensor,
    K: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    """One program sums the `K` choices of a tile of the result, in order. It pulls, so it needs no atomics."""
    features = aligned(features, ALIGNMENT)
    row, feature = _tile(features, BLOCK_ROWS, BLOCK_FEATURES)
    total = widen(tl.zeros([BLOCK_ROWS, BLOCK_FEATURES], out_ptr.dtype.element_ty))
    for choice in range(K):
        entry = row * K + choice
        place = tl.load(inverse_ptr + entry, mask=row < rows, other=-1)
        is_routed = (place >= 0) & (place < places)
        total += apply_gates(load_rows(source_ptr, place, is_routed, feature, features), gates_ptr, entry, is_routed)
    store_rows(out_ptr, row, row < rows, feature, features, total)


@triton.jit(do_not_specialize=["places", "entries"])
def dot_rows(
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    places: tl.tensor,
    entries: tl.tensor,
    features: tl.tensor,
    K: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    """One program owns a block of entries over all features. A row's choices are neighbours and share its reads."""
    features = aligned(features, ALIGNMENT)
    entry = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    place = tl.load(inverse_ptr + entry, mask=entry < entries, other=-1).to(tl.int64)
    is_routed = (place >= 0) & (place < places)
    total = tl.zeros([BLOCK_ROWS, BLOCK_FEATURES], out_ptr.dtype.element_ty)
    for first in steps(0, features, BLOCK_FEATURES):
        feature = first + tl.arange(0, BLOCK_FEATURES)
        left = load_rows(left_ptr, entry // K, is_routed, feature, features)
        total += widen(left) * widen(load_rows(right_ptr, place, is_routed, feature, features))
    tl.store(out_ptr + entry, tl.sum(total, 1), mask=entry < entries)


def _tiling(data: torch.Tensor, tile_bytes: int) -> tuple[int, int, int]:
    """The alignment, and the rows and features of a tile: as wide as a row, up to a quarter of the tile."""
    elements = tile_bytes // max(data.element_size(), 2)
    block_features = min(power_of_two(data.shape[1]), elements // 4)
    return alignment(data.dtype, data.shape[1]), min(elements // block_features, 512), block_features


def gather(
    source: torch.Tensor, gates: torch.Tensor | None, order: torch.Tensor, k: int, *, tile_bytes: int, num_warps: int
) -> torch.Tensor:
    """`out[place] = gates[order[place]] * source[order[place] // k]`"""
    places, (rows, features) = order.shape[0], source.shape
    out = source.new_empty((places, features))
    vector, block_rows, block_features = _tiling(source, tile_bytes)
    programs = ceil_div(places, block_rows) * ceil_div(features, block_features)
    arguments = (source, gates, order, out, places, rows * k, features, k, vector, block_rows, block_features)
    launch(gather_rows, programs, *arguments, num_warps=num_warps)
    return out


def combine(
    source: torch.Tensor, gates: torch.Tensor | None, inverse: torch.Tensor, *, tile_bytes: int, num_warps: int
) -> torch.Tensor:
    """`out[n] = sum(gates[n, j] * source[inverse[n, j]] for j in range(k))`"""
    (places, features), (rows, k) = source.shape, inverse.shape
    out = source.new_empty((rows, features))
    vector, block_rows, block_features = _tiling(source, tile_bytes)
    programs = ceil_div(rows, block_rows) * ceil_div(features, block_features)
    arguments = (source, gates, inverse, out, places, rows, features, k, vector, block_rows, block_features)
    launch(combine_rows, programs, *arguments, num_warps=num_warps)
    return out


def dot(
    left: torch.Tensor, right: torch.Tensor, inverse: torch.Tensor, *, tile_bytes: int, num_warps: int
) -> torch.Tensor:
    """`out[n, j] = left[n] @ right[inverse[n, j]]`, in float32 or float64."""
    (places, features), entries, k = right.shape, inverse.numel(), inverse.shape[1]
    out = left.new_empty(inverse.shape, dtype=torch.promote_types(left.dtype, torch.float32))
    vector, block_rows, block_features = _tiling(left, tile_bytes // 2)  # It holds two tiles and their sums.
    arguments = (left, right, inverse, out, places, entries, features, k, vector, block_rows, block_features)
    launch(dot_rows, ceil_div(entries, block_rows), *arguments, num_warps=num_warps)
    return out
