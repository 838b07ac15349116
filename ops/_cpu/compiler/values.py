"""Values that are known only when the kernel runs. Python's operators on them emit instructions.

No operator leaves LLVM anything undefined: integers wrap, a shift may pass the width, and `x // 0` is 0, as in numpy.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

from .builder import builder
from .types import BOOL, F64, I32, I64, U64, Pointer, Type, common

_Operator = Callable[[Any, Any], Any]

_CONSTANT_TYPES: dict[type, Type] = {bool: BOOL, int: I64, float: F64}


def type_of(value: Any) -> Any:
    """Of a `Value` or a constant number. Any other constant has none."""
    return value.type if type(value) is Value else _CONSTANT_TYPES.get(type(value))


def common_type(left: Any, right: Any) -> Type:
    for operand in (left, right):
        if type_of(operand) is None:
            raise TypeError(f"expected a number or a vector, got {type(operand).__name__}")
    return common(type_of(left), type_of(right))


def emit(result: Type, instruction: str) -> Value:
    return Value(result, builder.assign(instruction))


def call(name: str, result: Type | None, *args: Value) -> Any:
    """Calls an intrinsic of LLVM, or a C function that the process has."""
    returned = result.text if result else "void"
    builder.declarations[name] = f"declare {returned} @{name}({', '.join(arg.type.text for arg in args)})"
    instruction = f"call {returned} @{name}({', '.join(map(str, args))})"
    return emit(result, instruction) if result else builder.add(instruction)


# Constants and conversions


def _literal(number: float, element: Type) -> str:
    if element.category == "f":  # LLVM writes a float32 with the bits of the float64 that equals it.
        rounded = ctypes.c_float(number).value if element.bits == 32 else float(number)
        return f"0x{struct.pack('>d', rounded).hex()}"
    if element.category == "b":
        return "true" if number else "false"
    least = -(1 << element.bits - 1) if element.category == "i" else 0
    if not least <= number < least + (1 << element.bits):
        raise OverflowError(f"{number} does not fit {element.of(0)}")
    return str(int(number))


def constant(numbers: Any, result: Type) -> Value:
    """A number, for every lane, or a list with one for each."""
    element = result.of(0).text
    if isinstance(numbers, list):
        return Value(result, f"<{', '.join(f'{element} {_literal(each, result)}' for each in numbers)}>")
    literal = _literal(numbers, result)
    return Value(result, f"splat ({element} {literal})" if result.lanes else literal)


def convert(value: Any, new: Type) -> Value:
    """As a cast in C. A scalar goes to every lane of a vector."""
    old = type_of(value)
    if old is new and type(value) is Value:
        return value
    if old is None or "p" in (old.category, new.category) or (old.lanes and old.lanes != new.lanes):
        raise TypeError(f"cannot convert {old or type(value).__name__} to {new}")
    if type(value) is not Value:
        return constant(value, new)
    if new.lanes and not old.lanes:
        single = emit(new, f"insertelement {new.text} poison, {convert(value, new.of(0))}, i32 0")
        return emit(new, f"shufflevector {single}, {single}, <{new.lanes} x i32> zeroinitializer")
    if old.text == new.text:
        return Value(new, value.name)
    if new.category == "b":
        return value != 0
    if old.category == "f" and new.category != "f":  # A float out of range gives some integer, and not LLVM's poison.
        truncated = emit(new, f"fpto{'s' if new.category == 'i' else 'u'}i {value} to {new.text}")
        return emit(new, f"freeze {truncated}")
    if old.category == "f":
        how = "fpext" if new.bits > old.bits else "fptrunc"
    elif new.category == "f":
        how = "sitofp" if old.category == "i" else "uitofp"
    else:
        how = "trunc" if new.bits < old.bits else "sext" if old.category == "i" else "zext"
    return emit(new, f"{how} {value} to {new.text}")


def bitcast(value: Value, new: Type) -> Value:
    return emit(new, f"bitcast {value} to {new.text}")


def shuffled(first: Value, second: Value, order: Sequence[int]) -> Value:
    """Lane `i` takes lane `order[i]` of the two vectors laid end to end."""
    lanes = constant(list(order), I32.of(len(order)))
    return emit(first.type.of(len(order)), f"shufflevector {first}, {second}, {lanes}")


def select(mask: Value, chosen: Any, otherwise: Any, result: Type) -> Value:
    return emit(result, f"select {mask}, {convert(chosen, result)}, {convert(otherwise, result)}")


# Operators


def _apply(instruction: str, left: Any, right: Any, operands: Type, result: Type | None = None) -> Value:
    return emit(result or operands, f"{instruction} {convert(left, operands)}, {convert(right, operands).name}")


def _number_type(left: Any, right: Any, categories: str) -> Type:
    """The common type, which must be of one of `categories`. Scalar bools count as 0 and 1."""
    operands = common_type(left, right)
    operands = I64 if operands is BOOL and "b" not in categories else operands
    if operands.category not in categories:
        raise TypeError(f"this operator does not take {operands}")
    return operands


def _arithmetic(name: str, neutral: int) -> _Operator:
    def apply(left: Any, right: Any) -> Value:
        if name == "add" and isinstance(type_of(left), Pointer):
            return _advance(left, right)
        operands = _number_type(left, right, "fiu")
        if operands.category == "f":
            return _apply(f"f{name}", left, right, operands)
        is_neutral = type(right) is int and right == neutral
        return convert(left, operands) if is_neutral else _apply(name, left, right, operands)

    return apply


def _advance(pointer: Value, count: Any) -> Value:
    if _number_type(count, 0, "i").lanes:
        raise TypeError("a pointer takes a scalar")
    if type(count) is int and count == 0:
        return pointer
    return emit(pointer.type, f"getelementptr {pointer.type.item}, {pointer}, {convert(count, I64)}")


def _bitwise(name: str) -> _Operator:
    return lambda left, right: _apply(name, left, right, _number_type(left, right, "iub"))


def _shift(is_left: bool) -> _Operator:
    def apply(value: Any, count: Any) -> Value:
        operands = _number_type(value, count, "iu")
        instruction = "shl" if is_left else "ashr" if operands.category == "i" else "lshr"
        most = operands.bits - 1
        if type(count) is not Value:
            if not 0 <= count <= most:
                raise ValueError(f"cannot shift {operands} by {count}")
            return _apply(instruction, value, count, operands) if count else convert(value, operands)
        counts = count.type if count.type.lanes else U64
        is_within = _apply("icmp ule", count, most, counts, BOOL.of(counts.lanes))
        shifted = _apply(instruction, value, select(is_within, count, most, counts), operands)
        if instruction == "ashr":
            return shifted
        return shifted & convert(-convert(is_within, I64.of(counts.lanes)), operands)  # A `select` might branch.

    return apply


def _true_divide(left: Any, right: Any) -> Value:
    operands = F64 if common_type(left, right) in (I64, BOOL) else _number_type(left, right, "f")
    return _apply("fdiv", left, right, operands)


def _divmod(left: Any, right: Any) -> tuple[Value, Value]:
    if (operands := _number_type(left, right, "i")) is not I64:
        raise TypeError(f"this operator does not take {operands}")
    if type(right) is int and right > 0 and right.bit_count() == 1:
        return convert(left, I64) >> right.bit_length() - 1, convert(left, I64) & right - 1
    may_trap = _apply("icmp ule", convert(right, I64) + 1, 1, I64, BOOL)  # For 0, and for -1 under the least integer.
    divisor = select(may_trap, 1, right, I64)
    quotient = _apply("sdiv", left, divisor, I64)
    rest = _apply("srem", left, divisor, I64)
    was_rounded_up = (rest != 0) & (rest ^ divisor < 0)
    quotient = select(may_trap, convert(left, I64) * right, quotient - was_rounded_up, I64)
    return quotient, select(was_rounded_up, rest + divisor, rest, I64)


def _comparison(name: str) -> _Operator:
    def apply(left: Any, right: Any) -> Value:
        operands = common_type(left, right)
        if operands.category == "f":
            instruction = "fcmp une" if name == "ne" else f"fcmp o{name}"
        else:
            sign = "" if name in ("eq", "ne") else "s" if operands.category == "i" else "u"
            instruction = f"icmp {sign}{name}"
        return _apply(instruction, left, right, operands, BOOL.of(operands.lanes))

    return apply


def _both_ways(operator: _Operator) -> tuple[Any, Any]:
    return operator, lambda right, left: operator(left, right)


class Value:
    """A number, vector or pointer. `name` is a register or a literal, and `str` gives it as an operand."""

    __slots__ = ("name", "type")

    def __init__(self, type: Type, name: str) -> None:
        self.type: Any = type
        self.name = name

    def __str__(self) -> str:
        return f"{self.type.text} {self.name}"

    def __repr__(self) -> str:
        return repr(self.type)

    def __bool__(self) -> bool:
        raise TypeError("expected a constant, got a value that is known only when the kernel runs")

    def __neg__(self) -> Value:
        return emit(self.type, f"fneg {self}") if self.type.category == "f" else 0 - self

    def __invert__(self) -> Value:
        if not self.type.lanes and self.type is not U64:
            return self ^ -1
        return self ^ {"b": True, "u": (1 << self.type.bits) - 1}.get(self.type.category, -1)

    __add__, __radd__ = _both_ways(_arithmetic("add", 0))
    __sub__, __rsub__ = _both_ways(_arithmetic("sub", 0))
    __mul__, __rmul__ = _both_ways(_arithmetic("mul", 1))
    __truediv__, __rtruediv__ = _both_ways(_true_divide)
    __divmod__, __rdivmod__ = _both_ways(_divmod)
    __floordiv__, __rfloordiv__ = _both_ways(lambda left, right: _divmod(left, right)[0])
    __mod__, __rmod__ = _both_ways(lambda left, right: _divmod(left, right)[1])
    __and__, __rand__ = _both_ways(_bitwise("and"))
    __or__, __ror__ = _both_ways(_bitwise("or"))
    __xor__, __rxor__ = _both_ways(_bitwise("xor"))
    __lshift__, __rlshift__ = _both_ways(_shift(is_left=True))
    __rshift__, __rrshift__ = _both_ways(_shift(is_left=False))
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_comparison, ("eq", "ne", "lt", "le", "gt", "ge"))


def extreme(name: str, left: Any, right: Any) -> Any:
    """Python's `min` or `max`, which give `left` unless `right` beats it."""
    if type(left) is not Value and type(right) is not Value:
        return min(left, right) if name == "min" else max(left, right)
    result = common_type(left, right)
    left = convert(left, result)
    right = convert(right, result)
    if result.category == "f":
        return select(right < left if name == "min" else right > left, right, left, result)
    return call(f"llvm.{'s' if result.category == 'i' else 'u'}{name}.{result.suffix}", result, left, right)


def absolute(value: Any) -> Any:
    if type(value) is not Value:
        return abs(value)
    if value.type.category == "f":
        return call(f"llvm.fabs.{value.type.suffix}", value.type, value)
    return value if value.type.category == "u" else extreme("max", value, -value)
