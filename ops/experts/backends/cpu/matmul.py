"""The kernel that multiplies each run of rows with its branch's weight, and its way with long runs.

A BLAS needs the rows gathered and the weight decoded first, and its threads meet again after each branch. This kernel
gathers, widens and decodes while it packs a block for the cache, and gives each thread a share of all runs at once.
"""

from typing import Any, NamedTuple

from ...._cpu import simd
from ...._cpu.generic import Strategy
from ...._cpu.jit import inline, kernel
from ...._cpu.pointer import allocate, on_stack, per_line, release
from ...._cpu.simd import LANES
from ...._cpu.threads import Team, parallel
from ....quantized.backends.cpu.loop_nest import divide
from .readers import line_of
from .tiles import DEEP, TALL, WIDE, WISHES, ceil_div, load, multiply_tile, my_share, wish, write_row, zeros
from .words import interleave, narrowed, numbers_in, per_word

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
    """Lays a block of a weight out as `[panel, word, WIDE]`. Deep lines are turned, `LANES` at a time."""
    reader, (left, wide, done, deep), together = weight[0], block, per_word(like)
    words = ceil_div(deep, together)
    for word in range(words if wide % WIDE else 0):
        simd.store(panels + (wide // WIDE * DEEP + word) * WIDE, zeros(panels), WIDE)
    first, lines, start, count = (left, wide, done, deep) if is_deep else (done, deep, left, wide)
    for line in range(lines):
        upcoming = line_of(weight, branch, first + line + _AHEAD) + start // reader.packing
        for at in range(0, count // reader.packing, per_line(upcoming)):
            simd.prefetch(upcoming + at)
        target = (
            numbers_in(staged + line % LANES * _STRIDE, like) if is_deep else numbers_in(panels, like) + line * WIDE
        )
        gap, is_last = WIDE if is_deep else together * DEEP * WIDE, line == lines - 1
        reader.copy(target, gap, weight, branch, first + line, start, count, like)
        if is_deep:
            target[deep] = 0  # It fills the last word of an odd depth.
            corner = panels + (line // WIDE * DEEP * WIDE + (line & -LANES) % WIDE)
            for word in range(0, words if line % LANES == LANES - 1 or is_last else 0, LANES):
                simd.transpose(corner + word * WIDE, WIDE, staged + word, _STRIDE)
        elif together == 2 and (line % 2 or is_last):
            for panel in range(ceil_div(wide, WIDE)):
                pair = target + (panel * gap - line % 2 * WIDE)
                if line % 2 == 0:
                    simd.store(pair + WIDE, zeros(like), WIDE)
                interleave(pair, WIDE)


@inline
def _pack_rows(packed: Any, rows: Any, top: int, end: int, done: int, deep: int, sizes: Sizes) -> None:
    """Gathers a tile's rows, and repeats the last of a run to fill it."""
    for row in range(TALL):
        source = source_row(rows, min(top + row, end - 1), sizes) + done
        target = numbers_in(packed + row * _STRIDE, source)
        for at in range(0, deep, LANES):
            simd.store(target + at, narrowed(simd.load(source + at, deep - at), target), LANES)
        target[deep] = 0


@inline
def _next_block(weight: Any, branch: int, block: Any, span: Any, sizes: Sizes, most: int) -> tuple[Any, int, int]:
    """Where the block after this one starts, its number of lines, and their length. `most` is its greatest depth."""
    left, wide, done, deep = block
    left, done = (left, done + deep) if done + deep < sizes.depth else (left + wide, 0)
    if left >= span[3]:
        branch, left = branch + 1, 0
    wide, deep = min(sizes.block_width, sizes.width - left), min(most, sizes.depth - done)
    first, lines, start, count = (left, wide, done, deep) if sizes.is_deep else (done, deep, left, wide)
    return line_of(weight, branch, first) + start // weight[0].packing, lines, count // weight[0].packing


@inline
def _room_for_tiles(sizes: Sizes) -> int:
    return (LANES + TALL) * _STRIDE + (1 + DEEP + sizes.block_rows) * sizes.block_width


@inline
def _by_tiles(scratch: Any, rows: Any, weight: Any, branch: int, span: Any, sizes: Sizes) -> None:
    """A packed block of the weight stays in the second cache, and a tile's rows in the first while they cross it.

    Between them, the tiles of one set of rows prefetch the next rows, and those of a block the next block.
    """
    (source, bias, _, _), (start, end, first_column, last_column) = rows, span
    staged, packed, biases = scratch, scratch + LANES * _STRIDE, scratch + (LANES + TALL) * _STRIDE
    panels, all_totals = biases + sizes.block_width, biases + (1 + DEEP) * sizes.block_width
    wishes, most = on_stack(WISHES, start), DEEP * per_word(source)
    for at in range(0, LANES * _STRIDE, LANES):
        simd.store(staged + at, 0, LANES)
    for left in range(first_column, last_column, sizes.block_width):
        wide = min(sizes.block_width, last_column - left)
        across = ceil_div(wide, WIDE)
        for at in range(0, across * WIDE, LANES):
            is_bias = sizes.has_bias and at < wide
            vector = load(bias + (branch * sizes.width + left + at), wide - at) if is_bias else simd.cast(0, source)
            simd.store(biases + at, vector, LANES)
        for done in range(0, max(sizes.depth, 1), most):
            deep, totals = min(most, sizes.depth - done), all_totals
            block, is_last, words = (
                (left, wide, done, deep),
                done + deep == sizes.depth,
                ceil_div(deep, per_word(source)),
            )
            _pack_weight(panels, staged, weight, branch, block, sizes.is_deep, source)
            upcoming, lines, length = _next_block(weight, branch, block, span, sizes, most)
            lines_a_tile, rows_a_tile = ceil_div(lines, across * ceil_div(end - start, TALL)), ceil_div(TALL, across)
            for top in range(start, end, TALL):
                _pack_rows(packed, rows, top, end, done, deep, sizes)
                ahead = top + TALL
                for at in range(0, wide, WIDE):
                    count, stop = 0, min(ahead + rows_a_tile, top + 2 * TALL, end)
                    while ahead < stop:
                        count = wish(wishes, count, source_row(rows, ahead, sizes) + done, deep)
                        count = wish(wishes, count, result_row(rows, ahead, sizes) + left, wide if is_last else 0)
                        ahead += 1
                    for _ in range(min(lines_a_tile, lines)):
                        count = wish(wishes, count, upcoming, length)
                        upcoming, lines = upcoming + weight[4][1], lines - 1
                    earlier = (totals, WIDE) if done else (biases + at, 0)
                    multiply_tile(
                        totals, earlier, (packed, _STRIDE, 1), panels + at * DEEP, words, (wishes, count), source
                    )
                    for row in range(min(TALL, end - top) if is_last else 0):
                        write_row(result_row(rows, top + row, sizes) + (left + at), totals + row * WIDE, wide - at)
                    totals = totals + (TALL * WIDE if sizes.depth > most else 0)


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
