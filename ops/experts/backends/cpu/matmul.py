"""The grouped GEMM, which multiplies each run of rows with its expert's weight, and its strategy for long runs.

A BLAS needs the rows gathered and the weight decoded first, and its threads meet again after each expert. This kernel
gathers, widens and decodes while it packs a block for the cache, and gives each thread a slice of all runs at once.
"""

from typing import Any, NamedTuple

from ...._cpu import simd
from ...._cpu.generic import Strategy
from ...._cpu.jit import inline, kernel
from ...._cpu.pointer import allocate, on_stack, per_line, release
from ...._cpu.simd import LANES
from ...._cpu.threads import Team, parallel
from ....quantized.backends.cpu.loop_nest import divide
from .panels import PANEL_K, STEP, Lines, centred, fill_panel, gather_scales, new_panel, of_block, room_for_scales
from .readers import Layout, Weight, line_of
from .tiles import (
    BLOCK_K,
    QUEUE_LENGTH,
    TILE_M,
    TILE_N,
    ceil_div,
    jobs_in_range,
    load,
    multiply_tile,
    queue_prefetch,
    write_row,
    zeros,
)
from .words import interleave, narrowed, numbers_in, per_word, words_of

_STRIDE = BLOCK_K + LANES  # Between packed rows, so that they use other sets of the cache.
COST_OF_RUN = 16  # Reading a weight takes as long as multiplying so many rows with it.
_PREFETCH_DISTANCE = 4  # In lines of a weight, while it is packed.


class Rows(NamedTuple):
    source: Any
    bias: Any
    order: Any
    out: Any
    is_finite: Any  # A flag, which `note_overflow` clears.


class Sizes(NamedTuple):
    experts: int
    N: int
    K: int
    top_k: int  # Entries for each row of the source.
    has_bias: int
    by_entry: int  # Whether a product goes to its entry's row, or stays in expert order.
    k_major: int
    shortest: int  # Runs of other lengths are left alone.
    longest: int
    block_m: int
    block_n: int


class Job(NamedTuple):
    """Positions of one expert's run, by columns of the result."""

    expert: int
    start: int
    end: int
    first_column: int
    last_column: int


class _Block(NamedTuple):
    """Of an expert's weight."""

    n_start: int
    n_count: int
    k_start: int
    k_count: int


@inline
def source_row(rows: Rows, position: int, sizes: Sizes) -> Any:
    return rows.source + divide(rows.order[position], sizes.top_k)[0] * sizes.K


@inline
def result_row(rows: Rows, position: int, sizes: Sizes) -> Any:
    return rows.out + (rows.order[position] if sizes.by_entry else position) * sizes.N


@inline
def note_overflow(totals: Any, rows: Rows) -> None:
    """For the strategies that scale sums. With a huge row those may overflow where the scaled products would not."""
    if simd.total(totals - totals) != 0:
        rows.is_finite[0] = 0


@inline
def _in_lines(block: _Block, k_major: int) -> tuple[int, int, int, int]:
    """A block's first line, its number of lines, and its start and length along them."""
    n_start, n_count, k_start, k_count = block
    return (n_start, n_count, k_start, k_count) if k_major else (k_start, k_count, n_start, n_count)


