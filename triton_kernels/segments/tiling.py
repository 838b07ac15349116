"""What the launchers of both passes derive from a call's sizes."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ..launch import all_registers, ceil_div, power_of_two, warp_size

UNSPECIALISED = ("offsets_stride", "batches", "rows", "segments", "tiles", "rounds")
"""Sizes that change from call to call, and for which Triton should not compile anew."""

_LINE_BYTES = 128
_WIDEST_BLOCK_BYTES = 512
_VECTOR_BYTES = 16


class Sizes(NamedTuple):
    """Contiguous `[batches, rows, features]` and `[batches, segments, features]`, with int64 offsets."""

    offsets: torch.Tensor
    offsets_stride: int
    batches: int
    rows: int
    segments: int
    features: int


class Tiling(NamedTuple):
    """A block of `lanes` rows and `block_features` features, in which each thread holds a few 128-bit vectors.

    Wide rows give few lanes and several blocks of features. Rows narrower than a vector give each thread whole rows.
    """

    lanes: int
    block_features: int
    feature_blocks: int
    is_narrow: bool
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


def tiling(sizes: Sizes, element_bytes: int, vectors: int, num_warps: int) -> Tiling:
    offsets, offsets_stride, batches, rows, segments, features = sizes
    block_features = min(power_of_two(features), _WIDEST_BLOCK_BYTES // element_bytes)
    # The compiler can only vectorise by what it knows to divide the row's length, so that is a constant.
    pack = features if features < 16 else math.gcd(features, 16)
    thread_features = min(pack & -pack, _VECTOR_BYTES // element_bytes)
    block_features = min(block_features, warp_size() * thread_features)
    lanes = vectors * num_warps * warp_size() * thread_features // block_features
    fits = batches * (rows + 8 * segments) * features < 2**29  # With room for the scratch and a last tile's overhang.
    constants = {
        "PACK": pack,
        "LANES": lanes,
        "BLOCK_FEATURES": block_features,
        "INDEX": tl.int32 if fits else tl.int64,
        "BATCHED": batches > 1,
        "num_warps": num_warps,
        **all_registers(),
    }
    arguments = (offsets, offsets_stride, batches, rows, segments, features // pack)
    is_narrow = features * element_bytes < _LINE_BYTES
    return Tiling(lanes, block_features, ceil_div(features, block_features), is_narrow, arguments, constants)
