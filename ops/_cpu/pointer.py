"""How a compiled kernel sees a tensor: as a typed pointer to its first element. Also scratch memory.

`pointer[i]`, `pointer[i] = x` and `pointer + i` work as in C, with no bounds checks. float16, bfloat16 and
float8_e8m0fnu are read as float32 and rounded when written, so a kernel never computes in them.
"""

from typing import Any

from .compiler import access, trees, types
from .compiler.builder import builder
from .compiler.control import abort_if
from .compiler.expressions import is_pointer
from .compiler.types import BYTES, I64
from .compiler.values import Value, call, convert, emit
from .jit import primitive

_LINE = 64
_HEADER = 16  # Before scratch memory stand the address that `malloc` gave, and that of the slot which holds it.


@primitive
def pointer_to(address: Any, element: Any) -> Value:
    """An address or any pointer, as a pointer to a dtype, which is named by a constant."""
    if is_pointer(address):
        return Value(types.pointer(element), address.name)
    return emit(types.pointer(element), f"inttoptr {convert(address, I64)} to ptr")


@primitive
def retyped(address: Any, like: Value) -> Value:
    """An address or any pointer, as a pointer of the type of `like`."""
    return pointer_to(address, like.type.element)


@primitive
def as_stored(pointer: Value) -> Value:
    """Reads 16-bit floats as their bits, which a store to a pointer of the same dtype takes as they are."""
    return pointer_to(pointer, pointer.type.stored) if pointer.type.element in types.HALVES else pointer


@primitive
def address_of(pointer: Value) -> Value:
    return emit(I64, f"ptrtoint {pointer} to i64")


@primitive
def per_line(pointer: Value) -> int:
    """How many of its elements fill a cache line."""
    return 8 * _LINE // pointer.type.stored.bits


def failure_flag() -> Value:
    """Points to the byte that, once set, has the kernel raise for lack of memory."""
    if builder.function.failure is None:
        raise TypeError("an `outline` function can neither allocate nor start threads")
    return builder.function.failure


@primitive
def allocate(count: Any, like: Any) -> Value:
    """Scratch memory for `count` elements of the type of `like`, a number or a tuple. Give it to `release`.

    If the function aborts before that, as when a later allocation fails, the memory is freed.
    """
    result = types.pointer(trees.types_of(like))
    failure = failure_flag()
    slot = Value(BYTES, builder.reserve("ptr"))
    builder.function.stack.append(f"store ptr null, {slot}")
    builder.function.scratch.append(slot)
    memory = call("malloc", BYTES, address_of(Value(result, "null") + count) + _HEADER + _LINE)
    abort_if(address_of(memory) == 0, lambda: builder.add(f"store atomic i8 1, {failure} monotonic, align 1"))
    access.store_as(slot, memory)
    # It starts on the next cache line after its header. Windows has no `aligned_alloc`.
    header = memory + (_LINE - (address_of(memory + _HEADER) & _LINE - 1))
    access.store_as(header, memory)
    access.store_as(header + 8, slot)
    return Value(result, (header + _HEADER).name)


@primitive
def release(pointer: Value) -> None:
    header = Value(BYTES, pointer.name) + -_HEADER
    access.store_as(access.load_as(header + 8, BYTES), Value(BYTES, "null"))
    call("free", None, access.load_as(header, BYTES))


@primitive
def on_stack(count: int, like: Any) -> Value:
    """As `allocate` for a constant `count`, until the calling function returns."""
    if type(count) is not int:
        raise TypeError("on_stack takes a constant count")
    result = types.pointer(trees.types_of(like))
    alignment = f", align {_LINE}" if count > _LINE else ""  # No vector of a large one should straddle two lines.
    return Value(result, builder.reserve(f"[{count} x {result.item}]{alignment}"))
