"""The grouped matrix multiply that gives the result of `switch_linear`, and the gradients of its input and gates."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import Launcher, ceil_div
from ..numerics import steps, widen
from .matmul import fit, fit_warps, multiply_add, precision, set_aside
from .rows import aligned, alignment, apply_gates, load_rows, store_rows

_SEARCHED_AT_ONCE = tl.constexpr(256)


@triton.jit
def _find_tile(
    offsets_ptr: tl.tensor, slot: tl.tensor, entries: tl.tensor, branches: tl.tensor, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The branch of a tile of places, the tile's first place, and the end of the branch's run.

    The tiles of branch `b` start at slot `offsets[b] // BLOCK_ROWS + b`. That leaves room for them all, wastes at most
    one slot a branch, and lets the host size the grid without reading the offsets.
    """
    branch = tl.full([], -1, tl.int64)
    for first in steps(0, branches + 1, _SEARCHED_AT_ONCE):
        candidate = first + tl.arange(0, _SEARCHED_AT_ONCE)
        starts = tl.load(offsets_ptr + candidate, mask=candidate <= branches, other=0)
        branch += tl.sum(((candidate <= branches) & (starts // BLOCK_ROWS + candidate <= slot)).to(tl.int32))
    start = tl.load(offsets_ptr + branch)
    end = tl.load(offsets_ptr + branch + 1, mask=branch < branches, other=entries)
    return branch, start + (slot - branch - start // BLOCK_ROWS) * BLOCK_ROWS, end


@triton.jit(do_not_specialize=["entries", "branches", "width", "depth", "branch_stride", "line_stride"])
def multiply_rows(
    source_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    partner_ptr: tl.tensor,
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    dots_ptr: tl.tensor,
    entries: tl.tensor,
    branches: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    branch_stride: tl.tensor,
    line_stride: tl.tensor,
    LINES_ARE_DEEP: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    SOURCE_K: tl.constexpr,
    PARTNER_K: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """One program owns a block of columns for a tile of places, all of one branch.

    It reads its rows of `source` through `order` and writes each product to its entry's own row, so nothing is ever
    stored in branch order. Programs that share rows are neighbours, and so are those that share a weight, which keeps
    both in L2. The entries of no branch form a last run, whose programs skip the product and write zeros.
    A weight is made of contiguous lines, which run along its depth or along its width.
    """
    width, depth = aligned(width, ALIGNMENT), aligned(depth, ALIGNMENT)
    line_stride = aligned(line_stride, ALIGNMENT).to(tl.int64)
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK_WIDTH)
    branch, start, end = _find_tile(offsets_ptr, program // across, entries, branches, BLOCK_ROWS)
    if start >= end:
        return
    place = start + tl.arange(0, BLOCK_ROWS)
    column = (program % across).to(width.dtype) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    is_entry, is_column = place < end, column < width
    is_routed = place < tl.where(branch < branches, end, start)
    entry = tl.load(order_ptr + place, mask=is_entry, other=0)

    inner = tl.arange(0, BLOCK_DEPTH)
    source_ptrs = source_ptr + (entry // SOURCE_K * depth)[:, None] + inner[None, :]
    weight_ptr += branch * aligned(branch_stride, ALIGNMENT)
    if LINES_ARE_DEEP:
        weight_ptrs = weight_ptr + column[None, :] * line_stride + inner[:, None]
    else:
        weight_ptrs = weight_ptr + column[None, :] + inner[:, None] * line_stride
    total = widen(tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], out_ptr.dtype.element_ty))
    earlier = total
    IN_CHAINS: tl.constexpr = out_ptr.dtype.element_ty == tl.float32 and PRECISION == "ieee"
    for first in steps(0, tl.where(branch < branches, depth, 0), BLOCK_DEPTH):
        is_inner = inner < depth - first
        rows = tl.load(source_ptrs, mask=is_entry[:, None] & is_inner[None, :], other=0.0)
        weights = tl.load(weight_ptrs, mask=is_inner[:, None] & is_column[None, :], other=0.0)
        total = multiply_add(rows, weights, total, PRECISION)
        if IN_CHAINS:
            total, earlier = set_aside(total, earlier, first + BLOCK_DEPTH)
        source_ptrs += BLOCK_DEPTH
        weight_ptrs += BLOCK_DEPTH if LINES_ARE_DEEP else BLOCK_DEPTH * line_stride

    if IN_CHAINS:
        total += earlier
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + branch * width + column, column < tl.where(branch < branches, width, 0), 0.0)
        total += widen(bias)[None, :]
    if partner_ptr is not None:
        partner = load_rows(partner_ptr, entry // PARTNER_K, is_routed, column, width)
        # An infinity in the source makes NaN of the columns beyond the width.
        dots = tl.sum(tl.where(is_column[None, :], total * widen(partner), 0.0), 1)
        tl.store(dots_ptr + entry * across + program % across, dots, mask=is_entry)
    store_rows(out_ptr, entry, is_entry, column, width, apply_gates(total, gates_ptr, entry, is_routed))


class Config(NamedTuple):
    block_rows: int
    block_width: int
    block_depth: int
    num_warps: int
    num_stages: int


_start = Launcher(multiply_rows)


def multiply(
    config: Config,
    source: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    gates: torch.Tensor | None,
    partner: torch.Tensor | None,
    order: torch.Tensor,
    offsets: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """For each entry, its gate times `weight[branch] @ row + bias[branch]`; and that, ungated, dotted with `partner`.

    `source` and `partner` have one row for each entry, or for each `k` of them. Only `weight` may have any strides.
    There is at least one entry.
    """
    block_rows, block_width, block_depth, num_warps, num_stages = config
    entries, (branches, width, depth), dtype = order.shape[0], weight.shape, source.dtype
    if 1 not in weight.stride()[1:]:
        weight = weight.clone(memory_format=torch.contiguous_format)
    lines_are_deep = weight.stride(2) == 1
    sizes = (width, depth, weight.stride(0), weight.stride(1 if lines_are_deep else 2))
    vector = alignment(dtype, *sizes)
    block_rows = fit(block_rows, 2 * ceil_div(entries, branches), dtype, vector)
    block_width, block_depth = fit(block_width, width, dtype, vector), fit(block_depth, depth, dtype, vector)
    if dtype.itemsize > 2 and precision(dtype) == "ieee":  # These products hold the whole depth in registers.
        block_depth = 16
    across = ceil_div(width, block_width)
    out = source.new_empty((entries, width))
    wide = torch.promote_types(dtype, torch.float32)
    dots = None if partner is None else source.new_empty((entries, across), dtype=wide)
    _start(
        (entries // block_rows + branches + 1) * across,
        *(source, weight, bias, gates, partner, order, offsets, out, dots),
        *(entries, branches, *sizes),
        LINES_ARE_DEEP=lines_are_deep,
        ALIGNMENT=vector,
        SOURCE_K=entries // source.shape[0],
        PARTNER_K=1 if partner is None else entries // partner.shape[0],
        PRECISION=precision(dtype),
        BLOCK_ROWS=block_rows,
        BLOCK_WIDTH=block_width,
        BLOCK_DEPTH=block_depth,
        num_warps=fit_warps(num_warps, dtype),
        num_stages=num_stages,
    )
    return out, None if dots is None else dots.sum(1)
