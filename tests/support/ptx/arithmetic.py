"""The instructions that compute registers from registers, on arrays that broadcast to `[blocks, warps, 32]`.

A rule's pattern matches the whole opcode, so an unknown modifier is as unknown as an unknown instruction.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from .floats import ROUNDINGS, Array, decode, encode, fused

Meaning = tuple[list[str], Callable[..., Any]]  # The types of the sources, of which the last repeats, and a function.

_INT = r"([bsu](?:16|32|64))"
_FLOAT = r"(b?f16|f32|f64)"
_PACKED = r"(b?f16(?:x2)?|f32|f64)"
_ORDERS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
_ORDERS |= {"ge": np.greater_equal, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_PLAIN: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "sqrt": np.sqrt}
_PLAIN |= {"min": np.minimum, "max": np.maximum, "neg": np.negative, "abs": np.abs, "rcp": np.reciprocal}
_PLAIN |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}
_PLAIN |= {"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "rsqrt": lambda a: a**-0.5}
_RULES: list[tuple[re.Pattern[str], Callable[..., Meaning | None]]] = []


def rule(pattern: str) -> Callable[[Any], None]:
    return lambda make: _RULES.append((re.compile(pattern), make))


def meaning(opcode: str) -> Meaning | None:
    return next((make(*found.groups()) for pattern, make in _RULES if (found := pattern.fullmatch(opcode))), None)


@functools.cache
def dtype_of(ptx_type: str) -> np.dtype:
    """How a register of a PTX type is handed to a rule. Floats come as their bits."""
    if ptx_type == "pred":
        return np.dtype(bool)
    bits = int(re.findall(r"\d+", ptx_type)[0]) * (2 if ptx_type.endswith("x2") else 1)
    return np.dtype(f"{'i' if ptx_type[0] == 's' else 'u'}{bits // 8}")


# Integers and bits


@rule(r"(add|sub|min|max|neg|abs|and|or|xor|not)\.([bsu](?:16|32|64)|pred)")
def _plain(name: str, ptx_type: str) -> Meaning:
    return [ptx_type], _PLAIN[name]


@rule(r"(min|max)\.relu\.s32")
def _not_negative(name: str) -> Meaning:
    return ["s32"], lambda a, b: np.maximum(_PLAIN[name](a, b), 0)


@rule(r"selp\.([bsuf](?:16|32|64))")
def _select(ptx_type: str) -> Meaning:
    return [ptx_type, ptx_type, "pred"], lambda a, b, chosen: np.where(chosen, a, b)


@rule(rf"(mul|mad)\.(lo|hi|wide)\.{_INT}")
def _multiply(name: str, part: str, ptx_type: str) -> Meaning:
    bits = int(ptx_type[1:])
    wide = object if bits == 64 else dtype_of(f"{ptx_type[0]}{2 * bits}")

    def multiply(a: Array, b: Array, *addend: Array) -> Array:
        product = a * b if part == "lo" else a.astype(wide) * b.astype(wide)
        return sum(addend, (product >> bits).astype(a.dtype) if part == "hi" else product)

    return [ptx_type, ptx_type, f"{ptx_type[0]}{2 * bits}" if part == "wide" else ptx_type], multiply


@rule(rf"(div|rem)\.{_INT}")
def _divide(name: str, ptx_type: str) -> Meaning:
    """A GPU does not trap on a zero divisor. Its result is unspecified, and here has all bits set."""
    exact = np.fmod if name == "rem" else lambda a, b: (a - np.fmod(a, b)) // b
    return [ptx_type], lambda a, b: exact(a, b) if b.all() else np.where(b == 0, ~np.zeros_like(a), exact(a, b))


@rule(rf"(shl|shr)\.{_INT}")
def _shift(name: str, ptx_type: str) -> Meaning:
    shift = np.left_shift if name == "shl" else np.right_shift  # Like PTX, numpy lets all bits be shifted out.
    return [ptx_type, "u32"], lambda a, by: shift(a, np.minimum(by, 64).astype(a.dtype))


@rule(r"shf\.([lr])\.(wrap|clamp)\.b32")
def _funnel_shift(side: str, mode: str) -> Meaning:
    def shift(low: Array, high: Array, by: Array) -> Array:
        by = by & 31 if mode == "wrap" else np.minimum(by, 32)
        return high << by | low >> (32 - by) if side == "l" else high << (32 - by) | low >> by

    return ["b32"], shift


@rule(r"bfe\.([su](?:32|64))")
def _extract(ptx_type: str) -> Meaning:
    def extract(a: Array, start: Array, length: Array) -> Array:
        spare = np.maximum(8 * a.itemsize - (length & 255).astype(int), 0).astype(a.dtype)
        return a >> (start & 255).astype(a.dtype) << spare >> spare

    return [ptx_type, "u32"], extract


@rule(r"bfi\.(b32|b64)")
def _insert(ptx_type: str) -> Meaning:
    def insert(a: Array, b: Array, start: Array, length: Array) -> Array:
        field = ~(~np.zeros_like(a) << (length & 255)) << (start & 255)
        return b & ~field | a << (start & 255) & field

    return [ptx_type, ptx_type, "u32"], insert


@rule(r"prmt\.b32")
def _permute() -> Meaning:
    def permute(a: Array, b: Array, selectors: Array) -> Array:
        both = b.astype(np.uint64) << 32 | a
        result = np.zeros((), np.uint32)
        for byte_index in range(4):
            selector = selectors >> 4 * byte_index
            byte = (both >> (selector & 7) * 8).astype(np.uint32) & 255
            result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * byte_index
        return result

    return ["b32"], permute


@rule(r"lop3\.b32")
def _truth_table() -> Meaning:
    def look_up(a: Array, b: Array, c: Array, table: Array) -> Array:
        rows = [row for row in range(8) if table.item() >> row & 1]
        return sum(((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows), a & 0)

    return ["b32"], look_up


@rule(r"(popc|clz)\.(b32|b64)")
def _count_bits(name: str, ptx_type: str) -> Meaning:
    def count(a: Array) -> Array:
        for by in (1, 2, 4, 8, 16, 32) if name == "clz" else ():
            a = a | a >> by
        return np.bitwise_count(~a if name == "clz" else a).astype(np.uint32)

    return [ptx_type], count


@rule(rf"setp\.({'|'.join(_ORDERS)})\.{_INT}")
def _compare(order: str, ptx_type: str) -> Meaning:
    return [ptx_type], _ORDERS[order]


# Floats


def _on_floats(
    ptx_type: str, function: Callable[..., Array], rounding: str | None = None, flush: Any = None
) -> Meaning:
    single = ptx_type.removesuffix("x2")
    rounding = rounding or "rn"

    def apply(*sources: Array) -> Array:
        return encode(single, function(*(decode(single, bits, flush) for bits in sources)), rounding, flush)

    def apply_twice(*sources: Array) -> Array:
        low, high = (apply(*((bits >> by).astype(np.uint16) for bits in sources)) for by in (0, 16))
        return high.astype(np.uint32) << 16 | low

    return [ptx_type], apply if ptx_type == single else apply_twice


@rule(rf"(add|sub|mul|div|sqrt|rcp)(?:\.rn)?(\.ftz)?\.{_PACKED}")
def _rounded(name: str, flush: str | None, ptx_type: str) -> Meaning:
    """ptxas may still fuse a `mul` and an `add` that lack `.rn`. Here each is rounded."""
    return _on_floats(ptx_type, _PLAIN[name], None, flush)


@rule(rf"fma\.(r[nzmp])(\.ftz)?\.{_PACKED}")
def _fused(rounding: str, flush: str | None, ptx_type: str) -> Meaning | None:
    return None if ptx_type == "f64" and rounding != "rn" else _on_floats(ptx_type, fused, rounding, flush)


@rule(rf"(ex2|lg2|sin|cos|tanh|sqrt|rsqrt|rcp)\.approx(\.ftz)?\.{_PACKED}")
def _approximate(name: str, flush: str | None, ptx_type: str) -> Meaning:
    """Correctly rounded, so a unit or two closer than the hardware's tables."""
    return _on_floats(ptx_type, lambda a: _PLAIN[name](a.astype(np.float64)), None, flush)


