"""Computes each row from its own inputs and its segment's, with equal work for all programs whatever the lengths."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ..launch import ceil_div, launch
from .bounds import search, span
from .spread_formulas import FORMULAS
from .tiling import UNSPECIALISED, Sizes, tiling
from .tuples import lane_numbers, load_each, store_each


@triton.jit(do_not_specialize=UNSPECIALISED)
def _spread_tiles(
    result: tl.tensor,
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    batches: tl.tensor,
    rows: tl.tensor,
    segments: tl.tensor,
    packs: tl.tensor,
    rounds: tl.tensor,
    outside: float,
    per_row: tl.tuple,
    per_segment: tl.tuple,
    FORMULA: tl.constexpr,
    PACK: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    INDEX: tl.constexpr,
    BATCHED: tl.constexpr,
) -> None:
    """A program owns a tile of `rounds * LANES` rows and one block of features, and writes each element once.

    It searches all offsets only for the segments of its first and last row. Each row then searches between those two:
    no step at all inside a long segment, and a few that hit the cache among short ones. Rows of one segment read the
    same addresses of its inputs, so those come from memory about once.
    """
    features = tl.cast(packs, INDEX) * PACK
    rows, segments = tl.cast(rows, INDEX), tl.cast(segments, INDEX)
    all_segments = batches * segments
    bounds = (offsets, offsets_stride, rows, segments, all_segments)
    feature_blocks = (features + BLOCK_FEATURES - 1) // BLOCK_FEATURES
    column = tl.program_id(0) % feature_blocks * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)[None, :]
    top = (tl.program_id(0) // feature_blocks).to(INDEX) * rounds * LANES
    bottom = tl.minimum(top + rounds * LANES, batches * rows)

    extremes = search(
        bounds, tl.where(tl.arange(0, 2) == 0, top + 1, bottom), tl.zeros_like(rows), all_segments, 0, BATCHED
    )
    first, last = tl.min(extremes), tl.max(extremes)
    lane = lane_numbers(result, features, column, LANES)
    while top < bottom:
        row = top + lane
        in_tile = (row < bottom) & (column < features)
        row_inputs = load_each(per_row, row * features + column, in_tile)  # In flight during the search.
        segment = search(bounds, row + 1, first, last, 0, BATCHED)
        start, end, base = span(bounds, segment, BATCHED)
        in_segment = (row >= start) & (row < end)
        segment_inputs = load_each(per_segment, segment * features + column, in_tile & in_segment)
        value = FORMULA(row_inputs, segment_inputs, end - start, row - base)
        store_each((result,), row * features + column, (tl.where(in_segment, value, outside),), in_tile)
        top += LANES


def spread(
    sizes: Sizes,
    formula: str,
    per_row: Sequence[torch.Tensor],
    per_segment: Sequence[torch.Tensor],
    result: torch.Tensor,
    outside: float,
    *,
    vectors: int,
    rounds: int,
    num_warps: int,
) -> None:
    """Fills `result`, and gives `outside` to rows in no segment. A thread stores `vectors` vectors in each round."""
    shape = tiling(sizes, result.element_size(), vectors, num_warps)
    count = ceil_div(sizes.batches * sizes.rows, rounds * shape.lanes) * shape.feature_blocks
    operands = (rounds, outside, tuple(per_row), tuple(per_segment))
    launch(_spread_tiles, count, result, *shape.arguments, *operands, FORMULA=FORMULAS[formula], **shape.constants)
