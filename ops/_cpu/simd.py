"""What kernels do with vectors beyond arithmetic: make them, rearrange their lanes, load them and store them."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from . import halves
from .jit import inline, processor_has
from .pointer import Pointer
from .vector import LANES, Vector, convert, splat

_WORD, _LONG = ir.IntType(32), ir.IntType(64)


def _element(like: Any) -> types.Type:
    """The number type of a vector, of what a pointer reads, or of a scalar."""
    return like.value if isinstance(like, Pointer) else getattr(like, "dtype", types.unliteral(like))


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


# Making and reshaping vectors


@intrinsic
def cast(typing: Any, value: Any, like: Any) -> Any:
    """`value`, a vector or a scalar for every lane, as a vector of the number type of `like`."""
    result = Vector(_element(like), getattr(value, "lanes", getattr(like, "lanes", LANES)))
    return result(value, like), lambda context, builder, _, args: convert(context, builder, args[0], value, result)


@intrinsic
def to_bits(typing: Any, vector: Vector) -> Any:
    """The lanes' bit patterns, as signed integers of the same width."""
    result = Vector(types.Integer.from_bitwidth(vector.dtype.bitwidth), vector.lanes)
    return result(vector), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(result))


@intrinsic
def from_bits(typing: Any, bits: Vector) -> Any:
    result = Vector(types.float32 if bits.dtype.bitwidth == 32 else types.float64, bits.lanes)
    return result(bits), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(result))


@intrinsic
def where(typing: Any, mask: Vector, chosen: Any, otherwise: Any) -> Any:
    """As `torch.where`. At least one of the two values is a vector."""
    result = chosen if isinstance(chosen, Vector) else otherwise

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        values = (convert(context, builder, args[side], signature.args[side], result) for side in (1, 2))
        return builder.select(args[0], *values)

    return result(mask, chosen, otherwise), generate


