"""What the launchers of both passes derive from a call's sizes."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import VECTOR_BYTES, ceil_div, power_of_two, warp_size

_SIZES = ("offsets_stride", "batches", "rows", "table_rows", "segments", "row_vectors")
UNSPECIALISED = (*_SIZES, "tiles", "rounds", "unwritten", "least_end")
"""Sizes that change from call to call, and for which Triton should not compile anew."""

_WIDEST_BLOCK_BYTES = 512
_FIXED_FEATURES = 16  # Each smaller number of features is compiled for itself.


class Message(NamedTuple):
    """The parts that an edge's message has, besides the weights of any `heads`."""

    has_addend: bool
    relu: bool
    has_vector: bool


class Sizes(NamedTuple):
    """Calls on contiguous `[batches, rows, features]` and `[batches, segments, features]`, with int64 offsets.

    Their launchers take the tuple `(offsets, offsets_stride, batches, rows, segments)` first. With
    `most_table_rows`, rows are found through an index, and with `heads` each has so many weights.
    """

    dtype: torch.dtype
    batches: int
    most_rows: int
    most_segments: int
    features: int
    most_table_rows: int | None = None
    heads: int = 0
    message: Message | None = None


class Tiling(NamedTuple):
    """A tile of `lanes` rows and `block_features` features, of which each thread holds one vector.

    Wide rows give few lanes and several blocks of features. Rows narrower than a vector give each thread a whole row.
    """

    lanes: int
    block_features: int
    feature_blocks: int
    row_vectors: int  # The vectors in a row.
    constants: dict[str, Any]


def tiling(sizes: Sizes, element_bytes: int, num_warps: int, widest_bytes: int = _WIDEST_BLOCK_BYTES) -> Tiling:
    _, batches, rows, segments, features, table_rows, *_ = sizes
    rows = max(rows, table_rows or 0)
    vector = math.gcd(features, VECTOR_BYTES // element_bytes)
    block_features = min(power_of_two(features), widest_bytes // element_bytes, warp_size() * vector)
    lanes = num_warps * warp_size() * vector // block_features
    fits = batches * (rows + 16 * segments) * features <= 2**30 + 2**29  # With room for scratch and a tile's overhang.
    constants = {
        "FEATURES": features if features < _FIXED_FEATURES else None,
        "VECTOR": vector,
        "BLOCK_FEATURES": block_features,
        "INDEX": tl.int32 if fits else tl.int64,
        "BATCHED": batches > 1,
        "num_warps": num_warps,
    }
    return Tiling(lanes, block_features, ceil_div(features, block_features), features // vector, constants)


@triton.jit
def own_block(
    row_vectors: tl.tensor,
    FEATURES: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    INDEX: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The number of features, and this program's tile and row of columns. `row_vectors` counts vectors.

    The compiler vectorises only by what it knows to divide a row. It is also told of no longer runs, so that tensors
    of all dtypes get one layout.
    """
    features = tl.cast(row_vectors, INDEX) * VECTOR if FEATURES is None else tl.full((), FEATURES, INDEX)
    blocks = (features + BLOCK_FEATURES - 1) // BLOCK_FEATURES
    column = tl.program_id(0) % blocks * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)
    return features, (tl.program_id(0) // blocks).to(INDEX), tl.max_contiguous(column, VECTOR)[None, :]
