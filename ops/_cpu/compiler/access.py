"""Reads and writes through pointers. No address needs to be aligned."""

from typing import Any

from . import halves
from .builder import builder
from .types import I64, Type, pointer
from .values import Value, convert, emit


def load_as(address: Value, value_type: Type) -> Value:
    return emit(value_type, f"load {value_type.text}, {address}, align 1")


def store_as(address: Value, value: Value) -> None:
    builder.add(f"store {value}, {address}, align 1")


def _fields(address: Value) -> list[Value]:
    start = f"getelementptr {address.type.item}, {address}, i32 0"
    return [
        emit(pointer(value_type), f"{start}, i32 {position}")
        for position, value_type in enumerate(address.type.element)
    ]


def read(address: Value) -> Any:
    """`address[0]`. A scalar integer is read as an int64, and a 16-bit float as a float32."""
    if isinstance(address.type.element, tuple):
        return tuple(map(read, _fields(address)))
    value = halves.widen(load_as(address, address.type.stored), address.type.element)
    return value if value.type.lanes or value.type.category == "f" else convert(value, I64)


def write(address: Value, value: Any) -> None:
    """`address[0] = value`."""
    if isinstance(address.type.element, tuple):
        for field, part in zip(_fields(address), value, strict=True):
            write(field, part)
    else:
        store_as(address, halves.narrow(convert(value, address.type.value), address.type.element))
