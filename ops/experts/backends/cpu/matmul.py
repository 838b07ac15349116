"""The numba kernel that multiplies each run of rows with its branch's weight, and its way with long runs.

A BLAS needs the rows gathered and the weight decoded first, and its threads meet again after each branch. This kernel
gathers, widens and decodes while it packs a block for the cache, and gives each thread a share of all runs at once.
"""

from typing import Any, NamedTuple

from ...._cpu import simd
from ...._cpu.generic import Strategy
from ...._cpu.jit import inline, kernel
from ...._cpu.pointer import allocate, on_stack, release
from ...._cpu.threads import Team, parallel
from ...._cpu.vector import LANES
from ....quantized.backends.cpu.nest import divide
from .readers import line_of
from .tiles import DEEP, TALL, WIDE, ceil_div, load, multiply_tile, my_share, zeros, wish, WISHES

_STRIDE = DEEP + LANES  # Between packed rows, so that they use other sets of the cache.
_COST_OF_RUN = 16  # Reading a weight takes as long as multiplying so many rows with it.
_AHEAD = 4  # How many lines of a weight ahead its packing prefetches.


class Sizes(NamedTuple):
    branches: int
    width: int
    depth: int
    k: int  # Entries for each row of the source.
    has_bias: int
    by_entry: int  # Whether a product goes to its entry's row, or stays in branch order.
    is_deep: int
    shortest: int  # Runs of other lengths are left alone.
    longest: int
    block_rows: int
    block_width: int


@inline
def source_row(rows: Any, place: int, sizes: Sizes) -> Any:
    source, _, order, _ = rows
    return source + divide(order[place], sizes.k)[0] * sizes.depth


@inline
def result_row(rows: Any, place: int, sizes: Sizes) -> Any:
    _, _, order, out = rows
    return out + (order[place] if sizes.by_entry else place) * sizes.width


