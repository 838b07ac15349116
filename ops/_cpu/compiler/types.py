"""The types that a value can have when a kernel runs. There is one object for each, so they compare by identity."""

import functools
from typing import Any

HALVES = ("float16", "bfloat16")
E8M0 = "float8_e8m0fnu"

_FLOAT_TEXTS = {16: "half", 32: "float", 64: "double"}
_CATEGORY_NAMES = {"f": "float", "i": "int", "u": "uint", "b": "bool"}


class Type:
    """A number, or with `lanes` a vector. `category` is f, i, u or b, and `text` is LLVM's name."""

    def __init__(self, category: str, bits: int, lanes: int) -> None:
        self.category = category
        self.bits = bits
        self.lanes = lanes
        element = _FLOAT_TEXTS[bits] if category == "f" else f"i{bits}"
        self.text = f"<{lanes} x {element}>" if lanes else element

    def __repr__(self) -> str:
        element = "bool" if self.category == "b" else f"{_CATEGORY_NAMES[self.category]}{self.bits}"
        return f"{element}x{self.lanes}" if self.lanes else element

    @property
    def suffix(self) -> str:
        """As it stands in the names of LLVM's intrinsics."""
        element = f"{'f' if self.category == 'f' else 'i'}{self.bits}"
        return f"v{self.lanes}{element}" if self.lanes else element

    def of(self, lanes: int) -> "Type":
        """A vector of this number type, or with 0 a scalar."""
        return number(self.category, self.bits, lanes)


@functools.cache
def number(category: str, bits: int, lanes: int) -> Type:
    return Type(category, bits, lanes)


BOOL = number("b", 1, 0)
U8, U16, U32, U64 = (number("u", bits, 0) for bits in (8, 16, 32, 64))
I8, I16, I32, I64 = (number("i", bits, 0) for bits in (8, 16, 32, 64))
F16, F32, F64 = (number("f", bits, 0) for bits in (16, 32, 64))

_STORED = {repr(each): each for each in (U8, I8, I16, I32, I64, F32, F64)} | dict.fromkeys(HALVES, U16)
_STORED |= {"bool": U8, E8M0: U8}


class Pointer(Type):
    """`element` is torch's name for a dtype, or for scratch memory a type or a tuple of types.

    Memory holds the type `stored`, and a read gives `value`. They differ for the floats of under 32 bits.
    """

    def __init__(self, element: Any) -> None:
        super().__init__("p", 64, 0)
        self.text = "ptr"
        self.element = element
        if isinstance(element, str) and element not in _STORED:
            raise TypeError(f"a kernel cannot take {element}")
        self.stored = _STORED.get(element, element)
        self.value = F32 if element in (*HALVES, E8M0) else self.stored
        is_record = isinstance(element, tuple)
        self.item = f"{{{', '.join(field.text for field in element)}}}" if is_record else self.stored.text

    def __repr__(self) -> str:
        return f"*{self.element}"


_pointers = functools.cache(Pointer)


def pointer(element: Any) -> Pointer:
    return _pointers(repr(element) if repr(element) in _STORED else element)


BYTES = pointer("uint8")


def common(left: Type, right: Type) -> Type:
    """What two operands are converted to.

    A scalar takes a vector's type. Scalars meet in int64 or float64, unless both are float32, uint64 or bool.
    """
    if left is right and (left.lanes or left in (F32, U64, BOOL)):
        return left
    categories = (left.category, right.category)
    if "p" not in categories and bool(left.lanes) != bool(right.lanes):
        vector = left if left.lanes else right
        if vector.category == "f" or ("f" not in categories and vector.category != "b") or categories == ("b", "b"):
            return vector
    elif "p" not in categories and not left.lanes and U64 not in (left, right):
        return F64 if "f" in categories else I64
    raise TypeError(f"{left} does not go with {right}")
