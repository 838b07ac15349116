"""The grouped GEMM that gives the result of `switch_linear`, and the gradients of its input and gates."""

from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import VECTOR_BYTES, Launcher, ceil_div
from ..numerics import steps, widen
from ..targets import gpu_of
from . import gemv
from .jobs import clamp_entries, count_m_tiles, find_job, load_entries
from .matmul import flush, multiply_add
from .rows import aligned, alignment, apply_gates, load_rows, store_rows
from .tiles import Operands, Tiles, fit, register_limit
from .weights import Layout, load_tile

_LEAST_SPLIT = 256  # Of K. Below this, a partial sum costs as much to store and add as to make.
_MOST_N_WITH_PARTNER = 128  # Its tile needs registers beside the accumulator.
_SIZES = ["entries", "experts", "m_tiles", "splits", "N", "K", "expert_stride", "line_stride", "length"]


@triton.jit(do_not_specialize=_SIZES)
def multiply_rows(
    source_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales: tl.tuple,
    bias_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    partner_ptr: tl.tensor,
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    dots_ptr: tl.tensor,
    entries: tl.tensor,
    experts: tl.tensor,
    m_tiles: tl.tensor,
    splits: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    expert_stride: tl.tensor,
    line_stride: tl.tensor,
    length: tl.tensor,
    scale_strides: tl.tuple,
    K_MAJOR: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    WEIGHT_ALIGNMENT: tl.constexpr,
    CODING: tl.constexpr,
    SOURCE_TOP_K: tl.constexpr,
    PARTNER_TOP_K: tl.constexpr,
    PRECISION: tl.constexpr,
    IS_PERSISTENT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A job is `BLOCK_M` entries of one expert by `BLOCK_N` columns, over one of the `splits` of split-K.

    It gathers its rows of `source` through `order`, and scatters each product to its entry's own row of `out`, so
    nothing is ever stored in expert order. With a `partner`, the epilogue also writes each product's dot with that
    row of it to `dots`. A tile has one expert so that its weights are loaded, and codes decoded in registers, once for
    all its entries. The jobs of entries with no expert skip the product and write zeros.

    A program owns one job. A persistent one owns every so many, and loads the next one's entries before it multiplies.
    Its two loops are not flattened into one pipeline, as that spills with large tiles.
    """
    DTYPE: tl.constexpr = source_ptr.dtype.element_ty
    FLUSHES: tl.constexpr = tl.float32 == DTYPE and PRECISION == "ieee"
    N = aligned(N, ALIGNMENT)
    K = aligned(K, ALIGNMENT)
    length = aligned(length, WEIGHT_ALIGNMENT)
    expert_stride = aligned(expert_stride, WEIGHT_ALIGNMENT)
    line_stride = aligned(line_stride, WEIGHT_ALIGNMENT).to(tl.int64)
    n_tiles = tl.cdiv(N, BLOCK_N)
    k_tiles = tl.cdiv(K, BLOCK_K)
    route = (order_ptr, offsets_ptr, entries, experts)
    if IS_PERSISTENT:  # With the true number of tiles, the programs' numbers of jobs differ by at most one.
        m_tiles = tl.minimum(count_m_tiles(route, BLOCK_M), m_tiles).to(tl.int32)
    grid = (m_tiles, n_tiles * splits)
    job = tl.program_id(0)
    programs = tl.num_programs(0)
    in_tile, expert, start, count = find_job(job, grid, route, BLOCK_M)
    entry = load_entries(route, start, count, BLOCK_M)
    for turn in steps(0, tl.cdiv(m_tiles * n_tiles * splits - job, programs) if IS_PERSISTENT else 1):
        if IS_PERSISTENT:
            next_job = find_job(job + (turn + 1) * programs, grid, route, BLOCK_M)
            next_entry = load_entries(route, next_job[2], next_job[3], BLOCK_M)
        if count > 0:
            n_tile = in_tile % n_tiles
            split = in_tile // n_tiles
            row = tl.arange(0, BLOCK_M)
            is_entry = row < count
            is_routed = row < tl.where(expert < experts, count, 0)
            weight = (weight_ptr + expert * expert_stride, scales, line_stride, length, scale_strides)
            per_split = tl.where(expert < experts, tl.cdiv(k_tiles, splits), 0)
            source_row = (clamp_entries(entry, entries) // SOURCE_TOP_K).to(tl.int64)
            total = widen(tl.zeros([BLOCK_M, BLOCK_N], DTYPE))
            flushed = total
            for k_tile in steps(split * per_split, tl.minimum(split * per_split + per_split, k_tiles)):
                rows = load_rows(source_ptr, source_row, is_entry, k_tile * BLOCK_K + tl.arange(0, BLOCK_K), K)
                if K_MAJOR:
                    tile = load_tile(weight, (expert, n_tile, k_tile), (N, K), BLOCK_N, BLOCK_K, DTYPE, CODING)
                    tile = tl.trans(tile)
                else:
                    tile = load_tile(weight, (expert, k_tile, n_tile), (K, N), BLOCK_K, BLOCK_N, DTYPE, CODING)
                total = multiply_add(rows, tile, total, PRECISION)
                if FLUSHES:
                    total, flushed = flush(total, flushed, (k_tile + 1) * BLOCK_K)
            if FLUSHES:
                total += flushed

            # Loaded again, as the result is laid out otherwise, and the loop has no registers to keep them in.
            out_row = clamp_entries(load_entries(route, start, count, BLOCK_M), entries).to(tl.int64)
            column = n_tile * BLOCK_N + tl.arange(0, BLOCK_N)
            if bias_ptr is not None:
                is_biased = column < tl.where((expert < experts) & (split == 0), N, 0)
                total += widen(tl.load(bias_ptr + expert * N + column, is_biased, 0.0))[None, :]
            if partner_ptr is not None:
                partner = load_rows(partner_ptr, out_row // PARTNER_TOP_K, is_routed, column, N)
                # An infinity in the source makes NaN of the columns beyond N.
                dots = tl.sum(tl.where((column < N)[None, :], total * widen(partner), 0.0), 1)
                tl.store(dots_ptr + out_row * (n_tiles * splits) + in_tile, dots, mask=is_entry)
            gated = apply_gates(total, gates_ptr, out_row, is_routed)
            store_rows(out_ptr, out_row * splits + split, is_entry, column, N, gated)
        if IS_PERSISTENT:
            in_tile, expert, start, count = next_job
            entry = next_entry


class Config(NamedTuple):
    """The tiles that are wanted, and how the jobs are scheduled.

    Attributes:
        resident: If not 0, the kernel is persistent, with so many programs on each multiprocessor. That is for
            16-bit floats: the tiles of wider ones are small, and leave no registers for the next job.
        programs: Split-K aims for so many jobs, which a few rows would not give.
        gemv_lines: If not 0, codes with about one entry for each expert take the GEMV, with so many lines a thread.
    """

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    resident: int = 0
    programs: int = 0
    gemv_lines: int = 0


class Problem(NamedTuple):
    """What the calls of one launcher have in common.

    Attributes:
        run_length: About the mean number of entries of an expert.
        source_top_k: The entries for each row of the source.
        partner_top_k: The same for the partner, or 0 without one.
    """

    device: torch.device
    dtype: torch.dtype
    precision: str
    weight: Layout
    run_length: int
    source_top_k: int
    partner_top_k: int = 0


class Multiply(Protocol):
    def __call__(
        self,
        source: Tensor,
        data: Tensor,
        scales: tuple[Tensor, ...],
        bias: Tensor | None,
        gates: Tensor | None,
        partner: Tensor | None,
        order: Tensor,
        offsets: Tensor,
        /,
    ) -> tuple[Tensor, Tensor | None]:
        """For each entry, its gate times `weight[expert] @ row + bias[expert]`; and that, ungated, dot `partner`.

        `source` and `partner` start on 16 bytes. `scales` has any scales and zero points. There is at least one entry.
        """


def prepare(config: Config, problem: Problem) -> Multiply:
    device, dtype, precision, weight, run_length, source_top_k, partner_top_k = problem
    if config.gemv_lines and run_length == 1 and not partner_top_k and gemv.suits(weight, dtype):
        return gemv.prepare(config.gemv_lines, config.num_warps, weight, source_top_k)
    gpu = gpu_of(device)
    experts = weight.shape[0]
    N, K = weight.shape[1:] if weight.k_major else weight.shape[:0:-1]
    vector = alignment(dtype, N, K)
    is_vectorized = vector * dtype.itemsize == VECTOR_BYTES and weight.is_vectorized
    operands = Operands(dtype.itemsize, precision, is_vectorized, 0 if weight.dtype == dtype else weight.loaded_bytes)
    usable_n = min(N, _MOST_N_WITH_PARTNER) if partner_top_k else N
    tiles = fit(Tiles(*config[:5]), (2 * run_length, usable_n, K), operands, gpu)
    is_persistent = config.resident > 0 and dtype.itemsize == 2
    launch = Launcher(
        multiply_rows,
        K_MAJOR=weight.k_major,
        ALIGNMENT=vector,
        WEIGHT_ALIGNMENT=weight.vector,
        CODING=weight.coding(tiles.n, tiles.k) if weight.k_major else weight.coding(tiles.k, tiles.n),
        SOURCE_TOP_K=source_top_k,
        PARTNER_TOP_K=partner_top_k or 1,
        PRECISION=precision,
        IS_PERSISTENT=is_persistent,
        BLOCK_M=tiles.m,
        BLOCK_N=tiles.n,
        BLOCK_K=tiles.k,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        **register_limit(tiles, operands, gpu, is_lean=not (partner_top_k or is_persistent)),
    )
    n_tiles = ceil_div(N, tiles.n)
    wanted_m_tiles = config.programs // max(n_tiles, 1)
    most_splits = K // _LEAST_SPLIT
    resident = config.resident * gpu.multiprocessors
    layout = (N, K, *weight.strides, weight.stored_length, weight.scale_strides)
    wide = torch.promote_types(dtype, torch.float32)

    def multiply(
        source: Tensor,
        data: Tensor,
        scales: tuple[Tensor, ...],
        bias: Tensor | None,
        gates: Tensor | None,
        partner: Tensor | None,
        order: Tensor,
        offsets: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        entries = order.numel()
        runs = min(entries, experts + 1)
        m_tiles = runs + (entries - runs) // tiles.m  # At most: a run's first entry opens one, and each BLOCK_M more.
        splits = min(wanted_m_tiles // m_tiles, most_splits) or 1
        jobs = m_tiles * n_tiles * splits
        out = source.new_empty(entries, N) if splits == 1 else source.new_empty(entries, splits, N, dtype=wide)
        dots = None if partner is None else source.new_empty(entries, n_tiles * splits, dtype=wide)
        pointers = (source, data, scales, bias, gates, partner, order, offsets, out, dots)
        launch(min(jobs, resident) if is_persistent else jobs, *pointers, entries, experts, m_tiles, splits, *layout)
        if splits > 1:  # Partial sums are added in a fixed order.
            out = out.sum(1).to(dtype)
        return out, None if dots is None else dots.sum(1)

    return multiply
