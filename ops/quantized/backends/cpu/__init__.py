"""The CPU back end: numba kernels with their candidate configs."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...._core.dtypes import as_integers
from ...._core.tuning import tuned
from ...._cpu import memory, threads
from ... import moves
from ...formats import Format, stored_shape
from ...moves import Move
from .. import tuning
from . import bytes as cpu_bytes
from . import copy as cpu_copy
from . import dequantize as cpu_dequantize
from . import formats as cpu_formats
from . import nest as cpu_nest
from . import packed as cpu_packed

_NEVER = 1 << 62
_NO_INDEX = torch.empty(0, dtype=torch.int64, device="cpu")


def _index(index: Tensor | None) -> Tensor:
    return _NO_INDEX if index is None else index.long()


def _team(result: Tensor, effort: int) -> threads.Team:
    """`effort` is the cost of a byte, in quarters of a plain copy's. The higher, the sooner another thread joins."""
    return threads.team(result.nbytes * effort // 4)


def _copy(data: Tensor, move: Move, index: Tensor | None, *, memcpy_bytes: int, effort: int) -> Tensor:
    result = memory.empty(move.result, data.dtype)
    loops, planes = cpu_nest.nest(moves.walk(move, data.stride(), data.element_size()), False)
    places = (result.data_ptr(), result.nbytes, data.data_ptr(), cpu_nest.span(data))
    cpu_copy.copy.keyed(None, _team(result, effort), *places, _index(index), planes, loops, memcpy_bytes)
    return result


@functools.cache
def _spread(bits: int, copies: int) -> Tensor:
    """For each byte, the word that holds each of its codes `copies` times."""
    places = torch.arange(8 // bits * copies, device="cpu")
    codes = torch.arange(256, device="cpu")[:, None] >> (places // copies * bits) & ((1 << bits) - 1)
    return (codes << (places * bits)).sum(1)


def _copy_packed(data: Tensor, move: Move, index: Tensor | None, packing: int, *, effort: int) -> Tensor:
    result, bits = memory.empty(stored_shape(move.result, packing), torch.uint8), 8 // packing
    data, strides = moves.in_codes(data, packing)
    loops, planes = cpu_nest.nest(moves.walk(move, strides), False)
    spread = _spread(bits, min(loops.copies, cpu_packed.MOST_SPREAD))
    operands = (result, result.numel(), move.result[-1], bits, data, cpu_nest.span(data))
    cpu_packed.copy.keyed(None, _team(result, effort), *operands, _index(index), planes, loops, spread)
    return result


def cat(parts: Sequence[Tensor], dim: int, shape: tuple[int, ...]) -> Tensor:
    result = memory.empty(shape, parts[0].dtype)
    torch.cat([as_integers(part) for part in parts], dim, out=as_integers(result))
    return result


def _cat_packed(first: Tensor, parts: Sequence[Tensor], lengths: Sequence[int], packing: int, *, effort: int) -> Tensor:
    result = memory.empty(stored_shape((*first.shape[:-1], sum(lengths)), packing), torch.uint8)
    parts, lengths = moves.as_rows(parts, lengths)
    entries = [
        (part.data_ptr(), cpu_nest.span(part), part.stride(0), length * 8 // packing)
        for part, length in zip(parts, lengths, strict=True)
    ]
    table, rows = torch.tensor(entries, device="cpu"), math.prod(first.shape[:-1])
    cpu_packed.cat(_team(result, effort), result, rows, result.size(-1), table, len(parts))
    return result


def _dequantize(
    data: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    format: Format,
    block_shape: tuple[int, ...],
    move: Move,
    index: Tensor | None,
    dtype: torch.dtype,
    *,
    reuse_bytes: int,
    effort: int,
) -> Tensor:
    result = memory.empty(move.result, dtype)
    data, strides = moves.in_codes(data, format.packing)
    loops, planes = cpu_nest.nest(moves.walk(move, strides, 1, block_shape), True)
    # Converting these few numbers here leaves two dtypes of them to compile for, in place of forty pairs.
    scale = (scale.float() if scale.element_size() == 2 else scale).contiguous()
    centres = scale if zero_point is None else zero_point.to(scale.dtype).contiguous()
    decoder = cpu_formats.DECODERS[format.name]
    operands = (decoder, data.data_ptr(), cpu_nest.span(data), scale, centres, zero_point is not None)
    cpu_dequantize.dequantize.keyed(
        (dtype, scale.dtype, decoder),
        _team(result, effort),
        result,
        result.numel(),
        dtype.itemsize,
        operands,
        _index(index),
        planes,
        loops,
        reuse_bytes,
    )
    return result


_tuned = functools.partial(
    tuned, "numba", (cpu_bytes, cpu_copy, cpu_dequantize, cpu_formats, cpu_nest, cpu_packed, moves)
)

_COPIES = ("memcpy_bytes effort", (1024, 4), (_NEVER, 4), (1024, 1), (1024, 16), (_NEVER, 1))
_EFFORTS = ("effort", (16,), (4,), (64,))
_REUSES = ("reuse_bytes effort", (1 << 22, 4), (_NEVER, 4), (1 << 17, 4), (1 << 22, 16), (1 << 22, 1))
copy = _tuned("quantized_copy", _copy, tuning.copy, *_COPIES)
copy_packed = _tuned("quantized_copy_packed", _copy_packed, tuning.copy_packed, *_EFFORTS)
cat_packed = _tuned("quantized_cat_packed", _cat_packed, tuning.cat_packed, *_EFFORTS)
dequantize = _tuned("dequantize", _dequantize, tuning.dequantize, *_REUSES)
