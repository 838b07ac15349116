"""The kernel of a weight's gradient: for each branch, the sum of the outer products of its entries' rows."""

from typing import Any

from ...._cpu import simd
from ...._cpu.jit import inline, kernel
from ...._cpu.pointer import allocate, on_stack, release
from ...._cpu.simd import LANES
from ...._cpu.threads import Team, parallel
from ....quantized.backends.cpu.loop_nest import divide
from .rows import gated
from .tiles import TALL, WIDE, WISHES, ceil_div, load, multiply_tile, my_share, wish, write_row, zeros
from .words import per_word, words_of

STRIP = LANES // TALL * TALL  # The rows of the tiles that one vector of `left` serves.
_AHEAD = 4  # How many rows ahead a gather prefetches.
_COST_OF_BRANCH = 16  # Writing a weight's gradient takes as long as summing so many entries into it.


@inline
def _gathered(source: Any, order: Any, place: int, count: int, k: int, stride: int) -> tuple[Any, Any]:
    """The row of a place, and one to prefetch."""
    upcoming = order[min(place + _AHEAD, count - 1)]
    return source + divide(order[place], k)[0] * stride, source + divide(upcoming, k)[0] * stride


@inline
def _pack(target: Any, side: Any, gates: Any, order: Any, count: int, width: int, span: int, used: int) -> None:
    """Lays `width` columns of `count` gathered rows out as `[piece, word, span]`, with `used` columns in each piece.

    `side` is the first column, the entries for each row, and the rows' stride.
    """
    (source, k, stride), together, zero = side, per_word(side[0]), simd.cast(0, side[0])
    words = ceil_div(count, together)
    for word in range(words):
        place, is_pair = word * together, together == 2 and 2 * word + 1 < count
        (row, upcoming), piece = _gathered(source, order, place, count, k, stride), target + word * span
        other, after = _gathered(source, order, place + is_pair, count, k, stride)
        for left in range(0, width, used):
            for lane in range(0, span, LANES):
                at, first, second = left + lane, zero, zero
                if at < width:
                    simd.prefetch(upcoming + at)
                    first = gated(load(row + at, width - at), gates, order[place])
                    if is_pair:
                        simd.prefetch(after + at)
                        second = gated(load(other + at, width - at), gates, order[place + 1])
                simd.store(piece + lane, words_of(first, second, source), LANES)
            piece = piece + (words | 1) * span  # Odd, so that pieces use other sets of the cache.


@parallel
@inline
def _outer(
    first: int, last: int, left: Any, right: Any, gates: Any, order: Any, offsets: Any, out: Any, sizes: Any
) -> None:
    """A job is a strip of one branch's result. A run is summed in blocks, so that a long sum does not stall."""
    branches, height, width, left_k, right_k, block_entries, block_height, block_width = sizes
    down, left_size = ceil_div(height, STRIP), block_height // STRIP * LANES * (block_entries + 1)
    zero = allocate(WIDE + left_size + block_width * (block_entries + 1 + block_height), simd.lane(zeros(left), 0))
    lefts, rights = zero + WIDE, zero + (WIDE + left_size)
    wishes = on_stack(WISHES, first)
    simd.store(zero, zeros(left), WIDE)
    for branch in range(branches):
        start, end = offsets[branch], offsets[branch + 1]
        before = (start - offsets[0] + branch * _COST_OF_BRANCH) * down
        first_strip, last_strip = my_share(first, last, before, end - start + _COST_OF_BRANCH, down)
        blocks = max(ceil_div(end - start, block_entries * per_word(left)), 1)  # An empty run writes zeros.
        for top in range(first_strip * STRIP, last_strip * STRIP, block_height):
            tall = min(top + block_height, last_strip * STRIP, height) - top
            for side in range(0, width, block_width):
                wide, corner = min(block_width, width - side), out + ((branch * height + top) * width + side)
                for block in range(blocks):
                    place = start + (end - start) * block // blocks
                    count = start + (end - start) * (block + 1) // blocks - place
                    totals, words = rights + block_width * (block_entries + 1), ceil_div(count, per_word(left))
                    if side == 0 or blocks > 1:
                        _pack(lefts, (left + top, left_k, height), gates, order + place, count, tall, LANES, STRIP)
                    _pack(rights, (right + side, right_k, width), None, order + place, count, wide, WIDE, WIDE)
                    rows_a_tile = ceil_div(TALL, ceil_div(wide, WIDE)) if block == blocks - 1 else 0
                    for row in range(0, tall, TALL):
                        columns, ahead = (
                            (lefts + (row // STRIP * (words | 1) * LANES + row % STRIP), 1, LANES),
                            row + TALL,
                        )
                        for at in range(0, wide, WIDE):
                            wished, stop = 0, min(ahead + rows_a_tile, row + 2 * TALL)
                            while ahead < stop:
                                wished, ahead = wish(wishes, wished, corner + ahead * width, wide), ahead + 1
                            earlier, panel = (totals, WIDE) if block else (zero, 0), rights + at * (words | 1)
                            multiply_tile(totals, earlier, columns, panel, words, (wishes, wished), left)
                            for step in range(min(TALL, tall - row) if block == blocks - 1 else 0):
                                write_row(corner + ((row + step) * width + at), totals + step * WIDE, wide - at)
                            totals = totals + (TALL * WIDE if blocks > 1 else 0)
    release(zero)


@kernel
def outer(team: Team, left: Any, right: Any, gates: Any, order: Any, offsets: Any, out: Any, sizes: Any) -> None:
    work = (offsets[sizes[0]] - offsets[0] + sizes[0] * _COST_OF_BRANCH) * ceil_div(sizes[1], STRIP)
    _outer(team, work, (left, right, gates, order, offsets, out, sizes))
