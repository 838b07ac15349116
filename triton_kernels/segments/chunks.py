"""Loads a chunk, which is `CHUNK` rows from a multiple of `CHUNK` on, for each lane of a reduction."""

import triton
import triton.language as tl

from ..numerics import widen
from .bounds import entry_of
from .tuples import advance_each, load_each


@triton.jit
def lane_numbers(pointer: tl.tensor, features: tl.tensor, column: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """`arange(LANES)[:, None]`, held by the threads that load those rows of a tile of `pointer`.

    Left to itself, the compiler distributes such a column over the threads in its own way, and moves everything derived
    from it through shared memory at each use, with two barriers. It does keep the layout of a load, so this adds zeros
    that come from one. The load is masked off and touches no memory.
    """
    lane = tl.arange(0, LANES)[:, None]
    never = column < tl.minimum(tl.program_id(0), 0) * 16  # The compiler cannot tell, yet sees full vectors.
    zeros = tl.load(pointer + lane * features + column, mask=never, other=0) != 0
    return lane + tl.max(zeros.to(tl.int32), 1, keep_dims=True)


@triton.jit
def load_rows(
    pointers: tl.tuple, chunk: tl.tensor, live: tl.tensor, features: tl.tensor, column: tl.tensor, CHUNK: tl.constexpr
) -> tl.tuple:
    """For each row of the chunk, a tuple with its tile of each input. Only the rows with a bit in `live` are read."""
    rows = ()  # type: tuple
    pointers = advance_each(pointers, chunk * CHUNK * features + column)
    for step in tl.static_range(CHUNK):
        mask = (live & 1 << step != 0) & (column < features)
        rows += (load_each(pointers, step * features, mask),)
    return rows


@triton.jit
def load_entries(
    index: tl.tensor, first: tl.tensor, live: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr
) -> tl.tuple:
    """A chunk's entries of an index. They are all asked for before any row is, so that a round waits only twice."""
    entries = ()  # type: tuple
    index += first
    for step in tl.static_range(CHUNK):
        entries += (entry_of(index, step, live & 1 << step != 0, count),)
    return entries


@triton.jit
def load_rows_at(
    pointers: tl.tuple, numbers: tl.tuple, live: tl.tensor, features: tl.tensor, column: tl.tensor, in_row: tl.tensor
) -> tl.tuple:
    """As `load_rows`, for the rows that `numbers` names."""
    rows = ()  # type: tuple
    for step in tl.static_range(len(numbers)):
        rows += (load_each(pointers, numbers[step] * features + column, (live & 1 << step != 0) & in_row),)
    return rows


@triton.jit
def load_remainder(pointers: tl.tuple, elements: tl.tensor, SIZE: tl.constexpr, VECTOR: tl.constexpr) -> tl.tuple:
    """The elements after the last full chunk of `SIZE`, where a vector could reach past the end of its tensor."""
    vectors = ()  # type: tuple
    for first in tl.static_range(0, SIZE, VECTOR):
        offset = elements // SIZE * SIZE + first + tl.arange(0, VECTOR)[None, :]
        for i in tl.static_range(len(pointers)):
            vectors += (tl.load(pointers[i] + offset, mask=offset < elements, other=0),)
    return vectors


@triton.jit
def load_packed_rows(
    pointers: tl.tuple,
    chunk: tl.tensor,
    is_full: tl.tensor,
    remainder: tl.tuple,
    FEATURES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """As `load_rows`, where a vector holds several rows. A chunk that is not full is the `remainder`."""
    VECTOR: tl.constexpr = remainder[0].shape[1]
    rows = ()  # type: tuple
    for number in tl.static_range(CHUNK * FEATURES // VECTOR):
        offset = chunk * (CHUNK * FEATURES) + number * VECTOR + tl.arange(0, VECTOR)[None, :]
        tiles = ()  # type: tuple
        for i in tl.static_range(len(pointers)):
            tiles += (widen(tl.load(pointers[i] + offset, mask=is_full, other=remainder[number * len(pointers) + i])),)
        rows += _split_rows(tiles, FEATURES)
    return rows


@triton.jit
def _split_rows(tiles: tl.tuple, FEATURES: tl.constexpr) -> tl.tuple:
    """Halves the tiles until each is one row wide. That only renames a thread's registers."""
    LANES: tl.constexpr = tiles[0].shape[0]
    COLUMNS: tl.constexpr = tiles[0].shape[1]
    if COLUMNS == FEATURES:
        rows = (tiles,)
    else:
        lefts = ()  # type: tuple
        rights = ()  # type: tuple
        for i in tl.static_range(len(tiles)):
            left, right = tl.split(tl.permute(tl.reshape(tiles[i], (LANES, 2, COLUMNS // 2)), (0, 2, 1)))
            lefts += (left,)
            rights += (right,)
        rows = _split_rows(lefts, FEATURES) + _split_rows(rights, FEATURES)
    return rows
