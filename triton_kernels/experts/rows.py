"""Moves rows into branch order and back. Each of the three kernels is a gradient of the other two.

Entry `n * k + j` is choice `j` of row `n`. `order[place]` is the entry at a place in branch order, and `inverse[n, j]`
is an entry's place. An entry or a place that is out of range stands for zeros, whatever its gate. All tensors are
contiguous, and the data has two dimensions.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import VECTOR_BYTES, Launcher, all_registers, ceil_div, power_of_two
from ..numerics import compensated_add, narrow, steps, widen


def alignment(dtype: torch.dtype, *sizes: int) -> int:
    """How many elements one access can take: 16 bytes of them, if that divides all the sizes and strides."""
    return math.gcd(VECTOR_BYTES // dtype.itemsize, *sizes)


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
def convert(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Numbers as floats of `DTYPE`. As in torch, float64 and the 16-bit floats reach each other by way of float32."""
    if value.dtype == DTYPE:
        result = value
    elif not value.dtype.is_floating():
        result = value.to(DTYPE)
    elif tl.float64 == DTYPE:
        result = widen(value).to(DTYPE)
    else:
        result = narrow(widen(value).to(tl.float32), DTYPE)
    return result


@triton.jit
def apply_gates(tile: tl.tensor, gates_ptr: tl.tensor, entry: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each row of `tile` times the gate of its entry, in the type that the tile accumulates in."""
    wide = widen(tile)
    if gates_ptr is not None:
        wide *= convert(tl.load(gates_ptr + entry, mask=mask, other=0.0), wide.dtype)[:, None]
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
    excess = tl.zeros_like(total)
    for first in steps(0, features, BLOCK_FEATURES):
        feature = first + tl.arange(0, BLOCK_FEATURES)
        left = load_rows(left_ptr, entry // K, is_routed, feature, features)
        right = load_rows(right_ptr, place, is_routed, feature, features)
        total, excess = compensated_add(total, excess, widen(left) * widen(right))
    tl.store(out_ptr + entry, tl.sum(total, 1), mask=entry < entries)


class Config(NamedTuple):
    tile_bytes: int
    num_warps: int


_gather, _combine, _dot = Launcher(gather_rows), Launcher(combine_rows), Launcher(dot_rows)


def _tiling(data: torch.Tensor, rows: int, tile_bytes: int, num_warps: int) -> tuple[int, int, dict[str, int]]:
    """The tiles down and across, and their constants. A tile is as wide as a row, up to a quarter of its size."""
    elements, features = tile_bytes // max(data.element_size(), 2), data.shape[1]
    width = min(power_of_two(features), elements // 4)
    height = min(elements // width, 512)
    constants = {"ALIGNMENT": alignment(data.dtype, features), "BLOCK_ROWS": height, "BLOCK_FEATURES": width}
    if constants["ALIGNMENT"] == 1:  # Each element has an address of its own.
        constants |= all_registers()
    return ceil_div(rows, height), ceil_div(features, width), constants | {"num_warps": num_warps}


def gather(
    config: Config, source: torch.Tensor, gates: torch.Tensor | None, order: torch.Tensor, k: int
) -> torch.Tensor:
    """`out[place] = gates[order[place]] * source[order[place] // k]`"""
    places, (rows, features) = order.shape[0], source.shape
    out, (down, across, constants) = source.new_empty((places, features)), _tiling(source, places, *config)
    _gather(down * across, source, gates, order, out, places, rows * k, features, K=k, **constants)
    return out


def combine(config: Config, source: torch.Tensor, gates: torch.Tensor | None, inverse: torch.Tensor) -> torch.Tensor:
    """`out[n] = sum(gates[n, j] * source[inverse[n, j]] for j in range(k))`"""
    (places, features), (rows, k) = source.shape, inverse.shape
    out, (down, across, constants) = source.new_empty((rows, features)), _tiling(source, rows, *config)
    _combine(down * across, source, gates, inverse, out, places, rows, features, K=k, **constants)
    return out


def dot(config: Config, left: torch.Tensor, right: torch.Tensor, inverse: torch.Tensor) -> torch.Tensor:
    """`out[n, j] = left[n] @ right[inverse[n, j]]`, in float32 or float64."""
    (places, features), entries, k = right.shape, inverse.numel(), inverse.shape[1]
    out = left.new_empty(inverse.shape, dtype=torch.promote_types(left.dtype, torch.float32))
    down, _, constants = _tiling(left, entries, config.tile_bytes // 2, config.num_warps)  # It holds two tiles.
    _dot(down, left, right, inverse, out, places, entries, features, K=k, **constants)
    return out
