"""How a compiled kernel sees a tensor: as a typed pointer to its first element.

`pointer[i]`, `pointer[i] = x` and `pointer + i` work as in C, with no bounds checks. float16 and bfloat16 are read as
float32 and rounded when written, so a kernel never computes in them.
"""

import operator
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, lower_builtin, models, register_model, type_callable, unbox

from . import halves

_STORED = {"float16": types.uint16, "bfloat16": types.uint16, "bool": types.uint8}
_LINE, _LONG = 64, ir.IntType(64)
_NO_MEMORY = "fanout-ops: out of memory for the scratch of a CPU kernel"


class Pointer(types.Type):
    """The type of a tensor argument. `element` is torch's name for the dtype, and `value` is what a read gives.

    Scratch memory may hold any numba type instead.
    """

    def __init__(self, element: str | types.Type) -> None:
        super().__init__(f"Pointer({element})")
        self.element = str(element)
        self.stored = (_STORED.get(element) or getattr(types, element)) if isinstance(element, str) else element
        self.value = types.float32 if element in halves.NAMES else self.stored


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, manager.lookup(pointer.stored).get_data_type().as_pointer())


def _call_data_ptr(c: Any, tensor: Any) -> Any:
    """numba's `call_method` makes the name anew each time, and so misses Python's cache of methods."""
    builder, object_type = c.builder, c.pyapi.pyobj
    name = cgutils.add_global_variable(builder.module, object_type, builder.module.get_unique_name("data_ptr"))
    name.linkage, name.initializer = "internal", object_type(None)
    with builder.if_then(cgutils.is_null(builder, builder.load(name)), likely=False):
        intern = _c_function(builder, "PyUnicode_InternFromString", object_type, cgutils.voidptr_t)
        builder.store(builder.call(intern, [c.context.insert_const_string(builder.module, "data_ptr")]), name)
    parameters = (object_type, object_type.as_pointer(), _LONG, object_type)
    call = _c_function(builder, "PyObject_VectorcallMethod", object_type, *parameters)
    arguments = cgutils.alloca_once_value(builder, tensor)
    return builder.call(call, [builder.load(name), arguments, _LONG(1), object_type(None)])


@unbox(Pointer)
def _unbox(pointer: Pointer, tensor: Any, c: Any) -> NativeValue:
    address = cgutils.alloca_once_value(c.builder, cgutils.voidptr_t(None))
    boxed = _call_data_ptr(c, tensor)
    failed = cgutils.is_null(c.builder, boxed)
    with c.builder.if_then(c.builder.not_(failed)):
        c.builder.store(c.pyapi.long_as_voidptr(boxed), address)
        c.pyapi.decref(boxed)
    return NativeValue(c.builder.bitcast(c.builder.load(address), c.context.get_value_type(pointer)), is_error=failed)


@type_callable(operator.add)
def _type_advance(typing: Any) -> Any:
    return lambda pointer, count: pointer(pointer, types.int64) if isinstance(pointer, Pointer) else None


@lower_builtin(operator.add, Pointer, types.int64)
def _advance(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return builder.gep(args[0], [args[1]])


@type_callable(operator.getitem)
def _type_read(typing: Any) -> Any:
    return lambda pointer, index: pointer.value(pointer, types.int64) if isinstance(pointer, Pointer) else None


@lower_builtin(operator.getitem, Pointer, types.int64)
def _read(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    stored = builder.load(builder.gep(args[0], [args[1]]), align=1)
    return halves.widen(context, builder, stored, signature.args[0].element)


@type_callable(operator.setitem)
def _type_write(typing: Any) -> Any:
    return lambda pointer, index, value: (
        types.none(pointer, types.int64, pointer.value) if isinstance(pointer, Pointer) else None
    )


@lower_builtin(operator.setitem, Pointer, types.int64, types.Any)
def _write(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    stored = halves.narrow(context, builder, args[2], signature.args[0].element)
    builder.store(stored, builder.gep(args[0], [args[1]]), align=1)
    return context.get_dummy_value()


@intrinsic
def retyped(typing: Any, place: Any, like: Pointer) -> Any:
    """An address or any pointer, as a pointer of the type of `like`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return (builder.bitcast if isinstance(place, Pointer) else builder.inttoptr)(args[0], args[1].type)

    return like(place, like), generate


@intrinsic
def address_of(typing: Any, pointer: Pointer) -> Any:
    return types.int64(pointer), lambda context, builder, _, args: builder.ptrtoint(args[0], _LONG)


@intrinsic(prefer_literal=True)
def pointer_to(typing: Any, address: Any, element: types.StringLiteral) -> Any:
    """An address as a pointer to a dtype, which is named by a constant."""
    pointer = Pointer(element.literal_value)
    signature = pointer(types.int64, element)
    return signature, lambda context, builder, _, args: builder.inttoptr(args[0], context.get_value_type(pointer))


@intrinsic
def per_line(typing: Any, pointer: Pointer) -> Any:
    """How many of its elements fill a cache line."""
    return types.int64(pointer), lambda *_: _LONG(8 * _LINE // pointer.stored.bitwidth)


@intrinsic
def allocate(typing: Any, count: Any, like: Any) -> Any:
    """Scratch memory for `count` elements of the type of `like`, a number or a tuple. Give it to `release`."""
    pointer = Pointer(types.unliteral(like))

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        element_bytes = context.get_abi_sizeof(context.get_data_type(pointer.stored))
        size = builder.add(builder.mul(args[0], _LONG(element_bytes)), _LONG(_LINE))
        memory = builder.call(_c_function(builder, "malloc", cgutils.voidptr_t, _LONG), [size])
        with builder.if_then(cgutils.is_null(builder, memory), likely=False):
            context.call_conv.return_user_exc(builder, torch.OutOfMemoryError, (_NO_MEMORY,))
        # It starts on the next cache line, and the byte before it says how far that is. Windows has no `aligned_alloc`.
        skipped = builder.sub(_LONG(_LINE), builder.and_(builder.ptrtoint(memory, _LONG), _LONG(_LINE - 1)))
        start = builder.gep(memory, [skipped])
        builder.store(builder.trunc(skipped, cgutils.int8_t), builder.gep(start, [_LONG(-1)]))
        return builder.bitcast(start, context.get_value_type(pointer))

    return pointer(types.int64, like), generate


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, count: types.IntegerLiteral, like: Any) -> Any:
    """As `allocate` for a constant `count`, until the calling function returns."""
    pointer = Pointer(types.unliteral(like))

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        with builder.goto_entry_block():
            memory = builder.alloca(ir.ArrayType(context.get_data_type(pointer.stored), count.literal_value))
        if count.literal_value > _LINE:  # No vector of a large one should straddle two lines.
            memory.align = _LINE
        return builder.bitcast(memory, context.get_value_type(pointer))

    return pointer(count, like), generate


@intrinsic
def release(typing: Any, pointer: Pointer) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        free = _c_function(builder, "free", ir.VoidType(), cgutils.voidptr_t)
        start = builder.bitcast(args[0], cgutils.voidptr_t)
        skipped = builder.zext(builder.load(builder.gep(start, [_LONG(-1)])), _LONG)
        builder.call(free, [builder.gep(start, [builder.neg(skipped)])])

    return types.none(pointer), generate


def _c_function(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Type) -> ir.Function:
    return cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, arguments), name)