@inline
def _pack_weight(panels: Any, staged: Any, weight: Any, branch: int, block: Any, is_deep: int, like: Any) -> None:
    """Lays a block of a weight out as `[panel, deep, WIDE]`. Deep lines are turned, `LANES` at a time."""
    reader, (left, wide, done, deep) = weight[0], block
    if wide % WIDE:
        for inner in range(deep):
            simd.store(panels + (wide // WIDE * DEEP + inner) * WIDE, zeros(panels), WIDE)
    first, lines, start, count = (left, wide, done, deep) if is_deep else (done, deep, left, wide)
    for line in range(lines):
        upcoming = line_of(weight, branch, first + line + _AHEAD) + start // reader.packing
        for at in range(0, count // reader.packing, LANES):
            simd.prefetch(upcoming + at)
        target, gap = (staged + line % LANES * _STRIDE, WIDE) if is_deep else (panels + line * WIDE, DEEP * WIDE)
        reader.copy(target, gap, weight, branch, first + line, start, count, like)
        if is_deep and (line % LANES == LANES - 1 or line == lines - 1):
            corner = panels + (line // WIDE * DEEP * WIDE + (line & -LANES) % WIDE)
            for inner in range(0, deep, LANES):
                simd.transpose(corner + inner * WIDE, WIDE, staged + inner, _STRIDE)


@inline
def _pack_rows(packed: Any, rows: Any, top: int, end: int, done: int, deep: int, sizes: Sizes) -> None:
    """Gathers a tile's rows, and repeats the last of a run to fill it."""
    for row in range(TALL):
        source = source_row(rows, min(top + row, end - 1), sizes) + done
        for at in range(0, deep, LANES):
            simd.store(packed + (row * _STRIDE + at), simd.load(source + at, deep - at), LANES)


@inline
def _room_for_tiles(sizes: Sizes) -> int:
    return (LANES + TALL) * _STRIDE + (1 + DEEP + sizes.block_rows) * sizes.block_width


@inline
def _by_tiles(scratch: Any, rows: Any, weight: Any, branch: int, span: Any, sizes: Sizes) -> None:
    """A packed block of the weight stays in the second cache, and a tile's rows in the first while they cross it."""
    (source, bias, _, _), (start, end, first_column, last_column) = rows, span
    staged, packed, biases = scratch, scratch + LANES * _STRIDE, scratch + (LANES + TALL) * _STRIDE
    panels, all_totals = biases + sizes.block_width, biases + (1 + DEEP) * sizes.block_width
    wishes = on_stack(WISHES, start)
    for at in range(0, LANES * _STRIDE, LANES):
        simd.store(staged + at, 0, LANES)
    for left in range(first_column, last_column, sizes.block_width):
        wide = min(sizes.block_width, last_column - left)
        for at in range(0, ceil_div(wide, WIDE) * WIDE, LANES):
            is_bias = sizes.has_bias and at < wide
            vector = load(bias + (branch * sizes.width + left + at), wide - at) if is_bias else simd.cast(0, source)
            simd.store(biases + at, vector, LANES)
        for done in range(0, max(sizes.depth, 1), DEEP):
            deep, totals = min(DEEP, sizes.depth - done), all_totals
            _pack_weight(panels, staged, weight, branch, (left, wide, done, deep), sizes.is_deep, source)
            is_last = done + deep == sizes.depth
            after = (left + wide, 0) if is_last else (left, done + DEEP)
            line, along = after if sizes.is_deep else (after[1], after[0])
            stop, length = (line + sizes.block_width, DEEP) if sizes.is_deep else (line + DEEP, sizes.block_width)
            corner = line_of(weight, branch + (after[0] >= last_column), 0) + along // weight[0].packing
            if after[0] >= last_column:
                corner = corner + (-sizes.width * weight[4][1] if sizes.is_deep else -sizes.width // weight[0].packing)
            tiles = ceil_div(wide, WIDE) * ceil_div(end - start, TALL)
            lines_a_tile = ceil_div(stop - line, tiles)
            for top in range(start, end, TALL):
                _pack_rows(packed, rows, top, end, done, deep, sizes)
                ahead = 0
                for at in range(0, wide, WIDE):
                    count = 0
                    while ahead < TALL and ahead * wide < (at + WIDE) * TALL:
                        place = top + TALL + ahead
                        if place < end:
                            count = wish(wishes, count, source_row(rows, place, sizes) + done, deep)
                            if is_last:
                                count = wish(wishes, count, result_row(rows, place, sizes) + left, wide)
                        ahead += 1
                    tiles -= 1
                    while stop - line > tiles * lines_a_tile:
                        count, line = wish(wishes, count, corner + line * weight[4][1], length // weight[0].packing), line + 1
                    multiply_tile(totals, biases + at, done == 0, packed, (_STRIDE, 1), panels + at * DEEP, deep, wishes, count)
                    for row in range(min(TALL, end - top) if done + deep == sizes.depth else 0):
                        vector = simd.load_lanes(totals + row * WIDE, WIDE, WIDE)
                        simd.store(result_row(rows, top + row, sizes) + (left + at), vector, wide - at)
                    totals = totals + TALL * WIDE


TILES = Strategy.make(__name__, "Tiles", room=_room_for_tiles, run=_by_tiles)


@inline
def _is_taken(offsets: Any, branch: int, sizes: Sizes) -> bool:
    return sizes.shortest <= offsets[branch + 1] - offsets[branch] <= sizes.longest


@parallel
@inline
def _multiply(first: int, last: int, way: Any, rows: Any, weight: Any, offsets: Any, sizes: Sizes) -> None:
    """A job is one panel of columns for one piece of a run. Each piece has to read the weight again."""
    scratch, across, before = allocate(way.room(sizes), simd.lane(zeros(rows[0]), 0)), ceil_div(sizes.width, WIDE), 0
    for branch in range(sizes.branches):
        if not _is_taken(offsets, branch, sizes):
            continue
        for start in range(offsets[branch], offsets[branch + 1], sizes.block_rows):
            end = min(start + sizes.block_rows, offsets[branch + 1])
            cost = end - start + (_COST_OF_RUN if start == offsets[branch] else 0)
            left, right = my_share(first, last, before, cost, across)
            if left < right:
                way.run(scratch, rows, weight, branch, (start, end, left * WIDE, min(right * WIDE, sizes.width)), sizes)
            before += cost * across
    release(scratch)


@kernel
def multiply(team: Team, way: Any, rows: Any, weight: Any, offsets: Any, numbers: tuple[int, ...]) -> None:
    """`rows` is the source, the bias, the order and the result. `readers.py` explains `weight`."""
    sizes, cost = Sizes(*numbers), 0
    for branch in range(sizes.branches):
        if _is_taken(offsets, branch, sizes):
            cost += offsets[branch + 1] - offsets[branch] + _COST_OF_RUN
    _multiply(team, cost * ceil_div(sizes.width, WIDE), (way, rows, weight, offsets, sizes))
