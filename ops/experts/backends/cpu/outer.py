"""The grouped GEMM of a weight's gradient: for each expert, the sum of the outer products of its entries' rows."""

from typing import Any, NamedTuple

from ...._cpu import simd
from ...._cpu.jit import inline, kernel
from ...._cpu.pointer import allocate, on_stack, release
from ...._cpu.simd import LANES
from ...._cpu.threads import Team, parallel
from ....quantized.backends.cpu.loop_nest import divide
from .rows import gated
from .tiles import (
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
from .words import per_word, words_of

STRIP = LANES // TILE_M * TILE_M  # The rows of the tiles that one vector of `left` serves.
_PREFETCH_DISTANCE = 4  # In rows, while they are gathered.
_COST_OF_EXPERT = 16  # Writing a weight's gradient takes as long as summing so many entries into it.


class _Sizes(NamedTuple):
    """An expert's result is `[M, N]`, and its entries are the GEMM's K."""

    experts: int
    M: int
    N: int
    left_top_k: int
    right_top_k: int
    block_m: int
    block_n: int
    block_k: int  # In words.


@inline
def _gathered(source: Any, order: Any, position: int, count: int, top_k: int, stride: int) -> tuple[Any, Any]:
    """The row of a position, and one to prefetch."""
    upcoming = order[min(position + _PREFETCH_DISTANCE, count - 1)]
    return source + divide(order[position], top_k)[0] * stride, source + divide(upcoming, top_k)[0] * stride


@inline
def _pack(target: Any, operand: Any, gates: Any, order: Any, count: int, columns: int, span: int, used: int) -> None:
    """Lays `columns` columns of `count` gathered rows out as `[panel, word, span]`, with `used` in each panel.

    `operand` is the first column, the entries for each row, and the rows' stride.
    """
    source, top_k, stride = operand
    zero = simd.cast(0, source)
    words = ceil_div(count, per_word(source))
    for word in range(words):
        position = word * per_word(source)
        is_pair = per_word(source) == 2 and 2 * word + 1 < count
        row, upcoming = _gathered(source, order, position, count, top_k, stride)
        paired_row, paired_upcoming = _gathered(source, order, position + is_pair, count, top_k, stride)
        panel = target + word * span
        for left in range(0, columns, used):
            for lane in range(0, span, LANES):
                column = left + lane
                first = zero
                second = zero
                if column < columns:
                    simd.prefetch(upcoming + column)
                    first = gated(load(row + column, columns - column), gates, order[position])
                    if is_pair:
                        simd.prefetch(paired_upcoming + column)
                        second = gated(load(paired_row + column, columns - column), gates, order[position + 1])
                simd.store(panel + lane, words_of(first, second, source), LANES)
            panel = panel + (words | 1) * span  # Odd, so that panels use other sets of the cache.


@parallel
@inline
def _outer(
    first: int, last: int, left: Any, right: Any, gates: Any, order: Any, offsets: Any, out: Any, sizes: _Sizes
) -> None:
    """A thread owns a range of the strips of rows of all results, each of which costs in proportion to its run.

    It packs the gathered rows of both operands, and writes each strip once. A run is summed in blocks of K, and this
    hierarchical summation keeps long sums accurate.
    """
    experts, M, N, left_top_k, right_top_k, block_m, block_n, block_k = sizes
    strips = ceil_div(M, STRIP)
    left_size = block_m // STRIP * LANES * (block_k + 1)
    zero = allocate(TILE_N + left_size + block_n * (block_k + 1 + block_m), simd.lane(zeros(left), 0))
    lefts = zero + TILE_N
    rights = lefts + left_size
    queue = on_stack(QUEUE_LENGTH, first)
    simd.store(zero, zeros(left), TILE_N)
    for expert in range(experts):
        start = offsets[expert]
        length = offsets[expert + 1] - start
        before = (start - offsets[0] + expert * _COST_OF_EXPERT) * strips
        first_strip, last_strip = jobs_in_range(first, last, before, length + _COST_OF_EXPERT, strips)
        blocks = max(ceil_div(length, block_k * per_word(left)), 1)  # An empty run writes zeros.
        for m_start in range(first_strip * STRIP, last_strip * STRIP, block_m):
            m_count = min(m_start + block_m, last_strip * STRIP, M) - m_start
            for n_start in range(0, N, block_n):
                n_count = min(block_n, N - n_start)
                corner = out + ((expert * M + m_start) * N + n_start)
                for block in range(blocks):
                    entries = order + (start + length * block // blocks)
                    count = length * (block + 1) // blocks - length * block // blocks
                    words = ceil_div(count, per_word(left))
                    is_last = block == blocks - 1
                    totals = rights + block_n * (block_k + 1)
                    if n_start == 0 or blocks > 1:
                        _pack(lefts, (left + m_start, left_top_k, M), gates, entries, count, m_count, LANES, STRIP)
                    _pack(rights, (right + n_start, right_top_k, N), None, entries, count, n_count, TILE_N, TILE_N)
                    rows_per_tile = ceil_div(TILE_M, ceil_div(n_count, TILE_N)) if is_last else 0
                    for top in range(0, m_count, TILE_M):
                        transposed = (lefts + (top // STRIP * (words | 1) * LANES + top % STRIP), 1, LANES)
                        next_row = top + TILE_M
                        for column in range(0, n_count, TILE_N):
                            queued = 0
                            stop = min(next_row + rows_per_tile, top + 2 * TILE_M)
                            while next_row < stop:
                                queued = queue_prefetch(queue, queued, corner + next_row * N, n_count)
                                next_row += 1
                            initial = (totals, TILE_N) if block else (zero, 0)
                            panel = rights + column * (words | 1)
                            multiply_tile(totals, initial, transposed, panel, words, (queue, queued), left)
                            for row in range(min(TILE_M, m_count - top) if is_last else 0):
                                write_row(corner + ((top + row) * N + column), totals + row * TILE_N, n_count - column)
                            totals = totals + (TILE_M * TILE_N if blocks > 1 else 0)
    release(zero)


@kernel
def outer(team: Team, left: Any, right: Any, gates: Any, order: Any, offsets: Any, out: Any, numbers: Any) -> None:
    sizes = _Sizes(*numbers)
    work = (offsets[sizes.experts] - offsets[0] + sizes.experts * _COST_OF_EXPERT) * ceil_div(sizes.M, STRIP)
    _outer(team, work, (left, right, gates, order, offsets, out, sizes))
