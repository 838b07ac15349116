"""The workload line of a call. An op sees one plain tensor, so a copy is told as one of codes of the same width."""

from collections.abc import Sequence
from typing import Any

import torch

import autotune

from .moves import Move

_PACKED = {2: "uint4", 4: "uint2"}


def _arguments(op: str, move: Move, how: Sequence[Any]) -> dict[str, Any]:
    if op.endswith("_repeat"):
        return {"repeats": tuple(how[0])}
    dim = how[0] % len(move.source)
    if op.endswith("_interleave"):
        return {"dim": dim, "repeats": how[1]}
    if op.endswith("_index_select"):
        return {"dim": dim, "indices": move.result[dim]}
    return {"dim": dim, "size": how[1], "step": how[2]}


def copy(op: str, data: torch.Tensor, packing: int, move: Move, how: Sequence[Any]) -> None:
    shape, arguments = move.source, _arguments(op, move, how)
    if data.element_size() > 1:  # The bytes of an element make one more dimension, along which nothing moves.
        shape = (*shape, data.element_size())
        if op.endswith("_repeat"):
            arguments["repeats"] += (1,)
    autotune.record(op, format=_PACKED.get(packing, "int8"), shape=shape, **arguments)


def cat(packing: int, shape: Sequence[int], lengths: Sequence[int]) -> None:
    first, dim = (*shape[:-1], lengths[0]), len(shape) - 1
    autotune.record("quantized_cat", format=_PACKED[packing], shape=first, dim=dim, sizes=tuple(lengths[1:]))


def dequantize(
    op: str,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    format: str,
    block_shape: Sequence[int],
    dtype: torch.dtype,
    move: Move,
    how: Sequence[Any],
) -> None:
    autotune.record(
        op,
        format=format,
        shape=move.source,
        block_shape=tuple(block_shape),
        scale_dtype=scale.dtype,
        zero_point_dtype=None if zero_point is None else zero_point.dtype,
        dtype=dtype,
        **_arguments(op, move, how),
    )
