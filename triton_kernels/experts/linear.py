"""The grouped matrix multiply that gives the result of `switch_linear`, and the gradients of its input and gates."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import VECTOR_BYTES, Launcher, ceil_div, power_of_two
from ..numerics import steps, widen
from ..targets import Gpu, gpu_of
from .jobs import count_slots, count_tiles, find_job, in_range, load_entries
from .matmul import add_parts, dtype_of_parts, multiply_add, set_aside
from .rows import aligned, alignment, apply_gates, load_rows, store_rows
from .tiles import Operands, Tiles, fit, register_limit
from .weights import Layout, Lines, load_lines

_LEAST_PART = 256  # Of the depth. Below this, a partial sum costs as much to store and add as to make.
_WIDEST_PARTNER = 128  # Its tile needs registers beside the result's.
_SIZES = ["entries", "branches", "slots", "parts", "width", "depth", "branch_stride", "line_stride", "length"]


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
    branches: tl.tensor,
    slots: tl.tensor,
    parts: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    branch_stride: tl.tensor,
    line_stride: tl.tensor,
    length: tl.tensor,
    scale_strides: tl.tuple,
    LINES_ARE_DEEP: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    WEIGHT_ALIGNMENT: tl.constexpr,
    CODING: tl.constexpr,
    SOURCE_K: tl.constexpr,
    PARTNER_K: tl.constexpr,
    PRECISION: tl.constexpr,
    IS_PERSISTENT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """A job is a block of columns for a tile of places, all of one branch, over one of `parts` parts of the depth.

    It reads its rows of `source` through `order` and writes each product to its entry's own row, so nothing is ever
    stored in branch order. Codes are decoded in registers, once for the whole tile of places. The entries of no branch
    form a last run, whose jobs skip the product and write zeros.
    A program owns one job. A persistent one owns every so many, and loads the next one's entries before it multiplies.
    Its two loops are not flattened into one pipeline, as that spills with large tiles.
    """
    DTYPE: tl.constexpr = source_ptr.dtype.element_ty
    IN_CHAINS: tl.constexpr = tl.float32 == DTYPE and PRECISION == "ieee"
    width, depth, length = aligned(width, ALIGNMENT), aligned(depth, ALIGNMENT), aligned(length, WEIGHT_ALIGNMENT)
    branch_stride = aligned(branch_stride, WEIGHT_ALIGNMENT)
    line_stride = aligned(line_stride, WEIGHT_ALIGNMENT).to(tl.int64)
    across, all_steps = tl.cdiv(width, BLOCK_WIDTH), tl.cdiv(depth, BLOCK_DEPTH)
    route = (order_ptr, offsets_ptr, entries, branches)
    if IS_PERSISTENT:  # Without the empty slots, the programs' numbers of jobs differ by at most one.
        slots = tl.minimum(count_tiles(route, BLOCK_ROWS), slots).to(tl.int32)
    grid, job, jump = (slots, across * parts), tl.program_id(0), tl.num_programs(0)
    piece, branch, start, count = find_job(job, grid, route, BLOCK_ROWS)
    entry = load_entries(route, start, count, BLOCK_ROWS)
    for turn in steps(0, tl.cdiv(slots * across * parts - job, jump) if IS_PERSISTENT else 1):
        if IS_PERSISTENT:
            upcoming = find_job(job + (turn + 1) * jump, grid, route, BLOCK_ROWS)
            upcoming_entry = load_entries(route, upcoming[2], upcoming[3], BLOCK_ROWS)
        if count > 0:
            stripe, part, row = piece % across, piece // across, tl.arange(0, BLOCK_ROWS)
            is_entry, is_routed = row < count, row < tl.where(branch < branches, count, 0)
            weight = (weight_ptr + branch * branch_stride, scales, line_stride, length, scale_strides)
            share = tl.where(branch < branches, tl.cdiv(all_steps, parts), 0)
            source_row = (in_range(entry, entries) // SOURCE_K).to(tl.int64)
            total = widen(tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], DTYPE))
            earlier = total
            for step in steps(part * share, tl.minimum(part * share + share, all_steps)):
                inner = step * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
                rows = load_rows(source_ptr, source_row, is_entry, inner, depth)
                if LINES_ARE_DEEP:
                    corner = (branch, stripe, step)
                    tile = tl.trans(load_lines(weight, corner, (width, depth), BLOCK_WIDTH, BLOCK_DEPTH, DTYPE, CODING))
                else:
                    corner = (branch, step, stripe)
                    tile = load_lines(weight, corner, (depth, width), BLOCK_DEPTH, BLOCK_WIDTH, DTYPE, CODING)
                total = multiply_add(rows, tile, total, PRECISION)
                if IN_CHAINS:
                    total, earlier = set_aside(total, earlier, (step + 1) * BLOCK_DEPTH)
            if IN_CHAINS:
                total += earlier

            # Loaded again, as the result is laid out otherwise, and the loop has no registers to keep them in.
            own = in_range(load_entries(route, start, count, BLOCK_ROWS), entries).to(tl.int64)
            column = stripe * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
            if bias_ptr is not None:
                is_biased = column < tl.where((branch < branches) & (part == 0), width, 0)
                total += widen(tl.load(bias_ptr + branch * width + column, is_biased, 0.0))[None, :]
            if partner_ptr is not None:
                partner = load_rows(partner_ptr, own // PARTNER_K, is_routed, column, width)
                # An infinity in the source makes NaN of the columns beyond the width.
                dots = tl.sum(tl.where((column < width)[None, :], total * widen(partner), 0.0), 1)
                tl.store(dots_ptr + own * (across * parts) + piece, dots, mask=is_entry)
            gated = apply_gates(total, gates_ptr, own, is_routed)
            store_rows(out_ptr, own * parts + part, is_entry, column, width, gated)
        if IS_PERSISTENT:
            piece, branch, start, count = upcoming
            entry = upcoming_entry


class Config(NamedTuple):
    """The tiles that are wanted, and how the jobs are shared.

    Attributes:
        resident: If not 0, the kernel is persistent, with so many programs on each multiprocessor. That is for
            16-bit floats: the tiles of wider ones are small, and leave no registers for the next job.
        programs: The depth is cut into parts to reach so many jobs, which a few rows would not give.
    """

    block_rows: int
    block_width: int
    block_depth: int
    num_warps: int
    num_stages: int
    resident: int = 0
    programs: int = 0


_start = Launcher(multiply_rows)


@functools.lru_cache(maxsize=1024)
def _constants(
    config: Config, gpu: Gpu, dtype: torch.dtype, precision: str, weight: Layout, run: int, has_partner: bool
) -> dict[str, Any]:
    """With the launch options, for runs of up to about `run` entries."""
    width, depth = weight.shape[1:] if weight.are_deep else weight.shape[:0:-1]
    vector = alignment(dtype, width, depth)
    is_wide = vector * dtype.itemsize == VECTOR_BYTES and weight.has_wide_accesses()
    operands = Operands(dtype.itemsize, precision, is_wide, 0 if weight.dtype == dtype else weight.loaded_bytes())
    tiles = fit(Tiles(*config[:5]), (run, min(width, _WIDEST_PARTNER) if has_partner else width, depth), operands, gpu)
    is_persistent = config.resident > 0 and dtype.itemsize == 2
    return {
        "LINES_ARE_DEEP": weight.are_deep,
        "ALIGNMENT": vector,
        "WEIGHT_ALIGNMENT": weight.vector,
        "CODING": weight.coding(*((tiles.across, tiles.deep) if weight.are_deep else (tiles.deep, tiles.across))),
        "PRECISION": precision,
        "IS_PERSISTENT": is_persistent,
        "BLOCK_ROWS": tiles.down,
        "BLOCK_WIDTH": tiles.across,
        "BLOCK_DEPTH": tiles.deep,
        "num_warps": tiles.num_warps,
        "num_stages": tiles.num_stages,
        **register_limit(tiles, operands, gpu, is_lean=not (has_partner or is_persistent)),
    }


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
    (data, layout), entries, dtype, gpu = weight.laid_out(), order.shape[0], source.dtype, gpu_of(source.device)
    branches, *sides = layout.shape
    width, depth = sides if weight.are_deep else reversed(sides)
    run = power_of_two(2 * ceil_div(entries, branches))
    constants = _constants(config, gpu, dtype, precision, layout, run, partner is not None)
    across, slots = ceil_div(width, constants["BLOCK_WIDTH"]), count_slots(entries, branches, constants["BLOCK_ROWS"])
    parts = max(min(config.programs // max(slots * across, 1), depth // _LEAST_PART), 1)
    jobs = slots * across * parts
    out = source.new_empty((entries, parts, width), dtype=dtype_of_parts(parts, dtype))
    wide = torch.promote_types(dtype, torch.float32)
    dots = None if partner is None else source.new_empty((entries, across * parts), dtype=wide)
    _start(
        min(jobs, config.resident * gpu.multiprocessors) if constants["IS_PERSISTENT"] else jobs,
        *(source, data, weight.scales, bias, gates, partner, order, offsets, out, dots),
        *(entries, branches, slots, parts, width, depth, *data.stride()[:2], data.shape[2]),
        weight.scales[0].stride() if weight.scales else (),
        SOURCE_K=entries // source.shape[0],
        PARTNER_K=1 if partner is None else entries // partner.shape[0],
        **constants,
    )
    return add_parts(out, 1, dtype), None if dots is None else dots.sum(1)
