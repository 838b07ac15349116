"""How the kernels read a weight's lines, whether it holds floats or codes.

A kernel's `weight` is its reader, data, scales and zero points, and its layout: the data's three strides, and for codes
the three blocks and the scales' three strides. A reader has

- `copy(target, gap, weight, branch, line, start, count, like)`, which writes `count` values of a line to `target`, in
  stretches of `WIDE` that start `gap` apart, for a product with rows that `like` points to;
- `value(line, at, part, count, centre, like)`, one vector of a contiguous line before its scale. Of packed codes it
  takes one from each of `LANES` bytes, the one at `part`.
"""

from typing import Any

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
from .tiles import WIDE, load
from .words import narrowed


@inline
def line_of(weight: Any, branch: int, line: int) -> Any:
    layout = weight[4]
    return weight[1] + (branch * layout[0] + line * layout[1])


@inline
def scales_of_line(layout: Any, branch: int, line: int) -> int:
    """The position of its first scale."""
    return divide(branch, layout[3])[0] * layout[6] + divide(line, layout[4])[0] * layout[7]


@inline
def _place(at: int, gap: int) -> int:
    return at // WIDE * gap + at % WIDE


@inline
def _copy_floats(target: Any, gap: int, weight: Any, branch: int, line: int, start: int, count: int, like: Any) -> None:
    reader, step = weight[0], weight[4][2]
    source = line_of(weight, branch, line) + start * step
    if step == 1:
        for at in range(0, count, LANES):
            vector = reader.value(source, at, 0, count - at, 0, like)
            simd.store(target + _place(at, gap), narrowed(vector, target), LANES)
    else:
        for at in range(count):
            target[_place(at, gap)] = simd.lane(reader.value(source, at * step, 0, 1, 0, like), 0)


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
def _copy_codes(target: Any, gap: int, weight: Any, branch: int, line: int, start: int, count: int, like: Any) -> None:
    """`start` is a multiple of `LANES`, so each vector begins on a byte."""
    reader, _, scale, zero_point, layout = weight
    source, step, block, stride = line_of(weight, branch, line), layout[2], layout[5], layout[8]
    number, within = divide(start, block)
    first, spare = scales_of_line(layout, branch, line) + number * stride, on_stack(LANES, np.int32(0))
    at = 0
    while at < count:
        centre = _of_blocks(zero_point, first, stride, block, within, count - at, like)
        factor = _of_blocks(scale, first, stride, block, within, count - at, like)
        alike = max(min(block - within, count - at) & -LANES, LANES)  # So many codes have these two vectors.
        end, within = at + alike, within + alike
        while at < end:
            if step == 1 and count - at >= LANES:
                fields = read_lanes(bytes_at(source) + ((start + at) * reader.bits >> 3), reader.bits)
            else:
                for lane in range(LANES):
                    code = start + min(at + lane, count - 1)
                    spare[lane] = source[code // reader.packing * step] >> code % reader.packing * reader.bits
                fields = simd.load(spare, LANES)
            values = (reader.codes(fields, like) - centre) * factor
            simd.store(target + _place(at, gap), narrowed(values, target), LANES)
            at += LANES
        if within >= block:
            number, within = (1, 0) if within == block else divide(within, block)
            first += number * stride


@primitive
def _looked_up(table: Value, fields: Value) -> Value:
    """Each lane takes the lane of `table` that the low four bits of its field name."""
    if table.type is F32.of(LANES):
        return call("llvm.x86.avx512.permvar.sf.512", table.type, table, fields)
    return simd.look_up(table, fields & LANES - 1)


def _of_codes(name: str) -> Any:
    bits, packing, decode = FORMATS[name].bits, FORMATS[name].packing, type(DECODERS[name]).decode
    lane_bits, computed = max(bits, 8), inline(lambda fields, like: simd.cast(decode(fields, bits), like))
    looked_up = inline(lambda fields, like: _looked_up(computed(simd.lane_numbers(LANES), like), fields))
    codes = looked_up if bits <= 4 and processor_has("avx512f") else computed

    @inline
    def value(line: Any, at: int, part: int, count: int, centre: Any, like: Any) -> Any:
        return codes(read_lanes(bytes_at(line + at), lane_bits) >> part * bits, like) - centre

    return Strategy.make(__name__, name, bits=bits, packing=packing, codes=codes, copy=_copy_codes, value=value)


def _of_floats(name: str, value: Any) -> Any:
    return Strategy.make(__name__, name, packing=1, copy=_copy_floats, value=inline(value))


CODES = {name: _of_codes(name) for name in FORMATS}
FLOATS = _of_floats("floats", lambda line, at, part, count, centre, like: load(line + at, count))
# For a weight of another dtype than the rows, as under autocast.
ROUNDED = _of_floats("rounded", lambda line, at, part, count, centre, like: simd.rounded(load(line + at, count), like))