def fused(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
    """`multiply_add`, for other intrinsics."""
    return _call(builder, f"llvm.fmuladd.{_suffix(operands[0].type)}", operands[0].type, *operands)


@intrinsic
def multiply_add(typing: Any, left: Vector, right: Any, addend: Any) -> Any:
    """`left * right + addend`, in one instruction where the processor has it."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        operands = (convert(context, builder, *pair, left) for pair in zip(args, signature.args, strict=True))
        return fused(builder, *operands)

    return left(left, right, addend), generate


def _first_lanes(builder: ir.IRBuilder, count: ir.Value, lanes: int) -> ir.Value:
    capped = builder.select(builder.icmp_signed("<", count, _LONG(lanes)), count, _LONG(lanes))
    numbers = ir.VectorType(_WORD, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, splat(builder, builder.trunc(capped, _WORD), lanes))


@intrinsic(prefer_literal=True)
def lane_numbers(typing: Any, lanes: types.IntegerLiteral) -> Any:
    """0, 1, 2 and so on, in a vector of a constant number of `lanes`."""
    numbers = ir.VectorType(_WORD, lanes.literal_value)(list(range(lanes.literal_value)))
    return Vector(types.int32, lanes.literal_value)(lanes), lambda context, builder, _, args: numbers


@intrinsic
def lane(typing: Any, vector: Vector, index: Any) -> Any:
    return vector.dtype(vector, types.int64), lambda context, builder, _, args: builder.extract_element(*args)


@intrinsic
def total(typing: Any, vector: Vector) -> Any:
    """The sum of the lanes, formed by halves."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        value = args[0]
        while half := value.type.count // 2:
            sides = [ir.VectorType(_WORD, half)(list(range(first, first + half))) for first in (0, half)]
            value = builder.fadd(*(builder.shuffle_vector(value, value, side) for side in sides))
        return builder.extract_element(value, _WORD(0))

    return vector.dtype(vector), generate


@intrinsic(prefer_literal=True)
def swap_lanes(typing: Any, vector: Vector, distance: types.IntegerLiteral) -> Any:
    """Lane `i` takes lane `i ^ distance`: one step of a butterfly reduction."""
    lanes = vector.lanes
    order = ir.VectorType(_WORD, lanes)([(i ^ distance.literal_value) % lanes for i in range(lanes)])
    return vector(vector, distance), lambda context, builder, _, args: builder.shuffle_vector(args[0], args[0], order)


minimum = inline(lambda left, right: where(left < right, left, right))  # With a NaN, these give `right`.
maximum = inline(lambda left, right: where(left > right, left, right))


@inline
def greatest(vector: Any) -> Any:
    """The maximum of `LANES` lanes, in each of them."""
    vector = maximum(vector, swap_lanes(vector, 8))
    vector = maximum(vector, swap_lanes(vector, 4))
    vector = maximum(vector, swap_lanes(vector, 2))
    return maximum(vector, swap_lanes(vector, 1))


@intrinsic
def totals(typing: Any, vectors: Pointer) -> Any:
    """Reads `LANES` vectors, and gives the sum of each in a lane. That takes a third of the work of `total` on each."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        start = builder.bitcast(args[0], ir.VectorType(args[0].type.pointee, LANES).as_pointer())
        rows = [builder.load(builder.gep(start, [_LONG(row)]), align=1) for row in range(LANES)]
        while half := len(rows) // 2:  # Each round merges pairs of rows, and halves the lanes that one sum lies in.
            own, other = ([(i ^ flip) + LANES * bool(i & half) for i in range(LANES)] for flip in (0, half))
            sides = [ir.VectorType(_WORD, LANES)(order) for order in (own, other)]
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.fadd(*(builder.shuffle_vector(*pair, side) for side in sides)) for pair in pairs]
        return rows[0]

    return Vector(vectors.value)(vectors), generate


# Memory


def _load_some(builder: ir.IRBuilder, address: ir.Value, count: ir.Value, vector: ir.VectorType) -> ir.Value:
    if vector.count == 1:
        return builder.load(builder.bitcast(address, vector.as_pointer()), align=1)
    if vector.element == ir.IntType(16):  # AVX2 masks no element under 32 bits: move pairs, and the last by itself.
        pairs = _load_some(builder, address, builder.lshr(count, _LONG(1)), ir.VectorType(_WORD, vector.count // 2))
        last = builder.sub(count, _LONG(1))
        tail = splat(builder, builder.load(builder.gep(address, [last]), align=1), vector.count)
        return builder.select(_first_lanes(builder, last, vector.count), builder.bitcast(pairs, vector), tail)
    pointer, mask = builder.bitcast(address, vector.as_pointer()), _first_lanes(builder, count, vector.count)
    return _call(builder, f"llvm.masked.load.{_suffix(vector)}.p0", vector, pointer, _WORD(1), mask, vector(None))


def _store_some(builder: ir.IRBuilder, address: ir.Value, count: ir.Value, value: ir.Value) -> None:
    if value.type.count == 1:
        builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)
        return
    if value.type.element == ir.IntType(16):
        pairs = builder.bitcast(value, ir.VectorType(_WORD, value.type.count // 2))
        _store_some(builder, address, builder.lshr(count, _LONG(1)), pairs)
        last = builder.sub(count, _LONG(1))
        builder.store(builder.extract_element(value, last), builder.gep(address, [last]), align=1)
        return
    pointer, mask = builder.bitcast(address, value.type.as_pointer()), _first_lanes(builder, count, value.type.count)
    _call(builder, f"llvm.masked.store.{_suffix(value.type)}.p0", ir.VoidType(), value, pointer, _WORD(1), mask)


@intrinsic(prefer_literal=True)
def load_lanes(typing: Any, pointer: Pointer, count: Any, lanes: types.IntegerLiteral) -> Any:
    """Reads `min(count, lanes)` elements, and at least one. `lanes` is a constant, and the others hold any numbers."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        address, count = args[:2]
        vector = context.get_value_type(Vector(pointer.stored, lanes.literal_value))
        slot = cgutils.alloca_once(builder, vector)
        with builder.if_else(builder.icmp_signed(">=", count, _LONG(vector.count)), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(builder.bitcast(address, vector.as_pointer()), align=1), slot)
            with part:
                builder.store(_load_some(builder, address, count, vector), slot)
        return halves.widen(context, builder, builder.load(slot), pointer.element)

    return Vector(pointer.value, lanes.literal_value)(pointer, types.int64, lanes), generate


load = inline(lambda pointer, count: load_lanes(pointer, count, LANES))


def _encode(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: Any, pointer: Pointer) -> ir.Value:
    if getattr(kind, "dtype", None) == pointer.stored:
        return value
    converted = convert(context, builder, value, kind, Vector(pointer.value, getattr(kind, "lanes", LANES)))
    return halves.narrow(context, builder, converted, pointer.element)


@intrinsic
def encoded(typing: Any, value: Vector, pointer: Pointer) -> Any:
    """`value` as `pointer` would hold it. Storing that converts nothing more, which pays if it is stored often."""
    signature = Vector(pointer.stored, value.lanes)(value, pointer)
    return signature, lambda context, builder, _, args: _encode(context, builder, args[0], value, pointer)


@intrinsic
def rounded(typing: Any, value: Vector, pointer: Pointer) -> Any:
    """`value` as it would be read back from `pointer`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return halves.widen(context, builder, _encode(context, builder, args[0], value, pointer), pointer.element)

    return Vector(pointer.value, value.lanes)(value, pointer), generate


@intrinsic
def store(typing: Any, pointer: Pointer, value: Any, count: Any) -> Any:
    """Writes the first `count` lanes, at most all and at least one, converted to the pointer's type."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        address, _, count = args
        stored = _encode(context, builder, args[1], value, pointer)
        with builder.if_else(builder.icmp_signed(">=", count, _LONG(stored.type.count)), likely=True) as (whole, part):
            with whole:
                builder.store(stored, builder.bitcast(address, stored.type.as_pointer()), align=1)
            with part:
                _store_some(builder, address, count, stored)

    return types.none(pointer, value, types.int64), generate


@intrinsic
def stream(typing: Any, pointer: Pointer, value: Vector) -> Any:
    """Writes a whole vector past the caches, so that its lines are not read first. Its address must be aligned."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        stored = _encode(context, builder, args[1], value, pointer)
        alignment = min(value.lanes * pointer.stored.bitwidth // 8, 64)
        write = builder.store(stored, builder.bitcast(args[0], stored.type.as_pointer()), align=alignment)
        write.set_metadata("nontemporal", builder.module.add_metadata([_WORD(1)]))

    return types.none(pointer, value), generate


@intrinsic
def end_streaming(typing: Any) -> Any:
    """Makes what this thread has streamed visible to the others."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        if processor_has("sse"):  # LLVM's own fence may be a locked instruction, which AMD does not order these by.
            _call(builder, "llvm.x86.sse.sfence", ir.VoidType())
        else:
            builder.fence("seq_cst")

    return types.none(), generate


@intrinsic(prefer_literal=True)
def load_repeated(typing: Any, pointer: Pointer, period: types.IntegerLiteral, lanes: types.IntegerLiteral) -> Any:
    """Reads `period` elements, and repeats them over `lanes` lanes. Both are constants."""
    count = period.literal_value
    order = ir.VectorType(_WORD, lanes.literal_value)([i % count for i in range(lanes.literal_value)])

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        short = ir.VectorType(context.get_value_type(pointer.stored), count)
        value = builder.load(builder.bitcast(args[0], short.as_pointer()), align=1)
        value = halves.widen(context, builder, value, pointer.element)
        return builder.shuffle_vector(value, value, order)

    return Vector(pointer.value, lanes.literal_value)(pointer, period, lanes), generate


@intrinsic(prefer_literal=True)
def store_first(typing: Any, pointer: Pointer, value: Vector, count: types.IntegerLiteral) -> Any:
    """`store` for a constant `count`, which needs no mask."""
    first = ir.VectorType(_WORD, count.literal_value)(list(range(count.literal_value)))

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        converted = convert(context, builder, args[1], value, Vector(pointer.value, value.lanes))
        stored = halves.narrow(context, builder, builder.shuffle_vector(converted, converted, first), pointer.element)
        builder.store(stored, builder.bitcast(args[0], stored.type.as_pointer()), align=1)

    return types.none(pointer, value, count), generate


@intrinsic
def transpose(typing: Any, target: Pointer, target_stride: Any, source: Pointer, source_stride: Any) -> Any:
    """Copies a square of `LANES` by `LANES` elements, mirrored, to a `target` of the type that `source` reads as."""
    half, lanes = LANES // 2, ir.VectorType(_WORD, LANES)
    orders = [lanes([first + i // 2 + i % 2 * LANES for i in range(LANES)]) for first in (0, half)]

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        def lines(pointer: ir.Value, stride: ir.Value) -> list[ir.Value]:
            line = ir.VectorType(pointer.type.pointee, LANES).as_pointer()
            return [builder.bitcast(builder.gep(pointer, [builder.mul(stride, _LONG(i))]), line) for i in range(LANES)]

        rows = [halves.widen(context, builder, builder.load(at, align=1), source.element) for at in lines(*args[2:])]
        for _ in range(half.bit_length()):  # Each round of interleaving swaps one bit of the row and of the column.
            rows = [builder.shuffle_vector(rows[i], rows[i + half], order) for i in range(half) for order in orders]
        for row, at in zip(rows, lines(*args[:2]), strict=True):
            builder.store(row, at, align=1)

    return types.none(target, types.int64, source, types.int64), generate


@intrinsic
def prefetch(typing: Any, pointer: Pointer) -> Any:
    """Asks for a cache line ahead of its use. It is a hint, harmless at any address."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        address = builder.bitcast(args[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _WORD(0), _WORD(3), _WORD(1))

    return types.none(pointer), generate
