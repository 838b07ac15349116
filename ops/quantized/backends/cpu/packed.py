"""The CPU kernels that move sub-byte codes to other places in their bytes.

A thread writes its share as a stream of bits. The stream's state is the next byte to write, the bits that wait for it,
and their number, which is below 8 between two steps.
"""

from typing import Any

from ...._cpu import simd
from ...._cpu.jit import inline, kernel, outline
from ...._cpu.simd import LANES
from ...._cpu.threads import Team, parallel
from .bytes import bytes_at, read, write
from .loop_nest import LINE, divide, locate_plane, named, rows_that_fit

Stream = tuple[int, int, int]

MOST_SPREAD = 8
"""A byte whose codes are each repeated up to so many times still fits a word."""

_STEP_BITS = 56


@inline
def _push(target: Any, end: int, stream: Stream, word: int, count: int) -> Stream:
    """Appends the low `count` bits of `word`, which with those that wait are at most `_STEP_BITS`."""
    position, waiting, filled = stream
    waiting |= (word & ((1 << count) - 1)) << filled
    filled += count
    if position + 8 <= end:
        write(target + position, waiting)
    else:
        for byte in range(min(filled >> 3, end - position)):
            target[position + byte] = waiting >> (8 * byte)
    return position + (filled >> 3), waiting >> (filled & ~7), filled & 7


@outline
def _shift_down(target: Any, source: Any, count: int, shift: int) -> None:
    """Writes whole vectors of `count` bytes that start `shift` bits into `source`.

    Each shift has its own loop, as bytes are cheap to shift only by a constant.
    """
    for bits in range(8):
        if bits == shift:
            for done in range(0, count, LANES):
                low = simd.load(source + done, LANES)
                high = simd.load(source + (done + 1), LANES)
                simd.store(target + done, (low >> bits) | (high << 1 << (7 - bits)), LANES)


@inline
def _append(target: Any, end: int, stream: Stream, source: Any, span: int, start: int, count: int) -> Stream:
    """Appends `count` bits from bit `start` of `source`: up to the end of a byte first, and then by vectors."""
    while count and stream[0] < end:
        position, _, filled = stream
        byte, shift = start >> 3, start & 7
        if not filled and count >= 8 * LANES and position + LANES <= end and byte + LANES < span:
            taken = min(count >> 3, end - position, span - byte - 1) & -LANES
            _shift_down(target + position, source + byte, taken, shift)
            stream, taken = (position + taken, 0, 0), 8 * taken
        elif byte + 8 <= span:
            taken = min(count, _STEP_BITS - filled)
            stream = _push(target, end, stream, read(source + byte, 64) >> shift, taken)
        else:
            taken = min(count, 8 - shift)
            stream = _push(target, end, stream, read(source + byte, 8) >> shift, taken)
        start, count = start + taken, count - taken
    return stream


@inline
def _gather(target: Any, count: int, source: Any, base: int, index: Any, rows: Any, row: int, bits: int) -> None:
    """Writes `count` bytes of one code from each row."""
    for place in range(count):
        byte = 0
        for slot in range(8 // bits):
            start = (base + (index[row + slot] if rows.indexed else row + slot) * rows.stride) * bits
            byte |= (read(source + (start >> 3), 8) >> (start & 7) & ((1 << bits) - 1)) << (slot * bits)
        target[place], row = byte, row + 8 // bits


@outline
def _spread(target: Any, source: Any, count: int, copies: int, table: Any) -> None:
    """Writes `copies` bytes for each of `count`, four to a step. As a function of its own it has all the registers."""
    for first in range(0, count - 3, 4):
        for byte in range(4):
            write(target + (first + byte) * copies, table[source[first + byte]])
    for byte in range(count & -4, count):
        write(target + byte * copies, table[source[byte]])


@parallel
@outline
def _copy_share(first: int, last: int, total: int, operands: Any, planes: Any, loops: Any) -> None:
    target, length, bits, source, span, index, spread = operands
    rows, copies, run, packing = loops.rows, loops.copies, loops.run.size, 8 // bits
    code_mask = (1 << bits) - 1
    ones = ((1 << _STEP_BITS) - 1) // code_mask  # A code times this is that code in every place.
    is_gather = run == 1 and copies == 1
    by_table = run == 1 and 1 < copies <= MOST_SPREAD and rows.stride == 1 and not rows.indexed
    stream, end = (first * LINE, 0, 0), min(last * LINE, total)
    line, column = divide(stream[0], (length + packing - 1) // packing)
    column *= packing
    copy, done = divide(line * length + column, run)
    row, copy = divide(copy, copies)
    plane, row = divide(row, rows.size)
    base = locate_plane(loops, planes, index, plane)[0] if stream[0] < end else 0
    while stream[0] < end:
        if row == rows.size:
            plane, row = plane + 1, 0
            base = locate_plane(loops, planes, index, plane)[0]
        start = (base + (index[row] if rows.indexed else row) * rows.stride + done) * bits
        whole = 0  # So many groups of `packing` rows, each of which makes `copies` whole bytes.
        if (is_gather or (by_table and not start & 7)) and not (copy or stream[2]):
            room = min((length - column) * bits >> 3, end - stream[0] - 7 * by_table)
            whole = rows_that_fit((rows.size - row) * bits >> 3, copies, room)
        if whole:
            if by_table:
                _spread(target + stream[0], source + (start >> 3), whole, copies, spread)
            elif bits == 4:  # With a constant, the loop over a byte is unrolled.
                _gather(target + stream[0], whole, source, base, index, rows, row, 4)
            else:
                _gather(target + stream[0], whole, source, base, index, rows, row, 2)
            stream, row, taken = (stream[0] + whole * copies, 0, 0), row + whole * packing, whole * packing * copies
        elif run == 1:
            taken = min(copies - copy, length - column, (_STEP_BITS - 8) >> (bits >> 1))
            code = read(source + (start >> 3), 8) >> (start & 7) & code_mask
            stream, copy = _push(target, end, stream, code * ones, taken * bits), copy + taken
        else:
            taken = min(run - done, length - column)
            stream, done = _append(target, end, stream, source, span, start, taken * bits), done + taken
            if done == run:
                copy, done = copy + 1, 0
        if copy == copies:
            row, copy = row + 1, 0
        column += taken
        if column == length:
            stream, column = _push(target, end, stream, 0, -stream[2] & 7), 0


@kernel
def copy(team: Team, total: int, operands: Any, planes: Any, loops: Any) -> None:
    """Fills `total` bytes with rows of `length` codes. `spread[byte]` has each code of `byte` `loops.copies` times."""
    _copy_share(team, (total + LINE - 1) // LINE, (total, operands, planes, named(loops)))


@parallel
@outline
def _cat_share(first: int, last: int, target: Any, width: int, parts: Any, count: int) -> None:
    stream, end = (first * width, 0, 0), last * width
    for row in range(first, last):
        for number in range(count):
            part = parts + 4 * number
            address, span, stride, row_bits = part[0], part[1], part[2], part[3]
            stream = _append(target, end, stream, bytes_at(address), span, 8 * row * stride, row_bits)
        stream = _push(target, end, stream, 0, -stream[2] & 7)


@kernel
def cat(team: Team, result: Any, rows: int, width: int, parts: Any, count: int) -> None:
    """Joins rows into rows of `width` bytes. `parts` lists each part's address, span, row stride and bits in a row."""
    _cat_share(team, rows, (result, width, parts, count))
