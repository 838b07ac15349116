"""The words that a tile multiplies. One holds a float, or two bfloat16s if the processor multiplies those in pairs.

The type of `like`, a pointer to the rows, decides. The instructions for pairs take subnormals for zeros, as in oneDNN.
They are declared on integers, which LLVM translates, so that the compiler needs no type for bfloat16.
"""

from typing import Any

from ...._cpu import simd
from ...._cpu.compiler.access import load_as, store_as
from ...._cpu.compiler.types import F32, I32, U16, Type
from ...._cpu.compiler.values import Value, bitcast, call, convert, shuffled
from ...._cpu.jit import primitive, processor_has
from ...._cpu.pointer import retyped
from ...._cpu.simd import LANES

HAS_PAIRS = processor_has("avx512bf16")


def _is_paired(like: Value) -> bool:
    return HAS_PAIRS and like.type.element == "bfloat16"


def _by_register(name: str, element: Type, *vectors: Value) -> Value:
    """Applies an instruction to each `LANES` lanes of the vectors."""
    results = []
    for first in range(0, vectors[0].type.lanes, LANES):
        registers = [shuffled(vector, vector, range(first, first + LANES)) for vector in vectors]
        results.append(call(f"llvm.x86.avx512bf16.{name}.512", element.of(LANES), *registers))
    while len(results) > 1:
        lanes = range(2 * results[0].type.lanes)
        results = [shuffled(low, high, lanes) for low, high in zip(results[::2], results[1::2], strict=True)]
    return results[0]


def _zipped(first: Value, second: Value) -> Value:
    count = first.type.lanes
    shorts = shuffled(first, second, [lane // 2 + lane % 2 * count for lane in range(2 * count)])
    return bitcast(shorts, F32.of(count))


@primitive
def per_word(like: Value) -> int:
    return 2 if _is_paired(like) else 1


@primitive
def numbers_in(words: Value, like: Value) -> Value:
    """A pointer to words, as one to the numbers in them."""
    return retyped(words, like) if _is_paired(like) else words


@primitive
def narrowed(vector: Value, target: Value) -> Value:
    """What to store at `target`. Numbers that go in pairs are rounded by one instruction."""
    return _by_register("cvtneps2bf16", U16, vector) if _is_paired(target) else vector


@primitive
def words_of(first: Value, second: Value, like: Value) -> Value:
    """In each lane, the word of that lane of both vectors, or only of the first."""
    return _zipped(narrowed(first, like), narrowed(second, like)) if _is_paired(like) else first


@primitive
def interleave(numbers: Value, count: int) -> None:
    """Makes `count` pairs, in place, of so many numbers and as many that follow them."""
    if _is_paired(numbers):
        store_as(numbers, _zipped(load_as(numbers, U16.of(count)), load_as(numbers + count, U16.of(count))))


@primitive
def add_products(total: Value, words: Value, word: Any, like: Value) -> Value:
    """`total`, plus in each lane the products of the numbers in that one of `words` with those in `word`."""
    if not _is_paired(like):
        return simd.multiply_add(words, word, total)
    pairs = [bitcast(convert(factor, total.type), I32.of(total.type.lanes)) for factor in (words, word)]
    return _by_register("dpbf16ps", F32, total, *pairs)
