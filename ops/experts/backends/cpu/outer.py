"""The numba kernel of a weight's gradient: for each branch, the sum of the outer products of its entries' rows."""

from typing import Any

from ...._cpu import simd
from ...._cpu.jit import inline, kernel
from ...._cpu.pointer import allocate, on_stack, release
from ...._cpu.threads import Team, parallel
from ...._cpu.vector import LANES
from ....quantized.backends.cpu.nest import divide
from .rows import gated
from .tiles import TALL, WIDE, ceil_div, load, multiply_tile, my_share, zeros, wish, WISHES

STRIP = LANES // TALL * TALL  # The rows of the tiles that one vector of `left` serves.
_AHEAD = 4  # How many rows ahead a gather prefetches.
_COST_OF_BRANCH = 16  # Writing a weight's gradient takes as long as summing so many entries into it.


@inline
def _gathered(source: Any, order: Any, place: int, count: int, k: int, stride: int) -> tuple[Any, Any]:
    """The row of a place, and one to prefetch."""
    upcoming = order[min(place + _AHEAD, count - 1)]
    return source + divide(order[place], k)[0] * stride, source + divide(upcoming, k)[0] * stride


@inline
def _pack_strips(strips: Any, source: Any, gates: Any, order: Any, count: int, k: int, stride: int, width: int) -> None:
    """Lays `width` columns of `count` gathered rows out as `[strip, count, LANES]`."""
    for place in range(count):
        target, (row, upcoming) = strips + place * LANES, _gathered(source, order, place, count, k, stride)
        for at in range(0, width, STRIP):
            simd.prefetch(upcoming + at)
            simd.store(target, gated(load(row + at, width - at), gates, order[place]), LANES)
            target = target + (count | 1) * LANES


@inline
def _pack_panels(panels: Any, source: Any, order: Any, count: int, k: int, stride: int, width: int) -> None:
    """The same as `[panel, count, WIDE]`."""
    for place in range(count):
        row, upcoming = _gathered(source, order, place, count, k, stride)
        for at in range(0, ceil_div(width, WIDE) * WIDE, LANES):
            simd.prefetch(upcoming + at)
            vector = load(row + at, width - at) if at < width else simd.cast(0, source)
            simd.store(panels + ((at & -WIDE) * (count | 1) + place * WIDE + at % WIDE), vector, LANES)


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
        blocks = max(ceil_div(end - start, block_entries), 1)  # An empty run writes zeros.
        for top in range(first_strip * STRIP, last_strip * STRIP, block_height):
            tall = min(top + block_height, last_strip * STRIP, height) - top
            for side in range(0, width, block_width):
                wide, corner = min(block_width, width - side), out + ((branch * height + top) * width + side)
                for block in range(blocks):
                    place = start + (end - start) * block // blocks
                    count = start + (end - start) * (block + 1) // blocks - place
                    totals = rights + block_width * (block_entries + 1)
                    if side == 0 or blocks > 1:
                        _pack_strips(lefts, left + top, gates, order + place, count, left_k, height, tall)
                    _pack_panels(rights, right + side, order + place, count, right_k, width, wide)
                    for row in range(0, tall, TALL):
                        columns = lefts + (row // STRIP * (count | 1) * LANES + row % STRIP)
                        ahead = 0
                        for at in range(0, wide, WIDE):
                            wished = 0
                            while block == blocks - 1 and ahead < TALL and ahead * wide < (at + WIDE) * TALL:
                                wished, ahead = wish(wishes, wished, corner + (row + TALL + ahead) * width, wide), ahead + 1
                            multiply_tile(totals, zero, block == 0, columns, (1, LANES), rights + at * (count | 1), count, wishes, wished)
                            for step in range(min(TALL, tall - row) if block == blocks - 1 else 0):
                                vector = simd.load_lanes(totals + step * WIDE, WIDE, WIDE)
                                simd.store(corner + ((row + step) * width + at), vector, wide - at)
                            totals = totals + (TALL * WIDE if blocks > 1 else 0)
    release(zero)


@kernel
def outer(team: Team, left: Any, right: Any, gates: Any, order: Any, offsets: Any, out: Any, sizes: Any) -> None:
    work = (offsets[sizes[0]] - offsets[0] + sizes[0] * _COST_OF_BRANCH) * ceil_div(sizes[1], STRIP)
    _outer(team, work, (left, right, gates, order, offsets, out, sizes))
