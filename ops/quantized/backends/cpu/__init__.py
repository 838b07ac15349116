"""The CPU back end: kernels with their candidate configs."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autotune import config_first

from ...._core.backends import tuned_by
from ...._cpu import memory, threads
from ... import index_map as moves
from ...formats import Format, stored_shape
from ...index_map import Move
from ...parts import Scales
from .. import portable
from . import copy, dequantize, packed, quantize  # noqa: F401
from .formats import DECODERS
from .loop_nest import NOTHING, nest, span

_NEVER = 1 << 62

cat = functools.partial(portable.cat, empty=memory.empty)


class Config(NamedTuple):
    byte_cost: int = 4  # In quarters of a plain copy's. The higher, the sooner another thread joins.
    stream_bytes: int = memory.STREAM_BYTES  # Results from this size on are written past the caches.
    reuse_bytes: int = 1 << 22  # Values are copied, and not decoded again, while they are no further back than this.


def _copy(config: Config, data: Tensor, move: Move, index: Tensor | None) -> Tensor:
    result, index = memory.empty(move.result, data.dtype), NOTHING if index is None else index.long()
    total, readable = result.nbytes, data.nbytes if data.is_contiguous() else span(data)
    streams = total >= config.stream_bytes and memory.is_paged_in(result)
    operands = (result.data_ptr(), data.data_ptr(), readable, index, streams)
    planes, loops = nest(moves.walk(move, data.stride(), data.itemsize), False)
    copy.copy[None](threads.team(total * config.byte_cost // 4), total, operands, planes, loops)
    return result


def copy_runs(data: Tensor, runs: int, copies: int, shape: tuple[int, ...]) -> Tensor:
    """Copies each of the `runs` equal parts of small, contiguous `data` in place. So plain a move needs no walk."""
    result, total = memory.empty(shape, data.dtype), data.nbytes
    loops = (0, (runs, total // runs, False, 1, 0), copies, (total // runs, 1, False, 1, 0))
    operands = (result.data_ptr(), data.data_ptr(), total, NOTHING, False)
    copy.copy[None](threads.ALONE, total * copies, operands, NOTHING, loops)
    return result


@functools.cache
def _spread(bits: int, copies: int) -> Tensor:
    """For each byte, the word that holds each of its codes `copies` times."""
    places = torch.arange(8 // bits * copies, device="cpu")
    codes = torch.arange(256, device="cpu")[:, None] >> (places // copies * bits) & ((1 << bits) - 1)
    return (codes << (places * bits)).sum(1)


def _copy_packed(config: Config, data: Tensor, move: Move, index: Tensor | None, packing: int) -> Tensor:
    result, bits = memory.empty(stored_shape(move.result, packing), torch.uint8), 8 // packing
    (data, strides), index = moves.in_codes(data, packing), NOTHING if index is None else index.long()
    planes, loops = nest(moves.walk(move, strides), False)
    spread = _spread(bits, min(loops[2], packed.MOST_SPREAD))
    operands, total = (result, move.result[-1], bits, data, span(data), index, spread), result.nbytes
    packed.copy[None](threads.team(total * config.byte_cost // 4), total, operands, planes, loops)
    return result


def _cat_packed(config: Config, first: Tensor, parts: Sequence[Tensor], lengths: Sequence[int], packing: int) -> Tensor:
    result = memory.empty(stored_shape((*first.shape[:-1], sum(lengths)), packing), torch.uint8)
    parts, lengths = moves.as_rows(parts, lengths)
    entries = [
        (part.data_ptr(), span(part), part.stride(0), length * 8 // packing)
        for part, length in zip(parts, lengths, strict=True)
    ]
    table, rows = torch.tensor(entries, device="cpu"), math.prod(first.shape[:-1])
    packed.cat(threads.team(result.nbytes * config.byte_cost // 4), result, rows, result.size(-1), table, len(parts))
    return result


def _dequantize(
    config: Config, data: Tensor, scales: Scales, format: Format, move: Move, index: Tensor | None, dtype: torch.dtype
) -> Tensor:
    result, (scale, zero_point, block_shape) = memory.empty(move.result, dtype), scales
    (data, strides), index = moves.in_codes(data, format.packing), NOTHING if index is None else index.long()
    # Converting these few numbers here leaves two dtypes of them to compile for, in place of forty pairs.
    scale = (scale.float() if scale.itemsize == 2 else scale).contiguous()
    centres = scale if zero_point is None else zero_point.to(scale.dtype).contiguous()
    codes = (DECODERS[format.name], data.data_ptr(), span(data))
    reuse = (config.reuse_bytes, result.nbytes >= config.stream_bytes and memory.is_paged_in(result))
    operands = (result, dtype.itemsize, *codes, scale, centres, zero_point is not None, index, *reuse)
    loops, cost = nest(moves.walk(move, strides, 1, block_shape), True), result.nbytes * config.byte_cost // 4
    dequantize.dequantize[dtype, scale.dtype, format.name](threads.team(cost), result.numel(), operands, *loops)
    return result


_COSTS = (Config(), Config(byte_cost=1), Config(byte_cost=16))
_COPIES = (*_COSTS, Config(stream_bytes=0), Config(stream_bytes=_NEVER))
_PACKINGS = (Config(byte_cost=16), Config(), Config(byte_cost=64))

_tuned = tuned_by("llvmlite", copy)
bind_copy = _tuned("quantized_copy", config_first(_copy), _COPIES).bind
bind_copy_packed = _tuned("quantized_copy_packed", config_first(_copy_packed), _PACKINGS).bind
bind_cat_packed = _tuned("quantized_cat_packed", config_first(_cat_packed), _PACKINGS).bind
bind_dequantize = _tuned("dequantize", config_first(_dequantize), _COPIES).bind
