"""Bytes and bits for the CPU kernels. Like the packed formats, they take the processor to be little-endian."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...._cpu import simd
from ...._cpu.halves import constant
from ...._cpu.jit import inline, outline
from ...._cpu.pointer import Pointer, address_of, on_stack, retyped
from ...._cpu.vector import LANES, Vector

_BYTE, _WORD, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_LEAST_STREAMED = 512
LOOKAHEAD = 4096  # Bytes between a prefetch and its use.
SOURCE_BYTES = 4096  # How far `replicate` lets its pattern grow: it is to stay in the first-level cache.


def _load(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def _store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


@inline
def bytes_at(place: Any) -> Any:
    """An address or any pointer as a pointer to bytes. A kernel that takes addresses serves all dtypes at once."""
    return retyped(place, on_stack(1, np.uint8(0)))


@intrinsic(prefer_literal=True)
def read(typing: Any, source: Pointer, bits: types.IntegerLiteral) -> Any:
    """The first `bits` bits as an int64, a constant number of at most 64. It reads no byte beyond them."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.zext(_load(builder, args[0], ir.IntType(max(bits.literal_value, 8))), _LONG)

    return types.int64(source, bits), generate


@intrinsic
def write(typing: Any, target: Pointer, word: Any) -> Any:
    """Writes 8 bytes."""
    return types.none(target, types.int64), lambda context, builder, _, args: _store(builder, *args)


@intrinsic(prefer_literal=True)
def read_lanes(typing: Any, source: Pointer, bits: types.IntegerLiteral) -> Any:
    """`LANES` fields of 2, 4, 8 or 32 bits, each in the low bits of an int32, under whatever followed it."""
    width, lanes = bits.literal_value, ir.VectorType(_WORD, LANES)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        if width == 8:
            return builder.zext(_load(builder, args[0], ir.VectorType(_BYTE, LANES)), lanes)
        words = _load(builder, args[0], ir.VectorType(_WORD, LANES * width // 32))
        spread = builder.shuffle_vector(words, words, lanes([lane * width // 32 for lane in range(LANES)]))
        return builder.lshr(spread, lanes([lane * width % 32 for lane in range(LANES)]))

    return Vector(types.int32)(source, bits), generate


@intrinsic
def _pack_lanes(typing: Any, target: Pointer, fields: Vector, bits: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        low_bytes = builder.trunc(args[1], ir.VectorType(_BYTE, LANES))
        for width in (8, 4, 2):
            with builder.if_then(builder.icmp_signed("==", args[2], _LONG(width))):
                packing, count = 8 // width, LANES * width // 8
                group = ir.VectorType(ir.IntType(8 * packing), count)  # The fields that share a byte.
                spread, packed = builder.bitcast(low_bytes, group), group(None)
                for place in range(packing):
                    moved = builder.lshr(spread, constant(spread, place * (8 - width)))
                    packed = builder.or_(packed, builder.and_(moved, constant(spread, 2**width - 1 << place * width)))
                _store(builder, args[0], builder.trunc(packed, ir.VectorType(_BYTE, count)))

    return types.none(target, fields, types.int64), generate


@inline
def write_lanes(target: Any, fields: Any, bits: int, count: int) -> None:
    """Writes the low 2, 4 or 8 bits of the first `count` lanes. The rest of their last byte stays as it is."""
    if count >= LANES:
        _pack_lanes(target, fields, bits)
        return
    staged, whole, kept = on_stack(LANES, np.uint8(0)), count * bits >> 3, -1 << (count * bits & 7)
    _pack_lanes(staged, fields, bits)
    for byte in range(whole):
        target[byte] = staged[byte]
    if kept != -1:
        target[whole] = target[whole] & kept | staged[whole] & ~kept


@intrinsic
def shuffle(typing: Any, vector: Vector, order: Vector) -> Any:
    """Byte `i` takes byte `order[i]`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        if "+ssse3" in context.codegen().magic_tuple()[2]:  # In a loop, LLVM does not find this instruction by itself.
            kind = ir.FunctionType(args[0].type, [arg.type for arg in args])
            return builder.call(
                cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.ssse3.pshuf.b.128"), args
            )
        result = args[0].type(None)
        for lane in map(_WORD, range(LANES)):
            chosen = builder.extract_element(args[0], builder.extract_element(args[1], lane))
            result = builder.insert_element(result, chosen, lane)
        return result

    return vector(vector, order), generate


@intrinsic(prefer_literal=True)
def _move(typing: Any, target: Pointer, source: Pointer, count: types.IntegerLiteral) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        _store(builder, args[0], _load(builder, args[1], ir.VectorType(_BYTE, count.literal_value)))

    return types.none(target, source, count), generate


@intrinsic
def _memcpy(typing: Any, target: Pointer, source: Pointer, count: Any) -> Any:
    signature = types.none(target, source, types.int64)
    return signature, lambda context, builder, _, args: cgutils.raw_memcpy(builder, *args, 1)


@outline
def _stream(target: Any, source: Any, count: int) -> None:
    """Whole cache lines go past the caches."""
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
        target[0], target[count >> 1], target[count - 1] = source[0], source[count >> 1], source[count - 1]


@inline
def replicate(target: Any, period: int, count: int, streams: bool) -> None:
    """Fills `count` bytes with copies of the first `period`, which are in place and were not streamed."""
    done = period
    while done < count:
        copy_bytes(target + done, target, min(period, count - done), streams and period >= SOURCE_BYTES)
        done += period
        if period < SOURCE_BYTES:
            period = done
