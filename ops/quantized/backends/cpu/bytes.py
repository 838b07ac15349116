"""Bytes and bits for the CPU kernels. Like the packed formats, they take the processor to be little-endian."""

import functools
import operator
from typing import Any

import numpy as np

from ...._cpu import simd
from ...._cpu.compiler.access import load_as, store_as
from ...._cpu.compiler.control import choose
from ...._cpu.compiler.types import BYTES, I32, I64, U8, U32, number
from ...._cpu.compiler.values import Value, bitcast, call, constant, convert, emit, shuffled
from ...._cpu.jit import inline, outline, primitive, processor_has
from ...._cpu.pointer import address_of, on_stack, pointer_to
from ...._cpu.simd import LANES

_LEAST_STREAMED = 512
LOOKAHEAD = 4096  # Bytes between a prefetch and its use.
SOURCE_BYTES = 4096  # How far `replicate` lets its pattern grow: it is to stay in L1.


@inline
def bytes_at(address: Any) -> Any:
    """An address or any pointer as a pointer to bytes. A kernel that takes addresses serves all dtypes at once."""
    return pointer_to(address, "uint8")


@primitive
def read(source: Value, bits: int) -> Value:
    """The first `bits` bits as an int64, a constant number of at most 64. It reads no byte beyond them."""
    return convert(load_as(source, number("u", max(bits, 8), 0)), I64)


@primitive
def write(target: Value, word: Any) -> None:
    """Writes 8 bytes."""
    store_as(target, convert(word, I64))


@primitive
def read_lanes(source: Value, bits: int) -> Value:
    """`LANES` fields of 2, 4, 8 or 32 bits, each in the low bits of an int32, under whatever followed it."""
    if bits == 8:
        return convert(load_as(source, U8.of(LANES)), I32.of(LANES))
    words = load_as(source, U32.of(LANES * bits // 32))
    broadcast = shuffled(words, words, [lane * bits // 32 for lane in range(LANES)])
    shifts = constant([lane * bits % 32 for lane in range(LANES)], broadcast.type)
    return emit(I32.of(LANES), f"lshr {broadcast}, {shifts.name}")


def _pack(target: Value, fields: Value, bits: int) -> None:
    packing = 8 // bits
    groups = bitcast(convert(fields, U8.of(LANES)), number("u", 8 * packing, LANES // packing))  # One for each byte.
    moved = [groups >> position * (8 - bits) & (2**bits - 1 << position * bits) for position in range(packing)]
    store_as(target, convert(functools.reduce(operator.or_, moved), U8.of(LANES // packing)))


@primitive
def _pack_lanes(target: Value, fields: Value, bits: Any) -> None:
    for known in (8, 4, 2):
        choose(bits == known, functools.partial(_pack, target, fields, known))


@inline
def write_lanes(target: Any, fields: Any, bits: int, count: int) -> None:
    """Writes the low 2, 4 or 8 bits of the first `count` lanes. The rest of their last byte stays as it is."""
    if count >= LANES:
        _pack_lanes(target, fields, bits)
        return
    staged = on_stack(LANES, np.uint8(0))
    full = count * bits >> 3
    kept = -1 << (count * bits & 7)
    _pack_lanes(staged, fields, bits)
    for byte in range(full):
        target[byte] = staged[byte]
    if kept != -1:
        target[full] = target[full] & kept | staged[full] & ~kept


@primitive
def shuffle(vector: Value, order: Value) -> Value:
    """Byte `i` takes byte `order[i]`. In a loop, LLVM does not find these instructions by itself."""
    if processor_has("ssse3"):
        return call("llvm.x86.ssse3.pshuf.b.128", vector.type, vector, order)
    if processor_has("neon"):
        return call("llvm.aarch64.neon.tbl1.v16i8", vector.type, vector, order)
    return simd.look_up(vector, order)


@primitive
def _move(target: Value, source: Value, count: int) -> None:
    store_as(target, load_as(source, U8.of(count)))


@primitive
def _memcpy(target: Value, source: Value, count: Any) -> None:
    call("memcpy", BYTES, target, source, convert(count, I64))


@outline
def _stream(target: Any, source: Any, count: int) -> None:
    """Full cache lines get non-temporal stores."""
    first = -address_of(target) & 63
    last = first + (count - first & -64)
    _memcpy(target, source, first)
    for done in range(first, last, 64):
        simd.prefetch(source + (done + LOOKAHEAD))
        simd.stream(target + done, simd.load_lanes(source + done, 64, 64))
    _memcpy(target + last, source + last, count - last)


@inline
def copy_bytes(target: Any, source: Any, count: int, streams: bool) -> None:
    """Copies exactly `count` bytes. The last move overlaps the one before, which spares a loop over the rest."""
    if streams and count >= _LEAST_STREAMED:
        _stream(target, source, count)
    elif count >= 32:
        done = 0
        while done < count - 32:
            simd.prefetch(target + (done + LOOKAHEAD))
            _move(target + done, source + done, 32)
            done += 32
        _move(target + (count - 32), source + (count - 32), 32)
    elif count >= 16:
        _move(target, source, 16)
        _move(target + (count - 16), source + (count - 16), 16)
    elif count >= 8:
        _move(target, source, 8)
        _move(target + (count - 8), source + (count - 8), 8)
    elif count >= 4:
        _move(target, source, 4)
        _move(target + (count - 4), source + (count - 4), 4)
    elif count:
        target[0] = source[0]
        target[count >> 1] = source[count >> 1]
        target[count - 1] = source[count - 1]


@inline
def replicate(target: Any, period: int, count: int, streams: bool) -> None:
    """Fills `count` bytes with copies of the first `period`, which are in place and were not streamed."""
    done = period
    while done < count:
        copy_bytes(target + done, target, min(period, count - done), streams and period >= SOURCE_BYTES)
        done += period
        if period < SOURCE_BYTES:
            period = done
