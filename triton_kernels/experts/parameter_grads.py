"""The gradients of the weight and the bias of `switch_linear`: sums over each expert's run of entries.

Where the result has too few tiles to fill a GPU, each run is split into equal parts (split-K), whose sums are added
afterwards in a fixed order. Tensors are contiguous, and have one row for each `top_k` entries.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import VECTOR_BYTES, Launcher, ceil_div, power_of_two
from ..numerics import narrow, steps, widen
from ..targets import gpu_of
from .matmul import flush, load_clamped, multiply_add
from .rows import aligned, alignment, apply_gates, load_rows, store_rows
from .tiles import Operands, Tiles, fit

_LEAST_SPLIT = 512  # Entries. Below this, storing and adding a partial sum costs as much as making it.


@triton.jit
def _bounds_of_split(
    offsets_ptr: tl.tensor, part: tl.tensor, splits: tl.tensor, entries: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`part` counts the splits of all experts."""
    expert = part // splits
    split = part % splits
    start = load_clamped(offsets_ptr + expert, True, entries)
    length = load_clamped(offsets_ptr + expert + 1, True, entries) - start
    return start + length * split // splits, start + length * (split + 1) // splits


@triton.jit(do_not_specialize=["entries", "splits"])
def sum_outer_products(
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    entries: tl.tensor,
    splits: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    ALIGNMENT: tl.constexpr,
    LEFT_TOP_K: tl.constexpr,
    RIGHT_TOP_K: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program owns a tile of one expert's `[M, N]` result, over one split of its run, which is the GEMM's K.

    It gathers the rows of both operands through `order`, unless a `TOP_K` of 0 says that they are in expert order
    already. It writes its tile once, so it needs no atomics, and an expert with no entries gets zeros from that store.
    """
    M = aligned(M, ALIGNMENT)
    N = aligned(N, ALIGNMENT)
    program = tl.program_id(0).to(tl.int64)
    m_tiles = tl.cdiv(M, BLOCK_M)
    n_tiles = tl.cdiv(N, BLOCK_N)
    part = program // n_tiles // m_tiles
    row = (program // n_tiles % m_tiles).to(tl.int32) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = (program % n_tiles).to(tl.int32) * BLOCK_N + tl.arange(0, BLOCK_N)
    start, end = _bounds_of_split(offsets_ptr, part, splits, entries)
    total = widen(tl.zeros([BLOCK_M, BLOCK_N], right_ptr.dtype.element_ty))
    flushed = total
    FLUSHES: tl.constexpr = right_ptr.dtype.element_ty == tl.float32 and PRECISION == "ieee"
    for first in steps(start, end, BLOCK_K):
        position = first + tl.arange(0, BLOCK_K).to(tl.int64)
        mask = position < end
        entry = load_clamped(order_ptr + position, mask, entries - 1)
        left = load_rows(left_ptr, entry // LEFT_TOP_K if LEFT_TOP_K else position, mask, row, M)
        right = load_rows(right_ptr, entry // RIGHT_TOP_K if RIGHT_TOP_K else position, mask, column, N)
        total = multiply_add(tl.trans(left), right, total, PRECISION)
        if FLUSHES:
            total, flushed = flush(total, flushed, first - start + BLOCK_K)
    if FLUSHES:
        total += flushed
    store_rows(out_ptr, part * M + row, row < M, column, N, total)


@triton.jit(do_not_specialize=["entries", "splits"])
def sum_rows(
    grad_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    entries: tl.tensor,
    splits: tl.tensor,
    features: tl.tensor,
    ALIGNMENT: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    """One program owns a block of one expert's bias, over one split of its run.

    It gathers gated rows of `grad` through `order` into a whole tile of sums, so it reduces across threads only once.
    """
    features = aligned(features, ALIGNMENT)
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(features, BLOCK_FEATURES)
    part = program // tiles
    feature = program % tiles * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)
    start, end = _bounds_of_split(offsets_ptr, part, splits, entries)
    total = widen(tl.zeros([BLOCK_ROWS, BLOCK_FEATURES], grad_ptr.dtype.element_ty))
    for first in steps(start, end, BLOCK_ROWS):
        position = first + tl.arange(0, BLOCK_ROWS).to(tl.int64)
        mask = position < end
        entry = load_clamped(order_ptr + position, mask, entries - 1)
        total += apply_gates(load_rows(grad_ptr, entry // TOP_K, mask, feature, features), gates_ptr, entry, mask)
    sums = narrow(tl.sum(total, 0), out_ptr.dtype.element_ty)
    tl.store(out_ptr + part * features + feature, sums, mask=feature < features)


def _split_k(launch: Launcher, shape: tuple[int, ...], tiles: int, programs: int) -> Callable[..., Tensor]:
    """The launcher of either kernel, for a result of `shape` and `tiles` tiles an expert. It aims for `programs`."""

    def run(rows: Tensor, other: Tensor | None, order: Tensor, offsets: Tensor) -> Tensor:
        entries = order.numel()
        experts = offsets.numel() - 1
        splits = min(programs // max(experts * tiles, 1), entries // (experts * _LEAST_SPLIT)) or 1
        if splits == 1:
            sums = rows.new_empty(experts, *shape)
        else:
            sums = rows.new_empty(experts, splits, *shape, dtype=torch.promote_types(rows.dtype, torch.float32))
        launch(experts * splits * tiles, rows, other, order, offsets, sums, entries, splits, *shape)
        return sums if splits == 1 else sums.sum(1).to(rows.dtype)

    return run


class WeightConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    programs: int


class OuterProblem(NamedTuple):
    """What the calls of one launcher have in common.

    Attributes:
        shape: The features of the left and the right operand.
        top_ks: Each operand's entries for a row, or 0 if its rows are in expert order.
        run_length: About the mean number of entries of an expert.
    """

    device: torch.device
    dtype: torch.dtype
    precision: str
    shape: tuple[int, int]
    top_ks: tuple[int, int]
    run_length: int


def prepare_weight_grad(
    config: WeightConfig, problem: OuterProblem
) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    """`(left, right, order, offsets)` gives, for each expert, the sum over its entries of `outer(left, right)`.

    The caller applies any gates to one of the two: a product here would keep its rows from being copied straight into
    shared memory, several tiles ahead.
    """
    M, N = problem.shape
    itemsize = problem.dtype.itemsize
    vector = alignment(problem.dtype, M, N)
    operands = Operands(itemsize, problem.precision, vector * itemsize == VECTOR_BYTES)
    tiles = fit(Tiles(*config[:5]), (M, N, 2 * problem.run_length), operands, gpu_of(problem.device))
    launch = Launcher(
        sum_outer_products,
        ALIGNMENT=vector,
        LEFT_TOP_K=problem.top_ks[0],
        RIGHT_TOP_K=problem.top_ks[1],
        PRECISION=problem.precision,
        BLOCK_K=tiles.k,
        BLOCK_M=tiles.m,
        BLOCK_N=tiles.n,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
    )
    return _split_k(launch, (M, N), ceil_div(M, tiles.m) * ceil_div(N, tiles.n), config.programs)


class BiasConfig(NamedTuple):
    block_rows: int
    block_features: int
    programs: int
    num_warps: int


def prepare_bias_grad(
    config: BiasConfig, dtype: torch.dtype, features: int, top_k: int
) -> Callable[[Tensor, Tensor | None, Tensor, Tensor], Tensor]:
    """`(grad, gates, order, offsets)` gives, for each expert, the sum over its entries of `gate * grad`."""
    vector = alignment(dtype, features)
    widest = config.block_features if vector == 8 else config.block_features // 2
    block_features = max(min(widest, power_of_two(features)), 16)
    launch = Launcher(
        sum_rows,
        ALIGNMENT=vector,
        TOP_K=top_k,
        BLOCK_ROWS=config.block_rows,
        BLOCK_FEATURES=block_features,
        num_warps=config.num_warps,
    )
    return _split_k(launch, (features,), ceil_div(features, block_features), config.programs)
