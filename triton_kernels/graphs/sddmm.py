"""The SDDMM: for each edge, terms of its source's, its target's and its own features, or each head's sum of them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import VECTOR_BYTES, Launcher, all_registers, ceil_div, power_of_two, warp_size
from ..numerics import compensated_add, narrow, widen
from ..segments.bounds import bisect, bracket, entry_of
from ..segments.broadcast import ends_before
from ..segments.formulas import chosen
from ..segments.messages import score_terms, where_active

_WIDEST_BLOCK = 512
_LONGEST_CHAIN = tl.constexpr(8)  # More additions in one lane than this are compensated.


@triton.jit
def _load(pointer: tl.tensor, offset: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(pointer + offset, mask=mask, other=0))


@triton.jit(do_not_specialize=["edges", "num_sources", "num_targets"])
def _dot_tiles(
    offsets: tl.tensor,
    sources: tl.tensor,
    order: tl.tensor,
    source_data: tl.tensor,
    target_data: tl.tensor,
    outputs: tl.tensor,
    weights: tl.tensor,
    addends: tl.tensor,
    vectors: tl.tensor,
    negative_slope: tl.float64,
    result: tl.tensor,
    edges: tl.tensor,
    num_sources: tl.tensor,
    num_targets: tl.tensor,
    FORMULA: tl.constexpr,
    SUMS: tl.constexpr,
    RELU: tl.constexpr,
    WIDE_WEIGHTS: tl.constexpr,
    HEADS: tl.constexpr,
    FEATURES: tl.constexpr,
    VECTOR: tl.constexpr,
    EDGES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program owns `EDGES` edges, which are sorted by target, and one block of heads. It walks the features.

    It writes their terms, or each head's sum of them, in the edges' own order. Neighbouring edges have the same target,
    so only the sources' rows and the edges' own come from memory once for each edge. Operands that the formula lacks
    are `None`.
    """
    BLOCKS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    DTYPE: tl.constexpr = result.dtype.element_ty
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
    head_weight = _load(weights, offset[:, :, None], is_live) if weights is not None and not WIDE_WEIGHTS else None

    sums = widen(tl.zeros((EDGES, BLOCK_HEADS, BLOCK_FEATURES), DTYPE))
    slope = tl.full(sums.shape, negative_slope, sums.dtype)
    IS_LONG: tl.constexpr = FEATURES > _LONGEST_CHAIN * BLOCK_FEATURES
    excess = tl.zeros_like(sums)
    for start in range(0, FEATURES, BLOCK_FEATURES):
        feature = tl.max_contiguous(start + tl.arange(0, BLOCK_FEATURES), VECTOR)[None, None, :]
        in_row = feature < FEATURES
        mask = is_live & in_row
        of_target = target[:, :, None] * FEATURES + feature
        of_edge = offset[:, :, None] * FEATURES + feature
        values = _load(source_data, source[:, :, None] * FEATURES + feature, mask)
        others = _load(target_data, of_target, mask)
        weight = _load(weights, of_edge, mask) if weights is not None and WIDE_WEIGHTS else head_weight
        addend = _load(addends, of_edge, mask) if addends is not None else None
        if FORMULA == "add":
            terms = values + others
        elif FORMULA == "score" or FORMULA == "score_grad":
            vector = _load(vectors, head[:, :, None] * FEATURES + feature, (head < HEADS)[:, :, None] & in_row)
            by_sum, by_vector = score_terms(values, others, weight, addend, vector, slope)
            terms = tl.where(mask, by_vector * vector if FORMULA == "score" else by_sum, 0)
        else:
            terms = others if FORMULA == "addend_grad" else values * others
            if outputs is None:
                terms = where_active(values, weight, addend, RELU, terms)
            else:
                terms = chosen(values, weight, addend, RELU, DTYPE, _load(outputs, of_target, mask), terms)
        if not SUMS:
            tl.store(result + of_edge, narrow(terms, DTYPE), mask=exists[:, :, None] & in_row)
        elif IS_LONG:
            sums, excess = compensated_add(sums, excess, terms)
        else:
            sums += terms
    if SUMS:
        tl.store(result + offset, narrow(tl.sum(sums, 2), DTYPE), mask=exists)


class Terms(NamedTuple):
    """What an SDDMM computes."""

    formula: str
    sums: bool  # Whether over each head. If not, the result has a term for each feature.
    relu: bool
    has_wide_weights: bool  # Whether any weights are one for each feature.


class Config(NamedTuple):
    vectors: int  # Of a source's features, that a thread has in flight.
    num_warps: int


def prepare(
    config: Config, terms: Terms, dtype: torch.dtype, most_rows: int, heads: int, features: int, streams: int
) -> Callable[..., Tensor]:
    """The launcher for `[nodes, heads, features]`, where neither the nodes nor the edges exceed `most_rows`.

    An edge reads `streams` rows besides its target's, and a thread's vectors in flight are divided among them.
    """
    block_features = min(power_of_two(features), _WIDEST_BLOCK)
    block_heads = min(power_of_two(heads), _WIDEST_BLOCK // block_features)
    vector = math.gcd(features, VECTOR_BYTES // max(dtype.itemsize, 4))
    vectors = max(config.vectors // power_of_two(streams), 1)
    edges = max(vectors * vector * warp_size() * config.num_warps // (block_heads * block_features), 1)
    fits = (most_rows + edges) * heads * features < 2**30
    formula = {"FORMULA": terms.formula, "SUMS": terms.sums, "RELU": terms.relu, "WIDE_WEIGHTS": terms.has_wide_weights}
    row = {"HEADS": heads, "FEATURES": features, "VECTOR": math.gcd(features, VECTOR_BYTES // dtype.itemsize)}
    blocks = {"EDGES": edges, "BLOCK_HEADS": block_heads, "BLOCK_FEATURES": block_features}
    options = {"INDEX": tl.int32 if fits else tl.int64, "num_warps": config.num_warps, **all_registers()}
    start = Launcher(_dot_tiles, **formula, **row, **blocks, **options)
    head_blocks = ceil_div(heads, block_heads)

    def dots(offsets: Tensor, sources: Tensor, order: Tensor, operands: Any, shape: tuple[int, ...]) -> Tensor:
        """`operands` are the kernel's arguments from `source_data` to `negative_slope`."""
        result = operands[0].new_empty(shape)
        sizes = (shape[0], operands[0].shape[0], operands[1].shape[0])
        start(-(-shape[0] // edges) * head_blocks, offsets, sources, order, *operands, result, *sizes)
        return result

    return dots
