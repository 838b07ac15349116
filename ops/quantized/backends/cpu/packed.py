"""The CPU kernels that move sub-byte codes to other positions in their bytes.

A thread writes its slice of the result as a stream of bits. The stream's state is the next byte to write, the bits that
wait for it, and their number, which is below 8 between two steps.
"""

from typing import Any

from ...._cpu import simd
from ...._cpu.jit import inline, kernel, outline
from ...._cpu.pointer import pointer_to
from ...._cpu.simd import LANES
from ...._cpu.threads import Team, parallel
from .bytes import bytes_at, read, write
from .loop_nest import LINE, assembled, divide, locate_plane, rows_that_fit, source_row

Stream = tuple[int, int, int]

MOST_TABLE_COPIES = 8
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
        byte = start >> 3
        shift = start & 7
        if not filled and count >= 8 * LANES and position + LANES <= end and byte + LANES < span:
            taken_bytes = min(count >> 3, end - position, span - byte - 1) & -LANES
            _shift_down(target + position, source + byte, taken_bytes, shift)
            stream = (position + taken_bytes, 0, 0)
            taken = 8 * taken_bytes
        elif byte + 8 <= span:
            taken = min(count, _STEP_BITS - filled)
            stream = _push(target, end, stream, read(source + byte, 64) >> shift, taken)
        else:
            taken = min(count, 8 - shift)
            stream = _push(target, end, stream, read(source + byte, 8) >> shift, taken)
        start += taken
        count -= taken
    return stream


@inline
def _gather(target: Any, count: int, source: Any, base: int, nest: Any, row: int, bits: int) -> None:
    """Writes `count` bytes of one code from each row."""
    for position in range(count):
        byte = 0
        for slot in range(8 // bits):
            start = (base + source_row(nest, row + slot) * nest.rows.stride) * bits
            byte |= (read(source + (start >> 3), 8) >> (start & 7) & ((1 << bits) - 1)) << (slot * bits)
        target[position] = byte
        row += 8 // bits


@outline
def _look_up(target: Any, source: Any, count: int, copies: int, table: Any) -> None:
    """Writes `copies` bytes for each of `count`, four to a step. As a function of its own it has all the registers."""
    for first in range(0, count - 3, 4):
        for byte in range(4):
            write(target + (first + byte) * copies, table[source[first + byte]])
    for byte in range(count & -4, count):
        write(target + byte * copies, table[source[byte]])


@parallel
@outline
def _copy_lines(first: int, last: int, total: int, target: Any, source: Any, table: Any, sizes: Any, nest: Any) -> None:
    length, bits, span, skipped = sizes
    rows = nest.rows
    copies = nest.copies
    run = nest.run.size
    packing = 8 // bits
    code_mask = (1 << bits) - 1
    ones = ((1 << _STEP_BITS) - 1) // code_mask  # A code times this is that code in every position.
    is_gather = run == 1 and copies == 1
    by_table = run == 1 and 1 < copies <= MOST_TABLE_COPIES and rows.stride == 1 and not rows.is_indexed
    stream = (first * LINE, 0, 0)
    end = min(last * LINE, total)
    result_row, column = divide(stream[0], (length + packing - 1) // packing)
    column *= packing
    copy, done = divide(result_row * length + column, run)
    row, copy = divide(copy, copies)
    plane, row = divide(row, rows.size)
    base = skipped + locate_plane(nest, plane)[0] if stream[0] < end else 0
    while stream[0] < end:
        if row == rows.size:
            plane += 1
            row = 0
            base = skipped + locate_plane(nest, plane)[0]
        start = (base + source_row(nest, row) * rows.stride + done) * bits
        groups = 0  # Of `packing` rows, each of which makes `copies` full bytes.
        if (is_gather or (by_table and not start & 7)) and not (copy or stream[2]):
            room = min((length - column) * bits >> 3, end - stream[0] - 7 * by_table)
            groups = rows_that_fit((rows.size - row) * bits >> 3, copies, room)
        if groups:
            if by_table:
                _look_up(target + stream[0], source + (start >> 3), groups, copies, table)
            elif bits == 4:  # With a constant, the loop over a byte is unrolled.
                _gather(target + stream[0], groups, source, base, nest, row, 4)
            else:
                _gather(target + stream[0], groups, source, base, nest, row, 2)
            stream = (stream[0] + groups * copies, 0, 0)
            row += groups * packing
            taken = groups * packing * copies
        elif run == 1:
            taken = min(copies - copy, length - column, (_STEP_BITS - 8) >> (bits >> 1))
            code = read(source + (start >> 3), 8) >> (start & 7) & code_mask
            stream = _push(target, end, stream, code * ones, taken * bits)
            copy += taken
        else:
            taken = min(run - done, length - column)
            stream = _append(target, end, stream, source, span, start, taken * bits)
            done += taken
            if done == run:
                copy += 1
                done = 0
        if copy == copies:
            row += 1
            copy = 0
        column += taken
        if column == length:
            stream = _push(target, end, stream, 0, -stream[2] & 7)
            column = 0


@kernel
def copy(
    team: Team, total: int, result: Any, data: Any, table: Any, sizes: Any, planes: int, index: int, inner: Any
) -> None:
    """Fills `total` bytes with packed rows. A thread owns a contiguous slice of them.

    `sizes` are the codes in a row of the result, the bits of a code, the span of `data`, and the codes to skip at its
    start. `table[byte]` has each code of `byte` as often as the loop nest has copies.
    """
    operands = (total, result, data, table, sizes, assembled(planes, index, inner))
    _copy_lines(team, (total + LINE - 1) // LINE, operands)


@parallel
@outline
def _cat_rows(first: int, last: int, target: Any, row_bytes: int, parts: Any, count: int) -> None:
    stream = (first * row_bytes, 0, 0)
    end = last * row_bytes
    for row in range(first, last):
        for number in range(count):
            sizes = parts + (count + 3 * number)
            stream = _append(target, end, stream, bytes_at(parts[number]), sizes[0], 8 * row * sizes[1], sizes[2])
        stream = _push(target, end, stream, 0, -stream[2] & 7)


@kernel
def cat(team: Team, result: Any, rows: int, row_bytes: int, parts: int, count: int) -> None:
    """Joins the rows of `count` parts. A thread owns whole rows of the result, as these start on bytes.

    The int64 at the address `parts` are the parts' addresses, and then each one's span, row stride and bits in a row.
    """
    _cat_rows(team, rows, (result, row_bytes, pointer_to(parts, "int64"), count))
