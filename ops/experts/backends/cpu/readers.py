"""How the kernels read a weight's lines, whether it holds floats or codes. A reader is a strategy with

- `copy(target, gap, weight, expert, line, start, count, like)`, which writes `count` values of a line to `target`, in
  pieces of `TILE_N` that start `gap` apart, for a product with rows that `like` points to;
- `value(source, count, like)`, if it reads floats: one vector of a contiguous line.

Those of `halves.py` have neither, and `makes_panels` instead.
"""

from typing import Any, NamedTuple

import numpy as np

from ...._cpu import simd
from ...._cpu.compiler.types import F32
from ...._cpu.compiler.values import Value, call
from ...._cpu.generic import Strategy
from ...._cpu.jit import inline, primitive, processor_has
from ...._cpu.pointer import on_stack
from ...._cpu.simd import LANES
from ....quantized.backends.cpu.bytes import bytes_at, read_lanes
from ....quantized.backends.cpu.formats import DECODERS
from ....quantized.backends.cpu.loop_nest import divide
from ....quantized.formats import FORMATS
from .tiles import TILE_N, load
from .words import narrowed


class Layout(NamedTuple):
    """The strides of `[experts, lines, length]` data. For codes, also the blocks and the scales' strides."""

    expert_stride: int
    line_stride: int
    stride: int
    expert_block: int
    line_block: int
    length_block: int
    scale_expert_stride: int
    scale_line_stride: int
    scale_stride: int


class Weight(NamedTuple):
    reader: Any
    data: Any
    scale: Any
    zero_point: Any
    layout: Layout


@inline
def line_of(weight: Weight, expert: int, line: int) -> Any:
    return weight.data + (expert * weight.layout.expert_stride + line * weight.layout.line_stride)


@inline
def scales_of_line(layout: Layout, expert: int, line: int) -> int:
    """The offset of its first scale."""
    of_expert = divide(expert, layout.expert_block)[0] * layout.scale_expert_stride
    return of_expert + divide(line, layout.line_block)[0] * layout.scale_line_stride


@inline
def _packed_offset(index: int, gap: int) -> int:
    return index // TILE_N * gap + index % TILE_N


@inline
def _copy_floats(
    target: Any, gap: int, weight: Weight, expert: int, line: int, start: int, count: int, like: Any
) -> None:
    stride = weight.layout.stride
    source = line_of(weight, expert, line) + start * stride
    if stride == 1:
        for index in range(0, count, LANES):
            vector = weight.reader.value(source + index, count - index, like)
            simd.store(target + _packed_offset(index, gap), narrowed(vector, target), LANES)
    else:
        for index in range(count):
            target[_packed_offset(index, gap)] = simd.lane(weight.reader.value(source + index * stride, 1, like), 0)


@inline
def _of_blocks(values: Any, first: int, stride: int, block: int, within: int, count: int, like: Any) -> Any:
    """The scale or zero point of each of `count` lanes. The first lane lies `within` the block at `first`."""
    if values is None:
        return simd.cast(0, like)
    if within + min(count, LANES) <= block:
        return simd.cast(values[first], like)
    if block == 1 and stride == 1:
        return simd.cast(simd.load(values + first, count), like)
    vector = simd.cast(0, like)
    for edge in range(-within, min(count, LANES), block):
        vector = simd.where(simd.lane_numbers(LANES) >= edge, simd.cast(values[first], like), vector)
        first += stride
    return vector


@inline
def _copy_codes(
    target: Any, gap: int, weight: Weight, expert: int, line: int, start: int, count: int, like: Any
) -> None:
    """`start` is a multiple of `LANES`, so each vector begins on a byte."""
    reader, _, scale, zero_point, layout = weight
    source = line_of(weight, expert, line)
    block = layout.length_block
    blocks, within = divide(start, block)
    first = scales_of_line(layout, expert, line) + blocks * layout.scale_stride
    gathered = on_stack(LANES, np.int32(0))
    index = 0
    while index < count:
        centre = _of_blocks(zero_point, first, layout.scale_stride, block, within, count - index, like)
        factor = _of_blocks(scale, first, layout.scale_stride, block, within, count - index, like)
        alike = max(min(block - within, count - index) & -LANES, LANES)  # So many codes have these two vectors.
        end = index + alike
        within += alike
        while index < end:
            if layout.stride == 1 and count - index >= LANES:
                fields = read_lanes(bytes_at(source) + ((start + index) * reader.bits >> 3), reader.bits)
            else:
                for lane in range(LANES):
                    code = start + min(index + lane, count - 1)
                    stored = source[code // reader.packing * layout.stride]
                    gathered[lane] = stored >> code % reader.packing * reader.bits
                fields = simd.load(gathered, LANES)
            values = (reader.codes(fields, like) - centre) * factor
            simd.store(target + _packed_offset(index, gap), narrowed(values, target), LANES)
            index += LANES
        if within >= block:
            blocks, within = (1, 0) if within == block else divide(within, block)
            first += blocks * layout.scale_stride


@primitive
def _looked_up(table: Value, fields: Value) -> Value:
    """Each lane takes the lane of `table` that the low four bits of its field name."""
    if table.type is F32.of(LANES):
        return call("llvm.x86.avx512.permvar.sf.512", table.type, table, fields)
    return simd.look_up(table, fields & LANES - 1)


def _of_codes(name: str) -> Any:
    bits = FORMATS[name].bits
    packing = FORMATS[name].packing
    decode = type(DECODERS[name]).decode
    computed = inline(lambda fields, like: simd.cast(decode(fields, bits), like))
    looked_up = inline(lambda fields, like: _looked_up(computed(simd.lane_numbers(LANES), like), fields))
    codes = looked_up if bits <= 4 and processor_has("avx512f") else computed
    members = {"bits": bits, "packing": packing, "codes": codes, "copy": _copy_codes}
    return Strategy.make(__name__, name, makes_panels=False, **members)


@inline
def _float(source: Any, count: int, like: Any) -> Any:
    return load(source, count)


@inline
def _rounded_float(source: Any, count: int, like: Any) -> Any:
    """For a weight of another dtype than the rows, as under autocast."""
    return simd.rounded(load(source, count), like)


CODES = {name: _of_codes(name) for name in FORMATS}
FLOATS = Strategy.make(__name__, "floats", makes_panels=False, packing=1, copy=_copy_floats, value=_float)
ROUNDED = Strategy.make(__name__, "rounded", makes_panels=False, packing=1, copy=_copy_floats, value=_rounded_float)
