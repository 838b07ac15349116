"""How the CPU kernels cut a call into tiles of equal work.

Batches are laid end to end, and the work is a merge path of items: each row, and after a segment's last row its close.
A tile is a fixed number of items, so empty, short and giant segments all balance. A cut that falls in a segment no
longer than a tile moves back to the segment's start, so only long segments are split. Very wide rows are also cut into
panels of features. Nothing here depends on the number of threads, so no result does.
"""

from typing import Any, NamedTuple

from ...._cpu.jit import inline, outline
from ...._cpu.pointer import allocate, retyped
from .bounds import TRUSTED, to_offsets
from .readers import with_sorted_weights

PANEL = 1024
PANEL_ALIGNMENT = 64  # Panels are about equal, and at most this much wider than `PANEL`.
_LEAST_TILES = 32  # Smaller inputs get smaller tiles, so that there are enough for all threads.
_LEAST_TILE_BYTES = 32 << 10
_LEAST_TILE_ITEMS = 32
_STRIP = 4096  # Elements, which fit L1.


class Grid(NamedTuple):
    offsets: Any
    offsets_stride: int
    batches: int
    rows: int
    segments: int
    features: int
    index_type: Any  # A number of the integer type that can count the rows.
    tile_items: int
    lookahead: int  # How many elements ahead of its loads a kernel prefetches.
    reader: Any
    links: Any
    table_rows: int
    rows_ahead: int  # The lookahead through an index.
    least_interleaved: int  # So many rows of one segment are read in several streams.


@inline
def rows_ahead(lookahead_bytes: int, row_bytes: int) -> int:
    """However narrow, a row that is found through an index costs a cache line. The hardware prefetcher does
    not help there, so ours goes twice as far."""
    return max(2 * lookahead_bytes // max(row_bytes, 128), 1)


@inline
def make_grid(call: Any) -> tuple[Any, Any, Grid, Any]:
    """The team, the packing, the grid and the scratch memory for its offsets. Bad bounds give a grid of no batches."""
    team, given, rows, segments, facts, reader, table_rows, links = call
    packing, batches, is_shared, features, element_bytes, index_type, least_end, covered = facts[:8]
    tile_bytes, lookahead_bytes, interleave_bytes = facts[8:]
    lists = 0 if least_end == TRUSTED else 1 if is_shared else batches
    scratch = allocate(lists * (segments + 1), rows)
    is_valid = to_offsets(team, given, scratch, lists, segments, least_end + covered * rows, rows)
    offsets = scratch if lists else retyped(given, scratch)
    stride = 0 if is_shared else segments + 1
    item_bytes = element_bytes * min(features, PANEL)
    lookahead = lookahead_bytes // element_bytes
    tile_items = min(tile_bytes // item_bytes, batches * (rows + segments) // _LEAST_TILES)
    tile_items = max(tile_items, max(_LEAST_TILE_BYTES // item_bytes, _LEAST_TILE_ITEMS))
    lookahead += -lookahead % features if features > PANEL else 0  # A panel goes on in the next row.
    links = with_sorted_weights(team, links, rows) if reader.sorts_weights else links
    sizes = (batches * is_valid, rows, segments, features, index_type, tile_items, lookahead)
    ahead = rows_ahead(lookahead_bytes, item_bytes)
    least_interleaved = max(interleave_bytes // item_bytes, 1)
    grid = Grid(offsets, stride, *sizes, reader, links, table_rows, ahead, least_interleaved)
    return team, packing, grid, scratch


class Tile(NamedTuple):
    """Rows `[head, body)` end a split segment, `[body, tail)` hold complete ones, and `[tail, end)` go on further.

    The complete segments are `[first, last)`. The head belongs to `first - 1`, and may be empty yet `closes` it. The
    tail belongs to `last`. Features are `[left, right)`.
    """

    head: int
    body: int
    tail: int
    end: int
    first: int
    last: int
    closes: bool
    left: int
    right: int


@inline
def batch_of(grid: Any, segment: int) -> tuple[Any, int, int]:
    """The offsets of a segment's batch, to be indexed by the segment; its first row; and the segment past its last."""
    if segment < grid.segments:
        return grid.offsets, 0, grid.segments
    batch = segment // grid.segments
    offsets = grid.offsets + batch * (grid.offsets_stride - grid.segments)
    return offsets, batch * grid.rows, (batch + 1) * grid.segments


@inline
def span(grid: Any, segment: int) -> tuple[int, int, int]:
    """A segment's first row, the row past its last, and its batch's first row."""
    offsets, base, _ = batch_of(grid, segment)
    start = min(max(offsets[segment], 0), grid.rows)
    return base + start, base + min(max(offsets[segment + 1], start), grid.rows), base


@inline
def tiles_in_panel(grid: Any) -> int:
    return -(-grid.batches * (grid.rows + grid.segments) // grid.tile_items)


@inline
def tile_count(grid: Any) -> int:
    return tiles_in_panel(grid) * -(-grid.features // PANEL)


@inline
def _panel_start(grid: Any, panel: int) -> int:
    start = panel * grid.features // -(-grid.features // PANEL)
    return start if start == grid.features else start - start % PANEL_ALIGNMENT


@inline
def _cut(grid: Any, item: int) -> tuple[int, int, int, int]:
    """The segment that is open at `item`, the row there, and that segment's first row and end."""
    rows = grid.batches * grid.rows
    segments = grid.batches * grid.segments
    low = 0
    high = segments
    while low < high:
        middle = (low + high) >> 1
        if span(grid, middle)[1] + middle < item:
            low = middle + 1
        else:
            high = middle
    row = min(max(item - low, 0), rows)
    if low == segments:
        return low, row, rows, rows
    start, end, _ = span(grid, low)
    return low, row if end - start > grid.tile_items else min(row, start), start, end


@outline
def tile_at(grid: Any, number: int, count: int) -> Tile:
    """`count` tiles of one panel, as one."""
    panel, position = divmod(number, tiles_in_panel(grid))
    first, head, first_start, first_end = _cut(grid, position * grid.tile_items)
    last, end, last_start, _ = _cut(grid, (position + count) * grid.tile_items)
    closes = first_start < head and first < last
    body = max(min(first_end, end), head) if closes else head
    tail = min(max(last_start, body), end)
    left = _panel_start(grid, panel)
    right = _panel_start(grid, panel + 1)
    return Tile(head, body, tail, end, first + closes, last, closes, left, right)


@inline
def first_strip(grid: Any, tile: Any) -> tuple[Tile, Tile, bool]:
    """Cuts a tile after a few complete segments. Gives both parts, or the tile itself and `True` if it is short."""
    head, body, tail, end, first, last, closes, left, right = tile
    cut = first
    row = body
    while cut < last and (row - body) * (right - left) < _STRIP:
        cut = min(cut + 1 + (cut - first) // 4, last)  # Short segments are too many to visit each.
        row = min(max(span(grid, cut - 1)[1], row), tail)
    if cut >= last:
        return tile, tile, True
    strip = Tile(head, body, row, row, first, cut, closes, left, right)
    return strip, Tile(row, row, tail, end, cut, last, False, left, right), False