@rule(r"div\.(?:full|approx)(\.ftz)?\.f32")
def _divide_roughly(flush: str | None) -> Meaning:
    def by_reciprocal(a: Array, b: Array) -> Array:
        mantissa, exponent = np.frexp(b)
        return np.ldexp(a.astype(np.float64) * (1 / mantissa), -exponent)

    return _on_floats("f32", by_reciprocal, None, flush)


@rule(rf"(neg|abs)(\.ftz)?\.{_PACKED}")
def _sign(name: str, flush: str | None, ptx_type: str) -> Meaning:
    return _on_floats(ptx_type, _PLAIN[name], None, flush)


@rule(r"copysign\.(f32|f64)")
def _copy_sign(ptx_type: str) -> Meaning:
    return _on_floats(ptx_type, lambda sign, value: np.copysign(value, sign))


@rule(rf"(min|max)(\.ftz)?(\.NaN)?\.{_PACKED}")
def _extremum(name: str, flush: str | None, keeps_nan: str | None, ptx_type: str) -> Meaning:
    choose = _PLAIN[name] if keeps_nan else np.fmin if name == "min" else np.fmax

    def extremum(a: Array, b: Array) -> Array:  # -0 is less than +0.
        return np.where(a == b, np.where(np.signbit(a) == (name == "min"), a, b), choose(a, b))

    return _on_floats(ptx_type, extremum, None, flush)


