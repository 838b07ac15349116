"""SIMD vectors, of `LANES` numbers unless a kernel asks for more: making, rearranging, loading and storing them.

LLVM's own vectoriser gives up on short loops, NaN-aware comparisons and 16-bit floats. With these a kernel says what it
wants, and LLVM only splits each vector into the processor's registers. Python's operators work lane by lane; a scalar
operand takes the vector's element type, and a comparison gives a vector of booleans.
"""

from typing import Any

from .compiler import halves
from .compiler.access import load_as, store_as
from .compiler.builder import builder
from .compiler.control import choose
from .compiler.types import BOOL, I32, I64, Pointer, Type, number
from .compiler.values import Value, bitcast, call, constant, convert, emit, extreme, select, shuffled, type_of
from .jit import primitive, processor_has

LANES = 16


# Making and reshaping vectors


@primitive
def cast(value: Any, like: Any) -> Value:
    """`value`, a vector or a scalar for every lane, as a vector of the number type of `like`, or of what that reads."""
    value_type = type_of(like)
    element = value_type.value if isinstance(value_type, Pointer) else value_type
    return convert(value, element.of(type_of(value).lanes or value_type.lanes or LANES))


@primitive
def to_bits(vector: Value) -> Value:
    """The lanes' bit patterns, as signed integers of the same width."""
    return bitcast(vector, number("i", vector.type.bits, vector.type.lanes))


@primitive
def from_bits(bits: Value) -> Value:
    return bitcast(bits, number("f", bits.type.bits, bits.type.lanes))


@primitive
def where(mask: Value, chosen: Any, otherwise: Any) -> Value:
    """As `torch.where`. At least one of the two values is a vector."""
    result = type_of(chosen if type_of(chosen).lanes else otherwise)
    if mask.type is not BOOL.of(result.lanes):
        raise TypeError(f"{mask.type} is no mask for {result}")
    return select(mask, chosen, otherwise, result)


@primitive
def opaque(vector: Value) -> Value:
    """The vector itself, at no cost. LLVM rewrites no expression across it, so it keeps a form that is quicker."""
    floats = number("f", vector.type.bits, vector.type.lanes)
    return bitcast(call(f"llvm.arithmetic.fence.{floats.suffix}", floats, bitcast(vector, floats)), vector.type)


@primitive
def multiply_add(left: Value, right: Any, addend: Any) -> Value:
    """`left * right + addend`, in one instruction where the processor has it."""
    value_type = left.type
    return call(
        f"llvm.fmuladd.{value_type.suffix}", value_type, left, convert(right, value_type), convert(addend, value_type)
    )