@inline
def _pack_codes(panels: Any, staged: Any, weight: Weight, expert: int, block: _Block, like: Any) -> None:
    """`_pack_weight` for a reader that makes panels, which are transposed already."""
    length_block = weight.layout.length_block
    first_block = block.k_start // length_block
    blocks = ceil_div(block.k_start + block.k_count, length_block) - first_block
    scales = (staged, staged + room_for_scales(2 * BLOCK_K))
    panel = new_panel()
    for line in range(0, block.n_count, LANES):
        lines = Lines(expert, block.n_start + line, min(block.n_count - line, LANES))
        gather_scales(scales, weight, lines, first_block, blocks)
        target = panels + (line // TILE_N * BLOCK_K * TILE_N + line % TILE_N)
        gathered = 0
        block_end = (first_block + 1) * length_block - block.k_start
        for k in range(0, block.k_count, STEP):
            if k % PANEL_K == 0:
                fill_panel(panel, weight, lines, block.k_start + k, min(block.k_count - k, PANEL_K))
            if k == block_end:
                gathered += 1
                block_end += length_block
            factor, centre = of_block(scales, gathered, weight)
            for step in range(0, STEP, per_word(like)):
                halves = panel + (k % PANEL_K + step) * LANES
                first = centred(halves, centre, weight, like) * factor
                second = centred(halves + LANES, centre, weight, like) * factor if per_word(like) == 2 else first
                simd.store(target, words_of(first, second, like), LANES)
                target = target + TILE_N


@inline
def _pack_weight(panels: Any, staged: Any, weight: Weight, expert: int, block: _Block, k_major: int, like: Any) -> None:
    """Lays a block of a weight out as `[panel, word, TILE_N]`. K-major lines are transposed, `LANES` at a time."""
    reader = weight.reader
    words = ceil_div(block.k_count, per_word(like))
    for word in range(words if block.n_count % TILE_N else 0):
        simd.store(panels + (block.n_count // TILE_N * BLOCK_K + word) * TILE_N, zeros(panels), TILE_N)
    if reader.makes_panels:
        _pack_codes(panels, staged, weight, expert, block, like)
        return
    first, lines, start, count = _in_lines(block, k_major)
    for line in range(lines):
        upcoming = line_of(weight, expert, first + line + _PREFETCH_DISTANCE) + start // reader.packing
        for offset in range(0, count // reader.packing, per_line(upcoming)):
            simd.prefetch(upcoming + offset)
        if k_major:
            target = numbers_in(staged + line % LANES * _STRIDE, like)
        else:
            target = numbers_in(panels, like) + line * TILE_N
        gap = TILE_N if k_major else per_word(like) * BLOCK_K * TILE_N
        is_last = line == lines - 1
        reader.copy(target, gap, weight, expert, first + line, start, count, like)
        if k_major:
            target[block.k_count] = 0  # It fills the last word of an odd K.
            corner = panels + (line // TILE_N * BLOCK_K * TILE_N + (line & -LANES) % TILE_N)
            for word in range(0, words if line % LANES == LANES - 1 or is_last else 0, LANES):
                simd.transpose(corner + word * TILE_N, TILE_N, staged + word, _STRIDE)
        elif per_word(like) == 2 and (line % 2 or is_last):
            for panel in range(ceil_div(block.n_count, TILE_N)):
                pair = target + (panel * gap - line % 2 * TILE_N)
                if line % 2 == 0:
                    simd.store(pair + TILE_N, zeros(like), TILE_N)
                interleave(pair, TILE_N)


@inline
def _pack_rows(packed: Any, rows: Rows, top: int, end: int, block: _Block, sizes: Sizes) -> None:
    """Gathers a tile's rows, and repeats the last of a run to fill it."""
    for row in range(TILE_M):
        source = source_row(rows, min(top + row, end - 1), sizes) + block.k_start
        target = numbers_in(packed + row * _STRIDE, source)
        for offset in range(0, block.k_count, LANES):
            simd.store(target + offset, narrowed(simd.load(source + offset, block.k_count - offset), target), LANES)
        target[block.k_count] = 0


@inline
def _next_block(weight: Weight, job: Job, block: _Block, block_k: int, sizes: Sizes) -> tuple[Any, int, int]:
    """Where the block after this one starts, its number of lines, and their length."""
    expert = job.expert
    n_start = block.n_start
    k_start = block.k_start + block.k_count
    if k_start >= sizes.K:
        n_start += block.n_count
        k_start = 0
    if n_start >= job.last_column:
        expert += 1
        n_start = 0
    following = _Block(n_start, min(sizes.block_n, sizes.N - n_start), k_start, min(block_k, sizes.K - k_start))
    first, lines, start, count = _in_lines(following, sizes.k_major)
    return line_of(weight, expert, first) + start // weight.reader.packing, lines, count // weight.reader.packing


@inline
def _scratch_for_tiles(sizes: Sizes) -> int:
    return (LANES + TILE_M) * _STRIDE + (1 + BLOCK_K + sizes.block_m) * sizes.block_n


@inline
def _by_tiles(scratch: Any, rows: Rows, weight: Weight, job: Job, sizes: Sizes) -> None:
    """A packed block of the weight stays in L2, and a tile's rows in L1 while they cross it.

    Between them, the tiles of one set of rows prefetch the next rows, and those of a block the next block.
    """
    expert, start, end, first_column, last_column = job
    source = rows.source
    staged = scratch
    packed = staged + LANES * _STRIDE
    biases = packed + TILE_M * _STRIDE
    panels = biases + sizes.block_n
    all_totals = panels + BLOCK_K * sizes.block_n
    queue = on_stack(QUEUE_LENGTH, start)
    block_k = BLOCK_K * per_word(source)
    for offset in range(0, LANES * _STRIDE, LANES):
        simd.store(staged + offset, 0, LANES)
    for n_start in range(first_column, last_column, sizes.block_n):
        n_count = min(sizes.block_n, last_column - n_start)
        n_tiles = ceil_div(n_count, TILE_N)
        for column in range(0, n_tiles * TILE_N, LANES):
            bias = simd.cast(0, source)
            if sizes.has_bias and column < n_count:
                bias = load(rows.bias + (expert * sizes.N + n_start + column), n_count - column)
            simd.store(biases + column, bias, LANES)
        for k_start in range(0, max(sizes.K, 1), block_k):
            k_count = min(block_k, sizes.K - k_start)
            block = _Block(n_start, n_count, k_start, k_count)
            is_last = k_start + k_count == sizes.K
            words = ceil_div(k_count, per_word(source))
            totals = all_totals
            _pack_weight(panels, staged, weight, expert, block, sizes.k_major, source)
            next_line, lines, length = _next_block(weight, job, block, block_k, sizes)
            lines_per_tile = ceil_div(lines, n_tiles * ceil_div(end - start, TILE_M))
            rows_per_tile = ceil_div(TILE_M, n_tiles)
            written = n_count if is_last else 0
            for top in range(start, end, TILE_M):
                _pack_rows(packed, rows, top, end, block, sizes)
                next_row = top + TILE_M
                for column in range(0, n_count, TILE_N):
                    queued = 0
                    stop = min(next_row + rows_per_tile, top + 2 * TILE_M, end)
                    while next_row < stop:
                        queued = queue_prefetch(queue, queued, source_row(rows, next_row, sizes) + k_start, k_count)
                        queued = queue_prefetch(queue, queued, result_row(rows, next_row, sizes) + n_start, written)
                        next_row += 1
                    for _ in range(min(lines_per_tile, lines)):
                        queued = queue_prefetch(queue, queued, next_line, length)
                        next_line = next_line + weight.layout.line_stride
                        lines -= 1
                    initial = (totals, TILE_N) if k_start else (biases + column, 0)
                    panel = panels + column * BLOCK_K
                    multiply_tile(totals, initial, (packed, _STRIDE, 1), panel, words, (queue, queued), source)
                    for row in range(min(TILE_M, end - top) if is_last else 0):
                        target = result_row(rows, top + row, sizes) + (n_start + column)
                        write_row(target, totals + row * TILE_N, n_count - column)
                    totals = totals + (TILE_M * TILE_N if block_k < sizes.K else 0)


TILES = Strategy.make(__name__, "Tiles", scratch=_scratch_for_tiles, run=_by_tiles, cost_of_run=COST_OF_RUN)


@inline
def _is_taken(offsets: Any, expert: int, sizes: Sizes) -> bool:
    return sizes.shortest <= offsets[expert + 1] - offsets[expert] <= sizes.longest


@parallel
@inline
def _multiply(first: int, last: int, strategy: Any, rows: Rows, weight: Weight, offsets: Any, sizes: Sizes) -> None:
    """A thread owns a range of the panels of columns of all runs, each of which costs in proportion to its rows.

    It reads only its columns of each weight, and alone writes them in the result. A run of more than `block_m` rows is
    cut into pieces, each of which reads the weight again.
    """
    scratch = allocate(strategy.scratch(sizes), simd.lane(zeros(rows.source), 0))
    panels = ceil_div(sizes.N, TILE_N)
    before = 0
    for expert in range(sizes.experts):
        if not _is_taken(offsets, expert, sizes):
            continue
        for start in range(offsets[expert], offsets[expert + 1], sizes.block_m):
            end = min(start + sizes.block_m, offsets[expert + 1])
            cost = end - start + (strategy.cost_of_run if start == offsets[expert] else 0)
            left, right = jobs_in_range(first, last, before, cost, panels)
            if left < right:
                job = Job(expert, start, end, left * TILE_N, min(right * TILE_N, sizes.N))
                strategy.run(scratch, rows, weight, job, sizes)
            before += cost * panels
    release(scratch)


@kernel
def multiply(
    team: Team, strategy: Any, rows: Any, reader: Any, tensors: Any, layout: Any, offsets: Any, numbers: Any
) -> bool:
    """The tuples have the tensors of `Rows` and of a weight, and the fields of its `Layout` and of `Sizes`.

    It returns the flag `is_finite`.
    """
    is_finite = on_stack(1, 1)
    is_finite[0] = 1
    sizes = Sizes(*numbers)
    source, bias, order, out = rows
    data, scale, zero_point = tensors
    weight = Weight(reader, data, scale, zero_point, Layout(*layout))
    cost = 0
    for expert in range(sizes.experts):
        if _is_taken(offsets, expert, sizes):
            cost += offsets[expert + 1] - offsets[expert] + strategy.cost_of_run
    job = (strategy, Rows(source, bias, order, out, is_finite), weight, offsets, sizes)
    _multiply(team, cost * ceil_div(sizes.N, TILE_N), job)
    return is_finite[0] != 0