@rule(rf"setp\.(eq|ne|lt|le|gt|ge|num|nan)(u)?(\.ftz)?\.{_PACKED}")
def _compare_floats(order: str, unordered: str | None, flush: Any, ptx_type: str) -> Meaning:
    single = ptx_type.removesuffix("x2")

    def compare(*sources: Array) -> Array:
        a, b = (decode(single, bits, flush) for bits in sources)
        has_nan = np.isnan(a) | np.isnan(b)
        if order in ("num", "nan"):
            return has_nan == (order == "nan")
        return _ORDERS[order](a, b) | has_nan if unordered else _ORDERS[order](a, b) & ~has_nan

    def compare_twice(a: Array, b: Array) -> list[Array]:
        return [compare((a >> by).astype(np.uint16), (b >> by).astype(np.uint16)) for by in (0, 16)]

    return [ptx_type], compare if ptx_type == single else compare_twice


# Conversions


@rule(r"cvt\.([su]\d+)\.([su]\d+)")
def _resize(to: str, ptx_type: str) -> Meaning:
    return [ptx_type], lambda a: a.astype(dtype_of(to))


@rule(rf"cvt\.(r[nzmp])\.{_FLOAT}\.([su]\d+)")
def _from_integer(rounding: str, to: str, ptx_type: str) -> Meaning:
    wide = np.float32 if (to, rounding) == ("f32", "rn") else np.float64
    return [ptx_type], lambda a: encode(to, a.astype(wide), rounding)


@rule(rf"cvt\.(r[nzmp])i(\.ftz)?\.([su]\d+)\.{_FLOAT}")
def _to_integer(rounding: str, flush: Any, to: str, ptx_type: str) -> Meaning:
    limits = np.iinfo(dtype_of(to))
    for_nan = 1 << limits.bits - 1 if ptx_type == "f64" or limits.bits == 64 else 0

    def convert(a: Array) -> Array:
        integral = ROUNDINGS[rounding](decode(ptx_type, a, flush).astype(np.float64))
        result = np.where(integral >= limits.max, limits.max, np.maximum(integral, limits.min).astype(limits.dtype))
        return np.where(np.isnan(integral), np.array(for_nan, np.uint64).astype(limits.dtype), result)

    return [ptx_type], convert


@rule(rf"cvt(?:\.(r[nzmp])(i)?)?(\.ftz)?(\.sat)?\.{_FLOAT}\.{_FLOAT}")
def _convert(rounding: str | None, integral: str | None, flush: Any, saturate: Any, to: str, ptx_type: str) -> Meaning:
    def convert(a: Array) -> Array:
        value = decode(ptx_type, a, flush)
        value = ROUNDINGS[rounding or "rn"](value) if integral else value
        return encode(to, np.fmin(np.fmax(value, 0), 1) if saturate else value, rounding or "rn", flush)

    return [ptx_type], convert


@rule(r"cvt\.(r[nz])\.(b?f16)x2\.f32")
def _convert_pair(rounding: str, to: str) -> Meaning:
    def convert(*sources: Array) -> Array:
        high, low = (encode(to, decode("f32", bits), rounding) for bits in sources)
        return high.astype(np.uint32) << 16 | low

    return ["f32"], convert


@rule(r"cvt\.rna\.tf32\.f32")
def _to_tensor_float() -> Meaning:
    """To the nearest float with ten bits of mantissa, and from a tie away from zero."""
    return ["f32"], lambda bits: np.where(np.isnan(decode("f32", bits)), 0x7FFFFFFF, bits + 0x1000) & 0xFFFFE000
