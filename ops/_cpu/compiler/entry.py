"""The C function through which Python calls a kernel. It unpacks the arguments, and lets go of the GIL."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from . import access, trees
from .builder import builder
from .control import Definition, abort_if
from .expressions import NUMBER_TYPES, negated
from .source import CompileError
from .statements import trace
from .types import BOOL, BYTES, F64, I64, U8, Pointer, Type, pointer
from .values import Value, call, constant, convert, emit, type_of

NAME = "kernel"
OBJECTS = ("data_ptr", torch.OutOfMemoryError, "fanout-ops: out of memory for the scratch of a CPU kernel", None)
"""The `self` of each entry. Code that holds no address can be stored."""

_METHOD, _ERROR, _MESSAGE, _NONE = range(len(OBJECTS))
_OBJECT = BYTES


def signature_of(arg: Any) -> Any:
    """The types of an argument. `None` and strategies stand for themselves, and a bool is passed as 0 or 1."""
    if isinstance(arg, tuple):
        return tuple(map(signature_of, arg))
    if isinstance(arg, torch.Tensor):
        return pointer(str(arg.dtype).removeprefix("torch."))
    if isinstance(arg, int | float):
        return I64 if isinstance(arg, int) else F64
    return NUMBER_TYPES.get(type(arg), arg)


def module_text(function: FunctionType, signature: tuple[Any, ...]) -> tuple[str, set[str]]:
    """LLVM's text for a kernel, whose METH_FASTCALL function is `NAME`, and the modules that it was traced from."""

    def entry(objects: Value, args: Value, _: Value) -> Value:
        boxed = [access.load_as(args + 8 * position, _OBJECT) for position in range(len(signature))]
        return _run(function, _unpacked(signature, boxed), lambda position: _item(objects, position))

    builder.reset()
    Definition(NAME, [_OBJECT, BYTES, I64], entry, is_entry=True)
    return builder.text(), builder.modules


def _item(boxed: Value, position: int) -> Value:
    return call("PyTuple_GetItem", _OBJECT, boxed, constant(position, I64))


def _is_null(address: Value) -> Value:
    return emit(BOOL, f"icmp eq {address}, null")


def _unpacked(signature: tuple[Any, ...], boxed: list[Value]) -> tuple[Any, ...]:
    """Each number as a value, and each tensor still as its object."""

    def unpack(value_type: Any, item: Value) -> Any:
        if isinstance(value_type, tuple):
            return _unpacked(value_type, [_item(item, position) for position in range(len(value_type))])
        if isinstance(value_type, Pointer):
            return Value(value_type, item.name)
        if not isinstance(value_type, Type):
            return value_type
        is_float = value_type.category == "f"
        return convert(
            call("PyFloat_AsDouble", F64, item) if is_float else call("PyLong_AsLongLong", I64, item), value_type
        )

    return tuple(map(unpack, signature, boxed))


def _data_pointer(tensor: Value, method: Value) -> Value:
    arguments = Value(BYTES, builder.reserve("ptr"))
    access.store_as(arguments, tensor)
    boxed = call("PyObject_VectorcallMethod", _OBJECT, method, arguments, constant(1, I64), Value(_OBJECT, "null"))
    abort_if(_is_null(boxed))
    address = call("PyLong_AsVoidPtr", tensor.type, boxed)
    call("Py_DecRef", None, boxed)
    return address


def _run(function: FunctionType, args: tuple[Any, ...], objects: Callable[[int], Value]) -> Value:
    abort_if(negated(_is_null(call("PyErr_Occurred", _OBJECT))))
    method = objects(_METHOD)
    values = [_data_pointer(value, method) if value.type.category == "p" else value for value in trees.values_in(args)]

    def body(failure: Value, *parameters: Value) -> Any:
        builder.function.failure = failure
        return trace(function, trees.with_values(args, parameters))

    definition = Definition("body", [BYTES, *(value.type for value in values)], body)
    failure = Value(BYTES, builder.reserve(U8.text))
    access.write(failure, 0)
    thread = call("PyEval_SaveThread", BYTES)
    result = definition(failure, *values)
    call("PyEval_RestoreThread", None, thread)
    abort_if(access.read(failure) != 0, lambda: call("PyErr_SetObject", None, objects(_ERROR), objects(_MESSAGE)))
    if result is None:
        none = objects(_NONE)
        call("Py_IncRef", None, none)
        return none
    if type_of(result) is not BOOL:
        raise CompileError(function.__code__, function.__code__.co_firstlineno, "a kernel returns a bool or nothing")
    return call("PyBool_FromLong", _OBJECT, convert(result, I64))
