"""The gradients of the weight and the bias of `switch_linear`: sums over each branch's run of entries.

Where the result has too few tiles to fill a GPU, each run is cut into equal parts, whose sums are added afterwards in
a fixed order. Tensors are contiguous, and have one row for each entry, or for each `k` of them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import VECTOR_BYTES, Launcher, ceil_div, power_of_two
from ..numerics import narrow, steps, widen
from ..targets import gpu_of
from .matmul import add_parts, dtype_of_parts, load_within, multiply_add, set_aside
from .rows import aligned, alignment, apply_gates, load_rows, store_rows
from .tiles import Operands, Tiles, fit

_LEAST_PART = 512  # Entries. Below this, storing and adding a partial sum costs as much as making it.


@triton.jit
def _part_of_run(
    offsets_ptr: tl.tensor, run: tl.tensor, parts: tl.tensor, entries: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    branch, part = run // parts, run % parts
    start = load_within(offsets_ptr + branch, True, entries)
    length = load_within(offsets_ptr + branch + 1, True, entries) - start
    return start + length * part // parts, start + length * (part + 1) // parts


@triton.jit(do_not_specialize=["entries", "parts"])
def sum_outer_products(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    entries: tl.tensor,
    parts: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    ALIGNMENT: tl.constexpr,
    GRAD_K: tl.constexpr,
    X_K: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
) -> None:
    """One program owns a tile of one branch's weight, and walks a part of its run, reading rows through `order`.

    An operand whose `K` is 0 is in branch order already. A branch with no entries gets its zeros from the same store.
    """
    out_features, in_features = aligned(out_features, ALIGNMENT), aligned(in_features, ALIGNMENT)
    program = tl.program_id(0).to(tl.int64)
    down, across = tl.cdiv(out_features, BLOCK_OUT), tl.cdiv(in_features, BLOCK_IN)
    run = program // across // down
    out_feature = (program // across % down).to(tl.int32) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    in_feature = (program % across).to(tl.int32) * BLOCK_IN + tl.arange(0, BLOCK_IN)
    start, end = _part_of_run(offsets_ptr, run, parts, entries)
    total = widen(tl.zeros([BLOCK_OUT, BLOCK_IN], x_ptr.dtype.element_ty))
    earlier = total
    IN_CHAINS: tl.constexpr = x_ptr.dtype.element_ty == tl.float32 and PRECISION == "ieee"
    for first in steps(start, end, BLOCK_ROWS):
        place = first + tl.arange(0, BLOCK_ROWS).to(tl.int64)
        mask = place < end
        entry = load_within(order_ptr + place, mask, entries - 1)
        grad = load_rows(grad_ptr, entry // GRAD_K if GRAD_K else place, mask, out_feature, out_features)
        x = load_rows(x_ptr, entry // X_K if X_K else place, mask, in_feature, in_features)
        total = multiply_add(tl.trans(grad), x, total, PRECISION)
        if IN_CHAINS:
            total, earlier = set_aside(total, earlier, first - start + BLOCK_ROWS)
    if IN_CHAINS:
        total += earlier
    store_rows(out_ptr, run * out_features + out_feature, out_feature < out_features, in_feature, in_features, total)


@triton.jit(do_not_specialize=["entries", "parts"])
def sum_rows(
    grad_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    entries: tl.tensor,
    parts: tl.tensor,
    features: tl.tensor,
    ALIGNMENT: tl.constexpr,
    GRAD_K: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    """One program owns a block of one branch's bias, and walks a part of its run. It reduces across rows only once."""
    features = aligned(features, ALIGNMENT)
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(features, BLOCK_FEATURES)
    run, feature = program // across, program % across * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)
    start, end = _part_of_run(offsets_ptr, run, parts, entries)
    total = widen(tl.zeros([BLOCK_ROWS, BLOCK_FEATURES], grad_ptr.dtype.element_ty))
    for first in steps(start, end, BLOCK_ROWS):
        place = first + tl.arange(0, BLOCK_ROWS).to(tl.int64)
        mask = place < end
        entry = load_within(order_ptr + place, mask, entries - 1)
        total += apply_gates(load_rows(grad_ptr, entry // GRAD_K, mask, feature, features), gates_ptr, entry, mask)
    sums = narrow(tl.sum(total, 0), out_ptr.dtype.element_ty)
    tl.store(out_ptr + run * features + feature, sums, mask=feature < features)


def _partial_sums(grad: torch.Tensor, shape: tuple[int, ...], entries: int, tiles: int, programs: int) -> torch.Tensor:
    """Room for the sums of each part, `[branches, parts, ...]`, for a result of `shape` with `tiles` tiles a branch."""
    branches = shape[0]
    parts = max(min(programs // max(branches * tiles, 1), entries // (branches * _LEAST_PART)), 1)
    return grad.new_empty((branches, parts, *shape[1:]), dtype=dtype_of_parts(parts, grad.dtype))


class WeightConfig(NamedTuple):
    block_rows: int
    block_out: int
    block_in: int
    programs: int
    num_warps: int
    num_stages: int


_start_weight, _start_bias = Launcher(sum_outer_products), Launcher(sum_rows)


def weight_grad(
    config: WeightConfig,
    grad: torch.Tensor,
    x: torch.Tensor,
    ks: tuple[int, int],
    order: torch.Tensor,
    offsets: torch.Tensor,
    precision: str,
) -> torch.Tensor:
    """For each branch, the sum over its entries of `outer(grad, x)`. Runs are cut to reach `programs`.

    `ks` has each operand's entries for a row, or 0 for branch order. The caller applies any gates to one of the two:
    a product here would keep its rows from being copied straight into shared memory, several tiles ahead.
    """
    block_rows, block_out, block_in, programs, num_warps, num_stages = config
    entries, branches, dtype = order.shape[0], offsets.shape[0] - 1, x.dtype
    out_features, in_features = grad.shape[1], x.shape[1]
    vector = alignment(dtype, out_features, in_features)
    wanted, sizes = Tiles(block_out, block_in, block_rows, num_warps, num_stages), (out_features, in_features)
    operands = Operands(dtype.itemsize, precision, vector * dtype.itemsize == VECTOR_BYTES)
    fitted = fit(wanted, (*sizes, 2 * ceil_div(entries, branches)), operands, gpu_of(x.device))
    block_out, block_in, block_rows, num_warps, num_stages = fitted
    tiles = ceil_div(out_features, block_out) * ceil_div(in_features, block_in)
    sums = _partial_sums(grad, (branches, out_features, in_features), entries, tiles, programs)
    parts = sums.shape[1]
    _start_weight(
        branches * parts * tiles,
        *(grad, x, order, offsets, sums, entries, parts, out_features, in_features),
        ALIGNMENT=vector,
        GRAD_K=ks[0],
        X_K=ks[1],
        PRECISION=precision,
        BLOCK_ROWS=block_rows,
        BLOCK_OUT=block_out,
        BLOCK_IN=block_in,
        num_warps=num_warps,
        num_stages=num_stages,
    )
    return add_parts(sums, 1, dtype)


class BiasConfig(NamedTuple):
    block_rows: int
    block_features: int
    programs: int
    num_warps: int


def bias_grad(
    config: BiasConfig, grad: torch.Tensor, gates: torch.Tensor | None, order: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    """For each branch, the sum over its entries of `gate * grad`. Runs are cut to reach `programs`."""
    block_rows, block_features, programs, num_warps = config
    entries, branches, features = order.shape[0], offsets.shape[0] - 1, grad.shape[1]
    vector = alignment(grad.dtype, features)
    block_features = max(min(block_features if vector == 8 else block_features // 2, power_of_two(features)), 16)
    tiles = ceil_div(features, block_features)
    sums = _partial_sums(grad, (branches, features), entries, tiles, programs)
    parts = sums.shape[1]
    constants = {"ALIGNMENT": vector, "GRAD_K": entries // grad.shape[0], "BLOCK_ROWS": block_rows}
    operands = (grad, gates, order, offsets, sums, entries, parts, features)
    _start_bias(branches * parts * tiles, *operands, BLOCK_FEATURES=block_features, num_warps=num_warps, **constants)
    return add_parts(sums, 1, grad.dtype)
