"""The SDDMM: for each edge and head, a sum of terms of its source's and its target's features."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import VECTOR_BYTES, Launcher, all_registers, ceil_div, power_of_two, warp_size
from ..numerics import compensated_add, narrow, widen
from ..segments.bounds import bisect, bracket, entry_of
from ..segments.broadcast import ends_before
from ..segments.formulas import attains, rounded_product

_WIDEST_BLOCK = 512
_LONGEST_CHAIN = tl.constexpr(8)  # More additions in one lane than this are compensated.


@triton.jit(do_not_specialize=["edges", "num_sources", "num_targets"])
def _dot_tiles(
    offsets: tl.tensor,
    sources: tl.tensor,
    order: tl.tensor,
    data: tl.tuple,
    result: tl.tensor,
    edges: tl.tensor,
    num_sources: tl.tensor,
    num_targets: tl.tensor,
    FORMULA: tl.constexpr,
    HEADS: tl.constexpr,
    FEATURES: tl.constexpr,
    EDGES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program owns `EDGES` edges, which are sorted by target, and one block of heads. It walks the features.

    It writes their results in the edges' own order. Neighbouring edges have the same target, so only the sources' rows
    come from memory once for each edge. The terms are products for `dot`, and sums for `add`. For `chosen`, `data` ends
    with the output of a maximum or minimum and its weights, and only the products of the features that won it count.
    """
    BLOCKS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    edges = tl.cast(edges, INDEX)
    num_sources = tl.cast(num_sources, INDEX)
    num_targets = tl.cast(num_targets, INDEX)
    top = (tl.program_id(0) // BLOCKS).to(INDEX) * EDGES
    edge = top + tl.arange(0, EDGES)
    head = tl.program_id(0) % BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[None, :]
    source = entry_of(sources, edge, edge < edges, num_sources)[:, None] * HEADS + head
    offset = entry_of(order, edge, edge < edges, edges)[:, None] * HEADS + head
    first, last = bracket(ends_before, (offsets, top), (offsets, top + EDGES - 1), num_targets)
    target = bisect(ends_before, (offsets, edge), first + tl.zeros_like(edge), tl.maximum(last - first, 0))[:, None]
    exists = (edge < edges)[:, None] & (head < HEADS)
    is_live = (exists & (target < num_targets))[:, :, None]
    target = target * HEADS + head
    if FORMULA == "chosen":
        weight = widen(tl.load(data[3] + offset, mask=exists, other=0))[:, :, None]

    sums = widen(tl.zeros((EDGES, BLOCK_HEADS, BLOCK_FEATURES), result.dtype.element_ty))
    IS_LONG: tl.constexpr = FEATURES > _LONGEST_CHAIN * BLOCK_FEATURES
    excess = tl.zeros_like(sums)
    for start in range(0, FEATURES, BLOCK_FEATURES):
        feature = start + tl.arange(0, BLOCK_FEATURES)[None, None, :]
        mask = is_live & (feature < FEATURES)
        of_target = target[:, :, None] * FEATURES + feature
        values = widen(tl.load(data[0] + source[:, :, None] * FEATURES + feature, mask=mask, other=0))
        others = widen(tl.load(data[1] + of_target, mask=mask, other=0))
        terms = values + others if FORMULA == "add" else values * others
        if FORMULA == "chosen":
            output = widen(tl.load(data[2] + of_target, mask=mask, other=0))
            terms = tl.where(attains(rounded_product(values, weight, result.dtype.element_ty), output), terms, 0)
        if IS_LONG:
            sums, excess = compensated_add(sums, excess, terms)
        else:
            sums += terms
    tl.store(result + offset, narrow(tl.sum(sums, 2), result.dtype.element_ty), mask=exists)


class Config(NamedTuple):
    vectors: int  # Of a source's features, that a thread has in flight.
    num_warps: int


def prepare(
    config: Config, formula: str, dtype: torch.dtype, most_rows: int, heads: int, features: int
) -> Callable[..., Tensor]:
    """The launcher for `[nodes, heads, features]`, where neither the nodes nor the edges exceed `most_rows`."""
    block_features = min(power_of_two(features), _WIDEST_BLOCK)
    block_heads = min(power_of_two(heads), _WIDEST_BLOCK // block_features)
    vector = math.gcd(features, VECTOR_BYTES // max(dtype.itemsize, 4))
    edges = max(config.vectors * vector * warp_size() * config.num_warps // (block_heads * block_features), 1)
    fits = (most_rows + edges) * heads * features < 2**30
    blocks = {"EDGES": edges, "BLOCK_HEADS": block_heads, "BLOCK_FEATURES": block_features}
    options = {"INDEX": tl.int32 if fits else tl.int64, "num_warps": config.num_warps, **all_registers()}
    start = Launcher(_dot_tiles, FORMULA=formula, HEADS=heads, FEATURES=features, **blocks, **options)
    head_blocks = ceil_div(heads, block_heads)

    def dots(
        offsets: Tensor, sources: Tensor, order: Tensor, data: tuple[Tensor, ...], shape: tuple[int, ...]
    ) -> Tensor:
        result = data[0].new_empty(shape)
        sizes = (shape[0], data[0].shape[0], data[1].shape[0])
        start(-(-shape[0] // edges) * head_blocks, offsets, sources, order, data, result, *sizes)
        return result

    return dots