@primitive
def lane_numbers(lanes: int, period: int = 1) -> Value:
    """0, 1, 2 and so on, each in `period` lanes of a vector of so many `lanes`. Both are constants."""
    return constant([i // period for i in range(lanes)], I32.of(lanes))


@primitive
def lane(vector: Value, index: Any) -> Value:
    return emit(vector.type.of(0), f"extractelement {vector}, {convert(index, I64)}")


@primitive
def look_up(table: Value, indices: Value) -> Value:
    """Lane `i` takes lane `indices[i]` of `table`, one by one. A caller that knows an instruction for it uses that."""
    result = table
    for position in range(table.type.lanes):
        result = emit(table.type, f"insertelement {result}, {lane(table, lane(indices, position))}, i32 {position}")
    return result


def _reduced_to(vector: Value, lanes: int) -> Value:
    """Adds a vector's halves, for as long as they have at least so many `lanes`."""
    while (half := vector.type.lanes // 2) >= lanes:
        vector = shuffled(vector, vector, range(half)) + shuffled(vector, vector, range(half, 2 * half))
    return vector


@primitive
def total(vector: Value) -> Value:
    """The horizontal sum of the lanes, as a tree."""
    return lane(_reduced_to(vector, 1), 0)


@primitive
def may_hold_nan(vector: Value) -> Value:
    """True if a lane is NaN. It looks at sums of lanes, so infinities of both signs can make it true too."""
    sums = _reduced_to(vector, 8)
    return call(f"llvm.vector.reduce.or.v{sums.type.lanes}i1", BOOL, sums != sums)


@primitive
def four_totals(*vectors: Value) -> Value:
    """The horizontal sums of four vectors of 4 or more lanes, as one vector. That is half the work of `total`s."""

    def pair_sums(first: Value, second: Value) -> Value:
        """No lane leaves its group of four, within which shuffles are quick."""
        lanes = first.type.lanes
        even = [group + lane for group in range(0, lanes, 4) for lane in (0, 2, lanes, lanes + 2)]
        return shuffled(first, second, even) + shuffled(first, second, [lane + 1 for lane in even])

    rows = [_reduced_to(vector, 8) for vector in vectors]
    return _reduced_to(pair_sums(pair_sums(*rows[:2]), pair_sums(*rows[2:])), 4)


@primitive
def swap_lanes(vector: Value, distance: int, period: int = 1) -> Value:
    """In groups of `period` lanes, group `i` takes group `i ^ distance`: one step of a butterfly reduction."""
    lanes = vector.type.lanes
    return shuffled(vector, vector, [((i // period ^ distance) * period + i % period) % lanes for i in range(lanes)])


@primitive
def minimum(left: Any, right: Any) -> Value:
    """With a NaN, this and `maximum` give `right`."""
    return where(left < right, left, right)


@primitive
def maximum(left: Any, right: Any) -> Value:
    return where(left > right, left, right)


@primitive
def greatest(vector: Value) -> Value:
    """The maximum of `LANES` lanes, in each of them."""
    for distance in (8, 4, 2, 1):
        vector = maximum(vector, swap_lanes(vector, distance))
    return vector


@primitive
def totals(vectors: Value) -> Value:
    """Reads `LANES` vectors, and gives the sum of each in a lane. That takes a third of the work of `total` on each."""
    rows = [load(vectors + row * LANES, LANES) for row in range(LANES)]
    while half := len(rows) // 2:  # Each round merges pairs of rows, and halves the lanes that one sum lies in.
        own, other = ([(i ^ flip) + LANES * bool(i & half) for i in range(LANES)] for flip in (0, half))
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [shuffled(first, second, own) + shuffled(first, second, other) for first, second in pairs]
    return rows[0]


# Memory


def _first_lanes(count: Any, lanes: int) -> Value:
    return lane_numbers(lanes) < extreme("min", count, lanes)


def _load_some(pointer: Value, count: Any, value_type: Type) -> Value:
    if value_type.lanes == 1:
        return load_as(pointer, value_type)
    if value_type.bits == 16:  # AVX2 masks no element under 32 bits: move pairs, and the last by itself.
        pairs = _load_some(pointer, count >> 1, I32.of(value_type.lanes // 2))
        last = load_as(pointer + (count - 1), value_type.of(0))
        return where(_first_lanes(count - 1, value_type.lanes), bitcast(pairs, value_type), last)
    mask = _first_lanes(count, value_type.lanes)
    return call(
        f"llvm.masked.load.{value_type.suffix}.p0", value_type, pointer, constant(1, I32), mask, constant(0, value_type)
    )


def _store_some(pointer: Value, count: Any, value: Value) -> None:
    value_type = value.type
    if value_type.lanes == 1:
        store_as(pointer, value)
    elif value_type.bits == 16:
        _store_some(pointer, count >> 1, bitcast(value, I32.of(value_type.lanes // 2)))
        store_as(pointer + (count - 1), lane(value, count - 1))
    else:
        mask = _first_lanes(count, value_type.lanes)
        call(f"llvm.masked.store.{value_type.suffix}.p0", None, value, pointer, constant(1, I32), mask)


@primitive
def load_lanes(pointer: Value, count: Any, lanes: int) -> Value:
    """Reads `min(count, lanes)` elements, and at least one. `lanes` is a constant, and the others hold any numbers."""
    value_type = pointer.type.stored.of(lanes)
    is_full = count >= lanes
    value = choose(
        is_full, lambda: load_as(pointer, value_type), lambda: _load_some(pointer, count, value_type), likely=True
    )
    return halves.widen(value, pointer.type.element)


@primitive
def load(pointer: Value, count: Any) -> Value:
    return load_lanes(pointer, count, LANES)


@primitive
def encoded(value: Any, pointer: Value) -> Value:
    """`value` as `pointer` would hold it. Storing that converts nothing more, which pays if it is stored often."""
    value_type = type_of(value)
    if value_type.lanes and value_type.of(0) is pointer.type.stored:
        return value
    return halves.narrow(convert(value, pointer.type.value.of(value_type.lanes or LANES)), pointer.type.element)


@primitive
def rounded(value: Value, pointer: Value) -> Value:
    """`value` as it would be read back from `pointer`."""
    return halves.widen(encoded(value, pointer), pointer.type.element)


@primitive
def store(pointer: Value, value: Any, count: Any) -> None:
    """Writes the first `count` lanes, at most all and at least one, converted to the pointer's type."""
    stored = encoded(value, pointer)
    is_full = count >= stored.type.lanes
    choose(is_full, lambda: store_as(pointer, stored), lambda: _store_some(pointer, count, stored), likely=True)


@primitive
def stream(pointer: Value, value: Value) -> None:
    """A non-temporal store of a full vector, so that its lines are not read first. Its address must be aligned."""
    stored = encoded(value, pointer)
    alignment = min(stored.type.lanes * stored.type.bits // 8, 64)
    builder.add(f"store {stored}, {pointer}, align {alignment}, !nontemporal !{{i32 1}}")


@primitive
def end_streaming() -> None:
    """A store fence: it makes this thread's non-temporal stores visible to the others."""
    if processor_has("sse"):  # LLVM's own fence may be a locked instruction, which AMD does not order these by.
        call("llvm.x86.sse.sfence", None)
    else:
        builder.add("fence seq_cst")


@primitive
def load_repeated(pointer: Value, period: int, lanes: int) -> Value:
    """Reads `period` elements, and repeats them over `lanes` lanes. Both are constants."""
    value = load_lanes(pointer, period, period)
    return shuffled(value, value, [i % period for i in range(lanes)])


@primitive
def store_first(pointer: Value, value: Value, count: int) -> None:
    """`store` for a constant `count`, which needs no mask."""
    store(pointer, shuffled(value, value, range(count)), count)


@primitive
def transpose(target: Value, target_stride: Any, source: Value, source_stride: Any) -> None:
    """Copies a square of `LANES` by `LANES` elements, mirrored, to a `target` of the type that `source` reads as."""
    half = LANES // 2
    orders = [[first + i // 2 + i % 2 * LANES for i in range(LANES)] for first in (0, half)]
    rows = [load(source + source_stride * row, LANES) for row in range(LANES)]
    for _ in range(half.bit_length()):  # Each round of interleaving swaps one bit of the row and of the column.
        rows = [shuffled(rows[i], rows[i + half], order) for i in range(half) for order in orders]
    for row, value in enumerate(rows):
        store_as(target + target_stride * row, value)


@primitive
def prefetch(pointer: Value) -> None:
    """Asks for a cache line ahead of its use. It is a hint, harmless at any address."""
    call("llvm.prefetch.p0", None, pointer, *[constant(flag, I32) for flag in (0, 3, 1)])  # To read, to keep, data.
