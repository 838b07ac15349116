"""The strategy of `matmul.multiply` for short runs on K-major codes, as in decoding a batch of tokens.

Each panel is decoded once, and multiplied with all rows of the run while it is in L1. A block's scale multiplies its
sum, so nothing is rounded before the products are added up.
"""

from typing import Any

from ...._cpu import simd
from ...._cpu.generic import Strategy, mapped
from ...._cpu.jit import inline, processor_has
from ...._cpu.simd import LANES
from .matmul import Job, Rows, Sizes, note_overflow, result_row, source_row
from .panels import PANEL_K, STEP, Lines, centred, fill_panel, gather_scales, new_panel, of_block, room_for_scales
from .readers import Weight, line_of
from .tiles import added, ceil_div, load, repeated

# So many rows are multiplied at once. Fewer than it takes to hide the latency of a multiply-add keep several sums each.
_HEIGHTS = (8, 4, 2, 1) if processor_has("avx512f") else (6, 4, 2, 1)
_SUMS = 8 if processor_has("avx512f") else 4
_TILES = tuple((tuple(range(rows)), tuple(range(min(max(_SUMS // rows, 1), 4)))) for rows in _HEIGHTS)


@mapped
@inline
def _add_product(total: Any, row: int, values: Any, column: Any) -> Any:
    return simd.multiply_add(values, column[row * PANEL_K], total)


@mapped
@inline
def _add_scaled(total: Any, row: int, factor: Any, totals: Any) -> None:
    simd.store(totals + row * LANES, simd.multiply_add(total, factor, simd.load(totals + row * LANES, LANES)), LANES)


@inline
def _multiply_panel(totals: Any, packed: Any, panel: Any, blocks: Any, weight: Weight, ahead: Any, tile: Any) -> None:
    """Adds the products of a tile of rows with a panel to `totals`, and prefetches as many bytes as the panel had."""
    rows, parts = tile
    scales, block, block_end, count = blocks
    zeros = repeated(rows, simd.cast(0, totals))
    k = 0
    while k < count:
        factor, centre = of_block(scales, block, weight)
        sums = (zeros, zeros, zeros, zeros)[: len(parts)]
        end = min(block_end, count)
        while k < end:
            for offset in range(0, STEP * LANES // weight.reader.packing, 64):
                simd.prefetch(ahead + (k * (LANES // weight.reader.packing) + offset))
            for step in range(STEP):
                values = centred(panel + (k + step) * LANES, centre, weight, totals)
                sums = (*sums[1:], _add_product(sums[0], rows, values, packed + (k + step)))
            k += STEP
        total = sums[0]
        for other in sums[1:]:
            total = added(total, other)
        _add_scaled(total, rows, factor, totals)
        block += 1
        block_end += weight.layout.length_block


@inline
def _scratch_for_panels(sizes: Sizes) -> int:
    return sizes.block_m * (ceil_div(sizes.K, PANEL_K) * PANEL_K + LANES) + 2 * room_for_scales(sizes.K)


@inline
def _pack_rows(packed: Any, rows: Rows, job: Job, sizes: Sizes) -> None:
    """Widens the rows, as `[panel, row, PANEL_K]` with zeros beyond K."""
    count = job.end - job.start
    for row in range(count):
        source = source_row(rows, job.start + row, sizes)
        for k in range(0, sizes.K, LANES):
            target = packed + ((k // PANEL_K * count + row) * PANEL_K + k % PANEL_K)
            simd.store(target, load(source + k, sizes.K - k), LANES)


@inline
def _write_columns(totals: Any, rows: Rows, position: int, job: Job, column: int, sizes: Sizes) -> None:
    """Adds the bias to a vector of a row's products, and writes those that are the job's."""
    note_overflow(totals, rows)
    if sizes.has_bias:
        totals += simd.load(rows.bias + (job.expert * sizes.N + column), job.last_column - column)
    simd.store(result_row(rows, position, sizes) + column, totals, job.last_column - column)


@inline
def _by_panels(scratch: Any, rows: Rows, weight: Weight, job: Job, sizes: Sizes) -> None:
    """Takes `LANES` columns at a time through all of K, and meanwhile prefetches the lines of the next."""
    expert, start, end, left, right = job
    count = end - start
    length_block = weight.layout.length_block
    scales = (scratch, scratch + room_for_scales(sizes.K))
    totals = scales[1] + room_for_scales(sizes.K)
    packed = totals + count * LANES
    panel = new_panel()
    blocks = ceil_div(sizes.K, length_block)
    _pack_rows(packed, rows, job, sizes)
    for column in range(left, right, LANES):
        lines = Lines(expert, column, min(right - column, LANES))
        gather_scales(scales, weight, lines, 0, blocks)
        for row in range(count):
            simd.store(totals + row * LANES, 0, LANES)
        block = 0
        for k_start in range(0, sizes.K, PANEL_K):
            k_count = min(sizes.K - k_start, PANEL_K)
            while (block + 1) * length_block <= k_start:
                block += 1
            fill_panel(panel, weight, lines, k_start, k_count)
            ahead = line_of(weight, expert, column + LANES) + k_start * (LANES // weight.reader.packing)
            in_panel = (scales, block, (block + 1) * length_block - k_start, k_count)
            row = 0
            for tile in _TILES:
                while row + len(tile[0]) <= count:
                    x = packed + (k_start * count + row * PANEL_K)
                    _multiply_panel(totals + row * LANES, x, panel, in_panel, weight, ahead, tile)
                    row += len(tile[0])
        for row in range(count):
            _write_columns(simd.load(totals + row * LANES, LANES), rows, start + row, job, column, sizes)


PANELS = Strategy.make(__name__, "Panels", scratch=_scratch_for_panels, run=_by_panels, cost_of_run=2)
