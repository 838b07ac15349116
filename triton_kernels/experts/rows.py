"""Permutes rows into expert order and back. Each of the three kernels is a gradient of the other two.

Entry `n * top_k + j` is choice `j` of row `n`. `order[position]` is the entry at a position in expert order, and
`inverse[entry]` is its position. An entry or a position that is out of range stands for zeros, whatever its gate. All
tensors are contiguous, and the data has two dimensions.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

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
    program = tl.program_id(0).to(tl.int64)
    across = tl.cdiv(features, BLOCK_FEATURES)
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


@triton.jit(do_not_specialize=["positions", "entries"])
def gather_rows(
    source_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    order_ptr: tl.tensor,
    out_ptr: tl.tensor,
    positions: tl.tensor,
    entries: tl.tensor,
    features: tl.tensor,
    TOP_K: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    """One program fills a tile of the result from the rows that `order` names there. Without gates it copies bits.

    Tiles follow the result, so its stores are coalesced, and each is written once.
    """
    features = aligned(features, ALIGNMENT)
    position, feature = _tile(features, BLOCK_ROWS, BLOCK_FEATURES)
    entry = tl.load(order_ptr + position, mask=position < positions, other=-1)
    is_routed = (entry >= 0) & (entry < entries)
    tile = load_rows(source_ptr, entry // TOP_K, is_routed, feature, features)
    if gates_ptr is not None:
        tile = apply_gates(tile, gates_ptr, entry, is_routed)
    store_rows(out_ptr, position, position < positions, feature, features, tile)


@triton.jit(do_not_specialize=["positions", "rows"])
def combine_rows(
    source_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    features: tl.tensor,
    TOP_K: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    """One program owns a tile of the result, and sums its rows' gated choices in order.

    It gathers them through `inverse`, where a scatter would need atomics.
    """
    features = aligned(features, ALIGNMENT)
    row, feature = _tile(features, BLOCK_ROWS, BLOCK_FEATURES)
    total = widen(tl.zeros([BLOCK_ROWS, BLOCK_FEATURES], out_ptr.dtype.element_ty))
    for choice in range(TOP_K):
        entry = row * TOP_K + choice
        position = tl.load(inverse_ptr + entry, mask=row < rows, other=-1)
        is_routed = (position >= 0) & (position < positions)
        tile = load_rows(source_ptr, position, is_routed, feature, features)
        total += apply_gates(tile, gates_ptr, entry, is_routed)
    store_rows(out_ptr, row, row < rows, feature, features, total)


@triton.jit(do_not_specialize=["positions", "entries"])
def dot_rows(
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    positions: tl.tensor,
    entries: tl.tensor,
    features: tl.tensor,
    TOP_K: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    """One program owns a block of entries, and writes the dot of each one's row of `left` with its row of `right`.

    It takes all features, so it needs no second pass. A row's choices are neighbours, and share its reads.
    """
    features = aligned(features, ALIGNMENT)
    entry = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    position = tl.load(inverse_ptr + entry, mask=entry < entries, other=-1).to(tl.int64)
    is_routed = (position >= 0) & (position < positions)
    total = tl.zeros([BLOCK_ROWS, BLOCK_FEATURES], out_ptr.dtype.element_ty)
    excess = tl.zeros_like(total)
    for first in steps(0, features, BLOCK_FEATURES):
        feature = first + tl.arange(0, BLOCK_FEATURES)
        left = load_rows(left_ptr, entry // TOP_K, is_routed, feature, features)
        right = load_rows(right_ptr, position, is_routed, feature, features)
        total, excess = compensated_add(total, excess, widen(left) * widen(right))
    tl.store(out_ptr + entry, tl.sum(total, 1), mask=entry < entries)


class Config(NamedTuple):
    tile_bytes: int
    num_warps: int


def _tiled(
    kernel: triton.JITFunction, config: Config, dtype: torch.dtype, features: int, top_k: int
) -> tuple[Launcher, int, int]:
    """The launcher, a tile's rows, and the tiles across. A tile is as wide as a row, up to a quarter of its size."""
    elements = config.tile_bytes // max(dtype.itemsize, 2)
    block_features = min(power_of_two(features), elements // 4)
    block_rows = min(elements // block_features, 512)
    vector = alignment(dtype, features)
    launch = Launcher(
        kernel,
        TOP_K=top_k,
        ALIGNMENT=vector,
        BLOCK_ROWS=block_rows,
        BLOCK_FEATURES=block_features,
        num_warps=config.num_warps,
        **(all_registers() if vector == 1 else {}),  # Then each element has an address of its own.
    )
    return launch, block_rows, ceil_div(features, block_features)


def prepare_gather(
    config: Config, dtype: torch.dtype, features: int, top_k: int
) -> Callable[[Tensor, Tensor | None, Tensor], Tensor]:
    """`out[position] = gates[order[position]] * source[order[position] // top_k]`"""
    launch, block_rows, across = _tiled(gather_rows, config, dtype, features, top_k)

    def gather(source: Tensor, gates: Tensor | None, order: Tensor) -> Tensor:
        positions = order.numel()
        out = source.new_empty(positions, features)
        programs = -(-positions // block_rows) * across
        launch(programs, source, gates, order, out, positions, source.shape[0] * top_k, features)
        return out

    return gather


def prepare_combine(
    config: Config, dtype: torch.dtype, features: int, top_k: int
) -> Callable[[Tensor, Tensor | None, Tensor], Tensor]:
    """`out[n] = sum(gates[entry] * source[inverse[entry]] for entry in range(n * top_k, (n + 1) * top_k))`"""
    launch, block_rows, across = _tiled(combine_rows, config, dtype, features, top_k)

    def combine(source: Tensor, gates: Tensor | None, inverse: Tensor) -> Tensor:
        rows = inverse.numel() // top_k
        out = source.new_empty(rows, features)
        launch(-(-rows // block_rows) * across, source, gates, inverse, out, source.shape[0], rows, features)
        return out

    return combine


def prepare_dot(
    config: Config, dtype: torch.dtype, features: int, top_k: int
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """`out[entry] = left[entry // top_k] @ right[inverse[entry]]`, in the shape of `inverse` and at least float32."""
    halved = config._replace(tile_bytes=config.tile_bytes // 2)  # It holds two tiles.
    launch, block_rows, _ = _tiled(dot_rows, halved, dtype, features, top_k)
    wide = torch.promote_types(dtype, torch.float32)

    def dot(left: Tensor, right: Tensor, inverse: Tensor) -> Tensor:
        entries = inverse.numel()
        out = left.new_empty(inverse.shape, dtype=wide)
        launch(-(-entries // block_rows), left, right, inverse, out, right.shape[0], entries, features)
        return out

    return dot
