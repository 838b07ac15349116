"""The grouped matrix multiply that gives the result of `switch_linear`, and the gradients of its input and gates."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import VECTOR_BYTES, Launcher, ceil_div
from ..numerics import steps, widen
from .matmul import Tiles, add_parts, dtype_of_parts, fit, load_within, multiply_add, set_aside
from .rows import aligned, alignment, apply_gates, load_rows, store_rows
from .weights import Lines, load_lines

_SEARCHED_AT_ONCE = tl.constexpr(256)
_LEAST_PART = 256  # Of the depth. Below this, a partial sum costs as much to store and add as to make.


@triton.jit
def _find_tile(
    route: tl.tuple, slot: tl.tensor, entries: tl.tensor, branches: tl.tensor, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The branch of a tile of places, how many of them its run has, and their entries.

    The tiles of branch `b` start at slot `offsets[b] // BLOCK_ROWS + b`. That leaves room for them all, wastes at most
    one slot a branch, and lets the host size the grid without reading the offsets.
    """
    order_ptr, offsets_ptr = route
    branch = tl.full([], 0, tl.int64)
    for first in steps(1, branches + 1, _SEARCHED_AT_ONCE):
        candidate = first + tl.arange(0, _SEARCHED_AT_ONCE)
        starts = load_within(offsets_ptr + candidate, candidate <= branches, entries)
        branch += tl.sum(((candidate <= branches) & (starts // BLOCK_ROWS + candidate <= slot)).to(tl.int32))
    start = load_within(offsets_ptr + branch, True, entries)
    end = tl.where(branch < branches, load_within(offsets_ptr + branch + 1, branch < branches, entries), entries)
    start = tl.maximum(start + (slot - branch - start // BLOCK_ROWS) * BLOCK_ROWS, 0)
    count, row = tl.minimum(tl.maximum(end - start, 0), BLOCK_ROWS).to(tl.int32), tl.arange(0, BLOCK_ROWS)
    return branch, count, load_within(order_ptr + start + row, row < count, entries - 1).to(entries.dtype)


@triton.jit(do_not_specialize=["entries", "branches", "width", "depth", "branch_stride", "line_stride", "length"])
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
    branches: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    branch_stride: tl.tensor,
    line_stride: tl.tensor,
    length: tl.tensor,
    scale_strides: tl.tuple,
    LINES_ARE_DEEP: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    WEIGHT_ALIGNMENT: tl.constexpr,
    FORMAT: tl.constexpr,
    BITS: tl.constexpr,
    BLOCKS: tl.constexpr,
    GRAIN: tl.constexpr,
    SOURCE_K: tl.constexpr,
    PARTNER_K: tl.constexpr,
    PRECISION: tl.constexpr,
    IS_PERSISTENT: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """A job is a block of columns for a tile of places, all of one branch, over one of `PARTS` parts of the depth.

    It reads its rows of `source` through `order` and writes each product to its entry's own row, so nothing is ever
    stored in branch order. Jobs that share rows are neighbours, and so are those that share a weight, which keeps both
    in L2. The entries of no branch form a last run, whose jobs skip the product and write zeros.
    A program has one job. A persistent one takes every so many, and loads the next one's entries before it multiplies.
    """
    DTYPE: tl.constexpr = source_ptr.dtype.element_ty
    IN_CHAINS: tl.constexpr = tl.float32 == DTYPE and PRECISION == "ieee"
    width, depth, length = aligned(width, ALIGNMENT), aligned(depth, ALIGNMENT), aligned(length, WEIGHT_ALIGNMENT)
    branch_stride = aligned(branch_stride, WEIGHT_ALIGNMENT)
    line_stride = aligned(line_stride, WEIGHT_ALIGNMENT).to(tl.int64)
    route, across, all_steps = (order_ptr, offsets_ptr), tl.cdiv(width, BLOCK_WIDTH), tl.cdiv(depth, BLOCK_DEPTH)
    first_job, jump, jobs_a_slot = tl.program_id(0), tl.num_programs(0), across * PARTS
    branch, count, entry = _find_tile(route, first_job // jobs_a_slot, entries, branches, BLOCK_ROWS)
    turns = tl.cdiv((entries // BLOCK_ROWS + branches + 1) * jobs_a_slot - first_job, jump) if IS_PERSISTENT else 1
    for turn in steps(0, turns):
        job = first_job + turn * jump
        if IS_PERSISTENT:
            upcoming = _find_tile(route, (job + jump) // jobs_a_slot, entries, branches, BLOCK_ROWS)
        if count > 0:
            stripe, part, row = job % across, job // across % PARTS, tl.arange(0, BLOCK_ROWS)
            column, own = stripe * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH), entry.to(tl.int64)
            is_entry, is_routed = row < count, row < tl.where(branch < branches, count, 0)
            weight = (weight_ptr + branch * branch_stride, scales, line_stride, length, scale_strides)
            share = tl.where(branch < branches, tl.cdiv(all_steps, PARTS), 0)
            total = widen(tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], DTYPE))
            earlier = total
            for step in steps(part * share, tl.minimum(part * share + share, all_steps)):
                inner = step * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
                rows = load_rows(source_ptr, own // SOURCE_K, is_entry, inner, depth)
                if LINES_ARE_DEEP:
                    tile = load_lines(weight, branch, column, width, step, depth, BLOCK_DEPTH, DTYPE, FORMAT, BITS, BLOCKS, GRAIN)
                    tile = tl.trans(tile)
                else:
                    tile = load_lines(weight, branch, inner, depth, stripe, width, BLOCK_WIDTH, DTYPE, FORMAT, BITS, BLOCKS, GRAIN)
                total = multiply_add(rows, tile, total, PRECISION)
                if IN_CHAINS:
                    total, earlier = set_aside(total, earlier, (step + 1) * BLOCK_DEPTH)
            if IN_CHAINS:
                total += earlier

            if bias_ptr is not None:
                is_biased = column < tl.where((branch < branches) & (part == 0), width, 0)
                total += widen(tl.load(bias_ptr + branch * width + column, is_biased, 0.0))[None, :]
            if partner_ptr is not None:
                partner = load_rows(partner_ptr, own // PARTNER_K, is_routed, column, width)
                # An infinity in the source makes NaN of the columns beyond the width.
                dots = tl.sum(tl.where((column < width)[None, :], total * widen(partner), 0.0), 1)
                tl.store(dots_ptr + own * jobs_a_slot + job % jobs_a_slot, dots, mask=is_entry)
            gated = apply_gates(total, gates_ptr, own, is_routed)
            store_rows(out_ptr, own * PARTS + part, is_entry, column, width, gated)
        if IS_PERSISTENT:
            branch, count, entry = upcoming


class Config(NamedTuple):
    """Attributes:
    resident: If not 0, the kernel is persistent, with so many programs on each multiprocessor.
    programs: The depth is cut into parts to reach so many programs that have work, as few rows need.
    """

    block_rows: int
    block_width: int
    block_depth: int
    num_warps: int
    num_stages: int
    resident: int = 0
    programs: int = 0


_start = Launcher(multiply_rows)


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    """A stand-in for a GPU gets so few that its programs take several jobs."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3


def multiply(
    config: Config,
    source: torch.Tensor,
    weight: Lines,
    bias: torch.Tensor | None,
    gates: torch.Tensor | None,
    partner: torch.Tensor | None,
    order: torch.Tensor,
    offsets: torch.Tensor,
    precision: str,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """For each entry, its gate times `weight[branch] @ row + bias[branch]`; and that, ungated, dotted with `partner`.

    `source` and `partner` have one row for each entry, or for each `k` of them, and start on 16 bytes. There is at
    least one entry.
    """
    weight, entries, dtype = weight.contiguous(), order.shape[0], source.dtype
    data, (branches, *sides) = weight.data, weight.shape
    width, depth = sides if weight.are_deep else reversed(sides)
    vector, weight_vector = alignment(dtype, width, depth), weight.vector()
    narrowest = vector if weight_vector * data.itemsize == VECTOR_BYTES else 1
    read_bytes = 0 if data.dtype == dtype else data.itemsize
    sizes = (2 * ceil_div(entries, branches), width, depth)
    tiles = fit(Tiles(*config[:5]), sizes, dtype, narrowest, precision, read_bytes)
    across, slots = ceil_div(width, tiles.across), entries // tiles.down + branches + 1
    parts = max(min(config.programs // max(min(slots, entries) * across, 1), depth // _LEAST_PART), 1)
    parts = 1 << parts.bit_length() - 1  # Each number of them is a compilation.
    jobs = slots * across * parts
    out = source.new_empty((entries, parts, width), dtype=dtype_of_parts(parts, dtype))
    wide = torch.promote_types(dtype, torch.float32)
    dots = None if partner is None else source.new_empty((entries, across * parts), dtype=wide)
    _start(
        min(jobs, config.resident * _multiprocessors(source.device)) if config.resident else jobs,
        *(source, data, weight.scales, bias, gates, partner, order, offsets, out, dots),
        *(entries, branches, width, depth, *data.stride()[:2], data.shape[2]),
        weight.scales[0].stride() if weight.scales else (),
        LINES_ARE_DEEP=weight.are_deep,
        ALIGNMENT=vector,
        WEIGHT_ALIGNMENT=weight_vector,
        **weight.constants(tiles.deep if weight.are_deep else tiles.across),
        SOURCE_K=entries // source.shape[0],
        PARTNER_K=1 if partner is None else entries // partner.shape[0],
        PRECISION=precision,
        IS_PERSISTENT=config.resident > 0,
        PARTS=parts,
        BLOCK_ROWS=tiles.down,
        BLOCK_WIDTH=tiles.across,
        BLOCK_DEPTH=tiles.deep,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
    )
    return add_parts(out, 1, dtype), None if dots is None else dots.sum(1)
