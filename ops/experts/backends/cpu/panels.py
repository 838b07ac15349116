"""Decodes `LANES` K-major lines of codes at once, into a *panel*: float16s as `[k, LANES]`, with a lane for each line.

The lines are transposed while they are still packed, which for 4-bit codes is an eighth of the work of transposing
floats. One instruction then loads and widens a vector of the panel. With the lanes along N, a block's scales are one
vector, and no sum is horizontal.
"""

from typing import Any, NamedTuple

import numpy as np

from ...._cpu import simd
from ...._cpu.compiler.access import load_as
from ...._cpu.compiler.types import U16
from ...._cpu.compiler.values import Value, shuffled
from ...._cpu.jit import inline, primitive
from ...._cpu.pointer import on_stack, pointer_to
from ...._cpu.simd import LANES
from ....quantized.backends.cpu.bytes import copy_bytes
from ....quantized.backends.cpu.loop_nest import divide
from .readers import Layout, Weight, line_of, scales_of_line

PANEL_K = 128  # The codes of each line that a panel holds. Its 4 KiB stay in L1.
STEP = 8  # Codes that are taken together. A block is a multiple of so many, or a whole line.
_UNITS = 8  # Of each line, in one transposition.
_CHUNK = 2 * _UNITS  # The same in bytes.
_LEAST_TRANSPOSED = 6  # Scales of a line. Fewer are quicker one by one.


class Lines(NamedTuple):
    """Of an expert's weight, at most `LANES`."""

    expert: int
    first: int
    number: int


@inline
def new_panel() -> Any:
    return pointer_to(on_stack(PANEL_K * LANES // 2, np.int32(0)), "float16")


@primitive
def _transposed(corner: Value, stride: Any) -> tuple[Value, ...]:
    """For each of the first `_UNITS` units, that of every line. No shuffle crosses 128 bits."""
    pieces = [load_as(corner + stride * line, U16.of(_UNITS)) for line in range(LANES)]
    rows = [shuffled(low, high, range(LANES)) for low, high in zip(pieces, pieces[_UNITS:], strict=False)]
    half = _UNITS // 2
    low = [lane // _UNITS * _UNITS + lane % _UNITS // 2 + lane % 2 * LANES for lane in range(LANES)]
    orders = (low, [lane + half for lane in low])
    for _ in range(half.bit_length()):
        rows = [shuffled(rows[row], rows[row + half], order) for row in range(half) for order in orders]
    return tuple(rows)


@inline
def fill_panel(panel: Any, weight: Weight, lines: Lines, start: int, count: int) -> None:
    """Decodes `count` codes of each line from `start`, a multiple of `PANEL_K`. Finite numbers pad them to a `STEP`."""
    reader = weight.reader
    source = line_of(weight, lines.expert, lines.first) + start // reader.packing
    length = (count + reader.packing - 1) // reader.packing
    padded = on_stack(LANES * _CHUNK, np.uint8(0))
    for offset in range(0, length, _CHUNK):
        corner = source + offset
        stride = weight.layout.line_stride
        if lines.number < LANES or length - offset < _CHUNK:
            for line in range(LANES):
                simd.store(padded + line * _CHUNK, 0, _CHUNK)
            for line in range(lines.number):
                copy_bytes(padded + line * _CHUNK, corner + line * stride, min(length - offset, _CHUNK), False)
            corner = padded
            stride = _CHUNK
        for units in _transposed(corner, stride):
            for halves in reader.halves(units):
                simd.store(panel, halves, LANES)
                panel = panel + LANES


@inline
def locate_scales(offsets: Any, weight: Weight, lines: Lines) -> None:
    """Writes for each of `LANES` lines the offset of its first scale. Spare ones repeat the last line."""
    layout = weight.layout
    offset = scales_of_line(layout, lines.expert, lines.first)
    within = divide(lines.first, layout.line_block)[1]
    for line in range(LANES):
        offsets[line] = offset
        within += 1
        if within == layout.line_block and line + 1 < lines.number:
            offset += layout.scale_line_stride
            within = 0


@inline
def _gather(target: Any, values: Any, offsets: Any, layout: Layout, blocks: int) -> None:
    """Lays scales or zero points out as `[block, LANES]`, and prefetches those of the next lines."""
    square = on_stack(LANES * LANES, target[0])
    ahead = offsets[LANES - 1] + layout.scale_line_stride - offsets[0]
    for block in range(0, blocks, LANES):
        count = min(blocks - block, LANES)
        is_transposed = layout.scale_stride == 1 and count >= _LEAST_TRANSPOSED
        for line in range(LANES):
            source = values + (offsets[line] + block * layout.scale_stride)
            simd.prefetch(source + ahead)
            if is_transposed:
                simd.store(square + line * LANES, simd.load(source, count), LANES)
            else:
                for each in range(count):
                    target[(block + each) * LANES + line] = source[each * layout.scale_stride]
        if is_transposed:
            simd.transpose(target + block * LANES, LANES, square, LANES)


@inline
def room_for_scales(K: int) -> int:
    """The elements in which `gather_scales` can lay out either kind for so many codes."""
    return (K // STEP + 1 + LANES) * LANES


@inline
def gather_scales(scales: Any, weight: Weight, lines: Lines, first_block: int, blocks: int) -> None:
    """Fills `scales`, a pair of pointers, with the scales and any zero points of so many blocks of each line."""
    offsets = on_stack(LANES, first_block)
    locate_scales(offsets, weight, lines)
    skipped = first_block * weight.layout.scale_stride
    _gather(scales[0], weight.scale + skipped, offsets, weight.layout, blocks)
    if weight.zero_point is not None:
        _gather(scales[1], weight.zero_point + skipped, offsets, weight.layout, blocks)


@primitive
def holds_small_integers(values: Value | None) -> bool:
    """Only then can zero points take in a reader's offset without rounding."""
    return values is not None and values.type.value.category != "f" and values.type.value.bits <= 16


@inline
def of_block(scales: Any, block: int, weight: Weight) -> tuple[Any, Any]:
    """The factor of one of the gathered blocks, and the centre that `centred` takes."""
    reader = weight.reader
    factor = simd.load(scales[0] + block * LANES, LANES)
    if weight.zero_point is None:
        return factor, None
    centre = simd.load(scales[1] + block * LANES, LANES)
    return factor, centre + reader.offset if holds_small_integers(weight.zero_point) else centre


@inline
def centred(halves: Any, centre: Any, weight: Weight, like: Any) -> Any:
    """A vector of a panel, as the values that are yet to be multiplied by their factor."""
    values = simd.cast(simd.load(halves, LANES), like)
    if weight.reader.gain != 1:
        values *= weight.reader.gain
    if weight.reader.offset and not holds_small_integers(weight.zero_point):
        values -= weight.reader.offset
    return values if centre is None else values - centre
