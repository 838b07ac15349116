"""The launchers of the Triton kernel that quantizes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...._core.dtypes import as_integers
from ...._core.gpu import quantized as kernels
from ... import index_map as moves
from ...formats import Scheme, empty_parts, largest
from ..portable import quantize as portable


def _takes(x: Tensor, scheme: Scheme) -> bool:
    return scheme.format.bits <= 8 and torch.float64 not in (x.dtype, scheme.scale_dtype)


def rounds_rows(x: Tensor, scheme: Scheme) -> bool:
    """Whether the kernel takes this dtype and format, and finds the ranges of such blocks along a row."""
    run = scheme.run(x.size(-1))
    is_on_bytes = run == x.size(-1) or run % scheme.format.packing == 0
    return _takes(x, scheme) and is_on_bytes and run <= kernels.quantize.LONGEST_RUN


def _round(parts: Sequence[Tensor], x: Tensor, scheme: Scheme, run: int, keeps_rest: bool, **where: Any) -> None:
    format, parts = scheme.format, (as_integers(parts[0]), *parts[1:])
    kernels.quantize.quantize(
        *(x, parts, run),
        **where,
        LOWEST=format.lowest,
        HIGHEST=format.highest,
        CENTRE=format.centre if scheme.symmetric else None,
        LARGEST=largest(x.dtype, scheme.scale_dtype),
        MANTISSA=format.mantissa,
        PACKING=format.packing,
        KEEPS_REST=keeps_rest,
    )


def write(parts: Sequence[Tensor], x: Tensor, scheme: Scheme, dim: int, start: int | Tensor) -> None:
    x, length = x if x.stride(-1) == 1 else x.contiguous(), x.size(-1)
    _round(parts, x, scheme, scheme.run(length), length % scheme.format.packing > 0, dim=dim, start=start)


def quantize(x: Tensor, scheme: Scheme) -> tuple[Tensor, ...]:
    """One launch where the blocks are runs within rows. For other blocks, torch finds their ranges first."""
    if not (_takes(x, scheme) and x.ndim and x.numel()):
        return portable.quantize(x, scheme)
    x, results, length = x.contiguous(), empty_parts(x, scheme), x.size(-1)
    rows, *parts = (part.view(-1, part.size(-1)) for part in (x, *results))
    if rounds_rows(x, scheme) and results[1].shape[:-1] == x.shape[:-1]:
        _round(parts, rows, scheme, scheme.run(length), False)
    else:
        ranges = tuple(part.contiguous() for part in portable.ranges(portable.by_block(x, scheme.block_shape)))
        axes = moves.walk(moves.reshape(x.shape, x.shape), x.stride(), 1, scheme.block_shape)
        _round(parts, rows, scheme, min(length, 1024), False, ranges=ranges, axes=axes)
    return results
