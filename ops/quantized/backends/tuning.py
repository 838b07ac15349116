"""What the best config of a kernel depends on. Strides are left out, so that a workload line can state all of it."""

import functools
import math
from collections.abc import Sequence

import torch

from autotune import size_bucket

from ..._core.tuning import Bucket
from ..formats import Format
from ..moves import Move


@functools.lru_cache(maxsize=512)
def _of_move(move: Move, bits: int) -> Bucket:
    run = 1
    for size, _, step, indexed in reversed(move.loops):
        if indexed or (step != 1 and size > 1):
            break
        run *= size
    return {
        "bytes": size_bucket(math.prod(move.result) * bits // 8),
        "run_bytes": min(size_bucket(run * bits // 8), 4096),
        "copies": min(size_bucket(math.prod(loop.size for loop in move.loops if not loop.step)), 16),
        "indexed": any(loop.indexed for loop in move.loops),
    }


def copy(data: torch.Tensor, move: Move, index: torch.Tensor | None) -> Bucket:
    return _of_move(move, 8 * data.element_size())


def copy_packed(data: torch.Tensor, move: Move, index: torch.Tensor | None, packing: int) -> Bucket:
    return {"packing": packing, **_of_move(move, 8 // packing)}


def cat_packed(first: torch.Tensor, parts: Sequence[torch.Tensor], lengths: Sequence[int], packing: int) -> Bucket:
    return {"packing": packing, "bytes": size_bucket(math.prod(first.shape[:-1]) * sum(lengths) // packing)}


def dequantize(
    data: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    format: Format,
    block_shape: tuple[int, ...],
    move: Move,
    index: torch.Tensor | None,
    dtype: torch.dtype,
) -> Bucket:
    return {"format": format.name, "dtype": dtype, **_of_move(move, 8 * dtype.itemsize)}
