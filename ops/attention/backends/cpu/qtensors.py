"""The source of tiles for `quantized_attention`: keys and values that are `QTensor`s, with any strides."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ...._cpu import simd
from ...._cpu.compiler.values import Value, shuffled
from ...._cpu.generic import Strategy
from ...._cpu.jit import inline, outline, primitive
from ...._cpu.pointer import on_stack, pointer_to
from ...._cpu.simd import LANES
from ....quantized.backends.cpu.bytes import bytes_at
from .online_softmax import attend_tile
from .staging import ZEROS, Strided, offset, stage
from .tile_products import TILE, Tile, score


class _Operand(NamedTuple):
    reader: Any
    codes: Any  # Each of these three is a `Strided`. The strides of the codes count bytes.
    scale: Any
    zero_point: Any
    block_shape: tuple[int, ...]  # Without the features.


@inline
def _operand(reader: Any, fields: Any) -> Any:
    """A zero point, or a shape of blocks that hold more than one row, is `None` if there is none."""
    codes, scale, zero_point, block_shape = fields
    zero_point = Strided(*(ZEROS if zero_point is None else zero_point))
    return _Operand(
        reader, Strided(*codes), Strided(*scale), zero_point, (1, 1, 1) if block_shape is None else block_shape
    )


@inline
def _live_tokens(fields: Any, sequence: int) -> Any:
    """The lengths have an address or 0, an item size, a stride, and the number of all tokens."""
    address, itemsize, stride, length = fields[2]
    if itemsize == 8:
        length = pointer_to(address, "int64")[sequence * stride]
    elif itemsize == 4:
        length = np.int64(pointer_to(address, "int32")[sequence * stride])
    return 0, length


@primitive
def _transpose(target: Value, source: Value, groups: int) -> None:
    """Copies `[LANES, groups]` floats into rows that are `TILE` apart."""
    floats = simd.load_lanes(source, LANES * groups, LANES * groups)
    for group in range(groups):
        simd.store(target + group * TILE, shuffled(floats, floats, range(group, LANES * groups, groups)), LANES)


@outline
def _stage_tile(target: Any, reader: Any, source: Any, index: Any, token_block: int, count: int) -> None:
    """The scales or the zero points of a tile, as `[groups, TILE]`."""
    sequence_block, head_block, first = index
    groups = reader.groups
    _, _, token_stride, group_stride = source.strides
    by_token = on_stack(TILE * groups, target[0]) if groups > 1 else target
    if token_block == 1 and (groups == 1 or token_stride == groups * group_stride):
        start = offset(source, sequence_block, head_block, first, 0)
        stride = token_stride if groups == 1 else group_stride
        stage(by_token, source.address, source.dtype, start, stride, count * groups)
    else:
        for token in range(count):
            start = offset(source, sequence_block, head_block, (first + token) // token_block, 0)
            stage(by_token + token * groups, source.address, source.dtype, start, group_stride, groups)
    if groups > 1:
        for token in range(0, count, LANES):
            _transpose(target + token, by_token + token * groups, groups)


@inline
def _tile(operand: Any, factors: Any, split: Any, first: int, count: int) -> Any:
    reader, codes, scale, zero_point, block_shape = operand
    index = (split.sequence // block_shape[0], split.kv_head // block_shape[1], first)
    _stage_tile(factors, reader, scale, index, block_shape[2], count)
    if reader.has_bias:
        biases = factors + reader.groups * TILE
        _stage_tile(biases, reader, zero_point, index, block_shape[2], count)
        for each in range(0, reader.groups * TILE, LANES):
            simd.store(biases + each, 0 - simd.load(biases + each, LANES) * simd.load(factors + each, LANES), LANES)
    address = codes.address + offset(codes, split.sequence, split.kv_head, first, 0)
    return Tile(reader, bytes_at(address), codes.strides[2], factors)


@inline
def _attend(source: Any, fields: Any, split: Any, first: int, last: int) -> None:
    keys = _operand(source.keys, fields[0])
    values = _operand(source.values, fields[1])
    for token in range(first, last, TILE):
        count = min(TILE, last - token)
        key_tile = _tile(keys, split.key_scales, split, token, count)
        value_tile = _tile(values, split.value_scales, split, token, count)
        attend_tile(split, score, key_tile, value_tile, token, (0, count))


@functools.cache
def source_for(keys: Any, values: Any) -> Any:
    """For these readers. Its fields are the keys, the values and the lengths."""
    return Strategy.make(
        __name__,
        f"{type(keys).__name__}_{type(values).__name__}",
        keys=keys,
        values=values,
        query_order=keys,
        queries_first=False,
        live_tokens=_live_tokens,
        attend=_attend,
    )
